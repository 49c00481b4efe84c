"""Object columns of strings, or of arrays that differ only in length, as one flat array each.

Cell i is `values[bounds[i] : bounds[i + 1]]`, which for a string is its UTF-8.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from trajkit.io._arrays import StoredArray, StoredObjects


def pack_ragged(column: np.ndarray) -> tuple[str, np.ndarray, np.ndarray] | None:
    """Its type in the format, `bounds` and `values`. None for a column of other objects."""
    cells = column.reshape(-1).tolist()
    kinds = set(map(type, cells))
    if kinds == {str}:
        cells = [cell.encode("utf-8", "surrogatepass") for cell in cells]
        tag, values = "text_column", np.frombuffer(b"".join(cells), np.uint8)
    elif kinds == {np.ndarray} and not cells[0].dtype.hasobject:
        try:
            tag, values = "ragged_column", np.concatenate(cells, dtype=cells[0].dtype, casting="no")
        except (TypeError, ValueError):  # their dtypes or their other axes differ
            return None
    else:
        return None
    return tag, np.cumsum([0, *map(len, cells)]).astype("<i8"), values


class _StoredArrays(StoredObjects):
    """The cells are read as read-only views of one array."""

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
    def _parse(self, data: np.ndarray, bounds: list[int]) -> Iterable[object]:
        text = data.tobytes()
        if text.isascii():  # so one call decodes them all
            whole = text.decode()
            return [whole[i:j] for i, j in pairwise(bounds)]
        return [text[i:j].decode("utf-8", "surrogatepass") for i, j in pairwise(bounds)]


READERS: dict[str, type[StoredObjects]] = {
    "ragged_column": _StoredArrays,
    "text_column": _StoredStrings,
}
