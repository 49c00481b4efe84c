"""Lanes whose envs are in this process."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from trajkit._engine.commands import carry_out, replay
from trajkit._engine.env_updates import EnvUpdate, construct_marked, copy_env, is_borrowed, per_lane
from trajkit._engine.games.game import Game
from trajkit._engine.games.roster import Roster
from trajkit._engine.lanes import Group, draw_seeds
from trajkit._engine.protocol import Command, GameOptions, Packed, Result, Setup
from trajkit._engine.samples import Samples
from trajkit._live import uncaptured
from trajkit._live.numbers import watch_variables
from trajkit._live.script import is_worker
from trajkit._state import State
from trajkit._util.seeds import ENVS, seed_sequence
from trajkit.envs._shared import (
    BatchedEnv,
    GlobalSeeding,
    OwnGenerators,
    SingleEnv,
    batch_singles,
    batch_vector,
    close,
    constructor_seeds,
    ignores_seed,
    innermost,
    is_constructor,
    is_game,
    is_vector_env,
    layers,
    refuse_unsupported,
    restore_singles,
    restore_vector,
)

# By the id of an innermost env, the lanes that last took it.
_last_users: "weakref.WeakValueDictionary[int, LocalLanes]" = weakref.WeakValueDictionary()
# Likewise, what holds the env for lanes that a loaded sampler has yet to make.
_reservations: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()


def reserve(env: object, holder: object) -> None:
    """Let `env` count as in use for as long as `holder`, which holds it, lives."""
    _reservations[id(innermost(env))] = holder


def is_in_use(env: object) -> bool:
    """Whether a sampler or a worker that is still open samples this very env."""
    return id(inner := innermost(env)) in _reservations or _user_of(inner) is not None


def note_outside_use(env: object) -> None:
    """Any lanes that have this env cannot go on with their open episodes."""
    _last_users.pop(id(innermost(env)), None)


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
        self._borrowed: list[object] = []  # the envs that stay the caller's, without wrappers
        self._must_reseed = False  # since other lanes have seeded one of those
        self._are_new = True  # whether the envs have had no Command replayed
        self._vector_generators: OwnGenerators | None = None
        self.envs: list[object] = []
        self.singles: list[SingleEnv] = []
        self.groups: list[Group] = []
        self.roster: Roster | None = None
        if state is not None:
            self._load(state)

    @property
    def has_vector_env(self) -> bool:
        return bool(self.envs) and not self.singles

    @property
    def ignores_seed(self) -> bool:
        return any(map(ignores_seed, self.envs))

    def update(self, update: object) -> None:
        """Apply one update to all lanes, or a list with one for each."""
        if isinstance(update, Command):
            return self._replay(update)
        is_list = isinstance(update, list | tuple)
        updates = per_lane(update, self._n_envs)
        old, had_vector = self.envs, self.has_vector_env
        self.envs = []
        seeded: set[int] = set()  # the lanes that have no update, or whose constructor took a seed
        global_seeding = GlobalSeeding()

        def draw() -> int:
            seeded.add(len(self.envs))
            return draw_seeds(self._rng, 1)[0]

        try:
            for lane, own in enumerate(updates):
                previous = old[lane] if lane < len(old) and not (had_vector and is_list) else None
                with constructor_seeds(draw):
                    self.envs.append(self._apply(own, previous))
                if own is None:
                    seeded.add(lane)
                if is_vector_env(self.envs[-1]):
                    if is_list and self._n_envs > 1:
                        raise ValueError("A VectorEnv takes all of a worker's lanes, not one")
                    break
            self._copy_duplicates(updates)
            if len(seeded) < len(self.envs) and not self.ignores_seed:
                global_seeding.undo(lambda: draw_seeds(self._rng, 1)[0])
            self._batch(updates, seeded)
        except BaseException:
            self.envs, old = old, self.envs
            with contextlib.suppress(Exception):  # a refused env may not close either
                self._close_unused(old)
            raise
        self._close_unused(old)
        self._watch(old)

    def seed(self, seeds: Sequence[int], later: Sequence[Iterator[int]] = ()) -> None:
        if later and self.singles:
            for single, first, rest in zip(self.singles, seeds, later):
                single.seed(first, rest)
        elif self.groups:
            if self._vector_generators is not None:
                self._vector_generators.seed(seeds[0], is_for_episode=bool(later))
            self.groups[0].env.seed(seeds)

    def begin(self) -> bool:
        """Whether another worker has used one of the borrowed envs since this one last did."""
        if not self._borrowed:
            return False
        taken = self._taken()
        for inner in taken:
            _last_users[id(inner)] = self
        if taken and self._must_reseed:  # or these episodes would follow the other's seeds
            self._must_reseed = False
            self.seed(draw_seeds(self._rng, len(self.groups[0].lane_numbers)))
        return bool(taken)

    def make_up(self, samples: Samples, *rollout: object) -> Samples:
        return samples

    def steer(self, command: Packed) -> list[list[Result]]:
        return [carry_out(cast(Command, command), self.envs)]

    def capture(self) -> list[str]:
        return uncaptured(self.envs)

    def state(self) -> State:
        return {
            "n_envs": self._n_envs,
            "generator": self._rng,
            "envs": self.envs,
            "borrowed": self._borrowed,
            "were_used_elsewhere": bool(self._taken()),
            "must_reseed": self._must_reseed,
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
        self._must_reseed = state["must_reseed"]
        self._watch(())
        if not state["were_used_elsewhere"]:
            for inner in self._borrowed:
                _last_users.setdefault(id(inner), self)
        shown = map(Game.from_state, self.envs, state["games"]) if self.roster else self.envs
        generators = list(map(OwnGenerators, self.envs))
        self.singles = list(map(SingleEnv.from_state, shown, state["singles"], generators))
        if self.singles:
            self._use(restore_singles(self.singles, state["batched"]))
        elif self.envs:
            self._vector_generators = generators[0]
            self._use(restore_vector(self.envs[0], state["batched"]))

    def _watch(self, old: Sequence[object]) -> None:
        """For checkpoints. A worker's process saves its own copies of the script's variables."""
        known = set(map(id, old))
        if not is_worker() and (new := [env for env in self.envs if id(env) not in known]):
            watch_variables(new, most_values=10**7)  # a larger array is a data set

    def _replay(self, command: Command) -> None:
        """After a reset, which it may need, and before that of the first episodes that count."""
        if self._are_new:
            self._are_new, env = False, self.groups[0].env
            resets: list[Callable[[], object]] = [single.reset for single in self.singles]
            for reset in resets or [functools.partial(env.reset, self.groups[0].lane_numbers)]:
                with contextlib.suppress(Exception):  # or the reset needs the command
                    reset()
            env.restart()
        kept = set(map(id, self._borrowed)) if command.is_live else set()
        replay(command, self.envs, lambda env: id(innermost(env)) not in kept)

    def _taken(self) -> list[object]:
        return [inner for inner in self._borrowed if _last_users.get(id(inner)) is not self]

    def _batch(self, updates: Sequence[object], seeded: set[int]) -> None:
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
        singles, vector_generators = [], None
        if is_vector_env(self.envs[0]):
            batched = batch_vector(self.envs[0], limit, setup.on_device, setup.allow_missing_final)
            seeds = draw_seeds(self._rng, len(batched.limits))
            vector_generators = OwnGenerators(self.envs[0], bool(seeded))
            vector_generators.seed(seeds[0])
            batched.seed(seeds)
        else:
            collect = functools.cache(gc.collect)  # once does for all lanes
            for lane, seed in enumerate(draw_seeds(self._rng, len(self.envs))):
                if updates[lane] is None:
                    singles.append(self.singles[lane])
                    continue
                env = self.envs[lane]
                shown = Game(env, rosters[lane], games.record_state) if games else env
                is_copy = not is_constructor(updates[lane])  # as an EnvUpdate is, too
                generators = OwnGenerators(env, lane in seeded, is_copy, collect)
                singles.append(SingleEnv(shown, generators))
                singles[-1].seed(seed)
            batched = batch_singles(singles, limit)
        self.singles, self.roster = singles, next(iter(rosters), None)
        self._vector_generators = vector_generators
        self._use(batched)

    def _game_options(self) -> GameOptions | None:
        """None unless the envs are to be played as games."""
        if not self._setup.takes_any_kind:
            return self._setup.games
        are_games = self.roster is not None if self.groups else is_game(self.envs[0])
        return GameOptions({}) if are_games else None

    def _use(self, batched: BatchedEnv) -> None:
        self._are_new = True
        self.groups = [Group(batched, np.arange(len(batched.limits)), range(self._setup.n_merged))]

    def _copy_duplicates(self, updates: list[object]) -> None:
        """Give a copy to each lane that has just got an env which another lane has."""
        seen = set()
        for lane in sorted(range(len(self.envs)), key=lambda lane: updates[lane] is not None):
            if id(innermost(self.envs[lane])) in seen:
                self.envs[lane] = copy_env(self.envs[lane])
            seen.add(id(innermost(self.envs[lane])))

    def _apply(self, update: object, old: object) -> object:
        if update is None:
            env = old
        elif is_borrowed(update):
            env = update(old) if isinstance(update, EnvUpdate) else update
            self._borrowed.append(innermost(env))
        elif isinstance(update, EnvUpdate):
            env = copy_env(update)(old)
        elif is_constructor(update):
            env = construct_marked(update)
        else:
            refuse_unsupported(update)  # before a copy can fail, with a less useful error
            env = copy_env(update)
        if env is None:
            raise ValueError(f"A lane has no env, after the update {update!r}")
        user = _user_of(innermost(env))
        if user is not None and update is not None and not is_borrowed(update):
            env = copy_env(env)  # a constructor such as `lambda: env` hands out one again and again
        elif user is not None and user is not self:
            user._must_reseed = True
        _last_users[id(innermost(env))] = self
        return env

    def _close_unused(self, envs: list[object]) -> None:
        in_use = {id(layer) for env in self.envs for layer in layers(env)}
        spared = in_use.union(map(id, self._borrowed))
        self._borrowed = [env for env in self._borrowed if id(env) in in_use]
        for env in envs:
            if id(inner := innermost(env)) not in in_use and _last_users.get(id(inner)) is self:
                del _last_users[id(inner)]
            if spared.isdisjoint(map(id, layers(env))):
                close(env)


def _user_of(inner: object) -> LocalLanes | None:
    user = _last_users.get(id(inner))
    return user if user and any(innermost(env) is inner for env in user.envs) else None
