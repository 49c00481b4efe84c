"""Memory that a parent and its children share. It has no name, so it cannot outlive them."""

import contextlib
import ctypes
import errno
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np


class SharedMemory:
    """Anonymous memory, which takes no room in /dev/shm. Pages are taken as they are written.

    Attributes:
        fd: For a message to a child, which gives it to `map_memory`. Valid until `close`.
        array: Its bytes. They stay mapped until this array and all views of it are dropped.
    """

    def __init__(self, n_bytes: int) -> None:
        with _as_memory_error(n_bytes):
            if hasattr(os, "memfd_create"):
                self.fd = os.memfd_create("trajkit")
            else:  # macOS
                with tempfile.TemporaryFile() as file:
                    self.fd = os.dup(file.fileno())
            self.close = weakref.finalize(self, os.close, self.fd)
            os.ftruncate(self.fd, n_bytes)
        self.array = map_memory(self.fd)


def map_memory(fd: int) -> np.ndarray:
    """The bytes of a SharedMemory, from its descriptor, which can then be closed."""
    n_bytes = os.fstat(fd).st_size
    with _as_memory_error(n_bytes):
        return np.asarray(_Mapping(fd, n_bytes))


class _Mapping:
    """Python's `mmap` would keep a descriptor open for every batch that the user keeps."""

    def __init__(self, fd: int, n_bytes: int) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        size, protection = ctypes.c_size_t(n_bytes), mmap.PROT_READ | mmap.PROT_WRITE
        start = libc.mmap(None, size, protection, mmap.MAP_SHARED, fd, ctypes.c_long(0))
        if start == ctypes.c_void_p(-1).value:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        # Not at exit, when a batch may still be in use.
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(start), size).atexit = False
        self.__array_interface__ = {
            "data": (start, False),
            "shape": (n_bytes,),
            "typestr": "|u1",
            "version": 3,
        }


@contextlib.contextmanager
def _as_memory_error(n_bytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOMEM, errno.EFBIG, errno.ENOSPC):
            raise
        raise MemoryError(
            f"Cannot get {n_bytes / 2**20:,.1f} MiB of memory to share with the workers "
            f"({error.strerror}). Ask for fewer steps, or drop batches that you no longer need."
        ) from None
