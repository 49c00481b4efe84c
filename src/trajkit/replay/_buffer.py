"""ReplayBuffer. Stored pickles name this module, so the class stays here."""

import threading
import warnings
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from trajkit._util.arguments import check_count, check_fraction, refuse_agents
from trajkit.data import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import check_spec, columns, same_spaces, snapshot_info
from trajkit.replay import _format, _runs
from trajkit.replay._incoming import Incoming
from trajkit.replay._samples import ReplaySample, SequenceSample
from trajkit.replay._store import Store

Sample = TypeVar("Sample", ReplaySample, SequenceSample)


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
    """

    _KIND = "uniform"
    # What `_state` covers. A subclass's other attributes are pickled as they are.
    _OWN: tuple[str, ...] = (
        *("_env_spec", "_accepted", "_n_step", "_discount", "_env_keys", "_agent_keys"),
        *("_keep_prev", "_rng", "_store", "_last_indices", "_lock"),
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
    ) -> None:
        self._env_spec = check_spec(env_spec)
        self._accepted = (env_spec.observation_space, env_spec.action_space)
        self._n_step = check_count("n_step", n_step)
        self._discount = check_fraction("discount", discount)
        self._env_keys = _check_keys("env_infos", env_infos)
        self._agent_keys = _check_keys("agent_infos", agent_infos)
        self._keep_prev = bool(keep_prev)
        seed = None if seed is None else check_count("seed", seed, 0)
        self._rng = np.random.Generator(np.random.PCG64(seed))
        self._store = Store(
            env_spec, check_count("capacity", capacity), check_count("frame_stack", frame_stack)
        )
        self._last_indices: np.ndarray | None = None
        self._lock = threading.RLock()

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

    def __len__(self) -> int:
        return min(self._store.added, self._store.capacity)

    def add(self, batch: TrajectoryBatch | TimeStepBatch) -> None:
        """Copy in a batch's steps. After an error, the buffer is as it was.

        A fragment continues an earlier one if their provenance says so, and its first observation
        is the other's last. The rows of a TimeStepBatch continue nothing.

        Raises:
            ValueError: The batch is of other spaces; or frames are stacked, and those before one
                of its fragments are neither in the buffer nor in its `history`.
        """
        if not isinstance(batch, TrajectoryBatch):
            if not isinstance(batch, TimeStepBatch):
                refuse_agents(batch, "Add each agent's batch on its own, as in add(batch[name]).")
                raise TypeError(
                    f"Expected a TrajectoryBatch or a TimeStepBatch, but got {type(batch).__name__}"
                )
            if self._n_step > 1:
                warnings.warn(
                    "The steps of a TimeStepBatch are in no known order, so each gets a window of "
                    f"1 step, not n_step={self._n_step}. Add the TrajectoryBatch instead.",
                    stacklevel=2,
                )
        spec, accepted = batch.env_spec, self._accepted
        if spec.observation_space is not accepted[0] or spec.action_space is not accepted[1]:
            if not same_spaces(spec, self._env_spec):
                raise ValueError(
                    f"The batch's env_spec must have the spaces of the buffer's, {self._env_spec}, "
                    f"but is {spec}"
                )
            self._accepted = (spec.observation_space, spec.action_space)
        store = self._store
        new = Incoming(batch, store.frame_stack, self._env_keys, self._agent_keys, self._keep_prev)
        with self._lock:
            store.add(new)

    def sample(self, batch_size: int) -> ReplaySample:
        """`batch_size` steps, each with its n-step window."""
        batch_size = check_count("batch_size", batch_size)
        with self._lock:
            self._check_not_empty()
            ids, weights = self._draw(batch_size)
            sample = self._store.windows(ids, weights, self._n_step, self._discount)
            self._last_indices = ids.copy()
        return _copy_objects(sample) if self._store.has_objects else sample

    def sample_sequences(self, batch_size: int, length: int, burn_in: int = 0) -> SequenceSample:
        """`batch_size` runs of consecutive steps, for recurrent learners.

        Each run is a step chosen as `sample` chooses, up to `burn_in` steps before it, and up to
        `length - 1` after it. No run crosses an ending, a gap or overwritten steps.
        """
        batch_size, length = check_count("batch_size", batch_size), check_count("length", length)
        burn_in = check_count("burn_in", burn_in, 0)
        with self._lock:
            self._check_not_empty()
            ids, weights = self._draw(batch_size)
            sample = _runs.sequences(self._store, ids, weights, length, burn_in, self._discount)
            self._last_indices = ids.copy()
        return _copy_objects(sample) if self._store.has_objects else sample

    def sample_trajectories(self, n: int) -> TrajectoryBatch:
        """`n` trajectories, chosen uniformly and with replacement, whatever the priorities.

        Each is as much of an episode as the buffer holds without a gap: it may have lost its
        start, or be unfinished. Observations are single frames, with the earlier ones in `history`.
        """
        n = check_count("n", n)
        with self._lock:
            self._check_not_empty()
            fields = _runs.trajectories(self._store, n, self._rng)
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
        ids, values = columns.as_array(indices), columns.as_array(priorities)
        if ids.dtype.kind not in "iu" and ids.size:
            raise ValueError(f"indices must be a sample's integer indices, not {ids.dtype}")
        if values.dtype.kind not in "iuf" or values.shape not in (ids.shape, (*ids.shape, 1), ()):
            raise ValueError(
                f"priorities must be numbers, one for each of the indices, of shape {ids.shape}, "
                f"but got {values.dtype} of shape {values.shape}"
            )
        if not ids.size:
            return
        ids = ids.astype(np.int64).ravel()
        values = values.astype(np.float64).repeat(1 if values.ndim else len(ids))
        if not 0 <= values.min() <= values.max() < np.inf:
            row = np.argmin((values >= 0) & (values < np.inf))
            raise ValueError(
                f"priorities must be finite and not negative, but entry {row} is {values[row]}"
            )
        with self._lock:
            added = self._store.added
            if ids.min() < 0 or ids.max() >= added:
                raise ValueError(
                    f"indices must come from this buffer's samples, but "
                    f"{ids[(ids < 0) | (ids >= added)][0]} is not one of its {added} steps"
                )
            self._prioritize(ids, values)

    def update_batch_priorities(self, priorities: ArrayLike) -> None:
        """`update_priorities` for the last `sample` or `sample_sequences`, by whichever thread."""
        if self._last_indices is None:
            raise ValueError("There is no batch to update: call sample or sample_sequences first")
        self.update_priorities(self._last_indices, priorities)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({len(self)} of {self.capacity} steps, n_step={self._n_step}, "
            f"discount={self._discount}, frame_stack={self.frame_stack})"
        )

    def _check_not_empty(self) -> None:
        if not self._store.added:
            raise ValueError("Cannot sample from an empty buffer: add a batch first")

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `count` steps, and their importance weights."""
        return self._rng.integers(self._store.oldest, self._store.added, count), np.ones(count)

    def _prioritize(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Take checked priorities, which a uniform buffer ignores."""

    def _state(self) -> dict[str, Any]:
        """A copy of everything but the spec, in the stored format that `_format.py` describes."""
        with self._lock:
            return {
                "version": _format.VERSION,
                "kind": self._KIND,
                "options": self._options(),
                "total_steps": self._store.added,
                "generator": _format.dump_generator(self._rng),
                "last_indices": None if self._last_indices is None else self._last_indices.copy(),
                **_format.dump_store(self._store),
            }

    @classmethod
    def _from_state(cls, env_spec: EnvSpec, state: dict[str, Any]) -> "ReplayBuffer":
        """The buffer, of either kind, that gave `state`. Its arrays are copied, not kept.

        Raises ValueError if `state` is not valid, and MemoryError if the capacity cannot fit.
        """
        self = object.__new__(cls._CLASS_OF_KIND.get(_format.check_header(state), ReplayBuffer))
        self._restore(env_spec, state)
        return self

    def _options(self) -> dict[str, object]:
        """The constructor's arguments, but for the spec and the seed."""
        return {
            "capacity": self.capacity,
            "n_step": self._n_step,
            "discount": self._discount,
            "frame_stack": self.frame_stack,
            "env_infos": list(self._env_keys),
            "agent_infos": list(self._agent_keys),
            "keep_prev": self._keep_prev,
        }

    def _restore(self, env_spec: EnvSpec, state: dict[str, Any]) -> None:
        """In place of `__init__`, which a subclass may have given other arguments."""
        options = {name: state["options"][name] for name in _format.OPTIONS}
        ReplayBuffer.__init__(self, env_spec, **options)
        _format.load_store(self._store, env_spec, state, self._keep_prev)
        _format.load_generator(self._rng, state["generator"])
        self._last_indices = _format.read_last_indices(state["last_indices"], state["total_steps"])

    def __getstate__(self) -> dict[str, Any]:
        others = {name: value for name, value in vars(self).items() if name not in self._OWN}
        return {"env_spec": self._env_spec, "state": self._state(), "attributes": others}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        _format.check_header(pickled["state"])
        self._restore(pickled["env_spec"], pickled["state"])
        vars(self).update(pickled["attributes"])


def _copy_objects(sample: Sample) -> Sample:
    """The sample, with object columns that share nothing with the store."""
    return type(sample)(**columns.map_leaves(_with_own_objects, vars(sample)))


def _with_own_objects(column: np.ndarray | None) -> np.ndarray | None:
    """Taking rows of an object column copies only references, to graphs or ragged arrays."""
    if column is None or column.dtype != object:
        return column
    return np.fromiter(map(snapshot_info, column.flat), object, column.size).reshape(column.shape)


def _check_keys(name: str, keys: Iterable[Hashable]) -> tuple[Hashable, ...]:
    try:
        return (keys,) if isinstance(keys, str) else tuple(dict.fromkeys(keys))
    except TypeError:
        raise ValueError(f"{name} must be a list of the keys to keep, but got {keys!r}") from None
