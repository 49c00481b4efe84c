"""MultiAgentWorker."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trajkit._util.arguments import check_count, check_limit
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    FIRST,
    MID,
    FrozenDict,
    columns,
    concatenate_infos,
    stack_values,
    tidy_infos,
)
from trajkit.envs._shared import Game, Roster, SingleEnv, acts
from trajkit.policies._shared import BatchedPolicy, is_policy
from trajkit.sampler._batches import join
from trajkit.sampler._loop import Loop
from trajkit.sampler._turns import FINAL, TurnTaker
from trajkit.sampler._workers import LoopWorker


class MultiAgentWorker(LoopWorker):
    """Plays PettingZoo envs, turn-based or parallel. A rollout is one game in each lane.

    In place of a batch, it gives a read-only mapping from agent or team to TrajectoryBatch, without
    those that never acted. An agent's step runs from one of its turns to its next, or to its
    ending: it has the rewards of all that time, and the observation and the info at its end.
    `max_episode_length` counts the game's moves, and `num_samples` all agents' steps.
    Trajectories from one game have the same `episode_infos["game_id"]`.

    The policy is a PerAgentPolicy, or an ordinary one that every agent then plays.

    Args:
        n_envs: The number of lanes.
        teams: Lists of agents, by team name. A team's agents share a policy and a batch, in which
            `episode_infos["agent"]` tells them apart.
        mask_from_info: For games that give `action_mask` in their infos. Observations become
            `{"observation": ..., "action_mask": ...}`, so that policies see it.
    """

    def __init__(
        self,
        *,
        seed: int | None,
        max_episode_length: int | None,
        worker_number: int,
        n_envs: int = 1,
        teams: Mapping[Any, Sequence[Any]] | None = None,
        mask_from_info: bool = False,
    ) -> None:
        # Games apply the limit themselves: the loop would count ticks, and end no agent.
        super().__init__(seed=seed, max_episode_length=None, worker_number=worker_number)
        self._max_episode_length = check_limit(max_episode_length)
        self._n_envs = check_count("n_envs", n_envs)
        if not isinstance(teams, Mapping | None):
            raise TypeError(f"teams must be a dict of lists of agents, but got {teams!r}")
        self._teams = dict(teams or {})
        self._mask_from_info = mask_from_info
        self._next_id = 0
        self._lanes.wrap = lambda env: SingleEnv(Game(env, self._roster_of(env)))

    @property
    def agent(self) -> Any:
        """The policy, or None."""
        return self._policy and self._policy.policy.policy

    @agent.setter
    def agent(self, policy: Any) -> None:
        LoopWorker.update_agent(self, policy)

    def update_agent(self, agent_update: Any) -> None:
        """Take a policy, which is used as given, or parameters. None changes nothing."""
        parts = list(agent_update.values()) if isinstance(agent_update, Mapping) else []
        if parts and all(map(is_policy, parts)):
            raise TypeError("Got a dict of policies. Give trajkit.policies.PerAgentPolicy(dict).")
        super().update_agent(agent_update)

    def update_env(self, env_update: Any) -> None:
        """Take a game in any form, or a list with one for each lane."""
        before = self._env
        super().update_env(env_update)
        if self._env is before:
            return
        casts = list(dict.fromkeys(tuple(env.possible_agents) for env in self._lanes.envs))
        if len(casts) > 1:
            self._env = None
            raise ValueError(
                f"A worker's games must have the same possible_agents, but got {list(casts[0])} "
                f"and {list(casts[1])}"
            )
        self._roster = self._roster_of(self.env)

    def _roster_of(self, env: Any) -> Roster:
        return Roster(env, self._teams, self._max_episode_length, self._mask_from_info)

    def _seeded(self, policy: Any) -> BatchedPolicy:
        return super()._seeded(TurnTaker(policy, lambda: self._roster))

    def _spec(self) -> Any:
        return FrozenDict(self._roster.specs)

    def _collect(self, loop: Loop) -> Any:
        games, roster = super()._collect(loop), self._roster
        if not games.terminals[games._stops - 1].all():
            raise RuntimeError(
                "MultiAgentWorker collects whole games only. Call step_rollout until it is True."
            )
        self._next_id = max(self._next_id, self._origin.first_id)
        moves = acts(games.observations[0])
        batches = {}
        for team, numbers in roster.teams.items():
            parts = []
            for number in numbers:
                if len(rows := moves[:, number].nonzero()[0]):
                    labels = {"agent": roster.names[number]} if team in self._teams else {}
                    spec = roster.specs[team]
                    parts.append(_part_of(games, number, rows, spec, labels, self._next_id))
                    self._next_id += len(parts[-1])
            if parts:
                batches[team] = join(parts)
        return FrozenDict(batches)


def _part_of(
    games: TrajectoryBatch,
    agent: int,
    rows: np.ndarray,
    spec: EnvSpec,
    labels: dict[str, Any],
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
    visits = games.env_infos["visits"][:, agent]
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
        columns.take(games.last_observations[1][agent], owners),
        ~at_end,
        columns.take(games.observations[1][agent], after[~at_end]),
    )
    final = games.agent_infos.get(FINAL, {})

    actions, rewards = columns.take(games.actions[agent], rows), games.rewards[closes, agent]
    return TrajectoryBatch._trusted(
        spec,
        observations=columns.take(games.observations[1][agent], rows),
        last_observations=last_observations,
        actions=actions,
        rewards=rewards,
        env_infos=tidy_infos(columns.take(games.env_infos.get(agent, {}), closes)),
        agent_infos=tidy_infos(columns.take(games.agent_infos.get(agent, {}), rows)),
        step_types=step_types,
        lengths=lasts + 1 - firsts,
        episode_infos=episode_infos,
        last_agent_infos=_pick(final, games.last_agent_infos, agent, after, owners, at_end),
        history=columns.zeros({"action": actions, "reward": rewards}, len(firsts)),
        provenance={**provenance, "episode_id": first_id + np.arange(len(firsts))},
    )


def _pick(
    by_step: dict[Any, Any],
    by_game: dict[Any, Any],
    agent: int,
    rows: np.ndarray,
    owners: np.ndarray,
    is_by_game: np.ndarray,
) -> dict[Any, Any]:
    """For each episode, the agent's infos in a row of `by_step`, or else in its game's."""
    indices = rows[~is_by_game], owners[is_by_game]
    parts = [columns.take(own.get(agent, {}), at) for own, at in zip((by_step, by_game), indices)]
    joined = concatenate_infos(parts, list(map(len, indices)))
    return tidy_infos(columns.take(joined, is_by_game.argsort(kind="stable").argsort()))
