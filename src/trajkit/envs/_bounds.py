"""Keeping actions within an env's bounds."""

from collections import OrderedDict
from typing import Any, ClassVar, overload

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from trajkit._state import Stateful
from trajkit.data._shared import columns, is_float_box, kind_of, map_space, tensors
from trajkit.envs._adapters.arrays import is_jax_array
from trajkit.spaces import to_gymnasium


@overload
def bound_actions(env: str | gymnasium.Env, *, rescale: bool = False) -> gymnasium.Env: ...
@overload
def bound_actions(
    env: gymnasium.vector.VectorEnv, *, rescale: bool = False
) -> gymnasium.vector.VectorEnv: ...
@overload
def bound_actions(env: object, *, rescale: bool = False) -> Any: ...
def bound_actions(env: object, *, rescale: bool = False) -> object:
    """Wrap `env` so that it only gets actions within its bounds.

    Batches still record each action as the policy gave it, so its log-probability stays right.
    Boxes of floats are affected, in Dicts and Tuples too; other actions pass as they are.

    Args:
        env: A Gymnasium env, VectorEnv or id, or an old gym env. The result is of the same kind.
        rescale: By default actions are clipped, and the action space stays. With True the space
            is from -1 to 1, which is mapped onto the env's bounds; values outside are clipped.
    """
    if isinstance(env, str):
        env = gymnasium.make(env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return BoundVectorActions(env, rescale)
    if isinstance(env, gymnasium.Env):
        return BoundActions(env, rescale)
    if isinstance(env, type) or not hasattr(env, "step") or not hasattr(env, "action_space"):
        raise TypeError(
            f"Expected an env or a Gymnasium id, but got {env!r}. For a constructor, use "
            "lambda: bound_actions(make_env())."
        )
    return _BoundDuckActions(env, rescale)


class _Bounding(Stateful):
    """The base of the wrappers. It bounds actions with any leading axes."""

    _STORED: ClassVar[tuple[str, ...]] = ("_boxes", "_rescale")

    def _take_bounds(self, space: gymnasium.Space, rescale: bool) -> gymnasium.Space:
        """Returns the wrapper's action space, given the env's."""
        self._boxes = map_space(lambda leaf: leaf if is_float_box(leaf) else None, space)
        self._rescale = rescale
        boxes = [leaf for _, leaf in columns.leaves(self._boxes) if leaf is not None]
        if not boxes:
            raise ValueError(f"Expected a Box of floats to bound, but the action space is {space}")
        if rescale and not all(np.isfinite([box.low, box.high]).all() for box in boxes):
            raise ValueError(f"rescale needs finite bounds, but the action space is {space}")
        return _unit_space(to_gymnasium(space)) if rescale else space

    def _bounded(self, actions: object) -> object:
        return columns.map_leaves(self._bound, self._boxes, actions)

    def _bound(self, box: gymnasium.spaces.Box | None, action: Any) -> object:
        if box is None:
            return action
        is_numpy = not tensors.is_tensor(action) and not is_jax_array(action)
        action = np.asarray(action) if is_numpy else action
        if action.shape[max(0, action.ndim - len(box.shape)) :] != box.shape:
            raise ValueError(
                f"An action must have shape {box.shape}, but got {tuple(action.shape)}"
            )
        if not is_numpy:
            return self._bound_on_device(box, action)
        if self._rescale:
            # In this form -1 and 1 give the bounds exactly, and wide bounds do not overflow.
            share = np.minimum(np.maximum(action, -1), 1, dtype=np.float64) / 2 + 0.5
            action = (1 - share) * box.low + share * box.high
        return np.asarray(np.minimum(np.maximum(action, box.low), box.high), box.dtype)

    def _bound_on_device(self, box: gymnasium.spaces.Box, action: Any) -> object:
        low, high = np.asarray(box.low, box.dtype), np.asarray(box.high, box.dtype)
        if tensors.is_tensor(action):
            low, high = (tensors.constant(bound, action.device) for bound in (low, high))
        if self._rescale:
            share = action.clip(-1, 1) / 2 + 0.5
            action = (1 - share) * low + share * high
        return action.clip(low, high)


def _unit_space(space: Any) -> gymnasium.Space:
    if kind_of(space) == "dict":
        children = OrderedDict((key, _unit_space(child)) for key, child in space.spaces.items())
        return gymnasium.spaces.Dict(children)
    if kind_of(space) == "tuple":
        return gymnasium.spaces.Tuple(map(_unit_space, space.spaces))
    return gymnasium.spaces.Box(-1, 1, space.shape, space.dtype) if is_float_box(space) else space


class BoundActions(_Bounding, gymnasium.ActionWrapper, gymnasium.utils.RecordConstructorArgs):
    """`bound_actions` of a Gymnasium env."""

    _KIND = "bound env"

    def __init__(self, env: gymnasium.Env, rescale: bool) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, rescale=rescale)
        gymnasium.ActionWrapper.__init__(self, env)
        self.action_space = self._take_bounds(env.action_space, rescale)

    def action(self, action: object) -> object:
        return self._bounded(action)


class BoundVectorActions(_Bounding, gymnasium.vector.VectorActionWrapper):
    """`bound_actions` of a VectorEnv."""

    _KIND = "bound vector env"

    def __init__(self, env: gymnasium.vector.VectorEnv, rescale: bool) -> None:
        super().__init__(env)
        space = self._take_bounds(env.single_action_space, rescale)
        if rescale:
            self.single_action_space = space
            self.action_space = batch_space(space, env.num_envs)

    def actions(self, actions: object) -> object:
        return self._bounded(actions)


class _BoundDuckActions(_Bounding):
    """`bound_actions` of anything else with `step`. Its other attributes are the env's."""

    _KIND = "bound other env"
    _STORED = ("env", "action_space")

    def __init__(self, env: Any, rescale: bool) -> None:
        self.env = env
        self.action_space = self._take_bounds(env.action_space, rescale)

    def step(self, action: object, *args: object, **kwargs: object) -> object:
        return self.env.step(self._bounded(action), *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        # Copying and pickling look up special methods, and do so before there is an `env`.
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)
