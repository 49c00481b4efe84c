"""Reading a `trajkit.io.Dataset` a few megabytes at a time. This package does not import `io`."""

from itertools import accumulate
from typing import Protocol, runtime_checkable

from trajkit.data import TrajectoryBatch
from trajkit.replay._place import chunks


@runtime_checkable
class DatasetLike(Protocol):
    """A `trajkit.io.Dataset` or `trajkit.io.Episodes`."""

    def _parts(self) -> list[tuple[int, int]]:
        """The trajectories and the bytes of each part, such as an append."""

    def __getitem__(self, index: slice, /) -> TrajectoryBatch: ...


def pieces(dataset: DatasetLike) -> list[slice]:
    """Runs of trajectories. None spans two appends, as joining those could drop history."""
    parts = dataset._parts()
    firsts = accumulate((count for count, _ in parts), initial=0)
    return [
        slice(first + rows.start, first + rows.stop)
        for first, (count, size) in zip(firsts, parts)
        for rows in chunks(count, size // count)
    ]
