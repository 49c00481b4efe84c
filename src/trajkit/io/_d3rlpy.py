"""d3rlpy's files as flat arrays. Since its version 2, each episode has arrays of its own."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from trajkit.data._shared import columns
from trajkit.io._flat_arrays import UnreadArray, UnreadArrays

_ABOUT_THE_FILE = ("version", "discrete_action")


def flat_arrays(arrays: UnreadArrays, doubts: list[str]) -> UnreadArrays:
    if "discrete_action" in arrays and "version" not in arrays:
        doubts.append(
            "the file has no version, and d3rlpy's first versions stored each reward one row "
            "after its action; the rewards are left where they are"
        )
    if "num_episodes" not in arrays:
        return {name: array for name, array in arrays.items() if name not in _ABOUT_THE_FILE}
    count = int(_scalar(arrays, "num_episodes"))
    if not 0 < count < len(arrays):
        raise ValueError(f"num_episodes is {count}, but there are {len(arrays)} arrays")
    if f"rewards_{count}" in arrays:
        raise ValueError(f"num_episodes is {count}, but there are more")
    names = "observations", "actions", "rewards"
    episodes = [{name: _field(arrays, f"{name}_{k}") for name in names} for k in range(count)]
    stops: list[int] = []
    for k, episode in enumerate(episodes):
        rows = {leaf.shape[:1] for _, leaf in columns.leaves(episode)}
        if len(rows) > 1 or rows & {(), (0,)}:
            raise ValueError(
                f"the arrays of episode {k} must have equally many rows, but got {rows}"
            )
        stops.append(rows.pop()[0] + (stops[-1] if stops else 0))
    last_rows = np.array(stops) - 1
    is_terminal = np.array([bool(_scalar(arrays, f"terminated_{k}")) for k in range(count)])
    return {
        **columns.map_leaves(UnreadArray.joined, *episodes),
        "terminals": _flags(last_rows[is_terminal], stops[-1]),
        "timeouts": _flags(last_rows[~is_terminal], stops[-1]),
    }


def _field(arrays: UnreadArrays, name: str) -> object:
    """An array, or the tuple of `name_0`, `name_1` and so on."""
    names = itertools.takewhile(arrays.__contains__, (f"{name}_{j}" for j in itertools.count()))
    if not (field := arrays.get(name) or tuple(arrays[each] for each in names)):
        raise ValueError(f"the array {name} is missing")
    return field


def _scalar(arrays: dict[str, Any], name: str) -> np.ndarray:
    if getattr(arrays.get(name), "shape", None) != ():
        raise ValueError(f"{name} is missing, or is not one number")
    return arrays[name].read()


def _flags(rows: np.ndarray, count: int) -> UnreadArray:
    def fill(target: np.ndarray) -> Iterator[int]:
        target[:] = False
        target[rows] = True
        yield count

    return UnreadArray((count,), np.dtype(bool), fill)
