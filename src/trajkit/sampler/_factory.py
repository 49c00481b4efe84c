"""WorkerFactory."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic

from trajkit._engine.samples import Samples, SamplesT
from trajkit._state import Stateful
from trajkit._util.arguments import check_count, check_limit, check_seed
from trajkit._util.seeds import RESTART, derived_seed
from trajkit.sampler._worker import BuiltInWorker, DefaultWorker, Worker, has_own_rollout


class WorkerFactory(Stateful, Generic[SamplesT]):
    """Says how many workers a sampler has, and makes them.

    Args:
        seed: Seeds the workers' envs, policies and global generators. With None, runs differ.
        max_episode_length: Episodes time out at this or the env's own limit, whichever is smaller.
        n_workers: By default, the number of cores that this process may use.
        worker_class: DefaultWorker, VecWorker, FragmentWorker, MultiAgentWorker or your own.
        worker_args: Further keywords for `worker_class`, such as `n_envs`.
    """

    _STORED = (
        *("_seed", "_max_episode_length", "n_workers", "_worker_class", "_worker_args"),
        *("_takes_any_kind", "_round_steps"),
    )
    _takes_any_kind = False
    _round_steps: int | None = None

    def __init__(
        self,
        *,
        seed: int | None,
        max_episode_length: int | None = None,
        n_workers: int | None = None,
        worker_class: type[Worker[SamplesT]] = DefaultWorker,  # type: ignore[assignment]
        worker_args: Mapping[str, object] | None = None,
    ) -> None:
        self._seed = check_seed(seed)
        self._max_episode_length = check_limit(max_episode_length)
        if n_workers is None:
            import joblib

            n_workers = joblib.cpu_count()
        self.n_workers = check_count("n_workers", n_workers)
        self._worker_class = worker_class
        self._worker_args = dict(worker_args or {})
        try:
            inspect.signature(worker_class).bind(**self._arguments(0))
        except TypeError as error:
            name = getattr(worker_class, "__name__", worker_class)
            raise TypeError(
                f"Cannot make a {name} with worker_args={worker_args}: {error}"
            ) from None

    def __call__(self, worker_number: int) -> Worker[SamplesT]:
        """A new worker, with no policy or env yet."""
        if not 0 <= worker_number < self.n_workers:
            raise ValueError(
                f"worker_number must be from 0 to {self.n_workers - 1}, but got {worker_number}"
            )
        return self._worker_class(**self._arguments(worker_number))

    def prepare_worker_messages(
        self, objs: object, preprocess: Callable[..., object] | None = None
    ) -> list[Any]:
        """A list with a value for each worker, from such a list or from one shared value.

        `preprocess` is applied once to each object given. A list of the wrong length raises
        ValueError.
        """
        if not isinstance(objs, list):
            return [objs if preprocess is None else preprocess(objs)] * self.n_workers
        if len(objs) != self.n_workers:
            raise ValueError(
                f"A list must have one entry for each of the {self.n_workers} workers, but has "
                f"{len(objs)}. Parameters for all workers go in a dict, a tuple or an array."
            )
        return list(objs if preprocess is None else map(preprocess, objs))

    def _arguments(self, worker_number: int) -> dict[str, Any]:
        return dict(
            seed=self._seed,
            max_episode_length=self._max_episode_length,
            worker_number=worker_number,
            **self._worker_args,
        )


def fitting_envs(
    factory: WorkerFactory[SamplesT], takes_any_kind: bool, round_steps: int | None = None
) -> WorkerFactory[SamplesT]:
    """A copy for a caller that cannot see its envs before the workers have made them.

    Args:
        factory: Of a built-in worker class.
        takes_any_kind: Whether the workers play games, if that is what they get.
        round_steps: The steps in a round of fragments, which then decide its ticks.
    """
    factory = copy.copy(factory)
    factory._takes_any_kind, factory._round_steps = takes_any_kind, round_steps
    return factory


def merged(
    factory: WorkerFactory[Samples], sampler: str, alternative: str
) -> tuple[WorkerFactory[Samples], BuiltInWorker[Samples]]:
    """A factory of one worker that stands in for all, and such a worker. Names are for errors."""
    worker = factory(0)
    if not isinstance(worker, BuiltInWorker) or has_own_rollout(worker):
        raise TypeError(
            f"{sampler} cannot merge the lanes of {type(worker).__name__}, which has a rollout of "
            f"its own. Use {alternative}."
        )
    if worker._WHY_NOT_MERGED:
        raise TypeError(worker._WHY_NOT_MERGED) from None
    if factory.n_workers > 1 and type(factory).__call__ is not WorkerFactory.__call__:
        raise TypeError(f"{sampler} cannot merge workers that may differ. Use {alternative}.")
    factory = copy.copy(factory)
    factory.n_workers = 1
    return factory, worker


def reseeded(factory: WorkerFactory[SamplesT], *key: int) -> WorkerFactory[SamplesT]:
    """A copy whose workers have other streams, for each `key`."""
    factory = copy.copy(factory)
    factory._seed = derived_seed(factory._seed, 0, RESTART, *key)
    return factory
