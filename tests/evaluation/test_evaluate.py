"""evaluate."""

import functools
import pickle
import random

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from tests.evaluation.parts import Erratic, Fatal
from tests.sampler.parts import Constant, Counting, Drawing, OldGym, Remembering
from trajkit import StepType, evaluate
from trajkit.envs import NamedTask, PointEnv, spec_of
from trajkit.policies import FrameStack, GaussianNoise, NormalizeObservations, RandomPolicy
from trajkit.sampler import LocalSampler, SetTaskUpdate, WorkerError
from trajkit.testing import assert_batches_equal

assert_identical = functools.partial(assert_batches_equal, dtypes=True, provenance=True)


class Informing:
    """Acts with 1, and has these infos."""

    def __init__(self, **infos):
        self.infos = infos

    def get_action(self, observation):
        return np.ones(1), {key: np.full(1, value) for key, value in self.infos.items()}


def noisy_policy():
    return GaussianNoise(FrameStack(RandomPolicy(Counting()), 2), Counting())


def play(env=Erratic, n_episodes=11, seed=3, **options):
    return evaluate(noisy_policy(), env, n_episodes, seed=seed, deterministic=False, **options)


def test_whole_episodes_in_order():
    batch = evaluate(Constant(), Counting(3), 4, seed=0)
    assert batch.observations.ravel().tolist() == [0, 1, 2] * 4
    assert batch.last_observations.ravel().tolist() == [3] * 4
    assert batch.step_types.tolist() == [StepType.FIRST, StepType.MID, StepType.TERMINAL] * 4
    assert batch.provenance["episode_id"].tolist() == [0, 1, 2, 3]


def test_the_smaller_limit_times_out():
    envs = [gymnasium.wrappers.TimeLimit(Counting(None), 2), Counting(None)]
    batch = evaluate(Constant(), envs, 2, seed=0, max_episode_length=4)
    assert batch.lengths.tolist() == [2, 4]
    assert batch.timeouts.sum() == 2
    assert batch.env_spec.max_episode_length == 4


@pytest.mark.parametrize("n_workers", [1, 2, 3])
def test_short_episodes_are_not_favoured(n_workers):
    envs = [Counting(3), Counting(30)]
    batch = evaluate(Constant(), envs, 10, seed=0, n_workers=n_workers, sampler_class=LocalSampler)
    assert batch.lengths.tolist() == [3, 30] * 5
    assert batch.lengths.mean() == 16.5


@pytest.mark.parametrize("progress", [False, True])
@pytest.mark.parametrize("n_workers", [2, 3, 11, 20])
def test_any_number_of_workers_gives_one_batch(n_workers, progress, capsys):
    expected = play([Erratic, Erratic])
    assert not expected.env_infos["_late"].all() and len(set(expected.rewards)) == 2
    options = {"n_workers": n_workers, "sampler_class": LocalSampler, "progress": progress}
    assert_identical(play([Erratic, Erratic], **options), expected)
    assert ("/11" in capsys.readouterr().err) == progress


def test_processes_give_that_batch_too():
    assert_identical(play(n_workers=3), play())


def test_a_worker_s_death_changes_nothing(tmp_path):
    env = functools.partial(Fatal, tmp_path)
    expected = play(env)
    (tmp_path / "fuse").touch()
    with pytest.warns(RuntimeWarning, match="A new one takes over"):
        batch = play(env, n_workers=2)
    assert_identical(batch, expected)


def test_a_worker_s_exception_comes_with_its_traceback():
    with pytest.raises(WorkerError, match=r"(?s)get_actions.*the value is negative"):
        evaluate(Constant(-1), Counting(), 2, seed=0, n_workers=2)


def test_more_episodes_extend_fewer():
    assert_identical(play(n_episodes=20)[:11], play())


def test_each_episode_and_each_seed_has_its_own_streams():
    batches = [play(Drawing, 5, seed) for seed in (0, 1, None, None)]
    draws = [column for batch in batches for column in (batch.actions, *batch.env_infos.values())]
    assert len(np.unique(np.concatenate(draws, axis=None))) == 4 * 5 * 15


def test_no_seed_still_gives_distinct_episodes_in_each_worker():
    batch = play(Drawing, 4, None, n_workers=2, sampler_class=LocalSampler)
    assert len(set(batch.env_infos["own"])) == 12


def test_torch_s_generator_is_seeded_for_each_episode():
    torch = pytest.importorskip("torch")

    def run(n_workers):
        def policy(observations):
            return torch.rand(len(observations), 1).numpy()

        options = {"n_workers": n_workers, "sampler_class": LocalSampler}
        return evaluate(policy, Counting(), 4, seed=0, **options)

    before = torch.get_rng_state()
    assert_identical(run(3), run(1))
    assert len(np.unique(run(1).actions)) == 12
    assert torch.equal(torch.get_rng_state(), before)


def test_the_caller_s_policy_env_and_generators_stay_as_they_were():
    policy, env = noisy_policy(), Drawing()

    def state():
        return pickle.dumps((policy, env, random.getstate(), np.random.get_state()))

    before = state()
    evaluate(policy, env, 3, seed=0, deterministic=False)
    assert state() == before


@pytest.mark.parametrize("n_workers", [1, 2])
def test_the_normaliser_is_used_and_left_unchanged(n_workers):
    class Twelve(Counting):
        def reset(self, **options):
            return super().reset(**options)[0] + 12, {}

    policy = NormalizeObservations(lambda observations: observations, Twelve())
    policy.update(np.array([[8.0], [12.0]]))
    batch = evaluate(policy, Twelve(1), 4, seed=0, n_workers=n_workers)
    assert batch.observations.ravel().tolist() == [12] * 4
    assert batch.actions.ravel() == pytest.approx([1] * 4)
    assert (policy.count, policy.mean.item(), policy.std.item()) == (2, 10, 2)


@pytest.mark.parametrize(
    ("infos", "deterministic", "executed"),
    [
        ({"mode": 2, "mean": 3}, True, 2),
        ({"mean": 3}, True, 3),
        ({"log_prob": 4}, True, 1),
        ({"mode": 2, "mean": 3}, False, 1),
    ],
)
def test_deterministic_executes_the_mode_else_the_mean(infos, deterministic, executed):
    class Paying(Counting):
        def step(self, action):
            self.reward = action.item()
            return super().step(action)

    batch = evaluate(Informing(**infos), Paying(), 1, seed=0, deterministic=deterministic)
    assert batch.actions.ravel().tolist() == batch.rewards.tolist() == [executed] * 3
    assert batch.agent_infos.keys() == infos.keys()


def test_deterministic_leaves_out_exploration_noise():
    batch = evaluate(GaussianNoise(Constant(0.5), Counting(), 1.0), Counting(), 2, seed=0)
    assert batch.actions.ravel().tolist() == [0.5] * 6


@pytest.mark.parametrize("infos", [{}, {"mean": 3.0}, {"mean": 0.0, "mode": 3.0}])
def test_but_not_its_clipping(infos):
    bound = np.float32(0.5)
    env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -bound, bound)
    batch = evaluate(GaussianNoise(Informing(**infos), env, 1.0), env, 1, seed=0)
    assert set(batch.actions.ravel().tolist()) == {0.5}


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_policy_with_memory_starts_each_episode_afresh(deterministic):
    envs = [Counting(3), Counting(2)]
    batch = evaluate(Remembering(), envs, 3, seed=0, deterministic=deterministic)
    assert batch.actions.ravel().tolist() == [0, 2, 5, 0, 2, 0, 2, 5]
    assert batch.last_agent_infos["next"].tolist() == [9, 5, 9]


def test_ids_updates_and_old_gym_envs():
    assert len(evaluate(RandomPolicy(spec_of("CartPole-v1")), "CartPole-v1", 3, seed=0)) == 3
    tasks = [SetTaskUpdate(Counting, reward) for reward in (5, 7)]
    assert evaluate(Constant(), tasks, 2, seed=0).rewards.tolist() == [5, 5, 5, 7, 7, 7]
    batch = evaluate(RandomPolicy(Discrete(2)), OldGym(3), 2, seed=0)
    assert batch.timeouts.tolist() == [False, False, True] * 2


@pytest.mark.parametrize("value", [1, -1])
def test_envs_are_made_once_and_closed_even_after_an_error(value):
    made = []

    def make():
        made.append(Counting())
        return made[-1]

    if value < 0:
        with pytest.raises(ArithmeticError):
            evaluate(Constant(value), make, 3, seed=0)
    else:
        evaluate(Constant(value), make, 3, seed=0)
    assert [env.is_closed for env in made] == [True]


def bounded(low, high, nest=lambda value: value):
    """A counting env whose observations have these bounds, within any structure."""
    space = nest(Box(low, high, (1,)))
    if not isinstance(space, Box):
        space = Dict(z=Tuple(space["z"]), a=Discrete(2))
    return gymnasium.wrappers.TransformObservation(Counting(), nest, space)


@pytest.mark.parametrize("nest", [lambda value: value, lambda value: {"z": (value,), "a": 0}])
def test_tasks_may_differ_in_their_bounds(nest):
    envs = [bounded(0, 5, nest), bounded(-1, 3, nest), bounded(0, 9, nest)]
    batch = evaluate(RandomPolicy(Counting()), envs, 7, seed=0)
    assert batch.env_spec == spec_of(bounded(-1, 9, nest))
    assert spec_of(envs[0]) == spec_of(bounded(0, 5, nest))
    for n_workers in (2, 3):
        options = {"n_workers": n_workers, "sampler_class": LocalSampler}
        assert_identical(evaluate(RandomPolicy(Counting()), envs, 7, seed=0, **options), batch)


def test_other_differences_in_spaces_are_refused_at_once():
    calls = []

    def policy(observations):
        calls.append(observations)
        return np.zeros((1, 2), np.float32)

    envs = [PointEnv(), NamedTask(PointEnv(), "a", one_hot_of=["a"])]
    with pytest.raises(ValueError, match="may differ only in the bounds"):
        evaluate(policy, envs, 100, seed=0, max_episode_length=1)
    assert len(calls) == 1


def vector_env():
    return gymnasium.vector.SyncVectorEnv([Counting] * 2)


@pytest.mark.parametrize(
    ("change", "error", "phrase"),
    [
        ({"n_episodes": 0}, ValueError, "n_episodes must be"),
        ({"n_workers": 0}, ValueError, "n_workers must be"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"max_episode_length": 0}, ValueError, "max_episode_length must be"),
        ({"timeout": 5}, ValueError, "cannot honour timeout"),
        ({"env": []}, ValueError, "at least one"),
        ({"env": None}, ValueError, "Expected an env"),
        ({"env": [[Counting()]]}, ValueError, "flat list"),
        ({"env": "Nowhere-v0"}, ValueError, "Cannot make the env 'Nowhere-v0'"),
        ({"n_envs": 0}, ValueError, "n_envs must be"),
        ({"teams": {"all": ["a"]}}, TypeError, "Expected a PettingZoo env"),
        ({"env": vector_env, "video": "a.avi"}, ValueError, "must end in .gif or .mp4"),
        ({"policy": None}, TypeError, "A policy must be"),
        ({"policy": [Constant()]}, TypeError, "A policy must be"),
        ({"policy": {"value": 1}, "n_workers": 2}, TypeError, "A policy must be"),
        ({"policy": lambda _: np.zeros((1, 3))}, ValueError, "conform to action_space"),
    ],
)
def test_bad_arguments(change, error, phrase):
    arguments = {"policy": Constant(), "env": Counting(), "n_episodes": 2, "seed": 0}
    with pytest.raises(error, match=phrase):
        evaluate(**{**arguments, **change})
