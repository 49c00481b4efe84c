"""What a supervisor and the host of a worker say to each other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from trajkit._engine.protocol import Capacity, Engine, Packed, Plan, Result
from trajkit._engine.samples import Samples
from trajkit._state import State
from trajkit.data._shared import Columns, KeyPath
from trajkit.sampler._supervision.batch_memory import Share


class Steer(NamedTuple):
    """A job for an engine's `steer`."""

    command: Packed


Job = Plan | Steer | Callable[[Engine], Samples]
"""It may be a function that makes plans where the engine is, once it has seen the envs."""


class WorkerError(RuntimeError):
    """A worker in another process raised, or was lost more often than `max_restarts` allows.

    An env that raises in `call`, `get_attr` or `set_attr` gives one in any process.
    The message has the worker's traceback. The sampler can be used again.
    """


class SavedWorker(NamedTuple):
    """A worker, for a checkpoint.

    Attributes:
        content: Its host's state; as a pickle, if that is in another process. None if its envs
            cannot be pickled, and then a new worker takes its place.
        reasons: Why some of its envs' state is not captured.
    """

    content: State | bytes | None
    reasons: list[str]


class Placement(NamedTuple):
    """What a sampler adds to the Setup of each of its workers."""

    takes_any_kind: bool
    n_merged: int
    on_device: bool
    allow_missing_final: bool


class CreateWorker(NamedTuple):
    """How to make a worker.

    Attributes:
        source: A packed WorkerFactory, or a worker from a checkpoint.
        worker_number: Its place.
        first_id: No other worker of this sampler, past or present, has episode ids near it.
        placement: The sampler's.
    """

    source: Packed | SavedWorker
    worker_number: int
    first_id: int
    placement: Placement


class Order(NamedTuple):
    """One message to a worker. The parts are carried out in this order."""

    create: CreateWorker | None = None
    envs: Sequence[Packed] = ()
    agents: Sequence[Packed] = ()
    job: Job | None = None
    share: Share | None = None  # of the call's BatchMemory, for the job's large columns
    delivers: bool = False  # in place of all else: send the batch that was held back
    saves: bool = False  # in place of a job: reply with a SavedWorker


class BatchFields(NamedTuple):
    """A batch from another process, less the spec in its Capacity, which is slow to send.

    Attributes:
        fields: All but `env_spec`.
        shared: The leaves that are not in `fields` but in the call's BatchMemory, and their rows.
    """

    fields: dict[str, Columns]
    shared: Sequence[tuple[KeyPath, slice]] = ()


class Reply(NamedTuple):
    """The answer to an order.

    Attributes:
        samples: What the job gave.
        n_steps: Their number.
        capacity: The engine's, if the order may have changed it.
        has_known_spec: Whether the samples are sure to have the spec of the engine's capacity.
        error: What the worker raised.
        updates_applied: False if it raised before all the updates were in place.
        saved: The worker, if the order asked for it.
        results: What a Steer gave.
    """

    samples: Samples | BatchFields | None = None
    n_steps: int = 0
    capacity: Capacity | None = None
    has_known_spec: bool = False
    error: BaseException | None = None
    updates_applied: bool = True
    saved: SavedWorker | None = None
    results: Sequence[list[Result]] = ()


class Lost(NamedTuple):
    """In place of a Reply: the worker is gone."""

    reason: str
