"""Random histories of adds, samples, updates and pickles, checked against a list of steps."""

import collections
import itertools
import pickle
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.data.naive import leaves, plain, stack
from tests.data.naive import row as row_of
from tests.replay.builders import as_arrays, in_stream, on_device
from tests.replay.naive import NaiveBuffer
from trajkit import EnvSpec, StepType, TimeStepBatch, TrajectoryBatch
from trajkit.io import Dataset
from trajkit.replay import Hindsight, PrioritizedReplayBuffer, ReplayBuffer
from trajkit.replay._links import FRAMES, RESERVED
from trajkit.replay._shared import from_contents

BOX = spaces.Box(0, np.inf, (2,), np.float32)
GOAL = spaces.Box(-np.inf, np.inf, (1,))
NESTED = spaces.Dict(
    {
        "arm": spaces.Tuple([BOX, spaces.Discrete(10**6)]),
        "img": spaces.Box(0, 255, (3, 3), "u1"),
        "achieved_goal": GOAL,
        "desired_goal": GOAL,
    }
)
ALPHA, BETA, DISCOUNT = 0.5, 0.7, 0.9
# Each with whether the final observation is known.
ENDINGS = (
    [(None, True)] * 8
    + [(StepType.TERMINAL, True), (StepType.TIMEOUT, True)] * 2
    + [(StepType.TERMINAL, False), (StepType.TIMEOUT, False)]
)
FORMS = ["fragments"] * 5 + ["twice", "lost", "anonymous", "steps", "tensors", "dataset"]
HISTORIES, NOTES, DTYPES = [True, True, False], [1, 1, 0.5, None], [np.float32] * 9 + [np.float64]
PRIORITIES = [0.01, 0.5, 3.0, 40.0]
PLACES = ["memory", "device", "directory"]
STRATEGIES = ["future", "final", "episode", None]
RELOADS = ["pickle", "out of band", "state", *PLACES]


def is_over(achieved, desired, _):
    return (achieved + 2 * desired)[..., 0] % 3 == 0


def is_over_for_one(achieved, desired, _):
    """As Gymnasium-Robotics has it: one bool, whatever the shapes."""
    return bool(is_over(achieved, desired, _).all())


TERMINATIONS = [None, is_over, is_over_for_one]


class Lane:
    """An episode as far as it has gone. Its first action and reward are the zeros before it."""

    def __init__(self, episode_id, first):
        self.episode_id, self.codes, self.actions = episode_id, [first], [0]


class Machine(RuleBasedStateMachine):
    def __init__(self, prioritized, n_step, frame_stack, nested):
        super().__init__()
        self.prioritized, self.n_step, self.frame_stack = prioritized, n_step, frame_stack
        self.nested = nested
        self.spec = EnvSpec(NESTED if nested else BOX, spaces.Discrete(10**6))
        self.lanes, self.seen = {}, [0]
        self.episode_ids, self.counter = itertools.count(), itertools.count(1)
        self.stream, self.lane_steps = 0, collections.Counter()
        self.directory = tempfile.TemporaryDirectory()

    def teardown(self):
        self.directory.cleanup()

    @initialize(
        capacity=st.sampled_from([11, 1, 2, 5, 30]),
        vector_rewards=st.booleans(),
        keep_prev=st.booleans(),
        repetitive=st.booleans(),
        streams=st.booleans(),
        place=st.sampled_from(PLACES),
        strategy=st.sampled_from(STRATEGIES),
        termination=st.sampled_from(TERMINATIONS),
    )
    def start(
        self, capacity, vector_rewards, keep_prev, repetitive, streams, place, strategy, termination
    ):
        self.vector_rewards, self.keep_prev = vector_rewards, keep_prev
        self.rng = np.random.default_rng(capacity)
        self.repetitive, self.streams = repetitive, streams
        options = {"n_step": self.n_step, "discount": DISCOUNT, "frame_stack": self.frame_stack}
        self.naive = NaiveBuffer(capacity, **options)
        options |= {"env_infos": ["note"], "agent_infos": ["state"], "keep_prev": keep_prev}
        if self.prioritized:
            options |= {"alpha": ALPHA, "beta": BETA}
        kind = PrioritizedReplayBuffer if self.prioritized else ReplayBuffer
        if self.nested and strategy:
            scale = np.array([1, -2] if vector_rewards else 1)
            options["hindsight"] = Hindsight(
                lambda achieved, desired, infos: np.multiply.outer(
                    (achieved - 3 * desired)[:, 0] + infos.get("note", 0), scale
                ),
                strategy=strategy,
                compute_terminated=termination,
            )
        self.hindsight = options.get("hindsight")
        self.buffer = kind(self.spec, capacity, seed=0, **options, **self.options_for(place))

    def options_for(self, place):
        places = {"device": {"device": "cpu"}, "directory": {"directory": self.directory.name}}
        return places.get(place, {})

    def new_code(self):
        return int(self.rng.integers(1, 3)) if self.repetitive else next(self.counter)

    def observations(self, codes, dtype):
        codes = np.array(codes, np.int64)
        box = np.stack([codes, 2 * codes], -1).astype(dtype)
        if not self.nested:
            return box
        return {
            "arm": (box, codes),
            "img": np.multiply.outer(codes, np.ones((3, 3))).astype("u1"),
            "achieved_goal": box[..., :1],
            "desired_goal": 0 - box[..., :1] ** 2 % 7,  # never above 0, unlike a new one
        }

    def rewards(self, actions):
        return np.multiply.outer(actions, [0.5, -1] if self.vector_rewards else 0.25)

    def fragment(self, index, length, ending, with_history, note, dtype):
        if index not in self.lanes:
            self.lanes[index] = Lane(next(self.episode_ids), self.new_code())
        lane = self.lanes[index]
        start, (ending, is_known) = len(lane.codes) - 1, ending
        lane.codes += [self.new_code() for _ in range(length)]
        lane.actions += [next(self.counter) for _ in range(length)]
        actions = np.array(lane.actions[start + 1 :])
        step_types = np.where(start + np.arange(length), StepType.MID, StepType.FIRST)
        if ending is not None:
            step_types[-1] = ending
            del self.lanes[index]
        before = np.array(lane.actions[start : start + 1])
        history = {"action": before, "reward": self.rewards(before)}
        if with_history:  # deeper than any buffer here needs
            history["observations"] = self.observations(
                [([0] * 3 + lane.codes[:start])[-3:]], dtype
            )
        provenance = {"episode_id": lane.episode_id, "start_step": start, "lane": index}
        batch = TrajectoryBatch(
            self.spec,
            self.observations(lane.codes[start:-1], dtype),
            self.observations([lane.codes[-1] * is_known], dtype),
            actions,
            self.rewards(actions),
            {"unwanted": actions} if note is None else {"note": actions * note},
            {"state": np.stack([actions, -actions], 1)},
            step_types,
            np.array([length]),
            history=history,
            provenance={k: np.array([v]) for k, v in {**provenance, "policy_version": 0}.items()},
            last_observation_known=np.array([is_known]),
        )
        self.lane_steps[index] += length
        return (
            in_stream(batch, self.stream, self.lane_steps[index] - length)
            if self.streams
            else batch
        )

    @rule(
        pieces=st.lists(
            st.tuples(
                st.integers(0, 2),
                st.integers(1, 4),
                st.sampled_from(ENDINGS),
            ),
            min_size=1,
            max_size=5,
        ),
        form=st.sampled_from(FORMS),
        with_history=st.sampled_from(HISTORIES),
        note=st.sampled_from(NOTES),
        dtype=st.sampled_from(DTYPES),
    )
    def add(self, pieces, form, with_history, note, dtype):
        parts = [self.fragment(*piece, with_history, note, dtype) for piece in pieces]
        if form == "lost":
            return
        batch = TrajectoryBatch.concatenate(*parts, *parts * (form == "twice"))
        if form == "anonymous":
            batch = batch.replace(provenance=None)
        elif form == "steps":
            if not batch.last_observation_known.all():
                return
            batch = TimeStepBatch.from_trajectory_batch(batch)
        given = on_device(batch, torch.device("cpu")) if form == "tensors" else batch
        if form == "dataset":
            given = Dataset(Path(self.directory.name, str(next(self.counter))), "a")
            given.append(batch)
        if not (form == "steps" and self.keep_prev) and self.naive.add(batch):
            self.buffer.add(given)
        else:
            before = plain(self.buffer._contents())
            with pytest.raises(ValueError, match=r"TimeStepBatch does not say|mid-episode"):
                self.buffer.add(given)
            assert plain(self.buffer._contents()) == before
        if self.naive.steps:
            self.sample()

    @rule(repeat_ids=st.booleans(), new_stream=st.booleans(), keep_episodes=st.booleans())
    def change_samplers(self, repeat_ids, new_stream, keep_episodes):
        """Open episodes that go on in a new stream are another sampler's, in the same states."""
        self.stream += new_stream
        if not keep_episodes:
            self.lanes = {}
            if repeat_ids:
                self.episode_ids, self.lane_steps = itertools.count(), collections.Counter()

    @rule(how=st.sampled_from(RELOADS))
    def reload(self, how):
        old = self.buffer
        if how == "pickle":
            self.buffer = pickle.loads(pickle.dumps(old))
        elif how == "out of band":
            buffers = []
            data = pickle.dumps(old, 5, buffer_callback=buffers.append)
            self.buffer = pickle.loads(data, buffers=buffers)
        elif how == "state":
            self.buffer = from_contents(self.spec, old._contents(), old.device, old.directory)
            self.buffer.hindsight = old.hindsight
        else:
            old.to(**self.options_for(how))

    @precondition(lambda self: self.naive.steps)
    @rule(count=st.integers(1, 6))
    def write_back(self, count):
        ids = self.rng.choice([-1, *self.seen[-50:]], (count, 2))
        states = self.rng.integers(0, 99, (count, 2, 2))
        self.buffer.update_agent_infos(ids, {"state": states})
        for index, state in zip(ids.flat, states.reshape(-1, 2)):
            if index in self.naive.steps:
                self.naive.steps[index].state = state
        self.sample()

    @precondition(lambda self: self.naive.steps)
    @rule(priorities=st.lists(st.sampled_from(PRIORITIES), min_size=1, max_size=6))
    def update(self, priorities):
        ids = self.rng.choice(self.seen[-200:], len(priorities))
        self.buffer.update_priorities(ids, priorities)
        self.naive.update(ids.tolist(), priorities)
        self.sample()

    def sample(self):
        sample = as_arrays(self.buffer.sample(2 * len(self.naive.steps)))
        self.check_weights(sample)
        for index, row in zip(*np.unique(sample.indices, return_index=True)):
            goal = None
            if self.hindsight and sample.observations["desired_goal"][row].max() > 0:
                goal = sample.observations["desired_goal"][row].reshape(-1)[-1:]
                assert goal in np.array(self.naive.goals(index, self.hindsight.strategy))
            reward, discount, last, is_terminal = self.window(index, goal)
            self.check_step(sample, row, self.naive.steps[index], last, goal)
            assert np.abs(sample.rewards[row] - reward).max() < 1e-9
            assert abs(sample.discounts[row] - discount) < 1e-12
            assert sample.terminals[row] == is_terminal

    def window(self, index, goal):
        if goal is None:
            return self.naive.window(index)

        def reward_of(step, goal):
            gap = float(step.next_observation["achieved_goal"][0]) - 3 * float(goal[0])
            return (gap + (step.info or 0)) * np.array([1, -2] if self.vector_rewards else 1)

        def is_terminal_for(step, goal):
            return is_over(step.next_observation["achieved_goal"], goal, None)

        ends = self.hindsight.compute_terminated and is_terminal_for
        return self.naive.relabelled_window(index, goal, reward_of, ends)

    @precondition(lambda self: self.naive.steps)
    @rule(length=st.integers(1, 5), burn_in=st.integers(0, 3), cross=st.booleans())
    def sample_sequences(self, length, burn_in, cross):
        sample = as_arrays(self.buffer.sample_sequences(4, length, burn_in, cross_episodes=cross))
        self.check_weights(sample)
        times = np.arange(length + burn_in)
        for row, index in enumerate(sample.indices):
            steps, lead = self.naive.run(index, burn_in, length, cross)
            padding = len(times) - len(steps)
            assert sample.step_ids[row].tolist() == [step.id for step in steps] + [-1] * padding
            assert list(sample.is_first[row]) == [step.is_first for step in steps] + [0] * padding
            assert np.array_equal(sample.valids[row], times < len(steps))
            assert np.array_equal(sample.loss_mask[row], (times >= lead) & (times < len(steps)))
            assert np.array_equal(sample.initial_state[row], steps[0].state)
            for time, step in enumerate(steps):
                self.check_step(sample, (row, time), step, step)
                assert np.array_equal(sample.rewards[row, time], step.reward)
                is_terminal = step.step_type == StepType.TERMINAL
                assert sample.terminals[row, time] == is_terminal
                assert sample.discounts[row, time] == (0 if is_terminal else DISCOUNT)
                if self.keep_prev:
                    assert sample.prev_actions[row, time] == step.prev_action
                    assert np.array_equal(sample.prev_rewards[row, time], step.prev_reward)
        padded = (sample.observations, sample.next_observations, sample.actions, sample.discounts)
        assert not any(leaf[~sample.valids].any() for leaf in leaves(padded).values())

    @precondition(lambda self: self.naive.steps)
    @rule()
    def sample_trajectories(self):
        runs = [
            self.naive.run(step.id, 0, np.inf)[0]
            for step in self.naive.steps.values()
            if self.naive.starts_run(step)
        ]
        for part in self.buffer.sample_trajectories(3).replace():  # which validates
            assert any(self.is_run(part, steps) for steps in runs)

    def is_run(self, part, steps):
        expected = {
            "observations": stack([step.stack[-1] for step in steps]),
            "next_observations": stack([step.next_observation for step in steps]),
            "actions": np.array([step.action for step in steps]),
            "rewards": np.array([step.reward for step in steps]),
            "step_types": np.array([step.step_type for step in steps]),
            "last_observation_known": np.array([steps[-1].is_known]),
        }
        if self.keep_prev:
            expected["prev_actions"] = np.array([step.prev_action for step in steps])
        return all(equal(getattr(part, k), value) for k, value in expected.items()) and (
            self.frame_stack == 1
            or equal(part.history["observations"], stack([stack(steps[0].stack[:-1])]))
        )

    def check_step(self, sample, at, step, last, goal=None):
        for given, frames in (
            (sample.observations, step.stack),
            (sample.next_observations, last.next_stack),
        ):
            if goal is not None:
                frames = [
                    {**each, "desired_goal": goal * each["arm"][1].astype(bool)} for each in frames
                ]
            expected = stack(frames) if self.frame_stack > 1 else frames[0]
            assert equal(row_of(given, at), expected)
        assert sample.actions[at] == step.action
        assert np.array_equal(sample.agent_infos["state"][at], step.state)
        infos = row_of(sample.env_infos, at)
        assert infos.keys() <= {"note", "_note"}
        assert (infos["note"] if infos.get("_note", "note" in infos) else None) == step.info

    def check_weights(self, sample):
        self.seen += sample.indices.tolist()
        priorities = np.array([self.naive.steps[index].priority for index in sample.indices])
        weights = (priorities**ALPHA) ** (-BETA if self.prioritized else 0)
        assert np.allclose(sample.weights, weights / weights.max())

    @invariant()
    def has_the_same_steps_and_no_spare_observations(self):
        assert len(self.buffer) == len(self.naive.steps)
        assert self.buffer.total_steps == self.naive.added
        store = self.buffer._store
        _, touched, n_free = store.counters
        in_use = np.unique(
            store.links[np.array(list(self.naive.steps), int) % store.capacity, FRAMES:]
        )
        assert np.count_nonzero(in_use) == touched - n_free - RESERVED


def equal(first, second):
    return plain(first) == plain(second)


pytestmark = [
    pytest.mark.filterwarnings("ignore:The steps of a TimeStepBatch"),
    pytest.mark.parametrize("nested", [False, True], ids=["box", "dict"]),
    pytest.mark.parametrize("frame_stack", [1, 3]),
    pytest.mark.parametrize("n_step", [1, 3]),
    pytest.mark.parametrize("prioritized", [False, True], ids=["uniform", "prioritized"]),
]


def test_buffer_agrees_with_a_list(prioritized, n_step, frame_stack, nested):
    run_state_machine_as_test(
        lambda: Machine(prioritized, n_step, frame_stack, nested),
        settings=settings(max_examples=settings().max_examples // 6, stateful_step_count=30),
    )


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [2, 13])
def test_it_agrees_through_a_long_life(prioritized, n_step, frame_stack, nested, capacity):
    """Hypothesis favours short lives, which seldom reach what happens after many overwrites."""
    rng = random.Random(f"{prioritized} {n_step} {frame_stack} {nested} {capacity}")
    machine = Machine(prioritized, n_step, frame_stack, nested)
    flags = [rng.random() < chance for chance in (0.5, 0.5, 0.5, 0.7)]
    machine.start(capacity, *flags, *map(rng.choice, (PLACES, STRATEGIES, TERMINATIONS)))
    machine.add([(0, 1, (None, True))], "fragments", True, 1, np.float32)
    for _ in range(60):
        count = rng.randint(1, 4)
        pieces = [(rng.randrange(3), rng.randint(1, 3), rng.choice(ENDINGS)) for _ in range(count)]
        machine.add(pieces, *map(rng.choice, (FORMS, HISTORIES, NOTES, DTYPES)))
        rng.choice(
            [
                lambda: machine.reload(rng.choice(RELOADS)),
                lambda: machine.write_back(3),
                lambda: machine.sample_sequences(6, 3, cross=True),
                machine.sample_trajectories,
                lambda: machine.sample_sequences(3, 3, cross=False),
                lambda: machine.update(rng.choices(PRIORITIES, k=5)),
            ]
        )()
        if rng.random() < 0.15:
            machine.change_samplers(*[rng.random() < chance for chance in (0.7, 0.4, 0.3)])
        machine.has_the_same_steps_and_no_spare_observations()
    machine.teardown()
