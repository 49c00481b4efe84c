"""A replay buffer as a list of steps, each of which holds all that it needs."""

import dataclasses
from typing import Any

import numpy as np

from tests.data.naive import leaves, plain, row, zeros_like
from trajkit import StepType, TimeStepBatch


@dataclasses.dataclass(eq=False)
class Step:
    id: int
    stack: list
    next_observation: Any
    action: Any
    reward: Any
    step_type: int
    info: Any  # None where the batch lacked it
    state: Any
    prev_action: Any
    prev_reward: Any
    place: tuple | None  # ((stream, episode id), step in it)
    priority: float
    is_first: bool
    lane: tuple | None  # (stream, lane, step in it)
    is_known: bool  # its next observation
    next: "Step | None" = None
    previous: "Step | None" = None
    next_episode: "Step | None" = None
    previous_episode: "Step | None" = None

    @property
    def next_stack(self):
        return [*self.stack[1:], self.next_observation]


class NaiveBuffer:
    def __init__(self, capacity, n_step, discount, frame_stack):
        self.capacity, self.n_step, self.discount = capacity, n_step, discount
        self.frame_stack = frame_stack
        self.steps = {}
        self.added = 0
        self.top = 1.0

    def add(self, batch):
        """Returns False, and changes nothing, where a buffer must refuse."""
        is_unordered = isinstance(batch, TimeStepBatch)
        if is_unordered and self.frame_stack > 1:
            return False
        new, joins, claimed, crossings = [], [], [], []
        for number, rows in enumerate(_rows_by_trajectory(batch)):
            place, before, history, lane = None, None, {}, None
            is_known = is_unordered or batch.last_observation_known[number]
            is_left_out = not is_known and batch.step_types[rows[-1]] != StepType.TERMINAL
            if is_left_out and len(rows) == 1:
                continue
            first = row(batch.observations, rows[0])
            if not is_unordered and batch.provenance is not None:
                origin = row(batch.provenance, number)
                place = ((origin.get("stream_id"), origin["episode_id"]), origin["start_step"])
                if "stream_id" in origin:
                    lane = (origin["stream_id"], origin["lane"], origin["lane_step"])
                before = self._continued([*self.steps.values(), *new], claimed, place, first)
                claimed.append(before)
            if not is_unordered and batch.history is not None:
                history = row(batch.history, number)
            told = None
            if "observations" in history:
                told = [row(history["observations"], i) for i in range(1 - self.frame_stack, 0)]
            if before is not None and told and plain(told) != plain(before.stack[1:]):
                before = None
            is_mid_episode = _starts_mid_episode(place, batch.step_types[rows[0]], history)
            if before is not None:
                earlier = before.stack[1:]
            elif self.frame_stack == 1 or not is_mid_episode:
                earlier = [zeros_like(first)] * (self.frame_stack - 1)
            elif told:
                earlier = told
            else:
                return False
            previous = history.get("action"), history.get("reward")
            for index in rows[:-1] if is_left_out else rows:
                stack = [*earlier, row(batch.observations, index)]
                earlier = stack[1:]
                if is_unordered:
                    following = row(batch.next_observations, index)
                elif index == rows[-1]:
                    following = row(batch.last_observations, number)
                else:
                    following = row(batch.observations, index + 1)
                step = Step(
                    self.added + len(new),
                    stack,
                    following,
                    batch.actions[index],
                    batch.rewards[index],
                    batch.step_types[index],
                    batch.env_infos["note"][index] if "note" in batch.env_infos else None,
                    batch.agent_infos["state"][index],
                    *previous,
                    None if place is None else (place[0], place[1] + index - rows[0]),
                    self.top,
                    batch.step_types[index] == StepType.FIRST
                    or (index == rows[0] and not is_mid_episode and not is_unordered),
                    lane and (*lane[:2], lane[2] + index - rows[0]),
                    is_known or index != rows[-1],
                )
                if lane and step.is_first:
                    endings = self._endings_before(step, [*self.steps.values(), *new], crossings)
                    crossings += [(endings[0], step)] if len(endings) == 1 else []
                if before is not None:
                    joins.append((before, step))
                new.append(step)
                before, previous = step, (step.action, step.reward)
        for before, step in joins:
            before.next, step.previous = step, before
        for before, step in crossings:
            before.next_episode, step.previous_episode = step, before
        self.added += len(new)
        self.steps = {step.id: step for step in [*self.steps.values(), *new][-self.capacity :]}
        return True

    @staticmethod
    def _endings_before(first, steps, crossings):
        return [
            step
            for step in steps
            if step.lane == (*first.lane[:2], first.lane[2] - 1)
            and step.step_type >= StepType.TERMINAL
            and step.next_episode is None
            and all(step is not taken for taken, _ in crossings)
        ]

    @staticmethod
    def _continued(steps, claimed, place, first):
        matches = [
            step
            for step in steps
            if step.place == (place[0], place[1] - 1)
            and step.step_type < StepType.TERMINAL
            and step.next is None
            and all(step is not taken for taken in claimed)
            and plain(step.next_observation) == plain(first)
        ]
        return matches[0] if len(matches) == 1 else None

    def update(self, ids, priorities):
        for index, priority in zip(ids, priorities):
            if index in self.steps:
                self.steps[index].priority = priority
                self.top = max(self.top, priority)

    def run(self, index, before, length, cross=False):
        """The steps around one, and how many of them are before it."""
        steps = [self.steps[index]]
        while len(steps) < length:
            step = steps[-1].next or (cross and steps[-1].next_episode)
            if not step:
                break
            steps.append(step)
        lead = 0
        while lead < before:
            step = steps[0].previous or (cross and steps[0].previous_episode)
            if not step or step.id not in self.steps:
                break
            steps.insert(0, step)
            lead += 1
        return steps, lead

    def starts_run(self, step):
        return step.previous is None or step.previous.id not in self.steps

    def window(self, index):
        """Its reward, its discount, its last step and whether that is terminal."""
        steps, _ = self.run(index, 0, self.n_step)
        reward = sum(self.discount**k * step.reward for k, step in enumerate(steps))
        is_terminal = steps[-1].step_type == StepType.TERMINAL
        return reward, 0.0 if is_terminal else self.discount ** len(steps), steps[-1], is_terminal

    def goals(self, index, strategy):
        """Those that a window may be given."""
        if not self.steps[index].is_known:
            return []
        steps, _ = self.run(index, np.inf if strategy == "episode" else 0, np.inf)
        goals = [step.next_observation["achieved_goal"] for step in steps if step.is_known]
        return goals[-1:] if strategy == "final" else goals

    def relabelled_window(self, index, goal, reward_of, is_terminal_for):
        """As `window`. The functions take a step and a goal."""
        reward, steps = 0, []
        for step in self.run(index, 0, self.n_step)[0]:
            if not step.is_known:
                break
            reward = reward + self.discount ** len(steps) * reward_of(step, goal)
            steps.append(step)
            ended = step.step_type == StepType.TERMINAL
            if is_terminal_for is not None:
                by_old_goal = is_terminal_for(step, step.next_observation["desired_goal"])
                ended = (ended and not by_old_goal) or is_terminal_for(step, goal)
            if ended:
                return reward, 0.0, step, True
        return reward, self.discount ** len(steps), steps[-1], False


def _rows_by_trajectory(batch):
    """Each step of a TimeStepBatch stands alone."""
    lengths = [1] * len(batch.rewards) if isinstance(batch, TimeStepBatch) else batch.lengths
    return [range(stop - length, stop) for length, stop in zip(lengths, np.cumsum(lengths))]


def _starts_mid_episode(place, step_type, history):
    if place is not None:
        return place[1] > 0
    return step_type == StepType.MID or any(np.any(leaf) for leaf in leaves(history).values())
