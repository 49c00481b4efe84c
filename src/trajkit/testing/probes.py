"""Tiny envs whose true values are known. Each isolates one mistake in a learner.

Train on one, then call its `assert_solved`. They share their spaces, so one network fits all:
observations are one-hots of 4 float32s, and actions are Discrete(2), or with `continuous=True` a
Box of one value from -1 to 1. Each probe relies on what those before it test, so read the first
failure: ConstantProbe, ObservationProbe, DiscountProbe, TimeoutProbe, ActionProbe, MemoryProbe.
"""

import numpy as np
from numpy.typing import ArrayLike

from trajkit._state import publish
from trajkit.testing._probe_env import ProbeEnv

__all__ = [
    "ActionProbe",
    "ConstantProbe",
    "DiscountProbe",
    "MemoryProbe",
    "ObservationProbe",
    "ProbeEnv",
    "TimeoutProbe",
]

_PAST_TERMINAL = (
    "the target bootstraps after a TERMINAL step. Multiply the next value by `1 - terminals`."
)


class ConstantProbe(ProbeEnv):
    """One terminal step that pays 1. Tests the value loss, the optimizer and the terminal mask."""

    _STATES = ("the only state",)

    def true_values(self, discount: float) -> np.ndarray:
        """`[1]`."""
        return np.ones(1)

    def _transition(self, direction: float) -> tuple[float, int | None]:
        return 1.0, None

    def _mistakes(self, discount: float) -> dict[str, ArrayLike]:
        return {_PAST_TERMINAL: [1 / (1 - discount)]}


class ObservationProbe(ProbeEnv):
    """One terminal step that pays -1 or 1, as observed. Tests that rows stay together."""

    _STATES = ("the state that pays -1", "the state that pays 1")
    _N_STARTS = 2

    def true_values(self, discount: float) -> np.ndarray:
        """`[-1, 1]`."""
        return np.array([-1.0, 1.0])

    def _transition(self, direction: float) -> tuple[float, int | None]:
        return 2.0 * self._state - 1, None

    def _mistakes(self, discount: float) -> dict[str, ArrayLike]:
        return {
            "targets are paired with the wrong observations: rows are shifted or shuffled apart, "
            "or the loss broadcasts [B] against [B, 1].": [0, 0],
            _PAST_TERMINAL: self.true_values(discount) / (1 - discount),
        }


class DiscountProbe(ProbeEnv):
    """Four steps, of which only the last pays 1. Tests discounting."""

    _STATES = ("step 0", "step 1", "step 2", "step 3")

    def true_values(self, discount: float) -> np.ndarray:
        """`[discount**3, discount**2, discount, 1]`."""
        return discount ** np.arange(3.0, -1, -1)

    def _transition(self, direction: float) -> tuple[float, int | None]:
        return (1.0, None) if self._state == 3 else (0.0, self._state + 1)

    def _mistakes(self, discount: float) -> dict[str, ArrayLike]:
        truth = self.true_values(discount)
        return {
            "the discount is not applied.": [1, 1, 1, 1],
            "the discount is applied twice, or is multiplied by lambda.": truth**2,
            "a step's own reward is discounted too. The exponent starts at 0.": truth * discount,
            "rewards are discounted from the episode's start, and not from each step.": truth[:1],
            "later rewards never reach earlier steps: nothing is bootstrapped, the sum runs "
            "forward in time, or the target network is never updated.": [0, 0, 0, 1],
            _PAST_TERMINAL: truth / (1 - discount),
        }


class TimeoutProbe(ProbeEnv):
    """Tests that a TIMEOUT bootstraps from the final observation, and a TERMINAL does not.

    An episode is one step that pays 1. From A it reaches B and is truncated; from B it terminates.
    """

    _STATES = ("A, which times out on reaching B", "B, which terminates")
    _N_STARTS = 2

    def true_values(self, discount: float) -> np.ndarray:
        """`[1 + discount, 1]`."""
        return np.array([1 + discount, 1])

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        """Take the episode's one step."""
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, not terminated, info

    def _transition(self, direction: float) -> tuple[float, int | None]:
        return 1.0, None if self._state else 1

    def _mistakes(self, discount: float) -> dict[str, ArrayLike]:
        endless = 1 / (1 - discount)
        return {
            "a TIMEOUT is treated as TERMINAL. After a timeout, bootstrap from "
            "`last_observations`: mask with `terminals`, not with every ending.": [1, 1],
            "a TIMEOUT bootstraps from the next episode's first observation. Use "
            "`last_observations` or `next_observations`.": [(2 + discount) / (2 - discount), 1],
            "a TIMEOUT bootstraps from the last row of `observations`, which came before the "
            "action. Use `last_observations` or `next_observations`.": [endless, 1],
            _PAST_TERMINAL: [endless, endless],
        }


class ActionProbe(ProbeEnv):
    """One terminal step that pays 1 for the action shown and -1 for the other. Tests the actor.

    A continuous action is paid in proportion, so the best ones are -1 and 1.
    """

    _STATES = ("the state that wants the first", "the state that wants the second")
    _N_STARTS = 2
    _JUDGES = ("q_value", "policy")
    _AT_CHANCE = (
        "advantages or Q-values are paired with the wrong actions or observations, or no gradient "
        "reaches the policy."
    )

    def true_values(self, discount: float) -> np.ndarray:
        """`[1, 1]`."""
        return np.ones(2)

    def _true_q_values(self, discount: float) -> np.ndarray:
        return np.array([1.0, -1.0, -1.0, 1.0])

    def _transition(self, direction: float) -> tuple[float, int | None]:
        return direction if self._state else -direction, None

    def _mistakes(self, discount: float) -> dict[str, ArrayLike]:
        return {
            "rewards are paired with the wrong actions, or the action recorded is not the one "
            "executed.": [0, 0],
            "the worse action is never tried. Explore more.": [1, 0, 0, 1],
            _PAST_TERMINAL: self._true_q_values(discount) + discount / (1 - discount),
        }


class MemoryProbe(ProbeEnv):
    """A cue, a blank, then a choice that pays 1 if it is the cue's, or else -1. Tests memory."""

    _STATES = ("the first cue", "the second cue", "the blank", "the choice")
    _N_STARTS = 2
    _JUDGES = ("policy",)
    _AT_CHANCE = (
        "the cue does not last two steps: the state is dropped or reset between steps, or "
        "training cuts the gradient through time or shuffles single steps."
    )

    def true_values(self, discount: float) -> np.ndarray:
        """`[discount**2, discount**2, discount, 1]`."""
        return discount ** np.array([2.0, 2, 1, 0])

    def _transition(self, direction: float) -> tuple[float, int | None]:
        if self._state == 3:
            return direction if self._start else -direction, None
        return 0.0, max(self._state + 1, 2)


publish(__name__)
