"""What the samplers with other processes share."""

import functools
import math
import traceback

from trajkit._engine.protocol import Engine
from trajkit._live import Pickled, dumps_apart, dumps_exactly
from trajkit._processes.channel import Message
from trajkit._processes.parent_setup import ParentSetup
from trajkit._util.arguments import check_seconds
from trajkit.data import TrajectoryBatch
from trajkit.sampler._supervision.host import Host
from trajkit.sampler._supervision.messages import (
    BatchFields,
    Order,
    Reply,
    SavedWorker,
    WorkerError,
)
from trajkit.sampler._supervision.snapshots import Kind

SECONDS_TO_START = 60.0
"""Added to `timeout` for a new worker: starting Python and importing torch can take longer."""


class Remote:
    """The parent's side of other processes: it pickles what it packs, and knows when to give up."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = check_seconds("timeout", timeout) or math.inf
        self._is_interrupted = False

    @functools.cached_property
    def _setup(self) -> ParentSetup:
        """For a process to install before its next message, even if nothing has been packed."""
        return ParentSetup()

    def pack(self, value: object, kind: Kind) -> Pickled:
        self._setup = self._setup.renewed()
        return Pickled(value, kind)

    def interrupt(self) -> None:
        self._is_interrupted = True

    def _check_open(self) -> None:
        if self._is_interrupted:
            raise RuntimeError("The sampler was closed before the request was done")

    def _phases(self, order: Order) -> list[tuple[Order, float]]:
        """The order as messages, each with the seconds that it may take."""
        if order.create is None:
            return [(order, self._timeout)]
        start = order._replace(job=None), self._timeout + SECONDS_TO_START
        if order.job is None:
            return [start]
        return [start, (order._replace(create=None, envs=(), agents=()), self._timeout)]


def timeout_reason(timeout: float) -> str:
    """What to say of a worker that passed it."""
    return f"took longer than timeout={timeout:g} seconds"


class RemoteHost(Host):
    """A Host in another process, whose replies are pickled."""

    def __init__(self, worker_number: int) -> None:
        super().__init__()
        self._worker_number = worker_number

    def dump(self, reply: Reply) -> Message:
        """The reply, for `load_reply`. A batch that cannot be pickled becomes an error."""
        if type(reply.samples) is TrajectoryBatch and reply.has_known_spec:
            reply = reply._replace(samples=BatchFields(reply.samples._fields()))
        try:
            return self._dump(reply)
        except Exception as error:
            cause = f"Cannot pickle the batch, most likely for a value in an info: {error}"
            return self._dump(reply._replace(samples=None, error=TypeError(cause)))

    def _save(self, engine: Engine) -> SavedWorker:
        saved = super()._save(engine)
        return saved._replace(content=saved.content and dumps_exactly(saved.content))

    def _dump(self, reply: Reply) -> Message:
        if reply.error is not None:
            when = "" if reply.updates_applied else " while taking its env and policy"
            reply = reply._replace(error=worker_error(self._worker_number, reply.error, when))
        return Message(*dumps_apart(reply))


def worker_error(worker_number: int, error: BaseException, when: str = "") -> WorkerError:
    """`error`, which may not pickle, as a WorkerError with its traceback."""
    summary = f"Worker {worker_number} raised {type(error).__name__}{when}: {error}"
    return WorkerError(f"{summary}\n\nIn the worker:\n{''.join(traceback.format_exception(error))}")


def load_reply(message: Message) -> Reply:
    """What a RemoteHost sent."""
    try:
        return message.load()
    except Exception as error:
        problem = WorkerError(f"Cannot unpickle a worker's batch: {error!r}")
        return Reply(error=problem, updates_applied=False)
