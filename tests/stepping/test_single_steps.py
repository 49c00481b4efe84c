"""The short cuts for one step in each lane give what the general path gives."""

import collections
import contextlib
import functools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import trajkit
from tests.data import naive
from tests.stepping.stories import Story
from trajkit import Collector, TrajectoryBatch
from trajkit._loop import assembly
from trajkit._loop.one_tick import OneTickLoop
from trajkit.policies import FrameStack
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer
from trajkit.replay._single_steps import SingleSteps
from trajkit.sampler._supervision.scheduler import Scheduler

BOX = Box(-1, 1, (3,))
OBSERVATIONS = [BOX, Box(0, 255, (2, 3), np.uint8), Discrete(4), Dict(x=BOX, y=Discrete(2))]
SHORT_CUTS = [
    (Scheduler, "sample_alone"),
    (OneTickLoop, "step"),
    (assembly, "_all_have_stepped"),
    (SingleSteps, "add"),
]


class Paying(Story):
    """Its rewards and infos have the given kinds."""

    def __init__(self, spaces, longest, infos, pay, lane):
        super().__init__(spaces, longest, infos == "varied", lane)
        self.infos, self.pay = infos, pay

    def step(self, action):
        observation, reward, *ended, info = super().step(action)
        if self.infos == "numbers":
            info = {"x": np.float32(reward), "left": int(self.left), "is_even": self.left % 2 == 0}
        elif self.infos == "logged":
            info = {"success": reward > 90, "task_name": f"task {self.number}"}
        if isinstance(action, np.ndarray):
            action[...] = 0
        return observation, self.pay(reward), *ended, info


class Random:
    """It draws from the global generator, and overwrites what it is shown."""

    def __init__(self, space):
        self.space = space

    def get_actions(self, observations):
        count = len(next(iter(naive.leaves(observations).values())))
        for leaf in naive.leaves(observations).values():
            leaf[...] = 0
        shape = count, *self.space.shape
        return np.random.uniform(0, 2, shape).astype(self.space.dtype), {}

    def get_param_values(self):
        return {}

    def set_param_values(self, values):
        pass


class Recurrent(Random):
    def reset(self, do_resets=(True,)):
        self.paid = np.where(do_resets, 0.0, getattr(self, "paid", 0.0))

    def observe(self, actions, rewards):
        self.paid += rewards.reshape(len(rewards), -1).sum(1)
        actions[...] = rewards[...] = 0

    def get_actions(self, observations):
        return super().get_actions(observations)[0], {"state": {"paid": self.paid}}

    def final_info(self, observations, mask):
        return {"value": self.paid * mask}


@contextlib.contextmanager
def short_cuts(are_taken):
    """Gives how often each has done the work."""
    counts = collections.Counter()

    def watched(name, real, *args):
        result = real(*args) if are_taken else None
        counts[name] += bool(result)
        return result

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in SHORT_CUTS:
            call = functools.partial(watched, name, getattr(owner, name))
            patch.setattr(owner, name, lambda *args, call=call: call(*args))
        yield counts


def described(value):
    """Each leaf's path, type, dtype, shape and values, and whether it can be written."""
    if isinstance(value, dict):
        return type(value), [(key, described(own)) for key, own in value.items()]
    if not isinstance(value, np.ndarray):
        return value
    cells = list(map(described, value.flat)) if value.dtype == object else value.tobytes()
    return value.dtype, value.shape, cells, value.flags.writeable


def play(case, n_calls=24):
    spaces, n_lanes = (case["observations"], case["actions"]), case["n_lanes"]
    story = functools.partial(Paying, spaces, case["longest"], case["infos"], case["pay"])
    env = [functools.partial(story, lane) for lane in range(n_lanes)]
    if case["mode"]:
        env = functools.partial(SyncVectorEnv, env, autoreset_mode=case["mode"])
    policy = case["policy"](spaces[1])
    policy = FrameStack(policy, case["frames"]) if case["frames"] > 1 else policy
    size = {"steps": n_lanes, "n_envs": n_lanes, "max_episode_length": case["limit"]}
    with Collector(env, policy, seed=0, **size) as collector:
        spec, batches = collector.sampler.env_spec, []
        buffer = case["buffer"](spec, case["capacity"], frame_stack=case["frames"], seed=0)
        for call in range(n_calls):
            if call == case["interlude"]:
                collector.sampler.obtain_exact_trajectories(1, None)
            batches.append(collector.collect())
            if call != case["skipped"]:
                buffer.add(batches[-1])
    fields = [described(dict(sorted(batch._fields().items()))) for batch in batches]
    return fields, described(buffer._contents()), buffer._store.links.tolist()


def assert_equal_ways(case):
    with short_cuts(are_taken=True) as counts:
        quick = play(case)
    with short_cuts(are_taken=False):
        assert play(case) == quick
    return counts


CHOICES = {
    "observations": OBSERVATIONS,
    "actions": [Box(-2, 2, (2,)), Discrete(3)],
    "n_lanes": [1, 2, 3],
    "longest": [12, 3, 40],
    "infos": ["numbers", "varied", "logged", None],
    "pay": [float, np.float32, int],
    "mode": [None, None, None, None, "NextStep", "SameStep", "Disabled"],
    "policy": [Random, Recurrent],
    "frames": [1, 1, 1, 3],
    "limit": [None, 5, 1],
    "buffer": [functools.partial(ReplayBuffer, n_step=3), PrioritizedReplayBuffer],
    "capacity": [10, 2, 100],
    "interlude": [None, 9],
    "skipped": [None, 5],
}
USUAL = {name: values[0] for name, values in CHOICES.items()}


@pytest.mark.parametrize(
    "changes", [{}, {"policy": Recurrent, "n_lanes": 2, "limit": 5, "infos": "varied"}]
)
def test_a_usual_loop_takes_every_short_cut(changes):
    counts = assert_equal_ways(USUAL | changes)
    assert all(counts[name] > 2 for _, name in SHORT_CUTS)


def test_vector_rewards():
    assert assert_equal_ways(USUAL | {"pay": lambda reward: np.array([reward, 1])})["step"]


@pytest.mark.slow
@settings(max_examples=150, phases=[Phase.generate])
@given(st.fixed_dictionaries({name: st.sampled_from(own) for name, own in CHOICES.items()}))
def test_batches_and_replay_are_those_of_the_general_path(case):
    assert_equal_ways(case)


class Failing(Paying):
    def __init__(self, failure):
        super().__init__((BOX, BOX), 1000, None, float, 0)
        self.failure, self.n_steps = failure, 0

    def step(self, action):
        observation, reward, *others = super().step(action)
        self.n_steps += 1
        if self.n_steps == 5 and isinstance(self.failure, type):
            raise self.failure
        return observation, self.failure if self.n_steps == 5 else reward, *others


@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [
        (np.nan, ValueError, "finite, but got nan in worker 0, lane 0, step 4 of"),
        (np.ones(2), ValueError, "must keep one shape"),
        ("much", ValueError, "must be a number"),
        (OSError, OSError, None),
        (KeyboardInterrupt, KeyboardInterrupt, None),
    ],
)
def test_after_a_failed_step_a_new_episode_starts(failure, error, message):
    env = functools.partial(Failing, failure)
    with Collector(env, Random(BOX), steps=1, n_envs=1, seed=0) as collector:
        before = [collector.collect() for _ in range(4)][-1].provenance
        with pytest.raises(error, match=message):
            collector.collect()
        after = TrajectoryBatch.concatenate(*[collector.collect() for _ in range(3)]).provenance
    assert after["start_step"].tolist() == [0, 1, 2]
    assert after["episode_id"][0] != before["episode_id"][0]
    assert collector.total_env_steps == 7


def test_a_checkpoint_or_a_pickle_between_steps_goes_on_alike(tmp_path):
    env = gymnasium.make("Pendulum-v1")
    with Collector(env, Random(env.action_space), steps=1, n_envs=1, seed=0) as collector:
        buffer = ReplayBuffer(collector.sampler.env_spec, 8)
        for _ in range(5):
            buffer.add(collector.collect())
        trajkit.save_checkpoint(tmp_path / "run", collector=collector, buffer=buffer)
        views, expected = [], described(buffer._contents())
        pickled = pickle.dumps(buffer, 5, buffer_callback=views.append)
        loaded = trajkit.load_checkpoint(tmp_path / "run")
        with loaded["collector"] as resumed:
            for _ in range(6):
                buffer.add(collector.collect())
                loaded["buffer"].add(resumed.collect())
    assert described(loaded["buffer"]._contents()) == described(buffer._contents())
    assert described(pickle.loads(pickled, buffers=views)._contents()) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: {"observations": batch.observations.astype(np.float64) + 1e-12},
        lambda batch: {"rewards": batch.rewards.astype(np.float32)},
        lambda batch: {"provenance": None},
        lambda batch: {"provenance": {k: v * 0 - 1 for k, v in batch.provenance.items()}},
        lambda batch: {"provenance": {**batch.provenance, "lane": np.zeros(1, np.int32)}},
        lambda batch: {"last_observation_known": [False], "step_types": [3]},
    ],
)
def test_replay_takes_a_batch_of_another_kind_among_single_steps(change):
    with Collector(functools.partial(Failing, 0.0), Random(BOX), steps=1, n_envs=1) as collector:
        batches = [collector.collect() for _ in range(6)]
    batches[3] = batches[3].replace(**change(batches[3]))
    contents = []
    for are_taken in True, False:
        buffer = ReplayBuffer(batches[0].env_spec, 8, seed=0)
        with short_cuts(are_taken):
            for batch in batches:
                buffer.add(batch)
        contents.append(described(buffer._contents()))
    assert contents[0] == contents[1]
