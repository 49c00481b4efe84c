"""The store's bookkeeping, as compiled loops over integers.

Steps are numbered from 0 as they arrive. Step `id` lives in slot `id % capacity`, and has been
overwritten once `id < added - capacity`. Row `slot` of the table `links` has the columns below.

An *open* step has no successor yet, and is not an ending. Open steps are found through a hash
table whose chains run through `links` from newer to older. A chain stops at the first overwritten
id, so an abandoned episode needs no cleaning up, and takes no memory beyond its steps.
"""

import numpy as np

from trajkit._util.jit import kernel
from trajkit.data._shared import FIRST, TERMINAL

NONE = -1

# Columns of `links`.
NEXT = 0  # the id of the episode's next step, or NONE
PREVIOUS = 1  # the id of the one before, which may have been overwritten, or NONE
EPISODE = 2  # provenance's episode_id
RESUMES_AT = 3  # the start_step of a fragment that would follow; NONE without provenance
DIGEST = 4  # of an open step's next observation
CHAIN = 5  # the next older id in an open step's bucket
FRAMES = 6  # from here on, pool rows: the step's stack, oldest first, then its next observation

# Rows of a `plan`, which has a column for each trajectory that is being added.
LENGTH = 0
EPISODE_ID = 1
START_STEP = 2  # NONE without provenance
FIRST_DIGEST = 3
LAST_DIGEST = 4
SOURCE = 5  # the id of the open step whose next observation it starts from, or NONE
USES_HISTORY = 6  # whether its earlier frames are to come from the batch's history
PLAN_ROWS = 7

# Entries of `counters`.
ADDED = 0  # steps, ever
TOUCHED = 1  # pool rows that have ever been handed out
N_FREE = 2  # of those, the ones on the stack `free`

# Pool rows that are never handed out.
BLANK = 0  # zeros, for before an episode's start
TRASH = 1  # takes the writes of observations that are not needed
RESERVED = 2

_CLAIMED = -2
_SPREAD = 1_000_003


@kernel
def digest(data: np.ndarray, digests: np.ndarray) -> None:
    """Mix each row of the uint8 `data` into its entry of the int64 `digests`."""
    u = np.uint64
    width = data.shape[1]
    for index in range(len(data)):
        row, state = data[index], u(digests[index])
        for start in range(0, width, 8):
            word = u(0)
            if start + 8 <= width:  # a fixed count, so that this compiles to one load
                for byte in range(8):
                    word |= u(row[u(start) + u(byte)]) << u(8 * byte)
            else:
                for byte in range(width - start):
                    word |= u(row[start + byte]) << u(8 * byte)
            # SplitMix64's finaliser. One multiplication would let changes of sign cancel.
            state = (state ^ word) + u(0x9E3779B97F4A7C15)
            state = (state ^ (state >> u(30))) * u(0xBF58476D1CE4E5B9)
            state = (state ^ (state >> u(27))) * u(0x94D049BB133111EB)
            state ^= state >> u(31)
        digests[index] = state


@kernel
def find_sources(
    links: np.ndarray, buckets: np.ndarray, added: int, plan: np.ndarray, step_types: np.ndarray
) -> None:
    """Fill in `plan[SOURCE]`: the newest open step, stored or earlier in the batch, that matches.

    With provenance, a trajectory continues its source, and no other can. Without, the two merely
    share the memory of an observation. `links` is left as it was.
    """
    capacity, count = len(links), plan.shape[1]
    oldest = max(0, added - capacity)
    # A second hash table, of the batch's own open trajectories.
    heads, chain = np.full(count, NONE), np.empty(count, np.int64)
    last_ids, resumes_at = np.empty(count, np.int64), np.empty(count, np.int64)
    row = 0
    for index in range(count):
        episode, start = plan[EPISODE_ID, index], plan[START_STEP, index]
        wanted, source = plan[FIRST_DIGEST, index], NONE
        if step_types[row] != FIRST and start != 0:
            key = wanted + episode * _SPREAD + start
            other = heads[key % count]
            while other != NONE and source == NONE:
                if (
                    plan[LAST_DIGEST, other] == wanted
                    and plan[EPISODE_ID, other] == episode
                    and resumes_at[other] == start
                ):
                    source = last_ids[other]
                    if start != NONE:
                        resumes_at[other] = _CLAIMED
                other = chain[other]
            step = buckets[key % len(buckets)]
            while step >= oldest and source == NONE:
                slot = step % capacity
                if (
                    links[slot, DIGEST] == wanted
                    and links[slot, EPISODE] == episode
                    and links[slot, RESUMES_AT] == start
                    and links[slot, NEXT] == NONE
                ):
                    source = step
                    if start != NONE:
                        links[slot, NEXT] = _CLAIMED
                step = links[slot, CHAIN]
        plan[SOURCE, index] = source
        row += plan[LENGTH, index]
        if step_types[row - 1] < TERMINAL:
            last_ids[index] = added + row - 1
            resumes_at[index] = NONE if start == NONE else start + plan[LENGTH, index]
            bucket = (plan[LAST_DIGEST, index] + episode * _SPREAD + resumes_at[index]) % count
            chain[index], heads[bucket] = heads[bucket], index
    for index in range(count):
        if 0 <= plan[SOURCE, index] < added:
            links[plan[SOURCE, index] % capacity, NEXT] = NONE


@kernel
def append(
    links: np.ndarray,
    buckets: np.ndarray,
    users: np.ndarray,
    free: np.ndarray,
    counters: np.ndarray,
    plan: np.ndarray,
    step_types: np.ndarray,
    targets: np.ndarray,
) -> int:
    """Link in the planned trajectories, drop the oldest steps, and hand out pool rows.

    `users` counts the references to each pool row. `targets` gets the row in which to write each
    of the batch's S observations, N last observations and `N * (frame_stack - 1)` earlier ones.

    Returns how many of the first and last kinds are to be written. If the pool lacks n rows, it
    returns -n and changes nothing.
    """
    capacity, depth = len(links), links.shape[1] - FRAMES - 1
    steps, count, added = len(step_types), plan.shape[1], counters[ADDED]
    oldest, new_oldest = max(0, added - capacity), max(0, added + steps - capacity)
    first_kept = max(0, steps - capacity)

    # Each new step's frames: a pool row, or ~position in `targets`.
    frames = np.empty((steps, depth + 1), np.int64)
    row = 0
    for index in range(count):
        source = plan[SOURCE, index]
        for frame in range(depth):
            if source != NONE and (frame == depth - 1 or plan[START_STEP, index] != NONE):
                if source >= added:
                    frames[row, frame] = frames[source - added, frame + 1]
                else:
                    frames[row, frame] = links[source % capacity, FRAMES + frame + 1]
            elif frame == depth - 1:
                frames[row, frame] = ~row
            elif plan[USES_HISTORY, index]:
                frames[row, frame] = ~(steps + count + index * (depth - 1) + frame)
            else:
                frames[row, frame] = BLANK
        for _ in range(plan[LENGTH, index] - 1):
            frames[row, depth] = ~(row + 1)
            row += 1
            for frame in range(depth):
                frames[row, frame] = frames[row - 1, frame + 1]
        frames[row, depth] = ~(steps + index)
        row += 1

    # Count the new references before dropping the old, so that shared rows survive.
    for position in range(len(targets)):
        targets[position] = TRASH
    needed, n_free = 0, counters[N_FREE]
    for row in range(first_kept, steps):
        for frame in range(depth + 1):
            entry = frames[row, frame]
            if entry >= 0:
                users[entry] += 1
            elif targets[~entry] == TRASH:
                targets[~entry] = NONE
                needed += 1
    for step in range(oldest, min(added, new_oldest)):
        for frame in range(depth + 1):
            entry = links[step % capacity, FRAMES + frame]
            users[entry] -= 1
            if users[entry] == 0 and entry >= RESERVED:
                free[n_free] = entry
                n_free += 1
    lacking = needed - n_free - (len(users) - counters[TOUCHED])
    if lacking > 0:
        for step in range(oldest, min(added, new_oldest)):
            for frame in range(depth + 1):
                users[links[step % capacity, FRAMES + frame]] += 1
        for row in range(first_kept, steps):
            for frame in range(depth + 1):
                if frames[row, frame] >= 0:
                    users[frames[row, frame]] -= 1
        return -lacking

    to_write = 0
    for position in range(len(targets)):
        if targets[position] == NONE:
            to_write += not steps <= position < steps + count
            if n_free:
                n_free -= 1
                targets[position] = free[n_free]
            else:
                targets[position] = counters[TOUCHED]
                counters[TOUCHED] += 1

    step = added
    for index in range(count):
        episode, start = plan[EPISODE_ID, index], plan[START_STEP, index]
        previous = NONE if start == NONE else plan[SOURCE, index]
        for offset in range(plan[LENGTH, index]):
            if step >= new_oldest:
                slot = step % capacity
                if previous >= new_oldest:
                    links[previous % capacity, NEXT] = step
                links[slot, NEXT], links[slot, PREVIOUS] = NONE, previous
                links[slot, EPISODE] = episode
                links[slot, RESUMES_AT] = NONE if start == NONE else start + offset + 1
                for frame in range(depth + 1):
                    entry = frames[step - added, frame]
                    if entry < 0:
                        entry = targets[~entry]
                        users[entry] += 1
                    links[slot, FRAMES + frame] = entry
            previous = step
            step += 1
        if previous >= new_oldest and step_types[previous - added] < TERMINAL:
            slot = previous % capacity
            links[slot, DIGEST] = plan[LAST_DIGEST, index]
            key = links[slot, DIGEST] + episode * _SPREAD + links[slot, RESUMES_AT]
            bucket = key % len(buckets)
            links[slot, CHAIN], buckets[bucket] = buckets[bucket], previous
    counters[ADDED], counters[N_FREE] = step, n_free
    return to_write


@kernel
def reopen(links: np.ndarray, buckets: np.ndarray, ids: np.ndarray, digests: np.ndarray) -> None:
    """Enter open steps, oldest first, in the hash table."""
    for index in range(len(ids)):
        slot = ids[index] % len(links)
        links[slot, DIGEST] = digests[index]
        key = digests[index] + links[slot, EPISODE] * _SPREAD + links[slot, RESUMES_AT]
        bucket = key % len(buckets)
        links[slot, CHAIN], buckets[bucket] = buckets[bucket], ids[index]


@kernel
def sum_windows(
    links: np.ndarray,
    rewards: np.ndarray,
    step_types: np.ndarray,
    slots: np.ndarray,
    n_step: int,
    discount: float,
    frames: np.ndarray,
    sums: np.ndarray,
    discounts: np.ndarray,
    terminals: np.ndarray,
) -> None:
    """Follow up to `n_step` steps from each of B `slots`, and fill the last four arguments.

    `rewards` is `[capacity, K]`, and `sums` is `[B, K]` zeros. `frames` is `[2, B, frame_stack]`:
    the pool rows before and after each window.
    """
    depth = frames.shape[2]
    for index in range(len(slots)):
        slot, scale = slots[index], 1.0
        for frame in range(depth):
            frames[0, index, frame] = links[slot, FRAMES + frame]
        for taken in range(1, n_step + 1):
            for part in range(rewards.shape[1]):
                sums[index, part] += scale * rewards[slot, part]
            scale *= discount
            if taken == n_step or links[slot, NEXT] == NONE:
                break
            slot = links[slot, NEXT] % len(links)
        for frame in range(depth):
            frames[1, index, frame] = links[slot, FRAMES + frame + 1]
        terminals[index] = step_types[slot] == TERMINAL
        discounts[index] = 0.0 if terminals[index] else scale


@kernel
def walk(
    links: np.ndarray,
    oldest: int,
    ids: np.ndarray,
    before: int,
    length: int,
    slots: np.ndarray,
    bounds: np.ndarray,
) -> int:
    """List the runs of up to `before` steps, each of `ids`, and up to `length - 1` more.

    The runs' slots go end to end into `slots`, as far as it has room. `bounds` is `[2, B]`, and
    gets the number of steps before each id and the size of its run. Returns the total size.
    """
    capacity, total = len(links), 0
    for index in range(len(ids)):
        step, lead = ids[index], 0
        while lead < before and links[step % capacity, PREVIOUS] >= oldest:
            step = links[step % capacity, PREVIOUS]
            lead += 1
        size = 0
        while size < lead + length and step != NONE:
            if total + size < len(slots):
                slots[total + size] = step % capacity
            step = links[step % capacity, NEXT]
            size += 1
        bounds[0, index], bounds[1, index] = lead, size
        total += size
    return total
