"""How orders reach workers: the one thing in which samplers differ."""

import abc
from collections.abc import Iterable

from trajkit._engine.local_lanes import LocalLanes
from trajkit._engine.protocol import Packed, Report
from trajkit._engine.ticks import MakeLanes
from trajkit.data._shared import KeyPath
from trajkit.sampler._supervision.batch_memory import BatchMemory, Form
from trajkit.sampler._supervision.host import Host
from trajkit.sampler._supervision.messages import Lost, Order, Reply
from trajkit.sampler._supervision.snapshots import Copied, Kind, copy_of


class Transport(abc.ABC):
    """Carries orders to the workers in numbered slots.

    Attributes:
        lone_host: That of the only worker, if it and its envs are in this process.
    """

    lone_host: Host | None = None

    def begin_call(self, in_background: bool) -> None:  # noqa: B027 - most keep nothing by call
        """A call on the sampler begins, whose orders may be run in another thread."""

    def batch_memory(self, forms: dict[KeyPath, Form], n_wanted: int) -> BatchMemory | None:
        """Memory for these large columns of a batch, if the workers can write into it."""
        return None

    @abc.abstractmethod
    def pack(self, value: object, kind: Kind) -> Packed:
        """A snapshot of `value` that can reach the workers."""

    @abc.abstractmethod
    def run(
        self, orders: dict[int, Order], report: Report | None, memory: BatchMemory | None
    ) -> dict[int, Reply | Lost]:
        """Carry out all the orders, and return when each is answered or its worker is lost.

        An order that creates a worker replaces the one in its slot. `memory` is what the orders'
        shares are of. A transport may also deal shares itself, for batches whose size only the
        workers can know.
        """

    def interrupt(self) -> None:  # noqa: B027 - only needed where run may be in another thread
        """Make a `run` in another thread raise soon."""

    @abc.abstractmethod
    def stop_workers(self) -> None:
        """Shut all workers down. New ones can be created afterwards."""

    def close(self) -> None:
        """Release everything."""
        self.stop_workers()


class InProcess(Transport):
    """Workers take turns in the calling thread. `make_lanes` decides where their envs are."""

    def __init__(self, n_workers: int, make_lanes: MakeLanes = LocalLanes) -> None:
        self._hosts = [Host(make_lanes) for _ in range(n_workers)]
        if n_workers == 1 and make_lanes is LocalLanes:
            self.lone_host = self._hosts[0]

    def pack(self, value: object, kind: Kind) -> Packed:
        return Copied(copy_of(value, kind), kind)

    def batch_memory(self, forms: dict[KeyPath, Form], n_wanted: int) -> BatchMemory:
        return BatchMemory(forms, n_wanted, is_shared=False)

    def run(
        self, orders: dict[int, Order], report: Report | None, memory: BatchMemory | None
    ) -> dict[int, Reply | Lost]:
        replies: dict[int, Reply | Lost] = {}
        for slot, order in orders.items():
            onward = report and counting_from(steps_in(replies.values()), report)
            destination = order.share.of(memory.arrays) if order.share and memory else None
            replies[slot] = self._hosts[slot].execute(order, onward, destination)
        return replies

    def stop_workers(self) -> None:
        for host in reversed(self._hosts):
            host.close()


def counting_from(done: int, report: Report) -> Report:
    """A report that counts on from the steps that are `done`."""
    return lambda steps: report(done + steps)


def steps_in(replies: Iterable[Reply | Lost]) -> int:
    """The steps in the replies that have come."""
    return sum(reply.n_steps for reply in replies if isinstance(reply, Reply))
