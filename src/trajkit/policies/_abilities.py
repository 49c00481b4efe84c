"""What a policy can do, and what trajkit's own policies declare about themselves."""

import inspect
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from trajkit._state import cached, declared
from trajkit.data._shared import tensors
from trajkit.policies._pure import PurePolicy

_STEP_METHODS = ("get_actions", "get_tensor_actions", "final_info", "observe", "reset")


class OwnPolicy:
    """The base of trajkit's own policies, with all that they declare beyond the public protocol."""

    _takes_live: ClassVar[bool] = False
    """Whether `get_actions` is to be given `live`, if it has that parameter."""

    _WRITTEN_BY_ACTING: ClassVar[tuple[str, ...]] = ()
    """The stored attributes that a Collector does not send. It adds to those of the bases."""

    @property
    def _is_stateless(self) -> bool:
        """Whether this layer needs no `reset` or `observe`, and its `final_info` takes any rows.

        It does not hold for a subclass that overrides one of those, or a way to act.
        """
        return False

    def _as_pure(self) -> PurePolicy | None:
        """It as JAX functions, if it has them. Call `pure_policy`, which knows of subclasses."""
        return None

    def _next_layer(self) -> object:
        """The policy that this one wraps, or None."""
        return None

    def _copies(self) -> list[object]:
        """Those that it has made of that policy, for further lanes."""
        return []

    def _parts(self) -> dict[str, object]:
        """What a Collector sends when it changes, by its key in the state, after a dot."""
        cls: type = type(self)
        return {key: getattr(self, name) for key, name in _sent_names(cls).items()}

    def _set_part(self, key: str, value: Any) -> None:
        cls: type = type(self)
        setattr(self, _sent_names(cls)[key], value)

    def _forget(self) -> None:
        """Something in it has been replaced, so what it has worked out may no longer hold."""

    def _move_state(self, device: tensors.Device | None) -> None:
        """Hold this layer's state as tensors on `device`, or as arrays if it is None."""


@cached
def _sent_names(cls: type) -> dict[str, str]:
    names = [
        name for name in declared(cls, "_STORED") if name not in declared(cls, "_WRITTEN_BY_ACTING")
    ]
    return {f".{name.lstrip('_')}": name for name in names}


class Abilities(NamedTuple):
    """What a policy can do.

    Attributes:
        is_function: It has no `get_actions`, and is called itself.
        takes_live: Its `get_actions` has a use for `live`.
        takes_tensors: It can act on tensors without a fetch.
        is_stateless: It is known to need no `reset` or `observe`, and `final_info` takes any rows.
        frame_stack: How many observations an action depends on.
        resets, observes, has_final_info, gets_state, sets_state: It has that optional method.
    """

    is_function: bool
    takes_live: bool
    takes_tensors: bool
    is_stateless: bool
    frame_stack: int
    resets: bool
    observes: bool
    has_final_info: bool
    gets_state: bool
    sets_state: bool


def abilities_of(policy: Any) -> Abilities:
    """Look at a policy, and at those that it wraps."""

    def has(method: str) -> bool:
        return getattr(policy, method, None) is not None

    is_function, layers = not hasattr(policy, "get_actions"), list(layers_of(policy))
    return Abilities(
        is_function=is_function,
        # A subclass, or a proxy, may have the flag and a get_actions of its own without `live`.
        takes_live=not is_function
        and getattr(policy, "_takes_live", False)
        and "live" in inspect.signature(policy.get_actions).parameters,
        takes_tensors=all(map(_takes_tensors, layers)),
        is_stateless=all(map(_is_stateless, layers)),
        frame_stack=int(getattr(policy, "frame_stack", 1)),
        resets=has("reset"),
        observes=has("observe"),
        has_final_info=has("final_info"),
        gets_state=has("get_state"),
        sets_state=has("set_state"),
    )


def layers_of(policy: object) -> Iterator[object]:
    """A policy and those inside it, from the outermost of trajkit's wrappers inwards."""
    while policy is not None:
        yield policy
        policy = policy._next_layer() if isinstance(policy, OwnPolicy) else None


def pure_policy(policy: object) -> PurePolicy | None:
    """None unless a compiled rollout would do all that the policy's methods do."""
    if isinstance(policy, OwnPolicy) and _is_current(policy, "_as_pure"):
        return policy._as_pure()
    return None


def acts_in_one_lane(policy: object) -> bool:
    """Whether it has only `get_action`."""
    return hasattr(policy, "get_action") and not hasattr(policy, "get_actions")


def _takes_tensors(layer: object) -> bool:
    return (
        _is_current(layer, "get_tensor_actions")
        and not acts_in_one_lane(layer)
        # Apple's GPUs have no float64, in which noise is drawn and rewards are kept.
        and not str(getattr(layer, "device", "")).startswith("mps")
    )


def _is_stateless(layer: object) -> bool:
    is_declared = isinstance(layer, OwnPolicy) and layer._is_stateless
    return is_declared and _is_current(layer, "_is_stateless")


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
