"""Where observations are kept, each once, for steps to refer to by row."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from trajkit.data._shared import Columns, columns
from trajkit.replay._links import TRASH
from trajkit.replay._place import Place


class Pool:
    """Rows of observations: a main block of fixed size, then a spare one that can grow.

    How many rows a buffer needs depends on how long its episodes are. Growing a single block
    would hold two copies of it for a moment, and it may fill most of the memory.
    """

    def __init__(self, place: Place, main: Any, spare: Any = None) -> None:
        self.place, self.main, self.spare = place, main, spare
        self.n_main = columns.n_rows(main)

    def grown(self, model: Columns, size: int) -> "Pool":
        """A pool with these values, and `size` rows."""
        spare = self.place.new_columns(model, size - self.n_main)
        if self.spare is not None:
            self.place.copy(spare, self.spare, columns.n_rows(self.spare))
        return Pool(self.place, self.main, spare)

    def read(self, rows: np.ndarray, key: Hashable = None) -> Columns:
        """Copies of the observations in `rows`, which may have any shape; or of one `key`."""
        main = self.main if key is None else self.main[key]
        if self.spare is None:
            return columns.take(main, rows)
        beyond = rows >= self.n_main
        if not np.count_nonzero(beyond):
            return columns.take(main, rows)
        spare = self.spare if key is None else self.spare[key]
        values = columns.take(main, np.where(beyond, TRASH, rows))
        return columns.put(values, beyond, columns.take(spare, rows[beyond] - self.n_main))

    def write(self, rows: np.ndarray, values: Columns) -> None:
        """Set `rows`, which may have any shape. The dtypes must hold the values."""
        if self.spare is not None:
            beyond = rows >= self.n_main
            if np.count_nonzero(beyond):
                spare_rows = rows[beyond] - self.n_main
                self.place.write(self.spare, spare_rows, columns.take(values, beyond))
                rows = np.where(beyond, TRASH, rows)
        self.place.write(self.main, rows, values)
