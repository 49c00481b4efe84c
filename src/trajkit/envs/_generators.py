"""Bringing a lane's seed to the random generators that its env holds."""

import gymnasium

from trajkit._live.ownership import generators_owned_by, reseed
from trajkit.envs._layers import find_attribute, layers


def ignores_seed(env: object) -> bool:
    """Whether the env declares that its episodes are not to depend on its lane's seed."""
    return find_attribute(env, "ignores_seed") is True


class OwnGenerators:
    """An env's generators, which `reset(seed=...)` may not reach.

    Without new seeds, all copies of an env would draw the same numbers from them, and so would all
    envs from a constructor with a fixed seed.

    Args:
        env: An env, a VectorEnv or a game.
        are_seeded: Whether they have streams of the lane's own already.
        is_copy: Whether the env is a deep copy.
    """

    def __init__(self, env: object, are_seeded: bool = False, is_copy: bool = False) -> None:
        self._env, self._are_seeded, self._is_copy = env, are_seeded, is_copy
        self._found: list[object] | None = None

    def seed(self, seed: int, is_for_episode: bool = False) -> None:
        """Give each a stream of its own. With `is_for_episode`, they are looked for only once."""
        if not self._are_seeded:
            found = self._find() if self._found is None else self._found
            self._found = found if is_for_episode else None
            reseed(found, seed)

    def _find(self) -> list[object]:
        if ignores_seed(self._env):
            return []
        owners = list(layers(self._env))
        if isinstance(owners[-1], gymnasium.vector.SyncVectorEnv):
            owners += [layer for env in owners[-1].envs for layer in layers(env)]
        for owner in owners:
            if isinstance(owner, gymnasium.Env) and not isinstance(owner, gymnasium.Wrapper):
                getattr(owner, "np_random", None)  # it is made when it is first asked for
        spaces = [getattr(self._env, f"{name}_space", None) for name in ("action", "observation")]
        return generators_owned_by(owners, spaces, self._is_copy)  # those are seeded anyway
