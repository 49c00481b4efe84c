"""Finding the arrays of an HDF5 file that may be damaged or hostile."""

from __future__ import annotations

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from trajkit._util.extras import require
from trajkit._util.files import Path
from trajkit.data._shared import columns
from trajkit.io._container import FormatError

if TYPE_CHECKING:
    import h5py

HDF5_START = b"\x89HDF"
# What h5py and zipfile raise on bad content.
_UNREADABLE = (
    *(ValueError, TypeError, KeyError, OSError, EOFError, RuntimeError, OverflowError),
    *(zipfile.BadZipFile, zlib.error),
)


def first_bytes(path: Path) -> bytes:
    """The four bytes that say what a file is. A folder or a pipe has none."""
    if not os.path.exists(path):
        raise FileNotFoundError(f"No such file: {path}")
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(4)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn whatever bad content makes the body raise into a FormatError that names the file."""
    try:
        yield
    except _UNREADABLE as error:
        raise FormatError(f"Cannot read {path}: {error!s:.600}") from None


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """The open file, with `naming` around the body."""
    start = first_bytes(path)
    with naming(path):
        if start != HDF5_START:
            raise ValueError("it is not an HDF5 file")
        with require("h5py", "hdf5").File(path, "r") as file:
            yield file


def member(group: h5py.Group, name: str) -> h5py.Group | h5py.Dataset:
    """A group or a dataset of this file. Data in other files is refused."""
    import h5py

    where = f"{group.name.rstrip('/')}/{name}"
    if not isinstance(group.get(name, getlink=True), h5py.ExternalLink):
        try:
            found = group[name]
        except (KeyError, RuntimeError) as error:
            raise ValueError(f"{where:.100} is damaged, or is a broken link: {error}") from None
        is_elsewhere = isinstance(found, h5py.Dataset) and (found.external or found.is_virtual)
        if found.id.fileno == group.id.fileno and not is_elsewhere:
            return found
    raise ValueError(
        f"{where:.100} is stored in another file, which is not read. Copy the data into one "
        "file, as `h5repack --merge` does."
    )


def datasets_in(group: h5py.Group, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    """Nested dicts of a group's datasets, less those with no shape. No data is read."""
    import h5py

    seen = {group.id}

    def walk(group: h5py.Group, skip: tuple[str, ...], depth: int) -> dict[str, Any]:
        if depth > columns.MAX_DEPTH:
            raise ValueError(f"groups must be nested at most {columns.MAX_DEPTH} deep")
        tree = {}
        for name in group:
            found = None if name in skip else member(group, name)
            if isinstance(found, h5py.Group):
                if found.id in seen:  # a few such links make a tree of any size
                    raise ValueError(f"the group {found.name:.100} is linked more than once")
                seen.add(found.id)
                tree[name] = walk(found, (), depth + 1)
            elif isinstance(found, h5py.Dataset) and found.shape is not None:
                tree[name] = found
        return tree

    return walk(group, skip, 0)


def check_written(dataset: h5py.Dataset) -> None:
    """HDF5 reads zeros where a recorder made room and wrote nothing."""
    if dataset.chunks:
        needed = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks))
        is_whole = dataset.id.get_num_chunks() >= needed
    else:
        is_whole = 0 in dataset.shape or dataset.id.get_storage_size()
    if not is_whole:
        raise ValueError(
            f"{dataset.name} declares the shape {dataset.shape}, but not all of it was written"
        )


def group_in(parent: h5py.Group, name: str) -> h5py.Group | None:
    found = member(parent, name) if name in parent else None
    return found if isinstance(found, Mapping) else None
