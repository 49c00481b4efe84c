"""One env of any API generation, behind Gymnasium's."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium

from trajkit._state import State
from trajkit.data._shared import Info, kind_of
from trajkit.envs._description import limits_of, refuse_longer_limit
from trajkit.envs._generators import OwnGenerators
from trajkit.envs._layers import layers
from trajkit.envs._unsupported import refuse_unsupported

Step: TypeAlias = tuple[Any, object, object, object, Info | None]
"""The observation, the reward, terminated, truncated and the info."""


class SingleEnv:
    """An env with `reset()` and `step(action)` as in Gymnasium, and the seed for its next reset.

    Args:
        env: The env.
        generators: Those of its own that its seeds are to reach too.

    Attributes:
        limit, cut_at: As `limits_of` gives them.
    """

    def __init__(self, env: Any, generators: OwnGenerators | None = None) -> None:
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
        self.step: Callable[[object], Step] = env.step if is_new else self.step_any
        self._generators = generators
        self._seed: int | None = None
        self._later: Iterator[int] | None = None
        self._is_modern = False

    @classmethod
    def from_state(
        cls, env: object, state: State, generators: OwnGenerators | None = None
    ) -> "SingleEnv":
        """The adapter that gave `state`. The env is neither seeded nor reset."""
        single = cls(env, generators)
        single.limit, single.cut_at = state["limit"], state["cut_at"]
        single._seed, single._is_modern = state["seed"], state["reset_gives_info"]
        return single

    def state(self) -> State:
        """All but the env and the later seeds."""
        return {
            "limit": self.limit,
            "cut_at": self.cut_at,
            "seed": self._seed,
            "reset_gives_info": self._is_modern,
        }

    def seed(self, seed: int, later: Iterator[int] | None = None) -> None:
        """Seed generators and spaces now, and the next reset. `later` seeds each one after it."""
        self._seed, self._later = seed, later
        _own_spaces(self.env)
        if self._generators is not None:
            self._generators.seed(seed, is_for_episode=later is not None)
        seed_spaces(seed, self.env.action_space, self.env.observation_space)

    def reset(self) -> tuple[object, Info | None]:
        """The first observation and the info."""
        if self._later is not None and self._seed is None:
            self.seed(next(self._later), self._later)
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

    def refuse_risen_limit(self) -> None:
        """Raise ValueError if the env now declares a longer episode than it is cut at."""
        if self.cut_at and getattr(self.env, "max_episode_length", self.cut_at) != self.cut_at:
            refuse_longer_limit(type(self.env).__name__, self.cut_at, limits_of(self.env)[0])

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

    def step_any(self, action: object) -> Step:
        """The `step` of an env that is not known to be of Gymnasium's generation."""
        return self.as_step(self.env.step(action))

    def as_step(self, result: Any) -> Step:
        """What the env's own `step` returned, in Gymnasium's form."""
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
