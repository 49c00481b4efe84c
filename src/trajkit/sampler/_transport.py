"""How orders reach workers: the one thing in which samplers differ."""

import abc
import copy
from typing import Any, NamedTuple

from trajkit.envs._shared import is_constructor
from trajkit.policies._shared import copy_policy
from trajkit.sampler._batches import size_of
from trajkit.sampler._env_updates import EnvUpdate
from trajkit.sampler._host import Host, Order, Reply, Report
from trajkit.sampler._lanes import copy_env, is_borrowed


class WorkerError(RuntimeError):
    """A worker in another process raised, or was lost more often than `max_restarts` allows.

    The message has the worker's traceback. The sampler can be used again.
    """


class Lost(NamedTuple):
    """In place of a Reply: the worker is gone."""

    reason: str


class Transport(abc.ABC):
    """Carries orders to the workers in numbered slots."""

    @abc.abstractmethod
    def pack(self, value: Any, kind: str) -> Any:
        """A parcel: a snapshot of `value` whose `open()` gives a copy.

        `kind` is "policy", "env" or "worker factory".
        """

    @abc.abstractmethod
    def run(self, orders: dict[int, Order], report: Report | None) -> dict[int, Reply | Lost]:
        """Carry out all the orders, and return when each is answered or its worker is lost.

        An order with a birth fills its slot anew. `report` hears of the steps sampled so far.
        """

    def interrupt(self) -> None:  # noqa: B027 - only needed where run may be in another thread
        """Make a `run` in another thread raise soon."""

    @abc.abstractmethod
    def stop_workers(self) -> None:
        """Shut all workers down. New ones can be born afterwards."""

    def close(self) -> None:
        """Release everything."""
        self.stop_workers()


class InProcess(Transport):
    """Workers take turns in the calling thread."""

    def __init__(self) -> None:
        self._hosts: dict[int, Host] = {}

    def pack(self, value: Any, kind: str) -> Any:
        return Held(value, kind)

    def run(self, orders: dict[int, Order], report: Report | None) -> dict[int, Reply | Lost]:
        replies: dict[int, Any] = {}
        for slot, order in orders.items():
            if order.birth is not None:
                self._hosts.setdefault(slot, Host())
            onward = report and counting_from(steps_in(replies), report)
            replies[slot] = self._hosts[slot].execute(order, onward)
        return replies

    def stop_workers(self) -> None:
        while self._hosts:
            self._hosts.popitem()[1].close()


def counting_from(done: int, report: Report) -> Report:
    """A report that counts on from the steps that are `done`."""
    return lambda steps: report(done + steps)


def steps_in(replies: dict[int, Any]) -> int:
    """The steps in the batches that have come."""
    batches = [getattr(reply, "batch", None) for reply in replies.values()]
    return sum(size_of(batch) for batch in batches if batch is not None)


class Held:
    """A parcel that stays in this process. Journals in pickled samplers name this class."""

    def __init__(self, value: Any, kind: str) -> None:
        self._kind = kind
        self._value = _copy(value, kind)

    def open(self) -> Any:
        return _copy(self._value, self._kind)


def _copy(value: Any, kind: str) -> Any:
    if kind == "policy":
        return copy_policy(value)
    if kind != "env":
        return copy.copy(value)
    if isinstance(value, list | tuple):
        return [_copy(each, kind) for each in value]
    is_shared = is_borrowed(value) or (is_constructor(value) and not isinstance(value, EnvUpdate))
    return value if is_shared else copy_env(value)
