"""The one scheduler: keeps workers up to date, deals them work and replaces those that are lost."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence

from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import KeyPath, common_spec
from trajkit.sampler._batches import Samples, join, size_of
from trajkit.sampler._factory import WorkerFactory, limit_of, reseeded, seed_of
from trajkit.sampler._lanes import Options, is_no_update
from trajkit.sampler._runner import Report
from trajkit.sampler._scheduling.batch_memory import BatchMemory, Form, Share, large_leaves
from trajkit.sampler._scheduling.dealing import Dealer
from trajkit.sampler._scheduling.hosted import JobContext
from trajkit.sampler._scheduling.jobs import Rollouts
from trajkit.sampler._scheduling.journal import (
    Effects,
    Update,
    agent_effects,
    env_effects,
    extended,
)
from trajkit.sampler._scheduling.messages import (
    BatchFields,
    CreateWorker,
    Job,
    Layout,
    Lost,
    Order,
    Reply,
    WorkerError,
)
from trajkit.sampler._scheduling.slots import Checkpoint, SavedScheduler, Slot, SlotState
from trajkit.sampler._scheduling.transport import Kind, Transport, counting_from
from trajkit.sampler._twins import TwinCheck


class Scheduler:
    """Serves one call at a time: `prepare`, then `samples`, `exactly` or `run`.

    If any worker refuses a call's updates, all go back to where they were, by their journals.

    Args:
        factory: Makes the workers.
        transport: Reaches them.
        max_restarts: How often in one call a worker may be replaced.
        options: For the workers.
        n_merged: How many of the user's workers each stands in for.
    """

    def __init__(
        self,
        factory: WorkerFactory[Samples],
        transport: Transport,
        max_restarts: int,
        options: Options,
        n_merged: int = 1,
    ) -> None:
        self.transport = transport
        self.slots = [Slot() for _ in range(factory.n_workers)]
        self.total_steps = 0
        self.policy_version = -1
        self._factory = factory
        self._max_restarts = max_restarts
        self._options = options
        self._n_merged = n_merged
        self._large_leaves: dict[KeyPath, Form] = {}
        self._dealer = Dealer()
        self._twins = TwinCheck()
        # The call's updates that workers have yet to accept.
        self._envs: dict[int, Update] = {}
        self._agents: dict[int, Update] = {}
        self._losses: list[int] = []

    def prepare(self, agents: Sequence[object] | None, envs: Sequence[object] | None) -> None:
        """Begin a call: snapshot its updates, which have one entry for each worker."""
        self._losses = []
        self._agents = self._pack(agents, "policy", agent_effects) if agents else {}
        self._envs = self._pack(envs, "env", env_effects) if envs else {}
        if self._agents:
            self.policy_version += 1
            self._dealer.expect_other_lengths()

    def refresh_layouts(self) -> None:
        """Make sure that the layouts are those of this call's envs."""
        if self._envs or not self._dealer.knows_layouts:
            self.run({})

    def samples(self, count: int, report: Report | None) -> Samples:
        """A batch of at least `count` steps."""
        self.refresh_layouts()
        memory = self._batch_memory(count)
        try:
            batches, steps = [], 0
            while steps < count:
                jobs = self._dealer.wave(count, steps, limit_of(self._factory))
                wave = self.run(jobs, report and counting_from(steps, report), memory)
                sizes = list(map(size_of, wave))
                if not any(sizes):
                    raise ValueError("The workers' episodes have no steps in them")
                self._dealer.update_mean_length(sizes)
                batches += wave
                steps += sum(sizes)
            samples = memory.join(batches) if memory else join(batches)
        finally:
            if memory:
                memory.close()
        self.total_steps += steps
        self._twins.look_at(samples)
        return samples

    def exactly(self, count: int, report: Report | None) -> Samples:
        """A batch of `count` episodes from each worker."""
        self.refresh_layouts()
        memory = self._batch_memory(0)
        try:
            batches = self.run(self._dealer.exactly(count, self._n_merged), report, memory)
            samples = memory.join(batches) if memory else join(batches)
        finally:
            if memory:
                memory.close()
        self.total_steps += size_of(samples)
        self._twins.look_at(samples)
        return samples

    def run(
        self,
        jobs: Mapping[int, Job],
        report: Report | None = None,
        memory: BatchMemory | None = None,
    ) -> list[Samples]:
        """Deliver the call's updates, if that is still to do, and return each job's result."""
        answered: dict[int, Reply] = {}
        due = list(range(len(self.slots)))
        if self._dealer.knows_layouts and len(jobs) < len(due):
            due = sorted({*jobs, *self._agents, *self._envs})
        try:
            shares = self._deal_memory(jobs, memory) if memory else {}
            while due:
                orders = {n: self._order(n, jobs.get(n), shares.get(n)) for n in due}
                replies, lost = {}, {}
                for number, reply in self.transport.run(orders, report, memory).items():
                    if isinstance(reply, Lost):
                        lost[number] = reply.reason
                    else:
                        replies[number] = reply
                self._accept(replies)
                answered.update(replies)
                for number, reason in lost.items():
                    self._record_worker_loss(number, reason)
                due = list(lost)
        except BaseException:
            for number in jobs:
                self.slots[number].has_gap = True
            # Whatever stopped the call, the workers that missed its updates get them at the next.
            for number in {*self._agents, *self._envs}:
                self._add_to_journals(number)
                self.slots[number].state = SlotState.STALE
            raise
        if not self._dealer.knows_layouts:
            self._adopt_layouts()
        return [_samples_in(answered[number], self.slots[number].layout) for number in jobs]

    def stop_workers(self) -> None:
        """Shut the workers down. The next call makes new ones."""
        for slot in self.slots:
            slot.state = SlotState.EMPTY
        self.transport.stop_workers()

    def saved(self) -> SavedScheduler:
        """What `restore` takes."""
        return {
            "max_restarts": self._max_restarts,
            "total_steps": self.total_steps,
            "policy_version": self.policy_version,
            "slots": [
                {
                    "n_lives": slot.n_incarnations,
                    "envs": [(update.packed, update.effects) for update in slot.envs],
                    "agents": [(update.packed, update.effects) for update in slot.agents],
                    "spec": slot.layout.spec,
                }
                for slot in self.slots
            ],
        }

    def restore(self, saved: SavedScheduler) -> None:
        """Go on from there, with new episodes. Workers are made at the next call."""
        self.total_steps, self.policy_version = saved["total_steps"], saved["policy_version"]
        self.slots = [
            Slot(
                n_incarnations=slot["n_lives"],
                envs=list(map(Update._make, slot["envs"])),
                agents=list(map(Update._make, slot["agents"])),
                layout=Layout(spec=slot["spec"]),
            )
            for slot in saved["slots"]
        ]

    def checkpoint(self, reasons: list[str]) -> Checkpoint:
        """All that `resume` needs to go on bit for bit. What is not captured goes in `reasons`."""
        ready = [number for number, slot in enumerate(self.slots) if slot.state is SlotState.READY]
        busy = [number for number, slot in enumerate(self.slots) if slot.state is SlotState.BUSY]
        reasons += [f"worker {number}, whose last call was interrupted" for number in busy]
        for number in ready:
            self.slots[number].state = SlotState.BUSY
        replies = self.transport.run(dict.fromkeys(ready, Order(saves=True)), None, None)
        for number, reply in replies.items():
            self.slots[number].state = SlotState.EMPTY if type(reply) is Lost else SlotState.READY
        slots = [dataclasses.replace(slot) for slot in self.slots]
        for number, reply in replies.items():
            if isinstance(reply, Lost):
                reasons.append(f"worker {number}, which {reply.reason}")
            elif reply.saved is None:
                raise reply.error or AssertionError
            else:
                reasons += reply.saved.reasons
                is_whole = reply.saved.content is not None
                slots[number].state = SlotState.SAVED if is_whole else SlotState.EMPTY
                slots[number].saved = reply.saved if is_whole else None
        return Checkpoint(
            self._max_restarts, self.total_steps, self.policy_version, self._dealer, slots
        )

    def resume(self, checkpoint: Checkpoint) -> None:
        """Go on from there. Workers are brought back at the next call."""
        _, self.total_steps, self.policy_version, self._dealer, self.slots = checkpoint
        self._find_large_leaves()

    def _find_large_leaves(self) -> None:
        can_place = all(slot.layout.takes_quotas for slot in self.slots)
        self._large_leaves = large_leaves(self.slots[0].layout.spec) if can_place else {}

    def _pack(
        self, updates: Sequence[object], kind: Kind, effects: Callable[[object], Effects]
    ) -> dict[int, Update]:
        """An object that goes to several workers is packed once."""
        packed: dict[int, Update] = {}
        for update in updates:
            is_needless = update is None or (kind == "env" and is_no_update(update))
            if id(update) not in packed and not is_needless:
                packed[id(update)] = Update(self.transport.pack(update, kind), effects(update))
        return {
            number: packed[id(update)]
            for number, update in enumerate(updates)
            if id(update) in packed
        }

    def _batch_memory(self, n_steps: int) -> BatchMemory | None:
        leaves = self._large_leaves
        return self.transport.batch_memory(leaves, n_steps) if leaves else None

    def _deal_memory(self, jobs: Mapping[int, Job], memory: BatchMemory) -> dict[int, Share | None]:
        """Shares for jobs of fragments, whose size is known beforehand."""
        layouts = [self.slots[number].layout for number in jobs]
        rounds = [job.n_rollouts for job in jobs.values() if isinstance(job, Rollouts)]
        sizes = [layout.steps_per_round for layout in layouts if layout.steps_per_round]
        if not rounds or not sizes:
            return {}
        n_rows = [count * size for count, size in zip(rounds, sizes)]
        # Ticks that go to resets leave the batch short, and further waves make up for them.
        n_spare = sum(n_rows) if any(layout.has_reset_ticks for layout in layouts) else 0
        return dict(
            zip(jobs, memory.deal_fragments(n_rows, sizes[0] // layouts[0].n_lanes, n_spare))
        )

    def _order(self, number: int, job: Job | None, share: Share | None) -> Order:
        slot = self.slots[number]
        env, agent = self._envs.get(number), self._agents.get(number)
        create = None
        envs, agents = [env] if env else [], [agent] if agent else []
        if slot.state is SlotState.SAVED:
            packed = self.transport.pack(self._factory, "worker factory")
            create = CreateWorker(packed, number, 0, self._n_merged, self._options, slot.saved)
            slot.saved = None
        elif slot.state is not SlotState.READY:
            create = self._create_worker(number)
            envs = extended(slot.envs, env) if env else slot.envs
            agents = extended(slot.agents, agent) if agent else slot.agents
        if env:
            self._dealer.knows_layouts = False
        slot.state = SlotState.BUSY
        has_gap, slot.has_gap = slot.has_gap, slot.has_gap and job is None
        return Order(
            create,
            [update.packed for update in envs],
            [update.packed for update in agents],
            job,
            JobContext(self.total_steps, slot.first_lane, self.policy_version, has_gap),
            share,
        )

    def _create_worker(self, number: int) -> CreateWorker:
        slot, factory = self.slots[number], self._factory
        if slot.n_incarnations or seed_of(factory) is None:
            factory = reseeded(factory, slot.n_incarnations, self.total_steps)
        incarnation = slot.n_incarnations * len(self.slots) + number
        slot.n_incarnations += 1
        packed = self.transport.pack(factory, "worker factory")
        return CreateWorker(packed, number, incarnation, self._n_merged, self._options)

    def _accept(self, replies: dict[int, Reply]) -> None:
        """Note what became of each worker, and raise the first of their errors."""
        errors = [reply.error for reply in replies.values() if reply.error is not None]
        refusals = errors and [
            r.error for r in replies.values() if r.error and not r.updates_applied
        ]
        for number, reply in replies.items():
            slot = self.slots[number]
            if number in self._agents or number in self._envs:
                if refusals:
                    slot.state = SlotState.STALE
                    continue
                self._add_to_journals(number)
            slot.state = SlotState.READY if reply.updates_applied else SlotState.STALE
            if reply.layout is not None and not self._dealer.knows_layouts:
                slot.layout = reply.layout
        if refusals:
            self.policy_version -= bool(self._agents)
            self._agents, self._envs = {}, {}
        if errors:
            raise (refusals or errors)[0]

    def _add_to_journals(self, number: int) -> None:
        slot = self.slots[number]
        if number in self._envs:
            slot.envs = extended(slot.envs, self._envs[number])
            del self._envs[number]
        if number in self._agents:
            slot.agents = extended(slot.agents, self._agents[number])
            del self._agents[number]

    def _record_worker_loss(self, number: int, reason: str) -> None:
        self.slots[number].state = SlotState.EMPTY
        self._losses.append(number)
        try:
            warn_of_loss(number, reason, self._losses.count(number), self._max_restarts)
        except WorkerError:
            self.stop_workers()
            raise

    def _adopt_layouts(self) -> None:
        first = self.slots[0].layout.spec
        for slot in self.slots:
            if slot.layout.spec == first:  # then joining their batches need not compare them
                slot.layout = slot.layout._replace(spec=first)
        layouts = [slot.layout for slot in self.slots]
        specs = [layout.spec for layout in layouts if isinstance(layout.spec, EnvSpec)]
        if len(specs) == len(layouts):
            common_spec(specs)  # raises if their spaces differ
        widths = [layout.n_lanes for layout in layouts]
        for slot, first_lane in zip(self.slots, itertools.accumulate(widths, initial=0)):
            slot.first_lane = first_lane
        self._dealer.set_layouts(layouts)
        self._find_large_leaves()
        if self._n_merged > 1:
            widths = [widths[0] // self._n_merged] * self._n_merged
        self._twins.set_workers(widths, any(layout.has_vector_env for layout in layouts))


def warn_of_loss(number: int, reason: str, n_losses: int, max_restarts: int) -> None:
    """Warn that a worker will be replaced, or raise WorkerError if it was lost too often."""
    if n_losses > max_restarts:
        raise WorkerError(
            f"Worker {number} {reason}, after {max_restarts} restarts in this call "
            f"(max_restarts={max_restarts})"
        )
    warnings.warn(
        f"Worker {number} {reason}. A new one takes over its share.", RuntimeWarning, stacklevel=2
    )


def _samples_in(reply: Reply, layout: Layout) -> Samples:
    """What a job gave. A built-in worker's batch gets the very spec object of its layout."""
    samples, spec = reply.samples, layout.spec
    if isinstance(samples, BatchFields):
        assert isinstance(spec, EnvSpec)
        return TrajectoryBatch._trusted(spec, **samples.fields)
    assert samples is not None
    if (
        layout.takes_quotas
        and isinstance(samples, TrajectoryBatch)
        and samples.env_spec is not spec
    ):
        assert isinstance(spec, EnvSpec)
        return TrajectoryBatch._trusted(spec, **samples._stored_fields())
    return samples
