"""Writing files safely: all or nothing, and one process at a time."""

import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Path = str | os.PathLike[str]

_WRITEBACK_BYTES = 8 << 20


@contextlib.contextmanager
def atomic_write(
    path: Path, *, size: int | None = None, overwrite: bool = True, temporary: Path | None = None
) -> Iterator[BinaryIO]:
    """Open a file that appears at `path` once the body has finished. If it raises, nothing does.

    Missing directories are made and links are followed. An OSError names `path`. A file that is
    replaced passes on its permissions, and stays until the new one is on the disk. A killed
    process leaves the temporary file behind.

    Args:
        path: Where the file goes.
        size: The exact number of bytes, if known, so that a full disk shows before any writing.
        overwrite: With False, a file that is at `path` by the end is kept and this one is dropped.
            Otherwise this one, and its name, are on the disk afterwards.
        temporary: A name in the same directory to write under, for a sole writer that clears up
            after a kill. By default a new hidden one.
    """
    target = os.path.realpath(path)
    mode = _mode_to_keep(path, target) if overwrite else None
    # A new file that replaces nothing risks no data in a power cut, so it need not wait.
    durable = mode is not None or not overwrite
    name = _temporary_beside(target) if temporary is None else temporary
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        raw = (_WritebackFile if durable else io.FileIO)(name, "xb" if temporary is None else "wb")
        with io.BufferedWriter(raw) as file:
            if size:
                _reserve(file, size)
            yield file
            if durable:
                sync(file)
        if mode is not None:
            os.chmod(name, mode)
        if overwrite:
            os.replace(name, target)
        else:
            _link_unless_taken(name, target)
    except OSError as error:
        if error.errno is None:  # raised by the body, with a message of its own
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(name)
    if not overwrite:
        _sync_directory(os.path.dirname(target))


@contextlib.contextmanager
def atomic_directory(path: Path, *, build_in: Path) -> Iterator[str]:
    """A new hidden directory in `build_in`, which is renamed to `path` once the body has finished.

    The two must be on one file system, and the parent of `path` must exist by then.
    """
    temporary = _temporary_beside(os.path.join(build_in, os.path.basename(path)))
    try:
        os.mkdir(temporary)
        yield temporary
        os.rename(temporary, path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def sync(file: BinaryIO) -> None:
    """Wait until all that was written to `file` is on the disk."""
    file.flush()
    os.fsync(file.fileno())


def lock(file: BinaryIO, *, wait: bool = False) -> None:
    """Take an exclusive lock, which ends with the last descriptor of this opening of the file.

    Windows is left out, since its locks would also stop those who only read.

    Raises:
        BlockingIOError: Another opening of the file has the lock, and `wait` is False.
        OSError: The file system has no locks.
    """
    if os.name != "posix":
        return
    import portalocker

    try:
        portalocker.lock(file, portalocker.LOCK_EX | (0 if wait else portalocker.LOCK_NB))
    except portalocker.AlreadyLocked as error:
        raise BlockingIOError(errno.EAGAIN, "The file is locked") from error
    except portalocker.LockException as error:
        raise OSError(errno.ENOLCK, "The file system has no locks") from error


def unlock(file: BinaryIO) -> None:
    """End the lock, if there is one. Closing the file does not, if a forked child has it open."""
    if os.name == "posix":
        import portalocker

        with contextlib.suppress(OSError, portalocker.LockException):
            portalocker.unlock(file)


def describe_special(mode: int) -> str:
    """What a path that is not a regular file is, for messages."""
    return "a directory" if stat.S_ISDIR(mode) else "a device or a pipe"


def _temporary_beside(target: str) -> str:
    """A new hidden name in the same directory, and so on the same file system."""
    directory, name = os.path.split(target)
    return os.path.join(directory, f".{name[:40]}.{os.urandom(6).hex()}.tmp")


def _mode_to_keep(path: Path, target: str) -> int | None:
    """The permissions of the file at `target`, or None. Raises if it must not be replaced."""
    if not os.path.exists(target):
        return None
    mode = os.stat(target).st_mode
    if not stat.S_ISREG(mode):
        # Renaming would put a plain file in the place of a device or a pipe.
        raise ValueError(f"Cannot save to {path}: it is {describe_special(mode)}")
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    return stat.S_IMODE(mode)


def _reserve(file: BinaryIO, size: int) -> None:
    """Allocate the space at once, which also makes writing quicker."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise


def _link_unless_taken(source: Path, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        if not os.path.exists(target):  # a file system without hard links
            os.replace(source, target)


def _sync_directory(path: str) -> None:
    with contextlib.suppress(OSError):  # not every system can sync a directory
        directory = os.open(path, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


class _WritebackFile(io.FileIO):
    """Starts writing to the disk early, so that a sync at the end has little left to do."""

    _started = 0

    def write(self, data: "ReadableBuffer") -> int:
        count = super().write(data)
        stop = self.tell() // _WRITEBACK_BYTES * _WRITEBACK_BYTES
        if stop > self._started and hasattr(os, "posix_fadvise"):
            # Linux answers this by writing dirty pages back, without waiting for them.
            with contextlib.suppress(OSError):
                span = self._started, stop - self._started
                os.posix_fadvise(self.fileno(), *span, os.POSIX_FADV_DONTNEED)
            self._started = stop
        return count
