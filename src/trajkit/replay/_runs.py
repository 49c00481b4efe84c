"""Reading runs of consecutive steps from the store: sequences and trajectories."""

import numpy as np

from trajkit.data._shared import TERMINAL, Columns, columns
from trajkit.replay._links import BLANK, FRAMES
from trajkit.replay._samples import SequenceSample
from trajkit.replay._store import Store

_MOST_DRAWS = 2**16


def sequences(
    store: Store, ids: np.ndarray, weights: np.ndarray, length: int, burn_in: int, discount: float
) -> SequenceSample:
    """The runs around `ids`."""
    times = np.arange(burn_in + length)
    slots, leads, sizes = store.runs(ids, burn_in, length)
    valids = times < sizes[:, None]
    frames = np.full((*valids.shape, store.frame_stack + 1), BLANK)
    frames[valids] = store.links[slots, FRAMES:]

    def padded(stored: np.ndarray) -> np.ndarray:
        blank = columns.zeros(stored, valids.size).reshape(*valids.shape, *stored.shape[1:])
        blank[valids] = stored.take(slots, 0)
        return blank

    steps = columns.map_leaves(padded, store.steps)
    terminals, dtype = steps["step_types"] == TERMINAL, steps["rewards"].dtype
    state = steps["agent_infos"].get("state")
    return SequenceSample(
        observations=store.stacks(frames[..., :-1]),
        actions=steps["actions"],
        rewards=steps["rewards"],
        next_observations=store.stacks(frames[..., 1:]),
        terminals=terminals,
        discounts=np.where(valids & ~terminals, discount, 0).astype(dtype),
        valids=valids,
        loss_mask=valids & (times >= leads[:, None]),
        initial_state=None
        if state is None
        else columns.map_leaves(lambda leaf: leaf[:, 0].copy(), state),
        prev_actions=steps.get("prev_actions"),
        prev_rewards=steps.get("prev_rewards"),
        weights=weights.astype(dtype, copy=False),
        indices=ids,
        env_infos=steps["env_infos"],
        agent_infos=steps["agent_infos"],
    )


def trajectories(store: Store, count: int, rng: np.random.Generator) -> dict[str, Columns | None]:
    """The fields of a TrajectoryBatch of `count` whole runs, each as likely as any other."""
    # Draw steps, and keep those that start a run. It takes about a draw for each step returned.
    ids, draws = np.empty(0, np.int64), count
    while len(ids) < count:
        draws = max(count, min(4 * draws, _MOST_DRAWS))
        drawn = rng.integers(store.oldest, store.added, draws)
        ids = np.concatenate([ids, drawn[store.starts_run(drawn)]])
    slots, _, lengths = store.runs(ids[:count], 0, store.capacity)
    stops = np.cumsum(lengths)
    starts = stops - lengths
    fields = columns.take(store.steps, slots)
    history: dict[str, Columns] = {}
    if "prev_actions" in fields:
        history["action"] = columns.take(fields.pop("prev_actions"), starts)
        history["reward"] = fields.pop("prev_rewards")[starts]
    if store.frame_stack > 1:
        history["observations"] = store.pool.read(store.links[slots[starts], FRAMES:-2])
    return {
        **fields,
        "observations": store.pool.read(store.links[slots, -2]),
        "last_observations": store.pool.read(store.links[slots[stops - 1], -1]),
        "lengths": lengths,
        "episode_infos": {},
        "last_agent_infos": {},
        "history": history or None,
        "provenance": None,
    }
