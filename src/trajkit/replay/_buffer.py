"""ReplayBuffer."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from trajkit._state import State
from trajkit._util.arguments import check_count, check_fraction, refuse_agents
from trajkit._util.files import Path
from trajkit._util.ranks import seed_of_rank
from trajkit.data import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import ColumnsLike, check_spec, same_spaces
from trajkit.replay import _arguments, _format, _relabel, _runs, _snapshot, _windows, _write_back
from trajkit.replay._base import BufferBase
from trajkit.replay._forks import current_branch, new_lock
from trajkit.replay._goals import GoalIndex
from trajkit.replay._hindsight import Hindsight
from trajkit.replay._incoming import DatasetLike, Incoming, Kept, pieces_of, usable_steps
from trajkit.replay._placing import choose_place, place_of_pickle
from trajkit.replay._samples import ReplaySample, SequenceSample, with_own_objects
from trajkit.replay._single_steps import SingleSteps
from trajkit.replay._store import Store

Buffer = TypeVar("Buffer", bound="ReplayBuffer")

_NOTHING_MORE = Kept(frame_stack=1, env_infos=(), agent_infos=(), keep_prev=False)


class ReplayBuffer(BufferBase):
    """Holds the newest `capacity` steps, and samples them uniformly and with replacement.

    Each observation is stored once, and bookkeeping adds about `80 + 8 * frame_stack` bytes a step.
    A buffer is thread-safe. A copy in a forked process or a DataLoader's worker draws
    independently, but one in a directory or on a GPU cannot be used there.

    An unpickled buffer gives the samples that the original would have given. It goes back to its
    device or directory or, with a warning, to the next best place. Protocol 5 makes no copy of the
    data. A lambda is pickled as code, which only the same version of Python can load.

    Args:
        env_spec: The spaces of the batches that will be added. Its episode limit is ignored.
        capacity: The number of steps to hold. The oldest are overwritten first. Raises MemoryError
            if that many cannot fit.
        n_step: The n of n-step returns. Each sampled step starts a *window* of up to n steps, which
            stops early at the episode's end, or where the buffer lacks the next step.
        discount: The discount factor, used for a sample's `rewards` and `discounts`.
        frame_stack: Give stacks of this many observations, as `trajkit.policies.FrameStack` does:
            oldest first, with zeros before the episode's start. 1 adds no axis.
        env_infos: The keys of the env infos to keep.
        agent_infos: The keys of the agent infos to keep, such as a recurrent policy's "state".
        keep_prev: Keep `prev_actions` and `prev_rewards`, for sequences and trajectories.
        seed: Seeds the buffer's own random generator. The ranks of a job draw differently from it.
        device: A torch device for the observations, actions and infos. Samples are then tensors
            on that device, with the same values as they would have in memory (but Apple's GPUs hold
            float64 as float32). Ids, text and objects stay arrays. Use one CUDA stream.
        directory: Keep the steps in memory-mapped files there, for a buffer larger than memory. The
            files have no names, and go with the buffer or its process. Raises OSError if the disk
            has no room.
        hindsight: A `Hindsight`, to make `sample` relabel goals.
    """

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
        capacity = check_count("capacity", capacity)
        frame_stack = check_count("frame_stack", frame_stack)
        keys = (
            _arguments.check_keys("env_infos", env_infos),
            _arguments.check_keys("agent_infos", agent_infos),
        )
        self._kept = Kept(frame_stack, *keys, bool(keep_prev))
        seed = None if seed is None else check_count("seed", seed, 0)
        self._rng = np.random.Generator(np.random.PCG64(seed_of_rank(seed)))
        self._hindsight = (
            None if hindsight is None else _relabel.check_hindsight(hindsight, env_spec)
        )
        self._branch, self._needs_hindsight = current_branch(), False
        self._goal_index = self._single_steps = None
        self._store = Store(env_spec, capacity, frame_stack, choose_place(device, directory))
        self._pickled_views = []
        self._last_indices = None
        self._lock = new_lock()

    @property
    def hindsight(self) -> Hindsight | None:
        """The `Hindsight` with which `sample` relabels goals, or None. It can be set."""
        return self._hindsight

    @hindsight.setter
    def hindsight(self, hindsight: Hindsight | None) -> None:
        with self._lock:
            if hindsight is not None:
                _relabel.check_hindsight(hindsight, self._env_spec)
                if self._store.added:
                    _relabel.check_observations(hindsight, self._store.observation_model)
            self._hindsight, self._needs_hindsight = hindsight, False

    def add(self, batch: TrajectoryBatch | TimeStepBatch | DatasetLike) -> None:
        """Copy in a batch, a Dataset or Episodes. After an error, the buffer is unchanged.

        A fragment is joined to an earlier one if their provenance matches and its first observation
        has the 64-bit hash of the other's last, unless its `history` has other frames. The rows of
        a TimeStepBatch are never joined. A TIMEOUT step whose final observation is unknown is left
        out, and a TERMINAL one gets zeros for it. A column's dtype is widened if a batch needs
        that, and an info that some steps lack gets a `_key` mask.

        A Dataset is read in pieces, twice: first to check it, then to add it. Two errors are found
        only in the second pass, and leave the earlier pieces added: running out of room, and
        missing frames for a stack.

        Raises:
            ValueError: The batch has other spaces than the buffer. Or `frame_stack` is above 1,
                and the frames before a fragment are neither in the buffer nor in its `history`.
            MemoryError: Large infos, wider dtypes or very short episodes need too much more room.
        """
        if not isinstance(batch, TrajectoryBatch):
            if not isinstance(batch, TimeStepBatch):
                self._add_dataset(batch)
                return
            if self._n_step > 1 or self._hindsight is not None:
                _arguments.warn_of_single_steps(self._n_step)
        with self._lock:
            quick = self._single_steps
            if quick and quick.store is self._store_to_write() and quick.add(batch):
                return
            if new := self._checked(batch):
                self._single_steps = None
                self._store_to_write().add(new)
                if self._kept == _NOTHING_MORE and isinstance(batch, TrajectoryBatch):
                    self._single_steps = SingleSteps.after(self._store, batch)

    def sample(self, batch_size: int) -> ReplaySample:
        """Draw `batch_size` steps, each with its n-step return."""
        batch_size = check_count("batch_size", batch_size)
        with self._lock:
            store = self._store_to_read()
            if self._needs_hindsight:
                raise ValueError(
                    "This buffer had a Hindsight when it was saved, and a file holds no code. Set "
                    "buffer.hindsight = Hindsight(...) again, or to None to keep the stored goals."
                )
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
        """Draw `batch_size` sequences of steps, for recurrent learners and world models.

        Each has one step drawn as in `sample`, up to `burn_in` steps before it, and up to
        `length - 1` after it. It is shorter where the buffer lacks a step. It also stops at its
        episode's start and end, unless `cross_episodes` is set: then it continues with the other
        episodes of the same lane, and `is_first` marks their starts.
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
        """Draw `n` trajectories, uniformly and with replacement. Priorities are ignored.

        Each is a longest run of consecutive steps that the buffer holds of one episode, so it may
        lack the episode's start or end. Observations are not stacked; `history` has the frames
        before each trajectory. It has no `provenance`, `episode_infos` or `last_agent_infos`.
        """
        n = check_count("n", n)
        with self._lock:
            fields = _runs.trajectories(self._store_to_read(), n, self._rng)
        return TrajectoryBatch._trusted(self._env_spec, **fields)

    def update_priorities(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of a sample's `indices`. Overwritten steps are ignored.

        A uniform buffer only checks the arguments, so one learner works with both kinds.

        Args:
            indices: `[B]`, an array or a tensor. Where one repeats, its last priority counts.
            priorities: `[B]` or `[B, 1]`, an array or a tensor, or one number for all.

        Raises:
            ValueError: A priority is negative or not finite. No priority is changed then.
        """
        ids, values = _arguments.check_priorities(indices, priorities)
        if len(ids):
            with self._lock:
                self._store.place.check_process()
                _arguments.check_own_ids("indices", ids, 0, self._store.added)
                self._prioritize(ids, values)

    def update_batch_priorities(self, priorities: ArrayLike) -> None:
        """`update_priorities` for the last `sample` or `sample_sequences` call in any thread."""
        if self._last_indices is None:
            raise ValueError("There is no batch to update: call sample or sample_sequences first")
        self.update_priorities(self._last_indices, priorities)

    def update_agent_infos(
        self, step_ids: ArrayLike, agent_infos: Mapping[Any, ColumnsLike]
    ) -> None:
        """Overwrite agent infos, such as recurrent states that the learner has recomputed.

        Padding and overwritten steps are ignored. Floats are rounded to the stored dtype, and a
        step that lacked the info gains it. After an error, nothing has been written.

        Args:
            step_ids: A sample's `step_ids` or `indices`, or part of them. Where one repeats, its
                last value counts.
            agent_infos: New values for some of the keys that the buffer keeps, as arrays or
                tensors of shape `[*step_ids.shape, ...]`.
        """
        ids = _arguments.check_ids("step_ids", step_ids)
        infos = _write_back.flatten(agent_infos, self._kept.agent_infos, ids.shape)
        with self._lock:
            _arguments.check_own_ids("step_ids", ids.ravel(), -1, self._store.added)
            if self._store.added:
                _write_back.write(self._store_to_write(), ids.ravel(), infos)

    def to(self: Buffer, device: object = None, *, directory: Path | None = None) -> Buffer:
        """Move to a device, to a directory or, given neither, to memory. Returns this buffer.

        Moving does not change the values of later samples. After an error, it has not moved.
        """
        place = choose_place(device, directory)
        with self._lock:
            old = self._store.place
            old.check_process()
            if (place.device, place.directory) != (old.device, old.directory):
                self._copy_store(place)
        return self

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
        if isinstance(batch, TrajectoryBatch):
            if (usable := usable_steps(batch)) is None:
                return None
            batch = usable
        new = Incoming(batch, self._kept, self._store.place)
        if self._hindsight is not None:
            _relabel.check_observations(self._hindsight, new.observations)
        return new

    def _add_dataset(self, dataset: object) -> None:
        if not isinstance(dataset, DatasetLike):
            refuse_agents(dataset, "Add each agent's batch on its own, as in add(batch[name]).")
            raise TypeError(
                "Expected a TrajectoryBatch, a TimeStepBatch, a Dataset or Episodes, but got "
                f"{type(dataset).__name__}"
            )
        pieces = pieces_of(dataset)
        if len(pieces) > 1:
            for piece in pieces:
                self._checked(dataset[piece])
        for piece in pieces:
            self.add(dataset[piece])

    def _draw_with_goals(
        self, count: int, hindsight: Hindsight
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The ids and the other fields of a sample. If a callback raises, the draws are undone."""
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
        self._needs_hindsight = _format.NEEDS_HINDSIGHT in state
        _format.load_generator(self._rng, state["generator"])
        self._last_indices = _format.read_last_indices(state["last_indices"], state["total_steps"])

    def _from_state(self, state: State) -> None:
        _format.check_header(state["header"])
        others = place_of_pickle(state["device"], state["directory"])
        others["hindsight"] = state["hindsight"]
        self._restore(state["env_spec"], state["header"], state["snapshot"], others)
