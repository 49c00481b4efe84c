"""The one store: a ring of steps, linked along their episodes, over a pool of observations."""

from typing import Any

import numpy as np

from trajkit.data import EnvSpec
from trajkit.data._shared import TERMINAL, Columns, columns, starts_mid_episode
from trajkit.replay import _layout, _links, _memory
from trajkit.replay._incoming import Incoming
from trajkit.replay._links import ADDED, FRAMES, NEXT, NONE, PREVIOUS, RESERVED, TOUCHED
from trajkit.replay._pool import Pool, assign, digest
from trajkit.replay._samples import ReplaySample

_BYTES_PER_POOL_ROW = 12  # in `users` and `free`
_OTHER_BYTES_PER_STEP = 24  # its reward, step type, bucket and priority
_DIGESTS_AT_ONCE = 1024


class Store:
    """The newest `capacity` steps. `_links` describes the bookkeeping. Not thread-safe.

    Attributes:
        steps: `[capacity, ...]` columns by slot: all but the observations. Empty until `shape_for`.
        pool: The observations. Unset until `shape_for`.
        has_objects: Whether any of those is an object column.
    """

    pool: Pool

    def __init__(self, env_spec: EnvSpec, capacity: int, frame_stack: int) -> None:
        self.capacity, self.frame_stack = capacity, frame_stack
        # Room for one final observation in 64 steps.
        pool_size = RESERVED + capacity + capacity // 64 + frame_stack
        self._check_fits(
            _memory.sample_bytes(env_spec.action_space),
            _memory.sample_bytes(env_spec.observation_space),
            pool_size,
        )
        self.steps: dict[str, Any] = {}
        self.has_objects = False
        self.links = np.zeros((capacity, FRAMES + frame_stack + 1), np.int64)
        self.buckets = np.full(min(capacity // 4 + 1, 2**20), NONE, np.int64)
        self.users = np.zeros(pool_size, np.int32)
        self.free = np.zeros(pool_size, np.int64)
        self.counters = np.array([0, RESERVED, 0], np.int64)

    @property
    def added(self) -> int:
        """How many steps have ever been added, which is the next one's id."""
        return self.counters.item(ADDED)

    @property
    def oldest(self) -> int:
        """The least id that has not been overwritten."""
        return max(0, self.added - self.capacity)

    def add(self, new: Incoming) -> None:
        """Append all of `new`, then drop the oldest steps. After an error, nothing has changed."""
        if self._fits(new):
            self._append(new)
            return
        before, added = dict(self.__dict__), self.added
        try:
            self.shape_for(new.steps, new.all_observations())
            self._append(new)
        except BaseException:
            if self.added == added:
                changed_pool = self.__dict__.get("pool") is not before.get("pool")
                self.__dict__ = before
                if changed_pool and added:
                    self.index_open_steps()
            raise

    def shape_for(self, steps: dict[str, Columns], observations: list[Columns]) -> None:
        """Make or widen the columns to hold these. The infos in `steps` get the stored layout."""
        is_first = not self.steps
        model = _layout.common(
            "observations", observations[0] if is_first else self.pool.main, *observations
        )
        models = {
            name: values
            if name.endswith("_infos")
            else _layout.common(name, self.steps.get(name, values), values)
            for name, values in steps.items()
        }
        self._check_fits(_memory.row_bytes(models), _memory.row_bytes(model), len(self.users))
        if is_first:
            self.pool = Pool(
                columns.map_leaves(
                    lambda leaf: np.zeros((len(self.users), *leaf.shape[1:]), leaf.dtype), model
                )
            )
            self.steps = columns.zeros(models, self.capacity)
        else:
            self._widen(steps, models, model)
        stored = columns.leaves((self.steps, self.pool.main))
        self.has_objects = any(leaf.dtype.hasobject for _, leaf in stored)

    def _widen(self, steps: dict[str, Any], models: dict[str, Columns], model: Columns) -> None:
        widened: dict[str, Columns] = {}
        for name, stored in self.steps.items():
            if name.endswith("_infos"):
                widened[name], steps[name] = _layout.merge_infos(
                    stored, self.capacity, steps[name], len(steps["rewards"])
                )
            else:
                widened[name] = _layout.cast(stored, models[name])
        self.steps = widened
        if not _layout.fits(self.pool.main, model):
            self.pool = self.pool.like(model)
            self.index_open_steps()

    def grow_pool(self, lacking: int) -> None:
        """Add at least this many rows to the pool."""
        old_size = len(self.users)
        size = old_size + max(lacking, (old_size - self.pool.n_main) // 2, self.capacity // 128)
        self._check_fits(_memory.row_bytes(self.steps), _memory.row_bytes(self.pool.main), size)
        users, free = np.zeros(size, np.int32), np.zeros(size, np.int64)
        touched = self.counters[TOUCHED]
        users[:touched], free[:touched] = self.users[:touched], self.free[:touched]
        self.pool, self.free, self.users = self.pool.grown(size), free, users

    def index_open_steps(self) -> None:
        """Rebuild the hash table, whose digests are of the observations in the pool's dtypes."""
        ids = np.arange(self.oldest, self.added)
        slots = ids % self.capacity
        ids = ids[(self.links[slots, NEXT] == NONE) & (self.steps["step_types"][slots] < TERMINAL)]
        self.buckets[:] = NONE
        for start in range(0, len(ids), _DIGESTS_AT_ONCE):
            some = ids[start : start + _DIGESTS_AT_ONCE]
            digests = np.zeros(len(some), np.int64)
            digest(self.pool.main, self.pool.read(self.links[some % self.capacity, -1]), digests)
            _links.reopen(self.links, self.buckets, some, digests)

    def windows(
        self, ids: np.ndarray, weights: np.ndarray, n_step: int, discount: float
    ) -> ReplaySample:
        """The windows that start at `ids`."""
        steps, count, slots = self.steps, len(ids), ids % self.capacity
        rewards = steps["rewards"]
        frames = np.empty((2, count, self.frame_stack), np.int64)
        sums = np.zeros((count, *rewards.shape[1:]))
        discounts, terminals = np.empty(count, rewards.dtype), np.empty(count, bool)
        _links.sum_windows(
            self.links,
            rewards.reshape(self.capacity, -1),
            steps["step_types"],
            slots,
            min(n_step, self.capacity),
            discount,
            frames,
            sums.reshape(count, -1),
            discounts,
            terminals,
        )
        return ReplaySample(
            observations=self.stacks(frames[0]),
            next_observations=self.stacks(frames[1]),
            actions=columns.take(steps["actions"], slots),
            rewards=sums.astype(rewards.dtype, copy=False),
            terminals=terminals,
            discounts=discounts,
            env_infos=columns.take(steps["env_infos"], slots),
            agent_infos=columns.take(steps["agent_infos"], slots),
            weights=weights.astype(rewards.dtype, copy=False),
            indices=ids,
        )

    def stacks(self, frames: np.ndarray) -> Columns:
        """Observations from `[..., frame_stack]` pool rows. A stack of 1 adds no axis."""
        return self.pool.read(frames if self.frame_stack > 1 else frames[..., 0])

    def runs(
        self, ids: np.ndarray, before: int, length: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Up to `before` steps of the episode before each of `ids`, and up to `length` from it.

        Returns the runs' slots, end to end; how many steps of each are before its id; and how
        many each has in all.
        """
        bounds = np.empty((2, len(ids)), np.int64)
        arguments = (self.links, self.oldest, ids, before, length)
        slots = np.empty(_links.walk(*arguments, np.empty(0, np.int64), bounds), np.int64)
        _links.walk(*arguments, slots, bounds)
        return slots, bounds[0], bounds[1]

    def starts_run(self, ids: np.ndarray) -> np.ndarray:
        """bool: whether the step before each of `ids`, in its episode, is not in the store."""
        return self.links[ids % self.capacity, PREVIOUS] < self.oldest

    def _fits(self, new: Incoming) -> bool:
        if not _layout.fits(self.steps, new.steps):
            return False
        main = self.pool.main
        for observations in new.all_observations():  # noqa: SIM110  (all() is slower)
            if not _layout.fits(main, observations):
                return False
        return True

    def _append(self, new: Incoming) -> None:
        plan, step_types, added = new.plan, new.steps["step_types"], self.added
        main = self.pool.main
        digest(main, new.first_observations, plan[_links.FIRST_DIGEST])
        digest(main, new.last_observations, plan[_links.LAST_DIGEST])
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
            # Ctrl-C, after the steps were linked in. The user may well save the buffer next.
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
        plan[_links.USES_HISTORY] = lacking

    def _undo_contradicted_joins(self, new: Incoming) -> None:
        """Undo joins that `history` contradicts: two runs can meet in one id, step and state."""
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
        start = first_id % self.capacity
        if start + steps <= self.capacity:
            assign(self.steps, slice(start, start + steps), new.steps)
        else:
            first_kept = max(0, steps - self.capacity)
            slots = np.arange(start + first_kept, start + steps) % self.capacity
            assign(self.steps, slots, columns.take(new.steps, slice(first_kept, None)))

    def _check_fits(self, step_bytes: int, observation_bytes: int, pool_size: int) -> None:
        step_bytes += 8 * (FRAMES + self.frame_stack + 1) + _OTHER_BYTES_PER_STEP
        _memory.check_fits(
            self.capacity,
            self.capacity * step_bytes + pool_size * (observation_bytes + _BYTES_PER_POOL_ROW),
        )
