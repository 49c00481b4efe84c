"""What the probe envs share: their spaces, and judging what a learner made of one."""

from collections.abc import Callable
from typing import ClassVar

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from trajkit._state import Stateful
from trajkit.data._shared import columns
from trajkit.policies._shared import Policy, batched, copy_policy

_N_STATES = 4
_LANES, _ROUNDS = 16, 8  # a policy is judged on their product of episodes


class ProbeEnv(Stateful, gymnasium.Env):
    """The base class of the probe envs.

    Args:
        continuous: Take a Box action, whose sign is the choice, in place of Discrete(2).
    """

    _STORED = ("observation_space", "action_space", "_continuous", "_start", "_state")
    _STATES: ClassVar[tuple[str, ...]]
    _N_STARTS: ClassVar[int] = 1  # an episode starts in one of the first so many states
    _JUDGES: ClassVar[tuple[str, ...]] = ("value", "q_value")
    _AT_CHANCE: ClassVar[str]  # why a policy would do no better than chance

    def __init__(self, continuous: bool = False) -> None:
        spaces = gymnasium.spaces
        self.observation_space = spaces.Box(0, 1, (_N_STATES,), np.float32)
        self.action_space = (
            spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)
        )
        self._continuous = continuous
        self._start = self._state = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        """Start an episode."""
        super().reset(seed=seed)
        self._start = self._state = int(self.np_random.integers(self._N_STARTS))
        return self.observations[self._state], {}

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        """Take one step. A terminal step shows its own observation again."""
        reward, following = self._transition(self._direction(action))
        self._state = self._state if following is None else following
        return self.observations[self._state], reward, following is None, False, {}

    @property
    def observations(self) -> np.ndarray:
        """`[states, 4]`: every observation that the env gives."""
        return np.eye(len(self._STATES), _N_STATES, dtype=np.float32)

    def true_values(self, discount: float) -> np.ndarray:
        """`[states]`: the value of each of `observations`, under the best policy."""
        raise NotImplementedError

    def assert_solved(
        self,
        *,
        discount: float,
        value: Callable[[np.ndarray], object] | None = None,
        q_value: Callable[[np.ndarray, np.ndarray], object] | None = None,
        policy: Policy | None = None,
        atol: float = 0.05,
        accuracy: float = 0.9,
    ) -> None:
        """Raise AssertionError, with the likeliest cause, if what was learned here is wrong.

        Give every one of `value`, `q_value` and `policy` that the learner has. The first four
        probes check `value` and `q_value`, ActionProbe checks `q_value` and `policy`, and
        MemoryProbe `policy`. It raises ValueError if it got none that it checks, or if `atol` is so
        large that a known mistake would pass. The cause that it names is the known mistake that
        best fits the wrong values, so it is only a hint.

        Args:
            discount: The one used in training. From 0.5 to 0.9, mistakes are far from the truth.
            value: From `[B, 4]` observations, as numpy, to `[B]` or `[B, 1]` values.
            q_value: From observations and `[B, ...]` actions to values.
            policy: Any policy. A copy of it plays 128 episodes, with its exploration noise on.
            atol: The largest error allowed in a value.
            accuracy: The smallest share of episodes in which the policy must choose correctly.
        """
        __tracebackhide__ = True
        if not 0 < discount < 1:
            raise ValueError(f"discount must be above 0 and below 1, but got {discount!r}")
        if not 0.5 < accuracy <= 1:
            raise ValueError(f"accuracy must be above 0.5 and at most 1, but got {accuracy!r}")
        given = {"value": value, "q_value": q_value, "policy": policy}
        if all(given[name] is None for name in self._JUDGES):
            wanted = " or ".join(f"{name}=" for name in self._JUDGES)
            raise ValueError(f"{type(self).__name__} needs {wanted} to judge")
        problem = None
        if value is not None and "value" in self._JUDGES:
            problem = self._judge_values(
                "value", _estimates(value, self.observations), discount, atol
            )
        if not problem and q_value is not None and "q_value" in self._JUDGES:
            both = np.array([[-1], [1]], np.float32) if self._continuous else np.arange(2)
            actions = np.concatenate([both] * len(self._STATES))
            found = _estimates(q_value, self.observations.repeat(2, 0), actions)
            problem = self._judge_values("q_value", found, discount, atol)
        if not problem and policy is not None and "policy" in self._JUDGES:
            problem = self._judge_policy(policy, accuracy)
        if problem:
            raise AssertionError(f"{type(self).__name__} is not solved: {problem}")

    def _transition(self, direction: float) -> tuple[float, int | None]:
        """The reward, and the next state or None for a terminal step."""
        raise NotImplementedError

    def _mistakes(self, discount: float) -> dict[str, ArrayLike]:
        """The values that each known mistake leads to."""
        raise NotImplementedError

    def _true_q_values(self, discount: float) -> np.ndarray:
        return self.true_values(discount).repeat(2)

    def _direction(self, action: ArrayLike) -> float:
        """An action as a number from -1 to 1."""
        values = np.ravel(action)
        if values.size == 1 and self._continuous and not np.isnan(values[0]):
            return float(np.clip(values[0], -1, 1))
        if values.size == 1 and values[0] in (0, 1):
            return 2.0 * float(values[0]) - 1
        raise ValueError(f"The action must be in {self.action_space}, but got {action!r}")

    def _judge_values(
        self, name: str, found: np.ndarray, discount: float, atol: float
    ) -> str | None:
        labels = list(self._STATES)
        truth = self.true_values(discount)
        if name == "q_value":
            pair = (-1, 1) if self._continuous else (0, 1)
            labels = [f"{state}, action {action}" for state in labels for action in pair]
            truth = self._true_q_values(discount)
        mistakes = {
            "little was learned. Does the optimizer step, on these parameters? Then train for "
            "longer.": 0 * truth,
            "a sign is flipped, in the rewards or in the targets.": -truth,
            **{
                cause: np.repeat(values, len(truth) // np.size(values))
                for cause, values in self._mistakes(discount).items()
            },
        }
        closest = min(np.abs(values - truth).max() for values in mistakes.values())
        if not 0 <= atol < closest:
            raise ValueError(
                f"With discount={discount}, a known mistake is only {closest:.3g} from the true "
                f"values of {type(self).__name__}, so atol={atol} cannot tell them apart. Train "
                "with a discount from 0.5 to 0.9, or lower atol."
            )
        if np.all(np.abs(found - truth) <= atol):
            return None
        table = "".join(
            f"\n  {label}: got {got:.3f}, expected {wanted:.3f}"
            for label, got, wanted in zip(labels, found, truth)
        )
        cause = _likeliest(found, truth, mistakes)
        return f"{name} is off by more than {atol}.{table}\nMost likely, {cause}"

    def _judge_policy(self, policy: Policy, accuracy: float) -> str | None:
        player = batched(copy_policy(policy))
        player.seed(0)
        envs = [type(self)(self._continuous) for _ in range(_LANES)]
        rng = np.random.default_rng(0)
        right = np.zeros((_ROUNDS, _LANES), bool)
        cues = rng.permuted(np.resize([0, 1], right.shape), axis=1)
        for episode, starts in enumerate(cues):
            for env, start in zip(envs, starts):
                env._start = env._state = int(start)
            player.reset(np.ones(_LANES, bool))
            observations, ended = self.observations[starts], False
            while not ended:  # the episodes are all of one length
                actions = np.asarray(player.get_actions(observations)[0])
                if actions.shape[:1] != (_LANES,):
                    raise ValueError(
                        f"The policy must give an action for each of {_LANES} observations, but "
                        f"gave shape {actions.shape}"
                    )
                steps = [env.step(action)[:3] for env, action in zip(envs, actions)]
                observations, rewards, terminals = map(np.array, zip(*steps))
                player.observe(actions, rewards)
                ended = terminals[0]
            right[episode] = rewards > 0
        share = right.mean()
        if share >= accuracy:
            return None
        if share <= 0.25:
            cause = "a sign is flipped: the update makes the worse action more likely."
        elif right[0].all() and right[1:].mean() < 0.75:
            cause = "reset() leaves the last episode's state: only the first episodes went well."
        elif share >= 0.7:
            cause = (
                "it is still learning or exploring. Train for longer, or give the greedy policy."
            )
        else:
            cause = self._AT_CHANCE
        return (
            f"the policy chose rightly in {share:.0%} of episodes, expected {accuracy:.0%}."
            f"\nMost likely, {cause}"
        )


def _estimates(function: Callable[..., object], *inputs: np.ndarray) -> np.ndarray:
    found, count = columns.as_array(function(*inputs)), len(inputs[0])
    if found.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"Expected one value for each of {count} observations, as [{count}] or [{count}, 1], "
            f"but got shape {found.shape}"
        )
    return found.reshape(count).astype(float)


def _likeliest(found: np.ndarray, truth: np.ndarray, mistakes: dict[str, np.ndarray]) -> str:
    """The nearest of the mistakes that err in the same direction, as training may be unfinished."""
    if not np.isfinite(found).all():
        return "training diverged. Lower the learning rate, and look for a division by zero."
    norm, error = np.linalg.norm, found - truth
    distances = {
        cause: round(float(norm(found - values)), 9)
        for cause, values in mistakes.items()
        if error @ (values - truth) > 0.9 * norm(error) * norm(values - truth)
    }
    if not distances:
        return "training has not converged, since no known mistake gives such values."
    least = min(distances.values())
    return " Or ".join(cause for cause in reversed(distances) if distances[cause] == least)
