"""MultiprocessingSampler."""

import os

from trajkit._processes.channel import Message
from trajkit._processes.pickling import dumps_apart
from trajkit._processes.pool import ProcessPool, Request
from trajkit._util.arguments import check_count
from trajkit.sampler._batches import SamplesT
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._runner import Report
from trajkit.sampler._sampler import Sampler
from trajkit.sampler._scheduling.messages import Lost, Order, Reply
from trajkit.sampler._scheduling.remote import Remote, RemoteHost, load_reply
from trajkit.sampler._scheduling.transport import Transport, steps_in


class MultiprocessingSampler(Sampler[SamplesT]):
    """Runs each worker, policy and all, in a process of its own. For Linux and macOS.

    It gives the same batches as LocalSampler. See Sampler for its methods. An exception in a worker
    raises WorkerError. A worker that dies is replaced and its share redone, with a warning.

    Args:
        worker_factory: Makes the workers.
        agents: A policy, or a list with one for each worker. Its tensors arrive on the CPU.
        envs: As for `env_update`.
        timeout: The seconds that a worker may take over one job before it is replaced. A new
            worker has 60 more to start in.
        max_restarts: How often in one call a worker may be replaced, before WorkerError.
        threads_per_worker: For torch and the other math libraries.
        progress: Show a progress bar in each call.
    """

    _works_in_background = True

    def __init__(
        self,
        worker_factory: WorkerFactory[SamplesT],
        agents: object,
        envs: object,
        *,
        timeout: float | None = None,
        max_restarts: int = 3,
        threads_per_worker: int = 1,
        progress: bool = False,
    ) -> None:
        if os.name != "posix":
            raise OSError("MultiprocessingSampler needs Linux or macOS. Use RaySampler.")
        self._start(
            worker_factory,
            agents,
            envs,
            progress=progress,
            max_restarts=max_restarts,
            timeout=timeout,
            n_threads=check_count("threads_per_worker", threads_per_worker),
        )

    def _make_transport(self) -> Transport:
        return Processes(**self._options)


class Processes(Remote):
    """A child process for each slot."""

    def __init__(self, timeout: float | None, n_threads: int) -> None:
        super().__init__(timeout)
        self._pool = ProcessPool(WorkerProcess, n_threads)

    def run(self, orders: dict[int, Order], report: Report | None) -> dict[int, Reply | Lost]:
        phases = {slot: self._phases(order) for slot, order in orders.items()}
        replies: dict[int, Reply | Lost] = {}
        waiting: dict[int, Request] = {}

        def send_next_phase(slot: int) -> None:
            order, seconds = phases[slot].pop(0)
            message = Message(*dumps_apart((order, report is not None)))
            waiting[slot] = self._pool.send(slot, message, seconds, self._setup)

        unanswered = set(orders)
        try:
            self._pool.start([slot for slot, order in orders.items() if order.create is not None])
            for slot in orders:
                send_next_phase(slot)
            while waiting:
                self._pool.poll(waiting)
                self._check_open()
                for slot in [slot for slot, request in waiting.items() if request.is_done]:
                    reply = replies[slot] = self._reply_to(waiting.pop(slot), replies.get(slot))
                    if phases[slot] and isinstance(reply, Reply) and reply.error is None:
                        send_next_phase(slot)
                    else:
                        unanswered.remove(slot)
                if report is not None:
                    under_way = sum(request.progress for request in waiting.values())
                    report(steps_in(replies.values()) + under_way)
        except BaseException:
            for slot in unanswered:
                self._pool.kill(slot)
            raise
        return {slot: replies[slot] for slot in orders}

    def stop_workers(self) -> None:
        self._pool.stop()

    def _reply_to(self, request: Request, earlier: Reply | Lost | None) -> Reply | Lost:
        """The reply to an order, with the layout from its `earlier` phase."""
        if request.reply is None:
            return Lost(self._timeout_reason() if request.timed_out else str(request.loss))
        reply = load_reply(request.reply)
        return reply._replace(layout=earlier.layout) if isinstance(earlier, Reply) else reply


class WorkerProcess(RemoteHost):
    """The handler in each child process."""

    def answer(self, request: Message, report: Report) -> Message:
        order, wants_reports = request.load()
        return self.execute(order, report if wants_reports else None)
