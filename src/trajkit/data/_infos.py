"""Turning infos into columns, and joining such columns, without losing anything.

A key that some rows lack is blank there, and has a bool mask under `_key`.
"""

import collections
import contextlib
import copy
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeGuard, overload

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._nested import Columns, Info, InfoColumns, InfoMapping
from trajkit.data._spec import kind_of
from trajkit.data._tensors import is_tensor, numpy_dtype
from trajkit.data._text import SHORT, has_long, is_wasteful, needs_objects

_FLOATS = frozenset({float, np.float16, np.float32, np.float64})
_BOOLS = frozenset({bool, np.bool_})
_INTS = frozenset({int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])})
_NUMBERS = _FLOATS | _BOOLS | _INTS
_IMMUTABLE = _NUMBERS | {str, np.str_, bytes, type(None)}
_EXACT_IN_FLOAT64 = 2**53
_MAX_PARTIAL_KEYS = 1000
_KEYS_VARIABLE = "TRAJKIT_MAX_INFO_KEYS"


@overload
def snapshot_info(info: Info, depth: int = 0) -> dict[Any, object]: ...
@overload
def snapshot_info(info: object, depth: int = 0) -> object: ...
def snapshot_info(info: object, depth: int = 0) -> object:
    """A copy of one step's info, or of a value in it, that later changes do not affect."""
    if type(info) is dict and _IMMUTABLE.issuperset(map(type, info.values())):
        return info.copy()
    if type(info) in _IMMUTABLE:
        return info
    if isinstance(info, Mapping):
        if depth >= columns.MAX_DEPTH:
            raise ValueError(f"An info must be nested at most {columns.MAX_DEPTH} deep")
        return {key: snapshot_info(value, depth + 1) for key, value in info.items()}
    if isinstance(info, np.ndarray) or (hasattr(info, "detach") and hasattr(info, "numpy")):
        return columns.snapshot(info)
    if (plain := _without_foreign_arrays(info)) is not info:
        return plain
    try:
        return copy.deepcopy(info)
    except Exception:
        # A handle, such as a simulator or a file: there is no value to keep but the reference.
        return info


def snapshot_columns(infos: Info, keep_tensors: bool = False) -> InfoColumns:
    """A copy of infos that already have a row for each lane: as arrays, unless `keep_tensors`."""
    copied: InfoColumns = {}
    for key, value in infos.items():
        if type(value) is np.ndarray:
            copied[key] = columns.snapshot(value)
        elif isinstance(value, Mapping):
            copied[key] = snapshot_columns(value, keep_tensors)
        elif isinstance(value, list):
            copied[key] = stack_values([snapshot_info(row) for row in value])
        else:
            copied[key] = columns.clone(value) if keep_tensors else columns.snapshot(value)
    return copied


def stack_infos(rows: Sequence[Info]) -> InfoColumns:
    """Columns from a dict for each row."""
    if not any(rows):
        return {}
    if len(rows) == 1 and _NUMBERS.issuperset(map(type, rows[0].values())):
        return {key: np.array([value]) for key, value in rows[0].items()}
    if len(set(map(len, rows))) == 1:
        try:
            values = {key: [row[key] for row in rows] for key in rows[0]}
        except KeyError:
            pass
        else:
            return {key: stack_values(column) for key, column in values.items()}

    groups: dict[tuple[Hashable, ...], list[int]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(tuple(row), []).append(index)
    joined = concatenate_infos(
        [stack_infos([rows[index] for index in group]) for group in groups.values()],
        [len(group) for group in groups.values()],
    )
    return columns.take(joined, np.argsort(np.concatenate(list(groups.values()))))


def frozen_infos(rows: Sequence[Info]) -> InfoColumns:
    """`stack_infos`, read-only. It is twice as quick for one row of numbers."""
    if len(rows) > 1 or not _NUMBERS.issuperset(map(type, rows[0].values())):
        return columns.freeze(stack_infos(rows))
    infos = {}
    for key, value in rows[0].items():
        infos[key] = column = np.array([value])
        column.setflags(False)  # type: ignore[call-arg]
    return columns.FrozenDict(infos)


def stack_values(values: Sequence[Any]) -> Columns:
    """A column from a value for each row. It has dtype object if no other holds them exactly."""
    types = set(map(type, values))
    if types <= _NUMBERS:
        column = np.array(values)
        if column.dtype.kind != "f" or types.isdisjoint(_INTS):
            return column
        if all(abs(int(value)) <= _EXACT_IN_FLOAT64 for value in values if type(value) in _INTS):
            return column
    elif types <= {str, np.str_}:
        # numpy drops a string's trailing NULs.
        distinct = set(values)
        width = max(map(len, distinct))
        too_wide = width > SHORT and is_wasteful(width, len(values), sum(map(len, values)))
        if not too_wide and not any(value.endswith("\0") for value in distinct):
            return np.array(values)
    elif all(issubclass(kind, Mapping) for kind in types):
        return stack_infos(values)
    elif all(
        issubclass(kind, np.ndarray | np.generic | list | tuple | int | float) for kind in types
    ):
        try:
            return _join_arrays([_exact_array(value)[None] for value in values])
        except ValueError:
            pass
    elif any(map(_is_foreign_array, types)):
        plain = list(map(_without_foreign_arrays, values))
        if not any(_is_foreign_array(type(value)) for value in plain):
            return stack_values(plain)
    return object_column(values)


def stack_samples(space: Any, samples: Sequence[Any]) -> Columns:
    """Columns from a sample of `space` for each row, in the dtypes that they have."""
    kind = kind_of(space)
    if kind == "dict" and isinstance(samples[0], Mapping):
        if any(sample.keys() != space.spaces.keys() for sample in samples):
            keys = {tuple(sample) for sample in samples}
            raise ValueError(f"expected the keys {tuple(space.spaces)}, but got {keys}")
        return {
            key: stack_samples(child, [sample[key] for sample in samples])
            for key, child in space.spaces.items()
        }
    if kind == "tuple" and all(len(sample) == len(space.spaces) for sample in samples):
        return tuple(map(stack_samples, space.spaces, zip(*samples)))
    if kind == "other" and getattr(space, "shape", None) is None:
        is_text = all(isinstance(sample, str) for sample in samples)
        return stack_values(samples) if is_text else object_column(copy.deepcopy(samples))
    return np.array(samples)


def concatenate_infos(parts: Sequence[InfoMapping], sizes: Sequence[int]) -> InfoColumns:
    """Join info columns whose keys, shapes and dtypes may differ. Part i has `sizes[i]` rows."""
    if not any(parts):
        return {}
    keys = list(dict.fromkeys(key for layout in dict.fromkeys(map(tuple, parts)) for key in layout))
    masks = {mask_key(key) for key in keys}.intersection(keys)
    masks = {name for name in masks if all(is_mask(part[name]) for part in parts if name in part)}
    if len(keys) > _MAX_PARTIAL_KEYS:
        _check_key_count(parts, masks)
    joined: InfoColumns = {}
    for key in keys:
        if key in masks:
            continue
        pieces = [part.get(key) for part in parts]
        joined[key] = _join(pieces, sizes)
        name = mask_key(key)
        if name in masks:
            joined[name] = columns.concatenate(
                [
                    part[name] if name in part else np.full(size, key in part)
                    for part, size in zip(parts, sizes)
                ]
            )
        elif any(piece is None for piece in pieces):
            if name in keys:
                raise ValueError(
                    f"The info {key!r} is absent on some rows, so {name!r} is needed for its "
                    "mask, but another info has that name. Rename one of them."
                )
            joined[name] = np.repeat([piece is not None for piece in pieces], sizes)
    for name in masks.difference(joined):  # the mask of a mask
        joined[name] = _join([part.get(name) for part in parts], sizes)
    return joined


def tidy_infos(infos: Mapping[Any, Any]) -> InfoColumns:
    """Give columns from a vector env the form that `stack_infos` gives the same rows.

    A vector env masks every key, and keeps strings and numpy bools in object arrays.
    """
    tidy: InfoColumns = {}
    masks = mask_keys(infos)
    for key, column in infos.items():
        if key in masks:
            continue
        mask = columns.as_array(infos[mask_key(key)]) if mask_key(key) in masks else None
        if mask is not None and not mask.any():
            continue
        present = None if mask is None or mask.all() else np.flatnonzero(mask)
        if isinstance(column, dict):
            column = tidy_infos(column)
        elif present is not None and is_tensor(column):
            column = _with_blanks(columns.take(column, present), present, len(column))
        elif isinstance(column, np.ndarray) and (present is not None or column.dtype == object):
            rows = column if present is None else column[present]
            values = stack_values(list(rows)) if rows.dtype == object and rows.ndim == 1 else rows
            if present is not None:
                values = _with_blanks(values, present, len(column))
            column = values
        tidy[key] = column
        if mask is not None and present is not None:
            tidy[mask_key(key)] = mask
    return tidy


def mask_key(key: Hashable) -> str:
    """Where the mask of `key` is kept."""
    return f"_{key}"


def mask_keys(infos: InfoMapping) -> set[str]:
    """The keys whose columns are the masks of other columns."""
    return {mask_key(key) for key in infos if is_mask(infos.get(mask_key(key)))}


def is_mask(column: Any) -> TypeGuard[np.ndarray]:
    is_leaf = isinstance(column, np.ndarray) or is_tensor(column)
    return is_leaf and column.ndim == 1 and numpy_dtype(column).kind == "b"


def _check_key_count(parts: Sequence[InfoMapping], masks: set[str]) -> None:
    """Refuse keys that keep changing, whose memory would grow with the square of the steps."""
    counts = collections.Counter(key for part in parts for key in part if key not in masks)
    partial = [key for key, count in counts.items() if count < len(parts)]
    limit = os.environ.get(_KEYS_VARIABLE) or str(_MAX_PARTIAL_KEYS)
    if not limit.isdecimal() or int(limit) < _MAX_PARTIAL_KEYS:
        raise ValueError(
            f"{_KEYS_VARIABLE} must be an integer of at least {_MAX_PARTIAL_KEYS}, not {limit!r}"
        )
    if len(partial) > int(limit):
        raise ValueError(
            f"The infos have {len(partial):,} keys that only some rows have, such as "
            f"{partial[-2]!r} and {partial[-1]!r}, and the limit is {int(limit):,}. Each key takes "
            "a column with a row for every step. Put what changes in a value, not in a key, or "
            f"raise the limit with the environment variable {_KEYS_VARIABLE}."
        )


def _is_foreign_array(kind: type) -> bool:
    """Whether it is the array of another library, such as JAX or torch."""
    return hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray)


def _without_foreign_arrays(value: Any) -> object:
    """A numpy copy of such an array, or of a list or tuple with some. Anything else, itself."""
    if _is_foreign_array(type(value)):
        with contextlib.suppress(TypeError):  # a JAX random key has no numpy form
            return columns.snapshot(value)
    elif type(value) in (list, tuple) and any(map(_is_foreign_array, set(map(type, value)))):
        return type(value)(map(snapshot_info, value))
    return value


def _join(pieces: Sequence[Any], sizes: Sequence[int]) -> Columns:
    """One key's column. A piece is None where its part lacks the key."""
    types = set(map(type, pieces))
    has_gaps = type(None) in types
    types.discard(type(None))
    if all(issubclass(kind, dict) for kind in types):
        return concatenate_infos([piece or {} for piece in pieces], sizes)
    present = [piece for piece in pieces if piece is not None] if has_gaps else pieces
    values: Columns
    try:
        if all(issubclass(kind, np.ndarray) for kind in types):
            values = _join_arrays(present)
        elif types == {tuple} and len(set(map(len, present))) == 1:
            own_sizes = [size for piece, size in zip(pieces, sizes) if piece is not None]
            values = tuple(_join(items, own_sizes) for items in zip(*present))
        elif _can_join_on_device(present):
            values = columns.concatenate(present)
        elif columns.has_tensors(tuple(present)):
            return _join(columns.fetch(tuple(pieces)), sizes)
        else:
            raise ValueError("dicts beside arrays")
    except ValueError:
        values = object_column(
            [
                _row(piece, index)
                for piece, size in zip(pieces, sizes)
                if piece is not None
                for index in range(size)
            ]
        )
    if not has_gaps:
        return values
    mask = np.repeat([piece is not None for piece in pieces], sizes)
    return _with_blanks(values, mask, len(mask))


def _with_blanks(values: Columns, rows: np.ndarray, count: int) -> Columns:
    """A column of `count` rows, with `values` in `rows` and blanks in the others."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "US":
        n_blanks = (count - len(values)) * values[:1].size
        values = values.astype(object) if needs_objects([values], n_blanks) else values
    return columns.put(columns.zeros(values, count), rows, values)


def _can_join_on_device(pieces: Sequence[Any]) -> bool:
    """Whether these are tensors of one shape, which promotion is sure not to change."""
    return (
        all(map(is_tensor, pieces))
        and len({(piece.shape[1:], piece.is_floating_point()) for piece in pieces}) == 1
    )


def _join_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate, or raise ValueError where shapes differ or promotion would change a value."""
    dtypes = {array.dtype for array in arrays}
    kinds = {dtype.kind for dtype in dtypes}
    if len(dtypes) > 1 and (needs_objects(arrays) or (kinds == {"U", "O"} and has_long(arrays))):
        return np.concatenate(arrays, dtype=object)
    if len(dtypes) > 1 and not (kinds <= set("biufc") or kinds in ({"U"}, {"S"})):
        raise ValueError("no common dtype")
    joined = np.concatenate(arrays)
    if joined.dtype.kind in "fc" and not kinds.isdisjoint("iu"):
        for array in arrays:
            if array.dtype.kind in "iu" and _is_huge(array):
                raise ValueError("an integer too large for a float")
    return joined


def _is_huge(array: np.ndarray) -> bool:
    """Whether it holds a number so large that floats skip integers there."""
    return bool(np.count_nonzero(np.abs(array, dtype=np.float64) >= _EXACT_IN_FLOAT64))


def _exact_array(value: object) -> np.ndarray:
    """`value` as an array, or ValueError where numpy would round its numbers or make them text."""
    array = np.asarray(value)
    if not isinstance(value, list | tuple):
        return array
    if array.dtype == np.float64 and _is_huge(array):
        given = np.array(value, object).flat
        if any(isinstance(item, int | np.integer) and int(item) != float(item) for item in given):
            raise ValueError("an integer too large for a float")
    elif array.dtype.kind not in "biufc":
        is_text = array.dtype.kind == "U" and array.tolist() == list(value)
        if not is_text:
            raise ValueError("mixed values")
    return array


def _row(column: Columns, index: int) -> object:
    """The value that one row was made from."""
    if not isinstance(column, dict):
        return columns.take(column, index)
    masks = mask_keys(column)
    return {
        key: _row(value, index)
        for key, value in column.items()
        if key not in masks and (mask_key(key) not in masks or column[mask_key(key)][index])
    }


def object_column(values: Sequence[object]) -> np.ndarray:
    """With each value as one cell, even a list or an array."""
    return np.fromiter(values, object, len(values))
