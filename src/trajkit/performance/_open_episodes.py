"""Adding up the fragments of episodes, from one batch to the next."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    Chains,
    Columns,
    Cuts,
    Places,
    columns,
    continued,
    has_ending,
    starts_mid_episode,
    stored,
    tidy_infos,
)
from trajkit.performance._measure import measure, with_reset_infos
from trajkit.performance._statistics import EpisodeStatistics, merge, streams_of

# An episode that seems abandoned may be that of another sampler, and go on.
_OPEN_PER_LANE = 8


@dataclasses.dataclass(frozen=True)
class Open:
    """The M episodes that have not ended, by lane, and the `[M, ...]` observations they stopped at.

    Its fields are keys of the tracker's state.

    Attributes:
        start_steps: `[M]`: the first step that was seen of each.
        begins: bool `[M]`: whether that was the episode's first.
        is_latest: bool `[M]`: whether its lane has given no other episode since.
    """

    episodes: EpisodeStatistics
    observations: Columns | None
    start_steps: np.ndarray
    begins: np.ndarray
    is_latest: np.ndarray

    def are_alike(self, rows: np.ndarray) -> bool:
        """Whether these have the same figures so far, as samplers with one seed may."""
        first, *others = (self.episodes[row] for row in rows)
        return np.ptp(self.start_steps[rows]) == 0 and all(
            columns.equal(
                (own._arrays(), own.episode_infos), (first._arrays(), first.episode_infos)
            )
            for own in others
        )

    def under_way(self) -> EpisodeStatistics:
        return with_reset_infos(self.episodes[self.begins & self.is_latest])


class Advance(NamedTuple):
    """What one batch did to the open episodes.

    Attributes:
        finished: Those that it ends, and of which every step was seen.
        rows: The trajectories in which those end.
        still_open: Those that go on.
        incomplete: Those that lack their start, or were abandoned.
    """

    finished: EpisodeStatistics
    rows: np.ndarray
    still_open: Open
    incomplete: EpisodeStatistics


class _Pieces(NamedTuple):
    """P parts of episodes: first the M that were left open, then a batch's N trajectories.

    Attributes:
        statistics: With `discounted_returns` discounted from the episode's start.
        start_steps: `[P]`.
        begins, ends: bool `[P]`: whether each has its episode's start, and its ending.
        last_observations: `[P, ...]`. None where observations are not compared.
        links: `[P]`: the piece that each continues, or -1.
    """

    statistics: EpisodeStatistics
    start_steps: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    last_observations: Columns | None
    links: np.ndarray


def advance(before: Open | None, batch: TrajectoryBatch, discount: float) -> Advance:
    own = measure(batch, discount, batch.episode_infos, with_tasks=True)
    pieces = _pieces(before, batch, own)
    chains, n_open = Chains.of(pieces.links), len(pieces.ends) - len(batch)
    heads, tails = chains.firsts, chains.lasts
    runs = merge(pieces.statistics[chains.order], np.isin(chains.order, heads).cumsum())
    is_whole, ends = pieces.begins[heads], pieces.ends[tails]

    # A lane runs one episode at a time, so all but its latest have ended or been abandoned.
    order = np.lexsort((tails, runs.lanes))
    is_latest = np.append(np.diff(runs.lanes[order]) != 0, True)
    latest = np.flatnonzero(is_latest)
    open_so_far = np.cumsum(~ends[order])
    open_later = open_so_far[latest].repeat(np.diff(latest, prepend=-1)) - open_so_far
    is_kept = ~ends[order] & (open_later < _OPEN_PER_LANE)
    kept = order[is_kept]
    if before is not None:
        was_latest = np.append(before.is_latest, np.ones(len(batch), bool))
        is_latest &= was_latest[tails[order]]

    seen_whole = is_whole & ends
    still_open, last = runs[kept], pieces.last_observations
    return Advance(
        runs[seen_whole],
        tails[seen_whole] - n_open,
        Open(
            dataclasses.replace(still_open, episode_infos=tidy_infos(still_open.episode_infos)),
            None if last is None else columns.take(last, tails[kept]),
            pieces.start_steps[heads[kept]],
            is_whole[kept],
            is_latest[is_kept],
        ),
        runs[order[~is_whole[order] | ~(ends[order] | is_latest)]],
    )


def _pieces(before: Open | None, batch: TrajectoryBatch, own: EpisodeStatistics) -> _Pieces:
    start_steps = np.maximum(Places.of(batch.provenance, len(batch)).start_step, 0)
    discounted = (own.discounted_returns.T * own.discount**start_steps).T
    statistics = dataclasses.replace(own, discounted_returns=discounted)
    begins, ends = ~starts_mid_episode(batch), has_ending(batch)
    last = stored(batch, "last_observations")
    if columns.has_tensors((stored(batch, "observations"), last)):
        last = None  # comparing them would wait for the device
    cuts = Cuts(np.zeros((0, 3), np.int64), None if last is None else columns.take(last, np.s_[:0]))
    if before is not None:
        # What is known of an open episode is one more piece.
        episodes = before.episodes
        statistics = EpisodeStatistics.concatenate(episodes, statistics)
        if n_open := len(episodes):
            start_steps = np.append(before.start_steps, start_steps)
            begins = np.append(before.begins, begins)
            ends = np.append(np.zeros(n_open, bool), ends)
            keys = (
                streams_of(episodes),
                episodes.episode_ids,
                start_steps[:n_open] + episodes.lengths,
            )
            cuts = Cuts(
                np.stack(keys, 1), None if last is None else before.observations, before.are_alike
            )
            if cuts.observations is None:
                last = None
            else:
                last = columns.concatenate([cuts.observations, last], "One tracker's observations")
    links = np.append(np.full(len(cuts.keys), -1), continued(batch, cuts))
    return _Pieces(statistics, start_steps, begins, ends, last, links)
