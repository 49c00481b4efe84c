"""What a real sampler gives comes out of replay as the policy saw it."""

import numpy as np
import pytest

from tests.replay.builders import every_step
from trajkit import TrajectoryBatch
from trajkit.policies import FrameStack
from trajkit.replay import PrioritizedReplayBuffer
from trajkit.sampler import FragmentWorker


class Witness:
    """Records its input."""

    def get_actions(self, observations):
        return (observations[:, -1, 0] > 0).astype(np.int64), {"seen": observations}


@pytest.mark.parametrize("lose_some", [False, True])
def test_stacks_are_what_the_policy_saw(make_sampler, lose_some):
    sampler = make_sampler(
        FrameStack(Witness(), 4),
        "CartPole-v1",
        max_episode_length=9,
        n_workers=2,
        worker_class=FragmentWorker,
        worker_args={"n_envs": 3, "timesteps_per_call": 2},
    )
    batches = [
        sampler.obtain_samples(itr, 1, None, "CartPole-v1" if itr == 17 else None)
        for itr in range(20)
    ]
    batches = batches[1::2] if lose_some else batches
    buffer = PrioritizedReplayBuffer(
        batches[0].env_spec, 70, n_step=3, discount=1, frame_stack=4, agent_infos=["seen"], seed=0
    )
    for batch in batches:
        buffer.add(batch)
    steps = every_step(buffer)
    assert np.array_equal(steps.observations, steps.agent_infos["seen"])
    assert np.array_equal(
        steps.observations[:, -1], TrajectoryBatch.concatenate(*batches).observations[-70:]
    )
    # CartPole pays 1 a step, so only a window that spans fragments earns 3.
    assert steps.rewards.max() == (2 if lose_some else 3)
