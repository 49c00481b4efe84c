"""Nested columns: arrays that share a leading axis, alone or in dicts and tuples.

Inside trajkit, a torch tensor may stand where an array would. These functions leave it on its
device, except `as_array`, `snapshot` and `fetch`, whose job is to give arrays.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from trajkit.data import _tensors as tensors
from trajkit.data._tensors import Device, is_tensor
from trajkit.data._text import needs_objects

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

T = TypeVar("T")
K = TypeVar("K")
V = TypeVar("V")

MAX_DEPTH = 32


class FrozenDict(dict[K, V]):
    """A dict that refuses changes. `dict(frozen)` and `frozen.copy()` give ordinary ones."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A batch's dicts are read-only. Make a new batch, as in "
            "batch.replace(env_infos={**batch.env_infos, key: column})"
        )

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return FrozenDict, (dict(self),)


EMPTY: InfoColumns = FrozenDict()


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
        if is_plain:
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


def as_array(value: Any) -> np.ndarray:
    """An array from an array, a tensor on any device, or a list. May share its memory."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # numpy has no bfloat16.
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    array = np.asarray(value)
    # JAX's bfloat16 and 8-bit floats, which numpy takes for raw bytes.
    return (
        array.astype(np.float32)
        if array.dtype.kind == "V" and "float" in array.dtype.name
        else array
    )


@overload
def snapshot(columns: ColumnsT) -> ColumnsT: ...
@overload
def snapshot(columns: object) -> Columns: ...
def snapshot(columns: object) -> Columns:
    """A copy, as arrays, that shares no memory with `columns`, which may hold tensors or lists."""
    if type(columns) is not np.ndarray:
        if isinstance(columns, dict | tuple):
            return map_leaves(snapshot, columns)
        columns = as_array(columns)
    return copy.deepcopy(columns) if columns.dtype.hasobject else columns.copy()


@overload
def clone(columns: ColumnsT) -> ColumnsT: ...
@overload
def clone(columns: object) -> Columns: ...
def clone(columns: object) -> object:
    """As `snapshot`, but a tensor's copy is a tensor on its device."""
    return map_leaves(
        lambda leaf: leaf.detach().clone() if is_tensor(leaf) else snapshot(leaf), columns
    )


def has_tensors(columns: object) -> bool:
    """Whether any leaf is a tensor."""
    if isinstance(columns, dict):
        columns = columns.values()
    elif not isinstance(columns, tuple):
        return type(columns) is not np.ndarray and is_tensor(columns)
    for child in columns:  # noqa: SIM110  # any() takes twice as long
        if type(child) is not np.ndarray and has_tensors(child):
            return True
    return False


def device_of(columns: object) -> Device | None:
    """Where the first tensor is. None if there is none."""
    return next((leaf.device for _, leaf in leaves(columns) if is_tensor(leaf)), None)


def to_device(columns: T, device: Device) -> T:
    """With tensors on `device` for all numeric leaves. Those that are there are not copied."""
    return map_leaves(lambda leaf: tensors.move(leaf, device), columns)


def fetch(columns: T) -> T:
    """With an array in place of each tensor. That of a CPU tensor shares its memory."""
    return map_leaves(lambda leaf: as_array(leaf) if is_tensor(leaf) else leaf, columns)


def placeholders(columns: T) -> T:
    """For checks of shapes and dtypes: each tensor as an array of zeros that takes no memory."""

    def placeholder(leaf: Any) -> object:
        if not is_tensor(leaf):
            return leaf
        return np.broadcast_to(np.zeros((), tensors.numpy_dtype(leaf)), leaf.shape)

    return map_leaves(placeholder, columns)


def copy_arrays(value: T) -> T:
    """Copy the arrays in a field, and leave whatever else is there for the validator."""
    return map_leaves(
        lambda leaf: snapshot(leaf) if hasattr(leaf, "__array__") else leaf,
        value,
    )


@overload
def freeze(columns: ColumnsT) -> ColumnsT: ...
@overload
def freeze(columns: T) -> T: ...
def freeze(columns: object) -> object:
    """Mark the arrays read-only, and return them in read-only dicts. Other leaves pass through."""
    if isinstance(columns, np.ndarray):
        columns.setflags(False)  # type: ignore[call-arg]  # the keyword form is twice as slow
        return columns
    if isinstance(columns, dict):
        if not columns:
            return EMPTY
        frozen = FrozenDict(columns)
        for key, value in columns.items():
            if type(value) is np.ndarray:
                value.setflags(False)  # type: ignore[call-arg]
            else:
                dict.__setitem__(frozen, key, freeze(value))
        return frozen
    if isinstance(columns, tuple):
        return tuple([freeze(value) for value in columns])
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


def describe(columns: Columns) -> str:
    """The structure and the shape of one row, for messages."""
    return str(map_leaves(lambda leaf: list(np.shape(leaf)[1:]), columns))


def equal(first: object, second: object) -> bool:
    """Whether structure, shapes and values agree. NaN equals NaN; dtypes may differ."""
    if isinstance(first, dict):
        return (
            isinstance(second, dict)
            and first.keys() == second.keys()
            and all(equal(value, second[key]) for key, value in first.items())
        )
    if isinstance(first, tuple | list):
        return (
            isinstance(second, tuple | list)
            and len(first) == len(second)
            and all(map(equal, first, second))
        )
    if isinstance(second, dict | tuple | list):
        return False
    if not isinstance(first, np.ndarray) and not isinstance(second, np.ndarray):
        return first is second or bool(first == second) or (first != first and second != second)
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape:
        return False
    if first.dtype.kind == "O" or second.dtype.kind == "O":
        return all(map(equal, first.flat, second.flat))
    can_be_nan = first.dtype.kind in "fc" and second.dtype.kind in "fc"
    return bool(np.array_equal(first, second, equal_nan=can_be_nan))


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each pair, end to end."""
    lengths = lengths.astype(np.int64, copy=False)
    stops = np.cumsum(lengths)
    return np.arange(stops[-1]) + np.repeat(starts - (stops - lengths), lengths)
