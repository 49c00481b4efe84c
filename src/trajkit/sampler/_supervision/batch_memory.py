"""The memory for the large columns of one call's batch, which workers fill side by side."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from trajkit._engine.samples import Samples, join
from trajkit._loop.destination import PLACED_FIELDS, Destination, join_in_place
from trajkit._processes.channel import MAX_FDS
from trajkit._processes.shared_memory import SharedMemory
from trajkit._util.memory import memory_limit
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import KeyPath, columns, map_space

# Below these sizes, a copy costs less than the bookkeeping or the mapping that would save it.
_LARGE_ROW_BYTES = 512
_LARGE_COLUMN_BYTES = 1 << 20
_FEW_TICKS = 4


class Form(NamedTuple):
    """The shape and dtype of one row."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def large_leaves(spec: object) -> dict[KeyPath, Form]:
    """The parts of the observations that are worth placing, by their path."""
    if not isinstance(spec, EnvSpec):
        return {}
    spaces: object = map_space(lambda space: space, spec.observation_space)
    forms = {
        path: Form(tuple(space.shape), np.dtype(space.dtype))
        for path, space in columns.leaves(spaces)
        if getattr(space, "shape", None) and getattr(space, "dtype", None) is not None
    }
    return {
        path: form
        for path, form in forms.items()
        if form.dtype.kind in "biuf" and form.n_bytes >= _LARGE_ROW_BYTES
    }


def is_worth_placing(form: Form, n_rows: int) -> bool:
    """Whether a BatchMemory makes room for a large leaf in so many rows."""
    return n_rows * form.n_bytes >= _LARGE_COLUMN_BYTES


class Share(NamedTuple):
    """The rows of the large columns that one job may fill."""

    start: int
    stop: int

    def of(self, arrays: dict[KeyPath, np.ndarray]) -> Destination:
        """These rows of a BatchMemory's arrays."""
        return Destination({path: array[self.start : self.stop] for path, array in arrays.items()})


class BatchMemory:
    """An array for each large column, dealt out in shares, in the order of the batch.

    Nothing is allocated before the first share, and rows that are never written take no memory.

    Args:
        forms: What `large_leaves` gave.
        n_wanted: The steps that the call asks for, or 0 if it asks for episodes.
        is_shared: Whether other processes are to write it.

    Attributes:
        arrays: `[rows, ...]`, by a path such as `("observations", "camera")`.
        fds: The descriptor of each array, if they are shared.
    """

    def __init__(self, forms: dict[KeyPath, Form], n_wanted: int, is_shared: bool) -> None:
        self.forms = forms
        self.is_shared = is_shared
        self._n_wanted = n_wanted
        self._is_allocated = False
        self.arrays: dict[KeyPath, np.ndarray] = {}
        self._blocks: list[SharedMemory] = []
        self._n_dealt = self._capacity = 0
        self._check_fits(n_wanted)

    @property
    def fds(self) -> list[int]:
        return [block.fd for block in self._blocks]

    def deal_fragments(
        self, n_rows: Sequence[int], n_ticks: int, n_spare: int
    ) -> list[Share | None]:
        """Shares for a wave of jobs with at most `n_rows` each, in rollouts of `n_ticks`."""
        if not self._is_allocated:
            # In rollouts this short, the last observations are much of the batch.
            fields = PLACED_FIELDS if n_ticks <= _FEW_TICKS else PLACED_FIELDS[:1]
            self._allocate(fields, sum(n_rows), n_spare)
        return list(map(self._deal, n_rows))

    def deal_episodes(self, n_rows: Sequence[int]) -> list[Share | None]:
        """Shares for whole episodes that workers have sampled, and hold."""
        if not self._is_allocated:
            expected = max(sum(n_rows), self._n_wanted)
            self._allocate(PLACED_FIELDS[:1], expected, n_spare=3 * expected)
        return list(map(self._deal, n_rows))

    def steps_worth_holding(self, n_workers: int) -> int | None:
        """From how many steps of whole episodes a worker should wait for a share. None: never."""
        if self._is_allocated:  # once some of a batch is here, all must be, or it is copied
            return 0 if self.arrays else None
        least = _LARGE_COLUMN_BYTES // max(form.n_bytes for form in self.forms.values())
        return 0 if self._n_wanted > least else least // n_workers

    def join(self, batches: Sequence[Samples]) -> Samples:
        """The call's batch, from the workers' in order. It is then the memory's only owner."""
        if len(batches) == 1 or not self.arrays:
            return join(batches)
        return join_in_place(cast(list[TrajectoryBatch], batches), self.arrays)

    def close(self) -> None:
        """Let go of the memory. Batches that use it keep it."""
        self.arrays = {}
        while self._blocks:
            self._blocks.pop().close()

    def _allocate(self, fields: Sequence[str], n_rows: int, n_spare: int) -> None:
        """Make room in these fields for the rows that will come, and for some that may."""
        needed = self._check_fits(n_rows)
        self._is_allocated = True
        self._capacity = min(n_rows + n_spare, n_rows * memory_limit() // needed)
        for field in fields:
            for path, form in self.forms.items():
                if is_worth_placing(form, n_rows) and len(self.arrays) < MAX_FDS:
                    self.arrays[(field, *path)] = self._new_array(form)

    def _check_fits(self, n_rows: int) -> int:
        """Returns the bytes of so many observations."""
        needed = n_rows * sum(form.n_bytes for form in self.forms.values())
        if needed > memory_limit():
            raise MemoryError(
                f"The observations of {n_rows:,} steps need {needed / 2**30:,.1f} GiB, but this "
                f"machine has {memory_limit() / 2**30:,.1f} GiB. Ask for fewer steps."
            )
        return needed

    def _deal(self, n_rows: int) -> Share | None:
        """The next rows. None if there is no room, and then the batch is joined by copying."""
        if not self.arrays or self._n_dealt + n_rows > self._capacity:
            return None
        self._n_dealt += n_rows
        return Share(self._n_dealt - n_rows, self._n_dealt)

    def _new_array(self, form: Form) -> np.ndarray:
        if not self.is_shared:
            return np.empty((self._capacity, *form.shape), form.dtype)
        self._blocks.append(SharedMemory(self._capacity * form.n_bytes))
        return as_rows(self._blocks[-1].array, form)


def as_rows(memory: np.ndarray, form: Form) -> np.ndarray:
    """Bytes as `[rows, ...]`."""
    return memory.view(form.dtype).reshape(-1, *form.shape)
