"""Reading n-step windows from the store."""

from typing import NamedTuple

import numpy as np

from trajkit._util.jit import kernel
from trajkit.data._shared import TERMINAL, Columns, columns
from trajkit.replay._links import FRAMES, NEXT
from trajkit.replay._store import Store

_GROUP = 256  # windows whose rows of the tables fit in the fastest cache


class NStepWindows(NamedTuple):
    """B windows: all that the host's tables say about them."""

    slots: np.ndarray  # [B], of their first steps
    frames: np.ndarray  # [2, B, frame_stack]: the pool rows before and after each
    sums: np.ndarray  # float64 [B, K]
    discounts: np.ndarray
    terminals: np.ndarray


def find(store: Store, ids: np.ndarray, n_step: int, discount: float) -> NStepWindows:
    """The windows that start at `ids`."""
    count, rewards = len(ids), store.steps["rewards"].reshape(store.capacity, -1)
    windows = NStepWindows(
        np.empty(count, np.int64),
        np.empty((2, count, store.frame_stack), np.int64),
        np.empty((count, rewards.shape[1])),
        np.empty(count, rewards.dtype),
        np.empty(count, bool),
    )
    tables = store.links, rewards, store.steps["step_types"], store.oldest
    _sum_windows(*tables, ids, min(n_step, store.capacity), discount, *windows)
    return windows


def read(store: Store, windows: NStepWindows, weights: np.ndarray) -> dict[str, Columns]:
    """The fields of a ReplaySample, except `indices`."""
    steps, (slots, frames, sums, discounts, terminals) = store.steps, windows
    rewards = steps["rewards"]
    return {
        "observations": store.stacks(frames[0]),
        "next_observations": store.stacks(frames[1]),
        "actions": columns.take(steps["actions"], slots),
        "rewards": (sums if rewards.ndim > 1 else sums.ravel()).astype(rewards.dtype, copy=False),
        "terminals": terminals,
        "discounts": discounts,
        "env_infos": columns.take(steps["env_infos"], slots),
        "agent_infos": columns.take(steps["agent_infos"], slots),
        "weights": weights.astype(rewards.dtype, copy=False),
    }


@kernel
def _sum_windows(
    links: np.ndarray,
    rewards: np.ndarray,
    step_types: np.ndarray,
    oldest: int,
    ids: np.ndarray,
    n_step: int,
    discount: float,
    slots: np.ndarray,
    frames: np.ndarray,
    sums: np.ndarray,
    discounts: np.ndarray,
    terminals: np.ndarray,
) -> None:
    """Follow up to `n_step` steps from each of `ids`, and fill in the fields of NStepWindows.

    The time goes to cache misses. So a group of windows advances a step at a time, in loops short
    enough for many misses to overlap: with no division, and no index that might be negative.
    """
    capacity, depth = len(links), frames.shape[2]
    first_id = oldest - oldest % capacity  # of slot 0. The later ids wrap around at most once.

    def slot_of(step: int) -> int:
        return step - first_id - (capacity if step - first_id >= capacity else 0)

    # For each window of the group: its last slot so far, that step's link, and the next discount.
    last, following = np.empty(_GROUP, np.uint64), np.empty(_GROUP, np.int64)
    scales = np.empty(_GROUP)
    for start in range(0, len(ids), _GROUP):
        group = slice(start, start + _GROUP)
        group_ids, group_slots, group_sums = ids[group], slots[group], sums[group]
        before, after, count = frames[0, group], frames[1, group], len(group_ids)
        for index in range(count):
            group_slots[index] = last[index] = slot_of(group_ids[index])
            scales[index] = discount
        for index in range(count):
            following[index] = links[last[index], NEXT]
        for frame in range(depth):
            for index in range(count):
                before[index, frame] = links[last[index], FRAMES + frame]
        for part in range(rewards.shape[1]):
            for index in range(count):
                group_sums[index, part] = 0.0 + rewards[last[index], part]
        for _ in range(n_step - 1):
            if following[:count].max() < 0:
                break
            for index in range(count):
                if following[index] >= 0:
                    last[index] = slot_of(following[index])
            for part in range(rewards.shape[1]):
                for index in range(count):
                    if following[index] >= 0:
                        group_sums[index, part] += scales[index] * rewards[last[index], part]
            for index in range(count):
                if following[index] >= 0:
                    scales[index] *= discount
            for index in range(count):
                following[index] = links[last[index], NEXT]
        for frame in range(depth):
            for index in range(count):
                after[index, frame] = links[last[index], FRAMES + frame + 1]
        for index in range(count):
            # Only a step with no successor can be TERMINAL, so most types need not be read.
            is_terminal = following[index] < 0 and step_types[last[index]] == TERMINAL
            terminals[start + index] = is_terminal
            discounts[start + index] = 0.0 if is_terminal else scales[index]
