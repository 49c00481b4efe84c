"""A worker's envs: making, updating, seeding and closing them."""

import weakref
from collections import Counter
from typing import Any

import numpy as np

from trajkit._util.copying import deep_copy
from trajkit.envs._shared import (
    BatchedEnv,
    EnvList,
    SingleEnv,
    batched_vector_env,
    close,
    is_constructor,
    is_vector_env,
    layers,
)
from trajkit.sampler._env_updates import EnvUpdate, ExistingEnvUpdate, construct_marked

# By the id of an unwrapped env, the lanes that last took it.
_holders: "weakref.WeakValueDictionary[int, Lanes]" = weakref.WeakValueDictionary()


class Lanes:
    """`n_envs` separate envs, or one VectorEnv.

    Args:
        limit: The worker's episode limit.
        rng: Where seeds come from.

    Attributes:
        wrap: Makes a SingleEnv of an env.
    """

    def __init__(self, limit: int | None, rng: np.random.Generator) -> None:
        self.envs: list[Any] = []
        self._singles: dict[int, SingleEnv] = {}
        self._borrowed: list[Any] = []  # unwrapped
        self._limit = limit
        self._rng = rng
        self.wrap: Any = SingleEnv

    def update(self, update: Any, n_envs: int) -> BatchedEnv:
        """Apply one update to all lanes, or a list with one for each. Changed envs are reseeded."""
        is_list = isinstance(update, list | tuple)
        updates = per_lane(update, n_envs)
        old = self.envs
        had_vector = bool(old) and is_vector_env(old[0])
        self.envs = []
        try:
            for lane, own in enumerate(updates):
                previous = old[lane] if lane < len(old) and not (had_vector and is_list) else None
                self.envs.append(self._apply(own, previous))
                if is_vector_env(self.envs[-1]):
                    if is_list and n_envs > 1:
                        raise ValueError("A VectorEnv takes all of a worker's lanes, not one")
                    break
            self._separate(updates)
            batched = self._batch(updates)
        except BaseException:
            self.envs, old = old, self.envs
            raise
        finally:
            self._close_unused(old)
        return batched

    def close(self) -> None:
        """Close the envs that were made here."""
        old, self.envs = self.envs, []
        self._close_unused(old)

    def reclaim(self) -> bool:
        """Whether another worker has used one of the borrowed envs since this one last did."""
        if not self._borrowed:
            return False
        taken = [core for core in self._borrowed if _holders.get(id(core)) is not self]
        for core in taken:
            _holders[id(core)] = self
        return bool(taken)

    def _separate(self, updates: list[Any]) -> None:
        """Give a copy to each lane that has just got an env which another lane has."""
        seen = set()
        for lane in sorted(range(len(self.envs)), key=lambda lane: updates[lane] is not None):
            if id(_core(self.envs[lane])) in seen:
                self.envs[lane] = copy_env(self.envs[lane])
            seen.add(id(_core(self.envs[lane])))

    def _apply(self, update: Any, old: Any) -> Any:
        if update is None:
            env = old
        elif is_borrowed(update):
            env = update(old) if isinstance(update, EnvUpdate) else update
            self._borrowed.append(_core(env))
        elif isinstance(update, EnvUpdate):
            env = copy_env(update)(old)
        else:
            env = construct_marked(update) if is_constructor(update) else copy_env(update)
        if env is None:
            raise ValueError(f"A lane has no env, after the update {update!r}")
        # A constructor such as `lambda: env` hands out one env again and again.
        holder = _holders.get(id(core := _core(env)))
        is_taken = holder is not None and any(_core(other) is core for other in holder.envs)
        if is_taken and update is not None and not is_borrowed(update):
            env = copy_env(env)
        _holders[id(_core(env))] = self
        return env

    def _batch(self, updates: list[Any]) -> BatchedEnv:
        if is_vector_env(self.envs[0]):
            vector = batched_vector_env(self.envs[0], self._limit)
            vector.seed(self._seeds(len(vector.limits)))
            return vector
        singles = dict(self._singles)
        for lane, seed in enumerate(self._seeds(len(self.envs))):
            if updates[lane] is not None:
                singles[lane] = self.wrap(self.envs[lane])
                singles[lane].seed(seed)
        batched = EnvList(list(singles.values()), self._limit)
        self._singles = singles
        return batched

    def _seeds(self, count: int) -> list[int]:
        # Some simulators take only an int32, and add the lane to it.
        return self._rng.integers(2**31 - 2**20, size=count).tolist()

    def _close_unused(self, envs: list[Any]) -> None:
        in_use = {id(layer) for env in self.envs for layer in layers(env)}
        spared = in_use.union(map(id, self._borrowed))
        self._borrowed = [env for env in self._borrowed if id(env) in in_use]
        for env in envs:
            if id(core := _core(env)) not in in_use and _holders.get(id(core)) is self:
                del _holders[id(core)]
            if spared.isdisjoint(map(id, layers(env))):
                close(env)


def per_lane(update: Any, n_lanes: int) -> list[Any]:
    """An update for each of a worker's lanes, from one for all or a list with one each."""
    if not isinstance(update, list | tuple):
        return [update] * n_lanes
    if len(update) != n_lanes:
        raise ValueError(
            f"A worker's list of envs must have one for each of its {n_lanes} lanes, but has "
            f"{len(update)}"
        )
    return list(update)


def _core(env: Any) -> Any:
    return list(layers(env))[-1]


def is_borrowed(update: Any) -> bool:
    """Whether the update is, or holds, an env that is used as given and not copied."""
    return isinstance(update, ExistingEnvUpdate) or is_vector_env(update)


def unshare(updates: list[Any]) -> list[Any]:
    """Where several ExistingEnvUpdates hold one env, put the env itself, which gets copied."""
    existing = [update() for update in updates if isinstance(update, ExistingEnvUpdate)]
    uses = Counter(map(id, existing))
    return [
        each() if isinstance(each, ExistingEnvUpdate) and uses[id(each())] > 1 else each
        for each in updates
    ]


def copy_env(env: Any) -> Any:
    """A deep copy of an env or an update, or an error that names it."""
    try:
        return deep_copy(env)
    except Exception as error:
        raise TypeError(
            f"Cannot copy the env ({type(env).__name__}), and each lane needs its own: {error}. "
            "Give a function that makes it."
        ) from error
