"""The one worker that CentralSampler has in this process, which stands in for all the user's."""

from collections.abc import Sequence

import numpy as np

from trajkit._loop.loop import Loop, new_recording
from trajkit._loop.overlap import OverlappedLoops
from trajkit._loop.state import LoopState
from trajkit._util.seeds import POLICY, seed_sequence
from trajkit.data import EnvSpec
from trajkit.policies._shared import BatchedPolicy, PolicyGroup, copy_policy
from trajkit.sampler._central.group_env import GroupEnv
from trajkit.sampler._central.workers import EnvWorkers
from trajkit.sampler._policy_holder import PolicyHolder
from trajkit.sampler._runner import Runner
from trajkit.sampler._scheduling.journal import Update


class ForEachWorker:
    """Env updates that are already pickled, one or None for each worker. They stay so here."""

    def __init__(self, updates: Sequence[Update | None]) -> None:
        self.updates = list(updates)

    def open(self) -> "ForEachWorker":
        return self


class CentralRunner(Runner):
    """A Runner whose lanes are in EnvWorkers. With overlap, each group has a copy of the policy.

    Args:
        workers: They are started at the first env update.
        model: The runner of one of the user's workers.
        seed: The factory's.
        limit: The factory's `max_episode_length`.
    """

    def __init__(
        self, workers: EnvWorkers, model: Runner, seed: int | None, limit: int | None
    ) -> None:
        super().__init__(seed, limit, worker_number=0)
        self.n_envs, self.ticks_per_rollout = model.n_envs, model.ticks_per_rollout
        self.workers, self._arguments = workers, (seed, limit, model.n_envs)
        self._groups: list[GroupEnv] = []
        self._policies = [self.policy]
        if workers.settings.overlap:
            self._policies.append(
                PolicyHolder(np.random.default_rng(seed_sequence(seed, 1, POLICY)))
            )

    @property
    def n_lanes(self) -> int:
        return sum(len(group.limits) for group in self._groups) or self.n_envs

    @property
    def spec(self) -> EnvSpec | None:
        return self.workers.spec if self._groups else None

    @property
    def has_vector_env(self) -> bool:
        return any(layout.is_vector_env for layout in self.workers.layouts)

    def update_agent(self, update: object) -> None:
        # A group has only some of a worker's lanes, so sharing them out is left for later.
        copies = [update, *(copy_policy(update) for _ in self._policies[1:])]
        n_workers = self.workers.settings.n_workers
        replaced = [holder.update(own, n_workers) for holder, own in zip(self._policies, copies)]
        if any(replaced) and self.loop is not None:
            loops = self.loop.loops if isinstance(self.loop, OverlappedLoops) else [self.loop]
            n_frames = loops[0].n_frames
            for loop, policy in zip(loops, self._group_policies()):
                self._or_drop(loop.set_policy, policy)
            if loops[0].n_frames != n_frames:
                self.drop_open_episodes()

    def update_env(self, update: object) -> None:
        assert isinstance(update, ForEachWorker)
        if not self._groups:
            self.workers.configure(*self._arguments, self.options)
        self.workers.update(update.updates)
        groups = [GroupEnv(self.workers, group) for group in range(len(self._policies))]
        self._groups = [group for group in groups if len(group.limits)]
        self.origin = self.origin._replace(worker_starts=tuple(self.workers.first_lanes()[:-1]))
        self._use_env(self._groups[0])

    def seed_envs(self, seeds: Sequence[int]) -> None:
        for group in self._groups:
            group.seed([seeds[lane] for lane in group.lane_numbers if lane < len(seeds)])

    def seed_policy(self, seed: int) -> None:
        for offset, holder in enumerate(self._policies):
            if holder.current is not None:
                holder.current.seed(seed + (offset << 31))

    def set_total_steps(self, steps: int) -> None:
        for holder in self._policies:
            if holder.current is not None:
                holder.current.set_total_steps(steps)

    def prepare_checkpoint(self) -> list[str]:
        return self.workers.save() if self._groups else []

    def resume(self, is_exact: bool) -> None:
        """Lanes whose envs were not captured start new episodes, as after the loss of a worker."""
        if self._groups:
            self.workers.resume()
        for group in self._groups:
            group.renew_mailboxes()

    def close(self) -> None:
        self._groups, self.env, self.loop = [], None, None
        self.workers.stop()

    def _ready_loop(self) -> Loop | OverlappedLoops:
        loop = super()._ready_loop()
        self.workers.find_lost()
        for group in self._groups:
            group.note_losses()
        return loop

    def _new_loop(self, env: object, policy: object) -> Loop | OverlappedLoops:
        recording, on_device = new_recording(self.n_lanes), self.options.on_device
        loops = [
            Loop(group, own, LoopState.before_reset(recording, group.lane_numbers), on_device)
            for group, own in zip(self._groups, self._group_policies())
        ]
        return loops[0] if len(loops) == 1 else OverlappedLoops(loops)

    def _group_policies(self) -> list[BatchedPolicy]:
        policies = []
        for group, holder in zip(self._groups, self._policies):
            policy = holder.current
            assert policy is not None
            if type(policy) is PolicyGroup:  # each worker has its own
                if len({len(layout.limits) for layout in self.workers.layouts}) > 1:
                    raise ValueError("Workers with a policy each must have equal numbers of lanes")
                members = [policy.members[number] for number in group.worker_numbers]
                policy = PolicyGroup(members, 1).resized(len(group.limits))
            policies.append(policy)
        return policies
