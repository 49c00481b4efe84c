"""One worker in place of all the factory's, for samplers with one policy call a tick."""

import copy
from collections.abc import Sequence

from trajkit.policies._shared import copy_policy
from trajkit.sampler._batches import Samples
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._policy_holder import ForEachGroup
from trajkit.sampler._runner import Runner
from trajkit.sampler._workers import runner_of, takes_quotas


def merged_factory(
    factory: WorkerFactory[Samples], sampler: str, alternative: str
) -> tuple[WorkerFactory[Samples], Runner]:
    """A factory of one worker, and the runner of such a worker. The names are for errors."""
    worker = factory(0)
    runner = runner_of(worker)
    if runner is None or not takes_quotas(worker):
        raise TypeError(
            f"{sampler} cannot merge the lanes of {type(worker).__name__}, which has a rollout of "
            f"its own. Use {alternative}."
        )
    if factory.n_workers > 1 and type(factory).__call__ is not WorkerFactory.__call__:
        raise TypeError(f"{sampler} cannot merge workers that may differ. Use {alternative}.")
    merged = copy.copy(factory)
    merged.n_workers = 1
    return merged, runner


def merged_agent_update(updates: Sequence[object]) -> object:
    """The merged worker's, from one for each of the user's workers."""
    return updates[0] if are_one_object(updates) else ForEachGroup(map(copy_policy, updates))


def are_one_object(updates: Sequence[object]) -> bool:
    """Whether every worker is to get the same."""
    return all(update is updates[0] for update in updates)
