"""Reading a `trajkit.io.Dataset` a few megabytes at a time. This package does not import `io`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Protocol, runtime_checkable

from trajkit.data import TrajectoryBatch
from trajkit.replay._place import chunks


@runtime_checkable
class DatasetLike(Protocol):
    """A `trajkit.io.Dataset`."""

    @property
    def _starts(self) -> Sequence[tuple[int, int, int]]:
        """The byte, trajectory and step at which each append begins, and then those of the end."""

    def __getitem__(self, index: slice, /) -> TrajectoryBatch: ...

    def batches(self) -> Iterator[TrajectoryBatch]: ...


def pieces(dataset: DatasetLike) -> list[slice]:
    """Runs of trajectories. None spans two appends, as joining those could drop history."""
    return [
        slice(first + rows.start, first + rows.stop)
        for (byte, first, _), (end, stop, _) in pairwise(list(dataset._starts))
        for rows in chunks(stop - first, (end - byte) // (stop - first))
    ]
