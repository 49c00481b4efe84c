"""Where the loop stops a lane: at its episode's limit, and when it has met its quota."""

import numpy as np

from trajkit._loop.state import LoopState
from trajkit.data._shared import TIMEOUT
from trajkit.envs._shared import NO_LIMIT, BatchedEnv

ENDLESS = 1_000_000
"""The step at which a whole episode with no limit is taken to be endless."""


def apply_limits(state: LoopState, env: BatchedEnv) -> None:
    """End the episodes that have reached their limit, and work out when the next one can."""
    limits = env.limits
    if state.quotas is not None:
        longest = max(ENDLESS, env.spec.max_episode_length or 0)
        limits = np.where(limits == NO_LIMIT, longest, limits)
    steps_left = state.episode_start_ticks + limits - state.tick
    going_on = state.stepping(env.resetting)
    going_on[state.ended] = False
    due = np.flatnonzero(going_on & (steps_left <= 0))
    if (env.limits[due] == NO_LIMIT).any():
        raise ValueError(
            f"An episode has not ended after {ENDLESS:,} steps. Set a limit, as in "
            "max_episode_length=1000, or sample with FragmentWorker."
        )
    if len(due):
        going_on[due] = False
        ended = np.concatenate([state.ended, due])
        end_types = np.array([*state.end_types, *[TIMEOUT] * len(due)], np.int8)
        order = ended.argsort()
        state.ended, state.end_types = ended[order], end_types[order]
    state.next_limit_tick = state.tick + int(np.where(going_on, steps_left, limits).min())


def decrement_quotas(state: LoopState, quotas: np.ndarray) -> bool:
    """Count the episodes that ended. Returns whether that was the last of all."""
    ended = state.ended
    if len(ended) == 1 and quotas[lane := ended[0]] > 1:  # the usual case, quickly
        quotas[lane] -= 1
        return False
    left = quotas[ended] = quotas[ended] - 1
    if np.count_nonzero(left) == len(left):
        return False
    state.to_reset = ended[left > 0]
    return not len(idle_lanes_without_quota(state, quotas))


def idle_lanes_without_quota(state: LoopState, quotas: np.ndarray) -> np.ndarray:
    """Returns the other lanes."""
    lanes = np.flatnonzero(quotas)
    if len(lanes) < len(quotas):
        state.active, state.recorded = lanes, state.lane_numbers[lanes]
    return lanes
