"""A buffer's lock. A fork waits for it, so that no child gets a copy of half an add."""

import logging  # noqa: F401  # see the end of the file
import os
import threading
import weakref

_LOCKS: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_REGISTRY_LOCK = threading.RLock()
_HELD: "list[threading.RLock]" = []


def new_lock() -> "threading.RLock":
    """A re-entrant lock."""
    lock = threading.RLock()
    with _REGISTRY_LOCK:
        _LOCKS.add(lock)
    return lock


def _acquire_all() -> None:
    _REGISTRY_LOCK.acquire()
    for lock in list(_LOCKS):
        lock.acquire()
        _HELD.append(lock)


def _release_all() -> None:
    while _HELD:
        _HELD.pop().release()
    _REGISTRY_LOCK.release()


# The last hook registered runs first. Ours must run before logging's takes its own lock, which a
# call on a buffer needs while numba compiles.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all
    )
