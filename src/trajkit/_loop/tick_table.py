"""Tensors that are written a tick at a time, and fetched all at once."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from trajkit._loop.destination import check_row_shape
from trajkit.data._shared import Columns, columns, concatenate_infos, tensors

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

_HUGE_BYTES = 1 << 22
_form_of = operator.attrgetter("shape", "dtype", "requires_grad")


class TickTable:
    """A `[T, lanes, ...]` tensor for each leaf, whose dtype widens if the rows need it.

    Args:
        rows: `[lanes, ...]` tensors, like those to come.
        n_ticks: T.
        by_lane: Lay the memory out lane by lane, as a batch has it. Otherwise, few rows are read.
    """

    def __init__(self, rows: Columns, n_ticks: int, by_lane: bool = False) -> None:
        self._leaves: Columns = columns.map_leaves(lambda leaf: _Leaf(leaf, n_ticks, by_lane), rows)
        self.write = self._leaves.write if isinstance(self._leaves, _Leaf) else self._write_nested

    @property
    def cells(self) -> Columns:
        """Ticks that were not written hold anything."""
        return columns.map_leaves(lambda leaf: leaf.cells, self._leaves)

    def write_endings(self, tick: int, rows: Columns, flags: "tuple[Tensor, Tensor]") -> None:
        """`write`, where only the lanes with one of these `[lanes]` flags will be read."""
        if isinstance(self._leaves, _Leaf):
            self._leaves.write(tick, rows, flags)  # type: ignore[arg-type]
        else:
            self._write_nested(tick, rows)

    def _write_nested(self, tick: int, rows: Columns) -> None:
        columns.map_leaves(lambda leaf, own: leaf.write(tick, own), self._leaves, rows)


class _Leaf:
    def __init__(self, rows: "Tensor", n_ticks: int, by_lane: bool) -> None:
        shape = (len(rows), n_ticks) if by_lane else (n_ticks, len(rows))
        # On a CPU, finding a few rows takes no wait, and leaves most pages of a table untouched.
        self._is_sparse = not by_lane and rows.is_cpu and rows.nbytes * n_ticks >= _HUGE_BYTES
        shape += rows.shape[1:]
        cells = rows.new_empty(shape) if self._is_sparse else _empty(rows, shape)
        self._use(cells.swapaxes(0, 1) if by_lane else cells)

    def write(self, tick: int, rows: "Tensor", flags: "Sequence[Tensor]" = ()) -> None:
        if _form_of(rows) != self._form:
            check_row_shape(rows.shape, self.cells.shape[1:])
            cells, rows = tensors.promote([self.cells, columns.clone(rows)])
            if cells is not self.cells:
                self._use(cells)
        if flags and self._is_sparse:
            lanes = (flags[0] | flags[1]).nonzero()[:, 0]
            self._ticks[tick][lanes] = rows[lanes]
        else:
            self._ticks[tick].copy_(rows)

    def _use(self, cells: "Tensor") -> None:
        self.cells, self._ticks = cells, cells.unbind()
        self._form = _form_of(self._ticks[0])


def _empty(like: "Tensor", shape: tuple[int, ...]) -> "Tensor":
    """On a CPU, large memory is numpy's. It asks for huge pages, which are much quicker to fill."""
    n_bytes = math.prod(shape) * like.itemsize
    if n_bytes < _HUGE_BYTES or not like.is_cpu:
        return like.new_empty(shape)
    return sys.modules["torch"].from_numpy(np.empty(n_bytes, np.uint8)).view(like.dtype).view(shape)


def stack_ticks(ticks: Sequence[Any], n_lanes: int) -> Any:
    """`[T, lanes, ...]` from each tick's columns. Infos may differ from one tick to the next."""
    first = ticks[0]
    if isinstance(first, dict) and all(map(first.keys().__eq__, map(dict.keys, ticks))):
        return {key: stack_ticks([tick[key] for tick in ticks], n_lanes) for key in first}
    are_tensors = tensors.is_tensor(first) and len(set(map(type, ticks))) == 1
    if are_tensors and len(set(map(_form_of, ticks))) == 1:
        torch = sys.modules["torch"]
        if first.nbytes * len(ticks) < _HUGE_BYTES:  # `stack` would make a view of each tick
            return torch.cat(ticks).reshape(len(ticks), *first.shape)
        out = _empty(first, (n_lanes, len(ticks), *first.shape[1:]))
        return torch.stack(ticks, 1, out=out).swapaxes(0, 1)
    rows = concatenate_infos([{"": tick} for tick in ticks], [n_lanes] * len(ticks))[""]
    return columns.map_leaves(lambda leaf: leaf.reshape(len(ticks), n_lanes, *leaf.shape[1:]), rows)


def fetch_together(values: T, device: tensors.Device) -> T:
    """As `columns.fetch`, with one wait for all the tensors on `device`."""
    if device.type == "cpu":
        return columns.fetch(values)
    torch = sys.modules["torch"]
    found = {
        id(leaf): leaf.float() if leaf.dtype is torch.bfloat16 else leaf
        for _, leaf in columns.leaves(values)
        if tensors.is_tensor(leaf) and leaf.device == device
    }
    parts = [leaf.contiguous().view(-1).view(torch.uint8) for leaf in found.values()]
    data, arrays = columns.as_array(torch.cat(parts)), {}
    for (key, leaf), part in zip(found.items(), parts):
        own, data = data[: len(part)].copy(), data[len(part) :]
        arrays[key] = own.view(tensors.numpy_dtype(leaf)).reshape(leaf.shape)
    return columns.fetch(columns.map_leaves(lambda leaf: arrays.get(id(leaf), leaf), values))
