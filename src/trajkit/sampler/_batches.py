"""What workers return: a TrajectoryBatch, or a mapping from agent to one."""

from collections.abc import Sequence
from typing import Any

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import FrozenDict


def join(batches: Sequence[Any]) -> Any:
    """The batches end to end, agent by agent if they are mappings."""
    if len(batches) == 1:
        return batches[0]
    if isinstance(batches[0], TrajectoryBatch):
        return TrajectoryBatch.concatenate(*batches)
    names = dict.fromkeys(name for batch in batches for name in batch)
    return FrozenDict(
        {name: join([batch[name] for batch in batches if name in batch]) for name in names}
    )


def size_of(batch: Any) -> int:
    """The number of steps, of all agents together."""
    if isinstance(batch, TrajectoryBatch):
        return batch.n_steps
    return sum(each.n_steps for each in batch.values())
