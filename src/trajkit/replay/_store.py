"""The one store: a ring of steps, linked along their episodes, over a pool of observations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trajkit.data import EnvSpec
from trajkit.data._shared import TERMINAL, Columns, InfoColumns, columns, starts_mid_episode
from trajkit.replay import _layout, _links
from trajkit.replay._incoming import Incoming
from trajkit.replay._links import ADDED, DIGEST, FRAMES, NEXT, NONE, RESERVED, TOUCHED
from trajkit.replay._place import Place, sample_bytes
from trajkit.replay._pool import Pool

_TABLES = ("rewards", "prev_rewards", "step_types")  # of `steps`, those that are always arrays
_BYTES_PER_POOL_ROW = 12  # in `users` and `free`
_OTHER_BYTES_PER_STEP = 24  # its reward, step type, bucket and priority


class Store:
    """The newest `capacity` steps. `_links` describes the bookkeeping. Not thread-safe.

    Attributes:
        steps: `[capacity, ...]` columns by slot: all but the observations. Empty at first.
        pool: The observations. Unset until `allocate_for`.
        step_model: The layout of `steps`, as arrays of no rows.
        observation_model: The same for the pool.
        has_objects: Whether any of those is an object column.
    """

    pool: Pool
    observation_model: Columns

    def __init__(self, env_spec: EnvSpec, capacity: int, frame_stack: int, place: Place) -> None:
        self.capacity, self.frame_stack, self.place = capacity, frame_stack, place
        # Room for one final observation in 64 steps.
        pool_size = RESERVED + capacity + capacity // 64 + frame_stack
        self._check_room(
            sample_bytes(env_spec.action_space),
            sample_bytes(env_spec.observation_space),
            pool_size,
            is_new=True,
        )
        self.steps: dict[str, Any] = {}
        self.step_model: dict[str, Any] = {}
        self.has_objects = False
        self.links = _new_links(place, capacity, FRAMES + frame_stack + 1)
        self.buckets = np.full(min(capacity // 4 + 1, 2**20), NONE, np.int64)
        self.users, self.free = self._new_pool_tables(pool_size)
        self.counters = np.array([0, RESERVED, 0], np.int64)

    @property
    def added(self) -> int:
        """How many steps have ever been added, which is the next one's id."""
        return self.counters.item(ADDED)

    @property
    def oldest(self) -> int:
        """The least id that has not been overwritten."""
        return max(0, self.added - self.capacity)

    @property
    def size(self) -> int:
        """How many steps it holds. They fill the slots from 0."""
        return min(self.added, self.capacity)

    def add(self, new: Incoming) -> None:
        """Append all of `new`, then drop the oldest steps. After an error, nothing has changed."""
        if self._fits(new):
            self._append(new)
            return
        before, added = dict(self.__dict__), self.added
        try:
            self.allocate_for(new.steps, new.all_observations())
            self._append(new)
        except BaseException:
            if self.added == added:
                changed_pool = self.__dict__.get("pool") is not before.get("pool")
                self.__dict__ = before
                if changed_pool and added:
                    self.index_open_steps()
            raise

    def allocate_for(self, steps: dict[str, Any], observations: list[Columns]) -> None:
        """Make or widen the columns to hold these. The infos in `steps` get the stored layout."""
        given, kinds = _layout.model_of(steps), list(map(_layout.model_of, observations))
        is_first = not self.steps
        model = _layout.common(
            "observations", kinds[0] if is_first else self.observation_model, *kinds
        )
        models = {
            name: empty
            if name.endswith("_infos")
            else _layout.common(name, self.step_model.get(name, empty), empty)
            for name, empty in given.items()
        }
        self._check_room(columns.row_bytes(models), columns.row_bytes(model), len(self.users))
        if is_first:
            self.pool = Pool(self.place, self.place.new_columns(model, len(self.users)))
            self.steps = {
                name: (self.place.new_tables if name in _TABLES else self.place.new_columns)(
                    empty, self.capacity
                )
                for name, empty in models.items()
            }
            self.step_model, self.observation_model = models, model
        else:
            self._widen_steps(steps, models)
            self._widen_pool(model)
        layout = columns.leaves((self.step_model, model))
        self.has_objects = any(leaf.dtype.hasobject for _, leaf in layout)

    def _widen_steps(self, steps: dict[str, Any], models: dict[str, Columns]) -> None:
        widened: dict[str, Columns] = {}
        sizes = (self.capacity, self.size, len(steps["rewards"]))
        for name, stored in self.steps.items():
            old, new = self.step_model[name], models[name]
            if _layout.fits(old, new):
                widened[name], models[name] = stored, old
            elif name.endswith("_infos"):
                merged = _layout.merge_infos(self.place, stored, old, steps[name], sizes)
                widened[name], steps[name] = merged
                models[name] = _layout.model_of(steps[name])
            elif name in _TABLES:
                widened[name] = self.place.new_tables(new, self.capacity)
                self.place.copy(widened[name], stored, self.size)
            else:
                widened[name] = _layout.cast(self.place, stored, old, new, self.size)
        self.steps, self.step_model = widened, models

    def _widen_pool(self, model: Columns) -> None:
        old, used = self.observation_model, self.counters.item(TOUCHED)
        if not _layout.fits(old, model):
            main, spare = (
                None if block is None else _layout.cast(self.place, block, old, model, used)
                for block in (self.pool.main, self.pool.spare)
            )
            self.pool, self.observation_model = Pool(self.place, main, spare), model
            self.index_open_steps()

    def add_agent_infos(self, model: InfoColumns) -> None:
        """Make blank columns for keys that no step has had."""
        infos = {**self.steps["agent_infos"], **self.place.new_columns(model, self.capacity)}
        models = {**self.step_model, "agent_infos": {**self.step_model["agent_infos"], **model}}
        self.has_objects |= any(leaf.dtype.hasobject for _, leaf in columns.leaves(model))
        self.steps, self.step_model = {**self.steps, "agent_infos": infos}, models

    def grow_pool(self, lacking: int) -> None:
        """Add at least this many rows to the pool."""
        old_size, model = len(self.users), self.observation_model
        size = old_size + max(lacking, (old_size - self.pool.n_main) // 2, self.capacity // 128)
        self._check_room(columns.row_bytes(self.step_model), columns.row_bytes(model), size)
        users, free = self._new_pool_tables(size)
        touched = self.counters[TOUCHED]
        users[:touched], free[:touched] = self.users[:touched], self.free[:touched]
        self.pool, self.free, self.users = self.pool.grown(model, size), free, users

    def index_open_steps(self) -> None:
        """Rebuild the hash table, whose digests depend on the pool's dtypes and its place."""
        links, step_types, model = self.links, self.steps["step_types"], self.observation_model
        self.buckets[:] = NONE
        for part in columns.chunks(self.size, 0):
            ids = np.arange(self.oldest + part.start, self.oldest + part.stop)
            ids = ids[links[ids % self.capacity, NEXT] == NONE]
            slots = ids % self.capacity
            slots = slots[step_types[slots] < TERMINAL]
            for some in columns.chunks(len(slots), model):
                digests = np.zeros((1, some.stop - some.start), np.int64)
                self.place.digest(model, (self.pool.read(links[slots[some], -1]),), digests)
                links[slots[some], DIGEST] = digests[0]
            _links.index_open(links, self.buckets, ids, step_types)

    def stacks(self, frames: np.ndarray) -> Columns:
        """Observations from `[..., frame_stack]` pool rows. A stack of 1 adds no axis."""
        return self.pool.read(frames if self.frame_stack > 1 else frames[..., 0])

    def _new_pool_tables(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        new = self.place.new_tables
        return new(np.empty(0, np.int32), size), new(np.empty(0, np.int64), size)

    def _fits(self, new: Incoming) -> bool:
        steps, kinds = new.steps, new.all_observations()
        if new.has_tensors:
            steps, kinds = _layout.model_of(steps), list(map(_layout.model_of, kinds))
        if not _layout.fits(self.step_model, steps):
            return False
        model = self.observation_model
        for observations in kinds:  # noqa: SIM110  (all() is slower)
            if not _layout.fits(model, observations):
                return False
        return True

    def _append(self, new: Incoming) -> None:
        plan, step_types, added = new.plan, new.steps["step_types"], self.added
        self.place.digest(
            self.observation_model,
            (new.first_observations, new.last_observations),
            plan[_links.FIRST_DIGEST : _links.LAST_DIGEST + 1],
        )
        if new.has_lanes:
            _links.find_endings(self.links, self.buckets, added, plan, step_types)
        _links.find_sources(self.links, self.buckets, added, plan, step_types)
        if self.frame_stack > 1:
            self._plan_history(new)
        targets = np.empty(len(step_types) + plan.shape[1] * self.frame_stack, np.int64)
        try:
            while True:
                result = _links.append(
                    self.links,
                    self.buckets,
                    self.users,
                    self.free,
                    self.counters,
                    plan,
                    step_types,
                    targets,
                )
                if result >= 0:
                    break
                self.grow_pool(-result)
            self._write(new, added, targets, only_last=not result)
        except BaseException:
            # Ctrl-C, after the steps were linked in. Finish, so that the buffer can be saved.
            if self.added != added:
                self._write(new, added, targets, only_last=False)
            raise

    def _plan_history(self, new: Incoming) -> None:
        """Mark the trajectories whose earlier frames are neither zeros nor in the store."""
        plan = new.plan
        if new.earlier is not None:
            self._undo_contradicted_joins(new)
        joined = new.joined()
        if joined.all():
            return
        lacking = starts_mid_episode(new.trajectories) & ~joined
        if new.earlier is None and lacking.any():
            depth = self.frame_stack - 1
            raise ValueError(
                f"Trajectory {lacking.argmax()} starts in mid-episode and continues no step in "
                f"the buffer, and history['observations'] lacks the {depth} frames before it, "
                f"which frame_stack={self.frame_stack} needs. Sample with "
                f"trajkit.policies.FrameStack(policy, {self.frame_stack}), or add all of an "
                "episode's fragments, in order and with their provenance."
            )
        if len(chosen := np.flatnonzero(lacking)):
            plan[_links.USES_HISTORY, chosen] = new.count_real_frames(chosen)

    def _undo_contradicted_joins(self, new: Incoming) -> None:
        """Undo joins that `history` contradicts: two runs can share an id, step and state."""
        sources, joined = new.plan[_links.SOURCE], new.joined()
        in_batch = sources >= self.added
        stored, fresh = np.flatnonzero(joined & ~in_batch), np.flatnonzero(joined & in_batch)
        if len(stored):
            rows = self.links[sources[stored] % self.capacity, FRAMES + 1 : -1]
            sources[new.contradicted(stored, self.pool.read(rows))] = NONE
        if len(fresh):
            frames = new.frames_up_to(sources[fresh] - self.added)
            sources[new.contradicted(fresh, frames)] = NONE

    def _write(self, new: Incoming, first_id: int, targets: np.ndarray, *, only_last: bool) -> None:
        steps, count = len(new.steps["rewards"]), new.plan.shape[1]
        self.pool.write(targets[steps : steps + count], new.last_observations)
        if not only_last:
            self.pool.write(targets[:steps], new.observations)
            if new.earlier is not None and new.plan[_links.USES_HISTORY].any():
                self.pool.write(targets[steps + count :].reshape(count, -1), new.earlier)
        start, write = first_id % self.capacity, self.place.write
        if start + steps <= self.capacity:
            write(self.steps, slice(start, start + steps), new.steps)
        else:
            first_kept = max(0, steps - self.capacity)
            slots = np.arange(start + first_kept, start + steps) % self.capacity
            write(self.steps, slots, columns.take(new.steps, slice(first_kept, None)))

    def _check_room(
        self, step_bytes: int, observation_bytes: int, pool_size: int, *, is_new: bool = False
    ) -> None:
        link_bytes = 8 * (FRAMES + self.frame_stack + 1) + _OTHER_BYTES_PER_STEP
        self.place.check_room(
            self.capacity,
            self.capacity * link_bytes + pool_size * _BYTES_PER_POOL_ROW,
            self.capacity * step_bytes + pool_size * observation_bytes,
            is_new,
        )


def do_whole(change: Callable[[], None]) -> None:
    """Make a change that can be made twice. If it is interrupted, finish it, and then raise."""
    try:
        change()
    except BaseException:
        change()
        raise


def _new_links(place: Place, capacity: int, width: int) -> np.ndarray:
    """Aligned, so that without frame stacks each row is one cache line of 8 words."""
    words = place.new_tables(np.empty(0, np.int64), capacity * width + 8)
    start = -words.ctypes.data // words.itemsize % 8
    return words[start : start + capacity * width].reshape(capacity, width)
