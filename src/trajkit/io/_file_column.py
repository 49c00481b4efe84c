"""Scattered rows of a dataset's column, read from a mapping of its file in one gather."""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

import numpy as np

from trajkit.data._shared import columns
from trajkit.io._arrays import PAGE, WORD, StoredArray, round_up
from trajkit.io._container import Preamble, parsing
from trajkit.io._objects import StoredObjects

_PAGES_AT_ONCE = 256  # so that they are summed in the processor's cache
# Verifying a page at its first read doubles the cost of that read, in each forked worker and epoch.
# So it is done up front, unless that would take more than a few seconds.
_MOST_BYTES_UP_FRONT = 4 << 30


class FileColumn:
    """An array that has a part in each append. No page is read before it is verified.

    `reading` opens the file, for the columns that cannot be gathered: text, objects, and numbers
    that have no bytes.
    """

    def __init__(
        self,
        path: str,
        mapping: mmap.mmap,
        parts: Sequence[StoredArray | StoredObjects],
        reading: Callable[[], AbstractContextManager[tuple[BinaryIO, Preamble]]],
    ) -> None:
        self._path, self._mapping, self._parts, self._reading = path, mapping, parts, reading
        self._first_rows = np.cumsum([0, *(part.shape[0] for part in parts)])
        self._shape = parts[0].shape[1:]
        plain = [part for part in parts if isinstance(part, StoredArray) and part.dtype.kind != "U"]
        self._is_plain = len(plain) == len(parts) and 0 not in self._shape
        self._dtypes = list(dict.fromkeys(part.dtype for part in plain))
        self._dtype_of = np.array([self._dtypes.index(part.dtype) for part in plain])
        self._positions = np.array([part.position for part in plain])
        self._sizes = np.array([round_up(part.nbytes, WORD.itemsize) for part in plain])
        self._first_pages = np.append(0, np.cumsum(-(-self._sizes // PAGE)))
        self._is_verified = np.zeros(int(self._first_pages[-1]), bool)
        if plain and self._sizes.sum() <= _MOST_BYTES_UP_FRONT:
            self._verify(np.arange(len(self._is_verified)))
        self._is_all_verified = self._is_verified.all()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """A new array, `[*rows.shape, ...]`."""
        parts = self._first_rows.searchsorted(rows.ravel(), "right") - 1
        local = rows.ravel() - self._first_rows[parts]
        with parsing(self._path):
            values = self._gather(parts, local) if self._is_plain else self._read(parts, local)
        return values.reshape(*rows.shape, *self._shape)

    def _read(self, parts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        with self._reading() as (file, _):
            return columns.concatenate(
                [
                    self._parts[part].read(file, range(row, row + 1))
                    for part, row in zip(parts.tolist(), rows.tolist())
                ]
            )

    def _gather(self, parts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if self._mapping.size() < self._positions[-1] + self._sizes[-1]:
            raise EOFError  # reading the mapping would kill the process
        if len(self._dtypes) == 1:
            return self._gather_as(self._dtypes[0], parts, rows)
        values = np.empty((len(rows), math.prod(self._shape)), np.result_type(*self._dtypes))
        for number, dtype in enumerate(self._dtypes):
            own = self._dtype_of[parts] == number
            values[own] = self._gather_as(dtype, parts[own], rows[own])
        return values

    def _gather_as(self, dtype: np.dtype, parts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        size = math.prod(self._shape) * dtype.itemsize
        offsets = rows * size
        if not self._is_all_verified:
            counts = (offsets + size - 1) // PAGE - offsets // PAGE + 1
            pages = columns.ranges(self._first_pages[parts] + offsets // PAGE, counts)
            if len(bad := self._verify(pages[~self._is_verified[pages]])):
                name = self._parts[0].name
                raise ValueError(f"{name} fails its checksum in the page at byte {bad[0]}")
        return self._spans(size)[self._positions[parts] + offsets].view(dtype)

    def _verify(self, pages: np.ndarray) -> np.ndarray:
        """Note which of these are sound, and give the positions of the others."""
        parts = self._first_pages.searchsorted(pages, "right") - 1
        local = pages - self._first_pages[parts]
        starts = self._positions[parts] + local * PAGE
        ends = self._positions[parts] + self._sizes[parts]  # where the checksums begin
        sums, sizes = starts.astype(WORD), np.minimum(PAGE, ends - starts)
        for size in set(sizes.tolist()):  # an array's last page is shorter
            spans, alike = self._spans(size), np.flatnonzero(sizes == size)
            for first in range(0, len(alike), _PAGES_AT_ONCE):
                some = alike[first : first + _PAGES_AT_ONCE]
                sums[some] += np.einsum("ij->i", spans[starts[some]].view(WORD))
        expected = self._spans(WORD.itemsize)[ends + local * WORD.itemsize].view(WORD)[:, 0]
        self._is_verified[pages] = sums == expected
        return starts[sums != expected]

    def _spans(self, size: int) -> np.ndarray:
        """A view whose row i is the `size` bytes from byte i of the file."""
        shape = len(self._mapping) - size + 1, size
        return np.ndarray(shape, np.uint8, self._mapping, strides=(1, 1))
