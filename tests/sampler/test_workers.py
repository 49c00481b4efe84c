"""Workers on their own, the factory, and how envs and work are handed out."""

import copy
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest

from tests.sampler.parts import Constant, Counting, fragments, value
from trajkit.policies import FixedPolicy, FrameStack
from trajkit.sampler import (
    DefaultWorker,
    EnvUpdate,
    ExistingEnvUpdate,
    FragmentWorker,
    LocalSampler,
    SetTaskUpdate,
    VecSampler,
    VecWorker,
    Worker,
    WorkerFactory,
)


def ready(worker_class, policy=None, env=None, **arguments):
    worker = worker_class(seed=0, max_episode_length=None, worker_number=0, **arguments)
    worker.update_agent(policy or Constant())
    worker.update_env(env or Counting())
    return worker


@pytest.mark.parametrize(
    ("worker_class", "arguments", "n_ticks", "lengths"),
    [
        (DefaultWorker, {}, 3, [3]),
        (VecWorker, {}, 3, [3] * 8),
        (FragmentWorker, {}, 1, [1] * 8),
        (FragmentWorker, {"n_envs": 2, "timesteps_per_call": 4}, 4, [3, 1, 3, 1]),
    ],
)
def test_a_rollout_step_by_step(worker_class, arguments, n_ticks, lengths):
    worker = ready(worker_class, **arguments)
    worker.start_rollout()
    assert [worker.step_rollout() for _ in range(n_ticks)] == [False] * (n_ticks - 1) + [True]
    batch = worker.collect_rollout()
    assert batch.lengths.tolist() == lengths
    assert batch == ready(worker_class, **arguments).rollout()
    with pytest.raises(RuntimeError, match="call start_rollout first"):
        worker.step_rollout()


def test_collecting_early_cuts_the_episode():
    worker = ready(DefaultWorker)
    worker.start_rollout()
    with pytest.raises(RuntimeError, match="nothing to collect"):
        worker.collect_rollout()
    worker.step_rollout()
    assert worker.collect_rollout().last_observations.tolist() == [[1]]
    assert worker.rollout().observations.ravel().tolist() == [0, 1, 2]


def test_a_subclasss_steps_are_called(make_sampler):
    class Doubling(VecWorker):
        def collect_rollout(self):
            batch = super().collect_rollout()
            return batch.replace(rewards=2 * batch.rewards)

    batch = make_sampler(Constant(), Counting(), worker_class=Doubling).obtain_samples(0, 1, None)
    assert batch.rewards.tolist() == [2] * 24
    with pytest.raises(TypeError, match="Use LocalSampler"):
        make_sampler(Constant(), Counting(), VecSampler, worker_class=Doubling)


def test_a_worker_around_a_built_in_one_keeps_its_lanes_apart(make_sampler):
    class Around(Worker):
        def __init__(self, **arguments):
            self.inner = FragmentWorker(**arguments, n_envs=2, timesteps_per_call=2)

        def update_agent(self, update):
            self.inner.update_agent(update)

        def update_env(self, update):
            self.inner.update_env(update)

        def rollout(self):
            return self.inner.rollout()

    sampler = make_sampler(Constant(), Counting(9), n_workers=2, worker_class=Around)
    batch = sampler.obtain_exact_trajectories(4, None)
    assert batch.to_time_major().observations[..., 0].T.tolist() == [[0, 1, 2, 3]] * 4
    assert len(set(batch.provenance["episode_id"])) == 4


def test_reset_is_called_bare_on_one_lane_and_with_a_mask_on_more():
    class Listening(Constant):
        def reset(self, *masks):
            self.heard = [*getattr(self, "heard", []), [mask.tolist() for mask in masks]]

    worker = ready(DefaultWorker, Listening())
    worker.rollout(), worker.rollout()
    assert worker.agent.heard == [[], []]
    worker = ready(
        FragmentWorker, Listening(), [Counting(2), Counting(3)], n_envs=2, timesteps_per_call=4
    )
    worker.rollout()
    assert worker.agent.heard == [[[True, True]], [[True, False]], [[False, True]]]


def test_a_per_lane_policy_is_not_asked_in_idle_lanes():
    policy = FixedPolicy(None, np.arange(4.0)[:, None])
    batch = ready(VecWorker, policy, [Counting(1), Counting(4)], n_envs=2).rollout()
    assert batch.actions.ravel().tolist() == [0, 0, 1, 2, 3]


def test_a_policy_with_other_frames_starts_new_episodes(make_sampler):
    sampler = make_sampler(Constant(), Counting(9), **fragments(1, 2))
    sampler.obtain_samples(0, 1, None)
    assert sampler.obtain_samples(0, 1, FrameStack(Constant(), 3)).observations[0] == 0
    assert sampler.obtain_samples(0, 1, None).history["observations"].ravel().tolist() == [0, 1]


@pytest.mark.parametrize("sampler_class", [LocalSampler, VecSampler])
@pytest.mark.parametrize("limit", [None, 16, 100])
@pytest.mark.parametrize(("n_steps", "n_episodes"), [(1, 1), (160, 10), (161, 11)])
def test_no_more_episodes_than_needed(sampler_class, limit, n_steps, n_episodes, make_sampler):
    sampler = make_sampler(
        Constant(), Counting(16), sampler_class, n_workers=8, max_episode_length=limit
    )
    assert len(sampler.obtain_samples(0, n_steps, None)) == n_episodes


def test_work_goes_round_the_workers_before_their_further_lanes(make_sampler):
    sampler = make_sampler(Constant(), Counting(), n_workers=2, worker_class=VecWorker)
    lanes = [sampler.obtain_samples(0, 1, None).provenance["lane"][0] for _ in range(4)]
    assert lanes == [0, 8, 1, 9]


def test_vec_sampler_calls_the_policy_once_a_tick(make_sampler):
    shapes = []

    def policy(observations):
        shapes.append(observations.shape)
        return observations

    make_sampler(policy, Counting(), VecSampler, n_workers=3, **fragments(2, 4)).obtain_samples(
        0, 1, None
    )
    assert shapes == [(6, 1)] * 4


def test_the_callers_policy_and_env_are_left_alone(make_sampler):
    policy, env = Constant(1), Counting()
    sampler = make_sampler(policy, env, n_workers=2)
    policy.value[0] = env.reward = 9
    assert set(sampler.obtain_samples(0, 6, None).actions.ravel()) == {1}
    assert set(sampler.obtain_samples(0, 6, value(2)).rewards) == {1}
    sampler.close()
    assert (policy.value, hasattr(env, "count"), env.is_closed) == (9, False, False)


@pytest.mark.parametrize("share", [ExistingEnvUpdate, lambda env: lambda: env])
def test_one_env_is_never_stepped_by_two_lanes(share, make_sampler):
    sampler = make_sampler(Constant(), share(Counting(9)), n_workers=2, **fragments(2, 2))
    batches = [sampler.obtain_samples(0, 1, None) for _ in range(2)]
    assert batches[1].next_observations.ravel().tolist() == [3, 4] * 4


def test_envs_are_closed_when_replaced_unless_borrowed_or_wrapped():
    class Wrapping(EnvUpdate):
        def __call__(self, old_env=None):
            return gymnasium.wrappers.TimeLimit(old_env, 2)

    worker, mine = ready(DefaultWorker), Counting()
    first = worker.env
    worker.update_env(Wrapping())
    assert (first.is_closed, worker.rollout().n_steps) == (False, 2)
    worker.update_env(ExistingEnvUpdate(mine))
    assert (first.is_closed, worker.env) == (True, mine)
    worker.update_env(Counting)
    last = worker.env
    worker.shutdown()
    assert (mine.is_closed, last.is_closed) == (False, True)


def test_set_task_reuses_only_an_env_of_its_own_kind():
    def short():
        return gymnasium.wrappers.OrderEnforcing(Counting(1))

    worker = ready(DefaultWorker, env=SetTaskUpdate(short, 2.0))
    first = worker.env
    worker.update_env(SetTaskUpdate(short, 3.0))
    assert (worker.env, worker.rollout().rewards.tolist()) == (first, [3])
    worker.update_env(SetTaskUpdate(lambda: Counting(2), 4.0))
    assert worker.rollout().rewards.tolist() == [4, 4]
    with pytest.raises(TypeError, match="needs an env with set_task"):
        worker.update_env(SetTaskUpdate("CartPole-v1", 1))


class Tallying(Counting):
    def set_task(self, task):
        self.reward += 1


class Tallied(Constant):
    def set_param_values(self, values):
        self.value = self.value + 1


def test_updates_do_not_pile_up(make_sampler):
    sampler = make_sampler(Tallied(), Tallying(reward=0), **fragments(2))
    for step in range(20):
        task = SetTaskUpdate(Tallying, float(step))
        sampler.obtain_samples(0, 1, value(step), [[task, None] if step % 2 else [None, task]])
    batch = copy.deepcopy(sampler).obtain_samples(0, 1, None)  # a new worker, by the journals
    assert (batch.actions.ravel().tolist(), batch.rewards.tolist()) == ([1, 1], [1, 1])


def test_partial_parameters_all_reach_a_new_worker(make_sampler):
    class Piecemeal(Constant):
        def set_param_values(self, values):
            vars(self).update(values)

    sampler = make_sampler(Piecemeal(), Counting())
    for update in (value(1), {"other": 1}, value(2), {"other": 2}):
        sampler.obtain_samples(0, 1, update)
    assert set(copy.deepcopy(sampler).obtain_samples(0, 1, None).actions.ravel()) == {2}


def test_ctrl_c_loses_no_update(make_sampler):
    interruptions = [KeyboardInterrupt]

    class Interrupted(Counting):
        def step(self, action):
            if interruptions:
                raise interruptions.pop()
            return super().step(action)

    sampler = make_sampler(Constant(1), Interrupted(), n_workers=2)
    with pytest.raises(KeyboardInterrupt):
        sampler.obtain_exact_trajectories(1, value(2))
    assert sampler.obtain_exact_trajectories(1, None).actions.ravel().tolist() == [2] * 6


@pytest.mark.slow
def test_torch_is_seeded_even_if_a_policy_first_imports_it():
    pytest.importorskip("torch")
    script = """
import sys
from trajkit.testing import make_sampler
def policy(observations):
    import torch
    return torch.rand(1, 1)
assert "torch" not in sys.modules
first, second = [make_sampler(policy, "Pendulum-v1").obtain_samples(0, 1, None) for _ in range(2)]
assert first == second
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_progress_bar(make_sampler, capsys):
    make_sampler(Constant(), Counting(600), progress=True).obtain_samples(0, 600, None)
    assert "/600" in capsys.readouterr().err
    make_sampler(Constant(), Counting()).obtain_samples(0, 1, None)
    assert capsys.readouterr().err == ""


def test_factory():
    factory = WorkerFactory(seed=1, n_workers=2, worker_class=VecWorker)
    assert isinstance(factory(1), VecWorker)
    assert factory.prepare_worker_messages("a", str.upper) == ["A", "A"]
    assert factory.prepare_worker_messages(["a", "b"]) == ["a", "b"]
    assert WorkerFactory(seed=None).n_workers >= 1
    with pytest.raises(ValueError, match="from 0 to 1"):
        factory(2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seed": -1}, ValueError, "seed must be"),
        ({"n_workers": 0}, ValueError, "n_workers must be"),
        ({"max_episode_length": 0}, ValueError, "max_episode_length must be"),
        ({"worker_args": {"n_envs": 2}}, TypeError, "Cannot make a DefaultWorker"),
        (fragments(0), ValueError, "n_envs must be"),
        ({"timeout": 5}, ValueError, "cannot honour timeout"),
        ({"policy": Constant}, TypeError, "Expected a policy"),
        ({"policy": value(1)}, TypeError, "Expected a policy"),
        ({"env": 3}, TypeError, "has no reset"),
        ({"env": threading.Lock()}, TypeError, r"Cannot copy the env \(lock\)"),
        ({"env": [[Counting()] * 2]}, ValueError, "one for each of its 1 lanes"),
    ],
)
def test_bad_arguments(arguments, error, message, make_sampler):
    with pytest.raises(error, match=message):
        make_sampler(**{"policy": Constant(), "env": Counting(), **arguments})


@pytest.mark.parametrize("count", [0, -1, 1.5, "3", None])
def test_a_bad_count(count, make_sampler):
    with pytest.raises(ValueError, match="num_samples must be an integer"):
        make_sampler(Constant(), Counting()).obtain_samples(0, count, None)


@pytest.mark.parametrize("phase", ["start", "step", "collect"])
def test_a_phase_under_its_name_in_garage_2021_is_refused(phase):
    methods = {f"{phase}_episode": lambda self: getattr(DefaultWorker, f"{phase}_rollout")(self)}
    with pytest.raises(TypeError, match=f"Ported.{phase}_episode would never.*{phase}_rollout"):
        ready(type("Ported", (DefaultWorker,), methods))
    methods[f"{phase}_rollout"] = methods[f"{phase}_episode"]
    assert ready(type("Ported", (DefaultWorker,), methods)).rollout().lengths.tolist() == [3]


@pytest.mark.parametrize("sampler_class", [LocalSampler, VecSampler])
def test_a_constructor_may_give_the_worker_its_env_and_policy(sampler_class):
    closed = []

    class Own(Counting):
        def close(self):
            closed.append(self)

    class Early(FragmentWorker):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.update_env(Own)
            self.update_agent(Constant())

    factory = WorkerFactory(seed=0, n_workers=1, worker_class=Early, worker_args={"n_envs": 2})
    with sampler_class(factory, None, None) as sampler:
        assert sampler.obtain_samples(0, 1, None).n_steps == 2
    assert len(closed) == 2


def test_an_env_whose_step_gives_an_object_is_told_what_to_return():
    class EnvStep:
        pass

    class Garage:
        observation_space = action_space = gymnasium.spaces.Box(0, 1, (1,))

        def reset(self):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return EnvStep()

    with pytest.raises(TypeError, match=r"\(observation, reward.*Garage.step returned a EnvStep"):
        ready(DefaultWorker, lambda seen: seen, Garage()).rollout()
