"""The checkpoint file: blocks of bytes, each with a checksum.

All numbers are little-endian. After 16 bytes of magic come the version (4 bytes) and the number of
blocks (4); for each block its size (8), its CRC-32 (4) and whether it is read-only (4); the CRC-32
of all that (4); and the blocks, each starting at a multiple of 64.
"""

import gc
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from trajkit._util.files import Path, atomic_write, sync
from trajkit.io import FormatError

T = TypeVar("T")

VERSION = 2  # of what the blocks hold too; their layout is the same in all versions
_MAGIC = b"\x89trajkit ckpt\r\n\x1a"
_START, _BLOCK, _CHECKSUM = struct.Struct("<16sII"), struct.Struct("<QII"), struct.Struct("<I")
_ALIGNMENT = 64
# A read-only block of this size is mapped, not read: it may be a replay buffer beyond memory.
_MAPPED_BYTES = 64 << 20


def write_blocks(path: Path, blocks: Sequence[memoryview], like: Path | None = None) -> None:
    """Write the file, all or nothing, from the blocks' own memory, with `like`'s permissions."""
    table_size = _START.size + len(blocks) * _BLOCK.size + _CHECKSUM.size
    starts = _starts(table_size, [len(block) for block in blocks])
    table = [_START.pack(_MAGIC, VERSION, len(blocks))]
    with atomic_write(path, size=starts[-1] + len(blocks[-1]), like=like) as file:
        for start, block in zip(starts, blocks):
            file.seek(start)
            file.write(block)
            table.append(_BLOCK.pack(len(block), zlib.crc32(block), block.readonly))
        file.seek(0)
        file.write(header := b"".join(table))
        file.write(_CHECKSUM.pack(zlib.crc32(header)))
        sync(file)  # even the first one: the machine may be taken away


def use_blocks(path: Path, use: Callable[[list[memoryview]], T]) -> T:
    """`use(blocks)`, which will not depend on the file. Raises FormatError unless that is whole.

    A mapped block is only for copying from. If the result keeps one, it is made again, with that
    block in memory.
    """
    with open(path, "rb") as file:
        places = _read_table(file, path)
        large = {each for each in places if each.is_read_only and each.size >= _MAPPED_BYTES}
        while True:
            blocks, mapped = _read(file, places, large)
            checksums = [place.checksum for place in places]
            _require(checksums == list(map(zlib.crc32, blocks)), path, "is damaged")
            result = use(blocks)
            del blocks
            if mapped:
                gc.collect()
            if not mapped:
                return result
            large -= set(mapped)
            del result


def checksum_of(blocks: Sequence[memoryview]) -> int:
    return _joined(map(zlib.crc32, blocks))


def checksum_in(path: Path) -> int:
    """`checksum_of` the file's blocks, from its table alone."""
    with open(path, "rb") as file:
        return _joined(place.checksum for place in _read_table(file, path))


def _joined(checksums: Iterable[int]) -> int:
    return zlib.crc32(b"".join(map(_CHECKSUM.pack, checksums)))


class _Place(NamedTuple):
    start: int
    size: int
    checksum: int
    is_read_only: bool


def _read_table(file: BinaryIO, path: Path) -> list[_Place]:
    file_size = os.fstat(file.fileno()).st_size
    start = file.read(_START.size)
    if not start or not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise FormatError(
            f"{os.fspath(path)} is not a trajkit checkpoint. For a file that trajkit.save "
            "wrote, use trajkit.load."
        )
    _require(len(start) == _START.size, path, "is cut short")
    _, version, count = _START.unpack(start)
    if version > VERSION:
        raise FormatError(
            f"{os.fspath(path)} is a checkpoint of version {version}, but this trajkit reads "
            f"up to version {VERSION}. Upgrade trajkit."
        )
    table_size = _START.size + count * _BLOCK.size + _CHECKSUM.size
    _require(table_size <= file_size, path, "is cut short")
    table = file.read(count * _BLOCK.size)
    (checksum,) = _CHECKSUM.unpack(file.read(_CHECKSUM.size))
    _require(count > 1 and checksum == zlib.crc32(start + table), path, "is damaged")
    sizes, *others = zip(*_BLOCK.iter_unpack(table))
    starts = _starts(table_size, sizes)
    _require(starts[-1] + sizes[-1] <= file_size, path, "is cut short")
    return list(map(_Place, starts, sizes, *others))


def _read(
    file: BinaryIO, places: list[_Place], large: set[_Place]
) -> tuple[list[memoryview], "weakref.WeakValueDictionary[_Place, np.ndarray]"]:
    """The blocks, and those of them that are mapped, for as long as anything uses them."""
    whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if large else b""
    blocks, mapped = [], weakref.WeakValueDictionary[_Place, np.ndarray]()
    for place in places:
        if place in large:
            block = mapped[place] = np.frombuffer(whole, np.uint8, place.size, place.start)
        else:
            file.seek(place.start)
            block = np.fromfile(file, np.uint8, place.size)
        blocks.append(block.data)
    return blocks, mapped


def _starts(table_size: int, sizes: Sequence[int]) -> list[int]:
    starts, end = [], table_size
    for size in sizes:
        starts.append(-(-end // _ALIGNMENT) * _ALIGNMENT)
        end = starts[-1] + size
    return starts


def _require(is_whole: bool, path: Path, problem: str) -> None:
    if not is_whole:
        raise FormatError(f"The checkpoint {os.fspath(path)} {problem}. Use an earlier one.")
