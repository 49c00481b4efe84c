"""Summing a team's episodes by the game that they were played in."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.performance._infos import game_ids
from trajkit.performance._statistics import EpisodeStatistics, GameKey, game_keys, in_games, merge


def games_of(batch: TrajectoryBatch) -> list[GameKey]:
    """Each trajectory's game. Empty for a single agent's batch."""
    if (ids := game_ids(batch)) is None:
        return []
    streams = (batch.provenance or {}).get("stream_id", np.full(len(batch), -1))
    return list(zip(streams.tolist(), ids.tolist()))


def sum_by_game(episodes: EpisodeStatistics) -> EpisodeStatistics:
    """An entry for each game, in the order that the games first appear."""
    numbers: dict[GameKey, int] = {}
    groups = [numbers.setdefault(key, len(numbers)) for key in game_keys(episodes)]
    return merge(episodes, np.array(groups, np.intp))


class OpenGames(NamedTuple):
    """What a tracker knows of the games that are under way.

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
    ) -> tuple[dict[Hashable, EpisodeStatistics], OpenGames]:
        """`finished` with the `games` that are now over, and what is left under way."""
        unfinished = {key for key in (*self.unfinished, *is_over) if not is_over.get(key, False)}
        incomplete = incomplete | self.incomplete
        unfinished -= incomplete
        under_way = with_open_episodes | unfinished
        results, sums = dict(finished), {}
        for agent in dict.fromkeys([*finished, *self.sums]):
            parts = [own[agent] for own in (self.sums, finished) if agent in own]
            if parts[-1].game_ids is None:
                continue
            games = sum_by_game(EpisodeStatistics.concatenate(*parts))
            games = games[~in_games(games, incomplete)]
            goes_on = in_games(games, under_way)
            sums[agent] = games[goes_on]
            # A game may end in a batch in which this agent has no step.
            if agent in finished or not goes_on.all():
                episodes = finished.get(agent, games[:0])
                results[agent] = dataclasses.replace(episodes, games=games[~goes_on])
        return results, OpenGames(sums, frozenset(unfinished), frozenset(incomplete & under_way))
