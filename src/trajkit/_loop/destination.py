"""Writing large observations straight to their place in a batch."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import Columns, KeyPath, columns

PLACED_FIELDS = ("observations", "last_observations")


@dataclasses.dataclass
class Destination:
    """Memory that has been set aside for the large columns of a worker's next batches.

    Attributes:
        free: `[rows, ...]` arrays that are filled from the front, by the path of a leaf, such as
            `("observations", "camera")`.
    """

    free: dict[KeyPath, np.ndarray]

    def tables(self, n_lanes: int, n_ticks: int) -> dict[KeyPath, np.ndarray]:
        """The next free rows as `[lanes, ticks, ...]`, by the path within the observations."""
        count = n_lanes * n_ticks
        return {
            path[1:]: array[:count].reshape(n_lanes, n_ticks, *array.shape[1:])
            for path, array in self.free.items()
            if path[0] == "observations" and len(array) >= count
        }

    def adopt(self, batch: TrajectoryBatch) -> TrajectoryBatch:
        """The batch with its large columns here: copied, unless they were recorded in `tables`.

        A column stays where it is if there is no room, or if its dtype is not its space's.
        """
        fields, placed = batch._stored_fields(), {}
        for path, leaf in columns.leaves({name: fields[name] for name in PLACED_FIELDS}):
            free = self.free.get(path)
            if free is not None and _fits(leaf, free):
                placed[path], self.free[path] = free[: len(leaf)], free[len(leaf) :]
                if address(leaf) != address(free):
                    placed[path][:] = leaf
        return TrajectoryBatch._trusted(batch.env_spec, **with_leaves(fields, placed))


class LaneTable:
    """One leaf of the observations, recorded lane by lane, which is the order of a batch.

    Args:
        array: `[lanes, ticks, ...]`. It is swapped for a copy if the rows do not fit it.
    """

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._is_empty = True

    def write(self, tick: int, lanes: np.ndarray, rows: np.ndarray) -> None:
        """Copy in what `lanes` show at this tick of the batch."""
        array = self._array
        check_row_shape(rows.shape[1:], array.shape[2:])
        if rows.dtype != array.dtype:
            if self._is_empty:
                array = np.empty(array.shape, rows.dtype)
            with np.errstate(invalid="ignore"):  # the ticks to come hold anything
                array = array.astype(np.result_type(array, rows), copy=False)
        if tick == array.shape[1]:
            array = np.concatenate([array, array[:, :1]], axis=1)
        array[lanes if len(lanes) < len(array) else slice(None), tick] = rows
        self._array, self._is_empty = array, False

    def read(self, lanes: np.ndarray, start_ticks: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """These trajectories, end to end: a view, once the ticks between them are closed up."""
        rows = self._array.reshape(-1, *self._array.shape[2:])
        return close_gaps(rows, lanes * self._array.shape[1] + start_ticks, lengths)


def check_row_shape(shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Raise unless an observation has the shape of a table's, since assignment would broadcast."""
    if shape != expected:
        raise ValueError(
            f"observations must have one structure and shape throughout, but got "
            f"{list(expected)} and {list(shape)}"
        )


def close_gaps(array: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Move these ascending runs of rows to the front of `array`, in place, and return them."""
    targets = lengths.cumsum() - lengths
    total, shifts = int(lengths.sum()), starts - targets
    # With one axis, numpy moves overlapping memory without a temporary copy.
    flat, width = array.reshape(-1), array[0].size
    firsts = np.flatnonzero(np.diff(shifts, prepend=0))
    bounds = itertools.pairwise([*targets[firsts].tolist(), total])
    for shift, (start, stop) in zip(shifts[firsts].tolist(), bounds):
        flat[start * width : stop * width] = flat[(start + shift) * width : (stop + shift) * width]
    return array[:total]


def first_rows(parts: Sequence[object], whole: np.ndarray) -> np.ndarray | None:
    """Where in `whole` each part begins. None unless all are runs of its rows, in order."""
    starts, stop = [], 0
    for part in parts:
        if not isinstance(part, np.ndarray) or not _fits(part, whole[stop:]):
            return None
        start, rest = divmod(address(part) - address(whole), whole.strides[0])
        if rest or not stop <= start <= len(whole) - len(part) or not part.flags.c_contiguous:
            return None
        starts.append(start)
        stop = start + len(part)
    return np.array(starts)


def join_in_place(
    batches: Sequence[TrajectoryBatch], arrays: dict[KeyPath, np.ndarray]
) -> TrajectoryBatch:
    """As `concatenate`, but columns that lie in `arrays`, in order, are not copied.

    The batches must not be used afterwards, since any gaps between them are closed.
    """
    fields = [batch._stored_fields() for batch in batches]
    leaves = [dict(columns.leaves({name: own[name] for name in PLACED_FIELDS})) for own in fields]
    joined = {}
    for path, whole in arrays.items():
        parts = [own[path] for own in leaves]
        if (starts := first_rows(parts, whole)) is not None:
            lengths = np.array(list(map(len, parts)))
            joined[path] = close_gaps(whole[starts[0] :], starts - starts[0], lengths)
    rest = [
        TrajectoryBatch._trusted(
            batch.env_spec, **with_leaves(own, {path: no_columns(found[path]) for path in joined})
        )
        for batch, own, found in zip(batches, fields, leaves)
    ]
    batch = TrajectoryBatch.concatenate(*rest)
    return TrajectoryBatch._trusted(batch.env_spec, **with_leaves(batch._stored_fields(), joined))


def with_leaves(
    nested: dict[str, Columns], leaves: dict[KeyPath, np.ndarray]
) -> dict[str, Columns]:
    """A shallow copy of a batch's fields, with the leaves at these paths replaced."""
    nested = dict(nested)
    for (name, *path), leaf in leaves.items():
        nested[str(name)] = with_leaf(nested[str(name)], tuple(path), leaf)
    return nested


def with_leaf(nested: Columns, path: KeyPath, leaf: np.ndarray) -> Columns:
    """A shallow copy with the leaf at `path` replaced."""
    if isinstance(nested, np.ndarray) or not path:
        return leaf
    items = enumerate(nested) if isinstance(nested, tuple) else nested.items()
    new = {key: with_leaf(own, path[1:], leaf) if key == path[0] else own for key, own in items}
    return tuple(new.values()) if isinstance(nested, tuple) else new


def no_columns(leaf: np.ndarray) -> np.ndarray:
    """`[rows, 0]`: holds the place of a leaf that is kept elsewhere."""
    return np.empty((len(leaf), 0), np.uint8)


def address(array: np.ndarray) -> int:
    """That of its first byte."""
    return array.__array_interface__["data"][0]


def _fits(rows: np.ndarray, room: np.ndarray) -> bool:
    return (
        type(rows) is np.ndarray
        and (rows.dtype, rows.shape[1:]) == (room.dtype, room.shape[1:])
        and len(rows) <= len(room)
    )
