"""Finding NaN, infinite and out-of-bounds values in a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from trajkit._state import restore
from trajkit.data import _columns as columns
from trajkit.data._nested import KeyPath
from trajkit.data._spec import Bounds, bounds_of, flat_dim, kind_of
from trajkit.data._trajectory_columns import TrajectoryColumns

_BLOCK = 1 << 22  # values checked at a time, so that a mapped file is never all in memory


class Finding(NamedTuple):
    """One kind of bad value in one column of one trajectory."""

    field: str
    problem: str
    trajectory: int
    step: int
    count: int  # type: ignore[assignment]

    def __str__(self) -> str:
        more = f" and {self.count - 1} later steps" if self.count > 1 else ""
        where = f"trajectory {self.trajectory}, step {self.step}"
        return f"{self.field} is {self.problem} at {where}{more}"

    def __reduce__(self) -> tuple[object, ...]:
        return restore, ("finding", *self)


def find_problems(batch: TrajectoryColumns) -> list[Finding]:
    """All findings, in order of trajectory and step. A final observation is at step `length`."""
    spec = batch.env_spec
    findings = []
    for field, space, per_step in (
        ("observations", spec.observation_space, True),
        ("last_observations", spec.observation_space, False),
        ("actions", spec.action_space, True),
        ("env_infos", None, True),
        ("agent_infos", None, True),
        ("episode_infos", None, False),
        ("last_agent_infos", None, False),
    ):
        for path, column in columns.leaves(getattr(batch, field)):
            name = columns.path_name(field, path)
            for problem, rows in _bad_rows(column, _bounds(space, path, column)):
                if per_step:
                    owners = np.searchsorted(batch._stops, rows, "right")
                    steps = rows - batch._starts[owners]
                elif field == "episode_infos":
                    owners, steps = rows, np.zeros_like(rows)
                else:
                    owners, steps = rows, batch.lengths[rows]
                findings += [
                    Finding(name, problem, int(owner), int(steps[first]), int(count))
                    for owner, first, count in zip(
                        *np.unique(owners, return_index=True, return_counts=True)
                    )
                ]
    return sorted(findings, key=lambda finding: (finding.trajectory, finding.step))


def _bounds(space: Any, path: KeyPath, column: np.ndarray) -> Bounds | None:
    """Bounds that broadcast against `column`, which may be in the flat form."""
    if space is None:
        return None
    for key in path:
        space = space.spaces[key]
    if column.dtype.hasobject:
        return None
    if kind_of(space) not in ("dict", "tuple") and column.shape[1:] == (space.shape or ()):
        return bounds_of(space)
    return _flat_bounds(space)


def _flat_bounds(space: Any) -> tuple[np.ndarray, np.ndarray] | None:
    kind = kind_of(space)
    if kind in ("dict", "tuple"):
        children = space.spaces.values() if kind == "dict" else space.spaces
        bounds = [_flat_bounds(child) for child in children]
        if not all(bounds):
            return None
        lows, highs = zip(*filter(None, bounds))
        return np.concatenate(lows), np.concatenate(highs)
    if kind == "box":
        return space.low.ravel(), space.high.ravel()
    if kind == "other":
        return None
    size = flat_dim(space) or 0  # one-hot, or binary
    return np.zeros(size), np.ones(size)


def _bad_rows(column: np.ndarray, bounds: Bounds | None) -> Iterator[tuple[str, np.ndarray]]:
    if column.dtype.hasobject:
        yield "NaN", np.flatnonzero([_has_nan(row) for row in column])
    if column.dtype.kind not in "biuf" or not column.size:
        return
    tests: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
    if column.dtype.kind == "f":
        tests["NaN"] = np.isnan
    if bounds is not None:
        low, high = bounds
        tests["infinite"] = np.isinf
        tests["out of bounds"] = lambda block: ((block < low) | (block > high)) & ~np.isinf(block)
    stride = max(1, _BLOCK * len(column) // column.size)
    for problem, test in tests.items():
        blocks = (column[start : start + stride] for start in range(0, len(column), stride))
        bad = np.concatenate([test(block).reshape(len(block), -1).any(1) for block in blocks])
        yield problem, np.flatnonzero(bad)


def _has_nan(value: object, depth: int = 0) -> bool:
    """Whether there is a NaN anywhere in a cell of an object column."""
    if isinstance(value, np.ndarray | np.generic | float) and np.asarray(value).dtype.kind == "f":
        return bool(np.isnan(value).any())
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = list(value.flat)
    if not isinstance(value, list | tuple) or depth > columns.MAX_DEPTH:
        return False
    return any(_has_nan(item, depth + 1) for item in value)
