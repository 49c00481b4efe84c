"""PointEnv."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from trajkit._state import Stateful
from trajkit._util.arguments import check_count, check_limit

_MAX_MOVE = 0.1


class PointEnv(Stateful, gymnasium.Env):
    """A point in the plane, which starts at the origin and must reach a goal. A goal is a task.

    The observation is `[x, y, distance to the goal]`. An action is a move, clipped to 0.1 on each
    axis. The reward is minus the distance. Infos have `task` and `success`: whether the goal is
    nearer than the longest move.

    Args:
        goal: The first task's goal.
        arena_size: The point stays this near to the origin on each axis.
        done_bonus: Added to the reward of a successful step.
        never_done: Go on after a success, rather than terminate.
        max_episode_length: Truncate after this many steps.
    """

    _STORED = (
        "max_episode_length",
        "_arena_size",
        "_done_bonus",
        "_never_done",
        "_goal",
        "_point",
        "_steps",
    )

    def __init__(
        self,
        goal: Sequence[float] = (1.0, 1.0),
        arena_size: float = 5.0,
        done_bonus: float = 0.0,
        never_done: bool = False,
        max_episode_length: int | None = None,
    ) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self.action_space = gymnasium.spaces.Box(-_MAX_MOVE, _MAX_MOVE, (2,), np.float32)
        self.max_episode_length = check_limit(max_episode_length)
        self._arena_size = arena_size
        self._done_bonus = done_bonus
        self._never_done = never_done
        self._point = np.zeros(2)
        self._steps = 0
        self.set_task({"goal": goal})

    def sample_tasks(self, num_tasks: int) -> list[dict[str, np.ndarray]]:
        """Tasks `{"goal": [x, y]}`, within 2 of the origin on each axis, from `np_random`."""
        reach = min(2.0, self._arena_size)
        goals = self.np_random.uniform(-reach, reach, (check_count("num_tasks", num_tasks, 0), 2))
        return [{"goal": goal} for goal in goals]

    def set_task(self, task: Mapping[str, ArrayLike]) -> None:
        """Move the goal."""
        goal = np.array(task["goal"], np.float64)
        if goal.shape != (2,) or not (np.abs(goal) <= self._arena_size).all():
            raise ValueError(
                f"The goal must be a point within {self._arena_size} of the origin on each axis, "
                f"but got {task['goal']!r}"
            )
        self._goal = goal

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Go back to the origin."""
        super().reset(seed=seed)
        self._point = np.zeros(2)
        self._steps = 0
        return self._observe()[0], {"goal": self._goal.copy()}

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Move."""
        if np.shape(action) != (2,):
            raise ValueError(f"The action must have shape (2,), but got {action!r}")
        moved = self._point + np.clip(action, -_MAX_MOVE, _MAX_MOVE)
        self._point = np.clip(moved, -self._arena_size, self._arena_size)
        self._steps += 1
        observation, distance = self._observe()
        success = bool(distance < np.hypot(_MAX_MOVE, _MAX_MOVE))
        return (
            observation,
            self._done_bonus * success - distance,
            success and not self._never_done,
            self._steps == self.max_episode_length,
            {"task": {"goal": self._goal.copy()}, "success": success},
        )

    def _observe(self) -> tuple[np.ndarray, float]:
        distance = float(np.hypot(*(self._point - self._goal)))
        return np.array([*self._point, distance], np.float32), distance
