"""MultiprocessingSampler."""

import os
import select
import time
from collections.abc import Generator
from typing import Any

from trajkit._util.arguments import check_count
from trajkit.sampler import _channel as channel
from trajkit.sampler._batches import size_of
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._host import Order, Reply, Report
from trajkit.sampler._pickling import dumps_apart, load_reply
from trajkit.sampler._process import Process
from trajkit.sampler._remote import POLL_SECONDS, SECONDS_TO_LEAVE, Remote
from trajkit.sampler._sampler import Sampler
from trajkit.sampler._transport import Lost, Transport


class MultiprocessingSampler(Sampler):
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
        worker_factory: WorkerFactory,
        agents: Any,
        envs: Any,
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


class _Exchange:
    """One order on its way."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.deadline = float("inf")
        self.awaits = select.POLLIN
        self.n_steps = 0
        self.steps: Generator[None, None, Reply]


class Processes(Remote):
    """A child process for each slot."""

    def __init__(self, timeout: float | None, n_threads: int) -> None:
        super().__init__(timeout)
        self._n_threads = n_threads
        self._processes: dict[int, Process] = {}

    def run(self, orders: dict[int, Order], report: Report | None) -> dict[int, Reply | Lost]:
        exchanges: dict[int, _Exchange] = {}
        replies: dict[int, Reply | Lost] = {}
        try:
            self._stop([slot for slot, order in orders.items() if order.birth is not None])
            for slot, order in orders.items():
                if order.birth is not None:
                    self._processes[slot] = Process(slot, self._n_threads)
                exchange = exchanges[slot] = _Exchange(self._processes[slot])
                exchange.steps = self._converse(exchange, order, report is not None)
            waiting, ready = dict(exchanges), list(exchanges)
            while True:
                for slot in ready:
                    if (reply := self._advance(slot, waiting[slot])) is not None:
                        replies[slot] = reply
                        del waiting[slot]
                if report is not None:
                    report(sum(exchange.n_steps for exchange in exchanges.values()))
                if not waiting:
                    return {slot: replies[slot] for slot in orders}
                ready = self._wait(waiting)
        except BaseException:
            for slot in exchanges.keys() - replies.keys():
                if slot in self._processes:
                    self._processes.pop(slot).end()
            raise

    def stop_workers(self) -> None:
        self._stop(list(self._processes))

    def _stop(self, slots: list[int]) -> None:
        leaving = [self._processes.pop(slot) for slot in slots if slot in self._processes]
        for process in leaving:
            process.hang_up()
        deadline = time.monotonic() + SECONDS_TO_LEAVE
        try:
            while leaving:
                leaving.pop().end(deadline - time.monotonic())
        finally:
            for process in leaving:
                process.end()

    def _converse(
        self, exchange: _Exchange, order: Order, wants_reports: bool
    ) -> Generator[None, None, Reply]:
        process, layout = exchange.process, None
        for message, seconds in self._phases(order):
            exchange.deadline = time.monotonic() + seconds
            news = None if process.surroundings is self._surroundings else self._surroundings
            process.surroundings = self._surroundings
            exchange.awaits = select.POLLOUT
            yield from channel.send(
                process.connection, *dumps_apart((news, message, wants_reports))
            )
            exchange.awaits = select.POLLIN
            while True:
                yield
                reply = load_reply(*(yield from channel.receive(process.connection)))
                if isinstance(reply, Reply):
                    break
                exchange.n_steps = reply
            layout = reply.layout or layout
            if reply.error is not None:
                break
        if wants_reports and reply.batch is not None:
            exchange.n_steps = size_of(reply.batch)
        return reply._replace(layout=layout)

    def _advance(self, slot: int, exchange: _Exchange) -> Reply | Lost | None:
        """Go as far as the socket allows. Returns None if there is more to wait for."""
        # Asked first: what it wrote before it ended is then still read.
        has_ended = exchange.process.has_ended()
        try:
            next(exchange.steps)
        except StopIteration as stop:
            return stop.value
        except (EOFError, ConnectionError):
            return Lost(self._processes.pop(slot).end(patience=1))
        if has_ended:  # and a child of its own still holds the socket
            return Lost(self._processes.pop(slot).end())
        if time.monotonic() > exchange.deadline:
            self._processes.pop(slot).end()
            return Lost(self._too_slow())
        return None

    def _wait(self, waiting: dict[int, _Exchange]) -> list[int]:
        """Sleep until some exchanges are worth advancing, and return their slots."""
        poller, slots = select.poll(), {}
        for slot, exchange in waiting.items():
            poller.register(exchange.process.connection, exchange.awaits)
            slots[exchange.process.connection.fileno()] = slot
        left = min(exchange.deadline for exchange in waiting.values()) - time.monotonic()
        events = poller.poll(1000 * max(0, min(left, POLL_SECONDS)))
        self._check_open()
        return [slots[fd] for fd, _ in events] if events and left > 0 else list(waiting)
