"""The worker's side of a sampler: carrying out orders, in whichever process it is."""

import pickle
from typing import cast

from trajkit._engine.local_lanes import LocalLanes
from trajkit._engine.protocol import Engine, Plan, Report
from trajkit._engine.samples import Samples, size_of
from trajkit._engine.ticks import MakeLanes
from trajkit._live import pickled_if_possible
from trajkit._loop.destination import Destination
from trajkit._state import State, is_ours
from trajkit._util.global_generators import GlobalStreams
from trajkit._util.seeds import GLOBALS, seed_sequence, stream_id
from trajkit.sampler._adapter import WorkerAdapter
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._numbering import Numbering
from trajkit.sampler._supervision.messages import CreateWorker, Order, Reply, SavedWorker, Steer
from trajkit.sampler._worker import BuiltInWorker, Worker, has_own_rollout, start_engine


class Host:
    """Holds one worker's engine, and the global generators that it draws from.

    Args:
        make_lanes: Decides where the engine's envs are.

    Attributes:
        swaps_generators: False while it runs beside the learner, whose generators they also are.
    """

    def __init__(self, make_lanes: MakeLanes = LocalLanes) -> None:
        self.swaps_generators = True
        self._make_lanes = make_lanes
        self._engine: Engine | None = None
        self._worker: Worker[Samples] | None = None

    def execute(
        self, order: Order, report: Report | None, destination: Destination | None
    ) -> Reply:
        """Carry out an order. An Exception is returned in the reply, not raised.

        `destination` is the order's share of the batch's memory, as this process sees it.
        """
        job, updates_applied = order.job, order.saves
        try:
            # Unpacking may import modules, whose draws must not come out of the worker's streams.
            envs = [packed.open() for packed in order.envs]
            agents = [packed.open() for packed in order.agents]
            engine = self._engine if order.create is None else self._create(order.create)
            assert engine is not None, "the first order creates the worker"
            if order.saves:
                return Reply(saved=self._save(engine))
            try:  # as GlobalStreams.run does, with one frame less in each env's traceback
                try:
                    if self.swaps_generators:
                        self._streams.install()
                    engine.update(envs, agents)
                    capacity = engine.capacity() if envs or order.create else None
                    updates_applied = True
                    if job is None:
                        return Reply(capacity=capacity)
                    if isinstance(job, Plan):
                        samples = engine.run(job, report, destination)
                        return Reply(samples, size_of(samples), capacity, self._has_known_spec)
                    if isinstance(job, Steer):
                        return Reply(results=engine.steer(job.command))
                    return Reply(samples := job(engine), size_of(samples), engine.capacity())
                finally:
                    self._streams.uninstall()
            except BaseException:
                self._streams.uninstall()
                raise
        except Exception as error:
            return Reply(error=error, updates_applied=updates_applied)

    def run(self, plan: Plan) -> Samples:
        """What `execute` gives for an order with nothing but a plan. Errors are raised."""
        assert self._engine is not None, "an order has created the worker"
        return self._streams.run(self._engine.run, plan)

    def close(self) -> None:
        """Shut the worker down."""
        engine, self._engine, self._worker = self._engine, None, None
        if engine is not None:
            self._streams.run(engine.close) if self.swaps_generators else engine.close()

    def _create(self, create: CreateWorker) -> Engine:
        self.close()
        number, source = create.worker_number, create.source
        if not isinstance(source, SavedWorker):
            factory = cast(WorkerFactory[Samples], source.open())
            self._streams = GlobalStreams(seed_sequence(factory._seed, number, GLOBALS))
            swaps = self.swaps_generators
            worker = self._streams.run(factory, number) if swaps else factory(number)
            return self._start(worker, create, stream_id(factory._seed, number), None)
        state = (
            pickle.loads(source.content) if isinstance(source.content, bytes) else source.content
        )
        assert state is not None
        self._streams = GlobalStreams.from_state(state["generators"])
        engine = self._start(state["worker"], create, None, state["adapter"])
        engine.resume(is_exact=not source.reasons)
        return engine

    def _start(
        self, worker: Worker[Samples], create: CreateWorker, stream: int | None, state: State | None
    ) -> Engine:
        inner = None
        if isinstance(worker, BuiltInWorker):
            added = {**create.placement._asdict(), "first_id": create.first_id}
            setup, is_new = worker._engine_setup._replace(**added), stream is not None
            inner = start_engine(worker, setup, self._make_lanes, is_new)
        self._worker, self._has_known_spec = worker, not has_own_rollout(worker)
        if inner is not None and is_ours(type(worker)):
            self._engine = inner
        else:
            self._engine = WorkerAdapter(worker, inner, Numbering(create.first_id, stream), state)
        return self._engine

    def _save(self, engine: Engine) -> SavedWorker:
        reasons = engine.capture()
        state = {
            "worker": self._worker,  # whose own state has that of an engine in it
            "adapter": engine.state() if isinstance(engine, WorkerAdapter) else None,
            "generators": self._streams.state(),
        }
        is_lost = reasons and pickled_if_possible(state) is None
        return SavedWorker(None if is_lost else state, reasons)
