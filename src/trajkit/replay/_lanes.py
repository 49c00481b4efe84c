"""Linking an episode's last step to the first of the next one in its lane. See `_links`."""

import numpy as np

from trajkit._util.jit import kernel
from trajkit.data._shared import TERMINAL
from trajkit.replay._links import (
    CHAIN,
    DIGEST,
    END_KEY,
    EPISODE_ID,
    FOLLOWS,
    LANE,
    LANE_STEP,
    LENGTH,
    NEXT,
    NO_KEY,
    NONE,
    START_STEP,
    STREAM,
)


@kernel
def find_endings(
    links: np.ndarray, buckets: np.ndarray, added: int, plan: np.ndarray, step_types: np.ndarray
) -> None:
    """Fill in `plan[FOLLOWS]` and `plan[END_KEY]`, and mix the streams into `plan[EPISODE_ID]`.

    An episode follows the ending with its key that nothing follows yet, stored or earlier in the
    batch. Two samplers with one seed give equal keys. So where there are two such
    endings, it follows neither.
    """
    u = np.uint64

    def mix(state: np.uint64, word: int) -> np.uint64:
        state = (state ^ u(word)) + u(0x9E3779B97F4A7C15)
        state = (state ^ (state >> u(30))) * u(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> u(27))) * u(0x94D049BB133111EB)
        return state ^ (state >> u(31))

    capacity, count = len(links), plan.shape[1]
    oldest = max(0, added - capacity)
    # A second hash table, of the batch's own endings and of the stored ones that it has taken.
    heads, chain = np.full(count, NONE), np.empty(2 * count, np.int64)
    keys, ids = np.empty(2 * count, np.int64), np.empty(2 * count, np.int64)
    entries = row = 0
    for index in range(count):
        row += plan[LENGTH, index]
        if plan[LANE_STEP, index] < 0:  # it has no stream, and was joined to some that have
            continue
        stream = mix(u(0), plan[STREAM, index])
        lane = mix(stream, plan[LANE, index])
        plan[EPISODE_ID, index] += np.int64(stream)
        if plan[START_STEP, index] == 0 and plan[LANE_STEP, index] > 0:
            key = np.int64(mix(lane, plan[LANE_STEP, index]))
            found, n_found, own_entry, is_taken = NONE, 0, NONE, False
            entry = heads[key % count]
            while entry != NONE:
                if keys[entry] == key and ids[entry] < added:
                    is_taken = True
                elif keys[entry] == key:
                    found, n_found, own_entry = ids[entry], n_found + 1, entry
                entry = chain[entry]
            step = NONE if is_taken else buckets[key % len(buckets)]
            while step >= oldest:
                slot = step % capacity
                if links[slot, DIGEST] == key and links[slot, NEXT] == NONE:
                    found, n_found = step, n_found + 1
                step = links[slot, CHAIN]
            if n_found == 1:
                plan[FOLLOWS, index] = found + 1
                if own_entry != NONE:
                    keys[own_entry] = NO_KEY
                else:
                    keys[entries], ids[entries] = key, found
                    chain[entries], heads[key % count] = heads[key % count], entries
                    entries += 1
        if step_types[row - 1] >= TERMINAL:
            key = np.int64(mix(lane, plan[LANE_STEP, index] + plan[LENGTH, index]))
            plan[END_KEY, index] = keys[entries] = key
            ids[entries] = added + row - 1
            chain[entries], heads[key % count] = heads[key % count], entries
            entries += 1
