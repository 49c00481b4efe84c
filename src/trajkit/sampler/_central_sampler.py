"""CentralSampler."""

import os

from trajkit._engine.samples import Samples
from trajkit.data import TrajectoryBatch
from trajkit.sampler._base import Sampler
from trajkit.sampler._factory import WorkerFactory, merged
from trajkit.sampler._remote_envs.transport import Central
from trajkit.sampler._supervision.journal import Merged, are_one_object
from trajkit.sampler._supervision.supervisor import Supervisor
from trajkit.sampler._supervision.transport import Transport
from trajkit.sampler._worker import overrides


class CentralSampler(Sampler[TrajectoryBatch]):
    """Steps each worker's envs in a process of its own, and runs the policy here, for all lanes.

    It is for a policy on a GPU, or one that gains from large batches. The policy stays on its
    device, and observations and actions pass through shared memory. It takes DefaultWorker,
    VecWorker and FragmentWorker. See Sampler for its methods. For Linux and macOS.

    An exception in an env raises WorkerError; one in the policy reaches you unchanged. A worker
    that dies is replaced with a warning, and only its own lanes repeat their work.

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
        self._start(
            worker_factory,
            agents,
            envs,
            progress=progress,
            on_device=on_device,
            allow_missing_final=allow_missing_final,
            max_restarts=max_restarts,
            overlap=bool(overlap),
            timeout=timeout,
        )

    def _hosted_factory(self) -> WorkerFactory[Samples]:
        factory, worker = merged(self._factory, "CentralSampler", "MultiprocessingSampler")
        if worker._engine_setup.games is not None or overrides(worker, "update_env"):
            raise TypeError(
                f"CentralSampler takes DefaultWorker, VecWorker and FragmentWorker, but got "
                f"{type(worker).__name__}. Use MultiprocessingSampler."
            )
        self._lanes_per_worker = worker._engine_setup.n_envs
        return factory

    def _make_transport(self, supervisor: Supervisor) -> Transport:
        return Central(supervisor, **self._options)

    def _for_workers(
        self, agents: object, envs: object
    ) -> tuple[list[object] | None, list[object] | None]:
        agents, envs = super()._for_workers(agents, envs)
        return (
            agents and [agents[0] if are_one_object(agents) else Merged(agents)],
            envs and [Merged(envs, self._lanes_per_worker)],
        )
