"""What chooses trajectories, episodes or windows."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

Index: TypeAlias = int | np.integer | slice | Sequence[int] | np.ndarray


def choose(index: Index, count: int, noun: str) -> np.ndarray:
    """int64 `[n]`: the positions, among `count`, that an int, slice, mask or index array names."""
    if isinstance(index, slice):
        return np.arange(*index.indices(count))
    chosen = np.asarray(index)
    if chosen.dtype == bool and chosen.shape == (count,):
        return np.flatnonzero(chosen)
    if isinstance(index, tuple) or (chosen.size and chosen.dtype.kind not in "iu"):
        raise TypeError(
            f"Index a dataset by int, slice, mask of {count} or index array, not {index!r:.60}"
        )
    for extreme in (int(chosen.min()), int(chosen.max())) if chosen.size else ():
        if not -count <= extreme < count:
            raise IndexError(f"No {noun} {extreme} in a dataset of {count}")
    return chosen.reshape(-1).astype(np.int64) % count
