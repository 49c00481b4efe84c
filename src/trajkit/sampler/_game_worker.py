"""MultiAgentWorker."""

from collections.abc import Mapping

from trajkit._engine.games.roster import Teams
from trajkit._engine.protocol import GameOptions
from trajkit._engine.samples import MultiAgentBatch
from trajkit._util.arguments import check_count
from trajkit.sampler._worker import BuiltInWorker

GAME_OPTIONS = frozenset(GameOptions._fields)
"""The arguments that only MultiAgentWorker takes."""


class MultiAgentWorker(BuiltInWorker[MultiAgentBatch]):
    """Plays PettingZoo envs, turn-based or parallel. By default a rollout is one game per lane.

    In place of a batch, it gives a read-only mapping from agent or team to TrajectoryBatch, without
    those that never acted. An agent's step runs from one of its turns to its next, or to its
    ending. Its reward sums all that the agent earned between, and its info is the one at its end.
    `max_episode_length` counts the game's moves, and `num_samples` all agents' steps.
    Trajectories from one game have the same `episode_infos["game_id"]`. In a team, and in
    fragments, each agent of each game has its own `provenance["lane"]`. Otherwise it is the game's.

    An agent's own lane is its game's times 1,000,000, plus its number. Fragments of a game that
    ends in the batch have `episode_infos["game_over"]`. `obtain_exact_trajectories` counts games.

    The policy is a PerAgentPolicy, or an ordinary one that every agent then plays.

    Args:
        n_envs: The number of lanes.
        teams: Lists of agents, by team name. A team's agents share a policy and a batch, in which
            `episode_infos["agent"]` tells them apart.
        mask_from_info: For games that give `action_mask` in their infos. Observations become
            `{"observation": ..., "action_mask": ...}`, so that policies see it.
        timesteps_per_call: The ticks in a rollout. Games then go on across rollouts, and batches
            hold fragments. A step whose outcome is not known yet waits for the next rollout.
        record_state: Put the game's `state()` at the start of each step in `env_infos["state"]`,
            and the state at its end in `env_infos["next_state"]`.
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
        timesteps_per_call: int | None = None,
        record_state: bool = False,
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        if not isinstance(teams, Mapping | None):
            raise TypeError(f"teams must be a dict of lists of agents, but got {teams!r}")
        if timesteps_per_call is not None:
            timesteps_per_call = check_count("timesteps_per_call", timesteps_per_call)
        self._engine_setup = self._engine_setup._replace(
            n_envs=check_count("n_envs", n_envs),
            n_ticks=timesteps_per_call,
            games=GameOptions(dict(teams or {}), mask_from_info, record_state),
        )
