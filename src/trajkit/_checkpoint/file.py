"""The checkpoint file: blocks of bytes, each with a checksum.

All numbers are little-endian. After 16 bytes of magic come the version (4 bytes) and the number of
blocks (4); for each block its size (8), its CRC-32 (4) and whether it is read-only (4); the CRC-32
of all that (4); and the blocks, each starting at a multiple of 64.
"""

import contextlib
import glob
import mmap
import os
import struct
import zlib
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from trajkit._util.files import Path, atomic_write, sync
from trajkit.io import FormatError

VERSION = 2  # of what the blocks hold too; their layout is the same in all versions
_MAGIC = b"\x89trajkit ckpt\r\n\x1a"
_START, _BLOCK, _CHECKSUM = struct.Struct("<16sII"), struct.Struct("<QII"), struct.Struct("<I")
_ALIGNMENT = 64
# A read-only block of this size is mapped, not read: it may be a replay buffer beyond memory.
_MAPPED_BYTES = 64 << 20


def write_blocks(path: Path, blocks: Sequence[memoryview]) -> None:
    """Write the file, all or nothing, straight from the blocks' own memory."""
    table_size = _START.size + len(blocks) * _BLOCK.size + _CHECKSUM.size
    starts = _starts(table_size, [len(block) for block in blocks])
    table = [_START.pack(_MAGIC, VERSION, len(blocks))]
    directory, name = os.path.split(os.path.realpath(path))
    stem = os.path.join(directory, f".{name[:200]}.partial-")
    for left_by_a_kill in glob.glob(f"{glob.escape(stem)}*"):
        with contextlib.suppress(OSError):
            os.remove(left_by_a_kill)
    temporary = stem + os.urandom(6).hex()
    with atomic_write(path, size=starts[-1] + len(blocks[-1]), temporary=temporary) as file:
        for start, block in zip(starts, blocks):
            file.seek(start)
            file.write(block)
            table.append(_BLOCK.pack(len(block), zlib.crc32(block), block.readonly))
        file.seek(0)
        file.write(header := b"".join(table))
        file.write(_CHECKSUM.pack(zlib.crc32(header)))
        sync(file)  # even the first one: the machine may be taken away


def read_blocks(path: Path) -> list[memoryview]:
    """The blocks. Raises FormatError, before any is used, unless the file is whole."""
    with open(path, "rb") as file:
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
        _require(count > 0 and checksum == zlib.crc32(start + table), path, "is damaged")
        sizes, checksums, read_only = zip(*_BLOCK.iter_unpack(table))
        starts = _starts(table_size, sizes)
        _require(starts[-1] + sizes[-1] <= file_size, path, "is cut short")
        blocks = [_read(file, *place) for place in zip(starts, sizes, read_only)]
    _require(checksums == tuple(map(zlib.crc32, blocks)), path, "is damaged")
    return blocks


def _read(file: BinaryIO, start: int, size: int, is_read_only: bool) -> memoryview:
    if is_read_only and size >= _MAPPED_BYTES:
        whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(whole)[start : start + size]
    file.seek(start)
    return np.fromfile(file, np.uint8, size).data


def _starts(table_size: int, sizes: Sequence[int]) -> list[int]:
    starts, end = [], table_size
    for size in sizes:
        starts.append(-(-end // _ALIGNMENT) * _ALIGNMENT)
        end = starts[-1] + size
    return starts


def _require(is_whole: bool, path: Path, problem: str) -> None:
    if not is_whole:
        raise FormatError(f"The checkpoint {os.fspath(path)} {problem}. Use an earlier one.")
