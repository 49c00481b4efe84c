"""save and load."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterable, Mapping
from types import UnionType
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from trajkit._util.files import Path
from trajkit.data import TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import FrozenDict
from trajkit.io import _container as container
from trajkit.io._arrays import map_file
from trajkit.io._batches import StoredBatch, batch_record, read_spec, read_time_steps
from trajkit.io._dataset import Dataset
from trajkit.io._episodes import Episodes
from trajkit.io._records import NewRecord, StoredRecord, read_tree, stored_arrays

if TYPE_CHECKING:
    from trajkit.replay import ReplayBuffer

Agent = TypeVar("Agent", bound=Hashable)

_HINTS: tuple[tuple[type | UnionType, str], ...] = (
    (str | os.PathLike, " The order is save(batch, path)."),
    (list | tuple, " Join batches with concatenate, or append them to a Dataset."),
    (Dataset, " A dataset is a file already: copy that."),
    (Episodes, " Save episodes[:], or append each of them to a Dataset."),
)


def save(
    batch: TrajectoryBatch | TimeStepBatch | ReplayBuffer | Mapping[Agent, TrajectoryBatch],
    path: Path,
) -> None:
    """Write a batch, a replay buffer or a mapping of agents' batches to one file, atomically.

    Missing directories are made, and no suffix is added. If saving fails, a file that was at
    `path` is unchanged. A value that the format cannot hold raises ValueError, naming its key.

    A subclass of a batch, a buffer or a space loads as its base. Gymnasium's spaces load as such,
    others as akro's, and a custom space of strings as a Text space; none keeps its seed. A buffer
    is copied while it is written, in its directory if it has one, and its Hindsight is left out.
    """
    if isinstance(batch, TrajectoryBatch | TimeStepBatch):
        container.replace_file(path, batch_record(batch))
        return
    if isinstance(batch, Mapping):
        container.replace_file(path, *_agent_records(batch))
        return
    from trajkit.io._replay import ReplayBuffer, buffer_record

    if not isinstance(batch, ReplayBuffer):
        hint = next((hint for kinds, hint in _HINTS if isinstance(batch, kinds)), "")
        raise TypeError(
            "Expected a TrajectoryBatch, a TimeStepBatch, a replay buffer or a mapping of agents, "
            f"but got a {type(batch).__name__}.{hint}"
        )
    container.replace_file(path, buffer_record(batch))


def load(
    path: Path, mmap: bool = False, *, device: object = None, directory: Path | None = None
) -> TrajectoryBatch | TimeStepBatch | ReplayBuffer | Dataset | Mapping[Hashable, TrajectoryBatch]:
    """Read what `save` wrote. Nothing is unpickled or run. A dataset gives a read-only Dataset.

    A truncated, damaged, foreign or newer file raises FormatError, which says which it is.
    The result's class depends on the file, so typed code narrows it with `isinstance`.

    Args:
        path: The file.
        mmap: Memory-map a batch's observations, actions and infos, so that they are read only when
            used. Their checksums are then not verified. You may `save` over the file, but must not
            truncate it. A replay buffer is always verified and copied; for one, `mmap` avoids a
            second copy in memory while it loads.
        device: Load a replay buffer onto this torch device.
        directory: Load a replay buffer into files in this directory. Implies `mmap`, and takes
            about 150 bytes of memory a step.
    """
    has_place = device is not None or directory is not None
    if has_place:
        from trajkit.replay._shared import choose_place

        choose_place(device, directory)  # so that a bad argument is not reported as a damaged file
    with container.reading(path) as (file, preamble):
        record = container.first_record(file, preamble)
        kind = record.summary["kind"]
        if kind == "replay":
            from trajkit.io._replay import build_buffer

            state = _buffer_state(file, record, mmap or directory is not None)
            return build_buffer(path, read_spec(file, record), state, device, directory)
        if kind != "dataset" and not has_place:
            return _read_batches(file, preamble, record, mmap)
    if has_place:
        raise ValueError(
            f"device and directory are for replay buffers, but {path} holds a "
            f"{container.KINDS[kind]}"
        )
    return Dataset(path)


def _read_batches(
    file: BinaryIO, preamble: container.Preamble, first: StoredRecord, mapped: bool
) -> TrajectoryBatch | TimeStepBatch | Mapping[Hashable, TrajectoryBatch]:
    def read(record: StoredRecord) -> TrajectoryBatch:
        return StoredBatch(file, record, read_spec(file, record)).read(file, mapped)

    if first.summary["kind"] == "time_steps":
        return read_time_steps(file, first, mapped)
    if first.summary["kind"] == "batch":
        return read(first)
    batches = map(read, container.records_from(file, preamble, first.stop))
    return FrozenDict(zip(first.content["agents"], batches, strict=True))


def save_dataset(batches: Iterable[TrajectoryBatch], path: Path) -> None:
    """Write batches of the same spaces as a Dataset, atomically, holding one at a time."""
    is_first = itertools.chain([True], itertools.repeat(False))
    # A generator would keep each batch while the next is made.
    records = map(lambda batch, first: batch_record(batch, with_spaces=first), batches, is_first)
    container.replace_with_dataset(path, records)


def verify(path: Path) -> None:
    """Check in bounded memory what `load(path, mmap=True)` leaves unchecked."""
    with container.reading(path) as (file, preamble):
        first = container.first_record(file, preamble)
        _verify(file, first)
        if first.summary["kind"] == "agents":
            for record in container.records_from(file, preamble, first.stop):
                _verify(file, record)


def map_buffer_state(path: Path) -> dict[str, Any]:
    """A saved replay buffer's `_contents()`, mapped. Only its checksums are checked."""
    with container.reading(path) as (file, preamble):
        return _buffer_state(file, container.first_record(file, preamble), True)


def _agent_records(batches: Mapping[Agent, TrajectoryBatch]) -> list[NewRecord]:
    """A record of the agents' names, and then one of each one's batch."""
    records = [NewRecord({"kind": "agents"}, {"agents": list(batches)}, version=2)]
    for agent, batch in batches.items():
        if not isinstance(batch, TrajectoryBatch):
            raise TypeError(
                "A mapping must have a TrajectoryBatch for each agent, but got a "
                f"{type(batch).__name__} under the key {agent!r}"
            )
        try:
            records.append(batch_record(batch))
        except ValueError as error:
            raise ValueError(f"In the batch of {agent!r}: {error}") from None
    return records


def _buffer_state(file: BinaryIO, record: StoredRecord, mapped: bool) -> dict[str, Any]:
    if mapped:
        _verify(file, record)  # a buffer copies all of it, so it is all read anyway
    return read_tree(file, record.content["buffer"], mapping=map_file(file) if mapped else None)


def _verify(file: BinaryIO, record: StoredRecord) -> None:
    for stored in stored_arrays(record.content):
        stored.verify(file)
