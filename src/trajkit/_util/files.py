"""Writing files safely: all or nothing, and one process at a time."""

import contextlib
import errno
import io
import os
import platform
import shutil
import stat
import time
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Path = str | os.PathLike[str]

_WRITEBACK_BYTES = 8 << 20
_PREFIX, _DIRECTORY = ".trajkit", ".d"
# A process sweeps a directory of more names only once, or many saves would take quadratic time.
_MOST_NAMES = 500
_crowded: set[str] = set()
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def atomic_write(
    path: Path,
    *,
    size: int | None = None,
    overwrite: bool = True,
    temporary: Path | None = None,
    like: Path | None = None,
) -> Iterator[BinaryIO]:
    """Open a file that appears at `path` once the body has finished. If it raises, nothing does.

    Missing directories are made and links are followed. An OSError names `path`. A file that is
    replaced passes on its permissions, and stays until the new one is on the disk. What a killed
    process leaves behind is removed by the next write in that directory.

    Args:
        path: Where the file goes.
        size: The exact number of bytes, if known, so that a full disk shows before any writing.
        overwrite: With False, a file that is at `path` by the end is kept and this one is dropped.
            Otherwise this one, and its name, are on the disk afterwards.
        temporary: A name in the same directory to write under, for a sole writer that takes a lock
            of its own on the new file. By default a new hidden one.
        like: A file whose permissions a new one is to have, since it holds the same data.
    """
    target = os.path.realpath(path)
    replaces = overwrite and check_replaceable(path, target)
    # A new file that replaces nothing risks no data in a power cut, so it need not wait.
    durable = replaces or not overwrite
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with _temporary_file(target, temporary, target if replaces else like) as name:
            with io.BufferedWriter((_WritebackFile if durable else io.FileIO)(name, "r+b")) as file:
                if size:
                    _reserve(file, size)
                yield file
                if durable:
                    sync(file)
            if overwrite:
                os.replace(name, target)
            else:
                _link_unless_taken(name, target)
    except OSError as error:
        if error.errno is None:  # raised by the body, with a message of its own
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    if not overwrite:
        _sync_directory(os.path.dirname(target))


@contextlib.contextmanager
def atomic_directory(path: Path, *, build_in: Path) -> Iterator[str]:
    """A new hidden directory in `build_in`, which is renamed to `path` once the body has finished.

    The two must be on one file system, and the parent of `path` must exist by then.
    """
    with _temporary_file(os.path.join(build_in, os.path.basename(path))) as name:
        os.mkdir(temporary := name + _DIRECTORY)
        yield temporary
        try:
            os.rename(temporary, path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            raise FileExistsError(
                f"Another process made {os.fspath(path)} first, and it is kept. Give each process "
                "a name of its own, or write in one process only."
            ) from None


def link_over(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, in one step whether or not it exists."""
    with _temporary_file(os.fspath(target)) as name:
        os.mkdir(name + _DIRECTORY)
        os.link(source, link := os.path.join(name + _DIRECTORY, "link"))
        os.replace(link, target)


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


@contextlib.contextmanager
def _temporary_file(
    target: str, name: Path | None = None, like: Path | None = None
) -> Iterator[str]:
    """An empty file beside `target`, with the permissions of `like` from the start.

    Unless it is given a name, it is locked, which tells others that its writer is alive.
    """
    directory, own = os.path.split(target)
    tags = [f"{zlib.crc32(os.fsencode(each)):08x}" for each in (own, platform.node())]
    _sweep(directory, tags)
    with contextlib.ExitStack() as held:
        while True:
            new = "-".join([_PREFIX, *tags, os.urandom(6).hex()]) + ".tmp"
            new = os.path.join(directory, new) if name is None else os.fspath(name)
            _remove(new)
            held.callback(_remove, new)
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            file = held.enter_context(open(os.open(new, flags, 0o600 if like else 0o666), "r+b"))
            if name is None:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    lock(file, wait=True)
            if os.path.exists(new):  # or another's sweep came before the lock
                break
        if os.name != "posix":
            file.close()  # an open file cannot be renamed there
        elif like is not None:
            status = os.stat(like)
            with contextlib.suppress(OSError):
                os.chown(new, -1, status.st_gid)
            os.chmod(new, stat.S_IMODE(status.st_mode) | stat.S_IRUSR | stat.S_IWUSR)
        yield new


def _sweep(directory: str, tags: list[str]) -> None:
    """Remove the temporary files of killed writers.

    Where a lock cannot tell, as of another machine's writer, that is only done by a write to the
    same name, and once the file has long been unchanged.
    """
    if directory in _crowded:
        return
    try:
        names = os.listdir(directory)
    except PermissionError:
        return
    if len(names) > _MOST_NAMES:
        _crowded.add(directory)
    for name in names:
        if name.startswith(_PREFIX) and name.endswith(".tmp") and any(tag in name for tag in tags):
            path = os.path.join(directory, name)
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                is_dead = tags[1] in name
                try:
                    lock(file)
                except BlockingIOError:
                    continue
                except OSError:
                    is_dead = False
                age = time.time() - os.stat(path).st_mtime
                if not (is_dead or (tags[0] in name and age > _ABANDONED_SECONDS)):
                    continue
                if os.name != "posix":
                    file.close()
                _remove(path)


def _remove(temporary: str) -> None:
    if os.path.isdir(temporary + _DIRECTORY):
        shutil.rmtree(temporary + _DIRECTORY, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.remove(temporary)


def check_replaceable(path: Path, target: Path) -> bool:
    """Whether there is a file at `target`. Raises if it must not be replaced."""
    if not os.path.exists(target):
        return False
    mode = os.stat(target).st_mode
    if not stat.S_ISREG(mode):
        # Renaming would put a plain file in the place of a device or a pipe.
        raise ValueError(f"Cannot save to {path}: it is {describe_special(mode)}")
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    return True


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
