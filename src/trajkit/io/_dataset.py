"""Dataset: batches appended to one file, and read back in pieces."""

from __future__ import annotations

import bisect
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from trajkit._live.script import resuming
from trajkit._state import State, Stateful
from trajkit._util.arguments import check_count, refuse_agents
from trajkit._util.files import Path
from trajkit._util.locks import Lock
from trajkit.data import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import check_same_form, columns, common_spec
from trajkit.io import _container as container
from trajkit.io import _shuffle
from trajkit.io._arrays import map_file
from trajkit.io._batches import StoredBatch, batch_record, read_counts, read_spec
from trajkit.io._container import Preamble
from trajkit.io._episodes import Episodes
from trajkit.io._file_column import FileColumn
from trajkit.io._index import Index, choose
from trajkit.io._records import NewRecord, StoredRecord, stored_arrays
from trajkit.io._text_spaces import with_text_spaces

if TYPE_CHECKING:
    from trajkit.io._minibatches import Minibatches

_MAX_CACHED_HEADERS = 256  # the rest are read again when they are needed
_SHUFFLE_BYTES = 256 << 20


def _is_same_play(first: TrajectoryBatch, second: TrajectoryBatch) -> bool:
    """Infos are left out, since they may hold the time of day."""
    names = "lengths", "rewards", "actions", "observations", "step_types", "provenance"
    return all(columns.equal(getattr(first, name), getattr(second, name)) for name in names)


class Dataset(Stateful):
    """Trajectories in one file that can be larger than memory.

    `len(dataset)` counts trajectories. `dataset[index]`, with an int, a slice, a bool mask or an
    index array, reads only those and gives a TrajectoryBatch. Checksums are always verified.

    No file stays open between calls, so there is nothing to close, and a dataset can be pickled
    or sent to DataLoader workers. It sees what the file held when it was opened or last appended.

    Args:
        path: The file. One that `save` made from a TrajectoryBatch can be read too.
        mode: "r" to read. "a" to append as well; the file is created if there is none.
    """

    _STORED = ("_path", "_mode", "_env_spec", "_identity", "_starts")
    _NOT_STORED = ("_append_lock", "_stored", "_resumed_at")

    def __init__(self, path: Path, mode: str = "r") -> None:
        if mode not in ("r", "a"):
            raise ValueError(f'mode must be "r" or "a", but got {mode!r}')
        self._path, self._mode = os.path.abspath(path), mode
        self._append_lock = Lock()
        if mode == "a" and not os.path.exists(path):
            container.create_file(path, NewRecord({"kind": "dataset"}, {}))
        self._resumed_at: int | None = None  # the first append that a resumed run may make again
        self._env_spec: EnvSpec | None = None
        self._stored: dict[int, StoredBatch] = {}
        with container.reading(self._path) as (file, preamble):
            record = container.first_record(file, preamble)
            kind = record.summary["kind"]
            fits = kind == "dataset" or (kind, mode) == ("batch", "r")
            self._identity = preamble.identity
            # Append i begins at this byte, trajectory and step. The last entry is the end.
            self._starts = [(record.stop if kind == "dataset" else container.PREAMBLE_BYTES, 0, 0)]
            if fits:
                self._index_new_appends(file, preamble)
        if not fits:
            raise ValueError(
                f"{path} holds a saved {container.KINDS[kind]}, not a dataset. Read it with load()."
            )

    @property
    def path(self) -> str:
        """The file's absolute path."""
        return self._path

    @property
    def env_spec(self) -> EnvSpec | None:
        """The spaces, with the largest episode limit of any append. None while it is empty."""
        return self._env_spec

    @property
    def n_steps(self) -> int:
        """The number of steps."""
        return self._starts[-1][2]

    def append(self, batch: TrajectoryBatch) -> None:
        """Add a batch, atomically. Once this returns, the batch is on the disk.

        Its spaces must be those of the first; its infos and episode limit may differ. Several
        processes may append, except on Windows or a file system without locks. A dataset that came
        from a checkpoint does not add again what the run appended after saving.
        """
        if self._mode != "a":
            raise ValueError(f'{self._path} is open for reading. Use Dataset(path, "a") to append.')
        if not isinstance(batch, TrajectoryBatch):
            refuse_agents(batch, "Append each agent's batch to a dataset of its own.")
            raise TypeError(f"Expected a TrajectoryBatch, but got a {type(batch).__name__}")
        with self._append_lock, container.appending(self._path) as file:
            with container.parsing(self._path):
                preamble = container.read_preamble(file, self._path)
                self._index_new_appends(file, preamble)
                first = self._batch(file, preamble, 0) if len(self) else None
                if self._is_repeat(batch, file, preamble):
                    return
            if first is not None:
                self._check_fits(batch, first)
            record = batch_record(batch, with_spaces=first is None)
            self._index_new_appends(file, container.append_record(file, preamble, record))

    def batches(self) -> Iterator[TrajectoryBatch]:
        """Yield each batch as it was appended."""
        for index in range(len(self._starts) - 1):
            with self._reading() as (file, preamble):
                batch = self._batch(file, preamble, index).read(file)
            yield batch

    def episodes(self) -> Episodes:
        """The whole episodes that it holds now, each joined from its fragments in any append."""
        return Episodes(self)

    def minibatches(
        self,
        size: int,
        rng: np.random.Generator | int | None,
        *,
        max_bytes: int = _SHUFFLE_BYTES,
        shard: tuple[int, int] = (0, 1),
    ) -> Iterator[tuple[np.ndarray, TimeStepBatch]]:
        """Shuffle all steps, and yield `(rows, steps)` for each `size`. The last may be smaller.

        Short runs of steps from all over the file are read into a pool and shuffled there. If the
        dataset fits in the pool, every order is equally likely. A step that is not TERMINAL and
        whose next observation is unknown is left out. An info that only some appends have may be
        missing from a minibatch.

        Args:
            size: Steps in a minibatch. `rows`, `[size]`, are their positions in the dataset.
            rng: A numpy generator or a seed.
            max_bytes: The approximate memory limit. The pool takes half of it.
            shard: `(i, n)` gives the i-th of n disjoint parts, which do not depend on `rng`.
                Their sizes may differ.
        """
        size, max_bytes = check_count("size", size), check_count("max_bytes", max_bytes)
        part, parts = shard
        if check_count("shard[0]", part, 0) >= check_count("shard[1]", parts):
            raise ValueError(f"shard must be (i, n) with i less than n, but got {shard}")
        pool_bytes = max_bytes // 2
        starts = np.array(self._starts[:])  # as of now, whatever another thread appends
        runs = _shuffle.cut_runs(starts[:, 2], self._step_bytes(starts), pool_bytes)[part::parts]
        return _shuffle.shuffled(
            runs, self._read_steps, size, pool_bytes, np.random.default_rng(rng)
        )

    def torch_minibatches(
        self, size: int, *, max_bytes: int = _SHUFFLE_BYTES, shard: tuple[int, int] = (0, 1)
    ) -> Minibatches:
        """`minibatches` as a torch IterableDataset, for `DataLoader(..., batch_size=None)`.

        The steps are divided among the DataLoader's workers, and each uses up to `max_bytes`. Each
        epoch has a new order, which torch's seed determines.
        """
        from trajkit.io._minibatches import Minibatches

        self.minibatches(size, 0, max_bytes=max_bytes, shard=shard)  # fail here, not in a worker
        return Minibatches(self, size, max_bytes, shard)

    @staticmethod
    def collate(batches: Sequence[TrajectoryBatch]) -> TrajectoryBatch:
        """A DataLoader's `collate_fn`: joins the trajectories that it drew into one batch."""
        return TrajectoryBatch.concatenate(*batches)

    def __len__(self) -> int:
        return self._starts[-1][1]

    def __iter__(self) -> Iterator[TrajectoryBatch]:
        return (trajectory for batch in self.batches() for trajectory in batch)

    def __getitem__(self, index: Index) -> TrajectoryBatch:
        runs: list[tuple[int, range]] = []
        for trajectory in choose(index, len(self), "trajectory").tolist():
            append = bisect.bisect_right(self._starts, trajectory, key=lambda start: start[1]) - 1
            local = first = trajectory - self._starts[append][1]
            if runs and runs[-1][0] == append and runs[-1][1].stop == local:
                first = runs.pop()[1].start
            runs.append((append, range(first, local + 1)))
        if not runs:
            raise ValueError("A batch needs at least one trajectory, but the index chose none")
        with self._reading() as (file, preamble):
            parts = [
                self._batch(file, preamble, append).read_trajectories(file, chosen)
                for append, chosen in runs
            ]
        return parts[0] if len(parts) == 1 else TrajectoryBatch.concatenate(*parts)

    def _to_state(self) -> State:
        next_append = len(self._starts) - 1 if self._resumed_at is None else self._resumed_at
        return {**super()._to_state(), "starts": list(self._starts), "next_append": next_append}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._append_lock, self._stored = Lock(), {}
        at_saving = state.get("next_append", len(self._starts) - 1)
        self._resumed_at = at_saving if resuming.get() else None

    def __repr__(self) -> str:
        return f"Dataset({self._path!r}, {len(self)} trajectories, {self.n_steps} steps)"

    def _parts(self) -> list[tuple[int, int]]:
        """The trajectories and the bytes of each append."""
        return [(count, size) for size, count, _ in np.diff(self._starts[:], axis=0).tolist()]

    def _outlines(self, env_infos: Sequence[str] = ()) -> Iterator[TrajectoryBatch]:
        for index in range(len(self._starts) - 1):
            with self._reading() as (file, preamble):
                batch = self._batch(file, preamble, index).read_outline(file, env_infos)
            yield batch

    def _step_columns(self, names: Sequence[str]) -> dict[str, object]:
        """These fields of all appends, with a FileColumn for each array."""
        with self._reading() as (file, preamble):
            appends = [
                {name: self._batch(file, preamble, index).fields[name] for name in names}
                for index in range(len(self._starts) - 1)
            ]
            mapping = map_file(file)
        return columns.map_leaves(
            lambda *parts: FileColumn(self._path, mapping, parts, self._reading), *appends
        )

    def _is_repeat(self, batch: TrajectoryBatch, file: BinaryIO, preamble: Preamble) -> bool:
        """Whether the run that was resumed had appended it too. The first new batch ends that."""
        appends = () if self._resumed_at is None else range(self._resumed_at, len(self._starts) - 1)
        for append in appends:
            n_steps = self._starts[append + 1][2] - self._starts[append][2]
            if n_steps == batch.n_steps and _is_same_play(
                self._batch(file, preamble, append).read(file), batch
            ):
                self._resumed_at = append + 1
                return True
        self._resumed_at = None
        return False

    def _index_new_appends(self, file: BinaryIO, preamble: Preamble) -> None:
        """Index the appends that this object has not seen."""
        position, trajectories, steps = self._starts[-1]
        self._check_same_file(preamble, position)
        for record in container.records_from(file, preamble, position):
            more_trajectories, more_steps = read_counts(record)
            if self._env_spec is None:
                self._env_spec = read_spec(file, record)
            self._env_spec = common_spec([self._env_spec, self._spec_of(record)])
            trajectories, steps = trajectories + more_trajectories, steps + more_steps
            self._starts.append((record.stop, trajectories, steps))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[tuple[BinaryIO, Preamble]]:
        end = self._starts[-1][0]  # before the preamble is read, since another thread may append
        with container.reading(self._path) as (file, preamble):
            self._check_same_file(preamble, end)
            yield file, preamble

    def _check_same_file(self, preamble: Preamble, end: int) -> None:
        if preamble.identity != self._identity or preamble.end < end:
            raise FileNotFoundError(f"{self._path} was replaced after it was opened. Reopen it.")

    def _spec_of(self, record: StoredRecord) -> EnvSpec:
        spec, limit = self._env_spec, record.summary["max_episode_length"]
        assert spec is not None
        if limit == spec.max_episode_length:
            return spec
        return EnvSpec(spec.observation_space, spec.action_space, limit)

    def _batch(self, file: BinaryIO, preamble: Preamble, append: int) -> StoredBatch:
        stored = self._stored.get(append)
        if stored is None:
            record = StoredRecord(file, self._starts[append][0], preamble.end)
            stored = StoredBatch(file, record, self._spec_of(record))
            if len(self._stored) >= _MAX_CACHED_HEADERS:
                self._stored.clear()
            self._stored[append] = stored
        return stored

    def _check_fits(self, batch: TrajectoryBatch, first: StoredBatch) -> None:
        """Refuse now what could not be joined when it is read."""
        assert self._env_spec is not None
        common_spec([self._env_spec, with_text_spaces(batch.env_spec, like=self._env_spec)])
        for name in ("observations", "actions", "rewards"):
            model = columns.map_leaves(
                lambda stored: np.empty((0, *stored.shape[1:])), first.fields[name]
            )
            check_same_form(name, getattr(batch, name), f"the dataset's {name}", model)

    def _step_bytes(self, starts: np.ndarray) -> np.ndarray:
        """`[appends]`: about the memory that one step takes, with its next observation."""
        if len(starts) == 1:
            return np.zeros(0)
        with self._reading() as (file, preamble):
            first = self._batch(file, preamble, 0)
        observation = sum(stored.nbytes for stored in stored_arrays(first.fields["observations"]))
        sizes, _, steps = np.diff(starts, axis=0).T
        return sizes / steps + observation / first.steps

    def _read_steps(self, append: int, rows: range) -> tuple[np.ndarray, TimeStepBatch]:
        start = self._starts[append][2]
        with self._reading() as (file, preamble):
            stored = self._batch(file, preamble, append)
            steps = stored.read_steps(file, range(rows.start - start, rows.stop - start))
        numbers = np.arange(rows.start, rows.stop)
        if not len(stored.rows_without_outcome):
            return numbers, steps
        return _shuffle.pick(numbers, steps, ~np.isin(numbers - start, stored.rows_without_outcome))
