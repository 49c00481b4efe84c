"""The engine that calls the policy and steps the envs tick by tick."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from trajkit._engine.agent_updates import ByWorker, policy_in, updated
from trajkit._engine.block_loop import BlockLoop
from trajkit._engine.env_updates import is_no_update
from trajkit._engine.games.roster import Roster
from trajkit._engine.games.storing import as_plain, as_records
from trajkit._engine.games.turns import TurnTaker
from trajkit._engine.lanes import Lanes, draw_seeds
from trajkit._engine.local_lanes import LocalLanes
from trajkit._engine.protocol import Capacity, Context, Packed, Plan, Report, Result, Seeds, Setup
from trajkit._engine.rollouts import repeat
from trajkit._engine.samples import Samples, size_of
from trajkit._engine.stage import Stage
from trajkit._loop.assembly import Origin
from trajkit._loop.destination import Destination
from trajkit._loop.loop import Loop
from trajkit._loop.one_tick import OneTickLoop
from trajkit._loop.overlap import OverlappedLoops
from trajkit._state import State
from trajkit._util.seeds import POLICY, seed_sequence, stream_id
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import FrozenDict
from trajkit.policies._shared import (
    BatchedPolicy,
    Changes,
    Policy,
    batched,
    copy_in_worker,
    copy_policy,
    edit_policy,
    is_policy,
    restore_policy,
)

MakeLanes = Callable[[Setup, State | None], Lanes]
"""Gives lanes with no envs yet, or those of a state."""

MOST_TICKS_WITHOUT_A_STEP = 100_000
_TICKS_BETWEEN_REPORTS = 256


class TickEngine:
    """An Engine for any policy and any envs. It can also be driven one tick at a time.

    Args:
        setup: It never changes.
        state: To go on from.
        make_lanes: Decides where the envs are.
    """

    def __init__(
        self, setup: Setup, state: State | None = None, make_lanes: MakeLanes = LocalLanes
    ) -> None:
        if state is not None and state["plays_games"]:
            state = as_records(state)
        seed, _, number, *_ = self._setup = setup
        self._stage = Stage(setup, make_lanes(setup, state and state["lanes"]))
        self._origin = Origin(number, setup.first_id, stream=stream_id(seed, number))
        self._plays_games = None if setup.takes_any_kind else setup.games is not None
        # Each group of lanes has its own copies of the policies, and a generator to seed them.
        groups = range(self._stage.lanes.n_groups)
        self._policies: list[list[BatchedPolicy]] = [[] for _ in groups]
        self._rngs = [
            np.random.default_rng(seed_sequence(seed, number + group, POLICY)) for group in groups
        ]
        self._shares_parameters = False  # with the user's own policy
        self._in_rollout = False
        self._steps_per_row = 1.0  # more where several agents move together
        if state is not None:
            self._load(state)

    @property
    def agent(self) -> Policy | None:
        """The policy as the user gave it."""
        for first in self._policies[0]:
            return first.policy.policy if self._plays_games else first.policy
        return None

    @property
    def envs(self) -> list[object]:
        """The user's env in each lane, or the one VectorEnv."""
        return self._stage.lanes.envs

    def update(self, envs: Sequence[object] = (), agents: Sequence[object] = ()) -> None:
        for update in envs:
            if not is_no_update(update):
                self._update_envs(update)
        for update in agents:
            if type(update) is Changes:
                self._take_changes(update)
            elif update is not None:
                if self._shares_parameters and not is_policy(update):
                    self._update_policies(copy_policy(self.agent))
                self._shares_parameters = False
                self._update_policies(update)

    def capacity(self) -> Capacity:
        lanes = self._stage.lanes
        if not lanes.groups:
            return Capacity()
        env, roster = lanes.groups[0].env, lanes.roster
        return Capacity(
            self._n_lanes,
            env.spec if roster is None else FrozenDict(roster.specs),
            self._setup.n_ticks,
            1 if roster is None or roster.is_turn_based else len(roster.names),
            True,
            env.has_reset_ticks,
            lanes.has_vector_env,
            lanes.ignores_seed,
        )

    def run(
        self, plan: Plan, report: Report | None = None, destination: Destination | None = None
    ) -> Samples:
        if plan.context is not None:
            self.take_context(plan.context)
        loop = self._ready_loop()
        try:
            _clear_autocast_cache()
            if plan.n_ticks is None:
                return self._episodes(loop, plan, report)
            if plan.n_rollouts == 1:
                return self._fragments(loop, plan.n_ticks, destination)
            rollout = functools.partial(self._fragments, loop, plan.n_ticks, destination)
            return repeat(rollout, plan, report, destination)
        except BaseException:
            self._drop_open_episodes()
            raise
        finally:
            _clear_autocast_cache()

    def take_context(self, context: Context) -> None:
        """Pass it on to the provenance and to the policy's schedules."""
        old, (total_steps, first_lane, policy_version, has_gap) = self._origin, context
        if old.first_lane != first_lane or old.policy_version != policy_version:
            self._origin = Origin(*old[:2], first_lane, policy_version, *old[4:])
        if has_gap:
            self._drop_open_episodes()
        for policies in self._policies:
            for policy in policies:
                policy.set_total_steps(total_steps)

    def start_rollout(self) -> None:
        """Begin a rollout that `step_rollout` takes the ticks of."""
        loop = self._ready_loop()
        _clear_autocast_cache()
        loop.start(None if self._setup.n_ticks else np.ones(self._n_lanes, np.int64))
        self._in_rollout = True

    def step_rollout(self) -> bool:
        """Take one tick. Returns whether the rollout is complete."""
        loop, n_ticks = self._started_loop(), self._setup.n_ticks
        try:
            is_done = loop.run(1)
        except BaseException:
            self._drop_open_episodes()
            raise
        return is_done if n_ticks is None else loop.n_ticks >= n_ticks and loop.has_steps

    def collect_rollout(self) -> Samples:
        """The steps since `start_rollout`."""
        if not self._started_loop().has_steps:
            raise RuntimeError("There is nothing to collect: call step_rollout first")
        self._in_rollout = False
        try:
            return self._stage.collect(self._origin)
        except BaseException:
            self._drop_open_episodes()
            raise

    def steer(self, command: Packed) -> list[list[Result]]:
        return self._stage.lanes.steer(command)

    def capture(self) -> list[str]:
        return self._stage.lanes.capture()

    def state(self) -> State:
        state = {
            **self._stage.state(),
            "plays_games": self._plays_games,
            "policies": [
                [each.policy.state() if self._plays_games else each.stored() for each in policies]
                for policies in self._policies
            ],
            "policy_generators": self._rngs,
            "shares_parameters": self._shares_parameters,
            "first_id": self._origin.first_id,
            "stream": self._origin.stream,
            "in_rollout": self._in_rollout,
            "steps_per_row": self._steps_per_row,
        }
        return as_plain(state) if self._plays_games else state

    def resume(self, is_exact: bool) -> None:
        lanes, loop = self._stage.lanes, self._stage.loop
        if not lanes.resume() and not is_exact:
            self._drop_open_episodes()
            key = self._origin.stream or 0, self._origin.first_id, loop.n_ids if loop else 0
            lanes.seed(draw_seeds(np.random.default_rng(key), self._n_lanes))

    def close(self) -> None:
        self._stage.close()

    def __reduce__(self) -> tuple[object, ...]:
        return TickEngine, (self._setup, self.state())  # for a worker with its own __getstate__

    @property
    def _n_lanes(self) -> int:
        return sum(len(group.lane_numbers) for group in self._stage.lanes.groups)

    def _load(self, state: State) -> None:
        self._plays_games, self._rngs = state["plays_games"], state["policy_generators"]
        self._shares_parameters = state.get("shares_parameters", False)
        self._in_rollout, self._steps_per_row = state["in_rollout"], state["steps_per_row"]
        self._origin = self._origin._replace(
            first_id=state["first_id"],
            stream=state["stream"],
            worker_starts=self._stage.lanes.worker_starts,
        )
        self._policies = [list(map(self._restored, own)) for own in state["policies"]]
        self._stage.load(state, self._policies)

    def _restored(self, state: State) -> BatchedPolicy:
        if not self._plays_games:
            return restore_policy(state)
        return batched(TurnTaker(state["policy"], self._roster, bool(self._setup.n_ticks), state))

    def _update_envs(self, update: object) -> None:
        n_ids, lanes = self._stage.update(update), self._stage.lanes
        self._origin = self._origin._replace(
            first_id=self._origin.first_id + n_ids, worker_starts=lanes.worker_starts
        )
        self._in_rollout, self._plays_games = False, lanes.roster is not None
        if len(self._policies[0]) > 1:
            self._stage.set_policies(self._policies)  # to refuse lanes that they cannot share

    def _update_policies(self, update: object) -> None:
        parts = update.values() if self._plays_games and isinstance(update, Mapping) else ()
        if parts and all(map(is_policy, parts)):
            raise TypeError("Got a dict of policies. Give trajkit.policies.PerAgentPolicy(dict).")
        old, agent = self._policies, self.agent
        copy = copy_in_worker if self._shares_parameters else copy_policy
        copies = [update if type(update) is ByWorker else copy(update) for _ in old[1:]]
        new = [
            updated(policies, own, functools.partial(self._seeded, rng), agent)
            for policies, own, rng in zip(old, [update, *copies], self._rngs)
        ]
        if new[0] is not old[0]:
            self._policies = new
            self._stage.set_policies(new)

    def _take_changes(self, changes: Changes) -> None:
        self._shares_parameters |= bool(changes.shared)
        if changes.edits is None or not self._policies[0]:
            return self._update_policies(policy_in(changes))
        is_open, are_alike = bool(self._setup.n_ticks and self._stage.loop), True
        for (policy,), group, rng in zip(self._policies, self._stage.lanes.groups, self._rngs):
            next_seed = functools.partial(_next_seed, rng)
            if self._plays_games:
                policy.policy.take(changes, next_seed)
            elif changes.edits or changes.parameters:
                first, *others = actors = policy.actors()
                width = len(group.lane_numbers) // len(actors) if is_open else 0
                widths = dict.fromkeys(map(id, actors), width) if is_open else {}
                edit_policy(changes, first, [(first, each) for each in others], widths, next_seed)
            if not changes.are_numbers:
                abilities = policy.abilities
                policy.forget()
                are_alike &= policy.abilities == abilities
        if not are_alike:
            self._stage.set_policies(self._policies)

    def _seeded(self, rng: np.random.Generator, policy: Policy) -> BatchedPolicy:
        if self._plays_games:
            policy = TurnTaker(policy, self._roster, bool(self._setup.n_ticks))
        adapted = batched(policy)
        adapted.seed(_next_seed(rng))
        return adapted

    def _roster(self) -> Roster:
        assert self._stage.lanes.roster is not None
        return self._stage.lanes.roster

    def _episodes(self, loop: Loop | OverlappedLoops, plan: Plan, report: Report | None) -> Samples:
        origin, n_lanes = self._origin, self._n_lanes
        if self._plays_games and self._roster().is_endless and self._setup.limit is None:
            raise ValueError(
                "A Unity scene never ends, so it has no whole games. Give timesteps_per_call and "
                "use obtain_samples, or set max_episode_length."
            )
        if plan.seeds is not None:
            self._seed(plan.seeds)
            origin = origin._replace(first_id=0, stream=None)
        loop.start(np.ones(n_lanes, np.int64) if plan.quotas is None else plan.quotas)
        if plan.watch is not None:
            assert isinstance(loop, Loop)
            loop.run_first_episode(functools.partial(plan.watch, self.envs[0]))
        n_ticks = _TICKS_BETWEEN_REPORTS
        rows_allowed = None if plan.budget is None else plan.budget / self._steps_per_row
        while True:
            if rows_allowed is not None:
                n_ticks = math.ceil((rows_allowed - loop.recording.steps.n_rows) / n_lanes)
                if n_ticks <= 0:
                    loop.finish_open_episodes()
                    rows_allowed, n_ticks = None, _TICKS_BETWEEN_REPORTS
            if loop.run(min(n_ticks, _TICKS_BETWEEN_REPORTS)):
                break
            if report is not None:
                report(loop.recording.steps.n_rows)
        n_rows = loop.recording.steps.n_rows
        samples = self._stage.collect(origin)
        self._steps_per_row = max(1, size_of(samples) / n_rows)
        return samples

    def _fragments(
        self, loop: Loop | OverlappedLoops, n_ticks: int, destination: Destination | None
    ) -> Samples:
        """One rollout; or of games, as many as it takes for a step's outcome to be known."""
        for _ in range(0, MOST_TICKS_WITHOUT_A_STEP, n_ticks):
            loop.start()
            if type(loop) is BlockLoop and (batch := loop.roll(n_ticks, self._origin)) is not None:
                return batch
            if (
                type(loop) is OneTickLoop
                and not destination
                and (batch := loop.step(self._origin)) is not None
            ):
                return batch
            if destination is not None:
                loop.recording.steps.record_into(destination.tables(self._n_lanes, n_ticks))
            if not self._stage.lanes.groups[0].env.has_reset_ticks:
                loop.recording.expected_ticks = n_ticks
            loop.run(n_ticks)
            while not loop.has_steps:
                loop.run(1)
            if samples := self._stage.collect(self._origin):
                samples = self._stage.lanes.make_up(
                    samples, n_ticks, self._origin, loop.recording, self._policies
                )
                return destination.adopt(cast(TrajectoryBatch, samples)) if destination else samples
        raise ValueError(
            f"The games have given no steps in {MOST_TICKS_WITHOUT_A_STEP:,} ticks: no agent has "
            "acted and then been shown the outcome"
        )

    def _seed(self, seeds: Seeds) -> None:
        self._stage.lanes.seed(seeds.first, seeds.later)
        for group, (policy,) in enumerate(self._policies):
            policy.seed(seeds.policy + (group << 31))
        if len(self._stage.lanes.groups) == 1:
            self._stage.set_policies(self._policies)  # so that idle lanes are reset too

    def _drop_open_episodes(self) -> None:
        """Every lane starts a new episode, and steps that were not collected are lost."""
        self._in_rollout = False
        if self._stage.loop is not None:
            self._stage.loop.drop_open_episodes()

    def _ready_loop(self) -> Loop | OverlappedLoops:
        stage = self._stage
        if stage.loop is None and not (self._policies[0] and stage.lanes.groups):
            missing = "update_env" if self._policies[0] else "update_agent"
            raise ValueError(f"A worker needs a policy and an env, but has had no {missing}")
        loop = stage.loop or stage.make_loop(self._policies)
        if stage.lanes.begin():
            loop.drop_open_episodes()
        return loop

    def _started_loop(self) -> Loop | OverlappedLoops:
        if not self._in_rollout:
            raise RuntimeError("No rollout is under way: call start_rollout first")
        return self._ready_loop()


def _next_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


def _clear_autocast_cache() -> None:
    """Within one autocast block, torch reuses its casts of weights that have since changed."""
    if clear := getattr(sys.modules.get("torch"), "clear_autocast_cache", None):
        clear()
