"""How orders reach workers: the one thing in which samplers differ."""

import abc
import copy
from collections.abc import Iterable
from typing import Literal

from trajkit.data._shared import KeyPath
from trajkit.envs._shared import is_constructor
from trajkit.policies._shared import copy_policy
from trajkit.sampler._env_updates import EnvUpdate
from trajkit.sampler._lanes import copy_env, is_borrowed
from trajkit.sampler._runner import Report
from trajkit.sampler._scheduling.batch_memory import BatchMemory, Form
from trajkit.sampler._scheduling.host import Host
from trajkit.sampler._scheduling.messages import Lost, Order, Packed, Reply

Kind = Literal["policy", "env", "worker factory"]


class Transport(abc.ABC):
    """Carries orders to the workers in numbered slots."""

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
    """Workers take turns in the calling thread."""

    def __init__(self) -> None:
        self._hosts: dict[int, Host] = {}

    def pack(self, value: object, kind: Kind) -> Packed:
        return Copied(value, kind)

    def batch_memory(self, forms: dict[KeyPath, Form], n_wanted: int) -> BatchMemory:
        return BatchMemory(forms, n_wanted, is_shared=False)

    def run(
        self, orders: dict[int, Order], report: Report | None, memory: BatchMemory | None
    ) -> dict[int, Reply | Lost]:
        replies: dict[int, Reply | Lost] = {}
        for slot, order in orders.items():
            if slot not in self._hosts:
                self._hosts[slot] = self._new_host()
            onward = report and counting_from(steps_in(replies.values()), report)
            destination = order.share.of(memory.arrays) if order.share and memory else None
            replies[slot] = self._hosts[slot].execute(order, onward, destination)
        return replies

    def stop_workers(self) -> None:
        while self._hosts:
            self._hosts.popitem()[1].close()

    def _new_host(self) -> Host:
        return Host()


def counting_from(done: int, report: Report) -> Report:
    """A report that counts on from the steps that are `done`."""
    return lambda steps: report(done + steps)


def steps_in(replies: Iterable[Reply | Lost]) -> int:
    """The steps in the replies that have come."""
    return sum(reply.n_steps for reply in replies if isinstance(reply, Reply))


class Copied:
    """A snapshot that stays in this process. Journals in pickled samplers name this class."""

    def __init__(self, value: object, kind: Kind) -> None:
        self._kind = kind
        self._value = _copy(value, kind)

    def open(self) -> object:
        return _copy(self._value, self._kind)


def _copy(value: object, kind: Kind) -> object:
    if kind == "policy":
        return copy_policy(value)
    if kind != "env":
        return copy.copy(value)
    if isinstance(value, list | tuple):
        return [_copy(each, kind) for each in value]
    is_shared = is_borrowed(value) or (is_constructor(value) and not isinstance(value, EnvUpdate))
    return value if is_shared else copy_env(value)
