"""The transport to workers in child processes, which write large columns into shared memory."""

from typing import NamedTuple

import numpy as np

from trajkit._engine.protocol import Report
from trajkit._live import dumps_apart
from trajkit._loop.destination import PLACED_FIELDS, first_rows, no_columns, with_leaves
from trajkit._processes.channel import Message
from trajkit._processes.pool import ProcessPool, Request
from trajkit._processes.shared_memory import map_memory
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import KeyPath, columns
from trajkit.sampler._supervision.batch_memory import BatchMemory, Form, as_rows
from trajkit.sampler._supervision.messages import BatchFields, Lost, Order, Reply
from trajkit.sampler._supervision.remote import Remote, RemoteHost, load_reply, timeout_reason
from trajkit.sampler._supervision.transport import Transport, steps_in


class _Call(NamedTuple):
    """A message to a WorkerProcess.

    Attributes:
        order: What to do.
        forms: Those of the BatchMemory's arrays, whose descriptors come with the message.
        holds_from: With so many steps or more, the worker replies with their number and keeps the
            batch, until the parent knows where it goes. None for never.
    """

    order: Order
    forms: dict[KeyPath, Form]
    holds_from: int | None


class Processes(Remote, Transport):
    """A child process for each slot."""

    def __init__(self, timeout: float | None, n_threads: int) -> None:
        super().__init__(timeout)
        self._pool = ProcessPool(WorkerProcess, n_threads, timeout_reason(self._timeout))

    def batch_memory(self, forms: dict[KeyPath, Form], n_wanted: int) -> BatchMemory:
        return BatchMemory(forms, n_wanted, is_shared=True)

    def run(
        self, orders: dict[int, Order], report: Report | None, memory: BatchMemory | None
    ) -> dict[int, Reply | Lost]:
        self._pool.start([slot for slot, order in orders.items() if order.create is not None])
        replies: dict[int, Reply | Lost] = {}
        phases = {slot: self._phases(order) for slot, order in orders.items()}
        self._exchange(phases, replies, report, memory)
        held = {
            slot: reply.n_steps
            for slot in orders
            if isinstance(reply := replies[slot], Reply) and _is_held(reply)
        }
        if memory is not None and held:
            shares = memory.deal_episodes(list(held.values()))
            deliveries = {slot: Order(share=own, delivers=True) for slot, own in zip(held, shares)}
            phases = {slot: self._phases(order) for slot, order in deliveries.items()}
            self._exchange(phases, replies, None, memory)
        return {slot: replies[slot] for slot in orders}

    def stop_workers(self) -> None:
        self._pool.stop()

    def _exchange(
        self,
        phases: dict[int, list[tuple[Order, float]]],
        replies: dict[int, Reply | Lost],
        report: Report | None,
        memory: BatchMemory | None,
    ) -> None:
        """Send each worker its phases, one after another, and put its last reply in `replies`."""
        waiting: dict[int, Request] = {}
        unanswered = set(phases)
        try:
            for slot in phases:
                waiting[slot] = self._send(slot, *phases[slot].pop(0), memory)
            while waiting:
                self._pool.poll(waiting)
                self._check_open()
                for slot in [slot for slot, request in waiting.items() if request.is_done]:
                    reply = self._reply_to(waiting.pop(slot), replies.get(slot), memory)
                    replies[slot] = reply
                    if phases[slot] and isinstance(reply, Reply) and reply.error is None:
                        waiting[slot] = self._send(slot, *phases[slot].pop(0), memory)
                    else:
                        unanswered.remove(slot)
                if report is not None:
                    under_way = sum(request.progress for request in waiting.values())
                    report(steps_in(replies.values()) + under_way)
        except BaseException:
            for slot in unanswered:
                self._pool.kill(slot)
            raise

    def _send(
        self,
        slot: int,
        order: Order,
        seconds: float,
        memory: BatchMemory | None,
    ) -> Request:
        forms, fds, holds_from = {}, [], None
        if memory is not None and order.share is not None:
            forms = {path: memory.forms[path[1:]] for path in memory.arrays}
            fds = memory.fds
        elif memory is not None:
            holds_from = memory.steps_worth_holding(len(self._pool))
        call = _Call(order, forms, holds_from)
        message = Message(*dumps_apart(call), fds=fds)
        return self._pool.send(slot, message, seconds, self._setup, is_setup=order.job is None)

    def _reply_to(
        self, request: Request, earlier: Reply | Lost | None, memory: BatchMemory | None
    ) -> Reply | Lost:
        """The reply to an order, with the capacity from its `earlier` phase."""
        if request.reply is None:
            return Lost(str(request.loss))
        reply = load_reply(request.reply)
        if memory is not None and isinstance(reply.samples, BatchFields):
            leaves = {path: memory.arrays[path][rows] for path, rows in reply.samples.shared}
            reply = reply._replace(samples=BatchFields(with_leaves(reply.samples.fields, leaves)))
        return reply._replace(capacity=earlier.capacity) if isinstance(earlier, Reply) else reply


def _is_held(reply: Reply) -> bool:
    return reply.n_steps > 0 and reply.samples is None and reply.error is None


class WorkerProcess(RemoteHost):
    """The handler in each child process."""

    _held: TrajectoryBatch | None = None

    def answer(self, request: Message, report: Report) -> Message:
        call: _Call = request.load()
        order, held, self._held = call.order, self._held, None
        try:
            arrays = {
                path: as_rows(map_memory(fd), form)
                for (path, form), fd in zip(call.forms.items(), request.fds, strict=True)
            }
        except MemoryError as error:
            return self.dump(Reply(error=error, updates_applied=False))
        destination = order.share and order.share.of(arrays)
        if held is not None and order.delivers:
            batch = destination.adopt(held) if destination else held
            reply = Reply(batch, held.n_steps, has_known_spec=True)
        else:
            del held
            reply = self.execute(order, report, destination)
            is_large = call.holds_from is not None and reply.n_steps >= call.holds_from
            if is_large and isinstance(reply.samples, TrajectoryBatch):
                self._held, reply = reply.samples, reply._replace(samples=None)
        if arrays and isinstance(reply.samples, TrajectoryBatch):
            reply = reply._replace(samples=_without_shared(reply.samples, arrays))
        return self.dump(reply)


def _without_shared(batch: TrajectoryBatch, arrays: dict[KeyPath, np.ndarray]) -> BatchFields:
    fields, shared, blanks = batch._fields(), [], {}
    for path, leaf in columns.leaves({name: fields[name] for name in PLACED_FIELDS}):
        if path in arrays and (starts := first_rows([leaf], arrays[path])) is not None:
            shared.append((path, slice(start := int(starts[0]), start + len(leaf))))
            blanks[path] = no_columns(leaf)
    return BatchFields(with_leaves(fields, blanks), shared)
