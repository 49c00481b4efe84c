"""Lanes of envs, with the loop that steps them and the episodes that are open in them."""

from collections.abc import Sequence

import numpy as np

from trajkit._engine.agent_updates import acting_in
from trajkit._engine.block_loop import BlockLoop
from trajkit._engine.games.splitting import Splitter
from trajkit._engine.lanes import Lanes
from trajkit._engine.local_lanes import LocalLanes
from trajkit._engine.protocol import Setup
from trajkit._engine.samples import Samples
from trajkit._loop.assembly import Origin
from trajkit._loop.loop import Loop
from trajkit._loop.one_tick import OneTickLoop
from trajkit._loop.overlap import OverlappedLoops
from trajkit._loop.storing import loop_states, state_of
from trajkit._state import State
from trajkit.data._shared import FrozenDict
from trajkit.policies._shared import BatchedPolicy

Policies = Sequence[Sequence[BatchedPolicy]]
"""For each group of lanes: one policy, or one for each of the user's workers."""


class Stage:
    """The half of the tick engine that depends on its envs.

    Attributes:
        lanes: The envs.
        loop: Steps all their groups. None from each env update until `make_loop`.
    """

    def __init__(self, setup: Setup, lanes: Lanes) -> None:
        self.lanes = lanes
        self.loop: Loop | OverlappedLoops | None = None
        self._setup = setup
        self._loops: list[Loop] = []
        self._splitter = Splitter(bool(setup.games and setup.games.record_state))

    def update(self, update: object) -> int:
        """Take an env update. Returns a number above the ids of all episodes since the last."""
        self.lanes.update(update)
        n_ids = self.loop.n_ids if self.loop else 0
        self.loop, self._loops = None, []
        return n_ids

    def make_loop(self, policies: Policies, state: State | None = None) -> Loop | OverlappedLoops:
        """Make `loop`, with no episodes yet, or with those of a state."""
        groups, acting = self.lanes.groups, self._acting(policies)
        states = loop_states([group.lane_numbers for group in groups], state)
        kind, lanes = Loop, self.lanes
        if lanes.has_vector_env and len(groups) == 1:
            kind = BlockLoop
        elif self._setup.n_ticks == 1 and type(lanes) is LocalLanes and lanes.roster is None:
            kind = OneTickLoop
        self._loops = [
            kind(group.env, own, start, self._setup.on_device)
            for group, own, start in zip(groups, acting, states)
        ]
        self.loop = self._loops[0] if len(groups) == 1 else OverlappedLoops(self._loops)
        return self.loop

    def set_policies(self, policies: Policies) -> None:
        """Go on with other policies, which take over the open episodes if they can."""
        acting = self._acting(policies)
        if self.loop is None:
            return
        n_frames = self._loops[0].n_frames
        try:
            for loop, policy in zip(self._loops, acting):
                loop.set_policy(policy)
        except BaseException:
            self.loop.drop_open_episodes()
            raise
        if self._loops[0].n_frames != n_frames:
            self.loop.drop_open_episodes()

    def collect(self, origin: Origin) -> Samples:
        """The steps since the loop's `start`: for games, those of each team."""
        assert self.loop is not None
        batch, roster = self.loop.collect(origin), self.lanes.roster
        if roster is None:
            return batch
        are_fragments = self._setup.n_ticks is not None
        if not (are_fragments or batch.terminals[batch._stops - 1].all()):
            raise RuntimeError(
                "Without timesteps_per_call, MultiAgentWorker collects whole games only. Call "
                "step_rollout until it is True."
            )
        n_frames = self._loops[0].n_frames
        return FrozenDict(
            self._splitter.split(batch, roster, n_frames, are_fragments, origin.first_id)
        )

    def state(self) -> State:
        """The lanes' state, and under "episodes" what `make_loop` takes, or None."""
        episodes = self.loop and state_of([loop.state for loop in self._loops])
        agents = self._splitter.state()
        return {"lanes": self.lanes.state(), "episodes": episodes, "agents": agents}

    def load(self, state: State, policies: Policies) -> None:
        """Go on from a state, whose lanes are the ones that this was made with."""
        self._splitter.load(state["agents"])
        if state["episodes"] is not None:
            self.make_loop(policies, state["episodes"])

    def close(self) -> None:
        """Close the envs."""
        self.loop, self._loops = None, []
        self.lanes.close()

    def _acting(self, policies: Policies) -> list[BatchedPolicy]:
        """The one policy of each group's loop."""
        groups = self.lanes.groups
        if len(policies[0]) > 1:
            n_lanes = sum(len(group.lane_numbers) for group in groups)
            if len(set(np.diff([*self.lanes.worker_starts, n_lanes]))) > 1:
                raise ValueError("Workers with a policy each must have equal numbers of lanes")
        return list(map(acting_in, groups, policies))
