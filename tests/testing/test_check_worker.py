"""check_worker, on right workers and on one with each bug that it looks for."""

import copy
import threading

import numpy as np
import pytest

from trajkit import StepType, TrajectoryBatch
from trajkit.envs import spec_of
from trajkit.sampler import DefaultWorker, FragmentWorker, VecWorker, Worker
from trajkit.testing import check_worker


class Plain(Worker):
    """The loop that a user would write. `bug` names what it does wrong."""

    def __init__(self, *, bug=None, handle=None, **arguments):
        super().__init__(**arguments)
        self.bug = bug
        self.agent = self.env = None
        self.buffers = {}
        seeds = {
            "unseeded": None,
            "one seed for all": self._seed,
            "seed plus number": self._seed + self._worker_number,
        }
        self.rng = np.random.default_rng(seeds.get(bug, [self._seed, self._worker_number]))

    def update_agent(self, update):
        if hasattr(update, "get_action"):
            self.agent = self.agent if self.bug == "keeps the policy" and self.agent else update
        elif update is not None and self.bug != "ignores parameters":
            self.agent.set_param_values(update)

    def update_env(self, update):
        if update is not None and not (self.bug == "keeps the env" and self.env):
            self.env = update

    def rollout(self):
        bug = self.bug
        keep = (lambda value: value) if bug == "aliases observations" else np.copy
        observations = [keep(self.env.reset(seed=int(self.rng.integers(2**31)))[0])]
        if bug != "never resets":
            self.agent.reset()
        actions, rewards, infos, calls = [], [], [], []
        terminated = False
        while not terminated and len(actions) < self._max_episode_length + (bug == "overruns"):
            action, agent_info = self.agent.get_action(observations[-1])
            observation, reward, terminated, _, info = self.env.step(action)
            observations.append(keep(observation))
            actions.append(action.clip(-1, 1) if bug == "clips" else action)
            rewards.append(reward)
            infos.append(info if bug == "aliases infos" else copy.deepcopy(info))
            calls.append(int(agent_info["calls"]))
        count = len(actions)
        if bug == "timeout wins":
            terminated = terminated and count < self._max_episode_length
        step_types = [StepType.MID if bug == "no FIRST" else StepType.FIRST]
        step_types += [StepType.MID] * (count - 1)
        step_types[-1] = (
            StepType.TERMINAL if terminated or bug == "no TIMEOUT" else StepType.TIMEOUT
        )
        if bug == "reuses its buffer":
            buffer = self.buffers.setdefault(count, np.zeros(count))
            buffer.setflags(write=True)
            buffer[:], rewards = rewards, buffer
        rows = np.array(observations, np.float32 if bug == "casts" else None)
        batch = TrajectoryBatch(
            spec_of(self.env),
            rows[1:] if bug == "next observations" else rows[:-1],
            rows[-2:-1] if bug == "loses the final one" else rows[-1:],
            np.array(actions),
            np.roll(rewards, 1) if bug == "shifts rewards" else rewards,
            {} if bug == "drops infos" else {"steps": np.array([info["steps"] for info in infos])},
            {"calls": np.array(calls)},
            step_types,
            [count],
        )
        return batch.to_trajectory_list() if bug == "returns paths" else batch


@pytest.mark.parametrize(
    ("worker_class", "worker_args"),
    [
        (Plain, None),
        (DefaultWorker, None),
        (VecWorker, {"n_envs": 3}),
        (FragmentWorker, None),
        (FragmentWorker, {"n_envs": 2, "timesteps_per_call": 3}),
    ],
)
def test_right_workers_pass(worker_class, worker_args):
    check_worker(worker_class, worker_args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("returns paths", "sampling: .*must return a TrajectoryBatch"),
        ("casts", "observations: the env gave float64"),
        ("aliases observations", "observations: .*envs reuse buffers"),
        ("next observations", "observations: some come from an episode's end"),
        ("overruns", "observations: .*stop at a termination or at max_episode_length"),
        ("loses the final one", "observations: last_observations at trajectory 0"),
        ("clips", "steps: actions at trajectory 0, step 0: got 1.0, expected 10.0"),
        ("shifts rewards", "steps: rewards at trajectory"),
        ("aliases infos", r"steps: env_infos\['steps'\] at .*reuse their dicts"),
        ("drops infos", r"steps: env_infos\['steps'\] is missing"),
        ("no FIRST", "endings: .*got 'MID', expected 'FIRST'"),
        ("no TIMEOUT", "endings: .*step 3: got 'TERMINAL', expected 'TIMEOUT'"),
        ("timeout wins", "endings: .*step 3: got 'TIMEOUT', expected 'TERMINAL'"),
        ("never resets", "policy resets: "),
        ("ignores parameters", "updates: after update_agent with new parameters"),
        ("keeps the policy", "updates: after update_agent with a new policy"),
        ("keeps the env", "updates: after update_env"),
        ("unseeded", "seeding: two runs with one seed differ"),
        ("one seed for all", "seeding: episodes repeat"),
        ("seed plus number", "seeding: the seeds 0 and 1 share episodes"),
        ("reuses its buffer", "buffers: later rollouts changed a batch, in rewards"),
    ],
)
def test_each_fault_is_found_alone(bug, message):
    with pytest.raises(AssertionError, match=message) as caught:
        check_worker(Plain, {"bug": bug})
    assert str(caught.value).count("\n- ") == 1


def test_arguments_that_cannot_travel():
    with pytest.raises(AssertionError, match="pickling: raised TypeError"):
        check_worker(Plain, {"handle": threading.Lock()})


def test_bad_arguments():
    with pytest.raises(TypeError, match="Expected a Worker class"):
        check_worker(Plain(seed=0, max_episode_length=3, worker_number=0))
    with pytest.raises(TypeError, match="n_lanes"):
        check_worker(VecWorker, {"n_lanes": 2})
