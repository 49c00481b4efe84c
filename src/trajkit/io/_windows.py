"""Windows of observations and actions around each step of some episodes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from trajkit._state import Stateful
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import columns
from trajkit.io._index import Index, choose

_FIELDS = ("observations", "actions", "rewards")


class _Dataset(Protocol):
    def _step_columns(self, names: Sequence[str], /) -> dict[str, object]: ...


class Windows(Stateful):
    """What `Episodes.windows` returns.

    The episodes, of `lengths`, are fragments end to end, each of `sizes[i]` rows of the source
    from row `starts[i]`.
    """

    _KIND = "windows"
    _STORED = ("_source", "_steps", "_shifts", "_bounds", "_before", "_after")
    _NOT_STORED = ("_columns",)

    def __init__(
        self,
        source: TrajectoryBatch | _Dataset,
        starts: np.ndarray,
        sizes: np.ndarray,
        lengths: np.ndarray,
        before: int,
        after: int,
    ) -> None:
        self._source, self._before, self._after = source, before, after
        self._steps = np.cumsum(sizes) - sizes  # where each fragment begins among the windows
        self._shifts = starts - self._steps
        self._bounds = np.append(0, np.cumsum(lengths))
        if len(self):
            _ = self._columns  # now, so that forked workers inherit them

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: Index) -> dict[str, Any]:
        steps = choose(index, len(self), "window")
        if not len(steps):
            raise ValueError("A batch needs at least one window, but the index chose none")
        steps = steps.reshape(-1, 1) if isinstance(index, slice) or np.ndim(index) else steps
        episodes = self._bounds.searchsorted(steps, "right")
        first, last = self._bounds[episodes - 1], self._bounds[episodes] - 1
        ahead = steps + np.arange(self._after)
        seen = self._rows(np.maximum(steps + np.arange(-self._before, 1), first))
        taken = self._rows(np.minimum(ahead, last))
        window = {
            name: _take(tree, seen if name == "observations" else taken)
            for name, tree in self._columns.items()
        }
        return {**window, "valids": ahead <= last}

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """What a DataLoader collates: single windows, from one read."""
        return _unstack(self[np.asarray(indices)])

    def __repr__(self) -> str:
        return f"Windows({len(self)} steps, before={self._before}, after={self._after})"

    @cached_property
    def _columns(self) -> dict[str, object]:
        if isinstance(self._source, TrajectoryBatch):
            return {name: getattr(self._source, name) for name in _FIELDS}
        return self._source._step_columns(_FIELDS)

    def _rows(self, steps: np.ndarray) -> np.ndarray:
        return steps + self._shifts[self._steps.searchsorted(steps, "right") - 1]


def _unstack(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        return [dict(zip(tree, row)) for row in zip(*map(_unstack, tree.values()))]
    return list(zip(*map(_unstack, tree)) if isinstance(tree, tuple) else tree)


def _take(tree: object, rows: np.ndarray) -> object:
    return columns.map_leaves(lambda leaf: leaf[rows], tree)
