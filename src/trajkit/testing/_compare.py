"""Saying where two batches differ."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from trajkit.data import StepType, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import STEP_FIELDS, Columns, KeyPath, columns

Batch: TypeAlias = TrajectoryBatch | TimeStepBatch


def assert_batches_equal(
    actual: TrajectoryBatch | TimeStepBatch,
    expected: TrajectoryBatch | TimeStepBatch,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    dtypes: bool = False,
    provenance: bool = False,
) -> None:
    """Raise AssertionError, naming each field that differs, and where it first does.

    By default it passes exactly when `actual == expected`.

    Args:
        actual: A TrajectoryBatch or a TimeStepBatch.
        expected: A batch of the same class.
        rtol: Relative tolerance for floats, as in `np.isclose`.
        atol: Absolute tolerance for floats.
        dtypes: Require equal dtypes too.
        provenance: Require equal provenance too: `stream_id` and `lane_step` if both have them.
    """
    __tracebackhide__ = True
    found = differences(
        actual, expected, rtol=rtol, atol=atol, dtypes=dtypes, provenance=provenance
    )
    if found:
        raise AssertionError("The batches differ:\n" + "\n".join(f"- {line}" for line in found))


def differences(
    actual: Any,
    expected: Batch,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    dtypes: bool = False,
    provenance: bool = False,
) -> list[str]:
    """A sentence for each column that differs."""
    if not isinstance(expected, TrajectoryBatch | TimeStepBatch):
        raise TypeError(
            f"expected must be a TrajectoryBatch or a TimeStepBatch, not {type(expected).__name__}"
        )
    if getattr(actual, "_FIELDS", None) != expected._FIELDS:
        return [f"got a {type(actual).__name__}, expected a {type(expected).__name__}"]
    found = []
    if actual.env_spec != expected.env_spec:
        found.append(f"env_spec: got {actual.env_spec}, expected {expected.env_spec}")
    if misaligned := _misaligned(actual, expected):
        return [*found, misaligned]

    ours, theirs = actual._compared(), expected._compared()
    if provenance and isinstance(expected, TrajectoryBatch):
        ours["provenance"] = _shared_provenance(actual, expected)
        theirs["provenance"] = _shared_provenance(expected, actual)

    def compare(field: str, path: KeyPath, got: Any, wanted: Any) -> None:
        name = columns.path_name(field, path)
        if _outline(got) != _outline(wanted):
            found.append(f"{name}: got {_outline(got)}, expected {_outline(wanted)}")
        if isinstance(got, dict) and isinstance(wanted, dict):
            for key in filter(got.__contains__, wanted):
                compare(field, (*path, key), got[key], wanted[key])
        elif _outline(got) != _outline(wanted) or wanted is None:
            return
        elif isinstance(wanted, tuple):
            for index, pair in enumerate(zip(got, wanted)):
                compare(field, (*path, index), *pair)
        elif len(rows := _different_rows(got, wanted, rtol, atol)):
            more = f" ({len(rows)} rows differ)" if len(rows) > 1 else ""
            both = got[rows[0]], wanted[rows[0]]
            if field == "step_types":
                values = f": got {StepType(both[0]).name}, expected {StepType(both[1]).name}"
            else:
                values = _both_values(*both, rtol, atol)
            found.append(f"{name} at {place(expected, field, rows[0])}{values}{more}")
        elif dtypes and got.dtype != wanted.dtype:
            found.append(f"{name}: got dtype {got.dtype}, expected {wanted.dtype}")

    for field in theirs:
        compare(field, (), ours[field], theirs[field])
    return found


def first_difference(name: str, got: object, wanted: object, tolerance: float = 0.0) -> str | None:
    """Where two values, or dicts and tuples of them, first differ. None if they do not."""
    ours, theirs = dict(columns.leaves(got)), dict(columns.leaves(wanted))
    for path in {**theirs, **ours}:
        where = columns.path_name(name, path)
        if path not in ours or path not in theirs:
            return f"{where}: only one has it"
        mine, other = np.asarray(ours[path])[None], np.asarray(theirs[path])[None]
        if mine.shape != other.shape:
            return f"{where}: got shape {mine.shape[1:]}, expected {other.shape[1:]}"
        if len(_different_rows(mine, other, tolerance, tolerance)):
            return where + _both_values(mine[0], other[0], tolerance, tolerance)
    return None


def _shared_provenance(batch: TrajectoryBatch, other: TrajectoryBatch) -> Columns | None:
    """The batch's, without the optional keys that the other lacks, as one without streams does."""
    if batch.provenance is None:
        return None
    kept = (other.provenance or batch.provenance).keys()
    return {key: column for key, column in batch.provenance.items() if key in kept}


def _misaligned(actual: Any, expected: Batch) -> str | None:
    """Why the rows of the two cannot be paired, if they cannot."""
    if isinstance(expected, TimeStepBatch):
        same = len(actual) == len(expected)
        return None if same else f"got {len(actual)} steps, expected {len(expected)}"
    if len(actual) != len(expected):
        return f"lengths: got {len(actual)} trajectories, expected {len(expected)}"
    for index in np.flatnonzero(actual.lengths != expected.lengths):
        return (
            f"lengths at trajectory {index}: got {actual.lengths[index]}, "
            f"expected {expected.lengths[index]}"
        )
    return None


def _outline(value: Columns | None) -> str:
    if isinstance(value, Mapping):
        return f"the keys [{', '.join(sorted(map(_show, value)))}]"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return "None" if value is None else f"shape {value.shape}"


def _show(key: object) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)


def _mismatches(got: np.ndarray, wanted: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    """bool, for each element of two arrays of numbers."""
    if (rtol or atol) and "f" in (got.dtype.kind, wanted.dtype.kind):
        return ~np.isclose(got, wanted, rtol, atol, equal_nan=True)
    return (got != wanted) & ((got == got) | (wanted == wanted))


def _are_numbers(*values: object) -> bool:
    return all(isinstance(value, np.ndarray) and value.dtype.kind in "biufc" for value in values)


def _different_rows(got: np.ndarray, wanted: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    if _are_numbers(got, wanted):
        return np.flatnonzero(_mismatches(got, wanted, rtol, atol).any(tuple(range(1, got.ndim))))
    return np.flatnonzero([not same for same in map(columns.equal, got, wanted)])


def _both_values(got: np.ndarray, wanted: np.ndarray, rtol: float, atol: float) -> str:
    if _are_numbers(got, wanted) and got.shape == wanted.shape and got.ndim:
        index = tuple(np.argwhere(_mismatches(got, wanted, rtol, atol))[0].tolist())
        return f", element {list(index)}: got {got[index]}, expected {wanted[index]}"
    return f": got {_show(got)}, expected {_show(wanted)}"


def place(batch: Batch, field: str, row: int) -> str:
    """Where a row of `field` is, in words."""
    if isinstance(batch, TimeStepBatch):
        return f"step {row}"
    if field not in STEP_FIELDS:
        return f"trajectory {row}"
    trajectory = np.searchsorted(batch._stops, row, "right")
    return f"trajectory {trajectory}, step {row - batch._starts[trajectory]}"
