import numpy as np
import pytest

from trajkit.envs import GridWorldEnv, PointEnv
from trajkit.policies import FixedPolicy, OrnsteinUhlenbeckNoise, PolicyWrapper, RandomPolicy
from trajkit.sampler import FragmentWorker, LocalSampler, VecWorker, WorkerFactory
from trajkit.testing import check_policy


class Counter(PolicyWrapper):
    name, stride = "ones", 1

    def get_actions(self, observations, live=None):
        if self.state is None:
            self.state = np.zeros(len(observations), int)
        actions, infos = super().get_actions(observations, live)
        infos[self.name] = self.state.copy()
        self.state += self.stride
        return actions, infos


class Tens(Counter):
    name, stride = "tens", 10


def factory(worker_class, **worker_args):
    return WorkerFactory(seed=0, n_workers=1, worker_class=worker_class, worker_args=worker_args)


def steps_of(batch):
    starts = batch.provenance["start_step"]
    return np.concatenate([start + np.arange(n) for start, n in zip(starts, batch.lengths)])


@pytest.mark.parametrize("wrapper", [PolicyWrapper, Counter, lambda policy: Tens(Counter(policy))])
def test_wrappers_keep_the_protocol(wrapper):
    env = PointEnv()
    check_policy(wrapper(OrnsteinUhlenbeckNoise(RandomPolicy(env), env, 0.1)), env)


def test_state_is_cleared_by_lane_and_outlasts_a_change_of_policy():
    env = GridWorldEnv()
    policy = Tens(Counter(RandomPolicy(env)))
    with LocalSampler(factory(FragmentWorker, timesteps_per_call=5), policy, env) as sampler:
        for update in (None, None, policy, policy.get_param_values()):
            batch = sampler.obtain_samples(0, 1, update)
            assert (batch.agent_infos["ones"] == steps_of(batch)).all()
            assert (batch.agent_infos["tens"] == 10 * steps_of(batch)).all()
        assert len(batch) > 8 and batch.provenance["start_step"].any()


def test_another_kind_of_wrapper_starts_afresh():
    env = GridWorldEnv("chain")
    with LocalSampler(factory(FragmentWorker), Counter(RandomPolicy(env)), env) as sampler:
        sampler.obtain_samples(0, 1, None)
        assert not sampler.obtain_samples(0, 1, Tens(RandomPolicy(env))).agent_infos["tens"].any()


def test_idle_lanes_are_skipped_through_it():
    class Strict(FixedPolicy):
        def get_action(self, observation):
            assert observation != 3, "asked at the goal"
            return super().get_action(observation)

    envs = [[GridWorldEnv(["FFSG"]), GridWorldEnv(["SFFG"])]]
    with LocalSampler(
        factory(VecWorker, n_envs=2), Counter(Strict(None, [2] * 3)), envs
    ) as sampler:
        assert sampler.obtain_exact_trajectories(2, None).lengths.tolist() == [1, 3]
