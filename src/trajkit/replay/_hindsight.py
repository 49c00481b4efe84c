"""Hindsight. Stored pickles name this module, so the class stays here."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Literal

from numpy.typing import ArrayLike

from trajkit._util.arguments import check_fraction
from trajkit.replay._pickling import picklable

STRATEGIES = ("future", "final", "episode")


@dataclasses.dataclass(frozen=True)
class Hindsight:
    """How `sample` gives windows a goal that their own episode went on to achieve.

    A relabelled window has one new goal, in its observation and its next one, and its rewards are
    computed again before they are summed. Goals come from the steps of its episode that the buffer
    holds without a gap. See Andrychowicz et al., "Hindsight Experience Replay" (2017).

    Both functions are called as `function(achieved, desired, env_infos)`, with `[B, ...]` numpy
    arrays: what each of B steps achieved, its new goal, and the env infos that the buffer keeps.

    Args:
        compute_reward: Gives `[B]` rewards, or `[B, K]` if the buffer's are vectors.
        probability: That a window is relabelled.
        strategy: Whose outcome is the goal. "future": the window's first step or a later one.
            "final": the last step so far. "episode": any step.
        compute_terminated: Gives `[B]` bools: whether a step ends the episode, given its new goal.
            If it gives one value, it is called for each row. By default endings stay as they were.
        achieved_key: Of a Dict observation.
        desired_key: Likewise.
    """

    compute_reward: Callable[..., ArrayLike]
    _: dataclasses.KW_ONLY
    probability: float = 0.8
    strategy: Literal["future", "final", "episode"] = "future"
    compute_terminated: Callable[..., ArrayLike] | None = None
    achieved_key: Hashable = "achieved_goal"
    desired_key: Hashable = "desired_goal"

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

    def __getstate__(self) -> dict[str, object]:
        return {name: picklable(value) for name, value in vars(self).items()}
