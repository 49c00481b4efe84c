"""rollout and obtain_evaluation_samples."""

import time

import numpy as np
import pytest

from tests.evaluation.test_evaluate import Informing, vector_env
from tests.sampler.parts import Constant, Counting, Remembering
from trajkit import StepType, TrajectoryBatch
from trajkit.envs import PointEnv, spec_of
from trajkit.evaluation import obtain_evaluation_samples, rollout
from trajkit.policies import FixedPolicy


def test_a_path():
    path = rollout(Counting(3), Informing(mean=2))
    assert path["observations"].ravel().tolist() == [0, 1, 2]
    assert path["next_observations"].ravel().tolist() == [1, 2, 3]
    assert path["actions"].ravel().tolist() == path["rewards"].tolist() == [1, 1, 1]
    assert path["agent_infos"]["mean"].ravel().tolist() == [2, 2, 2]
    assert path["dones"].tolist() == [False, False, True]
    assert path["env_infos"] == {}


def test_a_timeout_is_not_done_and_survives_a_round_trip():
    env = PointEnv()
    path = rollout(env, FixedPolicy(None, [np.zeros(2)] * 2), max_episode_length=2)
    assert path["dones"].tolist() == path["env_infos"]["success"].tolist() == [False, False]
    batch = TrajectoryBatch.from_trajectory_list(spec_of(env), [path])
    assert batch.step_types.tolist() == [StepType.FIRST, StepType.TIMEOUT]


def test_deterministic_and_an_infinite_limit():
    path = rollout(Counting(), Informing(mean=2), max_episode_length=np.inf, deterministic=True)
    assert path["actions"].ravel().tolist() == [2, 2, 2]


def test_the_env_and_the_agent_themselves_are_used():
    env, agent = Counting(3), Remembering()
    for _ in range(2):
        assert rollout(env, agent)["actions"].ravel().tolist() == [0, 2, 5]
    assert (env.count, env.is_closed, agent.sums.tolist()) == (3, False, [6])


def test_an_env_that_was_made_here_is_closed():
    env = Counting()
    rollout(lambda: env, Constant())
    assert env.is_closed


def test_animation(monkeypatch):
    env, shown, pauses = Counting(3), [], []
    env.render = lambda: shown.append(env.count)
    monkeypatch.setattr(time, "sleep", pauses.append)
    rollout(env, Constant())
    rollout(env, Constant(), animated=True, speedup=2)
    assert (shown, pauses) == ([1, 2, 3], [0.025] * 3)


def test_evaluation_samples_are_deterministic_and_limited():
    batch = obtain_evaluation_samples(Informing(mean=2), Counting(None), 4, num_trajs=3)
    assert batch.lengths.tolist() == [4, 4, 4]
    assert batch.timeouts.sum() == 3
    assert set(batch.actions.ravel()) == {2}
    assert len(obtain_evaluation_samples(Constant(), Counting(1))) == 100


def test_bad_arguments():
    with pytest.raises(ValueError, match="speedup must be above 0"):
        rollout(Counting(), Constant(), speedup=0)
    with pytest.raises(ValueError, match="got a VectorEnv"):
        rollout(vector_env(), Constant())
    with pytest.raises(ValueError, match="num_trajs must be"):
        obtain_evaluation_samples(Constant(), Counting(), num_trajs=0)
