"""PolicyWrapper."""

from typing import Any

import numpy as np

from trajkit.data._shared import Columns
from trajkit.policies._modes import for_outer_layer
from trajkit.policies._wrapper import Wrapper


class PolicyWrapper(Wrapper):
    """A base class for your own wrappers. By itself, it behaves like the wrapped policy.

    Override `get_actions`, or any optional method of a policy, and call `super()` to reach the
    wrapped one. If you change the observations, do so in `final_info` too. In a deterministic
    evaluation, `super()` gives the wrapped policy's mode, and what you return is executed. If you
    add noise, report the action without it as the info `mode`.

    Your methods are given arrays. To work on a tensor env's device instead, define
    `get_tensor_actions` in the same class. The other methods and `state` then have tensors too.

    Args:
        policy: The policy to wrap. It is not copied.
    """

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        # So that a replacement never takes over the state of another kind of wrapper.
        cls._STATE = f"{cls.__name__}.state"

    @property
    def state(self) -> Columns | None:
        """Per-lane state that you may set: `[lanes, ...]` arrays, alone or in dicts and tuples.

        A lane's rows become zeros when its episode starts. It is None at first, and again when all
        lanes start at once. It is part of `get_state`, so it is kept when the policy changes.
        """
        return self._state

    @state.setter
    def state(self, state: Columns | None) -> None:
        self._state = state

    # The types are left open, so that a subclass can name those of its own spaces.
    def get_actions(
        self, observations: Any, live: np.ndarray | None = None
    ) -> tuple[Any, dict[Any, Any]]:
        """The wrapped policy's `[lanes, ...]` actions and infos, which you may change.

        Args:
            observations: `[lanes, ...]`.
            live: bool `[lanes]`, False where the action will not be used; or None. Take it and pass
                it on, so that the wrapped policy may skip those lanes.
        """
        return for_outer_layer(*self._inner_on_arrays().get_actions(observations, live))

    def get_tensor_actions(
        self, observations: Any, live: np.ndarray | None = None
    ) -> tuple[Any, dict[Any, Any]]:
        """`get_actions` for tensors. Samplers call it only if the wrapped policy has it too."""
        return for_outer_layer(*self._inner_on_tensors().get_actions(observations, live))
