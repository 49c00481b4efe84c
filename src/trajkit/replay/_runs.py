"""Reading runs of consecutive steps from the store: sequences and trajectories."""

import numpy as np

from trajkit._util.jit import kernel
from trajkit.data._shared import FIRST, TERMINAL, Columns, columns
from trajkit.replay._links import ACROSS, BLANK, FRAMES, NEXT, NONE, PREVIOUS, RESUMES_AT
from trajkit.replay._samples import SequenceSample
from trajkit.replay._store import Store

_MAX_DRAWS = 2**16


def sequences(
    store: Store,
    ids: np.ndarray,
    weights: np.ndarray,
    length: int,
    burn_in: int,
    discount: float,
    cross_episodes: bool,
) -> SequenceSample:
    """The runs around `ids`."""
    times = np.arange(burn_in + length)
    run_ids, leads, sizes = _runs(store, ids, burn_in, length, cross_episodes)
    slots, valids = run_ids % store.capacity, times < sizes[:, None]
    links = store.links.take(slots, 0)
    step_ids = np.full(valids.shape, NONE)
    frames = np.full((*valids.shape, store.frame_stack + 1), BLANK)
    step_ids[valids], frames[valids] = run_ids, links[:, FRAMES:]

    real = columns.take(store.steps, slots)
    real["is_first"] = (real["step_types"] == FIRST) | (links[:, RESUMES_AT] == 1)
    padded = columns.zeros(real, valids.size)
    store.place.write(padded, np.flatnonzero(valids), real)
    steps = columns.map_leaves(lambda leaf: leaf.reshape(*valids.shape, *leaf.shape[1:]), padded)
    terminals, dtype = steps.pop("step_types") == TERMINAL, steps["rewards"].dtype
    state = steps["agent_infos"].get("state")
    fields = {
        "prev_actions": None,
        "prev_rewards": None,
        **steps,
        "observations": store.stacks(frames[..., :-1]),
        "next_observations": store.stacks(frames[..., 1:]),
        "terminals": terminals,
        "discounts": np.where(valids & ~terminals, discount, 0).astype(dtype),
        "valids": valids,
        "loss_mask": valids & (times >= leads[:, None]),
        "initial_state": None if state is None else columns.clone(columns.take(state, np.s_[:, 0])),
        "weights": weights.astype(dtype, copy=False),
    }
    return SequenceSample(**store.place.deliver(fields), indices=ids, step_ids=step_ids)


def trajectories(store: Store, count: int, rng: np.random.Generator) -> dict[str, Columns | None]:
    """The fields of a TrajectoryBatch of `count` whole runs, each as likely as any other."""
    # Draw steps, and keep those that start a run. It takes about a draw for each step returned.
    ids, draws = np.empty(0, np.int64), count
    while len(ids) < count:
        draws = max(count, min(4 * draws, _MAX_DRAWS))
        drawn = rng.integers(store.oldest, store.added, draws)
        starts_run = store.links[drawn % store.capacity, PREVIOUS] < store.oldest
        ids = np.concatenate([ids, drawn[starts_run]])
    run_ids, _, lengths = _runs(store, ids[:count], 0, store.capacity, False)
    slots, stops = run_ids % store.capacity, np.cumsum(lengths)
    starts, last_rows = stops - lengths, store.links[slots[stops - 1], -1]
    fields = columns.take(store.steps, slots)
    history: dict[str, Columns] = {}
    if "prev_actions" in fields:
        history["action"] = columns.take(fields.pop("prev_actions"), starts)
        history["reward"] = fields.pop("prev_rewards")[starts]
    if store.frame_stack > 1:
        history["observations"] = store.pool.read(store.links[slots[starts], FRAMES:-2])
    if BLANK in last_rows:
        fields["last_observation_known"] = last_rows != BLANK
    return {
        **fields,
        "observations": store.pool.read(store.links[slots, -2]),
        "last_observations": store.pool.read(last_rows),
        "lengths": lengths,
        "episode_infos": {},
        "last_agent_infos": {},
        "history": history or None,
        "provenance": None,
    }


def _runs(
    store: Store, ids: np.ndarray, before: int, length: int, cross_episodes: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Up to `before` steps before each of `ids`, and up to `length` from it.

    Returns the runs' ids, end to end; how many steps of each are before its id; and how many each
    has in all.
    """
    bounds = np.empty((2, len(ids)), np.int64)
    arguments = (store.links, store.oldest, ids, before, length, cross_episodes)
    run_ids = np.empty(_walk(*arguments, np.empty(0, np.int64), bounds), np.int64)
    _walk(*arguments, run_ids, bounds)
    return run_ids, bounds[0], bounds[1]


@kernel
def _walk(
    links: np.ndarray,
    oldest: int,
    ids: np.ndarray,
    before: int,
    length: int,
    cross_episodes: bool,
    run_ids: np.ndarray,
    bounds: np.ndarray,
) -> int:
    """Fill `run_ids`, as far as it has room, and the `[2, B]` bounds. Returns the total size."""
    capacity, total = len(links), 0

    def neighbour(step: int, column: int) -> int:
        link = links[step % capacity, column]
        return ACROSS - link if cross_episodes and link <= ACROSS else link

    for index in range(len(ids)):
        step, lead = ids[index], 0
        while lead < before and neighbour(step, PREVIOUS) >= oldest:
            step = neighbour(step, PREVIOUS)
            lead += 1
        size = 0
        while size < lead + length and step >= 0:
            if total + size < len(run_ids):
                run_ids[total + size] = step
            step = neighbour(step, NEXT)
            size += 1
        bounds[0, index], bounds[1, index] = lead, size
        total += size
    return total
