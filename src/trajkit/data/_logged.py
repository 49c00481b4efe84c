"""The infos that logs read: success, score, task, game, and pay before an agent's first turn.

The readers take infos as arrays, and `starts`, `[N]`, the first row of each trajectory. An info of
the wrong form is passed over, since an env may mean something else by its key.
"""

import numbers
from collections.abc import Iterator, Sequence

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._infos import is_mask, mask_key
from trajkit.data._nested import InfoColumns, InfoMapping

EARLY_PAY = "reward_before_first_step"
SUCCESS_KEYS = ("is_success", "success")
TASK_KEYS = ("task_name", "task_id")
RAW_REWARD_KEYS = ("reward", "terminated")  # EnvPool's: before clipping, and at a game's end
STEP_KEYS = (*SUCCESS_KEYS, *TASK_KEYS, *RAW_REWARD_KEYS)
"""The env infos for which logs need all of an episode's steps."""

READ_KEYS = (*STEP_KEYS, "episode")
"""All the env infos that logs read."""

REPLY_KEYS = ("n_reply_tokens", "n_cut_replies", "n_failed", "group_size")  # from text.rollouts
EPISODE_KEYS = (*TASK_KEYS, "game_id", "game_over", EARLY_PAY, *REPLY_KEYS)


def select(infos: InfoMapping, keys: Sequence[str]) -> InfoColumns:
    """Those of `keys` that are there, with their masks."""
    names = [name for key in keys if key in infos for name in (key, mask_key(key))]
    return {name: infos[name] for name in names if name in infos}


def fetch(infos: InfoMapping, keys: Sequence[str]) -> InfoColumns:
    """The same as arrays. The other infos, which may be large, stay on their device."""
    return columns.fetch(select(infos, keys))


def totals_of(infos: InfoMapping, starts: np.ndarray) -> dict[str, np.ndarray]:
    """`[N]` each: the `success`, `score`, `task_name` and `task_id` that these env infos give.

    The score is the sum of the info `reward`, or NaN if a step lacks it.
    """
    totals = {key: first_values(infos, key, starts) for key in TASK_KEYS}
    totals["success"] = _successes(infos, starts)
    raw = numbers_in(infos, "reward")
    totals["score"] = None if raw is None or raw.ndim > 1 else np.add.reduceat(raw, starts)
    return {key: column for key, column in totals.items() if column is not None}


def lost_lives(infos: InfoMapping, last_rows: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """bool `[N]`: the trajectories that terminate while their Atari game goes on."""
    game_over = numbers_in(infos, "terminated", last_rows)
    if game_over is None or game_over.ndim > 1:
        return np.zeros(len(last_rows), bool)
    return terminated & (game_over == 0)


def recorded_scores(
    infos: InfoMapping, last_rows: np.ndarray, lengths: np.ndarray
) -> np.ndarray | None:
    """float64 `[N]`: what RecordEpisodeStatistics put in those rows, or NaN.

    A record of fewer steps than its episode's length has missed some, and does not count.
    """
    if not isinstance(records := infos.get("episode"), dict):
        return None
    records = fetch(records, ("r", "l"))
    scores, counted = numbers_in(records, "r", last_rows), numbers_in(records, "l", last_rows)
    if scores is not None and counted is not None and counted.ndim == 1:
        scores[counted < lengths] = np.nan
    if scores is not None and is_mask(present := infos.get(mask_key("episode"))):
        scores[~columns.as_array(present)[last_rows]] = np.nan
    return scores


def early_pay(episode_infos: InfoMapping) -> np.ndarray | None:
    """float64 `[N]`: what each agent earned before its first turn."""
    pay = numbers_in(episode_infos, EARLY_PAY)
    return None if pay is None or pay.ndim > 1 else np.nan_to_num(pay)


def game_ids(episode_infos: InfoMapping) -> np.ndarray | None:
    """`[N]`: the game that each trajectory is from, or -1 if it is from none."""
    ids, present = _one_a_row(episode_infos, "game_id")
    if ids is None or ids.dtype.kind not in "iu":
        return None
    return ids.astype(np.int64) if present is None else np.where(present, ids.astype(np.int64), -1)


def first_values(infos: InfoMapping, key: str, starts: np.ndarray) -> np.ndarray | None:
    """object `[N]`: an info at each trajectory's first row that has it, else None."""
    values, present = _one_a_row(infos, key)
    if values is None:
        return None
    return values[starts].astype(object) if present is None else first_in(values, present, starts)


def first_in(values: np.ndarray, present: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """object `[N]`: from each start up to the next, the first value that is `present`, or None."""
    # The extra row stands for "never", and is past every trajectory's end.
    candidates = np.append(np.flatnonzero(present), len(values))
    first = candidates[np.searchsorted(candidates, starts)]
    inside = first < np.append(starts[1:], len(values))
    found = np.empty(len(starts), object)
    found[inside] = values[first[inside]]
    return found


def with_reset_tasks(
    tasks: dict[str, np.ndarray], episode_infos: InfoMapping
) -> dict[str, np.ndarray]:
    """The `[N]` task names and ids from the steps, with the reset's in place of each None."""
    tasks = dict(tasks)
    for key in filter(episode_infos.__contains__, TASK_KEYS):
        if (at_reset := first_values(episode_infos, key, np.arange(len(tasks[key])))) is not None:
            tasks[key] = first_known(tasks[key], at_reset)
    return tasks


def first_known(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """object `[N]`: `values`, with `others` in place of each None."""
    return np.where(is_given(values), values, others)


def is_given(cells: np.ndarray) -> np.ndarray:
    """bool `[N]`: the cells of an object column that are not None."""
    return np.array([cell is not None for cell in cells.tolist()], bool)


def numbers_in(
    infos: InfoMapping, key: str, rows: np.ndarray | slice = np.s_[:]
) -> np.ndarray | None:
    """A float64 copy of an info's `rows`, NaN where it is absent. None if it is anything else."""
    values = infos.get(key)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf" or values.ndim > 2:
        return None
    values = values[rows].astype(np.float64)
    if is_mask(present := infos.get(mask_key(key))):
        values[~present[rows]] = np.nan
    return values[:, 0] if values.shape[1:] == (1,) else values


def misfits(infos: InfoMapping) -> Iterator[str]:
    """A sentence for each success or task info that the readers pass over."""
    for key in filter(infos.__contains__, (*SUCCESS_KEYS, *TASK_KEYS)):
        values, _ = _one_a_row(infos, key)
        if values is None:
            problem = f"a single value, but got the shape {columns.describe(infos[key])}"
        elif key in SUCCESS_KEYS and (kinds := _kinds_but_numbers(values)):
            problem = f"a bool or a number, but got {' and '.join(kinds)}"
        else:
            continue
        yield f"The info {key!r} is left out of the statistics: expected {problem}"


def _successes(infos: InfoMapping, starts: np.ndarray) -> np.ndarray | None:
    """Whether `success`, or on steps without it `is_success`, is ever non-zero and not NaN."""
    succeeded = None
    for key in SUCCESS_KEYS:
        flags, present = _one_a_row(infos, key)
        if flags is None or _kinds_but_numbers(flags):
            continue
        if flags.dtype != bool:
            flags = flags.astype(np.float64) if flags.dtype == object else flags  # None gives NaN
            flags = (flags > 0) | (flags < 0)
        if present is not None:
            flags = np.where(present, flags, False if succeeded is None else succeeded)
        succeeded = flags
    return None if succeeded is None else np.logical_or.reduceat(succeeded, starts)


def _kinds_but_numbers(values: np.ndarray) -> list[str]:
    if values.dtype.kind in "biuf":
        return []
    kinds = set(map(type, values.tolist())) - {type(None)}
    return sorted(kind.__name__ for kind in kinds if not issubclass(kind, numbers.Real | np.bool_))


def _one_a_row(infos: InfoMapping, key: str) -> tuple[np.ndarray | None, np.ndarray | None]:
    """An info that has one value a row, and its mask. Either may be None."""
    values, mask = infos.get(key), infos.get(mask_key(key))
    if not isinstance(values, np.ndarray) or values.size != len(values):
        return None, None
    return values.reshape(-1), mask if is_mask(mask) else None
