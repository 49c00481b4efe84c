"""What the policy wrappers share."""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

import numpy as np

from trajkit._state import State, Stateful
from trajkit.data._shared import Columns, Info, InfoColumns, Space, columns, tensors
from trajkit.policies._abilities import OwnPolicy
from trajkit.policies._calls import Calls
from trajkit.policies._groups import batched, restore_policy
from trajkit.policies._protocol import Policy
from trajkit.policies._seeding import child_seeds

if TYPE_CHECKING:
    import torch


class HasSpaces(Protocol):
    """An EnvSpec or an env."""

    @property
    def observation_space(self) -> object: ...

    @property
    def action_space(self) -> object: ...


SpaceSource: TypeAlias = HasSpaces | Space | str | Callable[..., object]
"""A policy's `env_spec`: an EnvSpec, an env, its id or constructor, or the one space it needs."""

_MAKES_AN_ENV = (str, type, types.FunctionType, types.MethodType, functools.partial)


class SingleActionMixin:
    """`get_action` for a policy that has `get_actions`."""

    get_actions: Callable[..., Any]

    def get_action(self, observation: object) -> tuple[Any, Info]:
        """One action and its info, as a policy with one lane."""
        row = columns.map_leaves(lambda leaf: columns.as_array(leaf)[None], observation)
        return columns.take(self.get_actions(row), 0)


class Wrapper(SingleActionMixin, OwnPolicy, Stateful):
    """Forwards every hook to the wrapped policy, which is not copied.

    A subclass with per-lane state names it in `_STATE` and keeps it in `_state`: `[lanes, ...]`
    columns that are zeros at an episode's start, or None until their shape is known. Without
    state or parameters of its own, a wrapper has exactly those of the policy in it.

    It asks for actions through `_inner_on_arrays` or `_inner_on_tensors`, and the hooks that
    follow go the same way, through `_inner_calls`.
    """

    _STATE: str | None = None
    _STORED: ClassVar[tuple[str, ...]] = ("_state",)
    _NOT_STORED: ClassVar[tuple[str, ...]] = ("_inner", "_inner_calls", "_starts_on_tensors")
    _WRITTEN_BY_ACTING: ClassVar[tuple[str, ...]] = ("_state",)
    _takes_live = True

    def __init__(self, policy: Policy) -> None:
        self._inner = batched(policy)
        self._starts_on_tensors = False
        self._state: Columns | None = None

    @property
    def policy(self) -> Any:
        """The wrapped policy."""
        return self._inner.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._set_part(".wrapped", policy)

    @property
    def frame_stack(self) -> int:
        """How many observations an action depends on."""
        return self._inner.abilities.frame_stack

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        """Start episodes in these lanes (bool `[lanes]`), or in all."""
        do_resets = None if do_resets is None else np.asarray(do_resets, bool)
        self._state = cleared(self._state, do_resets)
        self._inner.reset(do_resets)

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        """Pass on the executed actions and their rewards."""
        self._inner_calls.observe(actions, rewards)

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        """The wrapped policy's infos where a trajectory stops. Its state does not change."""
        return self._inner_calls.final_info(observations, mask)

    def check_actions(self) -> None:
        """Raise any error, such as a NaN action, that `get_tensor_actions` put off checking."""
        self._inner_calls.check_actions()

    def set_total_steps(self, steps: int) -> None:
        """Set the schedules to this many env steps. Samplers call it."""
        self._inner.set_total_steps(steps)

    def seed(self, seed: int) -> None:
        """Seed each wrapper and the policy separately. Samplers call it."""
        self._inner.seed(child_seeds(seed, 1)[0])

    def get_param_values(self) -> Any:
        """What to send as `agent_update`. None if there are no parameters."""
        return self._inner.get_param_values()

    def set_param_values(self, values: object) -> None:
        """Load what `get_param_values` returned. Per-lane state is kept."""
        if values is not None:
            self._inner.set_param_values(values)

    def get_state(self) -> Columns | None:
        """A copy of every layer's `[lanes, ...]` state, or None if there is none."""
        inner = self._inner.get_state()
        if self._state is None:
            return inner
        own = {self._STATE: columns.snapshot(self._state)}
        return own if inner is None else {**own, "policy": inner}

    def set_state(self, state: Columns | None) -> None:
        """Restore what `get_state` returned, this wrapper's or the wrapped policy's."""
        if self._STATE is not None and isinstance(state, dict) and self._STATE in state:
            self._state = columns.snapshot(state[self._STATE])
            state = state.get("policy")
        self._inner.set_state(state)

    @functools.cached_property
    def _inner_calls(self) -> Calls:
        """Until the first action, those with which the original of this copy acted last."""
        return self._inner.for_tensors() if self._starts_on_tensors else self._inner

    def _inner_on_arrays(self) -> Calls:
        self._inner_calls = calls = self._inner
        return calls

    def _inner_on_tensors(self) -> Calls:
        self._inner_calls = calls = self._inner.for_tensors()
        return calls

    def _reset_where(self, ended: "torch.Tensor") -> None:
        """`reset` for this layer alone, by a bool `[lanes]` tensor on the device of its state."""
        if self._state is not None:
            self._state = columns.map_leaves(
                lambda leaf: leaf.masked_fill(ended.view(-1, *[1] * (leaf.ndim - 1)), 0),
                self._state,
            )

    def _next_layer(self) -> object:
        return self._inner.policy

    def _copies(self) -> list[object]:
        return self._inner.actors()[1:]

    def _parts(self) -> dict[str, object]:
        return {**super()._parts(), ".wrapped": self._inner.policy}

    def _set_part(self, key: str, value: Any) -> None:
        if key != ".wrapped":
            return super()._set_part(key, value)
        self._inner = self._inner_calls = batched(value)

    def _forget(self) -> None:
        self._inner.forget()

    def _move_state(self, device: tensors.Device | None) -> None:
        state = self._state
        self._state = columns.fetch(state) if device is None else columns.to_device(state, device)

    def _to_state(self) -> State:
        on_tensors = self._inner_calls is not self._inner
        return {**super()._to_state(), "wrapped": self._inner.stored(), "on_tensors": on_tensors}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._inner = restore_policy(state["wrapped"])
        self._starts_on_tensors = state["on_tensors"]
        vars(self).pop("_inner_calls", None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.policy!r})"


def cleared(state: Columns | None, do_resets: np.ndarray | None) -> Columns | None:
    """`state` with zeros in the lanes that reset; None if all do, as their number may change."""
    if state is None or do_resets is None or do_resets.all():
        return None
    check_lanes(state, len(do_resets))

    def clear(leaf: Any) -> object:
        if not tensors.is_tensor(leaf):
            leaf[do_resets] = 0
            return leaf
        # One from inference mode cannot be written to outside it.
        own = leaf.clone() if leaf.is_inference() else leaf
        return columns.put(own, do_resets, columns.zeros(leaf, 1))

    return columns.map_leaves(clear, state)


def check_lanes(state: Columns, n_lanes: int) -> None:
    """Refuse to apply one lane's memory to another."""
    if columns.n_rows(state) != n_lanes:
        raise ValueError(
            f"The policy is in mid-episode in {columns.n_rows(state)} lanes, but got {n_lanes} "
            "rows. Call reset() before changing the number of lanes."
        )


def space_of(env_spec: SpaceSource, name: str) -> Any:
    """One lane's `action_space` or `observation_space`."""
    if isinstance(env_spec, _MAKES_AN_ENV) or hasattr(env_spec, "step"):
        from trajkit.envs._shared import lane_space  # which imports Gymnasium

        space = lane_space(env_spec, name)
    else:
        space = getattr(env_spec, name, env_spec)
    if not hasattr(space, "sample"):
        raise TypeError(
            f"Expected an EnvSpec, an env, its id or constructor, or its {name}, but got "
            f"{env_spec!r}"
        )
    return space
