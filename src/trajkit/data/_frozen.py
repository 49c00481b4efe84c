"""Making columns read-only, with the dicts that hold them and the cells of object columns."""

import operator
import sys
from typing import NoReturn, TypeVar, overload

import numpy as np

from trajkit._state import restore
from trajkit._util.imports import when_imported
from trajkit.data._nested import MAX_DEPTH, ColumnsT, InfoColumns, leaves, map_leaves

T = TypeVar("T")
K = TypeVar("K")
V = TypeVar("V")

_CONTAINERS = (np.ndarray, dict, list, tuple)


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        "A batch's dicts and lists are read-only. Change a copy, or make a new batch, as in "
        "batch.replace(env_infos={**batch.env_infos, key: column})"
    )


class FrozenDict(dict[K, V]):
    """A dict that refuses changes. `dict(frozen)` and `frozen.copy()` give ordinary ones."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return restore, ("read-only dict", dict(self))


class FrozenCell(FrozenDict[K, V]):
    """A dict in a cell of an object column. Its copies and pickles are ordinary dicts."""

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (), None, None, iter(self.items())


class FrozenList(list[T]):
    """A list in a cell of an object column. Its copies and pickles are ordinary lists."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return list, (), None, iter(self)


EMPTY: InfoColumns = FrozenDict()
_SETTLED = {FrozenCell, FrozenList, bool, int, float, str, type(None)}  # read-only throughout


@overload
def freeze(columns: ColumnsT) -> ColumnsT: ...
@overload
def freeze(columns: T) -> T: ...
def freeze(columns: object) -> object:
    """Mark the arrays read-only, and return them in read-only dicts. Other leaves pass through."""
    if isinstance(columns, np.ndarray):
        if columns.dtype.hasobject and columns.flags.writeable:
            _freeze_cells(columns, ())
        columns.setflags(False)  # type: ignore[call-arg]  # the keyword form is twice as slow
        return columns
    if isinstance(columns, dict):
        if not columns:
            return EMPTY
        frozen = FrozenDict(columns)
        for key, value in columns.items():
            if type(value) is np.ndarray and not value.dtype.hasobject:
                value.setflags(False)  # type: ignore[call-arg]
            else:
                dict.__setitem__(frozen, key, freeze(value))
        return frozen
    if isinstance(columns, tuple):
        return tuple([freeze(value) for value in columns])
    return columns


def without_views(columns: T) -> T:
    """With a copy for each array whose memory something else can write to. Else the same object."""
    if not any(_is_exposed(leaf) for _, leaf in leaves(columns)):
        return columns
    return map_leaves(lambda leaf: leaf.copy() if _is_exposed(leaf) else leaf, columns)


def _is_exposed(array: object) -> bool:
    if not isinstance(array, np.ndarray):
        return False
    has_fixed_cells = array.dtype.hasobject and not array.flags.writeable and _may_change(array)
    if has_fixed_cells and any(_frozen_cell(cell, ()) is not cell for cell in array.flat):
        return True
    owner = array.base
    while isinstance(owner, np.ndarray):
        if owner.flags.writeable:
            return True
        owner = owner.base
    try:
        return owner is not None and not memoryview(owner).readonly
    except TypeError:  # such as a tensor
        return True


def _may_change(column: np.ndarray) -> bool:
    kinds = set(map(type, column.flat))
    if kinds == {np.ndarray}:  # a ragged column
        return any(map(operator.attrgetter("flags.writeable"), column.flat))
    return any(issubclass(kind, _CONTAINERS) for kind in kinds - _SETTLED)


def _freeze_cells(column: np.ndarray, outer: tuple[int, ...]) -> None:
    if _may_change(column):
        keys = list(map(id, column.flat))
        distinct = dict(zip(keys, column.flat))  # many rows may share one
        frozen = {key: _frozen_cell(cell, outer) for key, cell in distinct.items()}
        if any(map(operator.is_not, frozen.values(), distinct.values())):
            cells = np.fromiter(map(frozen.get, keys), column.dtype, column.size)
            column[...] = cells.reshape(column.shape)


def _frozen_cell(cell: object, outer: tuple[int, ...]) -> object:
    """The cell if it is read-only, or else a copy that is. `outer` are the ids of its holders."""
    if type(cell) in _SETTLED or not isinstance(cell, _CONTAINERS):
        return cell
    if id(cell) in outer or len(outer) > MAX_DEPTH:
        return cell
    outer = (*outer, id(cell))
    if isinstance(cell, np.ndarray):
        if cell.flags.writeable:
            cell = cell.copy()
            if cell.dtype.hasobject:
                _freeze_cells(cell, outer)
            cell.setflags(write=False)
        return cell
    given = list(cell.values() if isinstance(cell, dict) else cell)
    items = (
        given
        if _SETTLED.issuperset(map(type, given))
        else [_frozen_cell(item, outer) for item in given]
    )
    if type(cell) not in (dict, list) and all(new is old for new, old in zip(items, given)):
        return cell
    if isinstance(cell, dict):
        return FrozenCell(zip(cell, items))
    if isinstance(cell, list):
        return FrozenList(items)
    return getattr(cell, "_make", tuple)(items)


def _register_with_jax() -> None:
    """JAX takes a subclass of dict for a leaf. Whatever it builds from one is an ordinary dict."""
    trees = sys.modules["jax"].tree_util

    def flatten(frozen: InfoColumns) -> tuple[list[object], tuple[object, ...]]:
        keys = tuple(sorted(frozen))
        return [(trees.DictKey(key), frozen[key]) for key in keys], keys

    for kind in FrozenDict, FrozenCell:
        trees.register_pytree_with_keys(kind, flatten, lambda keys, parts: dict(zip(keys, parts)))


when_imported("jax", _register_with_jax)
