"""Games: each team's return in them, and the agents that ended without having acted."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import Places, has_ending, logged, stack_infos, stored
from trajkit.performance._measure import UNKNOWN_PAST
from trajkit.performance._statistics import EpisodeStatistics, GameKey, game_keys, in_games, merge

ByAgent = dict[Hashable, EpisodeStatistics]
_Entry = dict[str, object]
_IDENTIFYING_KEYS = ("stream_id", "game_id", "team_number", "number", "return", "length")

LONE = None
"""The agent of a batch that is in no mapping. Nothing is reported of the other agents."""


def with_unplayed(
    episodes: ByAgent, batches: Mapping[Hashable, TrajectoryBatch], discount: float
) -> ByAgent:
    """With an episode of no steps, after its team's others, for each agent that never acted."""
    result = dict(episodes)
    for team, entries in _carried(batches, "unplayed").items():
        infos = [
            {key: entry[key] for key in ("game_id", "game_over") if key in entry}
            | {logged.EARLY_PAY: entry["return"]}
            for entry in entries
        ]
        unplayed = _as_statistics(entries, discount)._with(episode_infos=stack_infos(infos))
        own = [episodes[team]] if team in episodes else []
        result[team] = EpisodeStatistics.concatenate(*own, unplayed)
    return result


def with_games(
    episodes: ByAgent, batches: Mapping[Hashable, TrajectoryBatch], discount: float
) -> ByAgent:
    """The episodes that ended in `batches`, with the `games` that did."""
    result, carried = dict(episodes), carried_games(batches, discount)
    for team in dict.fromkeys([*episodes, *carried]):
        parts = [carried[team]] if team in carried else []
        own = episodes[team] if team in episodes else parts[0][:0]
        if own.game_ids is not None:
            others = own[~in_games(own, game_keys(parts[0]))] if parts else own
            games = EpisodeStatistics.concatenate(sum_by_game(_in_whole_games(others)), *parts)
            result[team] = dataclasses.replace(own, games=games)
    return result


def carried_games(batches: Mapping[Hashable, TrajectoryBatch], discount: float) -> ByAgent:
    """Each team's sums for the games that the batches' ending trajectories say are over."""
    return {
        team: merge(_as_statistics(entries, discount), _number_games(entries))
        for team, entries in _carried(batches, "teams").items()
    }


def games_of(batch: TrajectoryBatch) -> list[GameKey]:
    """Each trajectory's game. Empty for a single agent's batch."""
    if (ids := logged.game_ids(logged.fetch(stored(batch, "episode_infos"), ["game_id"]))) is None:
        return []
    streams = Places.of(batch.provenance, len(batch)).stream_id
    return list(zip(streams.tolist(), ids.tolist()))


def sum_by_game(episodes: EpisodeStatistics) -> EpisodeStatistics:
    """An entry for each game, in the order that the games first appear."""
    if episodes.game_ids is not None:
        episodes = episodes[episodes.game_ids != -1]
    numbers: dict[GameKey, int] = {}
    groups = [numbers.setdefault(key, len(numbers)) for key in game_keys(episodes)]
    return merge(dataclasses.replace(episodes, episode_infos={}), np.array(groups, np.intp))


def _in_whole_games(episodes: EpisodeStatistics) -> EpisodeStatistics:
    """Of episodes whose games carry no sums: those whose games lie wholly in the batch."""
    is_over = logged.numbers_in(episodes.episode_infos, "game_over")  # only fragments have it
    if is_over is None or is_over.ndim > 1:
        return episodes
    is_hand_built = (episodes.lanes < 0) & (episodes.lengths > 0)
    if ((is_over == 1) & ~is_hand_built).any():
        raise ValueError(f"A game ends whose earlier steps are unknown: {UNKNOWN_PAST}")
    return episodes[np.isnan(is_over) | is_hand_built]


def _carried(
    batches: Mapping[Hashable, TrajectoryBatch], kind: str
) -> dict[Hashable, list[_Entry]]:
    """The dicts in `episode_totals[kind]`, each once, by agent or team."""
    found: dict[Hashable, dict[Hashable, _Entry]] = {}
    for agent, batch in batches.items():
        entries = list(_entries(batch, kind))
        # The caller may have joined several teams' batches.
        own_teams = {entry["team_number"] for _, entry in entries if "team" not in entry}
        for copy, entry in entries:
            is_own = entry["team_number"] in own_teams
            if is_own or agent is not LONE:
                # Several trajectories carry the same dict.
                key = (copy, *map(entry.get, _IDENTIFYING_KEYS))
                found.setdefault(agent if is_own else entry["team"], {})[key] = entry
    return {team: list(own.values()) for team, own in found.items()}


def _entries(batch: TrajectoryBatch, kind: str) -> Iterator[tuple[int, _Entry]]:
    """Each dict with its game, after how often its carrier has come: samplers may repeat ids."""
    if kind not in batch.episode_totals or not (games := games_of(batch)):
        return
    cells, places = batch.episode_totals[kind], Places.of(batch.provenance, len(batch))
    infos = logged.fetch(stored(batch, "episode_infos"), ["game_over"])
    is_over = logged.numbers_in(infos, "game_over")
    copies = collections.Counter[Hashable]()
    for row in np.flatnonzero(logged.is_given(cells) & has_ending(batch)).tolist():
        carrier = games[row], int(places.lane[row]), int(places.episode_id[row])
        copies[carrier] += 1
        context: _Entry = dict(zip(("stream_id", "game_id"), games[row]))
        if is_over is not None and not np.isnan(is_over[row]):
            context["game_over"] = bool(is_over[row])
        yield from ((copies[carrier], context | entry) for entry in cells[row])


def _number_games(entries: list[_Entry]) -> np.ndarray:
    """A number for the game of each team's sums. A team's second for one id is another game."""
    repeats, numbers = collections.Counter[Hashable](), dict[Hashable, int]()
    groups = []
    for entry in entries:
        game = entry["stream_id"], entry["game_id"]
        repeats[game, entry["team_number"]] += 1
        groups.append(numbers.setdefault((game, repeats[game, entry["team_number"]]), len(numbers)))
    return np.array(groups)


def _as_statistics(entries: list[_Entry], discount: float) -> EpisodeStatistics:
    def column(key: str, dtype: type) -> np.ndarray:
        return np.fromiter((entry[key] for entry in entries), dtype, len(entries))

    returns, successes, streams = (
        column("return", float),
        column("success", bool),
        column("stream_id", np.int64),
    )
    lengths, unknown = column("length", np.int64), np.full(len(entries), -1)
    return EpisodeStatistics(
        discount,
        returns,
        discounted_returns=np.where((lengths == 0) | (discount == 1), returns, np.nan),
        lengths=lengths,
        terminated=column("terminated", bool),
        successes=successes if successes.any() else None,
        task_names=column("task_name", object),
        task_ids=column("task_id", object),
        episode_ids=unknown,
        lanes=unknown,
        stream_ids=None if (streams == -1).all() else streams,
        game_ids=column("game_id", np.int64),
    )


class OpenGames(NamedTuple):
    """What a tracker knows of the games that are under way. Its fields are keys of its state.

    Attributes:
        sums: By agent, the sums of its episodes that have ended in them.
        unfinished: Those that their latest batch said were not over.
        incomplete: Those with an episode that was abandoned, or not seen whole.
    """

    sums: Mapping[Hashable, EpisodeStatistics] = {}
    unfinished: frozenset[GameKey] = frozenset()
    incomplete: frozenset[GameKey] = frozenset()

    def advance(
        self,
        finished: Mapping[Hashable, EpisodeStatistics],
        is_over: Mapping[GameKey, bool],
        with_open_episodes: set[GameKey],
        incomplete: set[GameKey],
        carried: ByAgent,
    ) -> tuple[dict[Hashable, EpisodeStatistics], OpenGames]:
        """`finished` with the `games` that are now over, and what is left under way.

        `carried` are the sums that the batches give, for games that the tracker saw only in part.
        """
        is_over = {**is_over, **{key: True for own in carried.values() for key in game_keys(own)}}
        unfinished = {key for key in (*self.unfinished, *is_over) if not is_over.get(key, False)}
        incomplete = incomplete | self.incomplete
        unfinished -= incomplete
        under_way = with_open_episodes | unfinished
        results, sums = dict(finished), {}
        for agent in dict.fromkeys([*finished, *self.sums, *carried]):
            parts = [own[agent] for own in (self.sums, finished) if agent in own]
            parts = parts or [carried[agent][:0]]
            if parts[-1].game_ids is None:
                continue
            games = sum_by_game(EpisodeStatistics.concatenate(*parts))
            games = games[~in_games(games, incomplete)]
            goes_on = in_games(games, under_way)
            sums[agent], over = games[goes_on], games[~goes_on]
            if agent in carried:
                over = _corrected(over, carried[agent])
            # A game may end in a batch in which this agent has no step.
            if agent in finished or len(over):
                results[agent] = dataclasses.replace(finished.get(agent, games[:0]), games=over)
        return results, OpenGames(sums, frozenset(unfinished), frozenset(incomplete & under_way))


def _corrected(tracked: EpisodeStatistics, carried: EpisodeStatistics) -> EpisodeStatistics:
    """The tracked games, whose discounted returns are known, unless they miss an episode."""
    rows = {key: row for row, key in enumerate(game_keys(tracked))}
    missed = {
        key
        for key, length, total in zip(game_keys(carried), carried.lengths, carried.returns)
        if key not in rows
        or tracked.lengths[rows[key]] < length
        or (
            tracked.lengths[rows[key]] == length
            and not math.isclose(tracked.returns[rows[key]], total, abs_tol=1e-9)
        )
    }
    if not missed:
        return tracked
    return EpisodeStatistics.concatenate(
        tracked[~in_games(tracked, missed)], carried[in_games(carried, missed)]
    )
