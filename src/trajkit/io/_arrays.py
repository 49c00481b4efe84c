"""One array in a file: its bytes, then a checksum for each page of them.

Checksums by page let any range of rows be verified without reading the rest. They are sums, which
numpy computes while a chunk is still in the processor's cache; a CRC would cost more than the read.
"""

import math
import mmap
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar

import numpy as np

from trajkit.io import _values as values

PAGE = 4096
Item = TypeVar("Item")
Result = TypeVar("Result")

WORD = np.dtype("<u8")
_CHUNK = 512 * PAGE
_MIN_BYTES_FOR_THREADS = 4 * _CHUNK
_CAN_PREAD = hasattr(os, "preadv")  # which lets threads share a file


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def extent(nbytes: int) -> int:
    """The room that an array of `nbytes` takes in a file."""
    return round_up(nbytes, WORD.itemsize) + round_up(nbytes, PAGE) // PAGE * WORD.itemsize


def write_array(file: BinaryIO, array: np.ndarray) -> None:
    """Write `array` in C order at the file's position. A strided one is never copied whole."""
    if array.size:
        position = file.tell()
        # With threads, each chunk is summed while it is written.
        sums = _map(_page_sums, _write_chunks(file, array), array.nbytes)
        file.write(_checksums(sums, position).data)


def _write_chunks(file: BinaryIO, array: np.ndarray) -> Iterator[np.ndarray]:
    rows = np.asarray(array.reshape(-1) if array.flags.c_contiguous else array)
    row_bytes = rows.nbytes // len(rows)
    step = max(_CHUNK, round_up(row_bytes, PAGE))
    for start in range(0, rows.nbytes, step):
        first, skip = divmod(start, row_bytes)
        block = np.ascontiguousarray(rows[first : -(-(start + step) // row_bytes)])
        chunk = block.reshape(-1).view(np.uint8)[skip : skip + step]
        if padding := -len(chunk) % WORD.itemsize:
            chunk = np.concatenate([chunk, np.zeros(padding, np.uint8)])
        yield chunk
        file.write(chunk.data)


def _read_and_sum(file: BinaryIO, position: int, pages: np.ndarray) -> list[np.ndarray]:
    """Fill `pages`, and return their sums. With threads, the two halves are read at once."""

    def read(part: range) -> list[np.ndarray]:
        sums = []
        for offset in part:
            chunk = pages[offset : offset + _CHUNK]
            read_into(file, position + offset, chunk.data)
            sums.append(_page_sums(chunk))
        return sums

    offsets = range(0, len(pages), _CHUNK)
    half = len(offsets) // 2
    first, second = _map(read, [offsets[:half], offsets[half:]], len(pages) if _CAN_PREAD else 0)
    return first + second


def _map(function: Callable[[Item], Result], items: Iterable[Item], nbytes: int) -> list[Result]:
    """On two threads, if the work is on enough bytes."""
    # At exit, where a checkpoint may well be saved, a pool takes no more work.
    if nbytes < _MIN_BYTES_FOR_THREADS or not threading.main_thread().is_alive():
        return list(map(function, items))
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, items))


def _page_sums(chunk: np.ndarray) -> np.ndarray:
    words = chunk.view(WORD)
    whole = len(chunk) // PAGE * PAGE // WORD.itemsize
    if not whole:
        return words.sum(keepdims=True)
    sums = np.einsum("ij->i", words[:whole].reshape(-1, PAGE // WORD.itemsize))
    return sums if whole == len(words) else np.append(sums, words[whole:].sum())


def _checksums(sums: list[np.ndarray], position: int) -> np.ndarray:
    """With each page's position added, data that was zeroed or moved with its sums fails too."""
    joined = np.concatenate(sums)
    joined += np.arange(position, position + len(joined) * PAGE, PAGE, dtype=np.uint64)
    return joined.astype(WORD, copy=False)


def read_into(file: BinaryIO, position: int, buffer: bytearray | memoryview) -> None:
    """Fill `buffer` from `position`. Raises EOFError if the file has shrunk."""
    view = memoryview(buffer).cast("B")
    while len(view):
        if _CAN_PREAD:
            count = os.preadv(file.fileno(), [view], position)
        else:
            file.seek(position)
            count = file.readinto(view)  # type: ignore[attr-defined]
        if not count:
            raise EOFError
        view, position = view[count:], position + count


def map_file(file: BinaryIO) -> mmap.mmap:
    """A read-only mapping, which lasts as long as the arrays that are made from it."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class StoredArray:
    """An array that has been located in a file but not read. `name` is for messages."""

    def __init__(self, name: str, dtype: np.dtype, shape: tuple[int, ...], position: int) -> None:
        self.name, self.dtype, self.shape, self.position = name, dtype, shape, position
        self.nbytes = math.prod(shape) * dtype.itemsize

    def read(self, file: BinaryIO, rows: range | None = None) -> np.ndarray:
        """All of it, or a run of rows, verified."""
        shape, start, stop = self.shape, 0, self.nbytes
        if rows is not None:
            if not 0 <= rows.start <= rows.stop <= shape[0]:
                raise ValueError(f"{self.name} has {shape[0]} rows, not {rows.stop}")
            row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
            start, stop = rows.start * row_bytes, rows.stop * row_bytes
            shape = (len(rows), *shape[1:])
        if start == stop:
            return np.empty(shape, self.dtype)
        first = start // PAGE * PAGE
        pages = self._read_pages(file, first, stop)
        pages.setflags(write=False)  # or a batch would copy its view of them
        array = pages[start - first : stop - first].view(self.dtype).reshape(shape)
        # A few rows should not keep whole pages alive.
        return array.copy() if len(pages) > 1.125 * array.nbytes else array

    def map(self, mapping: mmap.mmap) -> np.ndarray:
        """A read-only view of a mapping of the whole file. Nothing is read or verified."""
        # Unlike np.ndarray(buffer=), this holds the buffer, so it cannot be closed under the view.
        flat = np.frombuffer(mapping, self.dtype, math.prod(self.shape), self.position)
        return flat.reshape(self.shape)

    def verify(self, file: BinaryIO) -> None:
        """Check every page, in bounded memory."""
        for start in range(0, self.nbytes, _CHUNK):
            self._read_pages(file, start, min(start + _CHUNK, self.nbytes))

    def _read_pages(self, file: BinaryIO, start: int, stop: int) -> np.ndarray:
        """The bytes from `start`, where a page begins, to the end of the page that `stop` is in."""
        padded = round_up(self.nbytes, WORD.itemsize)
        pages = np.empty(min(round_up(stop, PAGE), padded) - start, np.uint8)
        position = self.position + start
        found = _checksums(_read_and_sum(file, position, pages), position)
        expected = np.empty_like(found)
        read_into(file, self.position + padded + start // PAGE * WORD.itemsize, expected.data)
        if found.tobytes() != expected.tobytes():
            byte = position + PAGE * int((found != expected).argmax())
            raise ValueError(f"{self.name} fails its checksum in the page at byte {byte}")
        values.check_text(pages, self.dtype)
        return pages
