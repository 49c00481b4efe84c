"""Keeping other processes from writing to a log while this one does.

The lock is on the log itself, so it leaves no file behind and ends with its process.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trajkit._util.files import atomic_write, lock


class _Held(NamedTuple):
    file: BinaryIO
    owners: set[int]


_held: dict[Path, _Held] = {}


def acquire(path: Path, owner: object) -> bool:
    """Lock the file, which is made if it is missing. False if another process has it.

    Owners within one process share the lock.
    """
    if sys.platform == "win32":  # which cannot replace a file that is open
        return True
    owners = _held[path].owners if path in _held else set()
    owners.add(id(owner))
    # The file that was locked may have been replaced, even between opening and locking it.
    while path not in _held or not _is_at(_held[path].file, path):
        file = path.open("ab", buffering=0)
        if not _lock(file):
            file.close()
            return False
        _keep(path, _Held(file, owners))
    return True


def release(path: Path, owner: object) -> None:
    if held := _held.get(path):
        held.owners.discard(id(owner))
        if not held.owners:
            _held.pop(path).file.close()


@contextlib.contextmanager
def replacing(path: Path, temporary: Path) -> Iterator[BinaryIO]:
    """`atomic_write` over a locked file. The new one is locked before it gets the name."""
    with contextlib.ExitStack() as on_failure:
        with atomic_write(path, temporary=temporary) as new:
            if path in _held:
                file = on_failure.enter_context(open(os.dup(new.fileno()), "ab", buffering=0))
                _lock(file)
            yield new
        if path in _held:
            _keep(path, _held[path]._replace(file=file))
        on_failure.pop_all()


def _lock(file: BinaryIO) -> bool:
    try:
        lock(file)
    except OSError as error:  # any other says that the file system has no locks
        return not isinstance(error, BlockingIOError)
    return True


def _keep(path: Path, held: _Held) -> None:
    old = _held.get(path)
    _held[path] = held
    if old:
        old.file.close()


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _close_in_child() -> None:
    """A forked child would share its parent's locks, and keep them after the parent's death."""
    while _held:
        _held.popitem()[1].file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
