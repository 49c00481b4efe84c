"""NamedTask."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from trajkit._state import Stateful
from trajkit.data._shared import kind_of


class NamedTask(Stateful, gymnasium.Wrapper):
    """Puts `task_name` in every info, for `log_multitask_performance`.

    Args:
        env: A Gymnasium env.
        name: Its task.
        one_hot_of: The names of all tasks. Infos then have `task_id`, the position of `name`, and
            observations get its one-hot, appended to a flat Box or under `task` in a Dict.
    """

    _STORED = ("_labels", "_one_hot")

    def __init__(
        self, env: gymnasium.Env, name: str, *, one_hot_of: Sequence[str] | None = None
    ) -> None:
        super().__init__(env)
        self._labels: dict[str, str | int] = {"task_name": name}
        self._one_hot: np.ndarray | None = None
        if one_hot_of is None:
            return
        names = list(one_hot_of)
        if names.count(name) != 1:
            raise ValueError(f"one_hot_of must hold {name!r} once, but got {names}")
        self._labels["task_id"] = names.index(name)
        space: Any = env.observation_space
        if kind_of(space) == "dict" and "task" not in space.spaces:
            self._one_hot = (np.arange(len(names)) == names.index(name)).astype(np.float32)
            self.observation_space = gymnasium.spaces.Dict(
                [*space.spaces.items(), ("task", gymnasium.spaces.Box(0, 1, (len(names),)))]
            )
        elif kind_of(space) == "box" and len(space.shape) == 1:
            self._one_hot = (np.arange(len(names)) == names.index(name)).astype(space.dtype)
            self.observation_space = gymnasium.spaces.Box(
                np.concatenate([space.low, np.zeros_like(self._one_hot)]),
                np.concatenate([space.high, np.ones_like(self._one_hot)]),
                dtype=space.dtype,
            )
        else:
            raise ValueError(
                f"A one-hot needs a flat Box or a Dict without 'task', but the env has {space}"
            )

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the env, and label the result."""
        observation, info = self.env.reset(seed=seed, options=options)
        return self._extend(observation), {**info, **self._labels}

    def step(self, action: object) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env, and label the result."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._extend(observation), reward, terminated, truncated, {**info, **self._labels}

    def _extend(self, observation: np.ndarray | dict[str, object]) -> object:
        if self._one_hot is None:
            return observation
        if isinstance(observation, dict):
            return {**observation, "task": self._one_hot.copy()}
        return np.concatenate([observation, self._one_hot])
