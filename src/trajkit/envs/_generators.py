"""Bringing a lane's seed to the random generators that its env holds, or has seeded."""

import gc
import random
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from trajkit._live.ownership import generators_owned_by, reseed
from trajkit._live.script import mark_as_worker
from trajkit.envs._layers import call_in_processes, find_attribute, innermost, layers, unwrapped

_WORDS = 624  # in the state of `random`, which is renewed whenever they have all been drawn
_MOST_RENEWALS = 256


def ignores_seed(env: object) -> bool:
    """Whether the env declares that its episodes are not to depend on its lane's seed."""
    return any(find_attribute(each, "ignores_seed") is True for each in _with_sub_envs(env))


class OwnGenerators:
    """An env's generators, which `reset(seed=...)` may not reach.

    Without new seeds, all copies of an env would draw the same numbers from them, and so would all
    envs from a constructor with a fixed seed.

    Args:
        env: An env, a VectorEnv or a game.
        are_seeded: Whether they have streams of the lane's own already.
        is_copy, collect: As for `generators_owned_by`.
    """

    def __init__(
        self,
        env: object,
        are_seeded: bool = False,
        is_copy: bool = False,
        collect: Callable[[], object] = gc.collect,
    ) -> None:
        self._env, self._are_seeded = env, are_seeded
        self._is_copy, self._collect = is_copy, collect
        self._found: list[object] | None = None

    def seed(self, seed: int, is_for_episode: bool = False) -> None:
        """Give each a stream of its own. With `is_for_episode`, they are looked for only once."""
        if not self._are_seeded:
            found = self._find() if self._found is None else self._found
            self._found = found if is_for_episode else None
            reseed(found, seed)
        if isinstance(base := unwrapped(self._env), AsyncVectorEnv) and not ignores_seed(self._env):
            seeds = np.random.SeedSequence(seed).generate_state(base.num_envs).tolist()
            call_in_processes(base, _seed_process, [(each, self._are_seeded) for each in seeds])

    def _find(self) -> list[object]:
        if ignores_seed(self._env):
            return []
        owners = [layer for env in _with_sub_envs(self._env) for layer in layers(env)]
        for owner in owners:
            if isinstance(owner, gymnasium.Env) and not isinstance(owner, gymnasium.Wrapper):
                getattr(owner, "np_random", None)  # it is made when it is first asked for
        spaces = [getattr(self._env, f"{name}_space", None) for name in ("action", "observation")]
        # Those are seeded anyway.
        return generators_owned_by(owners, spaces, self._is_copy, self._collect)


def _with_sub_envs(env: object) -> list[object]:
    base = innermost(env)
    return [env, *base.envs] if isinstance(base, SyncVectorEnv) else [env]


def _seed_process(env: gymnasium.Env, seed: int, are_seeded: bool) -> None:
    """One of an AsyncVectorEnv's. As forks, they all begin with the same global generators."""
    if ignores_seed(env):
        return
    mark_as_worker()
    OwnGenerators(env, are_seeded).seed(seed)
    seeds = np.random.default_rng(seed).integers(2**32, size=5).tolist()
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    env.action_space.seed(seeds[2])
    env.observation_space.seed(seeds[3])
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seeds[4])


class GlobalSeeding:
    """Undoes a constructor's `np.random.seed(42)`, which would give all workers one stream.

    Made before the envs are, it tells generators that were seeded from those only drawn from.
    """

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = _numpy_bits()._seed_seq
        self._torch = _torch_seed()

    def undo(self, draw_seed: Callable[[], int]) -> None:
        """Give each global generator that has been seeded since a new seed."""
        if not self._python_goes_on():
            random.seed(draw_seed())
        if (bits := _numpy_bits())._seed_seq is not self._numpy:
            bits.__init__(draw_seed())
            np.random.set_state(bits.state)  # which drops a spare Gaussian
        if self._torch is not None and self._torch != _torch_seed():
            sys.modules["torch"].manual_seed(draw_seed())

    def _python_goes_on(self) -> bool:
        words, replay = random.getstate()[1][:_WORDS], random.Random(0)
        replay.setstate(self._python)
        for _ in range(_MOST_RENEWALS):
            if replay.getstate()[1][:_WORDS] == words:
                return True
            replay.getrandbits(32 * _WORDS)
        return False


def _numpy_bits() -> Any:
    legacy: Any = np.random  # its stubs lack this function
    return legacy.get_bit_generator()


def _torch_seed() -> int | None:
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return None if generator is None else generator.initial_seed()
