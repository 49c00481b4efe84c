"""One env of any API generation, behind Gymnasium's."""

import contextlib
import copy
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium

from trajkit._util.arguments import check_limit
from trajkit.data._shared import Info, kind_of
from trajkit.envs._layers import layers
from trajkit.envs._protocol import smallest
from trajkit.envs._self_reset import watched
from trajkit.envs._unsupported import refuse_unsupported


class SingleEnv:
    """An env with `reset()` and `step(action)` as in Gymnasium, and the seed for its next reset."""

    def __init__(self, env: Any) -> None:
        refuse_unsupported(env)
        for name in ("reset", "step", "observation_space", "action_space"):
            if not hasattr(env, name):
                raise TypeError(
                    f"An env must have reset, step, observation_space and action_space, but "
                    f"{env!r} has no {name}"
                )
        if hasattr(env, "possible_agents"):
            raise TypeError(f"{env} has several agents. Give worker_class=MultiAgentWorker.")
        self.env = env
        self.limit, self.cut_at = limits_of(env)
        is_new = isinstance(env, gymnasium.Env) and takes_seed(env)
        self.step = watched(env, env.step if is_new else self._step_any)
        self._seed: int | None = None
        self._is_modern = False

    def seed(self, seed: int) -> None:
        """Seed the spaces now, and the env at its next reset."""
        self._seed = seed
        _own_spaces(self.env)
        seed_spaces(seed, self.env.action_space, self.env.observation_space)

    def reset(self) -> tuple[object, Info | None]:
        """The first observation and the info."""
        if self._seed is None:
            result = self.env.reset()
            if self._is_modern:
                return result
        elif takes_seed(self.env):
            result = self.env.reset(seed=self._seed)
        else:
            if callable(getattr(self.env, "seed", None)):
                self.env.seed(self._seed)
            result = self.env.reset()
        self._seed = None
        self._is_modern = self._has_info(result)
        return result if self._is_modern else (result, {})

    def _has_info(self, result: object) -> bool:
        if not isinstance(result, tuple) or len(result) != 2:
            return False
        if not isinstance(result[1], Mapping):
            return result[1] is None
        space = self.env.observation_space
        if isinstance(self.env, gymnasium.Env) or kind_of(space) != "tuple":
            return True
        # A bare observation of Tuple(x, Dict) looks just like a pair of observation and info.
        last = space.spaces[-1]
        return not (kind_of(last) == "dict" and last.spaces.keys() == result[1].keys())

    def _step_any(self, action: object) -> tuple[Any, object, object, object, Info | None]:
        result = self.env.step(action)
        if not hasattr(result, "__len__"):  # such as garage's EnvStep
            raise TypeError(
                "An env's step must return (observation, reward, terminated, truncated, info), "
                f"but {type(self.env).__name__}.step returned a {type(result).__name__}"
            )
        if len(result) != 4:
            return result
        observation, reward, done, info = result
        truncated = bool(  # as gym says it, and as Brax does
            done and info and (info.get("TimeLimit.truncated") or info.get("truncation"))
        )
        return observation, reward, done and not truncated, truncated, info


def limits_of(env: object) -> tuple[int | None, int | None]:
    """The episode limit that an env declares, and the one that its caller must apply.

    A TimeLimit applies its own, and a wrapper around it may play several of its episodes as one.
    """
    own = _limit(env, "max_episode_length")
    names = "_max_episode_steps", "max_episode_length"
    inner = smallest(*[_limit(layer, name) for layer in layers(env) for name in names])
    if inner is None:
        spec = getattr(env, "spec", None)
        inner = own = smallest(
            _limit(spec, "max_episode_steps"), _limit(spec, "max_episode_length")
        )
    return own or inner, own


def _limit(holder: object, name: str) -> int | None:
    try:
        return check_limit(getattr(holder, name, None))
    except ValueError as error:
        raise ValueError(f"{type(holder).__name__}.{name} is not a limit: {error}") from None


def takes_seed(env: object) -> bool:
    """Whether `reset(seed=...)` works, as it has since gym 0.22."""
    for layer in layers(env):
        parameters = inspect.signature(layer.reset).parameters
        if "seed" in parameters:
            return True
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return False
    return not callable(getattr(env, "seed", None))


def _own_spaces(env: object) -> None:
    """Copy spaces that belong to the env's class, since each lane seeds its own."""
    for layer in layers(env):
        for name in ("action_space", "observation_space"):
            shared = getattr(type(layer), name, None)
            if hasattr(shared, "seed") and getattr(layer, name) is shared:
                with contextlib.suppress(AttributeError):
                    setattr(layer, name, copy.deepcopy(shared))


def seed_spaces(seed: int, *spaces: object) -> None:
    """Give each space a stream of its own, unlike that of an env with this seed."""
    for offset, space in enumerate(spaces, 1):
        if hasattr(space, "seed"):
            space.seed(seed + (offset << 32))
