"""Hindsight."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Literal

from numpy.typing import ArrayLike

from trajkit._state import State, Stateful
from trajkit._util.arguments import check_fraction
from trajkit.replay._pickling import picklable

STRATEGIES = ("future", "final", "episode")


@dataclasses.dataclass(frozen=True)
class Hindsight(Stateful):
    """Makes a buffer's `sample` replace goals with ones that the same episode achieved (HER).

    A relabelled step gets the new goal in its observation and its next observation. The rewards of
    its n-step window are recomputed for that goal, and then summed. Goals come only from steps that
    the buffer holds with none missing in between, and never from an unknown final observation.
    Infos such as `is_success` are not changed. It takes about 60 more bytes a step. See
    Andrychowicz et al., "Hindsight Experience Replay" (2017).

    Both functions are called as `function(achieved, desired, env_infos)`, with `[B, ...]` numpy
    arrays: the goal that each of B steps achieved, its new goal, and the env infos that the buffer
    keeps.

    Args:
        compute_reward: Returns `[B]` rewards, or `[B, K]` if the buffer's are vectors.
        probability: The probability that a sampled step is relabelled.
        strategy: Which step's achieved goal is used. "future": the sampled step or a later one.
            "final": the episode's last step so far. "episode": any step of the episode.
        compute_terminated: Returns `[B]` bools: whether each step ends the episode, given its new
            goal. If it returns a single value, it is then called once for each row. A termination
            that the old goal caused is removed, and others, such as a fall, are kept. By default,
            relabelling does not change endings.
        achieved_key: The key of the achieved goal in the Dict observation.
        desired_key: The key of the desired goal.
    """

    compute_reward: Callable[..., ArrayLike]
    _: dataclasses.KW_ONLY
    probability: float = 0.8
    strategy: Literal["future", "final", "episode"] = "future"
    compute_terminated: Callable[..., ArrayLike] | None = None
    achieved_key: Hashable = "achieved_goal"
    desired_key: Hashable = "desired_goal"

    _STORED = (
        *("compute_reward", "probability", "strategy", "compute_terminated"),
        *("achieved_key", "desired_key"),
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "probability", check_fraction("probability", self.probability))
        if self.strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {STRATEGIES}, but got {self.strategy!r:.80}")
        functions = {"compute_reward": self.compute_reward}
        if self.compute_terminated is not None:
            functions["compute_terminated"] = self.compute_terminated
        for name, function in functions.items():
            if not callable(function):
                raise TypeError(
                    f"{name} must be a function of (achieved, desired, env_infos), such as "
                    f"env.unwrapped.{name}, but got {function!r:.80}"
                )
        if self.achieved_key == self.desired_key:
            raise ValueError(f"achieved_key and desired_key are both {self.desired_key!r}")

    def _to_state(self) -> State:
        return {name: picklable(value) for name, value in super()._to_state().items()}

    def __getstate__(self) -> State:
        """A subclass's attributes may be lambdas too."""
        return {name: picklable(value) for name, value in super().__getstate__().items()}
