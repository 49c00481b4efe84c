import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from numpy.testing import assert_allclose, assert_array_equal

from trajkit import evaluate
from trajkit.envs import bound_actions
from trajkit.policies import (
    EpsilonGreedy,
    FixedPolicy,
    FrameStack,
    GaussianNoise,
    LinearSchedule,
    NormalizeObservations,
    OrnsteinUhlenbeckNoise,
)
from trajkit.replay import ReplayBuffer
from trajkit.returns import gae
from trajkit.sampler import (
    FragmentWorker,
    LocalSampler,
    MultiprocessingSampler,
    VecSampler,
    VecWorker,
)
from trajkit.testing import check_policy

LINE = Box(-100, 100, (1,))


class Counting(gymnasium.Env):
    """Observes `start`, `start + 1` and so on, pays 1, and reports the action that it got."""

    def __init__(self, length=100, start=0, action_space=LINE):
        self.observation_space, self.action_space = LINE, action_space
        self.length, self.start = length, start

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([self.start]), {}

    def step(self, action):
        self.steps += 1
        observation = np.float32([self.start + self.steps])
        return observation, 1.0, self.steps == self.length, False, {"got": action}


class Witness:
    """Acts with zeros, and records what it is shown."""

    def get_actions(self, observations):
        return np.zeros((len(observations), 1), np.float32), {"seen": observations}

    def final_info(self, observations, mask):
        return {"seen": observations}


def fragments(n_envs, length):
    return {
        "worker_class": FragmentWorker,
        "worker_args": {"n_envs": n_envs, "timesteps_per_call": length},
    }


@pytest.mark.parametrize("sampler_class", [LocalSampler, VecSampler, MultiprocessingSampler])
def test_every_worker_uses_the_parents_statistics(make_sampler, sampler_class):
    env = Counting(start=12)
    policy = NormalizeObservations(Witness(), env)
    sampler = make_sampler(policy, env, sampler_class, n_workers=2, **fragments(1, 10))
    policy.update(np.array([[8.0], [12.0]]))
    batch = sampler.obtain_samples(0, 20, policy.get_param_values())
    assert batch.observations[[0, 10]].tolist() == [[12], [12]]
    assert_allclose(batch.agent_infos["seen"][[0, 10]], 1)
    assert_allclose(batch.agent_infos["seen"], (batch.observations - 10) / 2)
    assert_allclose(batch.last_agent_infos["seen"], 6)

    assert_allclose(evaluate(policy, env, 2, seed=0).agent_infos["seen"][0], 1)
    assert (policy.count, policy.mean, policy.std) == (2, 10, 2)


def test_the_normaliser_counts_each_step_once(make_sampler):
    policy = NormalizeObservations(Witness(), LINE)
    sampler = make_sampler(policy, Counting(), n_workers=2, **fragments(1, 10))
    for itr in range(3):
        policy.update(sampler.obtain_samples(itr, 20, policy.get_param_values()))
    assert (policy.count, policy.mean) == (60, 14.5)


def test_copies_of_one_noise_differ_and_repeat_next_run(make_sampler):
    def streams():
        policy = GaussianNoise(Witness(), LINE, seed=0)
        sampler = make_sampler(policy, Counting(), n_workers=2, **fragments(2, 3))
        batches = [sampler.obtain_samples(itr, 12, policy) for itr in range(2)]
        return [tuple(lane.actions.ravel()) for batch in batches for lane in batch]

    assert len(set(streams())) == 8 and streams() == streams()


def test_schedules_follow_the_steps_of_all_workers(make_sampler):
    policy = EpsilonGreedy(Witness(), LINE, LinearSchedule(1, 0, 200))
    sampler = make_sampler(policy, Counting(), n_workers=2, **fragments(2, 25))
    shares = [np.mean(sampler.obtain_samples(i, 100, policy).actions != 0) for i in range(3)]
    assert shares[0] == 1 and 0.3 < shares[1] < 0.7 and shares[2] == 0


@pytest.mark.parametrize("noise", [EpsilonGreedy, GaussianNoise, OrnsteinUhlenbeckNoise])
def test_deterministic_evaluation_leaves_the_noise_out(noise):
    policy = noise(Witness(), LINE, 1.0)
    assert not evaluate(policy, Counting(3), 2, seed=0).env_infos["got"].any()
    assert evaluate(policy, Counting(3), 2, seed=0, deterministic=False).env_infos["got"].all()


def test_a_wrapped_script_is_not_run_past_its_end_while_its_lane_idles(make_sampler):
    script = [np.float32([step]) for step in range(4)]
    policy = GaussianNoise(FixedPolicy(None, script), LINE, 0)
    lanes = {"worker_class": VecWorker, "worker_args": {"n_envs": 2}}
    sampler = make_sampler(policy, [[Counting(1), Counting(4)]], **lanes)
    for episode in sampler.obtain_samples(0, 20, None):
        assert_array_equal(episode.actions, script[: episode.n_steps])


def test_policy_learner_and_replay_see_the_same_stacks(make_sampler):
    policy = FrameStack(Witness(), 4)
    sampler = make_sampler(policy, [[Counting(5, 1), Counting(7, 50)]], **fragments(2, 2))
    buffer = None
    for itr in range(8):
        batch = sampler.obtain_samples(itr, 1, policy if itr % 2 else None)
        assert batch.observations.shape == (4, 1)
        assert_array_equal(policy.stack(batch), batch.agent_infos["seen"])
        assert_array_equal(policy.stack(batch, last=True), batch.last_agent_infos["seen"])
        if buffer is None:
            buffer = ReplayBuffer(batch.env_spec, 100, frame_stack=4, agent_infos=["seen"], seed=0)
        buffer.add(batch)
    sample = buffer.sample(64)
    assert_array_equal(sample.observations, sample.agent_infos["seen"])


@pytest.mark.parametrize(
    ("length", "limit", "expected"), [(9, 2, [4, 6]), (9, None, [4, 6]), (2, 2, [1.5, 1])]
)
def test_sampled_endings_give_the_known_returns(make_sampler, length, limit, expected):
    sampler = make_sampler(Witness(), Counting(length), max_episode_length=limit, **fragments(1, 2))
    batch = sampler.obtain_samples(0, 2, None)
    last_values = 5 * batch.last_agent_infos["seen"][:, 0]
    assert gae(batch, np.zeros(2), last_values, 0.5, 1)[1].tolist() == expected


@pytest.mark.parametrize("mode", [None, *gymnasium.vector.AutoresetMode])
def test_batches_keep_the_action_that_the_env_got_bounded(make_sampler, mode):
    def make():
        return Counting(3, action_space=Box(0, 10, (1,)))

    env = (
        make() if mode is None else gymnasium.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
    )
    env = bound_actions(env, rescale=True)
    batch = make_sampler(lambda counts: counts, env, VecSampler).obtain_samples(0, 6, None)
    assert batch.env_spec.action_space.high == 1
    for episode in batch:
        assert episode.actions.ravel().tolist() == [0, 1, 2]
        assert episode.env_infos["got"].ravel().tolist() == [5, 10, 10]


def test_the_wrappers_together_conform():
    policy = FrameStack(NormalizeObservations(Witness(), LINE), 3)
    check_policy(EpsilonGreedy(OrnsteinUhlenbeckNoise(policy, LINE), LINE), Counting())
