"""What an env's infos say about each trajectory: its success, score, task and game."""

import numbers
import warnings

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import TERMINAL, InfoMapping, columns, is_mask, mask_key, stored


def fetch_info(batch: TrajectoryBatch, field: str, key: str) -> InfoMapping:
    """One info and its mask, as arrays. The others, which may be large, stay on their device."""
    infos = stored(batch, field)
    return columns.fetch({name: infos[name] for name in (key, mask_key(key)) if name in infos})


def successes(batch: TrajectoryBatch) -> np.ndarray | None:
    """bool `[N]`: whether `success`, or on steps without it `is_success`, is ever true."""
    succeeded = None
    for key in ("is_success", "success"):
        flags, present = _flags(batch, key)
        if flags is not None and present is not None:
            flags = np.where(present, flags, False if succeeded is None else succeeded)
        succeeded = succeeded if flags is None else flags
    return None if succeeded is None else np.logical_or.reduceat(succeeded, batch._starts)


def _flags(batch: TrajectoryBatch, key: str) -> tuple[np.ndarray | None, np.ndarray | None]:
    """bool `[S]`, where an info is non-zero and not NaN, and its mask. Either may be None."""
    values, present = _info(batch, "env_infos", key)
    if values is None:
        return None, None
    if values.dtype.kind not in "biuf":
        kinds = set(map(type, values.tolist())) - {type(None)}
        if not all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds):
            _ignore(key, "a bool or a number", " and ".join(k.__name__ for k in kinds))
            return None, None
        values = values.astype(np.float64)  # None becomes NaN
    return values if values.dtype == bool else (values > 0) | (values < 0), present


def scores(batch: TrajectoryBatch) -> np.ndarray | None:
    """float64 `[N]`: each trajectory's part of its episode's score, or NaN if it has none.

    EnvPool gives each step's unclipped `reward`. Gymnasium's RecordEpisodeStatistics gives the
    whole score, as `episode["r"]`, on the last step.
    """
    last_rows = batch._stops - 1
    found = None
    infos = fetch_info(batch, "env_infos", "episode")
    if isinstance(episode := infos.get("episode"), dict):
        totals = _numbers(episode, "r", last_rows)
        if totals is not None:
            is_final = batch.step_types[last_rows] >= TERMINAL
            if is_mask(present := infos.get(mask_key("episode"))):
                is_final &= present[last_rows]
            found = totals
            found[~is_final] = np.nan
    rewards = _numbers(fetch_info(batch, "env_infos", "reward"), "reward", slice(None))
    if rewards is None or rewards.ndim > 1:
        return found
    _warn_of_lives(batch)
    sums = np.add.reduceat(rewards, batch._starts)
    return sums if found is None or found.ndim > 1 else np.where(np.isnan(sums), found, sums)


def _numbers(infos: InfoMapping, key: str, rows: np.ndarray | slice) -> np.ndarray | None:
    """A float64 copy of an info's `rows`, NaN where it is absent. None if it is anything else."""
    values = infos.get(key)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf" or values.ndim > 2:
        return None
    values = values[rows].astype(np.float64)
    if is_mask(present := infos.get(mask_key(key))):
        values[~present[rows]] = np.nan
    return values[:, 0] if values.shape[1:] == (1,) else values


def _warn_of_lives(batch: TrajectoryBatch) -> None:
    """EnvPool's info `terminated` marks a game's end, even where each life is an episode."""
    last_rows = batch._stops - 1
    game_over = _numbers(fetch_info(batch, "env_infos", "terminated"), "terminated", last_rows)
    if game_over is not None and (game_over[batch.step_types[last_rows] == TERMINAL] == 0).any():
        warnings.warn(
            "Episodes end at each lost life, so AverageScore is the score of a life, not of a "
            "game. For a game's, evaluate with episodic_life=False.",
            stacklevel=2,
        )


def game_ids(batch: TrajectoryBatch) -> np.ndarray | None:
    """`[N]`: the game that each trajectory of a multi-agent sampler's batch is from."""
    infos = fetch_info(batch, "episode_infos", "game_id")
    ids = infos.get("game_id")
    if isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu":
        return None if mask_key("game_id") in infos else ids.astype(np.int64)
    return None


def first_values(batch: TrajectoryBatch, key: str) -> np.ndarray:
    """object `[N]`: an info at the first step that has it, else at the reset, else None."""
    found = np.empty(len(batch), object)
    values, present = _info(batch, "episode_infos", key)
    if values is not None:
        rows = slice(None) if present is None else present
        found[rows] = values[rows]
    values, present = _info(batch, "env_infos", key)
    if values is not None and present is None:
        found[:] = values[batch._starts]
    elif values is not None and present is not None:
        # The extra row stands for "never", and is past every trajectory's end.
        candidates = np.append(np.flatnonzero(present), batch.n_steps)
        first = candidates[np.searchsorted(candidates, batch._starts)]
        inside = first < batch._stops
        found[inside] = values[first[inside]]
    return found


def _info(
    batch: TrajectoryBatch, field: str, key: str
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """An info that has one value a row, and its mask. Either may be None."""
    infos = fetch_info(batch, field, key)
    values = infos.get(key)
    if values is None:
        return None, None
    if not isinstance(values, np.ndarray) or values.size != len(values):
        _ignore(key, "a single value", f"the shape {columns.describe(values)}")
        return None, None
    mask = infos.get(mask_key(key))
    return values.reshape(-1), mask if is_mask(mask) else None


def _ignore(key: str, expected: str, found: str) -> None:
    # Not an error: the env may mean something else by this key, and the rest is still of use.
    warnings.warn(
        f"The info {key!r} is left out of the statistics: expected {expected}, but got {found}",
        stacklevel=2,
    )
