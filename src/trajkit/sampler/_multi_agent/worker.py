"""MultiAgentWorker."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from trajkit._stepping.loop import Loop
from trajkit._stepping.overlap import OverlappedLoops
from trajkit._util.arguments import check_count
from trajkit.data._shared import FrozenDict
from trajkit.envs._shared import SingleEnv
from trajkit.policies._shared import BatchedPolicy, Policy, is_policy
from trajkit.sampler._batches import MultiAgentBatch, MultiAgentSpec, join
from trajkit.sampler._multi_agent.game import Game, GameObservations, Roster, Teams, acts
from trajkit.sampler._multi_agent.splitting import agent_batch
from trajkit.sampler._multi_agent.turns import TurnTaker
from trajkit.sampler._old_pickles import upgraded_worker_state
from trajkit.sampler._policy_holder import PolicyHolder
from trajkit.sampler._runner import Runner
from trajkit.sampler._workers import LoopWorker


class MultiAgentWorker(LoopWorker[MultiAgentBatch]):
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
        teams: Teams | None = None,
        mask_from_info: bool = False,
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        if not isinstance(teams, Mapping | None):
            raise TypeError(f"teams must be a dict of lists of agents, but got {teams!r}")
        self._runner = GameRunner(
            seed, self._max_episode_length, worker_number, dict(teams or {}), mask_from_info
        )
        self._runner.n_envs = check_count("n_envs", n_envs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_runner" not in state:  # pickled by version 0.1
            limit, number = state["_max_episode_length"], state["_worker_number"]
            runner = GameRunner(None, limit, number, state["_teams"], state["_mask_from_info"])
            state = upgraded_worker_state(state, runner)
            runner.next_id, runner.lanes.adapt = state.pop("_next_id"), runner.adapt
            if "_roster" in state:
                runner.roster = state.pop("_roster")
            if runner.policy.current is not None:
                runner.policy.current.policy.get_roster = runner.get_roster
                del runner.policy.current.policy._get_roster
        vars(self).update(state)


class _TeamPolicies(PolicyHolder):
    """Holds the user's policy inside a TurnTaker."""

    def __init__(self, seeds: np.random.Generator, get_roster: Callable[[], Roster]) -> None:
        super().__init__(seeds)
        self._get_roster = get_roster

    @property
    def agent(self) -> Policy | None:
        return self.current and self.current.policy.policy

    def _seeded(self, policy: Policy) -> BatchedPolicy:
        return super()._seeded(TurnTaker(policy, self._get_roster))


class GameRunner(Runner):
    """Shows the loop each game as one env and all policies as one, and splits what it records."""

    roster: Roster

    def __init__(
        self,
        seed: int | None,
        limit: int | None,
        worker_number: int,
        teams: Teams,
        mask_from_info: bool,
    ) -> None:
        # Games apply the limit themselves: the loop would count ticks, and end no agent.
        super().__init__(seed, None, worker_number)
        self.lanes.adapt = self.adapt
        self.policy = _TeamPolicies(self.policy.seeds, self.get_roster)
        self.next_id = 0  # of an agent's episode
        self._limit = limit
        self._teams = teams
        self._mask_from_info = mask_from_info

    @property
    def spec(self) -> MultiAgentSpec:
        return FrozenDict(self.roster.specs)

    def update_agent(self, update: object) -> None:
        parts = list(update.values()) if isinstance(update, Mapping) else []
        if parts and all(map(is_policy, parts)):
            raise TypeError("Got a dict of policies. Give trajkit.policies.PerAgentPolicy(dict).")
        super().update_agent(update)

    def update_env(self, update: object) -> None:
        before = self.env
        super().update_env(update)
        if self.env is before:
            return
        games: list[Any] = self.lanes.envs
        agents = list(dict.fromkeys(tuple(game.possible_agents) for game in games))
        if len(agents) > 1:
            self.env = None
            raise ValueError(
                f"A worker's games must have the same possible_agents, but got {list(agents[0])} "
                f"and {list(agents[1])}"
            )
        self.roster = self._roster_of(games[0])

    def adapt(self, game: object) -> SingleEnv:
        """A PettingZoo game as one env."""
        return SingleEnv(Game(game, self._roster_of(game)))

    def get_roster(self) -> Roster:
        """That of the games now in the lanes."""
        return self.roster

    def _roster_of(self, game: object) -> Roster:
        return Roster(game, self._teams, self._limit, self._mask_from_info)

    def _collect(self, loop: Loop | OverlappedLoops) -> MultiAgentBatch:
        games, roster = loop.collect(self.origin), self.roster
        if not games.terminals[games._stops - 1].all():
            raise RuntimeError(
                "MultiAgentWorker collects whole games only. Call step_rollout until it is True."
            )
        self.next_id = max(self.next_id, self.origin.first_id)
        moves = acts(cast(GameObservations, games.observations)[0])
        batches = {}
        for team, numbers in roster.teams.items():
            parts = []
            for number in numbers:
                if len(rows := moves[:, number].nonzero()[0]):
                    labels = {"agent": roster.names[number]} if team in self._teams else {}
                    spec = roster.specs[team]
                    parts.append(agent_batch(games, number, rows, spec, labels, self.next_id))
                    self.next_id += len(parts[-1])
            if parts:
                batches[team] = join(parts)
        return FrozenDict(batches)
