"""Choosing, writing and joining the rows of nested columns.

Inside trajkit, a torch tensor may stand where an array would. These functions leave it on its
device. Callers import this module as `columns`, so it also passes on the functions of `_nested`,
`_moves`, `_comparing` and `_frozen`.
"""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from trajkit.data import _tensors as tensors
from trajkit.data._comparing import are_same_arrays, equal, equal_rows
from trajkit.data._frozen import EMPTY, FrozenDict, freeze, without_views
from trajkit.data._moves import (
    as_array,
    clone,
    copy_arrays,
    device_of,
    fetch,
    has_tensors,
    placeholders,
    snapshot,
    to_device,
)
from trajkit.data._nested import (
    MAX_DEPTH,
    Columns,
    ColumnsT,
    InfoColumns,
    Rows,
    chunks,
    describe,
    leaves,
    map_leaves,
    n_bytes,
    n_rows,
    path_name,
    row_bytes,
)
from trajkit.data._tensors import is_tensor
from trajkit.data._text import needs_objects

__all__ = [
    "EMPTY",
    "MAX_DEPTH",
    "FrozenDict",
    "are_same_arrays",
    "as_array",
    "chunks",
    "clone",
    "concatenate",
    "copy_arrays",
    "describe",
    "device_of",
    "equal",
    "equal_rows",
    "fetch",
    "freeze",
    "has_tensors",
    "leaves",
    "map_leaves",
    "n_bytes",
    "n_rows",
    "path_name",
    "placeholders",
    "put",
    "ranges",
    "row_bytes",
    "slices",
    "snapshot",
    "take",
    "to_device",
    "without_views",
    "zeros",
]


@overload
def take(columns: ColumnsT, rows: Rows) -> ColumnsT: ...
@overload
def take(columns: Columns, rows: int | np.integer) -> Any: ...
def take(columns: Columns, rows: Any) -> object:
    """Copies of the rows in an index array; views for a slice; one row for an int."""
    by_position = type(rows) is np.ndarray and rows.dtype.kind != "b"
    if type(columns) is np.ndarray:
        return columns.take(rows, 0) if by_position else columns[rows]
    if isinstance(columns, dict):  # a flat dict of arrays, quickly
        taken = {}
        for key, leaf in columns.items():
            if type(leaf) is not np.ndarray:
                break
            taken[key] = leaf.take(rows, 0) if by_position else leaf[rows]
        else:
            return taken
    if has_tensors(columns):
        return _take_from_tensors(columns, rows)
    if by_position:
        return map_leaves(lambda leaf: leaf.take(rows, 0), columns)
    return map_leaves(lambda leaf: leaf[rows], columns)


def _take_from_tensors(columns: Columns, rows: Any) -> object:
    # index_select is several times as fast as indexing on a CPU, but takes no negative rows.
    is_plain = isinstance(rows, np.ndarray) and rows.dtype.kind != "b" and rows.min(initial=0) >= 0
    uploaded = {}

    def take_leaf(leaf: Any) -> object:
        if not is_tensor(leaf):
            return take(leaf, as_array(rows) if is_tensor(rows) else rows)
        if leaf.device not in uploaded:
            uploaded[leaf.device] = tensors.index_on(rows, leaf.device)
        index, source = uploaded[leaf.device], tensors.indexable(leaf)
        if is_plain and rows.ndim == 1:
            taken = source.index_select(0, index)
        elif is_plain:
            taken = source.index_select(0, index.reshape(-1)).reshape(rows.shape + leaf.shape[1:])
        else:
            taken = source[index]
        return taken if source is leaf else taken.view(leaf.dtype)

    return map_leaves(take_leaf, columns)


@overload
def zeros(columns: np.ndarray, count: int) -> np.ndarray: ...
@overload
def zeros(columns: ColumnsT, count: int) -> ColumnsT: ...
def zeros(columns: Any, count: int) -> Columns:
    """`count` blank rows of the same shapes and dtypes: 0, False, "" or None."""
    if not isinstance(columns, np.ndarray):
        if isinstance(columns, dict | tuple):
            return map_leaves(lambda leaf: zeros(leaf, count), columns)
        return columns.new_zeros((count, *columns.shape[1:]))
    make = np.empty if columns.dtype.kind == "O" else np.zeros
    return make((count, *columns.shape[1:]), columns.dtype)


@overload
def put(columns: np.ndarray, rows: Rows | int, values: Columns) -> np.ndarray: ...
@overload
def put(columns: ColumnsT, rows: Rows | int, values: Columns) -> ColumnsT: ...
def put(columns: Columns, rows: Rows | int, values: Any) -> object:
    """Write `values`, of the same structure, into `rows`.

    Use the result: a leaf whose dtype cannot hold the values is replaced by a wider copy.
    """
    if not isinstance(columns, np.ndarray):
        if is_tensor(columns):
            return tensors.put(columns, rows, values)
        return map_leaves(lambda leaf, new: put(leaf, rows, new), columns, values)
    if columns.dtype != values.dtype:
        values = as_array(values)
        is_wider_text = columns.dtype.kind in "US" and values.itemsize > columns.itemsize
        if is_wider_text and needs_objects([columns, values]):
            columns = columns.astype(object)
        columns = columns.astype(np.result_type(columns, values), copy=False)
    columns[rows] = values
    return columns


@overload
def slices(columns: ColumnsT, bounds: Sequence[slice] | int) -> Sequence[ColumnsT]: ...
@overload
def slices(columns: None, bounds: Sequence[slice] | int) -> Sequence[None]: ...
def slices(columns: Any, bounds: Sequence[slice] | int) -> Sequence[Columns | None]:
    """A view of frozen `columns` for each slice or, given their row count, for each row.

    It walks the structure once, which is faster than a `take` for each view.
    """
    if columns is not None and not isinstance(columns, dict | tuple):
        if isinstance(bounds, int):
            return list(columns[:, None])
        return [columns[rows] for rows in bounds]
    count = bounds if isinstance(bounds, int) else len(bounds)
    if not columns:
        return [columns] * count
    if isinstance(columns, dict):
        parts: list[InfoColumns] = [FrozenDict() for _ in range(count)]
        fill = dict.__setitem__
        for key, value in columns.items():
            for part, view in zip(parts, slices(value, bounds)):
                fill(part, key, view)
        return parts
    return list(zip(*[slices(value, bounds) for value in columns]))


@overload
def concatenate(parts: Sequence[np.ndarray], name: str = ...) -> np.ndarray: ...
@overload
def concatenate(parts: Sequence[ColumnsT], name: str = ...) -> ColumnsT: ...
def concatenate(parts: Sequence[Any], name: str = "columns") -> Columns:
    """Join parts of one structure along the leading axis. dtypes promote.

    A leaf of the result is where that of the first part is.
    """
    first = parts[0]
    try:
        if isinstance(first, np.ndarray):
            if first.dtype.kind in "US" and needs_objects(parts):
                return np.concatenate(parts, dtype=object)
            try:
                return np.concatenate(parts)
            except (TypeError, RuntimeError):  # a later part is a tensor that numpy cannot read
                return np.concatenate(fetch(tuple(parts)))
        if is_tensor(first):
            return tensors.concatenate(parts)
        if len(set(map(len, parts))) > 1 or np.ndarray in map(type, parts):
            raise ValueError("their entries differ")
        keys = first if isinstance(first, dict) else range(len(first))
        joined = {key: concatenate([part[key] for part in parts], name) for key in keys}
    except (ValueError, KeyError, IndexError, TypeError, AttributeError) as error:
        layouts = list(dict.fromkeys(describe(part) for part in parts))
        raise ValueError(
            f"{name} must have one structure and shape throughout, but got "
            + " and ".join(layouts[:3])
        ) from error
    return joined if isinstance(first, dict) else tuple(joined.values())


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each pair, end to end."""
    lengths = lengths.astype(np.int64, copy=False)
    if not lengths.all():
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    # Each is one more than the one before, but for a jump where a range starts. With short ranges,
    # this is many times as fast as np.repeat.
    jumps, stops = starts.astype(np.int64), lengths.cumsum()
    jumps[1:] -= jumps[:-1] + lengths[:-1] - 1
    result = np.ones(stops[-1] if len(stops) else 0, np.int64)
    result[stops - lengths] = jumps
    return result.cumsum(out=result)
