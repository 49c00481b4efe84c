"""Where a store keeps its columns. This is memory; `_device` and `_directory` are the others."""

import hashlib
import math
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajkit._util.memory import memory_limit
from trajkit.data._shared import Columns, ColumnsT, Space, columns, map_space
from trajkit.replay import _links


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
        check_fits(capacity, table_bytes + column_bytes)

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
        for rows in columns.chunks(count, columns.placeholders(source)):
            self.write(target, rows, self.accept(columns.take(source, rows)))


def check_fits(capacity: int, n_bytes: int) -> None:
    """Raise MemoryError if a buffer of `capacity` steps and `n_bytes` in all cannot fit.

    Zeros take no memory until they are written, so the system would kill the process hours later.
    """
    limit = memory_limit()
    if n_bytes > limit:
        raise MemoryError(
            f"A capacity of {capacity:,} steps needs {n_bytes / 2**30:,.1f} GiB of memory, but "
            f"this machine has {limit / 2**30:,.1f} GiB, enough for "
            f"{capacity * limit // n_bytes:,} at most. Lower the capacity, or store smaller "
            "observations (uint8 images; single frames, with frame_stack=)."
        )


def sample_bytes(space: Space) -> int:
    """The size of one sample of `space`, as far as it says."""

    def size(leaf: object) -> int:
        shape, dtype = getattr(leaf, "shape", None), getattr(leaf, "dtype", None)
        return 0 if shape is None or dtype is None else math.prod(shape) * np.dtype(dtype).itemsize

    sizes: object = map_space(size, space)
    return sum(n_bytes for _, n_bytes in columns.leaves(sizes))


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
