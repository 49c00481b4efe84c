"""`episode_totals`: what the trajectory that ends an episode carries about all of that episode.

They cover the whole episode, that trajectory included, so they stay true however it is cut or
joined. Each key is an `[N]` column, blank in the rows that carry nothing, and absent if all are.

    rewards        object: a flat array of rewards, which many rows may share. None if unknown.
    span           int64 `[N, 2]`: the episode's are `rewards[start:stop]` of that array
    later_rewards  float64: the sum of those that came after these, in a very long episode
    success        bool
    task_name      object: the first that a step had; likewise task_id
    score          float64: the sum of the raw rewards of the Atari game that ends here, or NaN
    has_score      bool: where `score` applies
    false_record   bool: where the env's RecordEpisodeStatistics adds up changed rewards
    teams          object: a tuple of dicts, each a team's sums for a game that is over
    unplayed       object: a tuple of dicts, each the pay of an agent that ended without acting

The dicts have `return`, `length`, `terminated`, `success`, `task_name`, `task_id`, `team_number`
and `number`, which counts a game's unplayed agents. They also have `team`, the team's name, and
`game_id`, where those are not the trajectory's own.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data import _logged as logged
from trajkit.data._immutable import stored
from trajkit.data._nested import InfoMapping
from trajkit.data._trajectory_columns import Totals, TrajectoryColumns

_KINDS = {
    **dict.fromkeys(("rewards", *logged.TASK_KEYS, "teams", "unplayed"), "O"),
    **dict.fromkeys(("success", "has_score", "false_record"), "b"),
    **dict.fromkeys(("later_rewards", "score"), "f"),
    "span": "i",
}
SCORE_KEYS = ("score", "has_score", "false_record")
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
    for first, second in (("score", "has_score"), ("rewards", "span")):
        if (first in totals) != (second in totals):
            raise ValueError(f"episode_totals must have both {first} and {second}, or neither")
    if "rewards" in totals and not _spans_fit(totals, rewards):
        raise ValueError(
            "episode_totals['span'] must choose rows of the arrays in episode_totals['rewards'], "
            f"and a row must have the shape {rewards.shape[1:]}"
        )


def _spans_fit(totals: InfoMapping, rewards: np.ndarray) -> bool:
    cells, spans = np.asarray(totals["rewards"]), np.asarray(totals["span"])
    cells, (starts, stops) = cells[spans.any(1)], spans[spans.any(1)].T
    for block in _distinct(cells):
        is_numeric = isinstance(block, np.ndarray) and block.ndim and block.dtype.kind in "biuf"
        if not is_numeric or block.shape[1:] != rewards.shape[1:]:
            return False
    return bool(((starts >= 0) & (starts < stops) & (stops <= list(map(len, cells)))).all())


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


def with_rewards(block: np.ndarray, spans: np.ndarray) -> Totals:
    """Totals in which row i has the rewards `block[slice(*spans[i])]`, unless that is empty."""
    cells, holder = np.empty(len(spans), object), np.empty((), object)
    holder[()] = columns.freeze(block)
    cells[spans[:, 1] > 0] = holder
    cells.setflags(write=False)  # or a batch would look through its cells
    return {"rewards": cells, "span": spans}


def spans_of(counts: np.ndarray) -> np.ndarray:
    """`[N, 2]`: where so many rows each lie, end to end. Zeros for a count of 0."""
    stops = counts.cumsum(dtype=np.int64)
    return np.stack([stops - counts, stops], 1) * (counts > 0)[:, None]


def flat_rewards(totals: Totals) -> tuple[np.ndarray, np.ndarray]:
    """The episodes' rewards end to end, and `[N]`, how many each has."""
    spans = totals["span"]
    counts = spans[:, 1] - spans[:, 0]
    cells, spans = totals["rewards"][counts > 0], spans[counts > 0]
    if len(blocks := _distinct(cells)) == 1:
        return blocks[0].take(columns.ranges(spans[:, 0], counts[counts > 0]), 0), counts
    pieces = [block[start:stop] for block, (start, stop) in zip(cells, spans.tolist())]
    return np.concatenate(pieces or [np.zeros(0)]), counts


def compacted(totals: Totals) -> Totals:
    """The same, with no rewards but those of these rows, to be stored."""
    if "rewards" not in totals:
        return totals
    block, counts = flat_rewards(totals)
    others = {key: own for key, own in totals.items() if key not in ("rewards", "span")}
    return others | with_rewards(block, spans_of(counts))


def _distinct(cells: np.ndarray) -> list[np.ndarray]:
    return list(dict(zip(map(id, cells), cells)).values())


def with_whole_episodes(batch: TrajectoryColumns, rows: np.ndarray) -> Totals:
    """The batch's totals, and those of the whole episodes in `rows`, which are about to be cut."""
    infos = logged.fetch(stored(batch, "env_infos"), logged.STEP_KEYS)
    own = logged.totals_of(infos, batch._starts)
    if "score" in own:
        own["score"], own["has_score"] = game_scores(batch, infos, own["score"]), batch.is_whole
    new = columns.take(own, rows)
    new |= with_rewards(batch.rewards, np.stack([batch._starts[rows], batch._stops[rows]], 1))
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
        "env_infos": logged.select(env_infos, logged.READ_KEYS),
        "episode_infos": logged.select(episode_infos, logged.EPISODE_KEYS),
    }
    return {"score": logged.select(env_infos, _SCORE_INFOS), "others": others}


def still_true(totals: Totals, unchanged: Mapping[str, bool]) -> Totals:
    """Without what came from the `sources` that have changed."""
    if unchanged["others"]:
        return totals
    kept = ("unplayed", *SCORE_KEYS) if unchanged["score"] else ("unplayed",)
    return {key: totals[key] for key in kept if key in totals}
