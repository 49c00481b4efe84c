"""Lanes whose envs are in this process."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from trajkit._engine.env_updates import (
    EnvUpdate,
    construct_marked,
    copy_env,
    is_borrowed,
    per_lane,
)
from trajkit._engine.games.game import Game
from trajkit._engine.games.roster import Roster
from trajkit._engine.lanes import Group, draw_seeds
from trajkit._engine.protocol import GameOptions, Setup
from trajkit._live import uncaptured
from trajkit._state import State
from trajkit._util.seeds import ENVS, seed_sequence
from trajkit.envs._shared import (
    BatchedEnv,
    SingleEnv,
    batch_singles,
    batch_vector,
    close,
    constructor_seeds,
    is_constructor,
    is_game,
    is_vector_env,
    layers,
    refuse_unsupported,
    restore_singles,
    restore_vector,
)

# By the id of an unwrapped env, the lanes that last took it.
_last_users: "weakref.WeakValueDictionary[int, LocalLanes]" = weakref.WeakValueDictionary()


class LocalLanes:
    """Lanes, in one group, of separate envs or games, or of one VectorEnv.

    Args:
        setup: The engine's.
        state: To go on from.
        rng: Where seeds come from, in place of the setup's stream.

    Attributes:
        singles: The adapter of each separate env or game.
    """

    n_groups = 1
    worker_starts: tuple[int, ...] = (0,)

    def __init__(
        self, setup: Setup, state: State | None = None, rng: np.random.Generator | None = None
    ) -> None:
        self._setup = setup
        self._rng = rng or np.random.default_rng(
            seed_sequence(setup.seed, setup.worker_number, ENVS)
        )
        self._n_envs = setup.n_envs * setup.n_merged
        self._borrowed: list[object] = []  # the envs that stay the caller's, unwrapped
        self.envs: list[object] = []
        self.singles: list[SingleEnv] = []
        self.groups: list[Group] = []
        self.roster: Roster | None = None
        if state is not None:
            self._load(state)

    @property
    def has_vector_env(self) -> bool:
        return bool(self.envs) and not self.singles

    def update(self, update: object) -> None:
        """Apply one update to all lanes, or a list with one for each."""
        is_list = isinstance(update, list | tuple)
        updates = per_lane(update, self._n_envs)
        old, had_vector = self.envs, self.has_vector_env
        self.envs = []
        try:
            for lane, own in enumerate(updates):
                previous = old[lane] if lane < len(old) and not (had_vector and is_list) else None
                with constructor_seeds(lambda: draw_seeds(self._rng, 1)[0]):
                    self.envs.append(self._apply(own, previous))
                if is_vector_env(self.envs[-1]):
                    if is_list and self._n_envs > 1:
                        raise ValueError("A VectorEnv takes all of a worker's lanes, not one")
                    break
            self._copy_duplicates(updates)
            self._batch(updates)
        except BaseException:
            self.envs, old = old, self.envs
            with contextlib.suppress(Exception):  # a refused env may not close either
                self._close_unused(old)
            raise
        self._close_unused(old)

    def seed(self, seeds: Sequence[int], later: Sequence[Iterator[int]] = ()) -> None:
        if later and self.singles:
            for single, first, rest in zip(self.singles, seeds, later):
                single.seed(first, rest)
        elif self.groups:
            self.groups[0].env.seed(seeds)

    def begin(self) -> bool:
        """Whether another worker has used one of the borrowed envs since this one last did."""
        if not self._borrowed:
            return False
        taken = self._taken()
        for inner in taken:
            _last_users[id(inner)] = self
        return bool(taken)

    def capture(self) -> list[str]:
        return uncaptured(self.envs)

    def state(self) -> State:
        return {
            "n_envs": self._n_envs,
            "generator": self._rng,
            "envs": self.envs,
            "borrowed": self._borrowed,
            "were_used_elsewhere": bool(self._taken()),
            "roster": self.roster,
            "games": [single.env.state() for single in self.singles] if self.roster else None,
            "singles": [single.state() for single in self.singles],
            "batched": self.groups[0].env.state() if self.groups else None,
        }

    def resume(self) -> bool:
        return False

    def close(self) -> None:
        old, self.envs, self.singles, self.groups = self.envs, [], [], []
        self._close_unused(old)

    def _load(self, state: State) -> None:
        self._n_envs, self._rng, self.roster = state["n_envs"], state["generator"], state["roster"]
        self.envs, self._borrowed = list(state["envs"]), list(state["borrowed"])
        if not state["were_used_elsewhere"]:
            for inner in self._borrowed:
                _last_users.setdefault(id(inner), self)
        shown = map(Game.from_state, self.envs, state["games"]) if self.roster else self.envs
        self.singles = list(map(SingleEnv.from_state, shown, state["singles"]))
        if self.singles:
            self._use(restore_singles(self.singles, state["batched"]))
        elif self.envs:
            self._use(restore_vector(self.envs[0], state["batched"]))

    def _taken(self) -> list[object]:
        return [inner for inner in self._borrowed if _last_users.get(id(inner)) is not self]

    def _batch(self, updates: Sequence[object]) -> None:
        """Adapt and seed the envs that have been updated, and make one group of all."""
        setup, games = self._setup, self._game_options()
        limit, rosters = setup.limit, []
        if games is not None:
            rosters = [
                Roster.of(each, games.teams, limit, games.mask_from_info) for each in self.envs
            ]
            for other in rosters[1:]:
                rosters[0].check_same(other)
            limit = None  # games apply it themselves: the loop would count ticks, and end no agent
        singles = []
        if is_vector_env(self.envs[0]):
            batched = batch_vector(self.envs[0], limit, setup.on_device, setup.allow_missing_final)
            batched.seed(draw_seeds(self._rng, len(batched.limits)))
        else:
            for lane, seed in enumerate(draw_seeds(self._rng, len(self.envs))):
                if updates[lane] is None:
                    singles.append(self.singles[lane])
                    continue
                env = self.envs[lane]
                singles.append(
                    SingleEnv(Game(env, rosters[lane], games.record_state) if games else env)
                )
                singles[-1].seed(seed)
            batched = batch_singles(singles, limit)
        self.singles, self.roster = singles, next(iter(rosters), None)
        self._use(batched)

    def _game_options(self) -> GameOptions | None:
        """None unless the envs are to be played as games."""
        if not self._setup.takes_any_kind:
            return self._setup.games
        are_games = self.roster is not None if self.groups else is_game(self.envs[0])
        return GameOptions({}) if are_games else None

    def _use(self, batched: BatchedEnv) -> None:
        self.groups = [Group(batched, np.arange(len(batched.limits)), range(self._setup.n_merged))]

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

    def _close_unused(self, envs: list[object]) -> None:
        in_use = {id(layer) for env in self.envs for layer in layers(env)}
        spared = in_use.union(map(id, self._borrowed))
        self._borrowed = [env for env in self._borrowed if id(env) in in_use]
        for env in envs:
            if id(inner := _unwrapped(env)) not in in_use and _last_users.get(id(inner)) is self:
                del _last_users[id(inner)]
            if spared.isdisjoint(map(id, layers(env))):
                close(env)


def _unwrapped(env: object) -> object:
    return list(layers(env))[-1]
