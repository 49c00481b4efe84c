"""A store whose columns are tensors. Its tables stay on the host, so draws are the same there."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trajkit.data._shared import Columns, ColumnsT, columns, tensors
from trajkit.replay._place import Place, check_fits, digest_arrays

# SplitMix64's constants, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class OnDevice(Place):
    """Text, objects, and numbers that no tensor holds exactly, stay in host arrays."""

    device: torch.device

    def __init__(self, device: object) -> None:
        try:
            self.device = torch.empty(0, device=device).device  # "cuda" gains its number
        except (RuntimeError, TypeError, AssertionError, ImportError) as error:
            reason = str(error).splitlines()[0]
            raise ValueError(f"Cannot use device={device!r:.80}: {reason:.200}") from None
        self._process = os.getpid()

    def check_process(self) -> None:
        if os.getpid() != self._process and self.device.type != "cpu":
            raise RuntimeError(
                f"This replay buffer's memory on {self.device} belongs to the process that this "
                "one was forked from. Use it there, or pickle it there and send a copy."
            )

    def check_room(self, capacity: int, table_bytes: int, column_bytes: int, is_new: bool) -> None:
        is_host = self.device.type == "cpu"
        check_fits(capacity, table_bytes + column_bytes * is_host)
        if is_new and not is_host:
            # torch keeps the freed block for the columns that the first batch will need.
            self._allocate(capacity, (column_bytes,), torch.uint8)

    def new_columns(self, model: ColumnsT, count: int) -> ColumnsT:
        def new(leaf: np.ndarray) -> object:
            if leaf.dtype.kind not in "biuf" or leaf.dtype.str[1:] in ("u8", "f16"):
                return columns.zeros(leaf, count)
            shape, dtype = (count, *leaf.shape[1:]), tensors.held_dtype(leaf.dtype, self.device)
            with torch.inference_mode(False):  # or it could be written only in that mode
                return self._allocate(count, shape, dtype).zero_()

        return columns.map_leaves(new, model)

    def accept(self, values: ColumnsT) -> ColumnsT:
        return values

    def deliver(self, values: Mapping[str, object]) -> dict[str, Any]:
        return columns.to_device(dict(values), self.device)

    def write(self, target: Columns, rows: np.ndarray | slice, values: object) -> None:
        index = None

        def write_leaf(leaf: torch.Tensor, new: np.ndarray | torch.Tensor) -> None:
            nonlocal index
            if isinstance(leaf, np.ndarray):
                leaf[rows] = columns.as_array(new)
                return
            new = tensors.move(new, self.device).detach()
            if isinstance(rows, slice):
                leaf[rows].copy_(new)
                return
            if index is None:
                index = tensors.index_on(rows.ravel(), self.device)
            leaf.index_copy_(0, index, new.to(leaf.dtype).reshape(rows.size, *leaf.shape[1:]))

        columns.map_leaves(write_leaf, target, values)

    def digest(self, model: Columns, parts: tuple[Columns, ...], digests: np.ndarray) -> None:
        """Computed on the device. Only the digests are fetched, in one wait."""
        totals = torch.zeros(digests.shape, dtype=torch.int64, device=self.device)

        def mix_in(
            stored: torch.Tensor, empty: np.ndarray, *leaves: np.ndarray | torch.Tensor
        ) -> None:
            if isinstance(stored, np.ndarray):
                for leaf, row in zip(leaves, digests):
                    digest_arrays(empty, columns.as_array(leaf), row)
                return
            working_bytes = 16 * len(leaves) * math.prod(empty.shape[1:])
            for rows in columns.chunks(digests.shape[1], working_bytes):
                moved = [tensors.move(leaf[rows], self.device).to(stored.dtype) for leaf in leaves]
                totals[:, rows] = _mix(totals[:, rows] + _sum_of_mixed_words(torch.stack(moved)))

        columns.map_leaves(mix_in, self.new_columns(model, 0), model, *parts)
        digests += totals.cpu().numpy()

    def _allocate(self, count: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self.device)
        except RuntimeError as error:
            size = math.prod(shape) * dtype.itemsize
            raise MemoryError(
                f"{count:,} steps need {size / 2**30:,.1f} GiB on {self.device}, which has no "
                "room for that. Lower the capacity, store smaller observations (uint8 images; "
                "single frames, with frame_stack=), or leave out device=."
            ) from error


def _sum_of_mixed_words(values: torch.Tensor) -> torch.Tensor:
    """int64 `[K, N]` from the bytes of `[K, N, ...]` values. A word's position counts."""
    data = values.reshape(*values.shape[:2], math.prod(values.shape[2:]))
    if not data.shape[2]:
        return data.long().sum(2)
    size = math.gcd(data.shape[2] * data.element_size(), 8)
    word = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[size]
    words = data.contiguous().view(-1).view(word).view(*data.shape[:2], -1).long()
    positions = torch.arange(1, words.shape[2] + 1, device=words.device)
    return _mix(words + _mix(positions * _GOLDEN)).sum(2)


def _mix(words: torch.Tensor) -> torch.Tensor:
    """SplitMix64's finaliser. The masks make torch's shifts of signed integers unsigned."""
    for shift, factor in _ROUNDS:
        words = (words ^ ((words >> shift) & (2 ** (64 - shift) - 1))) * factor
    return words ^ ((words >> 31) & (2**33 - 1))
