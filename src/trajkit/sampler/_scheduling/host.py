"""The worker's side of a sampler: carrying out orders, in whichever process it is."""

from trajkit._util.streams import GLOBALS, GlobalStreams, seed_sequence
from trajkit.sampler._batches import size_of
from trajkit.sampler._factory import seed_of
from trajkit.sampler._runner import Report
from trajkit.sampler._scheduling.hosted import HostedWorker
from trajkit.sampler._scheduling.messages import CreateWorker, Layout, Order, Reply


class Host:
    """Holds one worker, and the global generators that it draws from.

    Attributes:
        hosted: The worker, once an order has created it.
    """

    def __init__(self) -> None:
        self.hosted: HostedWorker | None = None

    def execute(self, order: Order, report: Report | None = None) -> Reply:
        """Carry out an order. An Exception is returned in the reply, not raised."""
        updates_applied = False
        try:
            # Unpacking may import modules, whose draws must not come out of the worker's streams.
            envs = [packed.open() for packed in order.envs]
            agents = [packed.open() for packed in order.agents]
            hosted = self.hosted if order.create is None else self._create(order.create)
            assert hosted is not None, "the first order creates the worker"
            with self._streams:
                for update in envs:
                    hosted.worker.update_env(update)
                for update in agents:
                    hosted.worker.update_agent(update)
                layout = _layout_of(hosted) if envs or order.create else None
                updates_applied = True
                if order.job is None:
                    return Reply(layout=layout)
                hosted.begin_job(order.context)
                samples = order.job.run(hosted, report)
                return Reply(samples, size_of(samples), layout)
        except Exception as error:
            return Reply(error=error, updates_applied=updates_applied)

    def close(self) -> None:
        """Shut the worker down."""
        hosted, self.hosted = self.hosted, None
        if hosted is not None:
            with self._streams:
                hosted.worker.shutdown()

    def _create(self, create: CreateWorker) -> HostedWorker:
        self.close()
        factory, number = create.factory.open(), create.worker_number
        self._streams = GlobalStreams(seed_sequence(seed_of(factory), number, GLOBALS))
        with self._streams:
            self.hosted = HostedWorker(factory(number), create.incarnation, create.n_merged)
        return self.hosted


def _layout_of(hosted: HostedWorker) -> Layout:
    runner = hosted.runner
    if runner is None or runner.env is None:
        return Layout()
    steps_per_round = runner.ticks_per_rollout and runner.ticks_per_rollout * runner.n_lanes
    return Layout(runner.n_lanes, runner.spec, steps_per_round, hosted.takes_quotas)
