"""Noticing workers whose envs have one seed, and so give the same data."""

import functools
import hashlib
import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import columns

_MOST_BATCHES = 64
_MOST_LANES = 4  # of each worker
_MOST_TRAJECTORIES = 8  # of each lane, in a batch
_ENOUGH_STEPS = 32
_ENOUGH_STARTS = 6


class _Trajectory(NamedTuple):
    """Digests of its first observation, if that starts an episode, and of a few of its others."""

    start: bytes | None
    has_random_start: bool
    steps: bytes
    length: int


_Trajectories: TypeAlias = dict[tuple[int, int], _Trajectory]
"""A worker's first few in a batch, by their lane in the worker and their place in that lane."""


class TwinCheck:
    """Compares the first batches of each pair of workers, until they differ.

    Deterministic envs are alike in every worker, and that is no mistake. So a warning also needs a
    sign of randomness: episodes that start from various numbers that are not round, or a vector
    env whose lanes differ from each other.
    """

    def __init__(self) -> None:
        self._has_warned = False
        self.set_workers([], False)

    def set_workers(self, widths: Sequence[int], has_vector_envs: bool) -> None:
        """Begin again, for new envs with so many lanes in each worker."""
        self._widths, self._has_vector_envs = widths, has_vector_envs
        self._n_batches = 0
        numbers = range(0 if self._has_warned else len(widths))
        self._pairs = {pair: _Likeness() for pair in itertools.combinations(numbers, 2)}

    def look_at(self, batch: object) -> None:
        """Take what a call gives. It warns at most once."""
        if not self._pairs:
            return
        self._n_batches += 1
        is_late = self._n_batches > _MOST_BATCHES
        if is_late or not isinstance(batch, TrajectoryBatch) or batch.provenance is None:
            self._pairs = {}
            return
        trajectories = functools.cache(lambda number: _trajectories(batch, self._widths, number))
        for (first, second), likeness in list(self._pairs.items()):
            if not likeness.add(trajectories(first), trajectories(second)):
                del self._pairs[first, second]
            elif likeness.shows_one_seed(self._has_vector_envs):
                self._has_warned, self._pairs = True, {}
                warnings.warn(
                    f"Workers {first} and {second} give identical episodes or starts, so their "
                    "envs seem to ignore the seed of reset, as EnvPool does. Give a constructor "
                    "that requires one, as in `lambda seed: envpool.make(..., seed=seed)`.",
                    stacklevel=1,
                )
                return


class _Likeness:
    """What two workers have had in common."""

    def __init__(self) -> None:
        # Each worker's random-looking starts in its first lane, from its very first episode on.
        self._starts: tuple[list[bytes], list[bytes]] = [], []
        self._shared_starts: set[bytes] = set()
        self._n_steps = 0
        self._starts_differ = self._steps_differ = self._lanes_differ = False

    def add(self, first: _Trajectories, second: _Trajectories) -> bool:
        """Take their parts of a batch. Returns whether they may still have one seed."""
        for starts, own in zip(self._starts, (first, second)):
            starts += [
                each.start
                for (lane, _), each in own.items()
                if lane == 0 and each.start and each.has_random_start
            ]
        openings = set()
        for lane, index in first.keys() & second.keys():
            ours, theirs = first[lane, index], second[lane, index]
            self._starts_differ |= ours.start != theirs.start
            self._steps_differ |= ours.steps != theirs.steps
            self._n_steps += ours.length
            if ours.start and ours.has_random_start and index == 0:
                self._shared_starts.add(ours.start)
            if index == 0:
                openings.add(ours.steps)
        self._lanes_differ |= len(openings) > 1
        if all(self._starts):
            return self._starts[0][0] == self._starts[1][0]
        return not self._steps_differ

    def shows_one_seed(self, has_vector_envs: bool) -> bool:
        # Workers that were dealt unequal waves have only their first episodes in common. That is
        # no chance if starts never repeat.
        starts = self._starts[0]
        if all(self._starts) and len(set(starts)) == len(starts) >= _ENOUGH_STARTS:
            return True
        if not has_vector_envs or self._starts_differ:
            return False
        is_identical = not self._steps_differ and self._n_steps >= _ENOUGH_STEPS
        return len(self._shared_starts) > 1 or (is_identical and self._lanes_differ)


def _trajectories(batch: TrajectoryBatch, widths: Sequence[int], worker: int) -> _Trajectories:
    assert batch.provenance is not None
    lanes, start_steps = batch.provenance["lane"], batch.provenance["start_step"]
    first_rows = batch.lengths.cumsum() - batch.lengths
    stored = batch._stored_fields()["observations"]  # only a few rows leave a device
    found = {}
    for lane in range(min(widths[worker], _MOST_LANES)):
        own = np.flatnonzero(lanes == sum(widths[:worker]) + lane)[:_MOST_TRAJECTORIES]
        for index, number in enumerate(own):
            length = int(batch.lengths[number])
            rows = first_rows[number] + np.array([0, length // 2, length - 1])
            taken = columns.fetch(columns.take(stored, rows))
            leaves = [leaf for _, leaf in columns.leaves(taken) if not leaf.dtype.hasobject]
            floats = [leaf[0] for leaf in leaves if leaf.dtype.kind == "f"]
            found[lane, index] = _Trajectory(
                None if start_steps[number] else _digest([leaf[:1] for leaf in leaves]),
                any(np.modf(values.astype(np.float64) * 1024)[0].any() for values in floats),
                _digest([*leaves, np.array(length)]),
                length,
            )
    return found


def _digest(arrays: Sequence[np.ndarray]) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()
