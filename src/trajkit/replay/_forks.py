"""What a fork does to a buffer: it waits for the buffer's lock, and the copy draws on its own."""

import logging  # noqa: F401  # see the end of the file
import os
import sys
import threading
import weakref

import numpy as np

_LOCKS: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_REGISTRY_LOCK = threading.RLock()
_HELD: "list[threading.RLock]" = []
_forks = [0]  # for each ancestor and then for this process, how often it had forked


def new_lock() -> "threading.RLock":
    """A re-entrant lock that a fork waits for, so that no child gets a copy of half an add."""
    lock = threading.RLock()
    with _REGISTRY_LOCK:
        _LOCKS.add(lock)
    return lock


def current_branch() -> tuple[int, ...]:
    """Differs between processes that got one buffer, and repeats when a program is run again."""
    loading = sys.modules.get("torch.utils.data._utils.worker")
    if loading is not None and (worker := loading.get_worker_info()) is not None:
        return 0, worker.seed
    return tuple(_forks[:-1])


def branch_off(rng: np.random.Generator, branch: tuple[int, ...]) -> None:
    """Move a copied generator to a stream of its own."""
    seeds = np.random.SeedSequence(rng.integers(2**63, size=2).tolist(), spawn_key=branch)
    rng.bit_generator.state = np.random.PCG64(seeds).state


def _before_fork() -> None:
    _REGISTRY_LOCK.acquire()
    _forks[-1] += 1
    for lock in list(_LOCKS):
        lock.acquire()
        _HELD.append(lock)


def _release_all() -> None:
    while _HELD:
        _HELD.pop().release()
    _REGISTRY_LOCK.release()


def _start_child() -> None:
    _forks.append(0)
    _release_all()


# The last hook registered runs first. Ours must run before logging's takes its own lock, which a
# call on a buffer needs while numba compiles.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_release_all, after_in_child=_start_child
    )
