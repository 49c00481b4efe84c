"""Columns that grow a tick at a time."""

import numpy as np
from numpy import ndarray

from trajkit.data._shared import Columns, columns

# An array up to this size serves the next batch too. Fresh memory costs more than filling it.
_KEPT_BYTES = 4 << 20
# An array doubles until it has this size, and then grows by so much at a time.
_GROWTH_BYTES = 1 << 20


class ColumnBuffer:
    """Rows, copied one tick after another into an array for each leaf.

    That is quicker than keeping many small arrays and joining them, and the system gets the memory
    back whole. Text and objects are kept tick by tick.

    Args:
        name: The column's, for messages.
    """

    _array: np.ndarray
    _n_rows: int
    _capacity: int
    _dtype: np.dtype | None  # with `_tick_shape`, the form of rows that need no more checks
    _tick_shape: tuple[int, ...]

    def __init__(self, name: str) -> None:
        self._name = name
        self._children: dict[object, ColumnBuffer] = {}  # for a dict or a tuple of columns
        self._is_tuple = False
        self._has_nested_rows = False
        self._parts: list[Columns] = []  # the rows before `_array`'s, which it could not hold
        self._release_array()

    def append(self, rows: Columns) -> None:
        """Copy in one tick's rows."""
        if type(rows) is ndarray and rows.dtype is self._dtype and rows.shape == self._tick_shape:
            start = self._n_rows
            stop = self._n_rows = start + len(rows)
            if stop > self._capacity:
                self._grow()
            self._array[start:stop] = rows
        elif isinstance(rows, ndarray):
            self._append_new_form(rows)
        else:
            self._append_nested(rows)

    def take(self, rows: np.ndarray | None) -> Columns:
        """A copy of these rows, or of all. The buffer is then empty."""
        if self._children:
            taken = {key: child.take(rows) for key, child in self._children.items()}
            self._has_nested_rows = False
            return tuple(taken.values()) if self._is_tuple else taken
        if self._parts:
            self._set_aside()
            joined, self._parts = columns.concatenate(self._parts, self._name), []
            return joined if rows is None else columns.take(joined, rows)
        array = self._array[: self._n_rows].copy() if rows is None else self._array.take(rows, 0)
        self._n_rows = 0
        if self._array.nbytes > _KEPT_BYTES:
            self._release_array()
        return array

    def _append_new_form(self, rows: np.ndarray) -> None:
        """Take rows whose dtype or shape is not that of the tick before."""
        self._children = {}
        if rows.dtype.kind not in "biuf" or not rows.size:
            self._set_aside()
            self._parts.append(columns.snapshot(rows))
            return
        if (rows.dtype, rows.shape[1:]) != (self._array.dtype, self._array.shape[1:]):
            self._set_aside()
            self._array = np.empty((0, *rows.shape[1:]), rows.dtype)
        self._dtype, self._tick_shape = rows.dtype, rows.shape
        self.append(np.asarray(rows))

    def _append_nested(self, rows: Columns) -> None:
        if not len(rows):
            self._parts.append(rows)
            return
        keys = range(len(rows)) if isinstance(rows, tuple) else list(rows)
        if not self._has_nested_rows and list(keys) != list(self._children):
            self._release_array()
            self._children = {key: ColumnBuffer(self._name) for key in keys}
        self._is_tuple, self._has_nested_rows = isinstance(rows, tuple), True
        for key, child in self._children.items():
            child.append(rows[key])  # type: ignore[call-overload, index]

    def _grow(self) -> None:
        row_shape = self._tick_shape[1:]
        row_bytes = self._array.itemsize * int(np.prod(row_shape))
        self._capacity = self._n_rows + min(self._n_rows, _GROWTH_BYTES // row_bytes)
        # In place: the system moves a large block without copying it. No view of it is ever kept.
        self._array.resize((self._capacity, *row_shape), refcheck=False)

    def _set_aside(self) -> None:
        if self._n_rows:
            self._parts.append(self._array[: self._n_rows])
        self._release_array()

    def _release_array(self) -> None:
        self._array = np.empty(0)
        self._n_rows = self._capacity = 0
        self._dtype = None
        self._tick_shape = ()
