"""Whether an env resets itself, judged only by what it returns."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trajkit.data._shared import columns
from trajkit.envs._shared import SingleEnv
from trajkit.policies import RandomPolicy
from trajkit.testing._report import Caution, Failure

_STARTS = 32
_TRIALS = 3


class Move(NamedTuple):
    """One step, with its observations as flat arrays."""

    before: np.ndarray
    after: np.ndarray
    is_paid: bool
    flags: tuple[bool, bool]  # terminated and truncated


def flat(observation: object) -> np.ndarray:
    """float64 `[D]`: all its numbers."""
    found = columns.leaves(columns.fetch(observation))
    leaves = [np.asarray(leaf) for _, leaf in found if _is_numeric(leaf)]
    return np.concatenate([np.zeros(0), *(leaf.ravel() for leaf in leaves)])


def check_autoreset(env: SingleEnv, policy: RandomPolicy, moves: Sequence[Move]) -> None:
    """Raise Failure if it resets in the step that ends an episode, and Caution if in the next.

    An env does the first if its final observations look like first ones, are not where its steps
    were leading, and further steps then play a whole episode.

    Args:
        env: It is reset and stepped.
        policy: Chooses its actions.
        moves: Steps that it has taken.
    """
    endings = [move for move in moves if any(move.flags)]
    if not endings or len({len(move.after) for move in moves}) > 1:
        return
    starts = _Starts([flat(env.reset()[0]) for _ in range(_STARTS)])
    usual = [_distance(move) for move in moves if not any(move.flags)]
    far = np.quantile(usual, 0.95) if usual else np.inf
    for flags in {move.flags for move in endings}:  # a TimeLimit around it ends episodes truly
        own = [move for move in endings if move.flags == flags]
        jumps = [
            move.after in starts and (move.before not in starts or _distance(move) > far)
            for move in own
        ]
        if np.mean(jumps) > 0.5 and _plays_on(env, policy, flags, 2 * len(moves)):
            raise Failure(
                "it resets itself in the step that ends an episode (autoreset): that step gives a "
                "first observation, and further steps play a new episode. The final observation "
                "is lost. Return it from step, and leave the reset to the caller."
            )

    def restarts() -> bool:
        move = next(_after_ending(env, policy, None, len(moves)), None)
        if move is None or move.is_paid or any(move.flags):
            return False
        return move.after in starts and move.before not in starts and _distance(move) > far

    if endings[0].after not in starts and all(restarts() for _ in range(_TRIALS)):
        raise Caution(
            "it resets itself in the step after an ending (autoreset). Samplers call reset first, "
            "so make sure that this cancels its own reset."
        )


class _Starts:
    """The box around some first observations, with a margin."""

    def __init__(self, starts: list[np.ndarray]) -> None:
        stacked = np.array([start for start in starts if len(start) == len(starts[0])])
        low, high = stacked.min(0), stacked.max(0)
        self._low, self._high = low - (high - low) / 2, high + (high - low) / 2

    def __contains__(self, observation: np.ndarray) -> bool:
        return observation.shape == self._low.shape and bool(
            ((self._low <= observation) & (observation <= self._high)).all()
        )


def _plays_on(env: SingleEnv, policy: RandomPolicy, flags: tuple[bool, bool], steps: int) -> bool:
    """Other envs, stepped past an ending, report it again at once, never end again, or raise."""
    n_whole = 0
    for _ in range(_TRIALS):
        following = enumerate(_after_ending(env, policy, flags, steps), 1)
        n_whole += next((count for count, move in following if any(move.flags)), 0) > 1
    return n_whole > _TRIALS / 2


def _after_ending(
    env: SingleEnv, policy: RandomPolicy, flags: tuple[bool, bool] | None, steps: int
) -> Iterator[Move]:
    """The steps that follow an ending with these flags, or any, when no reset comes between."""
    observation = flat(env.reset()[0])
    for _ in range(steps):
        move = _move(env, policy, observation)
        observation = move.after
        if move.flags == flags or (flags is None and any(move.flags)):
            break
        if any(move.flags):
            observation = flat(env.reset()[0])
    else:
        return
    for _ in range(steps):
        previous = move
        with warnings.catch_warnings(), contextlib.suppress(Exception):
            warnings.simplefilter("ignore")  # an env may well object to this
            move = _move(env, policy, previous.after)
        if move is previous:
            return
        yield move


def _move(env: SingleEnv, policy: RandomPolicy, before: np.ndarray) -> Move:
    observation, reward, terminated, truncated, _ = env.step(policy.get_action(None)[0])
    return move_of(before, observation, reward, terminated, truncated)


def move_of(before: np.ndarray, observation: object, *results: object) -> Move:
    """From a step's observation, reward, terminated and truncated."""
    is_paid, terminated, truncated = (bool(columns.as_array(each).any()) for each in results)
    return Move(before, flat(observation), is_paid, (terminated, truncated))


def _distance(move: Move) -> float:
    is_comparable = move.before.shape == move.after.shape
    return float(np.linalg.norm(move.after - move.before)) if is_comparable else 0.0


def _is_numeric(leaf: object) -> bool:
    is_array = hasattr(leaf, "__array__") or isinstance(leaf, int | float)
    return is_array and np.asarray(leaf).dtype.kind in "biuf"
