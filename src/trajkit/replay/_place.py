"""Where a store keeps its columns. This is memory; `_device` and `_directory` are the others."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trajkit.data._shared import Columns, ColumnsT, columns
from trajkit.replay import _links, _memory

_CHUNK_BYTES = 16 << 20


class Place:
    """Numpy arrays in this process's memory.

    A store has *tables*, which its compiled loops read and so are always arrays, and *columns*:
    observations, actions and infos. A *model* is columns of no rows that give shapes and dtypes.
    """

    device: object = None
    directory: str | None = None

    def check_process(self) -> None:
        """Raise RuntimeError in a forked child that has no copy of its own."""

    def check_room(self, capacity: int, table_bytes: int, column_bytes: int, is_new: bool) -> None:
        """Raise if a store of this size cannot fit. `is_new` says that it holds nothing yet."""
        _memory.check_fits(capacity, table_bytes + column_bytes)

    def new_tables(self, model: ColumnsT, count: int) -> ColumnsT:
        """`count` blank rows, as arrays."""
        return columns.zeros(model, count)

    def new_columns(self, model: ColumnsT, count: int) -> ColumnsT:
        """`count` blank rows."""
        return self.new_tables(model, count)

    def accept(self, values: ColumnsT) -> ColumnsT:
        """Values that may hold tensors, in a form that `write` and `digest` take."""
        return columns.fetch(values)

    def deliver(self, values: Mapping[str, object]) -> dict[str, Any]:
        """A sample's fields as the learner gets them."""
        return dict(values)

    def write(self, target: Columns, rows: np.ndarray | slice, values: Any) -> None:
        """`target[rows] = values`, leaf by leaf, in place."""
        if type(target) is np.ndarray:
            target[rows] = values
            return
        for key, part in target.items() if isinstance(target, dict) else enumerate(target):
            if type(part) is np.ndarray:  # without a call, since this runs at every add
                part[rows] = values[key]
            elif part:
                self.write(part, rows, values[key])

    def digest(self, model: Columns, parts: tuple[Columns, ...], digests: np.ndarray) -> None:
        """Mix row i of `parts[k]`, in the dtypes of `model`, into `digests[k, i]`."""
        for index, part in enumerate(parts):
            digest_arrays(model, part, digests[index])

    def copy(self, target: Columns, source: Columns, count: int) -> None:
        """Write the first `count` rows of `source`, from any place, in bounded memory."""
        for rows in chunks(count, _memory.row_bytes(columns.placeholders(source))):
            self.write(target, rows, self.accept(columns.take(source, rows)))


def chunks(count: int, row_bytes: int) -> Iterator[slice]:
    """Slices of a few megabytes each, which cover `count` rows."""
    size = max(1, _CHUNK_BYTES // max(row_bytes, 64))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def digest_arrays(model: Columns, values: Any, digests: np.ndarray) -> None:
    """Mix each row of `values`, in the dtypes of `model`, into its entry of `digests`."""
    if type(model) is not np.ndarray:
        for key in model if isinstance(model, dict) else range(len(model)):
            digest_arrays(model[key], values[key], digests)
        return
    values = np.ascontiguousarray(values, model.dtype)
    if model.dtype.hasobject:
        hashes = [hashlib.sha256(pickle.dumps(row.tolist(), 4)).digest() for row in values[:, None]]
        values = np.array(hashes, "S32")
    _links.digest(values.reshape(len(digests), -1).view(np.uint8), digests)
