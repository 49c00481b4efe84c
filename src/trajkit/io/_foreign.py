"""Other libraries' datasets, given only a path: what is there, and reading it in bounded memory."""

import errno
import math
import os
import shutil
import tempfile
from typing import Any

import numpy as np

from trajkit._util.files import Path
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import columns
from trajkit.io._flat_arrays import UnreadArray, open_arrays
from trajkit.io._from_arrays import convert
from trajkit.io._layouts import find_layout
from trajkit.io._robomimic import is_robomimic

_MOST_BYTES_IN_MEMORY = 64 << 20


def demonstrations_at(path: Path) -> str | None:
    """Whose they are: "lerobot" or "robomimic". None for any other file."""
    return "lerobot" if os.path.isdir(path) else "robomimic" if is_robomimic(path) else None


def read_flat(
    path: Path, layout: str | None, limit: int | None, scratch: str
) -> tuple[str, TrajectoryBatch, list[str]]:
    """The layout, the data and any doubts. Large arrays are kept in files in `scratch`."""
    with open_arrays(path) as arrays:
        layout = layout or find_layout(arrays)
        return layout, *convert(arrays, layout, None, limit, lambda found: _read(found, scratch))


def _read(arrays: dict[str, Any], scratch: str) -> dict[str, Any]:
    from tqdm import tqdm

    total = columns.n_bytes(arrays)
    is_large = total > _MOST_BYTES_IN_MEMORY
    if is_large:
        os.makedirs(scratch, exist_ok=True)
        if total > shutil.disk_usage(scratch).free:
            message = f"its arrays need {total / 1e9:,.1f} GB, more than is free in {scratch}"
            raise OSError(errno.ENOSPC, message)

    def read(unread: UnreadArray) -> np.ndarray:
        if is_large and unread.dtype.kind in "biuf" and math.prod(unread.shape) > 1:
            with tempfile.TemporaryFile(dir=scratch) as file:
                array = np.asarray(np.memmap(file, unread.dtype, "w+", shape=unread.shape))
        else:
            array = np.empty(unread.shape, unread.dtype)
        for n_bytes in unread.fill(array):
            bar.update(n_bytes)
        return array

    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        return columns.map_leaves(read, arrays)
