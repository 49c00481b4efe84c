"""The store's bookkeeping, as compiled loops over integers.

Steps are numbered from 0 as they arrive. Step `id` lives in slot `id % capacity`, and has been
overwritten once `id < added - capacity`. Row `slot` of the table `links` has the columns below.

An *open* step has no successor yet, and is not an ending. Open steps are found through a hash
table whose chains run through `links` from newer to older. A chain stops at the first overwritten
id, so an abandoned episode needs no cleaning up, and takes no memory beyond its steps.

An ending whose lane is known is in the same table, for the lane's next episode, under a *key*:
a digest of the stream, the lane and the `lane_step` at which that episode must start. A link from
one episode to another is written as `ACROSS - id`, which is negative, so code that stays within an
episode treats it as NONE.
"""

import numpy as np

from trajkit._util.jit import kernel
from trajkit.data._shared import FIRST, TERMINAL

NONE = -1
ACROSS = -2
NO_KEY = 0

# Columns of `links`.
NEXT = 0  # the id of the episode's next step, a link across, or NONE
PREVIOUS = 1  # the id of the one before, which may have been overwritten, likewise
EPISODE = 2  # provenance's episode_id, plus a digest of its stream_id if it has one
RESUMES_AT = 3  # the start_step of a fragment that would follow; NONE without provenance
DIGEST = 4  # of an open step's next observation; an ending's key, or NO_KEY
CHAIN = 5  # the next older id in the bucket
FRAMES = 6  # from here on, pool rows: the step's stack, oldest first, then its next observation

# Rows of a `plan`, which has a column for each trajectory that is being added.
LENGTH = 0
EPISODE_ID = 1
START_STEP = 2  # NONE without provenance
FIRST_DIGEST = 3
LAST_DIGEST = 4
SOURCE = 5  # the id of the open step whose next observation it starts from, or NONE
USES_HISTORY = 6  # how many of its earlier frames, the latest, come from the batch's history
LAST_IS_UNKNOWN = 7  # whether its final observation was lost, and so is to be BLANK
STREAM = 8
LANE = 9
LANE_STEP = 10
FOLLOWS = 11  # 1 + the id of the ending before it in its lane, or 0
END_KEY = 12  # the key of its own ending, or NO_KEY
PLAN_ROWS = 13

# Entries of `counters`.
ADDED = 0  # steps, ever
TOUCHED = 1  # pool rows that have ever been used
N_FREE = 2  # of those, the ones on the stack `free`

# Pool rows that are never allocated.
BLANK = 0  # zeros, for before an episode's start and for a final observation that was lost
TRASH = 1  # takes the writes of observations that are not needed
RESERVED = 2

_CLAIMED = -2
_HASH_FACTOR = 1_000_003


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


@kernel
def find_sources(
    links: np.ndarray,
    buckets: np.ndarray,
    added: int,
    plan: np.ndarray,
    step_types: np.ndarray,
) -> None:
    """Fill in `plan[SOURCE]`: the newest open step, stored or earlier in the batch, that matches.

    With provenance, a trajectory continues its source, and no other can. Without, the two merely
    share the memory of an observation. `links` is left as it was.

    Two matches with provenance mean two samplers with one seed, and neither is taken. This is the
    rule of `data/_continuity.py`, with digests for the observations.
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
            key = wanted + episode * _HASH_FACTOR + start
            other, own, matches, enough = heads[key % count], NONE, 0, 1 + (start != NONE)
            while other != NONE and matches < enough:
                if (
                    plan[LAST_DIGEST, other] == wanted
                    and plan[EPISODE_ID, other] == episode
                    and resumes_at[other] == start
                ):
                    source, own, matches = last_ids[other], other, matches + 1
                other = chain[other]
            step = buckets[key % len(buckets)]
            while step >= oldest and matches < enough:
                slot = step % capacity
                if (
                    links[slot, DIGEST] == wanted
                    and links[slot, EPISODE] == episode
                    and links[slot, RESUMES_AT] == start
                    and links[slot, NEXT] == NONE
                ):
                    source, matches = step, matches + 1
                step = links[slot, CHAIN]
            if matches > 1:
                source = NONE
            elif matches and start != NONE:
                if own != NONE:
                    resumes_at[own] = _CLAIMED
                else:
                    links[source % capacity, NEXT] = _CLAIMED
        plan[SOURCE, index] = source
        row += plan[LENGTH, index]
        if step_types[row - 1] < TERMINAL:
            last_ids[index] = added + row - 1
            resumes_at[index] = NONE if start == NONE else start + plan[LENGTH, index]
            bucket = (plan[LAST_DIGEST, index] + episode * _HASH_FACTOR + resumes_at[index]) % count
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
    """Link in the planned trajectories, drop the oldest steps, and allocate pool rows.

    `users` counts the references to each pool row. `targets` gets the row in which to write each
    of the batch's S observations, N last observations and `N * (frame_stack - 1)` earlier ones.

    Returns how many of the S observations and the earlier ones are to be written. If the pool lacks
    n rows, it returns -n and changes nothing.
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
            elif frame >= depth - 1 - plan[USES_HISTORY, index]:
                frames[row, frame] = ~(steps + count + index * (depth - 1) + frame)
            else:
                frames[row, frame] = BLANK
        for _ in range(plan[LENGTH, index] - 1):
            frames[row, depth] = ~(row + 1)
            row += 1
            for frame in range(depth):
                frames[row, frame] = frames[row - 1, frame + 1]
        frames[row, depth] = BLANK if plan[LAST_IS_UNKNOWN, index] else ~(steps + index)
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
        first, ending = step - plan[LENGTH, index], plan[FOLLOWS, index] - 1
        if ending >= new_oldest:
            links[ending % capacity, NEXT] = ACROSS - first
            links[first % capacity, PREVIOUS] = ACROSS - ending
        if previous >= new_oldest:
            slot = previous % capacity
            if step_types[previous - added] < TERMINAL:
                links[slot, DIGEST] = plan[LAST_DIGEST, index]
                key = links[slot, DIGEST] + episode * _HASH_FACTOR + links[slot, RESUMES_AT]
            else:
                links[slot, DIGEST] = key = plan[END_KEY, index]
                if key == NO_KEY:
                    continue
            bucket = key % len(buckets)
            links[slot, CHAIN], buckets[bucket] = buckets[bucket], previous
    counters[ADDED], counters[N_FREE] = step, n_free
    return to_write


@kernel
def add_single_steps(
    links: np.ndarray,
    buckets: np.ndarray,
    users: np.ndarray,
    free: np.ndarray,
    counters: np.ndarray,
    main: np.ndarray,
    spare: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    step_types: np.ndarray,
    given: bytes,
    count: int,
) -> bool:
    """Do all of an add, for `count` trajectories of one step. If it cannot, nothing has changed.

    `main` to `step_types` are the pool's blocks and the store's columns, as uint8 `[rows, bytes]`.
    `given` has the batch's columns end to end: int64 episode ids, start steps, streams, lanes and
    lane steps; observations; last observations; actions; rewards; and int8 step types.
    """
    data = np.frombuffer(given, np.uint8)
    numbers, kinds = data[: 40 * count].view(np.int64), data[-count:].view(np.int8)
    plan = np.zeros((PLAN_ROWS, count), np.int64)
    for index in range(count):
        if numbers[count + index] < 0:  # built by hand
            return False
        plan[LENGTH, index] = 1
        for column, row in enumerate((EPISODE_ID, START_STEP, STREAM, LANE, LANE_STEP)):
            plan[row, index] = numbers[column * count + index]
    at = 40 * count + 2 * count * main.shape[1]
    observations = data[40 * count : at].reshape(2 * count, main.shape[1])
    digest(observations[:count], plan[FIRST_DIGEST])
    digest(observations[count:], plan[LAST_DIGEST])
    added, targets = counters[ADDED], np.empty(2 * count, np.int64)
    find_endings(links, buckets, added, plan, kinds)
    find_sources(links, buckets, added, plan, kinds)
    if append(links, buckets, users, free, counters, plan, kinds, targets) < 0:
        return False
    for index, target in enumerate(targets):
        if target != TRASH:
            into = main[target] if target < len(main) else spare[target - len(main)]
            for byte, value in enumerate(observations[index]):
                into[byte] = value
    for table in (actions, rewards, step_types):
        for step in range(added, added + count):
            into = table[step % len(table)]
            for byte in range(len(into)):
                into[byte] = data[at + byte]
            at += len(into)
    return True


@kernel
def index_open(
    links: np.ndarray, buckets: np.ndarray, ids: np.ndarray, step_types: np.ndarray
) -> None:
    """Put steps that have no successor into the hash table, oldest first."""
    for step in ids:
        slot = step % len(links)
        key = links[slot, DIGEST]
        if step_types[slot] < TERMINAL:
            key += links[slot, EPISODE] * _HASH_FACTOR + links[slot, RESUMES_AT]
        elif key == NO_KEY:
            continue
        bucket = key % len(buckets)
        links[slot, CHAIN], buckets[bucket] = buckets[bucket], step
