"""A store in mapped files, of which the system keeps in memory as much as there is room for."""

import contextlib
import errno
import math
import mmap
import os
import shutil
import tempfile
import weakref

import numpy as np

from trajkit._util.files import Path, lock
from trajkit.data._shared import ColumnsT, columns
from trajkit.replay._place import Place

_PREFIX, _SUFFIX = "trajkit-replay-", ".scratch"


class Directory(Place):
    """A file for each array. It is locked while it is mapped, and removed afterwards."""

    directory: str

    def __init__(self, directory: Path) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise ValueError(f"directory must be a path, but got {directory!r:.80}")
        self.directory, self._process = os.path.abspath(directory), os.getpid()
        os.makedirs(self.directory, exist_ok=True)
        self._remove_abandoned_files()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"This replay buffer's files, in {self.directory}, belong to the process that "
                "this one was forked from. Use it there, or pickle it there and send a copy."
            )

    def check_room(self, capacity: int, table_bytes: int, column_bytes: int, is_new: bool) -> None:
        # Later files report a full disk themselves.
        needed = table_bytes + column_bytes
        if is_new and needed > (free := shutil.disk_usage(self.directory).free):
            raise OSError(
                errno.ENOSPC,
                f"A capacity of {capacity:,} steps needs {needed / 2**30:,.1f} GiB, but the disk "
                f"has {free / 2**30:,.1f} GiB free. Lower the capacity, or use another disk",
                self.directory,
            )

    def new_tables(self, model: ColumnsT, count: int) -> ColumnsT:
        return columns.map_leaves(lambda leaf: self._new_array(leaf, count), model)

    def _new_array(self, model: np.ndarray, count: int) -> np.ndarray:
        shape = (count, *model.shape[1:])
        size = math.prod(shape) * model.itemsize
        if model.dtype.hasobject or not size:
            return columns.zeros(model, count)
        try:
            return np.frombuffer(self._map_new_file(size), model.dtype).reshape(shape)
        except OSError as error:
            problem = f"Cannot make a file of {size:,} bytes for a replay buffer: {error.strerror}"
            raise OSError(error.errno, problem, self.directory) from None

    def _map_new_file(self, size: int) -> mmap.mmap:
        descriptor, path = tempfile.mkstemp(_SUFFIX, _PREFIX, self.directory)
        try:
            with open(descriptor, "r+b") as file:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    lock(file)
                # Writing to a mapped page for which the disk has no room would kill the process.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(descriptor, 0, size)
                file.truncate(size)
                mapping = mmap.mmap(descriptor, size)  # which keeps a descriptor, and so the lock
        except BaseException:
            _remove(path, self._process)
            raise
        weakref.finalize(mapping, _remove, path, self._process)
        return mapping

    def _remove_abandoned_files(self) -> None:
        """Those that a killed process left: they are not locked or, on Windows, not in use."""
        for name in os.listdir(self.directory):
            if name.startswith(_PREFIX) and name.endswith(_SUFFIX):
                path = os.path.join(self.directory, name)
                with contextlib.suppress(OSError):
                    with open(path, "r+b") as file:
                        lock(file)
                    os.remove(path)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(path)
