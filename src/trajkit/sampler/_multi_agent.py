"""MultiAgentWorker."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data import _columns as columns
from trajkit.data._columns import FrozenDict
from trajkit.data._infos import concatenate_infos, mask_key, stack_values, tidy_infos
from trajkit.data._spec import check_count
from trajkit.data._step_type import FIRST, MID
from trajkit.envs._game import Game
from trajkit.envs._single import SingleEnv
from trajkit.policies._batched import BatchedPolicy
from trajkit.sampler._batches import join
from trajkit.sampler._loop import Loop
from trajkit.sampler._turns import TurnTaker
from trajkit.sampler._workers import LoopWorker


class MultiAgentWorker(LoopWorker):
    """Plays PettingZoo envs, turn-based or parallel. A rollout is one game in each lane.

    In place of a batch, it gives a read-only mapping from agent or team to TrajectoryBatch, without
    those that never acted. An agent's step runs from one of its turns to its next, or to its
    ending: it has the rewards of all that time, and the observation and the info at its end.
    `max_episode_length` counts the game's turns, and `num_samples` all agents' steps.
    Trajectories from one game have the same `episode_infos["game_id"]`.

    The policy is a PerAgentPolicy, or an ordinary one that every agent then plays.

    Args:
        n_envs: The number of lanes.
        teams: Lists of agents, by team name. A team's agents share a policy and a batch, in which
            `episode_infos["agent"]` tells them apart.
    """

    def __init__(
        self,
        *,
        seed: int | None,
        max_episode_length: int | None,
        worker_number: int,
        n_envs: int = 1,
        teams: Mapping[Any, Sequence[Any]] | None = None,
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        self._n_envs = check_count("n_envs", n_envs)
        self._teams = dict(teams or {})
        self._first_id = 0
        self._lanes.wrap = self._wrap

    def _wrap(self, env: Any) -> SingleEnv:
        self._game = Game(env, self._teams, self._max_episode_length)
        return SingleEnv(self._game)

    def _seeded(self, policy: Any) -> BatchedPolicy:
        if not isinstance(policy, TurnTaker):
            policy = TurnTaker(policy, lambda: self._game)
        return super()._seeded(policy)

    def _spec(self) -> Any:
        return FrozenDict(self._game.specs)

    def _collect(self, loop: Loop) -> Any:
        games, game = super()._collect(loop), self._game
        if not games.terminals[games._stops - 1].all():
            raise RuntimeError("MultiAgentWorker can collect only whole games")
        self._first_id = max(self._first_id, self._origin.first_id)
        batches = {}
        for team, numbers in game.teams.items():
            parts = [
                self._numbered(
                    _part_of(games, number, game.specs[team], team in self._teams and game.names)
                )
                for number in numbers
                if games.observations[0][:, number].any()
            ]
            if parts:
                batches[team] = join(parts)
        return FrozenDict(batches)

    def _numbered(self, batch: TrajectoryBatch) -> TrajectoryBatch:
        """Give each agent's episode an id of its own, in place of its game's."""
        fields = batch._fields()
        ids = self._first_id + np.arange(len(batch))
        self._first_id += len(batch)
        fields["episode_infos"] = {
            **batch.episode_infos,
            "game_id": fields["provenance"]["episode_id"],
        }
        fields["provenance"] = {**fields["provenance"], "episode_id": ids}
        return TrajectoryBatch._trusted(batch.env_spec, **fields)


def _part_of(games: TrajectoryBatch, agent: int, spec: EnvSpec, names: Any) -> TrajectoryBatch:
    """One agent's trajectories, from whole episodes of a Game. `names`, if given, label them."""
    rows = games.observations[0][:, agent].nonzero()[0]
    visits = games.env_infos["visits"][:, agent]
    visited = visits.nonzero()[0]
    closes = visited[np.searchsorted(visited, rows)]
    step_types = visits[closes]
    lasts = (step_types > MID).nonzero()[0]
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    step_types[firsts[step_types[firsts] == MID]] = FIRST
    owners = np.searchsorted(games._stops, rows[firsts], "right")

    # An agent's first info comes with the game's reset, or with the step before its first turn.
    is_at_reset = rows[firsts] == games._starts[owners]
    before = np.where(is_at_reset, games.n_steps + owners, rows[firsts] - 1)
    all_infos = concatenate_infos(
        [_own(games.env_infos, agent), _own(games.episode_infos, agent)],
        [games.n_steps, len(games)],
    )
    episode_infos = _rows_of(all_infos, agent, before)
    early = np.where(is_at_reset, 0, games.rewards[rows[firsts] - 1, agent])
    if early.any():
        episode_infos["reward_before_first_step"] = early
    if names:
        episode_infos["agent"] = stack_values([names[agent]] * len(firsts))

    # The policy is asked for its final infos as the game ends, so an earlier life has none.
    is_last_life = np.append(owners[1:] != owners[:-1], True)
    last_infos = concatenate_infos([_own(games.last_agent_infos, agent), {}], [len(games), 1])
    actions = columns.take(games.actions[agent], rows)
    rewards = games.rewards[closes, agent]
    return TrajectoryBatch._trusted(
        spec,
        observations=columns.take(games.observations[1][agent], rows),
        last_observations=_after(games, agent, closes[lasts], owners),
        actions=actions,
        rewards=rewards,
        env_infos=_rows_of(games.env_infos, agent, closes),
        agent_infos=_rows_of(games.agent_infos, agent, rows),
        step_types=step_types,
        lengths=lasts + 1 - firsts,
        episode_infos=episode_infos,
        last_agent_infos=_rows_of(last_infos, agent, np.where(is_last_life, owners, len(games))),
        history=columns.zeros({"action": actions, "reward": rewards}, len(firsts)),
        provenance=columns.take(games.provenance, owners),
    )


def _after(games: TrajectoryBatch, agent: int, rows: np.ndarray, owners: np.ndarray) -> Any:
    """The agent's observations after these rows, which are in the games `owners`."""
    inside = (rows + 1 < games._stops[owners]).nonzero()[0]
    return columns.put(
        columns.take(games.last_observations[1][agent], owners),
        inside,
        columns.take(games.observations[1][agent], rows[inside] + 1),
    )


def _own(infos: dict[Any, Any], agent: int) -> dict[Any, Any]:
    return {key: infos[key] for key in (agent, mask_key(agent)) if key in infos}


def _rows_of(infos: dict[Any, Any], agent: int, rows: np.ndarray) -> dict[Any, Any]:
    """The agent's infos in these rows, with masks only where they still say something."""
    return tidy_infos(columns.take(infos.get(agent, {}), rows))
