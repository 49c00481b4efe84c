"""The compiled engine, against the tick loop, BatchBuilder and the pure functions."""
# ruff: noqa: E402

import numpy as np
import pytest
from gymnasium.spaces import Dict, Tuple
from gymnasium.wrappers.vector import TransformReward

jax = pytest.importorskip("jax")

import jax.numpy as jnp

import trajkit
from tests.outside import jax_parts as parts
from tests.outside.jax_by_hand import assert_lanes_match
from tests.outside.jax_parts import Walk, assert_alike, lanes_of, policy_of
from trajkit import BatchBuilder, Collector, EnvSpec, TrajectoryBatch
from trajkit._loop.blocks import block_of
from trajkit.envs import bound_actions, from_jax
from trajkit.jax import JaxPolicy, to_jax
from trajkit.policies import EpsilonGreedy, GaussianNoise, NormalizeObservations
from trajkit.sampler import LocalSampler
from trajkit.testing import assert_batches_equal

pytestmark = pytest.mark.outside


def both(policy, make_env, **options):
    """A Collector that compiles, and one that cannot."""
    options = {"steps": 20, "seed": 1, **options}
    return Collector(make_env(), policy, **options), Collector(
        parts.stepped(make_env()), policy, **options
    )


def next_alike(compiled, by_ticks):
    batch, expected = compiled.collect(), by_ticks.collect()
    assert block_of(batch) is not None and block_of(expected) is None
    assert_alike(batch, expected)
    assert batch.actions.dtype == expected.actions.dtype
    return batch, expected


@pytest.mark.parametrize("seed", range(4))
def test_the_scan_the_tick_loop_and_a_builder_give_equal_episodes(seed):
    rng = np.random.default_rng(seed)
    apply = [parts.categorical, parts.gaussian, parts.squashed, parts.recurrent][seed]
    n_lanes, n_ticks = int(rng.integers(1, 6)), [7, 1, 12, 5][seed]
    walk, own_limit, limit = (
        Walk(rng.uniform(0.05, 0.3)),
        [6, None, 9, None][seed],
        [None, 4][seed % 2],
    )
    policy = policy_of(apply)
    pair = both(
        policy,
        lambda: lanes_of(walk, parts.space_of(apply), n_lanes, own_limit),
        steps=n_lanes * n_ticks,
        max_episode_length=limit,
    )
    builder, endings = None, set()
    for index in range(30):
        policy.params = parts.new_params(index)
        batch, expected = next_alike(*pair)
        builder, steps = builder or BatchBuilder(batch.env_spec), expected.to_time_major()
        built = builder.add(
            *(steps.observations, steps.actions, steps.rewards, steps.terminals, steps.timeouts),
            steps.next_observations,
            env_infos=steps.env_infos,
            agent_infos=steps.agent_infos,
        )
        assert_batches_equal(batch.replace(last_agent_infos={}), built, rtol=1e-4, atol=1e-4)
        logged = [trajkit.log_performance(index, each, 0.9) for each in (batch, expected, built)]
        np.testing.assert_allclose(logged[:2], logged[1:], rtol=1e-4, atol=1e-4)
        endings.update(batch.step_types.tolist())
    assert endings == set(trajkit.StepType)


def test_lanes_are_the_pure_functions_and_log_probs_the_policys():
    walk, policy = Walk(), policy_of(parts.gaussian)

    def step(key, state, action):
        *results, terminated, _, info = walk.step(key, state, action)
        return *results, terminated, False, {"success": info["success"]}

    env = parts.seeded(from_jax(walk.reset, step, EnvSpec(parts.SEEN, parts.PUSH, 4), 3))
    with Collector(env, policy, steps=15) as collector:
        batch = TrajectoryBatch.concatenate(collector.collect(), collector.collect())
    jitted = jax.jit(step)
    assert_lanes_match(
        batch, walk.reset, lambda *given: np.delete(np.array(jitted(*given), object), 4), 4
    )
    noise = (batch.actions - np.tanh(batch.observations @ policy.params["w"])) / np.exp(-0.5)
    expected = (-0.5 * noise**2 + 0.5 - 0.5 * np.log(2 * np.pi)).sum(1)
    np.testing.assert_allclose(batch.agent_infos["log_prob"], expected, atol=1e-4)


def test_a_recurrent_state_starts_anew_in_each_episode_and_values_are_of_final_observations():
    with Collector(lanes_of(Walk()), policy_of(parts.recurrent), steps=20, seed=0) as collector:
        batch = TrajectoryBatch.concatenate(*[collector.collect() for _ in range(4)])
    np.testing.assert_array_equal(batch.agent_infos["state"][0], batch.observations[:, 2])
    last = batch.last_observations
    np.testing.assert_allclose(batch.last_agent_infos["value"], last[:, 2] + 1 + last[:, 0], 1e-5)


def test_new_params_compile_nothing_and_the_next_batch_has_them():
    policy = policy_of(parts.categorical)
    negate = jax.jit(
        lambda params: jax.tree.map(lambda leaf: -jnp.float32(leaf), params), donate_argnums=0
    )
    learn = jax.jit(lambda data: data.rewards.sum() + data.next_observations.sum())

    def iterate():
        weights = np.array(policy.params["w"]), np.array(policy.params["b"])
        batch = collector.collect()
        policy.params = negate(policy.params)
        learn(to_jax(batch.to_time_major()))
        for infos, seen in [
            (batch.agent_infos, batch.observations),
            (batch.last_agent_infos, batch.last_observations),
        ]:
            np.testing.assert_allclose(infos["logits"], seen @ weights[0] + weights[1], atol=1e-5)

    with Collector(lanes_of(Walk()), policy, steps=20, seed=0) as collector:
        with parts.compilations() as at_first:
            iterate()
        negate(jax.tree.map(jnp.copy, policy.params))  # the first had a weakly typed leaf
        with parts.compilations() as later:
            for _ in range(5):
                iterate()
            policy.params["b"] = policy.params["w"]  # in place, and wrong
            with pytest.raises(ValueError, match=r"params\['b'\] was \(2,\) and is now \(3, 2\)"):
                collector.collect()
    assert at_first and not later


def test_other_changes_to_a_policy_reach_open_episodes():
    policy = policy_of(parts.recurrent)
    pair = both(policy, lambda: lanes_of(Walk(0.05)))
    next_alike(*pair)
    policy.deterministic = True
    batch, _ = next_alike(*pair)
    np.testing.assert_array_equal(batch.actions, batch.agent_infos["logits"].argmax(1))
    policy.apply = lambda params, seen, state: {
        **parts.recurrent(params, seen, state),
        "own": -seen,
    }
    batch, _ = next_alike(*pair)
    np.testing.assert_array_equal(batch.agent_infos["own"], -batch.observations)
    np.testing.assert_array_equal(batch.agent_infos["state"][0], batch.observations[:, 2])


def test_a_normalizer_and_bounds_compile_and_new_statistics_compile_nothing():
    policy = NormalizeObservations(policy_of(parts.gaussian), parts.SEEN, clip=1.5)
    pair = both(policy, lambda: bound_actions(lanes_of(Walk(), parts.PUSH)))
    policy.update(next_alike(*pair)[0])
    with parts.compilations() as later:
        for _ in range(3):
            batch, _ = next_alike(*pair)
            seen = policy.normalize(batch.observations)
            policy.update(batch)
    assert not later
    mean = np.tanh(seen @ policy.policy.params["w"])
    np.testing.assert_allclose(batch.agent_infos["mean"], mean, atol=1e-5)
    moves = (batch.next_observations - batch.observations)[:, :2]
    assert abs(batch.actions).max() > 1
    np.testing.assert_allclose(moves, 0.1 * batch.actions.clip(-1, 1), atol=1e-5)

    normalized = policy.normalize(to_jax(batch).observations)
    assert isinstance(normalized, jax.Array)
    np.testing.assert_allclose(normalized, policy.normalize(batch.observations), atol=1e-5)
    with pytest.raises(TypeError, match="Call it outside"):
        jax.jit(policy.normalize)(batch.observations)


class Overriding(JaxPolicy):
    def get_actions(self, observations):
        actions, infos = super().get_actions(observations)
        return actions, {**infos, "proposed_action": actions}


def test_what_cannot_compile_runs_tick_by_tick_with_the_same_draws():
    env, policy = lanes_of(Walk(), parts.PUSH), policy_of(parts.gaussian)

    def first_batch(policy):
        with Collector(env, policy, steps=40, seed=0) as collector:
            return collector.collect()

    # A wrapper seeds the policy in it with a seed of its own.
    wrapped = first_batch(NormalizeObservations(policy, env, clip=None, epsilon=1e-30))
    for other, expected in [
        (EpsilonGreedy(policy, env, 0), wrapped),
        (GaussianNoise(policy, parts.Box(-9, 9, (2,)), 0), wrapped),
        (Overriding(policy.apply, policy.params, env), first_batch(policy)),
    ]:
        batch = first_batch(other)
        assert block_of(batch) is None and block_of(expected) is not None
        np.testing.assert_allclose(
            batch.agent_infos["proposed_action"], expected.actions, atol=1e-5
        )
    with Collector(TransformReward(env, np.negative), policy, steps=40, seed=0) as collector:
        np.testing.assert_allclose(collector.collect().rewards, -expected.rewards, atol=1e-5)
    noisy = first_batch(GaussianNoise(policy, env, 0.5))
    assert (noisy.actions != noisy.agent_infos["proposed_action"]).all()


def test_a_checkpoint_resumes_exactly(tmp_path):
    policy = NormalizeObservations(policy_of(parts.recurrent), parts.SEEN)

    def go_on(collector):
        collector.policy.policy.params = parts.new_params(collector.total_env_steps)
        collector.policy.update(batch := collector.collect())
        return batch

    with Collector(lanes_of(Walk(0.1)), policy, steps=20, seed=0) as collector:
        go_on(collector)
        go_on(collector)
        trajkit.save_checkpoint(tmp_path / "run.ckpt", collector=collector)
        expected = [go_on(collector) for _ in range(3)]
    with trajkit.load_checkpoint(tmp_path / "run.ckpt")["collector"] as collector:
        for wanted in expected:
            batch = go_on(collector)
            assert batch == wanted and block_of(batch) is not None
            np.testing.assert_equal(dict(batch.provenance), dict(wanted.provenance))
            assert trajkit.log_performance(0, batch, 1) == trajkit.log_performance(0, wanted, 1)


def keyed_lanes():
    """Their state is a typed key, and their observations and actions are nested."""

    def observe(key):
        return key, {"seen": jax.random.normal(key, (3,)), "pair": (0, jnp.ones(3))}

    def step(key, state, action):
        reward = jnp.array([action["choice"], action["push"][0]])
        return *observe(jax.random.split(state)[0]), reward, action["choice"] == 1, False, {}

    seen = Dict(seen=parts.SEEN, pair=Tuple([parts.CHOICE, parts.SEEN]))
    spec = EnvSpec(seen, Dict(choice=parts.CHOICE, push=parts.PUSH), 3)
    return from_jax(lambda key: observe(jax.random.wrap_key_data(key)), step, spec, 2)


def nested(params, seen):
    return {"action": {"choice": jnp.int32(seen["seen"][:, 0] > 0.5), "push": seen["seen"][:, 1:]}}


def test_nested_spaces_and_vector_rewards_compile_in_worker_processes_too():
    policy = JaxPolicy(nested, None, keyed_lanes)
    options = {"steps": 20, "n_envs": 4, "n_workers": 2, "seed": 0}
    with (
        Collector(keyed_lanes, policy, **options) as compiled,
        Collector(
            lambda: parts.stepped(keyed_lanes()), policy, sampler_class=LocalSampler, **options
        ) as by_ticks,
    ):
        for _ in range(2):
            assert_alike(batch := compiled.collect(), by_ticks.collect())
    assert batch.rewards.shape == (20, 2)


def test_whole_episodes_and_env_updates():
    env, policy = lanes_of(Walk()), policy_of(parts.recurrent)
    with Collector(env, policy, steps=30, seed=0, whole_episodes=True) as collector:
        assert collector.collect().is_whole.all()
    with Collector(env, policy, steps=20, seed=0) as collector:
        collector.collect()
        batch = collector.collect(lanes_of(Walk(ending=1)))
    assert block_of(batch) is not None and batch.terminals.all()
    assert not batch.agent_infos["state"][0].any()


def test_a_changed_env_is_never_ignored():
    def pay(batch):
        return np.median(batch.rewards / (1 + batch.next_observations[:, 0])).round(3)

    with Collector(lanes_of(Walk(0.01)), policy_of(parts.categorical), steps=8) as collector:
        assert pay(collector.collect()) == 1
        collector.set_attr("pay", 3.0)
        batch = collector.collect()
        assert pay(batch) == 3 and batch.provenance["start_step"].max() == 2
        collector.call("double_pay")
        assert pay(collector.collect()) == 6 and collector.get_attr("pay") == [6.0] * 4


class Overflowing(Walk):
    def step(self, key, state, action):
        after, seen, reward, *others = super().step(key, state, action)
        return after, seen, jnp.where((seen[2] == 4) & (action == 1), jnp.inf, reward), *others


def by_lane(params, seen):
    """Each lane has its own logits, to which `late` is added from step 3 of an episode."""
    return params["logits"] + jnp.where(seen[:, 2:] >= 3, params["late"], 0)


def test_bad_input_is_named_and_the_collector_goes_on():
    good = {"logits": np.tile([0, -np.inf], (4, 1)), "late": np.zeros((4, 2))}
    policy = JaxPolicy(by_lane, good, parts.CHOICE)
    lane_2 = (np.arange(4) == 2)[:, None]
    faults = {
        r"finite, but got inf in worker 0, lane 2, step 3 of": {
            "params": {**good, "logits": np.where(lane_2, [-np.inf, 0], good["logits"])}
        },
        r"NaN in the policy's params.*lane 2, step 3 of": {
            "params": {**good, "late": np.where(lane_2, np.nan, good["late"])}
        },
        r"params\['late'\] was \(4, 2\) and is now absent": {"params": {"logits": good["logits"]}},
        "apply cannot be traced": {"apply": lambda params, seen: np.tanh(seen)[:, :2]},
        "actions must conform to action_space": {"apply": lambda params, seen: {"action": seen}},
    }
    with Collector(lanes_of(Overflowing(0)), policy, steps=8, seed=0) as collector:
        for message, changes in faults.items():
            for name, value in changes.items():
                setattr(policy, name, value)
            with pytest.raises((ValueError, TypeError), match=message):
                for _ in range(4):
                    collector.collect()
            policy.params = good
            if policy.apply is not by_lane:
                policy.apply = by_lane
            batch = collector.collect()
            assert batch.n_steps == 8 and not batch.provenance["start_step"].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda results: results[:5], "step must return state, .* but returned 5 values"),
        (lambda results: (results[0], results[1][:2], *results[2:]), "observation of step must"),
        (lambda results: ({}, *results[1:]), "must keep the state's shapes"),
        (lambda results: (*results[:3], results[1] > 0, *results[4:]), "one bool for each flag"),
    ],
)
def test_a_step_of_the_wrong_form_is_refused(change, message):
    walk = Walk()
    walk.step = lambda *given: change(Walk().step(*given))
    with pytest.raises((ValueError, TypeError), match=message):
        Collector(lanes_of(walk), policy_of(parts.categorical), steps=4).collect()
