"""A file: a preamble, then records. Opening one safely, and writing one atomically."""

import contextlib
import os
import stat
import struct
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from trajkit._util.files import Path, atomic_write, describe_special, lock, sync, unlock
from trajkit.io._records import NewRecord, StoredRecord

MAGIC = b"\x89TRAJKIT"
VERSION = 3
"""The newest format. A file has the oldest that can hold its data."""
PREAMBLE_BYTES = 32
KINDS = {
    "batch": "TrajectoryBatch",
    "time_steps": "TimeStepBatch",
    "dataset": "dataset",
    "replay": "replay buffer",
    "agents": "mapping of agents",
}

_FIELDS = struct.Struct("<8sIQ8s")  # magic, version, end, identity; a CRC follows
_NO_IDENTITY = bytes(8)
_OTHER_FORMATS = {
    b"\x93NUMPY": "a .npy file",
    b"PK\x03\x04": "a zip archive, such as a .npz (see trajkit convert) or a torch checkpoint",
    b"\x89HDF": "an HDF5 file (see trajkit convert, from_robomimic and from_minari)",
    b"\x1f\x8b": "a gzip file (decompress it first)",
    **{bytes([0x80, protocol]): "a pickle, which is never loaded" for protocol in range(2, 6)},
}
# What Python, numpy and the spaces raise when they are handed content of the wrong form.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError)


class FormatError(ValueError):
    """A file cannot be read. The message says that it `is truncated`, `is damaged`,
    `is not a trajkit file` or `has a newer format`."""


class Preamble(NamedTuple):
    """`end` is one past the last whole record. `identity` tells a file from its replacement."""

    end: int
    identity: bytes
    version: int

    def pack(self) -> bytes:
        fields = _FIELDS.pack(MAGIC, self.version, self.end, self.identity)
        return fields + zlib.crc32(fields).to_bytes(4, "little")


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn whatever bad content makes the body raise into a FormatError."""
    try:
        yield
    except FormatError:
        raise
    except EOFError:
        raise FormatError(f"{path} is truncated: it shrank while it was being read") from None
    except _MALFORMED as error:
        detail = str(error) if isinstance(error, ValueError) else f"malformed content, {error!r}"
        raise FormatError(f"{path} is damaged: {detail:.500}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[tuple[BinaryIO, Preamble]]:
    """Open a trajkit file, with `parsing` around the body."""
    # Opening a pipe would wait for a writer.
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        raise FormatError(f"{path} is not a trajkit file: it is {describe_special(mode)}")
    with open(path, "rb", buffering=0) as file, parsing(path):
        yield file, read_preamble(file, path)


def read_preamble(file: BinaryIO, path: Path) -> Preamble:
    for attempt in range(3):
        # An append rewrites the preamble, and a read at that instant can see half of each.
        if attempt:
            time.sleep(0.002)
        file.seek(0)
        data = file.read(PREAMBLE_BYTES)
        # With the right magic put in, a file that is damaged there is still known as ours.
        crc = zlib.crc32(MAGIC + data[len(MAGIC) : _FIELDS.size]).to_bytes(4, "little")
        intact = data[_FIELDS.size :] == crc
        if intact:
            break
    if not intact and not data.startswith(MAGIC[: len(data)]):
        known = [name for start, name in _OTHER_FORMATS.items() if data.startswith(start)]
        found = f"it looks like {known[0]}" if known else f"it begins with {data[:8]!r}"
        raise FormatError(f"{path} is not a trajkit file: {found}")
    if len(data) < PREAMBLE_BYTES:
        raise FormatError(f"{path} is truncated: it has only {len(data)} bytes")
    magic, version, end, identity = _FIELDS.unpack_from(data)
    if not intact or magic != MAGIC or not version:
        raise FormatError(f"{path} is damaged: its preamble fails its checksum")
    if version > VERSION:
        raise FormatError(
            f"{path} has a newer format, {version}, and this trajkit reads up to {VERSION}. "
            "Upgrade trajkit."
        )
    status = os.fstat(file.fileno())
    if status.st_size < end:
        raise FormatError(f"{path} is truncated: it has {status.st_size} of its {end} bytes")
    if identity == _NO_IDENTITY:  # left blank by `save`, so that equal data gives equal files
        identity = struct.pack("<Q", (status.st_mtime_ns ^ status.st_ino << 32) % 2**64)
    return Preamble(end, identity, version)


def first_record(file: BinaryIO, preamble: Preamble) -> StoredRecord:
    """The record whose `kind` says what the file is."""
    record = StoredRecord(file, PREAMBLE_BYTES, preamble.end)
    kind = record.summary["kind"]
    if kind not in KINDS:
        raise ValueError(f"{kind!r:.40} is not a kind of file in format {VERSION}")
    if kind not in ("dataset", "agents") and record.stop != preamble.end:
        raise ValueError("it declares more than its one record")
    return record


def records_from(file: BinaryIO, preamble: Preamble, position: int) -> Iterator[StoredRecord]:
    while position < preamble.end:
        record = StoredRecord(file, position, preamble.end)
        yield record
        position = record.stop


def replace_file(path: Path, *records: NewRecord) -> None:
    """Put a file of these records at `path`, all or nothing."""
    _write_file(path, records, _NO_IDENTITY, overwrite=True)


def create_file(path: Path, record: NewRecord) -> None:
    """Put a file with a new identity at `path`, unless another process gets there first."""
    _write_file(path, [record], os.urandom(8), overwrite=False)


def replace_with_dataset(path: Path, appends: Iterable[NewRecord]) -> None:
    """Put a dataset at `path`, all or nothing. Each record is written before the next is made."""
    with atomic_write(path) as file:
        file.seek(PREAMBLE_BYTES)
        NewRecord({"kind": "dataset"}, {}).write(file)
        version = 1
        for record in appends:
            record.write(file)
            version = max(version, record.version)
            del record
        preamble = Preamble(file.tell(), os.urandom(8), version)
        file.seek(0)
        file.write(preamble.pack())


def _write_file(
    path: Path, records: Sequence[NewRecord], identity: bytes, *, overwrite: bool
) -> None:
    end = PREAMBLE_BYTES + sum(record.size for record in records)
    preamble = Preamble(end, identity, max(record.version for record in records))
    with atomic_write(path, size=preamble.end, overwrite=overwrite) as file:
        file.write(preamble.pack())
        for record in records:
            record.write(file)


@contextlib.contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """Open a file for `append_record`, and keep other writers waiting until it is closed."""
    with open(path, "r+b", buffering=0) as file:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            lock(file, wait=True)
        try:
            yield file
        finally:
            unlock(file)


def append_record(file: BinaryIO, preamble: Preamble, record: NewRecord) -> Preamble:
    """Add a record. It counts only once it is on the disk and the preamble has moved past it."""
    file.truncate(preamble.end)  # what an unfinished append left
    try:
        # The buffer is closed here so that nothing in it is written after the lock is let go.
        with open(file.fileno(), "r+b", closefd=False) as buffered:
            buffered.seek(preamble.end)
            record.write(buffered)
            sync(buffered)
    except BaseException:
        with contextlib.suppress(OSError):
            file.truncate(preamble.end)
        raise
    moved = preamble._replace(
        end=preamble.end + record.size, version=max(preamble.version, record.version)
    )
    file.seek(0)
    file.write(moved.pack())
    sync(file)
    return moved
