"""Shuffling more steps than fit in memory: runs in random order, then steps within a pool."""

from collections.abc import Callable, Iterator

import numpy as np

from trajkit.data import TimeStepBatch
from trajkit.data._shared import columns

_RUNS_IN_POOL = 512
_SHORTEST_RUN_BYTES = 16 << 10  # below this, a run's Python objects outweigh its data
_RUN = np.dtype([("append", np.int64), ("start", np.int64), ("stop", np.int64), ("bytes", float)])
_BOOKKEEPING_BYTES = 12  # a step's row number and place in the order, halved as the pool is


def cut_runs(bounds: np.ndarray, step_bytes: np.ndarray, pool_bytes: int) -> np.ndarray:
    """Cut a dataset into runs of steps. Append i has the steps `bounds[i]` to `bounds[i + 1]`."""
    step_bytes = step_bytes + _BOOKKEEPING_BYTES
    run_bytes = max(pool_bytes / _RUNS_IN_POOL, _SHORTEST_RUN_BYTES)
    lengths = np.maximum(1, run_bytes // step_bytes).astype(np.int64)
    counts = -(-np.diff(bounds) // lengths)
    runs = np.empty(counts.sum(), _RUN)
    if len(runs):
        runs["append"] = appends = np.repeat(np.arange(len(counts)), counts)
        runs["start"] = bounds[appends] + columns.ranges(0 * counts, counts) * lengths[appends]
        runs["stop"] = np.minimum(runs["start"] + lengths[appends], bounds[appends + 1])
        runs["bytes"] = (runs["stop"] - runs["start"]) * step_bytes[appends]
    return runs


def shuffled(
    runs: np.ndarray,
    read: Callable[[int, range], tuple[np.ndarray, TimeStepBatch]],
    size: int,
    pool_bytes: int,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, TimeStepBatch]]:
    """Minibatches with every step of `runs` once. `read(append, rows)` gives rows and steps."""
    if not len(runs):
        return
    runs = runs[rng.permutation(len(runs))]
    # Pools of equal size, so that the last is as well mixed as the others.
    filled = np.cumsum(runs["bytes"])
    count = min(len(runs), int(np.ceil(filled[-1] / max(pool_bytes, 1))))
    groups = np.split(runs, np.searchsorted(filled, filled[-1] * np.arange(1, count) / count))
    rest: list[tuple[np.ndarray, TimeStepBatch]] = []
    for group in filter(len, groups):
        pieces = rest + [
            read(append, range(start, stop))
            for append, start, stop, _ in np.sort(group, order="start").tolist()
        ]
        rows = np.concatenate([piece[0] for piece in pieces])
        pool = TimeStepBatch.concatenate(*[piece[1] for piece in pieces])
        del pieces
        order = rng.permutation(len(rows))
        whole = len(order) - len(order) % size
        for start in range(0, whole, size):
            yield pick(rows, pool, order[start : start + size])
        rest = [pick(rows, pool, order[whole:])] if whole < len(order) else []
        del rows, pool, order
    yield from rest


def pick(
    rows: np.ndarray, pool: TimeStepBatch, chosen: np.ndarray
) -> tuple[np.ndarray, TimeStepBatch]:
    steps = columns.take(pool._fields(), chosen)
    return rows[chosen], TimeStepBatch._trusted(pool.env_spec, **steps)
