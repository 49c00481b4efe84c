"""Finding the earlier piece of an episode that each piece continues."""

from __future__ import annotations

import dataclasses

import numpy as np

from trajkit.data._shared import Columns, columns
from trajkit.performance._statistics import EpisodeStatistics, merge, streams_of


@dataclasses.dataclass(frozen=True)
class Pieces:
    """P parts of episodes: first the M that were left open, then a batch's N trajectories.

    Attributes:
        statistics: With `discounted_returns` discounted from the episode's start.
        start_steps: `[P]`.
        begins, ends: bool `[P]`: whether each has its episode's start, and its ending.
        last_observations: `[P, ...]`. None where observations are not compared.
        observations, first_rows: The batch's flat column, and `[N]` rows of it.
    """

    statistics: EpisodeStatistics
    start_steps: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    last_observations: Columns | None
    observations: Columns | None
    first_rows: np.ndarray

    def continues(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """For pairs of pieces with one episode id: whether the later goes on from the earlier."""
        n_open = len(self.ends) - len(self.first_rows)
        stops = self.start_steps[earlier] + self.statistics.lengths[earlier]
        joins = (stops == self.start_steps[later]) & ~self.ends[earlier] & (later >= n_open)
        if self.last_observations is not None and self.observations is not None:
            joins[joins] = columns.equal_rows(
                columns.take(self.last_observations, earlier[joins]),
                columns.take(self.observations, self.first_rows[later[joins] - n_open]),
                int(joins.sum()),
            )
        return joins


def find_heads(pieces: Pieces) -> np.ndarray:
    """`[P]`: for each piece, the first of the unbroken run of pieces that it is in."""
    ids, streams = pieces.statistics.episode_ids, streams_of(pieces.statistics)
    if (streams == -1).any():  # a piece with no stream may be of any
        streams = np.zeros_like(streams)
    order = np.lexsort((ids, streams))
    earlier, later = order[:-1], order[1:]
    same_id = (ids[earlier] == ids[later]) & (streams[earlier] == streams[later])
    groups = np.concatenate([[0], np.cumsum(~same_id)])
    bounds = np.flatnonzero(np.concatenate([[True], ~same_id, [True]]))
    heads = np.empty_like(order)
    heads[order] = order[bounds[groups]]

    # Nearly always, the pieces with one id follow on from one another. The rest are searched.
    breaks = np.flatnonzero(same_id)[~pieces.continues(earlier[same_id], later[same_id])]
    for group in np.unique(groups[breaks]).tolist():
        members = order[bounds[group] : bounds[group + 1]]
        heads[members] = members
        if not pieces.begins[members].all():
            for run in _search(pieces, members):
                heads[run] = run[0]
    return heads


def _search(pieces: Pieces, members: np.ndarray) -> list[list[int]]:
    """Runs among pieces that share an id, as they do where samplers share a seed."""
    runs: list[list[int]] = []
    for piece in members.tolist():
        tails = np.array([run[-1] for run in runs], np.intp)
        fitting = [
            runs[i] for i in np.flatnonzero(pieces.continues(tails, np.full_like(tails, piece)))
        ]
        # A run that lacks its start is not counted, so it is the safe one to lengthen.
        fitting.sort(key=lambda run: pieces.begins[run[0]])
        if len(fitting) > 1 and pieces.begins[fitting[0][0]]:
            _check_alike(pieces.statistics, fitting)
        if fitting:
            fitting[0].append(piece)
        else:
            runs.append([piece])
    return runs


def _check_alike(statistics: EpisodeStatistics, runs: list[list[int]]) -> None:
    """Where the runs that a piece may continue have the same figures, any of them will do."""
    first, *others = (merge(statistics[run], np.zeros(len(run), int))._arrays() for run in runs)
    if not all(columns.equal(first, other) for other in others):
        episode = statistics.episode_ids[runs[0][0]]
        raise ValueError(
            f"A fragment of episode {episode} could continue either of two episodes "
            "with different returns, as when samplers with one seed feed one tracker. Make one "
            "EpisodeTracker for each sampler."
        )
