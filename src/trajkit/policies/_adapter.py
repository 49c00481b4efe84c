"""One policy behind the full, batched protocol, for arrays and for tensors."""

import functools
import inspect
from typing import Any, TypeVar

import numpy as np

from trajkit.data._shared import (
    Columns,
    InfoColumns,
    columns,
    snapshot_columns,
    tensors,
)
from trajkit.policies._protocol import Policy
from trajkit.policies._results import as_pair, is_no_info, snapshot_actions
from trajkit.policies._seeding import seed_held_spaces

T = TypeVar("T")

_STEP_METHODS = ("get_actions", "get_tensor_actions", "final_info", "observe", "reset")


class BatchedPolicy:
    """A policy with `get_actions`, or a plain function. Methods that it lacks do nothing.

    Actions and infos come back as arrays that share no memory with the policy, or from
    `get_tensor_actions` as such tensors.
    """

    given_tensors = False  # whether the last actions came from get_tensor_actions

    policy: Any  # which methods it has is found out at run time

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._is_function = not hasattr(policy, "get_actions")
        # A subclass, or a proxy, may have the flag and a get_actions of its own without `live`.
        self.uses_live = (
            not self._is_function
            and getattr(policy, "_takes_live", False)
            and "live" in inspect.signature(self.policy.get_actions).parameters
        )

    def has(self, method: str) -> bool:
        """Whether calling `method` would do anything."""
        return hasattr(self.policy, method)

    @property
    def frame_stack(self) -> int:
        return int(getattr(self.policy, "frame_stack", 1))

    @functools.cached_property
    def takes_tensors(self) -> bool:
        """Whether it can act on tensors without a fetch."""
        return (
            _is_current(self.policy, "get_tensor_actions")
            # Apple's GPUs have no float64, in which noise is drawn and rewards are kept.
            and not str(getattr(self.policy, "device", "")).startswith("mps")
            and all(inner.takes_tensors for inner in self._wrapped())
        )

    @property
    def device(self) -> tensors.Device | None:
        """Where it takes tensors. None if it takes none, or takes them anywhere."""
        if not self.takes_tensors:
            return None
        for inner in self._wrapped():
            return inner.device
        device = getattr(self.policy, "device", None)
        return None if device is None else tensors.as_device(device)

    @property
    def is_stateless(self) -> bool:
        """Whether it is known to need no `reset` or `observe`, and `final_info` takes any rows."""
        return (
            _is_current(self.policy, "_is_stateless")
            and self.policy._is_stateless
            and all(inner.is_stateless for inner in self._wrapped())
        )

    def get_tensor_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """`get_actions` with no wait for the device, if the policy takes tensors.

        Any other policy is shown arrays, and gives arrays. Call `check_actions` at the end.
        """
        observations = self._placed(observations)
        if self.takes_tensors:
            result = self._act_on_tensors(observations, live)
        else:
            result = self.get_actions(observations, live)
        self.given_tensors = True
        return result

    def check_actions(self) -> None:
        """Raise what `get_tensor_actions` could not raise without waiting."""
        if self.given_tensors and self.takes_tensors:
            self._call("check_actions")

    def _act_on_tensors(
        self, observations: Columns, live: np.ndarray | None
    ) -> tuple[Columns, InfoColumns]:
        device = columns.device_of(observations)
        if device is not None and self._wrapped():
            self.policy._move_state(device)
        if "live" in self._tensor_parameters:
            result = self.policy.get_tensor_actions(observations, live=live)
        else:
            result = self.policy.get_tensor_actions(observations)
        given, info = as_pair(result, "get_tensor_actions")
        actions = columns.clone(given) if columns.has_tensors(given) else snapshot_actions(given)
        if device is not None:
            actions = columns.to_device(actions, device)
        return actions, snapshot_columns(info, keep_tensors=True) if info else {}

    @functools.cached_property
    def _tensor_parameters(self) -> list[str]:
        return list(inspect.signature(self.policy.get_tensor_actions).parameters)

    def _placed(self, values: T) -> T:
        """`values` where the policy takes them."""
        if not self.takes_tensors:
            return columns.fetch(values)
        device = self.device
        return values if device is None else columns.to_device(values, device)

    def _wrapped(self) -> list["BatchedPolicy"]:
        """The policy inside, if this is a wrapper."""
        return [self.policy._inner] if hasattr(type(self.policy), "_move_state") else []

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """`live` (bool `[lanes]`) is a hint: the other lanes' actions will not be used."""
        self.given_tensors = False
        if self._is_function:
            try:
                actions = self.policy(observations)
            except (AttributeError, TypeError) as error:
                # Not refused beforehand: a module may make tensors of arrays by itself.
                if not hasattr(self.policy, "named_modules"):
                    raise
                raise TypeError(
                    f"{type(self.policy).__name__} is a bare nn.Module, so it was called with "
                    f"numpy arrays, and failed: {error}. Use trajkit.torch.TorchPolicy(module, env)"
                    " as the policy, and its get_param_values() as the update."
                ) from error
            if type(actions) is tuple and len(actions) == 2 and is_no_info(actions[1]):
                raise TypeError(
                    "A policy that is a function must return actions alone, not actions and infos"
                )
            return snapshot_actions(actions), {}
        if self.uses_live:
            result = self.policy.get_actions(observations, live=live)
        else:
            result = self.policy.get_actions(observations)
        if type(result) is not tuple or len(result) != 2 or type(result[1]) is not dict:
            result = as_pair(result, "get_actions")
        actions, info = result
        return snapshot_actions(actions), snapshot_columns(info) if info else {}

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        if not self.has("reset"):
            return
        if do_resets is None or (len(do_resets) == 1 and do_resets[0]):
            self.policy.reset()
        elif len(do_resets) > 1:
            self.policy.reset(do_resets)

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        if self.given_tensors and self.has("observe"):
            actions, rewards = self._placed((actions, rewards))
        self._call("observe", actions, rewards)

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        if self.given_tensors and self.has("final_info"):
            observations = self._placed(observations)
        infos = self._call("final_info", observations, mask) or {}
        return snapshot_columns(infos, self.given_tensors)

    def get_state(self) -> Columns | None:
        """None if the policy has no state."""
        return self._call("get_state")

    def set_state(self, state: Columns | None) -> None:
        if state is not None:
            self._call("set_state", state)

    def seed(self, seed: int) -> None:
        # A policy may keep a plain number under this name.
        if callable(getattr(self.policy, "seed", None)):
            self.policy.seed(seed)
        else:
            seed_held_spaces(self.policy, seed)

    def set_total_steps(self, steps: int) -> None:
        self._call("set_total_steps", steps)

    def get_param_values(self) -> object:
        """None if the policy has no parameters."""
        return self._call("get_param_values")

    def set_param_values(self, values: object) -> None:
        if not self.has("set_param_values"):
            raise TypeError(
                f"Got parameters (a {type(values).__name__}), but the policy "
                f"({type(self.policy).__name__}) has no set_param_values. Send the policy itself."
            )
        self.policy.set_param_values(values)

    def _call(self, method: str, *args: object) -> Any:
        function = getattr(self.policy, method, None)
        return None if function is None else function(*args)


def _is_current(policy: object, name: str) -> bool:
    """Whether `policy` has `name`, and no subclass below that overrides a method of a step.

    A subclass with its own `get_actions` was written for arrays, and must not be bypassed.
    """
    for owner in (policy, *type(policy).__mro__):
        attributes = getattr(owner, "__dict__", {})
        if name in attributes:
            return True
        if any(method in attributes for method in _STEP_METHODS):
            return False
    return False
