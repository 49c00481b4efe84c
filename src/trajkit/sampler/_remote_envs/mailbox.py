"""Shared memory in which one process leaves arrays for another."""

import functools
from typing import Any, TypeAlias

import numpy as np

from trajkit.data._shared import Columns, Space, columns, map_space

Posted: TypeAlias = "list[Any] | np.ndarray | dict[object, Posted] | tuple[Posted, ...]"
"""Columns in which `[offset, dtype, shape]` stands for each array that is in a mailbox."""

_ALIGNMENT = 64
# Envs and policies may give a wider dtype than their space's. Room that is not used costs nothing.
_WIDEST_ITEM = 8


class Mailbox:
    """One side posts and then sends a message. The other reads, and only then asks for more.

    So no array is read while it is written, and a process that dies in mid-write is never read.

    Args:
        memory: Its bytes.
    """

    def __init__(self, memory: np.ndarray) -> None:
        self._memory = memory
        self._n_used = 0
        # Making a view takes longer than copying a small array.
        self._view = functools.lru_cache(16)(functools.partial(_view_of, memory.data))

    def clear(self) -> None:
        """What was posted has been read."""
        self._n_used = 0

    def post(self, values: Columns) -> Posted:
        """Copy the arrays in. Text, objects and what does not fit are copied to the result."""
        if not isinstance(values, np.ndarray):
            return columns.map_leaves(self.post, values)
        offset = self._n_used
        if values.dtype.kind not in "biuf" or offset + values.nbytes > len(self._memory):
            return values.copy()  # a reset may overwrite its rows before the message is sent
        self._n_used += -(-values.nbytes // _ALIGNMENT) * _ALIGNMENT
        place: list[Any] = [offset, values.dtype.str, values.shape]
        self._view(*place)[...] = values
        return place

    def read(self, posted: Posted) -> Columns:
        """Views, which the other side will overwrite."""
        if isinstance(posted, list):
            return self._view(*posted)
        return posted if isinstance(posted, np.ndarray) else columns.map_leaves(self.read, posted)


def _view_of(memory: memoryview, offset: int, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, offset)


def room_for(space: Space, n_rows: int) -> int:
    """Enough bytes for so many samples of `space`."""
    shapes: object = map_space(lambda leaf: list(getattr(leaf, "shape", None) or ()), space)
    sizes = [int(np.prod(shape)) * n_rows * _WIDEST_ITEM for _, shape in columns.leaves(shapes)]
    return sum((size // _ALIGNMENT + 1) * _ALIGNMENT for size in sizes)
