"""Nested columns: arrays that share a leading axis, alone or in dicts and tuples.

This module has their types, and the functions that walk their structure. A *leaf* is one array.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

Columns: TypeAlias = np.ndarray | Mapping[Any, "Columns"] | tuple["Columns", ...]
"""An array, or a dict or tuple of Columns."""

InfoColumns: TypeAlias = dict[Any, Columns]
"""Infos with a column for each key."""

InfoMapping: TypeAlias = Mapping[Any, Columns]
"""InfoColumns as an argument that is only read, so that a `dict[str, np.ndarray]` fits too."""

ColumnsLike: TypeAlias = ArrayLike | Mapping[Any, "ColumnsLike"] | Sequence["ColumnsLike"]
"""What the validator turns into Columns: also tensors, lists of numbers and lists of samples."""

BatchIndex: TypeAlias = int | np.integer | slice | np.ndarray | list[int] | list[bool] | range
"""What chooses trajectories from a batch."""

Info: TypeAlias = Mapping[Any, object]
"""One step's info, as an env or a policy gives it."""

ColumnsT = TypeVar("ColumnsT", np.ndarray, dict[str, np.ndarray], InfoColumns, Columns)
"""For functions that keep the structure: an array gives an array, and a dict gives a dict."""

Rows: TypeAlias = slice | np.ndarray | list[int] | tuple[np.ndarray | slice | int, ...]
"""An index that chooses several rows."""

KeyPath: TypeAlias = tuple[Hashable, ...]
"""The dict keys and tuple positions that lead to a leaf."""

MAX_DEPTH = 32
_CHUNK_BYTES = 16 << 20


@overload
def map_leaves(
    function: Callable[..., np.ndarray], columns: ColumnsT, *others: object
) -> ColumnsT: ...
@overload
def map_leaves(function: Callable[..., object], columns: object, *others: object) -> Any: ...
def map_leaves(function: Callable[..., object], columns: object, *others: Any) -> object:
    """Apply `function` to each leaf, with the matching leaves of `others`. Gives plain dicts.

    Leaves need not be arrays: tensors, spaces and single samples nest in the same way.
    """
    if isinstance(columns, dict):
        return {
            key: map_leaves(function, value, *[other[key] for other in others])
            for key, value in columns.items()
        }
    if isinstance(columns, tuple):
        return tuple([map_leaves(function, *group) for group in zip(columns, *others)])
    return function(columns, *others)


@overload
def leaves(columns: Columns, path: KeyPath = ()) -> Iterator[tuple[KeyPath, np.ndarray]]: ...
@overload
def leaves(columns: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]: ...
def leaves(columns: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Each leaf with its path of keys and positions."""
    if isinstance(columns, dict | tuple):
        for key, value in columns.items() if isinstance(columns, dict) else enumerate(columns):
            yield from leaves(value, (*path, key))
    else:
        yield path, columns


def path_name(field: str, path: Sequence[Hashable]) -> str:
    """As a user would index it: `env_infos['task']['goal']`."""
    return field + "".join(f"[{key!r}]" for key in path)


def n_rows(columns: Columns) -> int:
    """The length of the leading axis."""
    if type(columns) is np.ndarray:
        return len(columns)
    for _, leaf in leaves(columns):
        return len(leaf)
    raise ValueError("Expected at least one array, but got an empty dict or tuple")


def n_bytes(columns: object) -> int:
    """The size of the leaves that have one."""
    return sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves(columns))


def row_bytes(columns: Columns) -> int:
    """The size of one row."""
    return sum(leaf.itemsize * math.prod(leaf.shape[1:]) for _, leaf in leaves(columns))


def chunks(count: int, rows: Columns | int) -> Iterator[slice]:
    """Slices of a few megabytes that cover `count` rows: like these, or of so many bytes each."""
    size = max(1, _CHUNK_BYTES // max(rows if isinstance(rows, int) else row_bytes(rows), 64))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def describe(columns: Columns) -> str:
    """The structure and the shape of one row, for messages."""
    return str(map_leaves(lambda leaf: list(np.shape(leaf)[1:]), columns))
