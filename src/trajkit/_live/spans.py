"""Finding the memory that numpy arrays share, and making arrays that share a copy of it."""

import bisect
import pickle
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

_ALIGNMENT = 64  # math libraries may round differently in memory that is aligned differently


class Span:
    """Memory that several arrays use. It unpickles as one array of bytes."""

    def __init__(self, start: int, stop: int, arrays: list[np.ndarray]) -> None:
        self.start, self.stop, self.arrays = start, stop, arrays

    def __reduce__(self) -> tuple[object, ...]:
        return restore_span, (pickle.PickleBuffer(self.memory()), self.start % _ALIGNMENT)

    def memory(self) -> memoryview:
        data = {"data": (self.start, False), "shape": (self.stop - self.start,), "typestr": "|u1"}
        return np.asarray(types.SimpleNamespace(__array_interface__={**data, "version": 3})).data

    def place_of(self, array: np.ndarray) -> tuple[Any, ...]:
        """The arguments of `restore_view`, after the memory."""
        offset = array.ctypes.data - self.start
        return array.shape, array.dtype, offset, array.strides, array.flags.writeable


def shared_spans(arrays: Sequence[np.ndarray]) -> list[Span]:
    """In order of address, where these arrays overlap and a write to one could show in another."""
    spans: list[Span] = []
    if any(array.base is not None for array in arrays):
        for (start, stop), array in sorted([(_bounds(a), a) for a in arrays], key=lambda x: x[0]):
            if not spans or start >= spans[-1].stop:
                spans.append(Span(start, stop, []))
            spans[-1].stop = max(spans[-1].stop, stop)
            spans[-1].arrays.append(array)
    return [s for s in spans if len(s.arrays) > 1 and any(a.flags.writeable for a in s.arrays)]


def span_of(array: np.ndarray, spans: list[Span]) -> Span | None:
    if not spans:
        return None
    start, stop = _bounds(array)
    index = bisect.bisect_right(spans, start, key=lambda span: span.start) - 1
    return spans[index] if index >= 0 and stop <= spans[index].stop else None


def copy_views(parts: Sequence[object], memo: dict[int, object]) -> None:
    """Put in `deepcopy`'s memo a copy of each array that shares memory with another of `parts`."""
    arrays = [part for part in parts if type(part) is np.ndarray and id(part) not in memo]
    for span in shared_spans([each for each in arrays if each.size and not each.dtype.hasobject]):
        memory = restore_span(span.memory(), span.start % _ALIGNMENT)
        memo.update({id(each): restore_view(memory, *span.place_of(each)) for each in span.arrays})


def restore_span(content: bytearray | memoryview, misalignment: int) -> np.ndarray:
    room = np.empty(len(content) + _ALIGNMENT, np.uint8)
    memory = room[(misalignment - room.ctypes.data) % _ALIGNMENT :][: len(content)]
    memory[:] = np.frombuffer(content, np.uint8)
    return memory


def restore_view(
    memory: np.ndarray,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
    is_writable: bool,
    cls: type[np.ndarray] = np.ndarray,
) -> np.ndarray:
    view = np.ndarray.__new__(cls, shape, dtype, memory, offset, strides)
    view.flags.writeable = is_writable
    return view


def _bounds(array: np.ndarray) -> tuple[int, int]:
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides)]
    first = array.ctypes.data
    last = first + sum(max(each, 0) for each in reaches)
    return first + sum(min(each, 0) for each in reaches), last + array.itemsize
