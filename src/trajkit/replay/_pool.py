"""Where observations are kept, each once, for steps to refer to by row."""

import hashlib
import pickle
from typing import Any

import numpy as np

from trajkit.data._shared import Columns, columns
from trajkit.replay import _layout, _links
from trajkit.replay._links import TRASH


class Pool:
    """Rows of observations: a main block of fixed size, then a spare one that can grow.

    How many rows a buffer needs depends on how long its episodes are. Growing a single block
    would hold two copies of it for a moment, and it may fill most of the memory.
    """

    def __init__(self, main: Columns, spare: Columns | None = None) -> None:
        self.main, self.spare = main, spare
        self.n_main = columns.n_rows(main)

    def like(self, model: Columns) -> "Pool":
        """A pool with these values, in the dtypes of `model`."""
        spare = None if self.spare is None else _layout.cast(self.spare, model)
        return Pool(_layout.cast(self.main, model), spare)

    def grown(self, size: int) -> "Pool":
        """A pool with these values, and `size` rows."""
        spare = columns.zeros(self.main, size - self.n_main)
        if self.spare is not None:
            columns.put(spare, slice(columns.n_rows(self.spare)), self.spare)
        return Pool(self.main, spare)

    def read(self, rows: np.ndarray) -> Columns:
        """Copies of the observations in `rows`, which may have any shape."""
        if self.spare is None:
            return columns.take(self.main, rows)
        beyond = rows >= self.n_main
        values = columns.take(self.main, np.where(beyond, TRASH, rows))
        return columns.put(values, beyond, columns.take(self.spare, rows[beyond] - self.n_main))

    def write(self, rows: np.ndarray, values: Columns) -> None:
        """Set `rows`, which may have any shape. The dtypes must hold the values."""
        if self.spare is not None:
            beyond = rows >= self.n_main
            if np.count_nonzero(beyond):
                assign(self.spare, rows[beyond] - self.n_main, columns.take(values, beyond))
                rows = np.where(beyond, TRASH, rows)
        assign(self.main, rows, values)


def assign(target: Columns, rows: np.ndarray | slice, values: Any) -> None:
    """`target[rows] = values`, leaf by leaf, in place."""
    if type(target) is np.ndarray:
        target[rows] = values
    elif target:
        for key in target if isinstance(target, dict) else range(len(target)):
            assign(target[key], rows, values[key])


def digest(model: Columns, values: Any, digests: np.ndarray) -> None:
    """Mix each row of `values`, in the dtypes of `model`, into its entry of `digests`."""
    if type(model) is not np.ndarray:
        for key in model if isinstance(model, dict) else range(len(model)):
            digest(model[key], values[key], digests)
        return
    values = np.ascontiguousarray(values, model.dtype)
    if model.dtype.hasobject:
        hashes = [hashlib.sha256(pickle.dumps(row.tolist(), 4)).digest() for row in values[:, None]]
        values = np.array(hashes, "S32")
    _links.digest(values.reshape(len(digests), -1).view(np.uint8), digests)
