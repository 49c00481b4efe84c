"""Reducing a batch to a few figures for each trajectory."""

from __future__ import annotations

import dataclasses
import numbers
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from trajkit._util.arguments import check_fraction
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    TERMINAL,
    BatchIndex,
    InfoMapping,
    check_batches,
    columns,
    is_mask,
    mask_key,
)

NameMap: TypeAlias = Mapping[Any, str]
"""From task id to name."""

UNNAMED_TASK = "__unnamed_task__"

# Steps reduced at a time. Temporaries of this size stay in the cache.
_BLOCK = 2**15


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EpisodeStatistics:
    """Figures for N episodes, as `EpisodeTracker` gives them. N is `len()`, and may be 0.

    The arrays are read-only. Index it by int, slice, mask or index array to choose episodes.

    Attributes:
        discount: The discount in `discounted_returns`.
        returns: float64 `[N]`, or `[N, K]` for vector rewards: the sums of the rewards.
        discounted_returns: Likewise, discounted from each episode's first step.
        lengths: `[N]` steps.
        terminated: bool `[N]`: whether the episode ended TERMINAL.
        successes: bool `[N]`: whether the info `success` was true on any step. None if the env
            has never reported it.
        task_names: object `[N]`: the info `task_name`, or None.
        task_ids: object `[N]`: the info `task_id`, or None.
        episode_ids: `[N]`, from the batch's provenance; -1 without one.
        lanes: `[N]`, likewise.
    """

    discount: float
    returns: np.ndarray
    discounted_returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    successes: np.ndarray | None
    task_names: np.ndarray
    task_ids: np.ndarray
    episode_ids: np.ndarray
    lanes: np.ndarray

    def __post_init__(self) -> None:
        columns.freeze(self._arrays())

    @classmethod
    def concatenate(cls, *parts: EpisodeStatistics) -> EpisodeStatistics:
        """The episodes of several updates, end to end. Their discounts must be the same."""
        check_batches(EpisodeStatistics, parts)
        if len(discounts := {part.discount for part in parts}) > 1:
            raise ValueError(f"Cannot join statistics with the discounts {sorted(discounts)}")
        filled = [part for part in parts if len(part)] or parts[-1:]
        arrays: dict[str, Any] = {
            name: columns.concatenate([getattr(part, name) for part in filled], name)
            for name in _ARRAYS
            if name != "successes"
        }
        arrays["successes"] = None
        if any(part.successes is not None for part in parts):
            arrays["successes"] = np.concatenate(
                [np.zeros(len(p), bool) if p.successes is None else p.successes for p in parts]
            )
        return cls(parts[0].discount, **arrays)

    @classmethod
    def _empty(cls, discount: float) -> EpisodeStatistics:
        sums, counts, tasks = np.zeros(0), np.zeros(0, np.int64), np.empty(0, object)
        flags = np.zeros(0, bool)
        return cls(discount, sums, sums, counts, flags, None, tasks, tasks, counts, counts)

    def _arrays(self) -> dict[str, np.ndarray | None]:
        return {name: getattr(self, name) for name in _ARRAYS}

    def tasks(self, name_map: NameMap | None = None) -> list[str]:
        """Each episode's task, as `log_multitask_performance` names it."""
        name_map = check_name_map(name_map)
        pairs = list(zip(self.task_names.tolist(), self.task_ids.tolist()))
        labels = {pair: _task_label(*pair, name_map) for pair in dict.fromkeys(pairs)}
        return list(map(labels.__getitem__, pairs))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: BatchIndex) -> EpisodeStatistics:
        chosen = np.arange(len(self))[index].reshape(-1)
        arrays: dict[str, Any] = {
            name: None if array is None else array[chosen] for name, array in self._arrays().items()
        }
        return EpisodeStatistics(self.discount, **arrays)

    def __reduce__(self) -> tuple[object, ...]:
        return EpisodeStatistics, (self.discount, *self._arrays().values())

    def __repr__(self) -> str:
        return f"EpisodeStatistics({len(self)} episodes, {self.lengths.sum()} steps)"


_ARRAYS = [field.name for field in dataclasses.fields(EpisodeStatistics)[1:]]


def check_discount(discount: object) -> float:
    return check_fraction("discount", discount)


def check_name_map(name_map: object) -> NameMap:
    if name_map is None:
        return {}
    if not isinstance(name_map, Mapping):
        raise TypeError(
            f"name_map must map task ids to names, but got a {type(name_map).__name__}. For a "
            "list of names, give dict(enumerate(names))."
        )
    return name_map


def measure(batch: TrajectoryBatch, discount: float, *, with_tasks: bool) -> EpisodeStatistics:
    """The statistics of each trajectory, as if it were a whole episode."""
    returns, discounted_returns = _sum_rewards(batch, discount)
    provenance = batch.provenance or dict.fromkeys(("episode_id", "lane"), np.full(len(batch), -1))
    no_tasks = np.empty(len(batch), object)
    return EpisodeStatistics(
        discount=discount,
        returns=returns,
        discounted_returns=discounted_returns,
        lengths=batch.lengths.astype(np.int64),
        terminated=batch.step_types[batch._stops - 1] == TERMINAL,
        successes=_successes(batch),
        task_names=_first_values(batch, "task_name") if with_tasks else no_tasks,
        task_ids=_first_values(batch, "task_id") if with_tasks else no_tasks,
        episode_ids=provenance["episode_id"].astype(np.int64),
        lanes=provenance["lane"].astype(np.int64),
    )


def _sum_rewards(batch: TrajectoryBatch, discount: float) -> tuple[np.ndarray, np.ndarray]:
    """Each trajectory's plain and discounted sum, in float64."""
    starts, stops, lengths = batch._starts, batch._stops, batch.lengths
    powers = discount ** np.arange(int(lengths.max()), dtype=np.float64)
    powers = powers.reshape(-1, *[1] * (batch.rewards.ndim - 1))
    plain, discounted = np.empty((2, len(batch), *batch.rewards.shape[1:]))
    edges = [0, *(np.flatnonzero(np.diff(starts // _BLOCK)) + 1).tolist(), len(batch)]
    for block in map(slice, edges, edges[1:]):
        first_row = starts[block.start]
        rewards = batch.rewards[first_row : stops[block.stop - 1]].astype(np.float64)
        offsets = starts[block] - first_row
        plain[block] = np.add.reduceat(rewards, offsets)
        rewards *= powers.take(columns.ranges(np.zeros_like(offsets), lengths[block]), 0)
        discounted[block] = np.add.reduceat(rewards, offsets)
    return plain, discounted


def _successes(batch: TrajectoryBatch) -> np.ndarray | None:
    """bool `[N]`: whether `success` is present, non-zero and not NaN on any step."""
    values, present = _info(batch.env_infos, "success")
    if values is None:
        return None
    if values.dtype.kind not in "biuf":
        kinds = set(map(type, values.tolist())) - {type(None)}
        if not all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds):
            _ignore("success", "a bool or a number", " and ".join(k.__name__ for k in kinds))
            return None
        values = values.astype(np.float64)  # None becomes NaN
    succeeded = values if values.dtype == bool else (values > 0) | (values < 0)
    if present is not None:
        succeeded = succeeded & present
    return np.logical_or.reduceat(succeeded, batch._starts)


def _first_values(batch: TrajectoryBatch, key: str) -> np.ndarray:
    """object `[N]`: an info at the first step that has it, else at the reset, else None."""
    found = np.empty(len(batch), object)
    values, present = _info(batch.episode_infos, key)
    if values is not None:
        rows = slice(None) if present is None else present
        found[rows] = values[rows]
    values, present = _info(batch.env_infos, key)
    if values is not None and present is None:
        found[:] = values[batch._starts]
    elif values is not None and present is not None:
        # The extra row stands for "never", and is past every trajectory's end.
        candidates = np.append(np.flatnonzero(present), batch.n_steps)
        first = candidates[np.searchsorted(candidates, batch._starts)]
        inside = first < batch._stops
        found[inside] = values[first[inside]]
    return found


def _info(infos: InfoMapping, key: str) -> tuple[np.ndarray | None, np.ndarray | None]:
    """An info that has one value a row, and its mask. Either may be None."""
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


def _task_label(name: object, task_id: Hashable, name_map: NameMap) -> str:
    if name is not None and (text := as_text(name)):
        return text
    if task_id is None or task_id != task_id:
        return UNNAMED_TASK
    if task_id in name_map:
        return as_text(name_map[task_id])
    # An id is a float where its column was promoted.
    if isinstance(task_id, float) and task_id.is_integer():
        task_id = int(task_id)
    return f"Task #{as_text(task_id)}"


def as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
