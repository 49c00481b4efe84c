"""What a real sampler gives comes out of replay as the policy saw it."""

import gymnasium
import numpy as np
import pytest

from tests.replay.builders import every_step
from trajkit import StepType, TrajectoryBatch
from trajkit.envs import spec_of
from trajkit.policies import FrameStack, RandomPolicy
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer
from trajkit.sampler import FragmentWorker, LocalSampler, WorkerFactory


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


def test_sequences_follow_each_lane_of_each_sampler_through_its_resets():
    def batches(seed):
        arguments = {"n_envs": 3, "timesteps_per_call": 20}
        factory = WorkerFactory(
            seed=seed, n_workers=1, worker_class=FragmentWorker, worker_args=arguments
        )
        with LocalSampler.from_worker_factory(
            factory, RandomPolicy(spec), "CartPole-v1"
        ) as sampler:
            return [sampler.obtain_samples(itr, 60, None) for itr in range(8)]

    spec = spec_of(gymnasium.make("CartPole-v1"))
    buffer, both = ReplayBuffer(spec, 1000, seed=0), [batches(0), batches(1)]
    for pair in zip(*both):
        for batch in pair:
            buffer.add(batch)
    # Each step's lane from there on, by its observation.
    expected = {}
    for own in both:
        by_time = TrajectoryBatch.concatenate(*own).to_time_major()
        for lane, types in zip(by_time.observations.swapaxes(0, 1), by_time.step_types.T):
            for time, observation in enumerate(lane):
                expected[observation.tobytes()] = lane[time:], types[time:] == StepType.FIRST
    runs = buffer.sample_sequences(200, 32, cross_episodes=True)
    for observations, is_first, valids in zip(runs.observations, runs.is_first, runs.valids):
        lane, firsts = expected[observations[0].tobytes()]
        assert np.array_equal(observations[valids], lane[:32])
        assert np.array_equal(is_first[valids], firsts[:32])
    assert runs.is_first[:, 1:].sum() > 100
