"""The worker's side of a sampler: carrying out orders, in whichever process it is."""

import pickle
from collections.abc import Callable
from typing import TypeVar

from trajkit._live import pickled_if_possible, uncaptured
from trajkit._loop.destination import Destination
from trajkit._util.global_generators import GlobalStreams
from trajkit._util.seeds import GLOBALS, seed_sequence, stream_id
from trajkit.sampler._batches import Samples, size_of
from trajkit.sampler._factory import WorkerFactory, seed_of
from trajkit.sampler._runner import Report, Runner
from trajkit.sampler._scheduling.hosted import HostedWorker
from trajkit.sampler._scheduling.messages import CreateWorker, Layout, Order, Reply, SavedWorker
from trajkit.sampler._workers import Worker

T = TypeVar("T")


class Host:
    """Holds one worker, and the global generators that it draws from.

    Attributes:
        hosted: The worker, once an order has created it.
    """

    def __init__(self) -> None:
        self.hosted: HostedWorker | None = None

    def execute(
        self, order: Order, report: Report | None, destination: Destination | None
    ) -> Reply:
        """Carry out an order. An Exception is returned in the reply, not raised.

        `destination` is the order's share of the batch's memory, as this process sees it.
        """
        updates_applied = False

        def work(hosted: HostedWorker) -> Reply:
            nonlocal updates_applied
            for update in envs:
                hosted.worker.update_env(update)
            for update in agents:
                hosted.worker.update_agent(update)
            layout = _layout_of(hosted) if envs or order.create else None
            updates_applied = True
            if order.job is None:
                return Reply(layout=layout)
            hosted.begin_job(order.context)
            hosted.destination = destination
            try:
                samples = order.job.run(hosted, report)
            finally:
                hosted.destination = None
            return Reply(samples, size_of(samples), layout)

        try:
            # Unpacking may import modules, whose draws must not come out of the worker's streams.
            envs = [packed.open() for packed in order.envs]
            agents = [packed.open() for packed in order.agents]
            hosted = self.hosted if order.create is None else self._create(order.create)
            assert hosted is not None, "the first order creates the worker"
            if order.saves:
                updates_applied = True
                return Reply(saved=self._save(hosted))
            return self._with_streams(work, hosted)
        except Exception as error:
            return Reply(error=error, updates_applied=updates_applied)

    def close(self) -> None:
        """Shut the worker down."""
        hosted, self.hosted = self.hosted, None
        if hosted is not None:
            self._with_streams(hosted.worker.shutdown)

    def _create(self, create: CreateWorker) -> HostedWorker:
        self.close()
        if create.saved is not None:
            return self._resume(create.saved)
        factory, number = create.factory.open(), create.worker_number
        self._streams = GlobalStreams(seed_sequence(seed_of(factory), number, GLOBALS))
        worker = self._with_streams(self._make_worker, factory, number)
        stream = stream_id(seed_of(factory), number)
        self.hosted = HostedWorker(
            worker, create.incarnation, create.n_merged, create.options, stream
        )
        return self.hosted

    def _save(self, hosted: HostedWorker) -> SavedWorker:
        reasons = (
            hosted.runner.prepare_checkpoint() if hosted.runner else uncaptured([hosted.worker])
        )
        content = hosted, self._streams
        if reasons and pickled_if_possible(content) is None:
            return SavedWorker(None, reasons)
        return SavedWorker(content, reasons)

    def _resume(self, saved: SavedWorker) -> HostedWorker:
        content = pickle.loads(saved.content) if isinstance(saved.content, bytes) else saved.content
        assert content is not None
        hosted, self._streams = content
        self.hosted = hosted
        if hosted.runner is not None:
            self._resume_runner(hosted.runner, is_exact=not saved.reasons)
        return hosted

    def _resume_runner(self, runner: Runner, is_exact: bool) -> None:
        runner.resume(is_exact)

    def _make_worker(self, factory: WorkerFactory[Samples], number: int) -> Worker[Samples]:
        return factory(number)

    def _with_streams(self, function: Callable[..., T], *args: object) -> T:
        """Call it while the global generators are the worker's."""
        return self._streams.run(function, *args)


def _layout_of(hosted: HostedWorker) -> Layout:
    runner = hosted.runner
    if runner is None or runner.env is None:
        return Layout()
    return Layout(
        runner.n_lanes,
        runner.spec,
        runner.steps_per_round,
        hosted.takes_quotas,
        runner.env.has_reset_ticks,
        runner.has_vector_env,
    )
