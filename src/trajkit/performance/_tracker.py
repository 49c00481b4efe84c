"""Joining fragments into the statistics of whole episodes."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar, overload

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import TERMINAL, Columns, columns, starts_mid_episode
from trajkit.performance._statistics import EpisodeStatistics, check_discount, measure

Agent = TypeVar("Agent", bound=Hashable)
"""An agent's name."""


class EpisodeTracker:
    """Follows episodes across one sampler's batches, and gives their statistics as they finish.

    Fragments are joined where the episode id and the step continue, and the first observation
    equals the earlier last one. Episodes that the sampler abandoned are never counted, nor are
    those with a part that the tracker did not see. It keeps a few numbers and one observation a
    lane, and can be pickled.

    Args:
        discount: From 0 to 1, for the discounted returns.
    """

    def __init__(self, discount: float) -> None:
        self._discount = check_discount(discount)
        self._open: dict[Hashable, _Open] = {}  # by agent; None stands for a lone batch's
        self._has_warned = False

    @overload
    def update(self, batch: TrajectoryBatch) -> EpisodeStatistics: ...
    @overload
    def update(self, batch: Mapping[Agent, TrajectoryBatch]) -> dict[Agent, EpisodeStatistics]: ...
    def update(self, batch: Any) -> object:
        """Take the next batch, and return the episodes that end in it, in batch order.

        Give every batch, in the order sampled. A mapping from agent name to batch gives a dict
        with the same keys. After an error the tracker is as it was.
        """
        batches = batch if isinstance(batch, Mapping) else {None: batch}
        if batches and self._open and (None in batches) != (None in self._open):
            raise ValueError(
                "This tracker was given both a batch and a mapping of batches. Make one "
                "EpisodeTracker for each sampler."
            )
        finished, still_open, has_gap = {}, {}, False
        for agent, own in batches.items():
            _check_batch(own)
            finished[agent], still_open[agent], gap = _advance(
                self._open.get(agent), own, self._discount
            )
            has_gap |= gap
        if has_gap and not self._has_warned:
            warnings.warn(
                "A fragment does not continue any episode that this EpisodeTracker has seen, so "
                "its episode is not counted. Give a tracker every batch of one sampler, in order.",
                stacklevel=2,
            )
            self._has_warned = True
        self._open.update(still_open)
        return finished if isinstance(batch, Mapping) else finished[None]

    @property
    def unfinished(self) -> EpisodeStatistics | dict[Hashable, EpisodeStatistics]:
        """EpisodeStatistics of the episodes under way, so far, by lane. For agents, a dict of them.

        An abandoned episode stays here until a batch shows that its lane has moved on.
        """
        if not self._open:
            return EpisodeStatistics._empty(self._discount)
        by_agent = {agent: state.episodes for agent, state in self._open.items()}
        return by_agent.get(None, by_agent)


@dataclasses.dataclass(frozen=True)
class _Open:
    """The M episodes under way, and the `[M, ...]` observations that they stopped at."""

    episodes: EpisodeStatistics
    observations: Columns


def fragments(batch: TrajectoryBatch) -> np.ndarray:
    """bool `[N]`: the trajectories that are not whole episodes."""
    return starts_mid_episode(batch) | ~_ends(batch)


def _ends(batch: TrajectoryBatch) -> np.ndarray:
    return batch.step_types[batch._stops - 1] >= TERMINAL


def _check_batch(batch: object) -> None:
    if not isinstance(batch, TrajectoryBatch):
        raise TypeError(
            "batch must be a TrajectoryBatch, or a mapping from agent name to one, but got a "
            f"{type(batch).__name__}"
        )
    if batch.provenance is None and (partial := fragments(batch)).any():
        raise ValueError(
            f"Trajectory {partial.argmax()} is a fragment, and the batch has no provenance to "
            "say of which episode. Use a sampler's batches, or give provenance=."
        )


def _advance(
    before: _Open | None, batch: TrajectoryBatch, discount: float
) -> tuple[EpisodeStatistics, _Open, bool]:
    """The episodes that finish, those left open, and whether some fragment continued nothing."""
    pieces = measure(batch, discount, with_tasks=True)
    last_observations, ends = batch.last_observations, _ends(batch)
    start_steps = np.zeros(len(batch), np.int64)
    if batch.provenance is not None:
        start_steps[:] = batch.provenance["start_step"]
    begins = ~starts_mid_episode(batch)
    n_open = 0
    if before is not None:
        # What is known of an open episode is one more piece, which began at its step 0.
        pieces = EpisodeStatistics.concatenate(before.episodes, pieces)
        if n_open := len(before.episodes):
            last_observations = columns.concatenate(
                [before.observations, last_observations], "One tracker's observations"
            )
            ends = np.concatenate([np.zeros(n_open, bool), ends])
            begins = np.concatenate([np.ones(n_open, bool), begins])
            start_steps = np.concatenate([np.zeros(n_open, np.int64), start_steps])

    order = np.argsort(pieces.episode_ids, kind="stable")
    earlier, later = order[:-1], order[1:]
    joins = (
        (pieces.episode_ids[earlier] == pieces.episode_ids[later])
        & ((start_steps + pieces.lengths)[earlier] == start_steps[later])
        & ~ends[earlier]
    )
    joins[joins] = _equal_rows(
        columns.take(last_observations, earlier[joins]),
        columns.take(batch.observations, batch._starts[later[joins] - n_open]),
        int(joins.sum()),
    )
    cuts = np.flatnonzero(np.concatenate([[True], ~joins]))
    heads, tails = order[cuts], order[np.append(cuts[1:], len(order)) - 1]
    runs = _merge(pieces, order, cuts, start_steps)
    is_whole = begins[heads]

    finished = np.flatnonzero(is_whole & ends[tails])
    # A lane runs one episode at a time, so all but its latest have ended or been abandoned.
    latest = len(pieces) - 1 - np.unique(pieces.lanes[::-1], return_index=True)[1]
    is_latest = np.zeros(len(pieces), bool)
    is_latest[latest] = True
    going = np.flatnonzero(is_whole & ~ends[tails] & is_latest[tails])
    going = going[np.argsort(runs.lanes[going])]
    return (
        runs[finished[np.argsort(tails[finished])]],
        _Open(runs[going], columns.take(last_observations, tails[going])),
        not is_whole.all(),
    )


def _merge(
    pieces: EpisodeStatistics, order: np.ndarray, cuts: np.ndarray, start_steps: np.ndarray
) -> EpisodeStatistics:
    """One entry for each run of pieces. Run i is `order[cuts[i] : cuts[i + 1]]`."""

    def total(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[order], cuts, dtype=values.dtype)  # for bools, "any"

    def first(values: np.ndarray) -> np.ndarray:
        """The run's first value that is not None. The extra row stands for "none"."""
        values = np.append(values[order], np.empty(1, object))
        positions = np.where(values == None, len(order), np.arange(len(values)))  # noqa: E711
        return values[np.minimum.reduceat(positions, cuts)]

    return EpisodeStatistics(
        discount=pieces.discount,
        returns=total(pieces.returns),
        discounted_returns=total((pieces.discounted_returns.T * pieces.discount**start_steps).T),
        lengths=total(pieces.lengths),
        terminated=total(pieces.terminated),
        successes=None if pieces.successes is None else total(pieces.successes),
        task_names=first(pieces.task_names),
        task_ids=first(pieces.task_ids),
        episode_ids=pieces.episode_ids[order[cuts]],
        lanes=pieces.lanes[order[cuts]],
    )


def _equal_rows(first: Columns, second: Columns, count: int) -> np.ndarray:
    """bool `[count]`: the rows on which every leaf agrees. NaN equals NaN."""
    equal = np.ones(count, bool)
    for _, rows in columns.leaves(columns.map_leaves(_equal_leaf_rows, first, second)):
        equal &= rows
    return equal


def _equal_leaf_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if first.dtype.hasobject or second.dtype.hasobject:
        return np.fromiter(map(columns.equal, first, second), bool, len(first))
    same = first == second
    if first.dtype.kind == "f":
        same |= (first != first) & (second != second)
    return same.all(tuple(range(1, same.ndim)))
