"""The rows of a LeRobot dataset's parquet files, as arrays."""

import math
import pathlib
from collections.abc import Container

import numpy as np
import pyarrow as pa

from trajkit.data._shared import Columns, stack_values
from trajkit.io._demonstrations import check_memory
from trajkit.io._lerobot.folder import Feature, ListedEpisode, open_parquet

_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


class DataFile:
    """A file of `n_rows` rows, whose `skipped` columns are not read. Use it inside `reading`."""

    def __init__(self, path: pathlib.Path, n_rows: int, skipped: Container[str]) -> None:
        self.path, self._file = path, open_parquet(path)
        metadata = self._file.metadata
        self._groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self._edges = np.cumsum([0, *(group.num_rows for group in self._groups)])
        if self._edges[-1] != n_rows:
            raise ValueError(f"it has {self._edges[-1]} rows, but the metadata counts {n_rows}")
        self._names = [name for name in self._file.schema_arrow.names if name not in skipped]
        self._numbers: np.ndarray | None = None
        self._loaded: tuple[range, pa.Table] = range(0), None  # a group may hold many episodes

    def read(self, episode: ListedEpisode) -> pa.Table:
        if self._numbers is None:
            self._numbers = numbers(self._file.read(["episode_index"]), "episode_index").ravel()
        rows = np.flatnonzero(self._numbers == episode.number)
        if len(rows) != episode.length:
            raise ValueError(
                f"it has {len(rows)} rows of episode {episode.number}, but the metadata counts "
                f"{episode.length}"
            )
        first, last = self._edges.searchsorted(rows[[0, -1]], "right") - 1
        if (groups := range(first, last + 1)) != self._loaded[0]:
            self._check_memory(groups)
            self._loaded = (
                groups,
                self._file.read_row_groups(groups, self._names, use_threads=False),
            )
        table = self._loaded[1].slice(rows[0] - self._edges[first], len(rows))
        order = numbers(table, "frame_index").ravel() if "frame_index" in self._names else rows
        if (np.diff(rows) != 1).any() or (np.diff(order) <= 0).any():
            raise ValueError(f"the rows of episode {episode.number} are not in order")
        return table

    def _check_memory(self, groups: range) -> None:
        """Compression can hide any number of values in a small file."""
        parts = [
            self._groups[group].column(index)
            for group in groups
            for index in range(self._groups[group].num_columns)
        ]
        size = sum(
            max(part.total_uncompressed_size, part.num_values)
            for part in parts
            if part.path_in_schema.removesuffix(".bytes") in self._names
            or not part.path_in_schema.endswith(".bytes")
        )
        check_memory(size, f"A row group of {self.path}", "Leave out images with cameras.")


def numbers(table: pa.Table, name: str, feature: Feature | None = None) -> np.ndarray:
    """A column as `[T, ...]`, in the feature's shape and dtype if it is given."""
    if name not in table.column_names:
        raise KeyError(name)
    values, shape = table[name].combine_chunks(), [table.num_rows]
    if isinstance(values, pa.ExtensionArray):  # once Hugging Face's `datasets` has been imported
        values = values.storage
    while isinstance(values, _LISTS) and not values.null_count:
        sizes = values.value_lengths().to_numpy()
        if sizes.min() != sizes.max():
            raise ValueError(
                f"the rows of {name!r} have from {sizes.min()} to {sizes.max()} values"
            )
        shape.append(int(sizes[0]))
        values = values.flatten()
    if values.null_count:
        raise ValueError(f"{name!r} has missing values")
    array = values.to_numpy(zero_copy_only=False).reshape(shape)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} holds {values.type}, but should hold numbers")
    if feature is None:
        return array
    if math.prod(shape[1:]) != math.prod(feature.shape):
        raise ValueError(
            f"{name!r} has the shape {shape[1:]}, but the metadata says {list(feature.shape)}"
        )
    with np.errstate(invalid="ignore"):
        cast = array.astype(feature.dtype)
    if cast.dtype.kind != "f" and (cast != array).any():
        raise ValueError(f"{name!r} holds {array.dtype}, but the metadata says {feature.dtype}")
    return cast.reshape(-1, *feature.shape)


def any_values(table: pa.Table, name: str) -> Columns:
    """A column of any type, with `[T]` in place of `[T, 1]`."""
    try:
        array = numbers(table, name)
    except ValueError:
        return stack_values(table[name].to_pylist())
    return array.reshape(-1).copy() if array.shape[1:] == (1,) else array.copy()
