"""gymnax on JAX's CPU build, against its own pure functions stepped one lane at a time.

`make test-outside` runs this with gymnax 0.0.9, and `make test-recent` with the current one.
"""

import csv

import numpy as np
import pytest

jax = pytest.importorskip("jax")
gymnax = pytest.importorskip("gymnax")

from tests.envs.batched import sampler_of  # noqa: E402
from tests.outside.jax_by_hand import (  # noqa: E402
    Seeded,
    assert_a_pickle_goes_on,
    assert_lanes_match,
)
from trajkit import TrajectoryBatch  # noqa: E402
from trajkit.data._shared import columns, stored  # noqa: E402
from trajkit.envs import bound_actions, from_gymnax, spec_of  # noqa: E402
from trajkit.envs._adapters import arrays  # noqa: E402
from trajkit.policies import RandomPolicy  # noqa: E402

# All of them, since a process in which JAX has started its threads must not fork.
pytestmark = [
    pytest.mark.outside,
    pytest.mark.filterwarnings("ignore:scatter inputs", "ignore:Explicitly requested"),
]


def made(name, limit):
    env, params = gymnax.make(name)
    return env, params.replace(max_steps_in_episode=limit)


def cart_pole_fell(state, params):
    return abs(state.x) > params.x_threshold or abs(state.theta) > params.theta_threshold_radians


@pytest.mark.parametrize(
    ("name", "limit", "has_ended", "on_device"),
    [
        ("CartPole-v1", 14, cart_pole_fell, True),
        ("CartPole-v1", 14, cart_pole_fell, False),
        ("Pendulum-v1", 9, lambda state, params: False, False),
        ("Pendulum-v1", 9, lambda state, params: False, True),
        ("GaussianBandit-misc", 9, lambda state, params: False, True),
        # Its state remembers a timeout as a termination, so only the ball tells them apart.
        ("Breakout-MinAtar", 6, lambda state, params: state.ball_y == 9, True),
    ],
)
def test_lanes_are_the_pure_functions(name, limit, has_ended, on_device):
    pytest.importorskip("torch")  # a program that has not imported it gets no tensors
    env, params = made(name, limit)
    vector = Seeded(from_gymnax(env, params, 4))
    with sampler_of(RandomPolicy(vector), vector, 20, on_device=on_device) as sampler:
        batches = [sampler.obtain_samples(0, 1, None) for _ in range(3)]
    assert columns.has_tensors(stored(batches[0], "observations")) == on_device
    assert vector.got_only_jax_arrays
    assert vector.env._step._cache_size() == 1  # a simulator's step compiles for a minute
    reset_env, step_env = jax.jit(env.reset_env), jax.jit(env.step_env)

    def step(key, state, action):
        observation, state, reward, _, info = step_env(key, state, action, params)
        return state, observation, reward, bool(has_ended(state, params)), info

    batch = TrajectoryBatch.concatenate(*batches)
    assert_lanes_match(batch, lambda key: reset_env(key, params)[::-1], step, limit)
    assert batch.env_spec.max_episode_length == limit
    assert batch.timeouts.any()
    assert batch.terminals.any() == (name in ("CartPole-v1", "Breakout-MinAtar"))


def test_a_pickle_goes_on_with_its_open_episodes():
    assert_a_pickle_goes_on(from_gymnax(*made("Pendulum-v1", 3), n_envs=2))


def test_a_limit_of_one_step_times_out():
    env = from_gymnax(*made("Pendulum-v1", 1), 2)
    with sampler_of(RandomPolicy(env), env, 3) as sampler:
        assert sampler.obtain_samples(0, 1, None).timeouts.tolist() == [True] * 6


@pytest.mark.parametrize("name", ["reset", "step"])
def test_an_override_that_would_be_skipped_is_refused(name):
    base = type(gymnax.make("Pendulum-v1")[0])
    members = {name: lambda *arguments: None}
    with pytest.raises(TypeError, match=f"Shaped overrides {name}.*= Pendulum.{name}_env"):
        from_gymnax(type("Shaped", (base,), members)(), None, 2)
    members[f"{name}_env"] = getattr(base, f"{name}_env")
    assert from_gymnax(type("Shaped", (base,), members)(), None, 2).max_episode_steps == 200


def test_a_smaller_limit_is_honoured():
    env = from_gymnax(*gymnax.make("Pendulum-v1"), 3)
    assert spec_of(env).max_episode_length == 200
    with sampler_of(RandomPolicy(env), env, limit=7, on_device=True) as sampler:
        batch = sampler.obtain_exact_trajectories(6, None)
    assert batch.lengths.tolist() == [7] * 6
    assert batch.timeouts.sum() == 6
    assert len(np.unique(batch.observations[::7], axis=0)) == 6


def test_bounded_actions_stay_jax_arrays():
    inner = Seeded(from_gymnax(*gymnax.make("Pendulum-v1"), 2))
    with sampler_of(lambda seen: np.full((2, 1), 9.0), bound_actions(inner), 2) as sampler:
        assert sampler.obtain_samples(0, 1, None).actions.tolist() == [[9]] * 4
    assert inner.got_only_jax_arrays
    assert inner.latest_actions.tolist() == [[2]] * 2


def test_results_go_to_the_host_where_torch_lacks_jaxs_gpu(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(arrays, "_platform", lambda array: "gpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    env = from_gymnax(*gymnax.make("Pendulum-v1"), 2)
    with sampler_of(RandomPolicy(env), env, 2, on_device=True) as sampler:
        assert not columns.has_tensors(stored(sampler.obtain_samples(0, 1, None), "observations"))


def test_bad_arguments_are_named():
    from gymnax.wrappers import LogWrapper

    env, params = gymnax.make("CartPole-v1")
    with pytest.raises(TypeError, match="with no wrapper"):
        from_gymnax(LogWrapper(env), params, 2)
    with pytest.raises(TypeError, match="needs a gymnax env"):
        from_gymnax("CartPole-v1", None, 2)
    with pytest.raises(ValueError, match="n_envs must be an integer"):
        from_gymnax(env, params, 0)


def test_the_ppo_example_learns(tmp_path):
    pytest.importorskip("torch")
    from examples import ppo_device

    ppo_device.main(["--log-dir", str(tmp_path), "--quiet", "--steps", "200000"])
    with open(tmp_path / "progress.csv", newline="") as file:
        scores = [float(row["RecentReturn"]) for row in csv.DictReader(file)]
    assert len(scores) == 7 and scores[-1] > 2 * scores[0]
