"""A replay buffer as a list of steps, each of which holds all that it needs."""

import dataclasses
from typing import Any

import numpy as np

from trajkit import StepType, TimeStepBatch
from trajkit.data import _columns as columns


@dataclasses.dataclass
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
    place: tuple | None  # (episode id, step in it)
    priority: float
    next: "Step | None" = None
    previous: "Step | None" = None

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
        new, joins, claimed = [], [], []
        for part in batch.split():
            place, before = None, None
            first = columns.take(part.observations, 0)
            if not is_unordered and part.provenance is not None:
                place = (part.provenance["episode_id"][0], part.provenance["start_step"][0])
                before = self._continued([*self.steps.values(), *new], claimed, place, first)
                claimed.append(before)
            told = None
            if not is_unordered and "observations" in (part.history or {}):
                frames = columns.take(part.history["observations"], 0)
                told = [columns.take(frames, i) for i in range(1 - self.frame_stack, 0)]
            if before is not None and told and not columns.equal(told, before.stack[1:]):
                before = None
            if before is not None:
                earlier = before.stack[1:]
            elif self.frame_stack == 1 or not self._starts_mid_episode(part):
                earlier = [columns.map_leaves(np.zeros_like, first)] * (self.frame_stack - 1)
            elif told:
                earlier = told
            else:
                return False
            for row in range(len(part.rewards)):
                stack = [*earlier, columns.take(part.observations, row)]
                earlier = stack[1:]
                has_prev = not is_unordered and part.history is not None
                step = Step(
                    self.added + len(new),
                    stack,
                    columns.take(part.next_observations, row),
                    part.actions[row],
                    part.rewards[row],
                    part.step_types[row],
                    part.env_infos["note"][row] if "note" in part.env_infos else None,
                    part.agent_infos["state"][row],
                    part.prev_actions[row] if has_prev else None,
                    part.prev_rewards[row] if has_prev else None,
                    None if place is None else (place[0], place[1] + row),
                    self.top,
                )
                if before is not None:
                    joins.append((before, step))
                new.append(step)
                before = step
        for before, step in joins:
            before.next, step.previous = step, before
        self.added += len(new)
        self.steps = {step.id: step for step in [*self.steps.values(), *new][-self.capacity :]}
        return True

    @staticmethod
    def _continued(steps, claimed, place, first):
        for step in reversed(steps):
            if (
                step.place == (place[0], place[1] - 1)
                and step.step_type < StepType.TERMINAL
                and step.next is None
                and all(step is not taken for taken in claimed)
                and columns.equal(step.next_observation, first)
            ):
                return step
        return None

    @staticmethod
    def _starts_mid_episode(part):
        if part.provenance is not None:
            return part.provenance["start_step"][0] > 0
        told = any(np.any(leaf) for _, leaf in columns.leaves(part.history or {}))
        return part.step_types[0] == StepType.MID or told

    def update(self, ids, priorities):
        for index, priority in zip(ids, priorities):
            if index in self.steps:
                self.steps[index].priority = priority
                self.top = max(self.top, priority)

    def run(self, index, before, length):
        """The steps around one, and how many of them are before it."""
        steps = [self.steps[index]]
        while len(steps) < length and steps[-1].next is not None:
            steps.append(steps[-1].next)
        lead = 0
        while lead < before and not self.starts_run(steps[0]):
            steps.insert(0, steps[0].previous)
            lead += 1
        return steps, lead

    def starts_run(self, step):
        return step.previous is None or step.previous.id not in self.steps

    def window(self, index):
        """Its reward, its discount and its last step."""
        steps, _ = self.run(index, 0, self.n_step)
        reward = sum(self.discount**k * step.reward for k, step in enumerate(steps))
        is_terminal = steps[-1].step_type == StepType.TERMINAL
        return reward, 0.0 if is_terminal else self.discount ** len(steps), steps[-1]
