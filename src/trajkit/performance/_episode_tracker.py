"""Joining fragments into the statistics of whole episodes."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from trajkit._state import State, Stateful
from trajkit._util.arguments import check_fraction
from trajkit._util.locks import Lock
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    Chains,
    Columns,
    Cuts,
    Places,
    columns,
    continued,
    has_ending,
    is_mask,
    logged,
    starts_mid_episode,
    stored,
    tidy_infos,
)
from trajkit.performance._game_sums import LONE, OpenGames, carried_games, games_of, with_unplayed
from trajkit.performance._measure import measure, with_earlier_steps, with_reset_infos
from trajkit.performance._statistics import EpisodeStatistics, GameKey, game_keys, merge, streams_of

Agent = TypeVar("Agent", bound=Hashable)
"""An agent's name."""

# An episode that seems abandoned may be that of another sampler, and go on.
_OPEN_PER_LANE = 8


class EpisodeTracker(Stateful):
    """Follows episodes across one sampler's batches, and gives their statistics as they finish.

    The logs need no tracker. Use one to keep the episodes' figures, to see the open episodes, or
    for batches that have lost their past: those that were stored without episode totals, and those
    whose rewards or logged infos were replaced. It joins their fragments itself, as
    `join_fragments` does, except that observations on a device are not compared. An episode whose
    start is neither carried nor was seen is left out, with a warning. It keeps a few numbers, the
    reset's info and one observation for each open episode, and can be pickled.

    Args:
        discount: From 0 to 1, for the discounted returns.
    """

    _STORED = ("_discount", "_has_warned")
    _NOT_STORED = ("_lock", "_open", "_games")

    def __init__(self, discount: float) -> None:
        self._lock = Lock()
        self._discount = check_fraction("discount", discount)
        self._open: dict[Hashable, _Open] = {}  # by agent
        self._games = OpenGames()
        self._has_warned = False

    @overload
    def update(self, batch: TrajectoryBatch) -> EpisodeStatistics: ...
    @overload
    def update(self, batch: Mapping[Agent, TrajectoryBatch]) -> dict[Agent, EpisodeStatistics]: ...
    def update(self, batch: Any) -> object:
        """Take the next batch, and return the episodes that end in it, in batch order.

        Give every batch, in the order sampled. A mapping from agent name to batch gives a dict
        with the same keys, and those of other agents that never acted, or whose game has now
        ended. After an error the tracker is as it was.
        """
        batches = batch if isinstance(batch, Mapping) else {LONE: batch}
        with self._lock:
            finished = self._update(batches)
        return finished if isinstance(batch, Mapping) else finished[LONE]

    @property
    def unfinished(self) -> EpisodeStatistics | dict[Hashable, EpisodeStatistics]:
        """EpisodeStatistics so far of the open episodes, in lane order. For agents, a dict of them.

        An abandoned episode stays here until a batch shows that its lane has moved on.
        """
        by_agent = {agent: state.under_way() for agent, state in self._open.items()}
        return by_agent.get(LONE, by_agent or EpisodeStatistics._empty(self._discount))

    def _to_state(self) -> State:
        with self._lock:
            episodes = {agent: dict(vars(own)) for agent, own in self._open.items()}
            return {**super()._to_state(), "open": episodes, "games": self._games._asdict()}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._lock = Lock()
        self._open = {agent: _Open(**own) for agent, own in state["open"].items()}
        self._games = OpenGames(**state["games"])

    def _update(
        self, batches: Mapping[Hashable, TrajectoryBatch]
    ) -> dict[Hashable, EpisodeStatistics]:
        if batches and self._open and (LONE in batches) != (LONE in self._open):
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
                with_unplayed(finished, batches, self._discount),
                dict(sorted(reports, key=lambda report: report[1])),
                {key for own in still_open.values() for key in game_keys(own.episodes)},
                {key for own in advances.values() for key in game_keys(own.incomplete)},
                carried_games(batches, self._discount),
            )
        if not self._has_warned and any(own.has_gap for own in advances.values()):
            warnings.warn(
                "An episode's ending does not continue any that this EpisodeTracker has seen, so "
                "it is not counted. Give a tracker every batch of one sampler, in order.",
                stacklevel=3,
            )
            self._has_warned = True
        self._open, self._games = still_open, games
        return finished


@dataclasses.dataclass(frozen=True)
class _Open:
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


def _games_over(batch: TrajectoryBatch) -> Iterable[tuple[GameKey, bool]]:
    """Each trajectory's game and whether it has ended, if the batch says."""
    is_over = logged.fetch(stored(batch, "episode_infos"), ["game_over"]).get("game_over")
    return zip(games_of(batch), is_over.tolist()) if is_mask(is_over) else ()


def _check_batch(batch: object) -> None:
    if not isinstance(batch, TrajectoryBatch):
        raise TypeError(
            "batch must be a TrajectoryBatch, or a mapping from agent name to one, but got a "
            f"{type(batch).__name__}"
        )
    partial = ~batch.is_whole & (Places.of(batch.provenance, len(batch)).start_step < 0)
    if partial.any():
        raise ValueError(
            f"Trajectory {partial.argmax()} is a fragment, and has no provenance to "
            "say of which episode. Use a sampler's batches, or give provenance=."
        )


class _Advance(NamedTuple):
    """What one batch did: the episodes that it finished, and those that it left open.

    `incomplete` are those that lack their start or were abandoned. `has_gap` says that one
    of the finished ones is left out.
    """

    finished: EpisodeStatistics
    still_open: _Open
    incomplete: EpisodeStatistics
    has_gap: bool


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


def _advance(before: _Open | None, batch: TrajectoryBatch, discount: float) -> _Advance:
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
    finished = _finished(batch, own, runs[seen_whole], tails[seen_whole] - n_open)
    still_open, last = runs[kept], pieces.last_observations
    return _Advance(
        finished,
        _Open(
            dataclasses.replace(still_open, episode_infos=tidy_infos(still_open.episode_infos)),
            None if last is None else columns.take(last, tails[kept]),
            pieces.start_steps[heads[kept]],
            is_whole[kept],
            is_latest[is_kept],
        ),
        runs[order[~is_whole[order] | ~(ends[order] | is_latest)]],
        len(finished) < int(ends.sum()),
    )


def _finished(
    batch: TrajectoryBatch, own: EpisodeStatistics, tracked: EpisodeStatistics, rows: np.ndarray
) -> EpisodeStatistics:
    """The episodes that end in the batch: as the logs have them, or else as they were `tracked`.

    `own` are the batch's trajectories, and `rows` those in which the tracked episodes end.
    """
    episodes, lacks_past = with_earlier_steps(batch, own)
    known = np.flatnonzero(has_ending(batch) & ~lacks_past)
    tracked, rows = tracked[lacks_past[rows]], rows[lacks_past[rows]]
    if own.scores is not None and tracked.scores is not None:
        is_final = np.isnan(own.scores) | batch.episode_totals.get("has_score", False)
        tracked = tracked._with(scores=np.where(is_final[rows], own.scores[rows], tracked.scores))
    rows = np.append(known, rows)
    episodes = EpisodeStatistics.concatenate(episodes[known], tracked)[rows.argsort()]
    infos = columns.take(own.episode_infos, np.sort(rows))
    return with_reset_infos(dataclasses.replace(episodes, episode_infos=infos))


def _pieces(before: _Open | None, batch: TrajectoryBatch, own: EpisodeStatistics) -> _Pieces:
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
