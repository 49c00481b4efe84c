"""EpisodeTracker."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar, overload

import numpy as np

from trajkit._state import State, Stateful
from trajkit._util.arguments import check_fraction
from trajkit._util.locks import Lock
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import TERMINAL, Places, has_ending, is_mask, logged, stored
from trajkit.performance._backlog import Backlog
from trajkit.performance._game_sums import LONE, OpenGames, carried_games, games_of, with_unplayed
from trajkit.performance._measure import measure, pasts, plain_endings, with_reset_infos
from trajkit.performance._open_episodes import Advance, Open, advance
from trajkit.performance._statistics import EpisodeStatistics, GameKey, game_keys

Agent = TypeVar("Agent", bound=Hashable)
"""An agent's name."""


class EpisodeTracker(Stateful):
    """Follows episodes across one sampler's batches, and gives their statistics as they finish.

    The logs need no tracker. Use one to keep the episodes' figures, to see the open episodes, or
    for batches that have lost their past: those that were stored without episode totals, and those
    whose rewards or logged infos were replaced. It joins their fragments itself, as
    `join_fragments` does, except that observations on a device are not compared. It keeps a few
    numbers, the reset's info and one observation for each open episode, and about 8 MB of the
    latest batches at most. It can be pickled.

    Args:
        discount: From 0 to 1, for the discounted returns.
        allow_missing_start: Leave out an episode whose earlier steps are neither carried by its
            ending nor were all seen. By default that is a ValueError, since it biases averages.
    """

    _STORED = ("_discount", "_allow_missing_start")
    _NOT_STORED = ("_lock", "_open", "_games", "_backlog", "_nothing")

    def __init__(self, discount: float, *, allow_missing_start: bool = False) -> None:
        self._discount = check_fraction("discount", discount)
        self._allow_missing_start = allow_missing_start
        self._start({}, OpenGames())

    def _start(self, episodes: dict[Hashable, Open], games: OpenGames) -> None:
        self._lock = Lock()
        self._open, self._games = episodes, games  # by agent
        self._backlog: Backlog | None = None  # what `_open` has yet to hear of
        self._nothing = EpisodeStatistics._empty(self._discount)  # with the latest columns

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
        with self._lock:
            backlog = self._backlog
            if backlog and type(batch) is TrajectoryBatch and backlog.fits(batch):
                has_endings = max(batch.step_types.tolist()) >= TERMINAL
                finished = self._carried(batch, backlog) if has_endings else self._nothing
                if finished is not None:
                    backlog.add(batch)
                    return finished
            if isinstance(batch, Mapping):
                return self._update(batch)
            finished = self._update({LONE: batch})[LONE]
            if finished.game_ids is None:
                self._backlog, self._nothing = Backlog(batch), finished[:0]
            return finished

    @property
    def unfinished(self) -> EpisodeStatistics | dict[Hashable, EpisodeStatistics]:
        """EpisodeStatistics so far of the open episodes, in lane order. For agents, a dict of them.

        An abandoned episode stays here until a batch shows that its lane has moved on.
        """
        with self._lock:
            self._catch_up()
            by_agent = {agent: state.under_way() for agent, state in self._open.items()}
        return by_agent.get(LONE, by_agent or self._nothing)

    def _to_state(self) -> State:
        with self._lock:
            self._catch_up()
            episodes = {agent: dict(vars(own)) for agent, own in self._open.items()}
            return {**super()._to_state(), "open": episodes, "games": self._games._asdict()}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        episodes = {agent: Open(**own) for agent, own in state["open"].items()}
        self._start(episodes, OpenGames(**state["games"]))

    def _carried(self, batch: TrajectoryBatch, backlog: Backlog) -> EpisodeStatistics | None:
        """The episodes that end in it, unless they need the earlier batches."""
        if (finished := plain_endings(batch, self._discount)) is None:
            is_carried, lacks_past = pasts(batch)
            if lacks_past.any():
                return None
            known = _known(batch, self._discount, has_ending(batch), is_carried)
            finished = with_reset_infos(known)
        if not _have_same_columns(finished, self._nothing):
            return None
        if len(finished) == len(batch) and backlog.lanes.issubset(finished.lanes.tolist()):
            backlog.clear()  # it has nothing of an episode that is still open
        return finished

    def _catch_up(self) -> None:
        if (backlog := self._backlog) and backlog.batches:
            own = advance(self._open[LONE], backlog.joined(), self._discount)
            self._open, self._backlog = {LONE: own.still_open}, None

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
        self._catch_up()
        finished, advances = {}, {}
        for agent, batch in batches.items():
            finished[agent], advances[agent] = self._advance(agent, _with_logged_infos(batch))
        still_open = self._open | {agent: own.still_open for agent, own in advances.items()}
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
        self._open, self._games, self._backlog = still_open, games, None
        return finished

    def _advance(
        self, agent: Hashable, batch: TrajectoryBatch
    ) -> tuple[EpisodeStatistics, Advance]:
        """The episodes that end in the batch: as the logs have them, or else as they were seen."""
        is_carried, lacks_past = pasts(batch)
        is_known = has_ending(batch) & ~lacks_past
        known = _known(batch, self._discount, is_known, is_carried)
        if is_carried.any() and not lacks_past.any() and known.game_ids is None:
            batch, lacks_past = _since_endings(batch, is_carried), np.zeros_like(lacks_past)
        seen = advance(self._open.get(agent), batch, self._discount)
        is_needed = lacks_past[seen.rows]
        tracked, rows = seen.finished[is_needed], seen.rows[is_needed]
        if len(rows) < lacks_past.sum() and not self._allow_missing_start:
            raise ValueError(
                f"Trajectory {np.setdiff1d(lacks_past.nonzero()[0], rows)[0]} ends an episode "
                "whose earlier steps it does not carry (they were stored without episode totals, "
                "or rewards or a logged info were replaced), and this tracker has not seen them "
                "all. Give one tracker every batch of one sampler, in order, and save it with the "
                "sampler. To leave such episodes out, which favours short ones, make it with "
                "EpisodeTracker(discount, allow_missing_start=True)."
            )
        if len(rows):
            tracked = _as_ended(batch, tracked, rows)
        is_alone = not len(rows) and _have_same_columns(known, tracked)
        finished = known if is_alone else EpisodeStatistics.concatenate(known, tracked)
        if len(rows):
            finished = finished[np.append(is_known.nonzero()[0], rows).argsort()]
        return with_reset_infos(finished), seen


def _with_logged_infos(batch: TrajectoryBatch) -> TrajectoryBatch:
    """With the env infos that are logged fetched, once, if they are on a device."""
    if "env_infos" not in batch._on_device:
        return batch
    infos = logged.select(stored(batch, "env_infos"), logged.READ_KEYS)
    fields = {**batch._stored_fields(), "env_infos": infos | logged.fetch(infos, logged.STEP_KEYS)}
    return TrajectoryBatch._trusted(batch.env_spec, **fields)


def _have_same_columns(first: EpisodeStatistics, second: EpisodeStatistics) -> bool:
    names = "successes", "scores", "stream_ids", "game_ids"
    return all((getattr(first, name) is None) == (getattr(second, name) is None) for name in names)


def _known(
    batch: TrajectoryBatch, discount: float, is_known: np.ndarray, is_carried: np.ndarray
) -> EpisodeStatistics:
    rows, infos = is_known.nonzero()[0], batch.episode_infos
    return measure(batch, discount, infos, with_tasks=True, rows=rows, is_carried=is_carried)


def _as_ended(
    batch: TrajectoryBatch, tracked: EpisodeStatistics, rows: np.ndarray
) -> EpisodeStatistics:
    """With the infos of the trajectories that end them, and any score that is not a mere sum."""
    own = measure(batch, tracked.discount, batch.episode_infos, with_tasks=False)[rows]
    scores = tracked.scores
    if own.scores is not None and scores is not None:
        has_score = batch.episode_totals.get("has_score", np.zeros(len(batch), bool))[rows]
        scores = np.where(np.isnan(own.scores) | has_score, own.scores, scores)
    return dataclasses.replace(tracked, scores=scores, episode_infos=own.episode_infos)


def _since_endings(batch: TrajectoryBatch, is_carried: np.ndarray) -> TrajectoryBatch:
    """Each lane's trajectories from the last that carries its past. Earlier ones are done with."""
    lanes = np.unique(Places.of(batch.provenance, len(batch)).lane, return_inverse=True)[1]
    last = np.zeros(lanes.max() + 1, np.int64)
    np.maximum.at(last, lanes[is_carried], is_carried.nonzero()[0])
    is_needed = np.arange(len(batch)) >= last[lanes]
    return batch[is_needed] if 2 * is_needed.sum() < len(batch) else batch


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
