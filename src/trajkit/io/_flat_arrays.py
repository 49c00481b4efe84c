"""Flat arrays in a mapping, an .npz file or an HDF5 file: found first, and read only if needed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from trajkit._util.files import Path
from trajkit.data._shared import columns
from trajkit.io import _hdf5

if TYPE_CHECKING:
    import h5py

_ZIP_START = b"PK\x03\x04"
_METADATA = "metadata"  # D4RL's group for the policy that made the data

UnreadArrays: TypeAlias = dict[str, "UnreadArray | UnreadArrays"]


@dataclasses.dataclass
class UnreadArray:
    """An array that has only been found.

    Attributes:
        fill: Writes it into an array of its shape, and yields the bytes of each part that is done.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Callable[[np.ndarray], Iterator[int]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        sum(self.fill(array))
        return array

    @classmethod
    def of(cls, value: object) -> UnreadArray:
        array = columns.as_array(value)

        def fill(target: np.ndarray) -> Iterator[int]:
            target[...] = array
            yield array.nbytes

        return cls(array.shape, array.dtype, fill)

    @classmethod
    def joined(cls, *parts: UnreadArray) -> UnreadArray:
        """End to end."""
        if len(forms := {(part.shape[1:], part.dtype, len(part.shape)) for part in parts}) > 1:
            raise ValueError(f"the episodes' arrays differ in shape or dtype: {forms}")

        def fill(target: np.ndarray) -> Iterator[int]:
            for part in parts:
                yield from part.fill(target[: part.shape[0]])
                target = target[part.shape[0] :]

        rows = sum(sum(part.shape[:1]) for part in parts)
        return cls((rows, *parts[0].shape[1:]), parts[0].dtype, fill)


def has_arrays(path: Path) -> bool:
    """Whether it begins as an .npz or HDF5 file does."""
    return _hdf5.first_bytes(path) in (_ZIP_START, _hdf5.HDF5_START)


@contextlib.contextmanager
def open_arrays(source: Mapping[str, object] | Path) -> Iterator[UnreadArrays]:
    """Nested dicts of UnreadArrays. A name such as `infos/qpos` is a path.

    For a file, errors in the body name it.
    """
    if isinstance(source, Mapping):
        yield _nested(source, lambda key: source[key])
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(
            "arrays must be a mapping of arrays, or the path of an .npz or .hdf5 file, but got a "
            f"{type(source).__name__}"
        )
    elif (start := _hdf5.first_bytes(source)) == _hdf5.HDF5_START:
        with _hdf5.open_hdf5(source) as file:
            datasets = _hdf5.datasets_in(file, skip=(_METADATA,))
            for _, dataset in columns.leaves(datasets.get("observations", {})):
                _hdf5.check_written(dataset)
            yield columns.map_leaves(_in_hdf5, datasets)
    elif start == _ZIP_START:
        with _hdf5.naming(source), zipfile.ZipFile(source) as archive:
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            yield _nested(names, functools.partial(_in_npz, archive))
    else:
        raise ValueError(
            f"Cannot read {source}: it is not an .npz or HDF5 file. Pickles are not read."
        )


def _nested(keys: Iterable[Any], get: Callable[[Any], object], depth: int = 0) -> UnreadArrays:
    tree: dict[Any, Any] = {}
    for key in keys:
        *parents, name = key.split("/") if isinstance(key, str) else [key]
        if not depth and (parents or [name])[0] == _METADATA:
            continue
        if depth + len(parents) > columns.MAX_DEPTH:
            raise ValueError(f"arrays must be nested at most {columns.MAX_DEPTH} deep")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
            if not isinstance(branch, dict):
                raise ValueError(f"{parent!r} is both an array and a group of arrays")
        try:
            value = get(key)
            if isinstance(value, Mapping):
                branch[name] = _nested(value, value.__getitem__, depth + len(parents) + 1)
            else:
                branch[name] = value if isinstance(value, UnreadArray) else UnreadArray.of(value)
        except (ValueError, KeyError) as error:
            raise ValueError(f"{key!r} cannot be read as an array: {error}") from None
    return tree


def _in_hdf5(dataset: h5py.Dataset) -> UnreadArray:
    def fill(target: np.ndarray) -> Iterator[int]:
        if not (dataset.shape and dataset.size and dataset.dtype.kind in "biuf"):
            target[...] = dataset[()]
            yield target.nbytes
            return
        # Whole chunks, or each would be decompressed many times.
        step, chunk = next(columns.chunks(len(target), target)).stop, (dataset.chunks or (1,))[0]
        step += -step % chunk
        for start in range(0, len(target), step):
            dataset.read_direct(part := target[start : start + step], np.s_[start : start + step])
            yield part.nbytes

    return UnreadArray(dataset.shape, dataset.dtype, fill)


def _in_npz(archive: zipfile.ZipFile, name: str) -> UnreadArray:
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as file:
        shape, is_fortran, dtype = _read_header(file)
        start = file.tell()
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are not read")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != entry.file_size - start:
        raise ValueError(f"its {entry.file_size - start} bytes are not of the shape {shape}")

    def fill(target: np.ndarray) -> Iterator[int]:
        rows = np.atleast_1d(target.T if is_fortran else target)
        with archive.open(entry) as file:
            file.read(start)
            for block in columns.chunks(len(rows) if rows.nbytes else 0, rows):
                part = rows[block]
                part[...] = np.frombuffer(file.read(part.nbytes), dtype).reshape(part.shape)
                yield part.nbytes

    return UnreadArray(shape, dtype, fill)


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
    except Exception as error:  # numpy parses it as Python, which can raise nearly anything
        raise ValueError(f"its header is damaged: {error!r:.200}") from None
