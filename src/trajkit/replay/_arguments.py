"""Checks of what a buffer's methods are given."""

import warnings
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from trajkit._util.jit import kernel
from trajkit.data._shared import columns


def check_keys(name: str, keys: Iterable[Hashable]) -> tuple[Hashable, ...]:
    try:
        return (keys,) if isinstance(keys, str) else tuple(dict.fromkeys(keys))
    except TypeError:
        raise ValueError(f"{name} must be a list of the keys to keep, but got {keys!r}") from None


def warn_of_single_steps(n_step: int) -> None:
    loss = (
        f"a window of 1 step, not n_step={n_step}"
        if n_step > 1
        else "only its own outcome as a goal"
    )
    warnings.warn(
        f"The steps of a TimeStepBatch are in no known order, so each gets {loss}. Add the "
        "TrajectoryBatch instead.",
        stacklevel=3,
    )


def check_ids(name: str, given: ArrayLike) -> np.ndarray:
    """Step ids as int64, which may share the caller's memory."""
    ids = columns.as_array(given)
    if ids.dtype.kind not in "iu" and ids.size:
        raise ValueError(f"{name} must be a sample's integer {name}, not {ids.dtype}")
    return ids.astype(np.int64, copy=False)


def check_own_ids(name: str, ids: np.ndarray, least: int, added: int) -> None:
    """Refuse flat ids that are not from `least` up to the number of steps ever added."""
    if (row := _first_outside(ids, least, added)) >= 0:
        raise ValueError(
            f"{name} must come from this buffer's samples, but {ids[row]} is not one of its "
            f"{added} steps"
        )


def check_priorities(indices: ArrayLike, priorities: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Flat copies, as int64 and float64, of one length."""
    ids, values = check_ids("indices", indices), columns.as_array(priorities)
    if values.dtype.kind not in "iuf" or values.shape not in (ids.shape, (*ids.shape, 1), ()):
        raise ValueError(
            f"priorities must be numbers, one for each of the indices, of shape {ids.shape}, "
            f"but got {values.dtype} of shape {values.shape}"
        )
    values = values.astype(np.float64).ravel() if values.ndim else np.full(ids.size, float(values))
    if (row := _first_outside(values, 0.0, np.inf)) >= 0:
        raise ValueError(
            f"priorities must be finite and not negative, but entry {row} is {values[row]}"
        )
    return ids.flatten(), values


@kernel
def _first_outside(values: np.ndarray, least: float, stop: float) -> int:
    """The position of the first value that is not in `[least, stop)`, or -1."""
    for row in range(len(values)):
        if not least <= values[row] < stop:
            return row
    return -1
