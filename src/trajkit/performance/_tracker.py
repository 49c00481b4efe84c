"""Joining fragments into the statistics of whole episodes."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from trajkit._util.arguments import check_fraction
from trajkit._util.locks import Lock
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import TERMINAL, Columns, columns, is_mask, starts_mid_episode, stored
from trajkit.performance._games import OpenGames, games_of
from trajkit.performance._infos import fetch_info
from trajkit.performance._links import Pieces, find_heads
from trajkit.performance._statistics import (
    EpisodeStatistics,
    GameKey,
    game_keys,
    measure,
    merge,
)

Agent = TypeVar("Agent", bound=Hashable)
"""An agent's name."""

# An episode that seems abandoned may be that of another sampler, and go on.
_OPEN_PER_LANE = 8


class EpisodeTracker:
    """Follows episodes across one sampler's batches, and gives their statistics as they finish.

    A fragment is joined to an earlier one if its stream and episode id match, its steps follow on,
    and its first observation, unless it is on a device, equals the earlier last one. Episodes that
    the sampler abandoned are never counted, nor are those with a part that the tracker did not see.
    A fragment that could continue two different episodes is a ValueError. It keeps a few numbers
    and one observation for each open episode, and can be pickled.

    Args:
        discount: From 0 to 1, for the discounted returns.
    """

    # For pickles of 0.1.
    _lock = Lock()
    _games = OpenGames()

    def __init__(self, discount: float) -> None:
        self._lock = Lock()
        self._discount = check_fraction("discount", discount)
        self._open: dict[Hashable, _Open] = {}  # by agent; None stands for a lone batch's
        self._has_warned = False

    @overload
    def update(self, batch: TrajectoryBatch) -> EpisodeStatistics: ...
    @overload
    def update(self, batch: Mapping[Agent, TrajectoryBatch]) -> dict[Agent, EpisodeStatistics]: ...
    def update(self, batch: Any) -> object:
        """Take the next batch, and return the episodes that end in it, in batch order.

        Give every batch, in the order sampled. A mapping from agent name to batch gives a dict
        with the same keys, and those of other agents whose game has now ended. After an error the
        tracker is as it was.
        """
        batches = batch if isinstance(batch, Mapping) else {None: batch}
        with self._lock:
            finished = self._update(batches)
        return finished if isinstance(batch, Mapping) else finished[None]

    @property
    def unfinished(self) -> EpisodeStatistics | dict[Hashable, EpisodeStatistics]:
        """EpisodeStatistics so far of the open episodes, in lane order. For agents, a dict of them.

        An abandoned episode stays here until a batch shows that its lane has moved on.
        """
        by_agent = {agent: state.under_way() for agent, state in self._open.items()}
        return by_agent.get(None, by_agent or EpisodeStatistics._empty(self._discount))

    def __getstate__(self) -> dict[str, object]:
        with self._lock:
            return dict(self.__dict__)

    def _update(
        self, batches: Mapping[Hashable, TrajectoryBatch]
    ) -> dict[Hashable, EpisodeStatistics]:
        if batches and self._open and (None in batches) != (None in self._open):
            raise ValueError(
                "This tracker was given both a batch and a mapping of batches. Make one "
                "EpisodeTracker for each sampler."
            )
        for batch in batches.values():
            _check_batch(batch)
        advances = {
            agent: _advance(self._open.get(agent), batch, self._discount)
            for agent, batch in batches.items()
        }
        still_open = self._open | {agent: own.still_open for agent, own in advances.items()}
        finished = {agent: own.finished for agent, own in advances.items()}
        games = self._games
        if any(episodes.game_ids is not None for episodes in finished.values()):
            # A game is over if any fragment says so. Sorted, those come last.
            reports = [report for own in batches.values() for report in _games_over(own)]
            finished, games = games.advance(
                finished,
                dict(sorted(reports, key=lambda report: report[1])),
                {key for own in still_open.values() for key in game_keys(own.episodes)},
                {key for own in advances.values() for key in game_keys(own.incomplete)},
            )
        if not self._has_warned and any(own.has_gap for own in advances.values()):
            warnings.warn(
                "A fragment does not continue any episode that this EpisodeTracker has seen, so "
                "its episode is not counted. Give a tracker every batch of one sampler, in order.",
                stacklevel=3,
            )
            self._has_warned = True
        self._open, self._games = still_open, games
        return finished


@dataclasses.dataclass(frozen=True)
class _Open:
    """The M episodes that have not ended, by lane, and the `[M, ...]` observations they stopped at.

    Attributes:
        start_steps: `[M]`: the first step that was seen of each.
        begins: bool `[M]`: whether that was the episode's first.
        is_latest: bool `[M]`: whether its lane has given no other episode since.
    """

    episodes: EpisodeStatistics
    observations: Columns | None
    # The defaults are for pickles of 0.1.
    start_steps: np.ndarray | int = 0
    begins: np.ndarray | bool = True
    is_latest: np.ndarray | bool = True

    def under_way(self) -> EpisodeStatistics:
        return self.episodes[np.ones(len(self.episodes), bool) & self.begins & self.is_latest]


def _games_over(batch: TrajectoryBatch) -> Iterable[tuple[GameKey, bool]]:
    """Each trajectory's game and whether it has ended, if the batch says."""
    is_over = fetch_info(batch, "episode_infos", "game_over").get("game_over")
    return zip(games_of(batch), is_over.tolist()) if is_mask(is_over) else ()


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


class _Advance(NamedTuple):
    """What one batch did: the episodes that it finished, and those that it left open.

    `incomplete` are those that lack their start or were abandoned. `has_gap` says that some
    fragment continued nothing.
    """

    finished: EpisodeStatistics
    still_open: _Open
    incomplete: EpisodeStatistics
    has_gap: bool


def _advance(before: _Open | None, batch: TrajectoryBatch, discount: float) -> _Advance:
    pieces = _pieces(before, batch, discount)
    heads = find_heads(pieces)
    runs = merge(pieces.statistics, heads)
    tails = len(heads) - 1 - np.unique(heads[::-1], return_index=True)[1]
    heads = heads[tails]
    is_whole, ends = pieces.begins[heads], pieces.ends[tails]

    # A lane runs one episode at a time, so all but its latest have ended or been abandoned.
    order = np.lexsort((tails, runs.lanes))
    is_latest = np.append(np.diff(runs.lanes[order]) != 0, True)
    latest = np.flatnonzero(is_latest)
    open_so_far = np.cumsum(~ends[order])
    open_later = open_so_far[latest].repeat(np.diff(latest, prepend=-1)) - open_so_far
    is_kept = ~ends[order] & (open_later < _OPEN_PER_LANE)
    kept = order[is_kept]
    n_open = len(pieces.ends) - len(batch)
    if before is not None:
        was_latest = np.append(np.broadcast_to(before.is_latest, n_open), np.ones(len(batch), bool))
        is_latest &= was_latest[tails[order]]

    finished = np.flatnonzero(is_whole & ends)
    last = pieces.last_observations
    return _Advance(
        runs[finished[np.argsort(tails[finished])]],
        _Open(
            runs[kept],
            None if last is None else columns.take(last, tails[kept]),
            pieces.start_steps[heads[kept]],
            is_whole[kept],
            is_latest[is_kept],
        ),
        runs[order[~is_whole[order] | ~(ends[order] | is_latest)]],
        bool((~is_whole & (heads >= n_open)).any()),
    )


def _pieces(before: _Open | None, batch: TrajectoryBatch, discount: float) -> Pieces:
    statistics = measure(batch, discount, with_tasks=True)
    start_steps = np.zeros(len(batch), np.int64)
    if batch.provenance is not None:
        start_steps[:] = batch.provenance["start_step"]
    discounted = (statistics.discounted_returns.T * discount**start_steps).T
    statistics = dataclasses.replace(statistics, discounted_returns=discounted)
    begins, ends = ~starts_mid_episode(batch), _ends(batch)
    observations, last = stored(batch, "observations"), stored(batch, "last_observations")
    if columns.has_tensors((observations, last)):  # comparing them would wait for the device
        observations = last = None
    if before is not None:
        # What is known of an open episode is one more piece.
        statistics = EpisodeStatistics.concatenate(before.episodes, statistics)
        if n_open := len(before.episodes):
            start_steps = np.append(np.broadcast_to(before.start_steps, n_open), start_steps)
            begins = np.append(np.broadcast_to(before.begins, n_open), begins)
            ends = np.append(np.zeros(n_open, bool), ends)
            if last is None or before.observations is None:
                last = None
            else:
                last = columns.concatenate(
                    [before.observations, last], "One tracker's observations"
                )
    return Pieces(statistics, start_steps, begins, ends, last, observations, batch._starts)
