"""The samplers that work in the calling process."""

from collections import Counter
from collections.abc import Sequence

from trajkit._engine.env_updates import ExistingEnvUpdate, is_borrowed, per_lane
from trajkit._engine.samples import Samples, SamplesT
from trajkit.envs._shared import is_vector_env
from trajkit.sampler._base import Sampler
from trajkit.sampler._factory import WorkerFactory, merged
from trajkit.sampler._supervision.journal import Merged, are_one_object
from trajkit.sampler._supervision.supervisor import Supervisor
from trajkit.sampler._supervision.transport import InProcess, Transport


class _InProcessSampler(Sampler[SamplesT]):
    def __init__(
        self,
        worker_factory: WorkerFactory[SamplesT],
        agents: object,
        envs: object,
        *,
        progress: bool = False,
        timeout: None = None,
        on_device: bool = False,
        allow_missing_final: bool = False,
    ) -> None:
        if timeout is not None:
            raise ValueError(
                f"{type(self).__name__} cannot honour timeout=, since it cannot stop an env in its "
                "own process. Use MultiprocessingSampler."
            )
        self._start(
            worker_factory,
            agents,
            envs,
            progress=progress,
            on_device=on_device,
            allow_missing_final=allow_missing_final,
        )

    def _make_transport(self, supervisor: Supervisor) -> Transport:
        return InProcess(len(supervisor.slots))


class LocalSampler(_InProcessSampler[SamplesT]):
    """Runs the workers in turn, in this process. Their exceptions reach you unchanged.

    It gives the same batches as MultiprocessingSampler and RaySampler. See Sampler for its methods.

    Args:
        worker_factory: Makes the workers.
        agents: A policy, which each worker copies, or a list with one for each worker.
        envs: As for `env_update`. An env is copied for each lane; a VectorEnv is used as given.
        progress: Show a progress bar in each call.
        timeout: Must be None, since an env in this process cannot be stopped.
        on_device: Keep observations, actions and infos on the device of a tensor env or of a CUDA
            policy, instead of copying them to the host in each tick.
        allow_missing_final: Accept a vector env that loses final observations. See
            `TrajectoryBatch.last_observation_known`.
    """

    def _for_workers(
        self, agents: object, envs: object
    ) -> tuple[list[object] | None, list[object] | None]:
        agents, envs = super()._for_workers(agents, envs)
        if envs is None:
            return agents, None
        nested = [each if isinstance(each, list | tuple) else [each] for each in envs]
        flat = _unshare([update for each in nested for update in each])
        vectors = [
            update() if isinstance(update, ExistingEnvUpdate) else update
            for update in filter(is_borrowed, flat)
        ]
        if len(set(map(id, vectors))) < len(vectors):
            raise ValueError(
                "Several workers cannot share one VectorEnv. Use VecSampler, set n_workers=1, or "
                "give a function that makes it."
            )
        rest = iter(flat)
        return agents, [
            [next(rest) for _ in each] if isinstance(each, list | tuple) else next(rest)
            for each in envs
        ]


class VecSampler(_InProcessSampler[SamplesT]):
    """Runs the lanes of all workers together in this process, with one policy call per tick.

    It takes LocalSampler's arguments, and only trajkit's own worker classes. If a list gives the
    workers different policies or parameters, each policy is called for its own lanes.
    """

    def _hosted_factory(self) -> WorkerFactory[Samples]:
        factory, worker = merged(self._factory, "VecSampler", "LocalSampler")
        self._lanes_per_worker = worker._engine_setup.n_envs
        return factory

    def _for_workers(
        self, agents: object, envs: object
    ) -> tuple[list[object] | None, list[object] | None]:
        if not isinstance(agents, list) and envs is None:
            return [agents], None
        agents, envs = super()._for_workers(agents, envs)
        if agents is not None:
            agents = [agents[0] if are_one_object(agents) else Merged(agents)]
        if envs is not None:
            is_plain = are_one_object(envs) and not isinstance(envs[0], list | tuple)
            envs = [envs[0] if is_plain else [each for own in envs for each in self._by_lane(own)]]
        return agents, envs

    def _by_lane(self, update: object) -> list[object]:
        if is_vector_env(update):
            raise ValueError("VecSampler takes one VectorEnv, not a list of them")
        return per_lane(update, self._lanes_per_worker)


def _unshare(updates: Sequence[object]) -> list[object]:
    """Where several ExistingEnvUpdates hold one env, put the env itself, which gets copied."""
    existing = [update() for update in updates if isinstance(update, ExistingEnvUpdate)]
    uses = Counter(map(id, existing))
    return [
        each() if isinstance(each, ExistingEnvUpdate) and uses[id(each())] > 1 else each
        for each in updates
    ]
