"""What a scheduler and the host of a worker say to each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from trajkit._util.global_generators import GlobalStreams
from trajkit.data import EnvSpec
from trajkit.data._shared import Columns, KeyPath
from trajkit.sampler._batches import MultiAgentSpec, Samples
from trajkit.sampler._lanes import Options
from trajkit.sampler._runner import Report
from trajkit.sampler._scheduling.batch_memory import Share
from trajkit.sampler._scheduling.hosted import HostedWorker, JobContext


class WorkerError(RuntimeError):
    """A worker in another process raised, or was lost more often than `max_restarts` allows.

    The message has the worker's traceback. The sampler can be used again.
    """


class Packed(Protocol):
    """A snapshot of a policy, an env or a factory, in a form that can reach a worker."""

    def open(self) -> Any:
        """A new copy."""


class Job(Protocol):
    """Something for a worker to sample."""

    def run(self, worker: HostedWorker, report: Report | None) -> Samples:
        """Do it, where the worker is."""


class CreateWorker(NamedTuple):
    """How to make a worker.

    Attributes:
        factory: A WorkerFactory.
        worker_number: Its place.
        incarnation: No other worker of this sampler, past or present, has this number.
        n_merged: How many of the user's workers it stands in for.
        options: The sampler's.
        saved: A worker from a checkpoint, to go on with in place of a new one.
    """

    factory: Packed
    worker_number: int
    incarnation: int
    n_merged: int
    options: Options
    saved: "SavedWorker | None" = None


class SavedWorker(NamedTuple):
    """A worker, for a checkpoint.

    Attributes:
        content: It and its global generators; as a pickle, if they are in another process. None if
            its envs cannot be pickled, and then a new worker takes its place.
        reasons: Why some of its envs' state is not captured.
    """

    content: tuple[HostedWorker, GlobalStreams] | bytes | None
    reasons: list[str]


class Order(NamedTuple):
    """One message to a worker. The parts are carried out in this order."""

    create: CreateWorker | None = None
    envs: Sequence[Packed] = ()
    agents: Sequence[Packed] = ()
    job: Job | None = None
    context: JobContext = JobContext()
    share: Share | None = None  # of the call's BatchMemory, for the job's large columns
    delivers: bool = False  # in place of all else: send the batch that was held back
    saves: bool = False  # in place of a job: reply with a SavedWorker


class Layout(NamedTuple):
    """What the scheduler must know of a worker to deal it work.

    Attributes:
        n_lanes: 1 if unknown.
        spec: None if unknown.
        steps_per_round: None unless it samples fragments.
        takes_quotas: Whether it can be told each lane's episodes, rather than only to roll out.
        has_reset_ticks: Whether a round usually has fewer steps than `steps_per_round`.
        has_vector_env: Whether its lanes are those of a VectorEnv.
    """

    n_lanes: int = 1
    spec: EnvSpec | MultiAgentSpec | None = None
    steps_per_round: int | None = None
    takes_quotas: bool = False
    has_reset_ticks: bool = False
    has_vector_env: bool = False


class BatchFields(NamedTuple):
    """A batch from another process, less the spec in its worker's Layout, which is slow to send.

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
        layout: The worker's, if the order may have changed it.
        saved: The worker, if the order asked for it.
        error: What the worker raised.
        updates_applied: False if it raised before all the updates were in place.
    """

    samples: Samples | BatchFields | None = None
    n_steps: int = 0
    layout: Layout | None = None
    error: BaseException | None = None
    updates_applied: bool = True
    saved: SavedWorker | None = None


class Lost(NamedTuple):
    """In place of a Reply: the worker is gone."""

    reason: str
