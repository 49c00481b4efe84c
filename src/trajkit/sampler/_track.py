"""A column that grows a tick at a time."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from trajkit.data._shared import Columns, columns

# A buffer up to this size serves the next batch too. Fresh memory costs more than filling it.
_KEPT_BYTES = 4 << 20
_GROWTH = 1 << 20
_NO_ROOM = np.zeros(0)


class Track:
    """Numbers go into one bytearray.

    That is quicker than keeping many small arrays and joining them, and the system gets the memory
    back whole.

    Args:
        name: For messages.
        first: The first rows.
        spares: Buffers to use, and where to leave them afterwards.
    """

    def __init__(self, name: str, first: Columns, spares: list[bytearray]) -> None:
        self._name = name
        self._children = None
        self._dtype: Any = None
        self._shape: tuple[int, ...] = ()
        if isinstance(first, dict | tuple):
            self._children = columns.map_leaves(lambda leaf: Track(name, leaf, spares), first)
            return
        self._spares = spares
        self._parts: list[np.ndarray] = []  # what came before the bytes, in other dtypes
        self._bytes = spares.pop(0) if spares else bytearray()
        self._start = 0  # the byte at which `_ticks` starts
        self._ticks = _NO_ROOM  # `[ticks, lanes, ...]`: a view of the bytes from there on
        self._count = 0
        self.add(first)

    def add(self, rows: Any) -> None:
        """Copy in one tick's rows."""
        if type(rows) is ndarray and rows.dtype is self._dtype and rows.shape == self._shape:
            try:
                self._ticks[self._count] = rows
            except IndexError:
                self._make_room(rows)
                self._ticks[0] = rows
            self._count += 1
        elif self._children is not None:
            columns.map_leaves(Track.add, self._children, rows)
        else:
            if rows.dtype != self._dtype or rows.shape[1:] != self._shape[1:]:
                self._set_aside()
            if rows.dtype.kind in "biuf" and rows.size:
                self._make_room(rows)
                self.add(rows)
            else:
                self._parts.append(rows)

    def take(self, rows: np.ndarray) -> Columns:
        """A copy of these rows. The track is of no more use afterwards."""
        if self._children is not None:
            return columns.map_leaves(lambda child: child.take(rows), self._children)
        parts = [*self._parts, self._filled()] if self._count else self._parts
        taken = (parts[0] if len(parts) == 1 else columns.concatenate(parts, self._name)).take(
            rows, 0
        )
        if len(self._bytes) <= _KEPT_BYTES:
            self._spares.append(self._bytes)
        del self._bytes, self._parts, self._ticks
        return taken

    def _make_room(self, rows: np.ndarray) -> None:
        """Let `_ticks` start after what is filled, with room for at least one tick like `rows`."""
        self._start += self._ticks[: self._count].nbytes
        self._ticks, self._count = _NO_ROOM, 0  # a bytearray cannot grow while it is viewed
        if self._start + rows.nbytes > len(self._bytes):
            self._bytes += bytes(rows.nbytes + min(self._start, _GROWTH))
        self._dtype, self._shape = rows.dtype, rows.shape
        room = (len(self._bytes) - self._start) // rows.nbytes
        self._ticks = self._view(self._start, (room, *rows.shape))

    def _set_aside(self) -> None:
        if self._count:
            self._parts.append(self._filled().copy())
        self._start, self._count, self._dtype = 0, 0, None

    def _filled(self) -> np.ndarray:
        n_rows = self._start // self._ticks[0, :1].nbytes + self._count * self._shape[0]
        return self._view(0, (n_rows, *self._shape[1:]))

    def _view(self, start: int, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype, math.prod(shape), start).reshape(shape)
