"""A worker's envs: making, updating, seeding and closing them."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from trajkit._live import deep_copy
from trajkit.envs._shared import (
    BatchedEnv,
    SingleEnv,
    batch_singles,
    batch_vector,
    close,
    constructor_seeds,
    is_constructor,
    is_vector_env,
    layers,
    refuse_unsupported,
)
from trajkit.sampler._env_updates import EnvUpdate, ExistingEnvUpdate, construct_marked

T = TypeVar("T")

# By the id of an unwrapped env, the lanes that last took it.
_last_users: "weakref.WeakValueDictionary[int, Lanes]" = weakref.WeakValueDictionary()


class Options(NamedTuple):
    """The sampler's options that change how a worker samples."""

    on_device: bool = False
    allow_missing_final: bool = False


class Lanes:
    """`n_envs` separate envs, or one VectorEnv.

    Args:
        limit: The worker's episode limit.
        rng: Where seeds come from.

    Attributes:
        envs: The user's env in each lane, or the one VectorEnv.
        adapt: Makes a SingleEnv of one of them.
        options: The sampler's.
    """

    options = Options()

    def __init__(self, limit: int | None, rng: np.random.Generator) -> None:
        self.envs: list[object] = []
        self._singles: dict[int, SingleEnv] = {}
        self._borrowed: list[object] = []  # the envs that stay the caller's, unwrapped
        self._limit = limit
        self._rng = rng
        self.adapt: Callable[[object], SingleEnv] = SingleEnv

    def update(self, update: object, n_envs: int) -> BatchedEnv:
        """Apply one update to all lanes, or a list with one for each. Changed envs are reseeded."""
        is_list = isinstance(update, list | tuple)
        updates = per_lane(update, n_envs)
        old = self.envs
        had_vector = bool(old) and is_vector_env(old[0])
        self.envs = []
        try:
            for lane, own in enumerate(updates):
                previous = old[lane] if lane < len(old) and not (had_vector and is_list) else None
                with constructor_seeds(lambda: draw_seeds(self._rng, 1)[0]):
                    self.envs.append(self._apply(own, previous))
                if is_vector_env(self.envs[-1]):
                    if is_list and n_envs > 1:
                        raise ValueError("A VectorEnv takes all of a worker's lanes, not one")
                    break
            self._copy_duplicates(updates)
            batched = self._batched_env(updates)
        except BaseException:
            self.envs, old = old, self.envs
            with contextlib.suppress(Exception):  # a refused env may not close either
                self._close_unused(old)
            raise
        self._close_unused(old)
        return batched

    def seed(self, batched: BatchedEnv, seeds: Sequence[int], update: object) -> None:
        """Give the lanes that `update` changed these seeds, in place of the ones it drew."""
        if is_vector_env(self.envs[0]):
            batched.seed(seeds)
            return
        for lane, own in enumerate(per_lane(update, len(self.envs))):
            if own is not None:
                self._singles[lane].seed(seeds[lane])

    def part(self, lanes: range) -> BatchedEnv:
        """Some of the separate envs, as a batched env of their own."""
        return batch_singles([self._singles[lane] for lane in lanes], self._limit)

    def close(self) -> None:
        """Close the envs that were made here."""
        old, self.envs = self.envs, []
        self._close_unused(old)

    def reclaim(self) -> bool:
        """Whether another worker has used one of the borrowed envs since this one last did."""
        if not self._borrowed:
            return False
        taken = [inner for inner in self._borrowed if _last_users.get(id(inner)) is not self]
        for inner in taken:
            _last_users[id(inner)] = self
        return bool(taken)

    def _copy_duplicates(self, updates: list[object]) -> None:
        """Give a copy to each lane that has just got an env which another lane has."""
        seen = set()
        for lane in sorted(range(len(self.envs)), key=lambda lane: updates[lane] is not None):
            if id(_unwrapped(self.envs[lane])) in seen:
                self.envs[lane] = copy_env(self.envs[lane])
            seen.add(id(_unwrapped(self.envs[lane])))

    def _apply(self, update: object, old: object) -> object:
        if update is None:
            env = old
        elif is_borrowed(update):
            env = update(old) if isinstance(update, EnvUpdate) else update
            self._borrowed.append(_unwrapped(env))
        elif isinstance(update, EnvUpdate):
            env = copy_env(update)(old)
        elif is_constructor(update):
            env = construct_marked(update)
        else:
            refuse_unsupported(update)  # before a copy can fail, with a less useful error
            env = copy_env(update)
        if env is None:
            raise ValueError(f"A lane has no env, after the update {update!r}")
        # A constructor such as `lambda: env` hands out one env again and again.
        last_user = _last_users.get(id(inner := _unwrapped(env)))
        is_taken = last_user is not None and any(
            _unwrapped(other) is inner for other in last_user.envs
        )
        if is_taken and update is not None and not is_borrowed(update):
            env = copy_env(env)
        _last_users[id(_unwrapped(env))] = self
        return env

    def _batched_env(self, updates: list[object]) -> BatchedEnv:
        if is_vector_env(self.envs[0]):
            vector = batch_vector(
                self.envs[0], self._limit, self.options.on_device, self.options.allow_missing_final
            )
            vector.seed(draw_seeds(self._rng, len(vector.limits)))
            return vector
        singles = dict(self._singles)
        for lane, seed in enumerate(draw_seeds(self._rng, len(self.envs))):
            if updates[lane] is not None:
                singles[lane] = self.adapt(self.envs[lane])
                singles[lane].seed(seed)
        batched = batch_singles(list(singles.values()), self._limit)
        self._singles = singles
        return batched

    def _close_unused(self, envs: list[object]) -> None:
        in_use = {id(layer) for env in self.envs for layer in layers(env)}
        spared = in_use.union(map(id, self._borrowed))
        self._borrowed = [env for env in self._borrowed if id(env) in in_use]
        for env in envs:
            if id(inner := _unwrapped(env)) not in in_use and _last_users.get(id(inner)) is self:
                del _last_users[id(inner)]
            if spared.isdisjoint(map(id, layers(env))):
                close(env)


def draw_seeds(rng: np.random.Generator, count: int) -> list[int]:
    """Seeds for envs. Some simulators take only an int32, and add the lane to it."""
    return rng.integers(2**31 - 2**20, size=count).tolist()


def per_lane(update: object, n_lanes: int) -> list[object]:
    """An update for each of a worker's lanes, from one for all or a list with one each."""
    if not isinstance(update, list | tuple):
        return [update] * n_lanes
    if len(update) != n_lanes:
        raise ValueError(
            f"A worker's list of envs must have one for each of its {n_lanes} lanes, but has "
            f"{len(update)}"
        )
    return list(update)


def _unwrapped(env: object) -> object:
    return list(layers(env))[-1]


def is_borrowed(update: object) -> bool:
    """Whether the update is, or holds, an env that is used as given and not copied."""
    return isinstance(update, ExistingEnvUpdate) or is_vector_env(update)


def unshare(updates: Sequence[object]) -> list[object]:
    """Where several ExistingEnvUpdates hold one env, put the env itself, which gets copied."""
    existing = [update() for update in updates if isinstance(update, ExistingEnvUpdate)]
    uses = Counter(map(id, existing))
    return [
        each() if isinstance(each, ExistingEnvUpdate) and uses[id(each())] > 1 else each
        for each in updates
    ]


def is_no_update(env_update: object) -> bool:
    """Whether an env update, or a list of them, changes no lane."""
    if isinstance(env_update, list | tuple) and env_update:
        return all(each is None for each in env_update)
    return env_update is None


def copy_env(env: T) -> T:
    """A deep copy of an env or an update, or an error that names it."""
    try:
        return deep_copy(env)
    except Exception as error:
        raise TypeError(
            f"Cannot copy the env ({type(env).__name__}), and each lane needs its own: {error}. "
            "Give a function that makes it."
        ) from error
