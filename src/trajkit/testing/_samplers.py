"""A sampler in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trajkit.policies._shared import Policy
    from trajkit.sampler import Sampler


def make_sampler(
    policy: Policy | Sequence[Policy],
    env: object,
    sampler_class: type[Sampler] | None = None,
    *,
    seed: int | None = 0,
    n_workers: int = 1,
    max_episode_length: int | None = None,
    worker_class: type | None = None,
    worker_args: dict[str, object] | None = None,
    **options: Any,
) -> Sampler:
    """A seeded sampler with one worker. Close it, or use the fixture of this name.

    Args:
        policy: A policy, or a list with one for each worker.
        env: An env in any form that a sampler takes.
        sampler_class: LocalSampler by default.
        seed: As for WorkerFactory.
        n_workers: As for WorkerFactory.
        max_episode_length: As for WorkerFactory.
        worker_class: DefaultWorker by default.
        worker_args: As for WorkerFactory.
        **options: For the sampler, such as `timeout`.
    """
    from trajkit.sampler import DefaultWorker, LocalSampler, WorkerFactory

    factory = WorkerFactory(
        seed=seed,
        max_episode_length=max_episode_length,
        n_workers=n_workers,
        worker_class=worker_class or DefaultWorker,
        worker_args=worker_args,
    )
    return (sampler_class or LocalSampler).from_worker_factory(factory, policy, env, **options)
