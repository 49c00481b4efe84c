"""`episode_totals`: what the trajectory that ends an episode carries about all of that episode.

They cover the whole episode, that trajectory included, so they stay true however it is cut or
joined. Each key is an `[N]` column, blank in the rows that carry nothing, and absent if all are.

    rewards        object: the episode's rewards from its first step on, as the bytes of
                   little-endian float64s, or None if unknown
    span           int64 `[N, 2]`: the part of those bytes that is the episode's, or zeros for all.
                   Many episodes then need no object each. Files, pickles and paths never have it.
    later_rewards  float64: the sum of those that came after these, in a very long episode
    success        bool
    task_name      object: the first that a step had; likewise task_id
    score          float64: the sum of the raw rewards of the Atari game that ends here, or NaN
    has_score      bool: where `score` applies
    false_record   bool: where the env's RecordEpisodeStatistics adds up changed rewards
    teams          object: a tuple of dicts, each a team's sums for a game that is over
    unplayed       object: a tuple of dicts, each the pay of an agent that ended without acting

The dicts have `return`, `length`, `terminated`, `success`, `task_name`, `task_id` and `number`,
which tells those of one game apart. They have `team` and `game_id` where those are not the
trajectory's own.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data import _logged as logged
from trajkit.data._nested import InfoMapping
from trajkit.data._record import stored
from trajkit.data._trajectory_columns import Totals, TrajectoryColumns

REWARD = np.dtype("<f8")

_KINDS = {
    **dict.fromkeys(("rewards", *logged.TASK_KEYS, "teams", "unplayed"), "O"),
    **dict.fromkeys(("success", "has_score", "false_record"), "b"),
    **dict.fromkeys(("later_rewards", "score"), "f"),
    "span": "i",
}
_SCORE_KEYS = ("score", "has_score", "false_record")
_SCORE_INFOS = (*logged.RAW_REWARD_KEYS, "episode")

Sources: TypeAlias = dict[str, Mapping[str, object]]
"""The columns that totals come from, under "score" and "others"."""


def check(totals: InfoMapping, rewards: np.ndarray) -> None:
    """Raise ValueError unless checked info columns are the totals of a batch with `rewards`."""
    for key, column in totals.items():
        row_shape = {"later_rewards": rewards.shape[1:], "span": (2,)}.get(key, ())
        fits = isinstance(column, np.ndarray) and column.shape[1:] == row_shape
        if not (fits and np.asarray(column).dtype.kind == _KINDS.get(key)):
            raise ValueError(f"episode_totals[{key!r}] is not a column of a batch's episode_totals")
    for key, needed in (("score", "has_score"), ("span", "rewards")):
        if key in totals and needed not in totals:
            raise ValueError(f"episode_totals has {key}, and so must have {needed}")
    row_bytes = REWARD.itemsize * rewards[0].size
    for cell in totals.get("rewards", ()):
        if cell is not None and not (
            isinstance(cell, bytes) and cell and not len(cell) % row_bytes
        ):
            raise ValueError(
                f"Each of episode_totals['rewards'] must be None, or rows of {row_bytes} bytes, "
                f"but got {cell!r:.60}"
            )


def concatenate(batches: Sequence[TrajectoryColumns]) -> Totals:
    """Those of the batches, end to end."""
    parts = [batch.episode_totals for batch in batches]
    models = {key: column for part in parts for key, column in part.items()}
    return {
        key: np.concatenate(
            [
                part[key] if key in part else columns.zeros(model, len(batch))
                for part, batch in zip(parts, batches)
            ]
        )
        for key, model in models.items()
    }


def put(totals: Totals, count: int, rows: np.ndarray, new: Totals) -> Totals:
    """A copy of the totals of `count` trajectories, with `new` written into `rows`."""
    result = dict(totals)
    for key, values in new.items():
        result[key] = totals[key].copy() if key in totals else columns.zeros(values, count)
        result[key][rows] = values
    return result


def pack_rewards(rewards: np.ndarray, counts: np.ndarray) -> Totals:
    """The totals that hold the flat rewards of episodes with so many steps each."""
    cells = np.empty(len(counts), object)
    cells.fill(rewards.astype(REWARD).tobytes())
    sizes = counts.astype(np.int64) * (REWARD.itemsize * rewards[0].size)
    stops = sizes.cumsum()
    return {"rewards": cells, "span": np.stack([stops - sizes, stops], 1)}


def unpack_rewards(totals: Totals, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The reverse, for rewards of this shape."""
    cells = without_spans(totals)["rewards"]
    rewards = np.frombuffer(b"".join(cells), REWARD).reshape(-1, *shape)
    return rewards, np.fromiter(map(len, cells), np.int64, len(cells)) // rewards[0].nbytes


def without_spans(totals: Totals) -> Totals:
    """The same, with each episode's own bytes alone in its cell."""
    if "span" not in totals:
        return totals
    totals = dict(totals)
    spans, cells = totals.pop("span"), totals["rewards"].copy()
    rows = np.flatnonzero(spans[:, 1])
    for row, (start, stop) in zip(rows.tolist(), spans[rows].tolist()):
        cells[row] = cells[row][start:stop]
    return {**totals, "rewards": cells}


def with_whole_episodes(batch: TrajectoryColumns, rows: np.ndarray) -> Totals:
    """The batch's totals, and those of the whole episodes in `rows`, which are about to be cut."""
    infos = logged.fetch(stored(batch, "env_infos"), logged.STEP_KEYS)
    own = logged.totals_of(infos, batch._starts)
    if "score" in own:
        own["score"], own["has_score"] = game_scores(batch, infos, own["score"]), batch.is_whole
    new = columns.take(own, rows)
    lengths = batch.lengths[rows]
    new |= pack_rewards(batch.rewards[columns.ranges(batch._starts[rows], lengths)], lengths)
    if "later_rewards" in batch.episode_totals:
        new["later_rewards"] = columns.zeros(batch.episode_totals["later_rewards"], len(rows))
    return put(batch.episode_totals, len(batch), rows, new)


def game_scores(batch: TrajectoryColumns, infos: InfoMapping, sums: np.ndarray) -> np.ndarray:
    """`[N]`: each trajectory's `sums` of raw rewards, or the score that it carries.

    Where episodes are single lives, only a sampler knows the game that each belongs to.
    """
    last_rows = batch._stops - 1
    if logged.lost_lives(infos, last_rows, batch.terminals[last_rows]).any():
        sums = np.full(len(batch), np.nan)
    totals = batch.episode_totals
    return np.where(totals["has_score"], totals["score"], sums) if "score" in totals else sums


def sources(rewards: object, env_infos: object, episode_infos: object) -> Sources:
    """The columns that totals come from. The arguments need not have been validated."""
    env_infos, episode_infos = (
        infos if isinstance(infos, Mapping) else {} for infos in (env_infos, episode_infos)
    )
    others = {
        "rewards": rewards,
        "env_infos": logged.select(env_infos, (*logged.STEP_KEYS, "episode")),
        "episode_infos": logged.select(episode_infos, logged.EPISODE_KEYS),
    }
    return {"score": logged.select(env_infos, _SCORE_INFOS), "others": others}


def still_true(totals: Totals, unchanged: Mapping[str, bool]) -> Totals:
    """Without what came from the `sources` that have changed."""
    if unchanged["others"]:
        return totals
    kept = ("unplayed", *_SCORE_KEYS) if unchanged["score"] else ("unplayed",)
    return {key: totals[key] for key in kept if key in totals}
