"""What is inside trajkit's own workers: a policy, lanes of envs, and the loop between them."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from trajkit._stepping.assembly import Origin
from trajkit._stepping.loop import Loop
from trajkit._util.streams import ENVS, POLICY, seed_sequence
from trajkit.data import EnvSpec
from trajkit.envs._shared import BatchedEnv
from trajkit.policies._shared import (
    BatchedPolicy,
    Policy,
    PolicyGroup,
    batched,
    copy_policy,
    is_policy,
)
from trajkit.sampler._batches import MultiAgentSpec, Samples
from trajkit.sampler._lanes import Lanes, is_no_update

T = TypeVar("T")

Report = Callable[[int], None]
"""Is told now and then how many steps there are so far."""

_TICKS_BETWEEN_REPORTS = 256


class ForEachGroup:
    """Agent updates for a worker that stands in for several: one for each group of its lanes."""

    def __init__(self, updates: Iterable[object]) -> None:
        self.updates = list(updates)


class Runner:
    """A built-in worker's methods, and a sampler that hosts one, both go through this interface.

    Attributes:
        n_envs: The lanes that the next env update makes, unless it is a VectorEnv.
        ticks_per_rollout: None for whole episodes.
        origin: For the provenance of its batches.
        lanes: Makes and holds the envs.
        env: The lanes as one, after the first env update.
        policy: The policy, after the first agent update.
        loop: Made when it is first needed, and again after each env update.
        in_rollout: Whether `start_rollout` has been called and `collect_rollout` not yet.
    """

    def __init__(self, seed: int | None, limit: int | None, worker_number: int) -> None:
        self.n_envs = 1
        self.ticks_per_rollout: int | None = None
        self.origin = Origin(worker_number)
        self.lanes = Lanes(limit, np.random.default_rng(seed_sequence(seed, worker_number, ENVS)))
        self.env: BatchedEnv | None = None
        self.policy: BatchedPolicy | None = None
        self.policy_seeds = np.random.default_rng(seed_sequence(seed, worker_number, POLICY))
        self.loop: Loop | None = None
        self.in_rollout = False

    @property
    def agent(self) -> Any:
        """The user's policy, or None."""
        return self.policy and self.policy.policy

    @property
    def n_lanes(self) -> int:
        return self.n_envs if self.env is None else len(self.env.limits)

    @property
    def spec(self) -> EnvSpec | MultiAgentSpec | None:
        """That of its batches, once it has an env."""
        return None if self.env is None else self.env.spec

    def update_agent(self, update: object) -> None:
        """Take a policy, which is used as given, or parameters. None changes nothing."""
        if isinstance(update, ForEachGroup):
            self._update_groups(update.updates)
        elif is_policy(update):
            self._set_policy(self._seeded(update))
        elif update is not None:
            if self.policy is None or isinstance(update, type | str):
                raise TypeError(
                    "Expected a policy (an instance with get_action or get_actions, or a "
                    f"function), or later its parameters, but got {update!r:.200}"
                )
            self.policy.set_param_values(update)

    def update_env(self, update: object) -> None:
        """Take an env in any form, or a list with one for each lane. Open episodes are dropped."""
        if is_no_update(update):
            return
        self.env = self.lanes.update(update, self.n_envs)
        if type(self.policy) is PolicyGroup:
            self.policy = self.policy.resized(self.n_lanes)
        if self.loop is not None:
            self.origin = self.origin._replace(first_id=self.origin.first_id + self.loop.n_ids)
        self.loop, self.in_rollout = None, False

    def set_total_steps(self, steps: int) -> None:
        """Tell the policy, for its schedules."""
        if self.policy is not None:
            self.policy.set_total_steps(steps)

    def episodes(self, quotas: np.ndarray, report: Report | None = None) -> Samples:
        """`quotas[i]` whole episodes in lane i."""
        loop = self._ready_loop()
        loop.start(quotas)
        while not self._or_drop(loop.run, _TICKS_BETWEEN_REPORTS):
            if report is not None:
                report(loop.n_steps)
        return self._or_drop(self._collect, loop)

    def rollout(self) -> Samples:
        """One round of fragments, or one episode in each lane."""
        if self.ticks_per_rollout is None:
            return self.episodes(np.ones(self.n_lanes, np.int64))
        loop = self._ready_loop()
        try:
            loop.start()
            loop.run(self.ticks_per_rollout)
            while not loop.has_steps:
                loop.run(1)
            return self._collect(loop)
        except BaseException:
            self.drop_open_episodes()
            raise

    def start_rollout(self) -> None:
        loop = self._ready_loop()
        loop.start(None if self.ticks_per_rollout else np.ones(self.n_lanes, np.int64))
        self.in_rollout = True

    def step_rollout(self) -> bool:
        loop = self._started_loop()
        is_done = self._or_drop(loop.run, 1)
        if self.ticks_per_rollout:
            return loop.n_ticks >= self.ticks_per_rollout and loop.has_steps
        return is_done

    def collect_rollout(self) -> Samples:
        loop = self._started_loop()
        if not loop.has_steps:
            raise RuntimeError("There is nothing to collect: call step_rollout first")
        self.in_rollout = False
        return self._or_drop(self._collect, loop)

    def drop_open_episodes(self) -> None:
        """Every lane starts a new episode, and steps that were not collected are lost."""
        self.in_rollout = False
        if self.loop is not None:
            self.loop.drop_open_episodes()

    def close(self) -> None:
        """Close the envs that were made or copied here."""
        self.env = self.loop = None
        self.lanes.close()

    def _collect(self, loop: Loop) -> Samples:
        return loop.collect(self.origin)

    def _or_drop(self, function: Callable[..., T], argument: object) -> T:
        """Call one of the loop's methods. If it fails, the open episodes cannot go on."""
        try:
            return function(argument)
        except BaseException:
            self.drop_open_episodes()
            raise

    def _ready_loop(self) -> Loop:
        if self.loop is None:
            if self.policy is None or self.env is None:
                missing = "update_agent" if self.policy is None else "update_env"
                raise ValueError(f"A worker needs a policy and an env, but has had no {missing}")
            self.loop = Loop(self.env, self.policy)
        if self.lanes.reclaim():
            self.loop.drop_open_episodes()
        return self.loop

    def _started_loop(self) -> Loop:
        if not self.in_rollout:
            raise RuntimeError("No rollout is under way: call start_rollout first")
        return self._ready_loop()

    def _seeded(self, policy: Policy) -> BatchedPolicy:
        adapted = batched(policy)
        adapted.seed(int(self.policy_seeds.integers(2**31)))
        return adapted

    def _set_policy(self, policy: BatchedPolicy) -> None:
        self.policy = policy
        if self.loop is not None:
            self._or_drop(self.loop.set_policy, policy)

    def _update_groups(self, updates: list[object]) -> None:
        present = self.policy.members if type(self.policy) is PolicyGroup else None
        members = []
        for index, update in enumerate(updates):
            if is_policy(update):
                members.append(self._seeded(update))
                continue
            if self.policy is None:
                raise TypeError(f"Expected a policy for each worker, but got {update!r:.200}")
            members.append(present[index] if present else self._seeded(copy_policy(self.agent)))
            if update is not None:
                members[-1].set_param_values(update)
        if members != present:
            self._set_policy(PolicyGroup(members, 1).resized(self.n_lanes))
