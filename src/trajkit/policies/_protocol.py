"""What a policy is. None of these is a base class: having the method is enough.

The optional methods, such as `reset` and `get_state`, are listed in `trajkit.policies`.

Observations are arrays, or dicts and tuples of them, as the observation space has it. Only the
policy's author knows which, so the protocols accept whatever that parameter is annotated with.
Actions may be arrays, tensors, numbers or lists, nested like the action space.
"""

from typing import Any, Protocol, TypeAlias, TypeGuard

from trajkit.data._shared import Info


class HasGetActions(Protocol):
    """A policy that acts for all lanes at once."""

    def get_actions(self, observations: Any, /) -> tuple[object, Info | None]:
        """`[lanes, ...]` actions and a dict of `[lanes, ...]` infos, for `[lanes, ...]` input.

        Row i is always lane i, idle or not. The results are copied, so the policy may reuse or
        overwrite them.
        """


class HasGetAction(Protocol):
    """A policy that acts for one lane. Each further lane gets a copy of it."""

    def get_action(self, observation: Any, /) -> tuple[object, Info | None]:
        """One action and its info dict. Not called where there is also a `get_actions`."""


class PolicyFunction(Protocol):
    """A policy that is a function, or a callable object with neither method above."""

    def __call__(self, observations: Any, /) -> object:
        """`[lanes, ...]` actions for `[lanes, ...]` observations, with no infos."""


Policy: TypeAlias = HasGetActions | HasGetAction | PolicyFunction
"""Whatever can choose actions."""


def is_policy(value: object) -> TypeGuard[Policy]:
    """Whether `value` can choose actions. A class cannot, though its instances may."""
    if isinstance(value, type):
        return False
    return hasattr(value, "get_actions") or hasattr(value, "get_action") or callable(value)
