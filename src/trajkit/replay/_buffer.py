"""ReplayBuffer. Stored pickles name this module, so the class stays here."""

import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from trajkit._util.arguments import check_count, check_fraction, refuse_agents
from trajkit._util.files import Path
from trajkit.data import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import ColumnsLike, check_spec, same_spaces
from trajkit.replay import (
    _arguments,
    _datasets,
    _format,
    _relabel,
    _runs,
    _snapshot,
    _windows,
    _write_back,
)
from trajkit.replay._goals import GoalIndex
from trajkit.replay._hindsight import Hindsight
from trajkit.replay._incoming import Incoming, Kept, without_unknown_steps
from trajkit.replay._lock import new_lock
from trajkit.replay._place import Place
from trajkit.replay._placing import choose_place, place_of_pickle
from trajkit.replay._samples import ReplaySample, SequenceSample, with_own_objects
from trajkit.replay._store import Store

Buffer = TypeVar("Buffer", bound="ReplayBuffer")


class ReplayBuffer:
    """The newest `capacity` steps, sampled uniformly and with replacement.

    Threads may share a buffer. A pickled one goes on exactly where it was.

    Args:
        env_spec: The spaces of the batches to come. Its episode limit is ignored.
        capacity: In steps; the oldest go first. MemoryError if so many cannot fit.
        n_step: The most steps in a sample's window. An ending or a gap cuts a window short.
        discount: For the windows' rewards and `discounts`.
        frame_stack: Give stacks of this many observations, as `trajkit.policies.FrameStack` does:
            oldest first, with zeros before the episode's start. 1 adds no axis.
        env_infos: The keys of the env infos to keep.
        agent_infos: The keys of the agent infos to keep, such as a recurrent policy's "state".
        keep_prev: Keep `prev_actions` and `prev_rewards`, for sequences and trajectories.
        seed: For the buffer's own generator.
        device: A torch device for the observations, actions and infos. Samples are then tensors
            there, with the values that they would have without it.
        directory: Keep the steps in mapped files there, for a buffer beyond memory. They are
            scratch files, which go when the buffer does. OSError if the disk has no room.
        hindsight: How `sample` relabels goals.
    """

    _KIND = "uniform"
    # What `_state` covers. A subclass's other attributes are pickled as they are.
    _OWN: tuple[str, ...] = (
        *("_env_spec", "_accepted", "_n_step", "_discount", "_kept", "_rng", "_store"),
        *("_last_indices", "_lock", "_hindsight", "_goal_index", "_pickled_views"),
    )
    _CLASS_OF_KIND: ClassVar[dict[str, type["ReplayBuffer"]]] = {}

    def __init_subclass__(cls, **options: object) -> None:
        """Register a class that declares a `_KIND`, so that `_from_state` can make one."""
        super().__init_subclass__(**options)
        if "_KIND" in vars(cls):
            cls._CLASS_OF_KIND[cls._KIND] = cls

    def __init__(
        self,
        env_spec: EnvSpec,
        capacity: int,
        *,
        n_step: int = 1,
        discount: float = 0.99,
        frame_stack: int = 1,
        env_infos: Iterable[Hashable] = (),
        agent_infos: Iterable[Hashable] = (),
        keep_prev: bool = False,
        seed: int | None = None,
        device: object = None,
        directory: Path | None = None,
        hindsight: Hindsight | None = None,
    ) -> None:
        self._env_spec = check_spec(env_spec)
        self._accepted = (env_spec.observation_space, env_spec.action_space)
        self._n_step = check_count("n_step", n_step)
        self._discount = check_fraction("discount", discount)
        capacity, frame_stack = (
            check_count("capacity", capacity),
            check_count("frame_stack", frame_stack),
        )
        keys = (
            _arguments.check_keys("env_infos", env_infos),
            _arguments.check_keys("agent_infos", agent_infos),
        )
        self._kept = Kept(frame_stack, *keys, bool(keep_prev))
        seed = None if seed is None else check_count("seed", seed, 0)
        self._rng = np.random.Generator(np.random.PCG64(seed))
        self._hindsight = None if hindsight is None else _relabel.check_spec(hindsight, env_spec)
        self._goal_index: GoalIndex | None = None
        self._store = Store(env_spec, capacity, frame_stack, choose_place(device, directory))
        self._pickled_views: list[weakref.ref[np.ndarray]] = []
        self._last_indices: np.ndarray | None = None
        self._lock = new_lock()

    @property
    def env_spec(self) -> EnvSpec:
        """The spec that the buffer was made with."""
        return self._env_spec

    @property
    def capacity(self) -> int:
        """The most steps that it holds."""
        return self._store.capacity

    @property
    def n_step(self) -> int:
        """The most steps in a window."""
        return self._n_step

    @property
    def discount(self) -> float:
        """The discount of one step."""
        return self._discount

    @property
    def frame_stack(self) -> int:
        """The observations in a stack."""
        return self._store.frame_stack

    @property
    def total_steps(self) -> int:
        """How many steps have ever been added, overwritten ones included."""
        return self._store.added

    @property
    def device(self) -> object:
        """The `torch.device` of its columns and samples, or None."""
        return self._store.place.device

    @property
    def directory(self) -> str | None:
        """The absolute path of the directory that has its files, or None."""
        return self._store.place.directory

    @property
    def hindsight(self) -> Hindsight | None:
        """How `sample` relabels goals. It can be set."""
        return self._hindsight

    @hindsight.setter
    def hindsight(self, hindsight: Hindsight | None) -> None:
        with self._lock:
            if hindsight is not None:
                _relabel.check_spec(hindsight, self._env_spec)
                if self._store.added:
                    _relabel.check_observations(hindsight, self._store.observation_model)
            self._hindsight = hindsight

    def __len__(self) -> int:
        return self._store.size

    def add(self, batch: TrajectoryBatch | TimeStepBatch | _datasets.Dataset) -> None:
        """Copy in the steps of a batch or a Dataset. After an error, the buffer is as it was.

        A fragment continues an earlier one if their provenance says so, and its first observation
        is the other's last. The rows of a TimeStepBatch continue nothing. A TIMEOUT whose final
        observation is unknown is left out.

        A Dataset is read in pieces, twice: to check it, and to add it. Only a lack of room, or of
        earlier frames, shows so late that the pieces before it stay.

        Raises:
            ValueError: The batch is of other spaces; or frames are stacked, and those before one
                of its fragments are neither in the buffer nor in its `history`.
        """
        if not isinstance(batch, TrajectoryBatch):
            if not isinstance(batch, TimeStepBatch):
                self._add_dataset(batch)
                return
            if self._n_step > 1 or self._hindsight is not None:
                _arguments.warn_of_single_steps(self._n_step)
        with self._lock:
            if new := self._checked(batch):
                self._store_to_write().add(new)

    def sample(self, batch_size: int) -> ReplaySample:
        """`batch_size` steps, each with its n-step window."""
        batch_size = check_count("batch_size", batch_size)
        with self._lock:
            store = self._store_to_read()
            if self._hindsight is None:
                ids, weights = self._draw(batch_size)
                windows = _windows.find(store, ids, self._n_step, self._discount)
                fields = _windows.read(store, windows, weights)
            else:
                ids, fields = self._draw_with_goals(batch_size, self._hindsight)
            self._last_indices = ids.copy()
        sample = ReplaySample(**store.place.deliver(fields), indices=ids)
        return with_own_objects(sample) if store.has_objects else sample

    def sample_sequences(
        self, batch_size: int, length: int, burn_in: int = 0, *, cross_episodes: bool = False
    ) -> SequenceSample:
        """`batch_size` runs of consecutive steps, for recurrent learners and world models.

        Each run is a step chosen as `sample` chooses, up to `burn_in` steps before it, and up to
        `length - 1` after it. No run crosses a gap or overwritten steps. With `cross_episodes` a
        run follows its lane through resets, which `is_first` marks; otherwise it stops at them.
        """
        batch_size, length = check_count("batch_size", batch_size), check_count("length", length)
        burn_in = check_count("burn_in", burn_in, 0)
        with self._lock:
            store = self._store_to_read()
            ids, weights = self._draw(batch_size)
            sample = _runs.sequences(
                store, ids, weights, length, burn_in, self._discount, bool(cross_episodes)
            )
            self._last_indices = ids.copy()
        return with_own_objects(sample) if store.has_objects else sample

    def sample_trajectories(self, n: int) -> TrajectoryBatch:
        """`n` trajectories, chosen uniformly and with replacement, whatever the priorities.

        Each is as much of an episode as the buffer holds without a gap: it may have lost its
        start, or be unfinished. Observations are single frames, with the earlier ones in `history`.
        """
        n = check_count("n", n)
        with self._lock:
            fields = _runs.trajectories(self._store_to_read(), n, self._rng)
        return TrajectoryBatch._trusted(self._env_spec, **fields)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of a sample's `indices`. Steps since overwritten are ignored.

        A uniform buffer only checks the arguments, so that one learner serves both kinds.

        Args:
            indices: `[B]`, an array or a tensor. Where one repeats, its last priority counts.
            priorities: `[B]` or `[B, 1]`, an array or a tensor, or one number for all.

        Raises:
            ValueError: A priority is negative or not finite. None has then been set.
        """
        ids, values = _arguments.check_priorities(indices, priorities)
        if len(ids):
            with self._lock:
                self._store.place.check_process()
                _arguments.check_own_ids("indices", ids, 0, self._store.added)
                self._prioritize(ids, values)

    def update_batch_priorities(self, priorities: ArrayLike) -> None:
        """`update_priorities` for the last `sample` or `sample_sequences`, by whichever thread."""
        if self._last_indices is None:
            raise ValueError("There is no batch to update: call sample or sample_sequences first")
        self.update_priorities(self._last_indices, priorities)

    def update_agent_infos(
        self, step_ids: ArrayLike, agent_infos: Mapping[Any, ColumnsLike]
    ) -> None:
        """Overwrite agent infos, such as recurrent states that the learner has computed afresh.

        Padding and steps since overwritten are ignored. After an error, nothing has been written.

        Args:
            step_ids: A sample's `step_ids` or `indices`, or part of them. Where one repeats, its
                last value counts.
            agent_infos: For some of the keys that the buffer keeps, arrays or tensors whose shape
                is that of `step_ids` and then that of one step's info.
        """
        ids = _arguments.check_ids("step_ids", step_ids)
        infos = _write_back.flatten(agent_infos, self._kept.agent_infos, ids.shape)
        with self._lock:
            _arguments.check_own_ids("step_ids", ids.ravel(), -1, self._store.added)
            if self._store.added:
                _write_back.write(self._store_to_write(), ids.ravel(), infos)

    def to(self: Buffer, device: object = None, *, directory: Path | None = None) -> Buffer:
        """Move to a device, to a directory or, given neither, to memory. Returns this buffer.

        Later samples have the values that they would have had. After an error, it has not moved.
        """
        place = choose_place(device, directory)
        with self._lock:
            old = self._store.place
            old.check_process()
            if (place.device, place.directory) != (old.device, old.directory):
                self._copy_store(place)
        return self

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({len(self)} of {self.capacity} steps, n_step={self._n_step}, "
            f"discount={self._discount}, frame_stack={self.frame_stack})"
        )

    def _store_to_read(self) -> Store:
        store = self._store
        store.place.check_process()
        if not store.added:
            raise ValueError("Cannot sample from an empty buffer: add a batch first")
        return store

    def _store_to_write(self) -> Store:
        """A pickle that is still being written, or its buffers, keep the old store unchanged."""
        self._store.place.check_process()
        if self._pickled_views:
            if any(view() is not None for view in self._pickled_views):
                self._copy_store(self._store.place)
            self._pickled_views = []
        return self._store

    def _copy_store(self, place: Place) -> None:
        old = self._store
        store = Store(self._env_spec, old.capacity, old.frame_stack, place)
        _snapshot.load(store, _snapshot.views_of(old), like=old)
        self._store, self._goal_index, self._pickled_views = store, None, []

    def _checked(self, batch: TrajectoryBatch | TimeStepBatch) -> Incoming | None:
        """The batch as the store takes it, or None if none of its steps can be kept."""
        spec, accepted = batch.env_spec, self._accepted
        if spec.observation_space is not accepted[0] or spec.action_space is not accepted[1]:
            if not same_spaces(spec, self._env_spec):
                raise ValueError(
                    f"The batch's env_spec must have the spaces of the buffer's, {self._env_spec}, "
                    f"but is {spec}"
                )
            self._accepted = (spec.observation_space, spec.action_space)
        if "last_observation_known" in vars(batch) and isinstance(batch, TrajectoryBatch):
            if (usable := without_unknown_steps(batch)) is None:
                return None
            batch = usable
        new = Incoming(batch, self._kept, self._store.place)
        if self._hindsight is not None:
            _relabel.check_observations(self._hindsight, new.observations)
        return new

    def _add_dataset(self, dataset: object) -> None:
        if not isinstance(dataset, _datasets.Dataset):
            refuse_agents(dataset, "Add each agent's batch on its own, as in add(batch[name]).")
            raise TypeError(
                "Expected a TrajectoryBatch, a TimeStepBatch or a Dataset, but got "
                f"{type(dataset).__name__}"
            )
        pieces = _datasets.pieces(dataset)
        if len(pieces) > 1:
            for piece in pieces:
                self._checked(dataset[piece])
        for piece in pieces:
            self.add(dataset[piece])

    def _draw_with_goals(
        self, count: int, hindsight: Hindsight
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The ids and the other fields of a sample. A function that fails uses up no draws."""
        before = self._rng.bit_generator.state
        try:
            self._goal_index = index = self._goal_index or GoalIndex(self._store)
            ids, weights = self._draw(count)
            options = self._n_step, self._discount
            windows = _windows.find(self._store, ids, *options)
            fractions = self._rng.random(count)
            return ids, _relabel.read(index, hindsight, windows, weights, fractions, *options)
        except Exception:
            self._rng.bit_generator.state = before
            raise

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `count` steps, and their importance weights."""
        return self._rng.integers(self._store.oldest, self._store.added, count), np.ones(count)

    def _prioritize(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Take checked priorities, which a uniform buffer ignores."""

    def _state(self) -> dict[str, Any]:
        """A copy of everything but the spec, in the stored format that `_format.py` describes."""
        with self._lock:
            self._store.place.check_process()
            return {**self._header(), **_format.dump_store(self._store)}

    def _header(self) -> dict[str, Any]:
        """The state, but for the store's contents."""
        return {
            "version": _format.VERSION,
            "kind": self._KIND,
            "options": self._options(),
            "total_steps": self._store.added,
            "generator": _format.dump_generator(self._rng),
            "last_indices": None if self._last_indices is None else self._last_indices.copy(),
            "observations": None,
            "steps": None,
        }

    @classmethod
    def _from_state(
        cls,
        env_spec: EnvSpec,
        state: dict[str, Any],
        device: object = None,
        directory: Path | None = None,
    ) -> "ReplayBuffer":
        """The buffer, of either kind, that gave `state`. Its arrays are copied, not kept.

        Raises ValueError if `state` is not valid, and MemoryError if the capacity cannot fit.
        """
        self = object.__new__(cls._CLASS_OF_KIND.get(_format.check_header(state), ReplayBuffer))
        self._restore(env_spec, state, None, {"device": device, "directory": directory})
        return self

    def _options(self) -> dict[str, object]:
        """The constructor's arguments that a file holds."""
        return {
            "capacity": self.capacity,
            "n_step": self._n_step,
            "discount": self._discount,
            "frame_stack": self.frame_stack,
            "env_infos": list(self._kept.env_infos),
            "agent_infos": list(self._kept.agent_infos),
            "keep_prev": self._kept.keep_prev,
        }

    def _restore(
        self,
        env_spec: EnvSpec,
        state: dict[str, Any],
        snapshot: dict[str, Any] | None,
        others: Mapping[str, Any],
    ) -> None:
        """In place of `__init__`, which a subclass may have given other arguments."""
        options = {name: state["options"][name] for name in _format.OPTIONS}
        ReplayBuffer.__init__(self, env_spec, **options, **others)
        if snapshot is None:
            _format.load_store(self._store, env_spec, state, self._kept.keep_prev)
        else:
            _snapshot.load(self._store, snapshot)
        _format.load_generator(self._rng, state["generator"])
        self._last_indices = _format.read_last_indices(state["last_indices"], state["total_steps"])

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._store.place.check_process()
            snapshot, views = _snapshot.lend(self._store)
            self._pickled_views = [
                view for view in self._pickled_views if view() is not None
            ] + views
            return {
                "env_spec": self._env_spec,
                "state": self._header(),
                "snapshot": snapshot,
                "device": None if self.device is None else str(self.device),
                "directory": self.directory,
                "hindsight": self._hindsight,
                "attributes": {
                    key: value for key, value in vars(self).items() if key not in self._OWN
                },
            }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        _format.check_header(pickled["state"])
        others = place_of_pickle(pickled.get("device"), pickled.get("directory"))
        others["hindsight"] = pickled.get("hindsight")
        self._restore(pickled["env_spec"], pickled["state"], pickled.get("snapshot"), others)
        vars(self).update(pickled["attributes"])
