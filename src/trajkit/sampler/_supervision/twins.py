"""Refusing lanes and workers whose envs have one seed, and so give the same data.

Deterministic envs are alike everywhere, and that is no mistake. So likeness counts only together
with a sign of randomness, and only when it is too great to be chance.
"""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trajkit._engine.games.roster import AGENTS_PER_LANE
from trajkit._engine.protocol import Capacity
from trajkit._engine.samples import Samples
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import columns, stored

_MOST_LANES = 4  # of a vector env
_ENOUGH_EPISODES, _MOST_EPISODES = 6, 32
_MOST_STEPS = 8  # of an episode


class _Lanes(NamedTuple):
    """Neighbouring lanes of one engine, as its batches number them."""

    engine: int
    numbers: range


class TwinCheck:
    """Compares the first episodes of each pair of workers, and of two lanes, until they differ.

    Args:
        capacities: Those of the engines, with their new envs.
        n_merged: The workers that each engine stands in for.
        are_joined: Whether a batch numbers its lanes among those of all the engines.

    Attributes:
        is_watching: Whether anything is left to compare.
    """

    def __init__(
        self, capacities: Sequence[Capacity] = (), n_merged: int = 1, are_joined: bool = True
    ) -> None:
        self._twins: str | None = None
        self._pairs: dict[str, _Starts | _Steps] = {}
        spec = capacities[0].spec if capacities else None
        self._team = next(iter(spec)) if isinstance(spec, Mapping) else None  # stands for a game
        workers, first = [], 0
        for engine, own in enumerate(capacities):
            width = max(1, own.n_lanes // n_merged)
            lanes = range(first, first + own.n_lanes)
            if not own.ignores_seed:
                workers += [
                    (engine + index, own.has_vector_env, _Lanes(engine, lanes[start:][:width]))
                    for index, start in enumerate(range(0, own.n_lanes, width)[:n_merged])
                ]
            first += own.n_lanes * are_joined
        for (a, is_vector, ours), (b, _, theirs) in itertools.combinations(workers, 2):
            pair = [_part(each, 0, _MOST_LANES if is_vector else 1) for each in (ours, theirs)]
            self._pairs[f"Workers {a} and {b} start the same episodes"] = _Starts(pair, is_vector)
            if is_vector:
                self._pairs[f"Workers {a} and {b} give identical steps"] = _Steps(pair)
        for number, _, ours in workers[:1]:
            if len(ours.numbers) > 1:
                starts = _Starts([_part(ours, 0, 1), _part(ours, 1, 2)], is_in_one_worker=True)
                self._pairs[f"Lanes 0 and 1 of worker {number} start the same episodes"] = starts
        self.is_watching = bool(self._pairs)

    def look_at(self, batches: Mapping[int, Samples]) -> None:
        """Take each engine's next batch. Once it has raised, it does so every time."""
        known = {}
        for engine, samples in batches.items():
            batch = samples.get(self._team) if isinstance(samples, Mapping) else samples
            if batch is None:
                continue
            if not isinstance(batch, TrajectoryBatch) or batch.provenance is None:
                self._pairs = {}
            elif batch.provenance["start_step"].min() < _MOST_STEPS:
                known[engine] = _Batch(batch, is_of_games=batch is not samples)
        for name, pair in list(self._pairs.items() if known else ()):
            verdict = pair.add(known)
            if verdict is not None:
                del self._pairs[name]
            if verdict and self._twins is None:
                self._twins = name
        if self._twins is not None:
            raise ValueError(
                f"{self._twins}, so their envs seem to ignore the seed of reset, as EnvPool does. "
                "Give a constructor that requires one, as in `lambda seed: envpool.make(..., "
                "seed=seed)`. If they are meant to be alike, set `env.ignores_seed = True`."
            )
        self.is_watching = bool(self._pairs)


class _Start(NamedTuple):
    """An episode's first observation, and its first number that is not round, if it has one."""

    digest: bytes
    number: float | None


class _Batch:
    """What is compared of a batch. Only a few of its rows leave a device."""

    def __init__(self, batch: TrajectoryBatch, is_of_games: bool) -> None:
        assert batch.provenance is not None
        self._batch, self._lanes = batch, batch.provenance["lane"]
        if is_of_games and batch.episode_infos.keys() & {"agent", "game_over"}:
            games, agents = divmod(self._lanes, AGENTS_PER_LANE)
            self._lanes = np.where(agents == 0, games, -1)
        self._start_steps = batch.provenance["start_step"]
        self.is_on_device = "observations" in batch._on_device
        # Each lane is in many pairs.
        self._starts: dict[range, list[_Start]] = {}
        self._steps: dict[int, list[tuple[bool, bytes]]] = {}

    def starts(self, lanes: range) -> list[_Start]:
        """Those of the episodes that begin in these lanes."""
        if lanes not in self._starts:
            self._starts[lanes] = self._read_starts(lanes)
        return self._starts[lanes]

    def steps(self, lane: int) -> list[tuple[bool, bytes]]:
        """Of each early step in a lane: whether it is a first one, and its observation."""
        if lane not in self._steps:
            self._steps[lane] = self._read_steps(lane)
        return self._steps[lane]

    def _read_starts(self, lanes: range) -> list[_Start]:
        own = (self._start_steps == 0) & (self._lanes >= lanes.start) & (self._lanes < lanes.stop)
        if not own.any():
            return []
        rows = self._batch._starts[own][:_MOST_EPISODES]
        leaves, starts = self._leaves(rows), []
        for row in range(len(rows)):
            floats = [leaf[row].ravel() for leaf in leaves if leaf.dtype.kind == "f"]
            numbers = np.concatenate([np.zeros(0), *floats])
            odd = numbers[np.abs(np.modf(numbers * 1024)[0]) > 0]
            starts.append(_Start(_digest(leaves, row), float(odd[0]) if len(odd) else None))
        return starts

    def _read_steps(self, lane: int) -> list[tuple[bool, bytes]]:
        own = np.flatnonzero((self._lanes == lane) & (self._start_steps >= 0))[:_MOST_EPISODES]
        firsts = self._start_steps[own]
        counts = np.clip(_MOST_STEPS - firsts, 0, self._batch.lengths[own])
        leaves = self._leaves(columns.ranges(self._batch._starts[own], counts))
        return [
            (step == 0, _digest(leaves, row))
            for row, step in enumerate(columns.ranges(firsts, counts).tolist())
        ]

    def _leaves(self, rows: np.ndarray) -> list[np.ndarray]:
        taken = columns.fetch(columns.take(stored(self._batch, "observations"), rows))
        return [leaf for _, leaf in columns.leaves(taken) if not leaf.dtype.hasobject]


class _Starts:
    """Looks for episodes that start from the same random numbers on both sides.

    Args:
        sides: The lanes to compare.
        may_skip: Whether a side may miss some starts, as a vector env does in whole episodes.
        is_in_one_worker: Whether both sides are.
    """

    def __init__(
        self, sides: Sequence[_Lanes], may_skip: bool = False, is_in_one_worker: bool = False
    ) -> None:
        self._sides, self._may_skip, self._is_in_one_worker = sides, may_skip, is_in_one_worker
        self._seen: tuple[list[_Start], list[_Start]] = [], []

    def add(self, batches: Mapping[int, _Batch]) -> bool | None:
        """Whether they are twins. None while that is open."""
        if self._is_in_one_worker and any(each.is_on_device for each in batches.values()):
            return False  # which is not worth a wait for the device
        for seen, (engine, lanes) in zip(self._seen, self._sides):
            seen += batches[engine].starts(lanes) if engine in batches else []
            del seen[_MOST_EPISODES:]
            if len(set(seen)) < len(seen) or any(each.number is None for each in seen):
                return False
        ours, theirs = self._seen
        if any(a != b for a, b in zip(ours[: 1 if self._may_skip else None], theirs)):
            return False
        # Starts that only grow are a schedule's, and a lane's first may be its only one.
        rises = np.diff([each.number for each in ours]) > 0
        is_random = rises.any() and not rises.all() and len(ours) > len(self._sides[0].numbers)
        if is_random and len(set(ours) & set(theirs)) >= _ENOUGH_EPISODES:
            return True
        return False if max(len(ours), len(theirs)) == _MOST_EPISODES else None


class _Steps:
    """Looks for vector envs that open their episodes alike, though their lanes differ."""

    def __init__(self, sides: Sequence[_Lanes]) -> None:
        self._sides = sides
        # By side, lane and episode: the digests of its first observations.
        self._seen: list[list[list[tuple[bytes, ...]]]] = [
            [[] for _ in side.numbers] for side in sides
        ]

    def add(self, batches: Mapping[int, _Batch]) -> bool | None:
        """As for `_Starts`."""
        for seen, (engine, lanes) in zip(self._seen, self._sides):
            for episodes, lane in zip(seen, lanes if engine in batches else ()):
                for is_first, digest in batches[engine].steps(lane):
                    earlier = () if is_first or not episodes else episodes.pop()
                    episodes.append((*earlier, digest))
        shared = []
        for ours, theirs in zip(*self._seen):
            pairs = list(zip(ours, theirs))
            if any(a[: len(b)] != b[: len(a)] for a, b in pairs):
                return False
            shared.append([a for a, _ in pairs[:-1]])  # the last may still be under way
        # Lanes with a fixed episode each are no sign of randomness, nor are lanes that are alike.
        n_distinct = len(set(itertools.chain(*shared)))
        if n_distinct >= _ENOUGH_EPISODES and len({own[0] for own in shared if own}) > 1:
            return True
        n_seen = max(len(episodes) for seen in self._seen for episodes in seen)
        return False if n_seen >= _MOST_EPISODES else None


def _digest(leaves: Sequence[np.ndarray], row: int) -> bytes:
    return hashlib.sha256(b"".join(leaf[row].tobytes() for leaf in leaves)).digest()


def _part(lanes: _Lanes, start: int, stop: int) -> _Lanes:
    return _Lanes(lanes.engine, lanes.numbers[start:stop])
