"""Refusing a buffer that cannot fit, before the system kills the process hours later.

Arrays of zeros take no memory until they are written, so allocating them proves nothing.
"""

import math

import numpy as np

from trajkit._util.memory import memory_limit
from trajkit.data._shared import Columns, Space, columns, map_space


def check_fits(capacity: int, n_bytes: int) -> None:
    """Raise MemoryError if a buffer of `capacity` steps and `n_bytes` in all cannot fit."""
    limit = memory_limit()
    if n_bytes > limit:
        raise MemoryError(
            f"A capacity of {capacity:,} steps needs {n_bytes / 2**30:,.1f} GiB of memory, but "
            f"this machine has {limit / 2**30:,.1f} GiB, enough for "
            f"{capacity * limit // n_bytes:,} at most. Lower the capacity, or store smaller "
            "observations (uint8 images; single frames, with frame_stack=)."
        )


def row_bytes(values: Columns) -> int:
    """The size of one row of `values`."""
    return sum(leaf.itemsize * math.prod(leaf.shape[1:]) for _, leaf in columns.leaves(values))


def sample_bytes(space: Space) -> int:
    """The size of one sample of `space`, as far as it says."""

    def size(leaf: object) -> int:
        shape, dtype = getattr(leaf, "shape", None), getattr(leaf, "dtype", None)
        return 0 if shape is None or dtype is None else math.prod(shape) * np.dtype(dtype).itemsize

    sizes: object = map_space(size, space)
    return sum(n_bytes for _, n_bytes in columns.leaves(sizes))
