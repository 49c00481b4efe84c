"""Policies that do not learn."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trajkit._state import Stateful
from trajkit.data._shared import (
    Columns,
    InfoColumns,
    bounds_of,
    columns,
    kind_of,
    map_space,
    stack_samples,
)
from trajkit.policies._abilities import OwnPolicy
from trajkit.policies._wrapper import SpaceSource, space_of


class _WithoutParameters(OwnPolicy, Stateful):
    """So that code which ships parameters works with these policies too."""

    def get_param_values(self) -> tuple[()]:
        """No parameters."""
        return ()

    def set_param_values(self, values: Sized) -> None:
        """Accept the empty tuple that `get_param_values` returns."""
        if len(values):
            raise ValueError(f"{type(self).__name__} has no parameters, but got {len(values)}")


class RandomPolicy(_WithoutParameters):
    """Uniformly random actions; normal or exponential ones where a Box is unbounded.

    Args:
        env_spec: An EnvSpec, an env, or an action space.
        seed: Matters only outside a sampler, since a sampler seeds each of its copies.
    """

    _STORED = ("_space", "_rng")
    _is_stateless = True

    def __init__(self, env_spec: SpaceSource, seed: int | None = None) -> None:
        self._space = space_of(env_spec, "action_space")
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        """Restart the policy's own generator."""
        self._rng = np.random.default_rng(seed)

    def get_action(self, observation: object) -> tuple[Any, dict[str, object]]:
        """One action."""
        return columns.take(self._sample(1), 0), {}

    def get_actions(self, observations: Columns) -> tuple[Columns, InfoColumns]:
        """An action for each row of `observations`."""
        return self._sample(columns.n_rows(observations)), {}

    def get_tensor_actions(self, observations: Columns) -> tuple[Columns, InfoColumns]:
        """The same actions, as tensors on the device of `observations`."""
        actions = self._sample(columns.n_rows(observations))
        device = columns.device_of(observations)
        return actions if device is None else columns.to_device(actions, device), {}

    def _sample(self, count: int) -> Columns:
        return map_space(lambda space: sample_leaf(space, count, self._rng), self._space)


def sample_leaf(space: Any, count: int, rng: np.random.Generator) -> Columns:
    if kind_of(space) == "discrete":
        start = int(getattr(space, "start", 0))
        return rng.integers(start, start + int(space.n), count, space.dtype)
    bounds = bounds_of(space)
    if bounds is None:
        space.seed(int(rng.integers(2**31)))
        return stack_samples(space, [space.sample() for _ in range(count)])
    low, high = bounds
    shape = (count, *space.shape)
    if np.dtype(space.dtype).kind != "f":
        return rng.integers(low, high, shape, space.dtype, endpoint=True)
    below, above = np.isfinite(low), np.isfinite(high)
    low, high = np.where(below, low, 0), np.where(above, high, 0)
    share = rng.random(shape)
    # Not `high - low`, which can overflow. Rounding can pass a bound.
    values = np.minimum(np.maximum(low * (1 - share) + high * share, low), high)
    if not (below & above).all():
        tail = rng.exponential(size=shape)
        choices = [values, low + tail, high - tail]
        values = np.select([below & above, below, above], choices, rng.normal(size=shape))
    return values.astype(space.dtype)


class FixedPolicy(_WithoutParameters):
    """Plays `scripted_actions[t]` at step t of each episode.

    Args:
        env_spec: Kept as `env_spec`; may be None.
        scripted_actions: One action for each step of the longest episode.
    """

    _STORED = ("env_spec", "_actions", "_step")
    _WRITTEN_BY_ACTING = ("_step",)

    def __init__(
        self, env_spec: SpaceSource | None, scripted_actions: Sequence[object] | np.ndarray
    ) -> None:
        self.env_spec = env_spec
        self._actions = scripted_actions
        self._step = 0

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        """Go back to the first action."""
        if do_resets is None or np.any(do_resets):
            self._step = 0

    def get_action(self, observation: object) -> tuple[Any, dict[str, object]]:
        """The next action of the script."""
        if self._step >= len(self._actions):
            raise IndexError(
                f"FixedPolicy has {len(self._actions)} scripted actions, but the episode is "
                "longer. Give more, or set max_episode_length."
            )
        self._step += 1
        return self._actions[self._step - 1], {}

    def get_state(self) -> np.ndarray:
        """`[1]`: the position in the script."""
        return np.array([self._step])

    def set_state(self, state: np.ndarray) -> None:
        """Restore what `get_state` returned."""
        self._step = int(state[0])


class ScriptedPolicy(_WithoutParameters):
    """Plays `scripted_actions[observation]`.

    Args:
        scripted_actions: A sequence or a dict. An observation with several values is looked up
            as a tuple.
    """

    _STORED = ("_actions",)

    def __init__(
        self, scripted_actions: Sequence[object] | np.ndarray | Mapping[Any, object]
    ) -> None:
        self._actions: Any = scripted_actions

    def get_action(self, observation: ArrayLike) -> tuple[Any, dict[str, object]]:
        """The action scripted for `observation`."""
        values = np.ravel(observation).tolist()
        key = values[0] if len(values) == 1 else tuple(values)
        if isinstance(key, float) and key.is_integer():
            key = int(key)
        try:
            return self._actions[key], {}
        except (LookupError, TypeError):
            raise KeyError(f"ScriptedPolicy has no action for the observation {key}") from None
