"""An env that resets without saying so is refused, and a right one is not."""

import functools
import pickle
import re

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as vector_wrappers

from tests.envs.batched import WalkerVectorEnv, drift, sampler_of
from tests.envs.everywhere import IN_PROCESSES, no_warning, one_warning, open_sampler, sample
from tests.envs.self_resetting import (
    Bandit,
    CallsReset,
    Clock,
    Drifting,
    Native,
    Turning,
    Undeclared,
)
from tests.sampler.parts import zeros
from tests.simulated_device import DEVICE, SimulatedDevice
from trajkit import Collector, evaluate
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy
from trajkit.sampler import DefaultWorker, WorkerError
from trajkit.testing import check_env

REFUSAL = "resets itself in the same step"


UNDECLARED = r"does not declare its autoreset mode.*env.metadata = \{'autoreset_mode'"
WAY_OUT = "env.trajkit_checks = False"


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("resets", ["same step", "next step"])
def test_a_vector_env_that_declares_no_mode_is_refused_before_it_steps(resets):
    env = Undeclared(resets, (5, 7), pay=0.0, spread=1)
    assert spec_of(env).observation_space.shape == (1,)
    for use in (
        lambda: open_sampler(env),
        lambda: open_sampler(vector_wrappers.RecordEpisodeStatistics(env), 9, kind="VecSampler"),
        lambda: Collector(env, zeros, steps=8),
        lambda: evaluate(zeros, env, 2, seed=0),
    ):
        with pytest.raises(ValueError, match=UNDECLARED):
            use()
    assert not hasattr(env, "time")


def test_the_line_in_the_refusal_declares_the_mode():
    env = Undeclared("next step", (5, 7))
    with pytest.raises(ValueError) as caught:
        open_sampler(env)
    exec(re.search(r"env.metadata = \{.*?\}", str(caught.value))[0])
    assert evaluate(zeros, env, 2, seed=0).last_observations.tolist() == [[5], [7]]


@pytest.mark.parametrize("kind", IN_PROCESSES)
def test_refusals_come_out_of_processes(kind):
    with open_sampler(lambda: Native("same step"), 20, kind=kind) as sampler:
        for update, refusal in (None, REFUSAL), (CallsReset, REFUSAL):
            with pytest.raises(WorkerError, match=refusal):
                sampler.obtain_samples(0, 1, None, update)
        with pytest.raises(WorkerError, match=UNDECLARED):
            sampler.obtain_samples(0, 1, None, lambda: Undeclared("same step"))


def test_a_mode_in_the_metadata_that_all_vector_envs_share_is_no_declaration(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    env = Undeclared("same step")
    del env.metadata
    with pytest.raises(ValueError, match=UNDECLARED):
        sample(env, 20)


@pytest.mark.parametrize("wrap", [lambda env: env, vector_wrappers.RecordEpisodeStatistics])
@pytest.mark.parametrize(("ticks", "steps"), [(20, 1), (1, 40), (None, 100)])
def test_a_reward_on_a_reset_tick_shows_a_false_mode(wrap, ticks, steps):
    env = Native("same step", (5, 7), spread=1, says=AutoresetMode.NEXT_STEP)
    with pytest.raises(ValueError, match=f"declares next-step autoreset, but paid.*{WAY_OUT}"):
        sample(wrap(env), ticks, steps)


class Reporting(Native):
    """Puts the observations that it returns under `key`."""

    def __init__(self, key, offset, *arguments, **options):
        super().__init__(*arguments, **options)
        self.key, self.offset = key, offset

    def step(self, actions):
        observations, *results, _ = super().step(actions)
        return observations, *results, {self.key: observations + self.offset}


@pytest.mark.parametrize(
    ("env", "evidence"),
    [
        (Native("same step", (4, 4), pay=0.0), "ended on its first observation"),
        (Native("same step", (4, 4), says="Disabled"), "ended on its first observation"),
        (Native("never", pay=0.0), "in the step that should have reset it"),
        (Native("never", (5, 7), says="Disabled"), "changed the observations of the others"),
        (Reporting("final_obs", 0, "same step", (3, 4), spread=1, says="SameStep"), "next one's"),
        (Reporting("final_obs", 0, "next step", (3, 4), spread=1, says="SameStep"), "next one's"),
        (Reporting("final_obs", 1, "same step", spread=1, says="Disabled"), "only in info"),
        (Reporting("terminal_observation", 1, "same step", pay=0.0, spread=1), "only in info"),
    ],
)
def test_other_evidence_of_a_false_mode(env, evidence):
    with pytest.raises(ValueError, match=evidence):
        sample(env, 30)


@pytest.mark.parametrize("spread", [0, 1])
@pytest.mark.parametrize("lengths", [(12, 12), (1, 2), (3, 5, 11)])
def test_a_right_vector_env_samples_in_silence(lengths, spread):
    with no_warning():
        batch = sample(Native("next step", lengths, spread=spread), 500)
    assert set(batch.lengths[batch.timeouts[batch.lengths.cumsum() - 1]]) == set(lengths)


def test_a_next_step_env_may_end_where_it_starts():
    class Round(Native):
        def observe(self):
            return super().observe() % 4

    assert sample(Round("next step", (4, 4)), 30).timeouts.sum() == 12


def test_a_wrapper_may_pay_on_a_reset_tick():
    env = Native("next step", says=AutoresetMode.NEXT_STEP)
    env = vector_wrappers.TransformReward(env, lambda rewards: rewards - 3)
    assert sample(env, 40).rewards.tolist() == [-2] * 74


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_tensors_are_checked_in_the_one_wait_of_a_tick(mode):
    with SimulatedDevice() as device:
        env = WalkerVectorEnv(3, mode, DEVICE, has_final=False, has_infos=False)
        env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        with sampler_of(drift, env, 20, on_device=True) as sampler:
            if mode == "SameStep":
                with pytest.raises(ValueError, match=REFUSAL):
                    sampler.obtain_samples(0, 1, None)
                return
            sampler.obtain_samples(0, 1, None)
            device.clear()
            sampler.obtain_samples(0, 1, None)
            assert sum("finish_step" in wait for wait in device.waits) == 20


def test_lanes_that_freeze_while_another_resets_are_refused():
    with pytest.raises(ValueError, match=f"other lanes have repeated their obs.*{WAY_OUT}"):
        sample(Native("next step", (5, 7, 11), freezes=True), 60)


@pytest.mark.parametrize(
    "env",
    [
        CallsReset(spread=1),
        CallsReset(flag="terminated", nested=True),
        gymnasium.wrappers.TimeLimit(CallsReset(spread=1), 50),
        Drifting("with an info", spread=1),
    ],
)
def test_a_single_env_that_shows_its_reset_is_refused(env):
    with pytest.raises(ValueError, match=REFUSAL):
        sample(env)
    with pytest.raises(ValueError, match=REFUSAL):
        sample(env, 20, n_envs=3, kind="VecSampler")
    with pytest.raises(ValueError, match=REFUSAL):
        evaluate(zeros, env, 1, seed=0)
    with pytest.raises(AssertionError, match="resets itself"):
        check_env(env, steps=100)


def test_gyms_autoreset_wrapper_is_refused():
    gym = pytest.importorskip("gym")

    class Old(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)

        def reset(self, seed=None):
            self.time = 0
            return 0, {}

        def step(self, action):
            self.time += 1
            return self.time, 0.0, False, self.time == 4, {}

    with pytest.raises(ValueError, match=REFUSAL):
        sample(lambda: gym.wrappers.AutoResetWrapper(Old()))


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_episodes_that_end_on_their_first_observation_are_refused(mode):
    def sampled(make):
        return sample(
            SyncVectorEnv([make] * 2, autoreset_mode=mode) if mode else make, 60, n_envs=2
        )

    def vouched_for():
        env = Clock()
        env.trajkit_checks = False
        return env

    with pytest.raises(ValueError, match=f"ended on its first observation.*{WAY_OUT}"):
        sampled(functools.partial(Drifting, "inline"))
    with no_warning():
        for right in (Turning, vouched_for):
            assert sampled(right).timeouts.sum() >= 8


RIGHT = [
    Drifting(),
    Drifting(spread=100),
    CallsReset("after observing"),
    Turning(),
    Bandit(),
    Bandit(5),
    "CartPole-v1",
    "Pendulum-v1",
    "FrozenLake-v1",
    "Blackjack-v1",
]


@pytest.mark.parametrize("env", RIGHT, ids=str)
def test_right_single_envs_sample_in_silence(env):
    made = gymnasium.make(env) if isinstance(env, str) else env
    with no_warning(), open_sampler(env, 450, policy=RandomPolicy(made)) as sampler:
        assert sampler.obtain_samples(0, 1, None).n_steps == 450


def test_a_watched_env_is_left_as_it_was_and_can_be_pickled():
    worker = DefaultWorker(seed=1, max_episode_length=None, worker_number=0)
    worker.update_env(CallsReset("after observing", spread=1))
    worker.update_agent(zeros)
    worker.rollout()
    assert "reset" not in vars(worker.env)
    assert pickle.loads(pickle.dumps(worker)).rollout() == worker.rollout()


@pytest.mark.parametrize("spread", [0, 1, 100])
@pytest.mark.parametrize("options", [{}, {"flag": "terminated", "length": 3, "nested": True}])
def test_check_env_finds_a_reset_by_its_effect(spread, options):
    with pytest.raises(AssertionError, match="autoreset: it resets itself"):
        check_env(Drifting("inline", spread, **options), steps=100)


def test_check_env_doubts_a_reset_in_the_next_step():
    for env in (Drifting("next step", spread=1), gymnasium.wrappers.Autoreset(Drifting())):
        with one_warning("resets itself in the step after an ending"):
            check_env(env, steps=100)


@pytest.mark.parametrize("env", [*RIGHT, Clock()], ids=str)
def test_check_env_passes_right_envs(env):
    with no_warning():
        check_env(env, steps=420 if env == "Pendulum-v1" else 100)


class AlwaysPays(Native):
    def step(self, actions):
        observations, rewards, *others = super().step(actions)
        return observations, np.ones_like(rewards), *others


@pytest.mark.parametrize(("lengths", "spread"), [((12, 12), 0), ((2, 3), 0), ((5, 7, 11), 1)])
@pytest.mark.parametrize(("ticks", "steps"), [(300, 1), (1, 40), (None, 100)])
def test_a_next_step_env_that_is_vouched_for_may_pay_for_its_resets(lengths, spread, ticks, steps):
    env = AlwaysPays("next step", lengths, spread=spread)
    env.trajkit_checks = False
    assert sample(env, ticks, steps) == sample(
        Native("next step", lengths, spread=spread), ticks, steps
    )


@pytest.mark.parametrize("spread", [0, 1, 100])
@pytest.mark.parametrize("lengths", [(12, 12), (2, 3), (5, 7, 11)])
def test_a_same_step_env_is_still_refused(lengths, spread):
    with pytest.raises(ValueError, match="resets itself in the same step"):
        sample(AlwaysPays("same step", lengths, spread=spread), 20)


class Reports(gymnasium.Wrapper):
    """Puts `report(observation)` in the info of an episode's last step."""

    def __init__(self, env, report):
        super().__init__(env)
        self.report = report

    def step(self, action):
        *results, info = self.env.step(action)
        if results[2] or results[3]:
            info = {
                "terminal_observation": self.report(info.get("terminal_observation", results[0]))
            }
        return *results, info


@pytest.mark.parametrize("report", [np.ndarray.tolist, np.float32])
def test_an_info_may_repeat_the_final_observation_in_another_type(report):
    with no_warning():
        batch = sample(lambda: Reports(Drifting(spread=1), report))
    assert batch.replace(env_infos={}) == sample(Drifting(spread=1))
    with pytest.raises(ValueError, match="resets itself in the same step"):
        sample(lambda: Reports(Drifting("with an info", spread=1), report))


@pytest.mark.parametrize("value", [True, "You won", {"hidden": 3}, [[1], [2, 3]]], ids=str)
def test_an_info_of_that_name_may_hold_something_else(value):
    with no_warning():
        batch = sample(lambda: Reports(Drifting(spread=1), lambda _: value))
    assert batch.replace(env_infos={}) == sample(Drifting(spread=1))


def test_an_array_of_that_name_that_cannot_be_compared_is_refused():
    with pytest.raises(ValueError, match=f"{REFUSAL}.*{WAY_OUT}"):
        sample(lambda: Reports(Drifting("with an info", spread=1), lambda final: final[None]))


class Cued(gymnasium.Env):
    """Starts from a random cue, and always ends on 0, which is one of the cues."""

    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return int(self.np_random.random() < 0.25), {}

    def step(self, action):
        self.time += 1
        return 2 * (self.time < 3), 0.0, self.time == 3, False, {}


@pytest.mark.parametrize(
    "env", [Cued, lambda: SyncVectorEnv([Cued]), lambda: AsyncVectorEnv([Cued])]
)
def test_an_env_whose_first_starts_are_its_ending_by_chance_is_not_refused(env):
    batch = evaluate(zeros, env, 6, seed=1)
    assert batch.observations[::3][:3].tolist() == [0] * 3
