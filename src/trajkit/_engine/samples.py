"""What workers return: a TrajectoryBatch, or a mapping from agent to one."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

from typing_extensions import TypeVar

from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import FrozenDict

MultiAgentBatch: TypeAlias = Mapping[Any, TrajectoryBatch]
"""What samplers give with MultiAgentWorker: a read-only mapping from agent or team to its batch."""

MultiAgentSpec: TypeAlias = Mapping[Any, EnvSpec]
Samples: TypeAlias = TrajectoryBatch | MultiAgentBatch

SamplesT = TypeVar("SamplesT", bound=Samples, default=TrajectoryBatch, covariant=True)
"""What a worker class gives, and with it a factory and a sampler."""

_Joined = TypeVar("_Joined", bound=Samples)


def join(batches: Sequence[_Joined]) -> _Joined:
    """The batches end to end, agent by agent if they are mappings."""
    if len(batches) == 1:
        return batches[0]
    if isinstance(batches[0], TrajectoryBatch):
        return cast(_Joined, TrajectoryBatch.concatenate(*cast("list[TrajectoryBatch]", batches)))
    mappings = cast(list[MultiAgentBatch], batches)
    names = dict.fromkeys(name for each in mappings for name in each)
    joined = {name: join([each[name] for each in mappings if name in each]) for name in names}
    return cast(_Joined, FrozenDict(joined))


def size_of(samples: Samples) -> int:
    """The number of steps, of all agents together."""
    if isinstance(samples, TrajectoryBatch):
        return samples.n_steps
    return sum(batch.n_steps for batch in samples.values())
