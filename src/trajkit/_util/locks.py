"""A lock for objects that are pickled, copied and forked."""

import os
import threading


class Lock:
    """A re-entrant lock, for `with`. A copy, an unpickled one and a forked child's start free.

    A plain lock that another thread holds during a fork stays held in the child for good.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._own().acquire()

    def __exit__(self, *error: object) -> None:
        self._own().release()

    def __reduce__(self) -> tuple[object, ...]:
        return Lock, ()

    def _own(self) -> "threading.RLock":
        locks, process = self._by_process, os.getpid()
        return locks.get(process) or locks.setdefault(process, threading.RLock())
