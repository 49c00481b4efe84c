"""Reading n-step windows from the store."""

from typing import NamedTuple

import numpy as np

from trajkit._util.jit import kernel
from trajkit.data._shared import TERMINAL, Columns, columns
from trajkit.replay._links import FRAMES, NEXT
from trajkit.replay._store import Store

_GROUP = 256  # windows whose rows of the tables fit in the fastest cache


class Windows(NamedTuple):
    """B windows: all that the host's tables say about them."""

    slots: np.ndarray  # [B], of their first steps
    frames: np.ndarray  # [2, B, frame_stack]: the pool rows before and after each
    sums: np.ndarray  # float64 [B, K]
    discounts: np.ndarray
    terminals: np.ndarray


def find(store: Store, ids: np.ndarray, n_step: int, discount: float) -> Windows:
    """The windows that start at `ids`."""
    count, rewards = len(ids), store.steps["rewards"].reshape(store.capacity, -1)
    windows = Windows(
        np.empty(count, np.int64),
        np.empty((2, count, store.frame_stack), np.int64),
        np.empty((count, rewards.shape[1])),
        np.empty(count, rewards.dtype),
        np.empty(count, bool),
    )
    n_step = min(n_step, store.capacity)
    _sum_windows(store.links, rewards, store.steps["step_types"], ids, n_step, discount, *windows)
    return windows


def read(store: Store, windows: Windows, weights: np.ndarray) -> dict[str, Columns]:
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
    ids: np.ndarray,
    n_step: int,
    discount: float,
    slots: np.ndarray,
    frames: np.ndarray,
    sums: np.ndarray,
    discounts: np.ndarray,
    terminals: np.ndarray,
) -> None:
    """Follow up to `n_step` steps from each of `ids`, and fill in the fields of Windows.

    A group of windows advances a step at a time, in short loops, so that cache misses overlap.
    """
    capacity, depth = len(links), frames.shape[2]
    last, scales = np.empty(len(ids), np.int64), np.full(len(ids), discount)
    going = np.empty(_GROUP, np.int64)
    for start in range(0, len(ids), _GROUP):
        stop = min(start + _GROUP, len(ids))
        for index in range(start, stop):
            slots[index] = last[index] = ids[index] % capacity
            going[index - start] = index
        for frame in range(depth):
            for index in range(start, stop):
                frames[0, index, frame] = links[slots[index], FRAMES + frame]
        for part in range(rewards.shape[1]):
            for index in range(start, stop):
                sums[index, part] = 0.0 + rewards[slots[index], part]
        n_going = stop - start
        for _ in range(n_step - 1):
            candidates, n_going = n_going, 0
            for index in going[:candidates]:
                following = links[last[index], NEXT]
                if following >= 0:
                    last[index], going[n_going] = following % capacity, index
                    n_going += 1
            if not n_going:
                break
            for index in going[:n_going]:
                for part in range(rewards.shape[1]):
                    sums[index, part] += scales[index] * rewards[last[index], part]
                scales[index] *= discount
        for frame in range(depth):
            for index in range(start, stop):
                frames[1, index, frame] = links[last[index], FRAMES + frame + 1]
        for index in range(start, stop):
            is_last = links[last[index], NEXT] < 0  # which mostly spares a look at its type
            terminals[index] = is_last and step_types[last[index]] == TERMINAL
            discounts[index] = 0.0 if terminals[index] else scales[index]
