"""What is inside trajkit's own workers: a policy, lanes of envs, and the loop between them."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from trajkit._live import uncaptured
from trajkit._loop.assembly import Origin
from trajkit._loop.destination import Destination
from trajkit._loop.loop import Loop
from trajkit._loop.overlap import OverlappedLoops
from trajkit._util.seeds import ENVS, POLICY, seed_sequence, stream_id
from trajkit.data import EnvSpec
from trajkit.envs._shared import BatchedEnv, is_vector_env
from trajkit.policies._shared import BatchedPolicy
from trajkit.sampler._batches import MultiAgentSpec, Samples, size_of
from trajkit.sampler._lanes import Lanes, Options, draw_seeds, is_no_update
from trajkit.sampler._policy_holder import PolicyHolder

T = TypeVar("T")

Report = Callable[[int], None]
"""Is told now and then how many steps there are so far."""

_TICKS_BETWEEN_REPORTS = 256


class Runner:
    """A built-in worker's methods, and a sampler that hosts one, both go through this interface.

    Attributes:
        n_envs: The lanes that the next env update makes, unless it is a VectorEnv.
        ticks_per_rollout: None for whole episodes.
        options: Set by the sampler, before the first update.
        origin: For the provenance of its batches.
        lanes: Makes and holds the envs.
        env: The lanes as one, after the first env update.
        policy: Takes the agent updates.
        loop: Made when it is first needed, and again after each env update.
        in_rollout: Whether `start_rollout` has been called and `collect_rollout` not yet.
    """

    def __init__(self, seed: int | None, limit: int | None, worker_number: int) -> None:
        self.n_envs = 1
        self.ticks_per_rollout: int | None = None
        self.options = Options()
        self.origin = Origin(worker_number, stream=stream_id(seed, worker_number))
        self.lanes = Lanes(limit, np.random.default_rng(seed_sequence(seed, worker_number, ENVS)))
        self.env: BatchedEnv | None = None
        self.policy = PolicyHolder(
            np.random.default_rng(seed_sequence(seed, worker_number, POLICY))
        )
        self.loop: Loop | OverlappedLoops | None = None
        self.in_rollout = False
        self._steps_per_row = 1.0  # more where several agents move together

    @property
    def n_lanes(self) -> int:
        return self.n_envs if self.env is None else len(self.env.limits)

    @property
    def spec(self) -> EnvSpec | MultiAgentSpec | None:
        """That of its batches, once it has an env."""
        return None if self.env is None else self.env.spec

    @property
    def steps_per_round(self) -> int | None:
        """The most steps that a rollout of fragments gives. None for whole episodes."""
        return self.ticks_per_rollout and self.ticks_per_rollout * self.n_lanes

    @property
    def has_vector_env(self) -> bool:
        return any(map(is_vector_env, self.lanes.envs))

    def update_agent(self, update: object) -> None:
        """Take a policy, which is used as given, or parameters. None changes nothing."""
        if self.policy.update(update, self.n_lanes) and isinstance(self.loop, Loop):
            self._or_drop(self.loop.set_policy, self.policy.current)

    def update_env(self, update: object) -> None:
        """Take an env in any form, or a list with one for each lane. Open episodes are dropped."""
        if is_no_update(update):
            return
        self.lanes.options = self.options
        self._use_env(self.lanes.update(update, self.n_envs))

    def seed_envs(self, seeds: Sequence[int]) -> None:
        """Seed the next episodes of the first so many lanes."""
        if self.env is not None:
            self.env.seed(seeds)

    def seed_policy(self, seed: int) -> None:
        if self.policy.current is not None:
            self.policy.current.seed(seed)

    def set_total_steps(self, steps: int) -> None:
        """Tell the policy, for its schedules."""
        if self.policy.current is not None:
            self.policy.current.set_total_steps(steps)

    def episodes(
        self, quotas: np.ndarray, report: Report | None = None, budget: int | None = None
    ) -> Samples:
        """`quotas[i]` whole episodes in lane i, or as many as are begun within `budget` steps."""
        loop = self._ready_loop()
        loop.start(quotas)
        n_ticks = _TICKS_BETWEEN_REPORTS
        rows_allowed = None if budget is None else budget / self._steps_per_row
        while True:
            if rows_allowed is not None:
                n_ticks = math.ceil((rows_allowed - loop.recording.steps.n_rows) / self.n_lanes)
                if n_ticks <= 0:
                    loop.finish_open_episodes()
                    rows_allowed, n_ticks = None, _TICKS_BETWEEN_REPORTS
            if self._or_drop(loop.run, min(n_ticks, _TICKS_BETWEEN_REPORTS)):
                break
            if report is not None:
                report(loop.recording.steps.n_rows)
        n_rows = loop.recording.steps.n_rows
        samples = self._or_drop(self._collect, loop)
        self._steps_per_row = max(1, size_of(samples) / n_rows)
        return samples

    def rollout(self, destination: Destination | None = None) -> Samples:
        """One round of fragments, or one episode in each lane.

        Args:
            destination: For the large columns of fragments.
        """
        n_ticks = self.ticks_per_rollout
        if n_ticks is None:
            return self.episodes(np.ones(self.n_lanes, np.int64))
        loop = self._ready_loop()
        try:
            loop.start()
            if destination is not None:
                loop.recording.steps.record_into(destination.tables(self.n_lanes, n_ticks))
            loop.run(n_ticks)
            while not loop.has_steps:
                loop.run(1)
            if destination is not None:
                return destination.adopt(loop.collect(self.origin))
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

    def prepare_checkpoint(self) -> list[str]:
        """Get ready to be pickled. Returns why the state of some envs will not be captured."""
        return uncaptured(self.lanes.envs)

    def resume(self, is_exact: bool) -> None:
        """Go on from a checkpoint. If it is not exact, the envs are new, and not yet seeded."""
        self.lanes.reclaim()  # the borrowed envs are copies now, which no other worker has used
        if not is_exact:
            self.drop_open_episodes()
            key = self.origin.stream or 0, self.origin.first_id, self.loop.n_ids if self.loop else 0
            self.seed_envs(draw_seeds(np.random.default_rng(key), self.n_lanes))

    def close(self) -> None:
        """Close the envs that were made or copied here."""
        self.env = self.loop = None
        self.lanes.close()

    def _use_env(self, env: BatchedEnv) -> None:
        self.env = env
        self.policy.resize(self.n_lanes)
        if self.loop is not None:
            self.origin = self.origin._replace(first_id=self.origin.first_id + self.loop.n_ids)
        self.loop, self.in_rollout = None, False

    def _collect(self, loop: Loop | OverlappedLoops) -> Samples:
        return loop.collect(self.origin)

    def _or_drop(self, function: Callable[..., T], argument: object) -> T:
        """Call one of the loop's methods. If it fails, the open episodes cannot go on."""
        try:
            return function(argument)
        except BaseException:
            self.drop_open_episodes()
            raise

    def _ready_loop(self) -> Loop | OverlappedLoops:
        if self.loop is None:
            if self.policy.current is None or self.env is None:
                missing = "update_agent" if self.policy.current is None else "update_env"
                raise ValueError(f"A worker needs a policy and an env, but has had no {missing}")
            self.loop = self._new_loop(self.env, self.policy.current)
            if not self.env.has_reset_ticks:
                self.loop.recording.expected_ticks = self.ticks_per_rollout
        if self.lanes.reclaim():
            self.loop.drop_open_episodes()
        return self.loop

    def _new_loop(self, env: BatchedEnv, policy: BatchedPolicy) -> Loop | OverlappedLoops:
        return Loop(env, policy, on_device=self.options.on_device)

    def _started_loop(self) -> Loop | OverlappedLoops:
        if not self.in_rollout:
            raise RuntimeError("No rollout is under way: call start_rollout first")
        return self._ready_loop()
