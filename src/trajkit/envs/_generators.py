"""Bringing a lane's seed to the random generators that its env holds."""

import gc
import random
import sys
from collections.abc import Callable

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from trajkit._live.ownership import generators_owned_by, mark_as_worker, reseed
from trajkit.envs._layers import call_in_processes, find_attribute, layers, unwrapped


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
    *_, base = layers(env)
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
