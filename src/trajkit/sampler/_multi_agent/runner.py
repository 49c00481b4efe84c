"""What is inside a MultiAgentWorker."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from trajkit._loop.destination import Destination
from trajkit._loop.loop import Loop
from trajkit._loop.overlap import OverlappedLoops
from trajkit.data._shared import FrozenDict
from trajkit.envs._shared import BatchedEnv, SingleEnv
from trajkit.policies._shared import BatchedPolicy, Policy, is_policy
from trajkit.sampler._batches import MultiAgentBatch, MultiAgentSpec, Samples
from trajkit.sampler._multi_agent.game import Game
from trajkit.sampler._multi_agent.roster import Roster, Teams
from trajkit.sampler._multi_agent.splitting import Splitter
from trajkit.sampler._multi_agent.turns import TurnTaker
from trajkit.sampler._policy_holder import PolicyHolder
from trajkit.sampler._runner import Report, Runner

MOST_TICKS_WITHOUT_A_STEP = 100_000


class GameOptions(NamedTuple):
    """MultiAgentWorker's arguments. `n_ticks` is its `timesteps_per_call`."""

    teams: Teams
    mask_from_info: bool
    n_ticks: int | None = None
    record_state: bool = False


class _TeamPolicies(PolicyHolder):
    """Holds the user's policy inside a TurnTaker."""

    def __init__(
        self, seeds: np.random.Generator, get_roster: Callable[[], Roster], may_cut: bool
    ) -> None:
        super().__init__(seeds)
        self._get_roster = get_roster
        self._may_cut = may_cut

    @property
    def agent(self) -> Policy | None:
        return self.current and self.current.policy.policy

    def _seeded(self, policy: Policy) -> BatchedPolicy:
        return super()._seeded(TurnTaker(policy, self._get_roster, self._may_cut))


class GameRunner(Runner):
    """Shows the loop each game as one env and all policies as one, and splits what it records.

    Samplers size their rounds by `ticks_per_rollout`, so here it is the most steps that one game
    gives in a rollout: the ticks, times the agents that can move in each.
    """

    roster: Roster

    def __init__(
        self, seed: int | None, limit: int | None, worker_number: int, options: GameOptions
    ) -> None:
        # Games apply the limit themselves: the loop would count ticks, and end no agent.
        super().__init__(seed, None, worker_number)
        self.ticks_per_rollout = options.n_ticks
        self.lanes.adapt = self.adapt
        self.policy = _TeamPolicies(self.policy.seeds, self.get_roster, bool(options.n_ticks))
        self.splitter = Splitter(options.record_state)
        self._limit = limit
        self._game_options = options

    @property
    def spec(self) -> MultiAgentSpec:
        return FrozenDict(self.roster.specs)

    def update_agent(self, update: object) -> None:
        parts = list(update.values()) if isinstance(update, Mapping) else []
        if parts and all(map(is_policy, parts)):
            raise TypeError("Got a dict of policies. Give trajkit.policies.PerAgentPolicy(dict).")
        super().update_agent(update)

    def adapt(self, game: object) -> SingleEnv:
        """A PettingZoo game as one env."""
        return SingleEnv(Game(game, self._roster_of(game), self._game_options.record_state))

    def get_roster(self) -> Roster:
        """That of the games now in the lanes."""
        return self.roster

    def episodes(
        self, quotas: np.ndarray, report: Report | None = None, budget: int | None = None
    ) -> Samples:
        if self.env is not None and self.roster.is_endless and self._limit is None:
            raise ValueError(
                "A Unity scene never ends, so it has no whole games. Give timesteps_per_call and "
                "use obtain_samples, or set max_episode_length."
            )
        return super().episodes(quotas, report, budget)

    def rollout(self, destination: Destination | None = None) -> Samples:
        """One game in each lane, or rounds of fragments until one has a step."""
        n_ticks = self._game_options.n_ticks
        if n_ticks is None:
            return super().rollout()
        loop = self._ready_loop()
        for _ in range(0, MOST_TICKS_WITHOUT_A_STEP, n_ticks):
            loop.start()
            self._or_drop(loop.run, n_ticks)
            if batches := self._or_drop(self._collect, loop):
                return batches
        raise ValueError(
            f"The games have given no steps in {MOST_TICKS_WITHOUT_A_STEP:,} ticks: no agent has "
            "acted and then been shown the outcome"
        )

    def step_rollout(self) -> bool:
        loop, n_ticks = self._started_loop(), self._game_options.n_ticks
        is_done = self._or_drop(loop.run, 1)
        return is_done if n_ticks is None else loop.n_ticks >= n_ticks

    def _use_env(self, env: BatchedEnv) -> None:
        """Go on with the games that are now in the lanes, which `env` stands for."""
        self.env = None  # if they are refused
        roster, *others = map(self._roster_of, self.lanes.envs)
        for other in others:
            roster.check_same(other)
        self.roster = roster
        if n_ticks := self._game_options.n_ticks:
            self.ticks_per_rollout = n_ticks * (1 if roster.is_turn_based else len(roster.names))
        super()._use_env(env)

    def _roster_of(self, game: object) -> Roster:
        options = self._game_options
        return Roster(game, options.teams, self._limit, options.mask_from_info)

    def _collect(self, loop: Loop | OverlappedLoops) -> MultiAgentBatch:
        games, are_fragments = loop.collect(self.origin), bool(self._game_options.n_ticks)
        if not (are_fragments or games.terminals[games._stops - 1].all()):
            raise RuntimeError(
                "Without timesteps_per_call, MultiAgentWorker collects whole games only. Call "
                "step_rollout until it is True."
            )
        assert isinstance(loop, Loop)
        self.splitter.next_id = max(self.splitter.next_id, self.origin.first_id)
        return FrozenDict(self.splitter.split(games, self.roster, loop.n_frames, are_fragments))
