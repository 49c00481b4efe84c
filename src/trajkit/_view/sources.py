"""Every kind of source behind one interface: a pass over all of it, and reading an episode."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from trajkit._util.files import Path
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import columns, logged
from trajkit.io import Dataset, Episodes, from_minari, load
from trajkit.io._shared import (
    AS_IN_FILE,
    Demonstrations,
    demonstrations_at,
    has_arrays,
    open_lerobot,
    open_minari,
    open_robomimic,
    read_flat,
    verify,
)

if TYPE_CHECKING:
    from minari import MinariDataset

Agent = TypeVar("Agent", bound=Hashable)
Batches: TypeAlias = TrajectoryBatch | Mapping[Agent, TrajectoryBatch]
Viewable: TypeAlias = (
    "Batches[Agent] | Iterable[Batches[Agent]] | Dataset | Episodes | MinariDataset | Path"
)

_PIECE_BYTES = 16 << 20
_MOST_BYTES_CHECKED = 1 << 30
_MOST_BYTES_DECODED = 256 << 20
_SMALL_SIDE = 256


@dataclasses.dataclass
class Source:
    """The trajectories of one agent.

    Attributes:
        batches: All of them, in order, for the table. They may lack what that does not need.
        read: Some of them in full, by their positions.
        is_checked: Whether `batches` are complete, and small enough to look through for bad values.
        numbers: The names of the episodes, if those are not their positions.
        notes: What the page must say about it.
    """

    batches: Iterable[TrajectoryBatch]
    read: Callable[[list[int]], TrajectoryBatch]
    is_checked: bool
    numbers: Sequence[int] | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Sources:
    """A title, and each agent's source. Single-agent data is under the name None."""

    title: str
    by_agent: dict[Hashable, Source]


def open_sources(source: Viewable[Agent], episodes: list[int] | None) -> Sources:
    """`episodes` are those that will be shown."""
    if isinstance(source, str | os.PathLike):
        return Sources(title_of(source), _at_path(source, episodes))
    return Sources(title_of(source.path) if isinstance(source, Dataset) else "", _of_object(source))


def title_of(path: Path) -> str:
    """Only its last part, since pages are passed around."""
    return os.path.basename(os.path.abspath(path))


def is_minari(path: Path) -> bool:
    """Whether it is the folder of a Minari dataset, or the id of a local one."""
    root = os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")
    folder = path if os.path.exists(path) else os.path.join(root, path)
    return os.path.isfile(os.path.join(folder, "data", "metadata.json"))


def is_foreign(path: Path) -> bool:
    """Whether it is for the readers of LeRobot, robomimic or flat arrays."""
    return not is_minari(path) and (os.path.isdir(path) or has_arrays(path))


def of_demonstrations(
    opener: functools.partial[Demonstrations], episodes: list[int] | None
) -> Source:
    """`opener` takes `episodes`, `cameras` and `image_size`. Only the shown frames are decoded."""
    notes = []
    try:
        listed = _without_frames(opener, None)
    except ValueError:  # as where only some episodes were downloaded
        if episodes is None:
            raise
        try:
            listed = _without_frames(opener, sorted(set(episodes)))
        except IndexError as absent:
            raise ValueError(absent) from None
        notes.append("Only the chosen episodes are listed, since not all could be opened.")

    def read(positions: list[int]) -> TrajectoryBatch:
        own = functools.partial(opener, episodes=[listed.numbers[each] for each in positions])
        try:
            chosen = own()
        except ValueError:  # as where some videos were not downloaded
            if opener.keywords.get("cameras") is not None or not listed.all_cameras:
                raise
            usable = [name for name in listed.all_cameras if _opens(own, name)]
            own = functools.partial(own, cameras=usable)
            chosen = own()
            lost = ", ".join(name for name in listed.all_cameras if name not in usable)
            notes.append(f"Cameras are left out where their files are missing or not RGB: {lost}.")
        if chosen.frame_sizes and sum(chosen.lengths) * chosen.step_bytes > _MOST_BYTES_DECODED:
            size = max(chosen.frame_sizes, key=math.prod)
            scale = min(1, _SMALL_SIDE / max(size))
            chosen = own(image_size=[max(1, round(side * scale)) for side in size])
            notes.append("Frames were shrunk as they were decoded.")
        return _joined(list(chosen))

    return Source(listed, read, True, listed.numbers, notes)


def of_flat_arrays(path: Path, layout: str | None, limit: int | None) -> Source:
    _, batch, doubts = read_flat(path, layout, limit, tempfile.gettempdir())
    return dataclasses.replace(_of_batches([batch]), notes=doubts)


def _of_batches(batches: Sequence[TrajectoryBatch]) -> Source:
    """Those that are in memory, on a device, or mapped."""
    leaves = (leaf for each in batches for _, leaf in columns.leaves(each._stored_fields()))
    size = sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
    read = functools.partial(_gather, batches.__getitem__, list(map(len, batches)))
    return Source(batches, read, size <= _MOST_BYTES_CHECKED)


def _at_path(path: Path, episodes: list[int] | None) -> dict[Hashable, Source]:
    if is_minari(path):
        return {None: _of_minari(open_minari(path))}
    if not is_foreign(path):
        content = load(path, mmap=True)
        if not isinstance(content, Dataset):
            verify(path)
        if not isinstance(content, TrajectoryBatch | Dataset | Mapping):
            raise ValueError(
                f"{path} holds a {type(content).__name__}, which has steps but no episodes. "
                "`trajkit inspect` describes it."
            )
        return _of_object(content)
    if layout := demonstrations_at(path):
        opener = functools.partial(
            open_lerobot if layout == "lerobot" else open_robomimic, path, ending=AS_IN_FILE
        )
        return {None: of_demonstrations(opener, episodes)}
    return {None: of_flat_arrays(path, None, None)}


def _of_object(source: object) -> dict[Hashable, Source]:
    if isinstance(source, Dataset | Episodes):
        return {None: _of_dataset(source)}
    if "minari" in sys.modules and isinstance(source, sys.modules["minari"].MinariDataset):
        return {None: _of_minari(source)}
    if hasattr(source, "collect"):  # iterating over it would never end
        raise TypeError("A Collector has no end. Give its batches, as in collector.collect().")
    is_one = isinstance(source, TrajectoryBatch | Mapping)
    by_agent: dict[Hashable, list[TrajectoryBatch]] = {}
    for part in source if isinstance(source, Iterable) and not is_one else [source]:
        for agent, batch in part.items() if isinstance(part, Mapping) else [(None, part)]:
            if not isinstance(batch, TrajectoryBatch):
                raise TypeError(
                    "Expected a TrajectoryBatch, a mapping of agents' batches, a list of either, a "
                    f"dataset or a path, but got a {type(batch).__name__}"
                )
            by_agent.setdefault(agent, []).append(batch)
    return {agent: _of_batches(batches) for agent, batches in by_agent.items()}


def _of_dataset(dataset: Dataset | Episodes) -> Source:
    parts, read = dataset._parts(), dataset.__getitem__
    is_small = sum(size for _, size in parts) <= _MOST_BYTES_CHECKED
    if isinstance(dataset, Dataset) and not is_small:
        return Source(dataset._outlines((*logged.STEP_KEYS, "episode")), read, False)
    sizes = np.repeat([size / count for count, size in parts], [count for count, _ in parts])
    starts = np.unique(sizes.cumsum() // _PIECE_BYTES, return_index=True)[1].tolist()
    return Source(map(read, map(slice, starts, [*starts[1:], None])), read, is_small)


def _of_minari(dataset: MinariDataset) -> Source:
    """In pieces, since an episode with an early ending is several trajectories."""
    pieces: list[range] = []
    counts: list[int] = []

    def batches() -> Iterator[TrajectoryBatch]:
        start, size = 0, 1
        while start < len(dataset):
            pieces.append(range(start, start := min(start + size, len(dataset))))
            batch = from_minari(dataset, pieces[-1])
            counts.append(len(batch))
            n_bytes = sum(leaf.nbytes for _, leaf in columns.leaves(batch.observations))
            size = max(1, min(2 * size, 64, size * _PIECE_BYTES // max(n_bytes, 1)))
            yield batch

    read = functools.partial(_gather, lambda piece: from_minari(dataset, pieces[piece]), counts)
    return Source(batches(), read, True)


def _without_frames(
    opener: Callable[..., Demonstrations], episodes: list[int] | None
) -> Demonstrations:
    try:
        return opener(episodes=episodes, cameras=[])
    except ValueError:  # cameras are all that it has; any other error comes again
        return opener(episodes=episodes, image_size=(8, 8))


def _opens(opener: Callable[..., Demonstrations], camera: str) -> bool:
    try:
        opener(cameras=[camera])
    except ValueError:
        return False
    return True


def _gather(
    part: Callable[[int], TrajectoryBatch], counts: list[int], positions: list[int]
) -> TrajectoryBatch:
    """Those trajectories of parts that have so many each."""
    starts = np.cumsum([0, *counts])
    owners = (starts.searchsorted(positions, "right") - 1).tolist()
    return _joined([part(own)[int(each - starts[own])] for own, each in zip(owners, positions)])


def _joined(batches: list[TrajectoryBatch]) -> TrajectoryBatch:
    """One alone is not copied."""
    return batches[0] if len(batches) == 1 else TrajectoryBatch.concatenate(*batches)
