"""The one supervisor: keeps workers up to date, and replaces those that are lost."""

import warnings
from collections.abc import Callable, Mapping, Sequence

from trajkit._engine.agent_updates import ByWorker
from trajkit._engine.env_updates import is_no_update
from trajkit._engine.protocol import Context, Packed, Plan, Report
from trajkit._engine.samples import Samples
from trajkit._live.lending import with_code_of
from trajkit._state import State
from trajkit._util.interrupts import ctrl_c_put_off
from trajkit.data import TrajectoryBatch
from trajkit.sampler._factory import WorkerFactory, reseeded
from trajkit.sampler._supervision.batch_memory import BatchMemory, Share
from trajkit.sampler._supervision.journal import (
    Merged,
    Update,
    agent_effects,
    env_effects,
    extended,
    for_remade_envs,
)
from trajkit.sampler._supervision.messages import (
    CreateWorker,
    Job,
    Lost,
    Order,
    Placement,
    Reply,
    SavedWorker,
    WorkerError,
)
from trajkit.sampler._supervision.slots import BUSY, READY, Slot, Status
from trajkit.sampler._supervision.snapshots import Kind
from trajkit.sampler._supervision.transport import InProcess, Transport

# The episode ids of one incarnation of a worker span at most 2 ** this.
_ID_BITS = 40
_NO_SHARES: Mapping[int, Share | None] = {}


class Supervisor:
    """Serves one call at a time: `prepare`, and then `run` as often as needed.

    If any worker refuses a call's updates, all go back to where they were, by their journals.

    Args:
        factory: Makes the workers.
        placement: For their engines.
        max_restarts: How often in one call a worker, or a process of its envs, may be replaced.
        make_transport: Gives the way to the workers.

    Attributes:
        total_steps: The steps in all batches so far, which whoever makes them adds to.
        n_lanes: Those of all workers, which whoever asks for their capacities sets.
    """

    def __init__(
        self,
        factory: WorkerFactory[Samples],
        placement: Placement,
        max_restarts: int,
        make_transport: Callable[["Supervisor"], Transport],
    ) -> None:
        self.factory, self.placement = factory, placement
        self.slots = [Slot() for _ in range(factory.n_workers)]
        self.total_steps = self.n_lanes = 0
        self.policy_version = -1
        self._max_restarts = max_restarts
        # The call's updates that workers have yet to accept.
        self._envs: dict[int, Update] = {}
        self._agents: dict[int, Update] = {}
        self._losses: list[int] = []
        self.transport = make_transport(self)

    def prepare(
        self, agents: Sequence[object] | None, envs: Sequence[object] | None
    ) -> tuple[bool, bool]:
        """Begin a call: snapshot its updates, one for each worker. Returns which it has."""
        self._losses = []
        self._agents = self._pack(agents, "policy") if agents else {}
        self._envs = self._pack(envs, "env") if envs else {}
        self.policy_version += bool(self._agents)
        return bool(self._agents), bool(self._envs)

    def run(
        self,
        jobs: Mapping[int, Job | None],
        report: Report | None = None,
        memory: BatchMemory | None = None,
        shares: Mapping[int, Share | None] = _NO_SHARES,
    ) -> dict[int, Reply]:
        """Deliver the call's updates, if that is still to do, and have the jobs done.

        A worker whose job is None is only brought up to date, and its slot takes its capacity.
        """
        answered: dict[int, Reply] = {}
        due = list(jobs)
        if len(due) < len(self.slots):
            due = sorted({*jobs, *self._agents, *self._envs})
        try:
            while due:
                orders = {n: self._order(n, jobs.get(n), shares.get(n)) for n in due}
                replies, lost = {}, {}
                for number, reply in self.transport.run(orders, report, memory).items():
                    if isinstance(reply, Lost):
                        lost[number] = reply.reason
                    else:
                        replies[number] = reply
                self._accept(replies, jobs)
                answered.update(replies)
                for number, reason in lost.items():
                    self.slots[number].status = Status.EMPTY
                    self.count_loss(number, reason, self._stop_workers)
                due = list(lost)
        except BaseException:
            for number, job in jobs.items():
                self.slots[number].has_gap |= job is not None
            # Whatever stopped the call, the workers that missed its updates get them at the next.
            for number in {*self._agents, *self._envs}:
                self._add_to_journals(number)
                self.slots[number].status, self.slots[number].saved = Status.STALE, None
            raise
        return answered

    def run_alone(self, n_ticks: int) -> TrajectoryBatch:
        """One rollout from the transport's `lone_host`, which is ready and has one agent."""
        slot, host = self.slots[0], self.transport.lone_host
        assert host is not None
        context = Context(self.total_steps, 0, self.policy_version, slot.has_gap)
        slot.status, slot.has_gap = BUSY, True
        try:
            batch = host.run(Plan(None, n_ticks, 1, None, context))
        except Exception:
            slot.status = READY
            raise
        slot.status, slot.has_gap = READY, False
        return batch  # type: ignore[return-value]

    def count_loss(self, number: int, reason: str, give_up: Callable[[], None]) -> None:
        """Warn that a process will be replaced. If that is once too often, give up and raise."""
        self._losses.append(number)
        if self._losses.count(number) > self._max_restarts:
            give_up()
            raise WorkerError(
                f"Worker {number} {reason}, after {self._max_restarts} restarts in this call "
                f"(max_restarts={self._max_restarts})"
            )
        message = f"Worker {number} {reason}. A new one takes over its share."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def env_updates(self, number: int) -> list[Update]:
        """Those that a new worker in this slot needs: its journal, and the call's."""
        slot, update = self.slots[number], self._envs.get(number)
        return extended(slot.envs, update) if update else slot.envs

    def state(self, reasons: list[str] | None) -> State:
        """With a list of `reasons`, it holds the workers too, and what they lack is put there."""
        saved = [None] * len(self.slots) if reasons is None else self._save_workers(reasons)
        return {
            "total_steps": self.total_steps,
            "policy_version": self.policy_version,
            "workers": list(map(Slot.state, self.slots, saved)),
        }

    def load(self, state: State) -> None:
        """Go on from there. Workers are made, or brought back, at the next call."""
        self.total_steps, self.policy_version = state["total_steps"], state["policy_version"]
        self.slots = list(map(Slot.from_state, state["workers"]))

    def _save_workers(self, reasons: list[str]) -> list[SavedWorker | None]:
        ready = [number for number, slot in enumerate(self.slots) if slot.status is Status.READY]
        busy = [number for number, slot in enumerate(self.slots) if slot.status is Status.BUSY]
        reasons += [f"worker {number}, whose last call was interrupted" for number in busy]
        with ctrl_c_put_off():
            if type(self.transport) is not InProcess:  # whose workers no interruption can harm
                for number in ready:
                    self.slots[number].status = Status.BUSY
            replies = self.transport.run(dict.fromkeys(ready, Order(saves=True)), None, None)
            for number, reply in replies.items():
                self.slots[number].status = Status.EMPTY if type(reply) is Lost else Status.READY
        saved = [slot.saved for slot in self.slots]
        for number, reply in replies.items():
            if isinstance(reply, Lost):
                reasons.append(f"worker {number}, which {reply.reason}")
            elif reply.saved is None:
                raise reply.error or AssertionError
            else:
                reasons += reply.saved.reasons
                saved[number] = None if reply.saved.content is None else reply.saved
        return saved

    def _stop_workers(self) -> None:
        for slot in self.slots:
            slot.status = Status.EMPTY
        self.transport.stop_workers()

    def _pack(self, updates: Sequence[object], kind: Kind) -> dict[int, Update]:
        """An object that goes to several workers is packed once."""
        packed: dict[int, Packed | None] = {}

        def pack(update: object) -> Packed | None:
            if id(update) not in packed:
                is_needless = update is None or (kind == "env" and is_no_update(update))
                packed[id(update)] = None if is_needless else self.transport.pack(update, kind)
            return packed[id(update)]

        def pack_whole(update: object) -> Packed | None:
            if type(update) is not Merged:
                return pack(update)
            parts = list(map(pack, update.updates))
            return ByWorker(parts) if any(parts) else None

        effects = env_effects if kind == "env" else agent_effects
        return {
            number: Update(own, effects(update))
            for number, update in enumerate(updates)
            if (own := pack_whole(update))
        }

    def _order(self, number: int, job: Job | None, share: Share | None) -> Order:
        slot = self.slots[number]
        env, agent = self._envs.get(number), self._agents.get(number)
        create = None
        envs, agents = [env] if env else [], [agent] if agent else []
        if (saved := slot.saved) is not None:
            if isinstance(saved.content, bytes):
                saved = saved._replace(content=with_code_of(slot.script, saved.content))
            create = CreateWorker(saved, number, 0, self.placement)
            envs = [*for_remade_envs(slot.envs), *envs] if saved.reasons else envs
        elif slot.status is not Status.READY:
            create, envs = self._new_worker(number), self.env_updates(number)
            agents = extended(slot.agents, agent) if agent else slot.agents
        slot.status, slot.saved = Status.BUSY, None
        if type(job) is Plan:
            context = Context(self.total_steps, slot.first_lane, self.policy_version, slot.has_gap)
            job = Plan(job.quotas, job.n_ticks, job.n_rollouts, job.budget, context)
            slot.has_gap = False
        return Order(
            create,
            [update.packed for update in envs],
            [update.packed for update in agents],
            job,
            share,
        )

    def _new_worker(self, number: int) -> CreateWorker:
        slot, factory = self.slots[number], self.factory
        if slot.n_incarnations or factory._seed is None:
            factory = reseeded(factory, slot.n_incarnations, self.total_steps)
        first_id = (slot.n_incarnations * len(self.slots) + number) << _ID_BITS
        slot.n_incarnations += 1
        slot.env_incarnations.clear()
        packed = self.transport.pack(factory, "worker factory")
        return CreateWorker(packed, number, first_id, self.placement)

    def _accept(self, replies: dict[int, Reply], jobs: Mapping[int, Job | None]) -> None:
        """Note what became of each worker, and raise the first of their errors."""
        errors = [reply.error for reply in replies.values() if reply.error is not None]
        refusals = errors and [
            r.error for r in replies.values() if r.error and not r.updates_applied
        ]
        for number, reply in replies.items():
            slot = self.slots[number]
            if number in self._agents or number in self._envs:
                if refusals:
                    slot.status = Status.STALE
                    continue
                self._add_to_journals(number)
            slot.status = Status.READY if reply.updates_applied else Status.STALE
            if reply.capacity is not None and not any(jobs.values()):
                slot.capacity = reply.capacity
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
