"""What a replay buffer holds, and how that is written to files and pickles."""

import threading
import weakref
from typing import Any, ClassVar

import numpy as np

from trajkit._state import State, Stateful
from trajkit.data import EnvSpec
from trajkit.replay import _format, _snapshot
from trajkit.replay._forks import branch_off, current_branch
from trajkit.replay._goals import GoalIndex
from trajkit.replay._hindsight import Hindsight
from trajkit.replay._incoming import Kept
from trajkit.replay._place import Place
from trajkit.replay._single_steps import SingleSteps
from trajkit.replay._store import Store


class BufferBase(Stateful):
    """A buffer's options, store and generator. Its subclass ReplayBuffer sets and uses them."""

    _SAMPLING = "uniform"  # the format's `kind`
    _NOT_STORED: ClassVar[tuple[str, ...]] = (
        *("_env_spec", "_accepted", "_n_step", "_discount", "_kept", "_rng", "_store"),
        *("_last_indices", "_lock", "_hindsight", "_goal_index", "_pickled_views"),
        *("_branch", "_needs_hindsight", "_single_steps"),
    )

    _env_spec: EnvSpec
    _n_step: int
    _discount: float
    _kept: Kept
    _hindsight: Hindsight | None
    _needs_hindsight: bool  # since a file left it out
    _rng: np.random.Generator
    _branch: tuple[int, ...]  # the process that the generator's stream belongs to
    _store: Store
    _single_steps: SingleSteps | None  # while the batches are of its kind
    _goal_index: GoalIndex | None  # made when a goal is first needed
    _last_indices: np.ndarray | None  # of the last sample
    _pickled_views: list[weakref.ref[np.ndarray]]  # of the store, which pickles may still hold
    _lock: "threading.RLock"

    @property
    def env_spec(self) -> EnvSpec:
        """The spec that the buffer was made with."""
        return self._env_spec

    @property
    def capacity(self) -> int:
        """The number of steps that it can hold."""
        return self._store.capacity

    @property
    def n_step(self) -> int:
        """The n of its n-step returns."""
        return self._n_step

    @property
    def discount(self) -> float:
        """The discount factor."""
        return self._discount

    @property
    def frame_stack(self) -> int:
        """The number of observations in a stack."""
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

    def __len__(self) -> int:
        return self._store.size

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
        if (branch := current_branch()) != self._branch:
            branch_off(self._rng, branch)
            self._branch = branch
        return store

    def _store_to_write(self) -> Store:
        """The store, copied first if a pickle still holds views of its arrays."""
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
        self._single_steps = None

    def _contents(self) -> dict[str, Any]:
        """A copy of everything but the spec, in the stored format that `_format.py` describes."""
        with self._lock:
            self._store.place.check_process()
            contents = {**self._header(), **_format.dump_store(self._store)}
            return contents | ({} if self._hindsight is None else {_format.NEEDS_HINDSIGHT: True})

    def _header(self) -> dict[str, Any]:
        """`_contents` without the store's."""
        return {
            "version": _format.VERSION,
            "kind": self._SAMPLING,
            "options": self._options(),
            "total_steps": self._store.added,
            "generator": _format.dump_generator(self._rng),
            "last_indices": None if self._last_indices is None else self._last_indices.copy(),
            "observations": None,
            "steps": None,
            **({_format.NEEDS_HINDSIGHT: True} if self._needs_hindsight else {}),
        }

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

    def _to_state(self) -> State:
        with self._lock:
            place = self._store.place
            place.check_process()
            snapshot, views = _snapshot.for_pickle(self._store)
            self._pickled_views = [
                view for view in self._pickled_views if view() is not None
            ] + views
            return {
                "env_spec": self._env_spec,
                "header": self._header(),
                "snapshot": snapshot,
                "device": None if place.device is None else str(place.device),
                "directory": place.directory,
                "hindsight": self._hindsight,
            }
