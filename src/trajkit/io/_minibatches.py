"""A dataset's minibatches for a torch DataLoader. Importing this loads torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np

from trajkit._state import Stateful
from trajkit._util.extras import require
from trajkit.data import TimeStepBatch

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")


class _Source(Protocol):
    """The method of Dataset that is used here."""

    def minibatches(
        self, size: int, rng: np.random.Generator, /, *, max_bytes: int, shard: tuple[int, int]
    ) -> Iterator[tuple[np.ndarray, TimeStepBatch]]: ...


class Minibatches(Stateful, torch.utils.data.IterableDataset):
    """What `Dataset.torch_minibatches` returns."""

    _KIND = "torch minibatches"
    _STORED = ("_dataset", "_size", "_max_bytes", "_shard", "_epoch")

    def __init__(self, dataset: _Source, size: int, max_bytes: int, shard: tuple[int, int]) -> None:
        self._dataset, self._size, self._max_bytes, self._shard = dataset, size, max_bytes, shard
        self._epoch = 0

    def __iter__(self) -> Iterator[tuple[np.ndarray, TimeStepBatch]]:
        part, parts = self._shard
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            seed = [int(torch.randint(2**62, ()))]
        else:
            # A persistent worker keeps one seed for all its epochs.
            self._epoch += 1
            seed = [worker.seed, self._epoch]
            part, parts = part + parts * worker.id, parts * worker.num_workers
        return self._dataset.minibatches(
            self._size, np.random.default_rng(seed), max_bytes=self._max_bytes, shard=(part, parts)
        )
