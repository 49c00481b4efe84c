"""An object column as two arrays. Cell i is `data[bounds[i] : bounds[i + 1]]`.

That is a string's UTF-8, an array's rows if the cells differ only in length, and otherwise JSON.
"""

import contextlib
import math
from collections.abc import Iterable
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from trajkit.io import _values as values
from trajkit.io._arrays import StoredArray


def pack_objects(column: np.ndarray) -> tuple[str, np.ndarray, np.ndarray]:
    """Its type in the format, `bounds` and `data`."""
    cells = column.reshape(-1).tolist()
    kinds = set(map(type, cells))
    if kinds == {np.ndarray} and not cells[0].dtype.hasobject:
        with contextlib.suppress(TypeError, ValueError):  # their dtypes or their other axes differ
            data = np.concatenate(cells, dtype=cells[0].dtype, casting="no")
            return "ragged_column", _bounds_of(cells), data
    if kinds == {str}:
        tag, texts = "text_column", [cell.encode("utf-8", "surrogatepass") for cell in cells]
    else:
        tag, texts = "object_column", [values.to_json(values.encode(cell)) for cell in cells]
    return tag, _bounds_of(texts), np.frombuffer(b"".join(texts), np.uint8)


def _bounds_of(cells: Iterable[bytes | np.ndarray]) -> np.ndarray:
    return np.cumsum([0, *map(len, cells)]).astype("<i8")


class StoredObjects:
    """What `pack_objects` gave, in a file, with the methods of a StoredArray. Cells are JSON."""

    DATA_KEY = "text"  # the header's name for the flat array
    dtype = np.dtype(object)

    def __init__(
        self, name: str, shape: tuple[int, ...], bounds: StoredArray, data: StoredArray
    ) -> None:
        layout = bounds.dtype.str, bounds.shape
        if layout != ("<i8", (math.prod(shape) + 1,)) or not self._can_parse(data):
            raise ValueError(f"{name} does not hold the objects that its shape declares")
        self.name, self.shape, self._bounds, self._data = name, shape, bounds, data
        self.nbytes = bounds.nbytes + data.nbytes

    def read(self, file: BinaryIO, rows: range | None = None) -> np.ndarray:
        shape, items = self.shape, None
        if rows is not None:
            width = math.prod(shape[1:])
            shape, items = (len(rows), *shape[1:]), range(rows.start * width, rows.stop * width + 1)
        bounds = self._bounds.read(file, items)
        if (bounds[1:] < bounds[:-1]).any():
            raise ValueError(f"the objects of {self.name} overlap")
        data = self._data.read(file, range(bounds[0], bounds[-1]))
        cells = self._parse(data, (bounds - bounds[0]).tolist())
        column = np.fromiter(cells, object, len(bounds) - 1)
        return column if len(shape) == 1 else column.reshape(shape)  # a batch copies a view

    def verify(self, file: BinaryIO) -> None:
        self._bounds.verify(file)
        self._data.verify(file)

    def _can_parse(self, data: StoredArray) -> bool:
        return (data.dtype.str, len(data.shape)) == ("|u1", 1)

    def _parse(self, data: np.ndarray, bounds: list[int]) -> Iterable[object]:
        text = data.tobytes()
        for start, stop in pairwise(bounds):
            if start == stop:
                raise ValueError(f"the objects of {self.name} overlap")
            yield values.decode(values.from_json(text[start:stop]))


class _StoredArrays(StoredObjects):
    """The cells are read as read-only views of one array."""

    DATA_KEY = "values"

    def read(self, file: BinaryIO, rows: range | None = None) -> np.ndarray:
        column = super().read(file, rows)
        column.setflags(write=False)  # which spares a batch one pass over the cells
        return column

    def _can_parse(self, data: StoredArray) -> bool:
        return bool(data.shape)

    def _parse(self, data: np.ndarray, bounds: list[int]) -> Iterable[object]:
        data.setflags(write=False)
        return [data[start:stop] for start, stop in pairwise(bounds)]


class _StoredStrings(StoredObjects):
    DATA_KEY = "values"

    def _parse(self, data: np.ndarray, bounds: list[int]) -> Iterable[object]:
        text = data.tobytes()
        if text.isascii():  # so one call decodes them all
            whole = text.decode()
            return [whole[i:j] for i, j in pairwise(bounds)]
        return [text[i:j].decode("utf-8", "surrogatepass") for i, j in pairwise(bounds)]


READERS: dict[str, type[StoredObjects]] = {
    "object_column": StoredObjects,
    "ragged_column": _StoredArrays,
    "text_column": _StoredStrings,
}
