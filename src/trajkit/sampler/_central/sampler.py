"""CentralSampler."""

import os
from collections.abc import Callable
from typing import TypeVar

from trajkit._live import Pickled
from trajkit._processes.parent_setup import ParentSetup
from trajkit._util.arguments import check_seconds
from trajkit.data import TrajectoryBatch
from trajkit.sampler._batches import Samples
from trajkit.sampler._central.runner import CentralRunner, ForEachWorker
from trajkit.sampler._central.workers import EnvWorkers, Settings
from trajkit.sampler._factory import WorkerFactory, limit_of, seed_of
from trajkit.sampler._lanes import Options, is_no_update
from trajkit.sampler._merging import merged_agent_update, merged_factory
from trajkit.sampler._runner import Report, Runner
from trajkit.sampler._sampler import Sampler
from trajkit.sampler._scheduling.batch_memory import BatchMemory
from trajkit.sampler._scheduling.host import Host
from trajkit.sampler._scheduling.journal import ByWorker, Update, env_effects
from trajkit.sampler._scheduling.messages import Lost, Order, Packed, Reply
from trajkit.sampler._scheduling.scheduler import Scheduler
from trajkit.sampler._scheduling.transport import InProcess, Kind
from trajkit.sampler._workers import LoopWorker, Worker, runner_of, with_runner

T = TypeVar("T")


class CentralSampler(Sampler[TrajectoryBatch]):
    """Steps each worker's envs in a process of its own, and runs the policy here, for all lanes.

    It is for a policy on a GPU, or one that gains from large batches. The policy stays on its
    device, and observations and actions pass through shared memory. It takes DefaultWorker,
    VecWorker and FragmentWorker. See Sampler for its methods. For Linux and macOS.

    An exception in an env raises WorkerError; one in the policy reaches you unchanged. A worker
    that dies is replaced with a warning, and only its open episodes are lost.

    Args:
        worker_factory: Says how many processes there are, and how many lanes in each.
        agents: A policy, which is copied, or a list with one for each worker.
        envs: As for `env_update`. Each worker may have a VectorEnv.
        overlap: Split the lanes into two groups, so that one steps while the policy acts for the
            other. Each group has its own copy of the policy, which sees only that group's lanes.
        on_device: Keep the observations that a CUDA policy was given on its device.
        timeout: The seconds that a worker may take over one tick before it is replaced. A new
            worker gets 60 more seconds to start.
        max_restarts: How often a worker may be replaced in one call. Then WorkerError is raised.
        progress: Show a progress bar in each call.
        allow_missing_final: As for LocalSampler.
    """

    _works_in_background = True

    def __init__(
        self,
        worker_factory: WorkerFactory[TrajectoryBatch],
        agents: object,
        envs: object,
        *,
        overlap: bool = True,
        on_device: bool = True,
        timeout: float | None = None,
        max_restarts: int = 3,
        progress: bool = False,
        allow_missing_final: bool = False,
    ) -> None:
        if os.name != "posix":
            raise OSError("CentralSampler needs Linux or macOS. Use VecSampler.")
        self._worker_options = Options(on_device, allow_missing_final)
        self._start(
            worker_factory,
            agents,
            envs,
            progress=progress,
            max_restarts=max_restarts,
            overlap=bool(overlap),
            timeout=check_seconds("timeout", timeout),
        )

    def _make_scheduler(self, max_restarts: int) -> Scheduler:
        factory, runner = merged_factory(self._factory, "CentralSampler", "MultiprocessingSampler")
        worker_class = type(self._factory(0))
        if type(runner) is not Runner or worker_class.update_env is not LoopWorker.update_env:
            raise TypeError(
                f"CentralSampler takes DefaultWorker, VecWorker and FragmentWorker, but got "
                f"{worker_class.__name__}. Use MultiprocessingSampler."
            )
        self._lanes_per_worker, n_workers = runner.n_envs, self._factory.n_workers
        transport = _Central(Settings(n_workers, max_restarts=max_restarts, **self._options))
        return Scheduler(factory, transport, max_restarts, self._worker_options, n_workers)

    def _for_workers(
        self, agents: object, envs: object
    ) -> tuple[list[object] | None, list[object] | None]:
        agents, envs = super()._for_workers(agents, envs)
        has_envs = envs is not None and not all(map(is_no_update, envs))
        return (
            None if agents is None else [merged_agent_update(agents)],
            [ByWorker(envs, self._lanes_per_worker)] if envs and has_envs else None,
        )


class _Central(InProcess):
    """Policies stay in this process, and envs are pickled for the others."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.workers = EnvWorkers(settings)
        self.in_background = False

    def begin_call(self, in_background: bool) -> None:
        self.in_background = in_background
        self.workers.begin_call()

    def pack(self, value: object, kind: Kind) -> Packed:
        if kind != "policy" and (self.workers.setup is None or self.workers.setup.is_outdated()):
            self.workers.setup = ParentSetup()
        if not isinstance(value, ByWorker):
            return super().pack(value, kind)
        given = {id(update): update for update in value.updates if not is_no_update(update)}
        packed = {key: Update(Pickled(own, "env"), env_effects(own)) for key, own in given.items()}
        return ForEachWorker([packed.get(id(update)) for update in value.updates])

    def run(
        self, orders: dict[int, Order], report: Report | None, memory: BatchMemory | None
    ) -> dict[int, Reply | Lost]:
        try:
            return super().run(orders, report, memory)
        except BaseException:  # such as Ctrl-C, which may have cut a message in two
            self.workers.kill()
            raise

    def interrupt(self) -> None:
        self.workers.is_interrupted = True

    def close(self) -> None:
        super().close()
        self.workers.stop()

    def _new_host(self) -> Host:
        return _CentralHost(self)


class _CentralHost(Host):
    def __init__(self, transport: _Central) -> None:
        super().__init__()
        self._transport = transport

    def _make_worker(self, factory: WorkerFactory[Samples], number: int) -> Worker[Samples]:
        worker = factory(number)
        model = runner_of(worker)
        assert model is not None
        workers = self._transport.workers
        return with_runner(
            worker, CentralRunner(workers, model, seed_of(factory), limit_of(factory))
        )

    def _resume_runner(self, runner: Runner, is_exact: bool) -> None:
        assert isinstance(runner, CentralRunner)
        unused, self._transport.workers = self._transport.workers, runner.workers
        runner.workers.setup, runner.workers.is_interrupted = unused.setup, unused.is_interrupted
        runner.resume(is_exact)

    def _with_streams(self, function: Callable[..., T], *args: object) -> T:
        # Beside the learner, swapping the global generators would swap the learner's too.
        if self._transport.in_background:
            return function(*args)
        return super()._with_streams(function, *args)
