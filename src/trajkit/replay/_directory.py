"""A store in mapped files, of which the system keeps in memory as much as there is room for."""

import errno
import math
import mmap
import os
import shutil
import tempfile

import numpy as np

from trajkit._util.files import Path
from trajkit.data._shared import ColumnsT, columns
from trajkit.replay._place import Place


class Directory(Place):
    """A file for each array. It has no name, so the system frees it however the process ends."""

    directory: str

    def __init__(self, directory: Path) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise ValueError(f"directory must be a path, but got {directory!r:.80}")
        self.directory, self._process = os.path.abspath(directory), os.getpid()
        os.makedirs(self.directory, exist_ok=True)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"This replay buffer's files, in {self.directory}, belong to the process that "
                "this one was forked from. Use it there, or pickle it there and send a copy."
            )

    def check_room(self, capacity: int, table_bytes: int, column_bytes: int, is_new: bool) -> None:
        # Later files report a full disk themselves.
        needed = table_bytes + column_bytes
        if is_new and needed > (free := shutil.disk_usage(nearest_existing(self.directory)).free):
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
        with tempfile.TemporaryFile(dir=nearest_existing(self.directory)) as file:
            # Writing to a mapped page for which the disk has no room would kill the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)


def nearest_existing(path: str) -> str:
    """An absolute path or, if it was moved or removed, the closest one above it that is there."""
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path
