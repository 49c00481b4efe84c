"""Episodes: the whole episodes of a dataset or a batch, as an index into it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from trajkit._state import Stateful
from trajkit._util.arguments import check_count, refuse_agents
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import columns
from trajkit.io._find_episodes import find_episodes
from trajkit.io._index import Index, choose
from trajkit.io._windows import Windows


@runtime_checkable
class _Dataset(Protocol):
    """What is used here of Dataset, which imports this module."""

    @property
    def env_spec(self) -> EnvSpec | None: ...
    @property
    def n_steps(self) -> int: ...
    def __getitem__(self, index: Index, /) -> TrajectoryBatch: ...
    def _parts(self) -> list[tuple[int, int]]: ...
    def _outlines(self) -> Iterator[TrajectoryBatch]: ...
    def _step_columns(self, names: Sequence[str], /) -> dict[str, object]: ...


class Episodes(Stateful):
    """The whole episodes of a batch or a Dataset, in the order in which they start.

    Each is joined from its fragments. One that lacks its start, its ending or a fragment is left
    out, and counted in `n_steps_left_out`. Only an index is kept in memory, so this is cheap to
    pickle if the source is a Dataset.

    `len(episodes)` counts them. `episodes[index]`, with an int, a slice, a bool mask or an index
    array, reads those as a TrajectoryBatch, and iterating reads one at a time.

    Attributes:
        returns: float64 `[N]`, or `[N, K]`: each episode's undiscounted return.
        lengths: int64 `[N]`: each episode's steps.
    """

    _STORED = ("_source", "_bounds", "_fragments", "_edges", "_returns", "_lengths", "_left_out")

    def __init__(self, source: TrajectoryBatch | _Dataset) -> None:
        if not isinstance(source, TrajectoryBatch | _Dataset):
            refuse_agents(source, "Give one agent's batch, as in Episodes(batch[name]).")
            raise TypeError(
                f"Expected a TrajectoryBatch or a Dataset, but got a {type(source).__name__}"
            )
        self._source = source
        batches = [source] if isinstance(source, TrajectoryBatch) else source._outlines()
        # Trajectory i of the source has its rows from `_bounds[i]` to `_bounds[i + 1]`, and
        # episode j is the trajectories in `_fragments` from `_edges[j]` to `_edges[j + 1]`.
        found = find_episodes(batches, source.__getitem__)
        self._bounds, self._fragments, self._edges, self._returns = found
        self._lengths = np.add.reduceat(np.diff(self._bounds)[self._fragments], self._edges[:-1])
        self._left_out = int(self._bounds[-1]) - self.n_steps

    @property
    def env_spec(self) -> EnvSpec | None:
        """That of the source."""
        return self._source.env_spec

    @property
    def returns(self) -> np.ndarray:
        return columns.freeze(self._returns)

    @property
    def lengths(self) -> np.ndarray:
        return columns.freeze(self._lengths)

    @property
    def n_steps(self) -> int:
        """The number of steps."""
        return int(self._lengths.sum())

    @property
    def n_steps_left_out(self) -> int:
        """The source's steps that are in no whole episode."""
        return self._left_out

    def select(self, index: Index) -> Episodes:
        """Those chosen by an int, a slice, a bool mask or an index array. Nothing is read."""
        chosen = choose(index, len(self), "episode")
        counts = self._edges[chosen + 1] - self._edges[chosen]
        part = copy.copy(self)
        part._fragments = self._fragments[columns.ranges(self._edges[chosen], counts)]
        part._edges = np.append(0, np.cumsum(counts))
        part._returns, part._lengths = self._returns[chosen], self._lengths[chosen]
        return part

    def split(self, fraction: float, seed: int | np.random.Generator) -> tuple[Episodes, Episodes]:
        """Two disjoint parts, drawn at random. The first has `fraction` of the episodes.

        Each keeps the order, and has at least one episode unless `fraction` is 0 or 1.
        """
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, but got {fraction!r}")
        self._refuse_if_none_is_whole()
        ids = self._fragments[self._edges[:-1]]
        distinct = np.unique(ids)  # `select` may have repeated some
        count = round(fraction * len(distinct))
        if 0 < fraction < 1:
            if len(distinct) < 2:
                raise ValueError(f"A split needs two whole episodes, but got {len(distinct)}")
            count = min(max(count, 1), len(distinct) - 1)
        is_first = np.isin(ids, np.random.default_rng(seed).permutation(distinct)[:count])
        return self.select(is_first), self.select(~is_first)

    def windows(self, before: int = 0, after: int = 1) -> Windows:
        """A map-style dataset, such as a torch DataLoader takes, with a window for each step t.

        A window is a dict. Beyond its episode it repeats the first or the last step.

        - `observations`, `[before + 1, ...]`: those of steps t - before to t.
        - `actions` and `rewards`, `[after, ...]`: those of steps t to t + after - 1.
        - `valids`, bool `[after]`: False where those are repeats.

        Indexing with an array gives a batch of windows, `[B, ...]`, in one read. A Dataset's
        file is mapped, and what is read from it has been verified.
        """
        before, after = check_count("before", before, 0), check_count("after", after)
        self._refuse_if_none_is_whole()
        starts = self._bounds[self._fragments]
        sizes = self._bounds[self._fragments + 1] - starts
        return Windows(self._source, starts, sizes, self._lengths, before, after)

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[TrajectoryBatch]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Index) -> TrajectoryBatch:
        self._refuse_if_none_is_whole()
        fragments = self.select(index)._fragments
        if (np.diff(fragments) > 0).all():
            return self._source[fragments].join_fragments()
        stored, order = np.unique(fragments, return_inverse=True)  # neighbours are read together
        return self._source[stored][order].join_fragments()

    def __repr__(self) -> str:
        note = f"; {self._left_out} steps are in no whole episode" if self._left_out else ""
        return f"Episodes({len(self)} episodes, {self.n_steps} steps{note})"

    def _refuse_if_none_is_whole(self) -> None:
        if 0 < self._left_out == self._bounds[-1]:
            raise ValueError(
                f"None of these {self._left_out} steps is in a whole episode, which runs from a "
                "FIRST step to a TERMINAL or TIMEOUT one. Collect until episodes end, or give "
                "hand-built trajectories such step_types, with batch.replace(step_types=...)."
            )

    def _parts(self) -> list[tuple[int, int]]:
        """For a replay buffer: the episodes and about their bytes."""
        self._refuse_if_none_is_whole()
        if not len(self):
            return []
        if isinstance(source := self._source, TrajectoryBatch):
            size = columns.n_bytes(source._fields())
        else:
            size = sum(size for _, size in source._parts())
        return [(len(self), size * self.n_steps // source.n_steps)]
