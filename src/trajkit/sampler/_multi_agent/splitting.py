"""From the steps of games to the trajectories of one agent."""

from collections.abc import Hashable
from typing import cast

import numpy as np

from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    FIRST,
    MID,
    InfoColumns,
    columns,
    concatenate_infos,
    stack_values,
    tidy_infos,
)
from trajkit.sampler._multi_agent.game import GameObservations
from trajkit.sampler._multi_agent.turns import FINAL


def agent_batch(
    games: TrajectoryBatch,
    agent: int,
    rows: np.ndarray,
    spec: EnvSpec,
    labels: dict[str, Hashable],
    first_id: int,
) -> TrajectoryBatch:
    """One agent's trajectories, from whole episodes of a Game.

    Args:
        games: The Game's steps.
        agent: Its number.
        rows: Those of `games` in which it moved.
        spec: Its spec.
        labels: Further episode infos, the same for every trajectory.
        first_id: The id of its first episode. Each has its own, and not that of its game.
    """
    assert games.provenance is not None
    seen = cast(GameObservations, games.observations)[1][agent]
    seen_last = cast(GameObservations, games.last_observations)[1][agent]
    visits = cast(np.ndarray, games.env_infos["visits"])[:, agent]
    visited = visits.nonzero()[0]
    closes = visited[np.searchsorted(visited, rows)]  # where each move's outcome is
    step_types = visits[closes]
    lasts = (step_types > MID).nonzero()[0]
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    step_types[firsts[step_types[firsts] == MID]] = FIRST
    owners = np.searchsorted(games._stops, rows[firsts], "right")
    provenance = columns.take(games.provenance, owners)

    # The step before an episode's first brings its info, unless the game's reset does.
    before, at_reset = rows[firsts] - 1, rows[firsts] == games._starts[owners]
    episode_infos = _pick(games.env_infos, games.episode_infos, agent, before, owners, at_reset)
    if (early := np.where(at_reset, 0, games.rewards[before, agent])).any():
        episode_infos["reward_before_first_step"] = early
    episode_infos["game_id"] = provenance["episode_id"]
    episode_infos.update({key: stack_values([labels[key]] * len(firsts)) for key in labels})

    # The step after its last has the final observation and infos, unless the game ends there.
    after = closes[lasts] + 1
    at_end = after == games._stops[owners]
    last_observations = columns.put(
        columns.take(seen_last, owners),
        ~at_end,
        columns.take(seen, after[~at_end]),
    )
    final = _infos_under(FINAL, games.agent_infos)

    actions, rewards = columns.take(games.actions[agent], rows), games.rewards[closes, agent]
    return TrajectoryBatch._trusted(
        spec,
        observations=columns.take(seen, rows),
        last_observations=last_observations,
        actions=actions,
        rewards=rewards,
        env_infos=tidy_infos(columns.take(_infos_under(agent, games.env_infos), closes)),
        agent_infos=tidy_infos(columns.take(_infos_under(agent, games.agent_infos), rows)),
        step_types=step_types,
        lengths=lasts + 1 - firsts,
        episode_infos=episode_infos,
        last_agent_infos=_pick(final, games.last_agent_infos, agent, after, owners, at_end),
        history=columns.zeros({"action": actions, "reward": rewards}, len(firsts)),
        provenance={**provenance, "episode_id": first_id + np.arange(len(firsts))},
    )


def _infos_under(key: Hashable, infos: InfoColumns) -> InfoColumns:
    return cast(InfoColumns, infos.get(key, {}))


def _pick(
    by_step: InfoColumns,
    by_game: InfoColumns,
    agent: int,
    rows: np.ndarray,
    owners: np.ndarray,
    is_by_game: np.ndarray,
) -> InfoColumns:
    """For each episode, the agent's infos in a row of `by_step`, or else in its game's."""
    indices = rows[~is_by_game], owners[is_by_game]
    parts = [
        columns.take(_infos_under(agent, own), at) for own, at in zip((by_step, by_game), indices)
    ]
    joined = concatenate_infos(parts, list(map(len, indices)))
    return tidy_infos(columns.take(joined, is_by_game.argsort(kind="stable").argsort()))
