"""save and load."""

import os
from collections.abc import Mapping
from typing import Any

from trajkit.data._time_step import TimeStepBatch
from trajkit.data._trajectory_batch import TrajectoryBatch
from trajkit.io import _container as container
from trajkit.io._batches import StoredBatch, batch_record, read_spec, read_time_steps
from trajkit.io._container import Path
from trajkit.io._dataset import Dataset
from trajkit.io._records import stored_arrays

_HINTS: tuple[tuple[Any, str], ...] = (
    (str | os.PathLike, " The order is save(batch, path)."),
    (list | tuple, " Join batches with concatenate, or append them to a Dataset."),
    (Mapping, " Save each agent's batch to a file of its own."),
    (Dataset, " A dataset is a file already: copy that."),
)


def save(batch: Any, path: Path) -> None:
    """Write a TrajectoryBatch, a TimeStepBatch or a replay buffer to one file, all or nothing.

    Missing directories are made, and no suffix is added. Whatever goes wrong, a file that was at
    `path` stays whole. A value that the format cannot hold raises ValueError, naming its key.
    """
    if isinstance(batch, TrajectoryBatch | TimeStepBatch):
        record = batch_record(batch)
    else:
        hint = next((hint for kinds, hint in _HINTS if isinstance(batch, kinds)), "")
        raise TypeError(
            "Expected a TrajectoryBatch, a TimeStepBatch or a replay buffer, but got a "
            f"{type(batch).__name__}.{hint}"
        )
    container.replace_file(path, record)


def load(path: Path, mmap: bool = False) -> Any:
    """Read what `save` wrote. Nothing is unpickled or run. A dataset gives a read-only Dataset.

    A truncated, damaged, foreign or newer file raises FormatError, which says which it is.

    Args:
        path: The file.
        mmap: Map a batch's observations, actions and infos, so that they are read when they are
            used. Their checksums are then not verified.
    """
    with container.reading(path) as (file, preamble):
        record = container.first_record(file, preamble)
        kind = record.summary["kind"]
        if kind == "batch":
            return StoredBatch(file, record, read_spec(file, record)).read(file, mmap)
        if kind == "time_steps":
            return read_time_steps(file, record, mmap)
    return Dataset(path)


def verify(path: Path) -> None:
    """Check in bounded memory what `load(path, mmap=True)` leaves unchecked."""
    with container.reading(path) as (file, preamble):
        for stored in stored_arrays(container.first_record(file, preamble).content):
            stored.verify(file)
