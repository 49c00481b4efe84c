"""MultiprocessingSampler."""

import os

from trajkit._engine.samples import SamplesT
from trajkit._util.arguments import check_count
from trajkit.sampler._base import Sampler
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._supervision.processes import Processes
from trajkit.sampler._supervision.supervisor import Supervisor
from trajkit.sampler._supervision.transport import Transport


class MultiprocessingSampler(Sampler[SamplesT]):
    """Runs each worker, with its envs and its policy, in its own process.

    It gives the same batches as LocalSampler. See Sampler for its methods. An exception in a worker
    raises WorkerError. A worker that dies is replaced with a warning, and its job is done again.
    It needs Linux or macOS.

    Args:
        worker_factory: Makes the workers.
        agents: A policy, or a list with one for each worker. Its tensors arrive on the CPU.
        envs: As for `env_update`.
        timeout: The seconds that a worker may take over one job before it is replaced. A new
            worker gets 60 more seconds to start.
        max_restarts: How often a worker may be replaced in one call. Then WorkerError is raised.
        threads_per_worker: The threads that torch and other math libraries may use in a worker.
        progress: Show a progress bar in each call.
        allow_missing_final: As for LocalSampler.
    """

    _works_in_background = True

    def __init__(
        self,
        worker_factory: WorkerFactory[SamplesT],
        agents: object,
        envs: object,
        *,
        timeout: float | None = None,
        max_restarts: int = 3,
        threads_per_worker: int = 1,
        progress: bool = False,
        allow_missing_final: bool = False,
    ) -> None:
        if os.name != "posix":
            raise OSError("MultiprocessingSampler needs Linux or macOS. Use RaySampler.")
        self._start(
            worker_factory,
            agents,
            envs,
            progress=progress,
            max_restarts=max_restarts,
            allow_missing_final=allow_missing_final,
            timeout=timeout,
            n_threads=check_count("threads_per_worker", threads_per_worker),
        )

    def _make_transport(self, supervisor: Supervisor) -> Transport:
        return Processes(**self._options)
