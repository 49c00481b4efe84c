"""EpisodeStatistics."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from trajkit._state import State, Stateful
from trajkit.data._shared import (
    BatchIndex,
    InfoColumns,
    check_batches,
    columns,
    concatenate_infos,
    logged,
)

NameMap: TypeAlias = Mapping[Any, str]
"""From task id to name."""

UNNAMED_TASK = "__unnamed_task__"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class EpisodeStatistics(Stateful):
    """Statistics of N episodes, as `EpisodeTracker` gives them. N is `len()`, and may be 0.

    The arrays are read-only. Index it by int, slice, mask or index array to choose episodes.

    Attributes:
        discount: The discount in `discounted_returns`.
        returns: float64 `[N]`, or `[N, K]` for vector rewards: the sums of the rewards, with any
            pay before an agent's first turn.
        discounted_returns: Likewise, discounted from each episode's first step.
        lengths: `[N]` steps.
        terminated: bool `[N]`: whether the episode ended TERMINAL.
        successes: bool `[N]`: whether the info `success` or `is_success` was true on any step.
            None if the env has never reported either.
        task_names: object `[N]`: the info `task_name`, or None.
        task_ids: object `[N]`: the info `task_id`, or None.
        episode_ids: `[N]`, from the batch's provenance; -1 without one.
        lanes: `[N]`, likewise.
        scores: float64 `[N]`: the returns before any clipping or scaling, from the infos; NaN for
            an episode that has none. None if the env has never reported one.
        stream_ids: `[N]`, from the batch's provenance, or None.
        game_ids: `[N]`: the game that each was played in. None for single-agent data.
        games: Statistics with an entry for each finished game, in which this agent's or team's
            episodes are summed. Indexing keeps the games of the chosen episodes. None for
            single-agent data.
        episode_infos: A dict of `[N, ...]` columns from the env's resets, as in a batch.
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
    scores: np.ndarray | None = None
    stream_ids: np.ndarray | None = None
    game_ids: np.ndarray | None = None
    games: EpisodeStatistics | None = None
    episode_infos: InfoColumns = dataclasses.field(default_factory=dict)

    _STORED = (
        *("discount", "returns", "discounted_returns", "lengths", "terminated", "successes"),
        *("task_names", "task_ids", "episode_ids", "lanes", "scores", "stream_ids", "game_ids"),
        *("games", "episode_infos"),
    )

    def __post_init__(self) -> None:
        columns.freeze(self._arrays())
        object.__setattr__(self, "episode_infos", columns.freeze(self.episode_infos))

    @classmethod
    def concatenate(cls, *parts: EpisodeStatistics) -> EpisodeStatistics:
        """Join the episodes of several updates. Their discounts must be the same."""
        check_batches(EpisodeStatistics, parts)
        if len(discounts := {part.discount for part in parts}) > 1:
            raise ValueError(f"Cannot join statistics with the discounts {sorted(discounts)}")
        filled = [part for part in parts if len(part)] or parts[-1:]
        arrays: dict[str, Any] = {
            name: _join_optional(name, parts)
            if name in _BLANKS
            else columns.concatenate([getattr(part, name) for part in filled], name)
            for name in _ARRAYS
        }
        arrays["episode_infos"] = concatenate_infos(
            [part.episode_infos for part in filled], list(map(len, filled))
        )
        games = [part.games for part in parts if part.games is not None]
        return cls(parts[0].discount, **arrays, games=cls.concatenate(*games) if games else None)

    @classmethod
    def _empty(cls, discount: float) -> EpisodeStatistics:
        sums, counts, tasks = np.zeros(0), np.zeros(0, np.int64), np.empty(0, object)
        flags = np.zeros(0, bool)
        return cls(discount, sums, sums, counts, flags, None, tasks, tasks, counts, counts)

    def _arrays(self) -> dict[str, np.ndarray | None]:
        return {name: getattr(self, name) for name in _ARRAYS}

    def _with(self, **fields: object) -> EpisodeStatistics:
        return dataclasses.replace(self, **fields)  # type: ignore[arg-type]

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
        part = EpisodeStatistics(
            self.discount, **arrays, episode_infos=columns.take(self.episode_infos, chosen)
        )
        if self.games is None:
            return part
        return dataclasses.replace(part, games=self.games[in_games(self.games, game_keys(part))])

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        EpisodeStatistics.__post_init__(self)

    def __repr__(self) -> str:
        return f"EpisodeStatistics({len(self)} episodes, {self.lengths.sum()} steps)"


_ARRAYS = [field.name for field in dataclasses.fields(EpisodeStatistics)[1:-2]]
# The arrays that may be None, and what stands for them beside episodes that have them.
_BLANKS = {"successes": False, "scores": np.nan, "stream_ids": -1, "game_ids": -1}

GameKey: TypeAlias = tuple[int, int]
"""A game's stream and id."""


def _join_optional(name: str, parts: Sequence[EpisodeStatistics]) -> np.ndarray | None:
    arrays = [getattr(part, name) for part in parts]
    model = next((array for array in arrays if array is not None), None)
    if model is None:
        return None
    filled = [
        np.full((len(part), *model.shape[1:]), _BLANKS[name]) if array is None else array
        for part, array in zip(parts, arrays)
    ]
    return columns.concatenate(filled, name)


def streams_of(episodes: EpisodeStatistics) -> np.ndarray:
    """`stream_ids`, with -1 for data that has none."""
    return np.full(len(episodes), -1) if episodes.stream_ids is None else episodes.stream_ids


def game_keys(episodes: EpisodeStatistics) -> list[GameKey]:
    ids = np.full(len(episodes), -1) if episodes.game_ids is None else episodes.game_ids
    return list(zip(streams_of(episodes).tolist(), ids.tolist()))


def in_games(episodes: EpisodeStatistics, games: Iterable[GameKey]) -> np.ndarray:
    """bool `[N]`: the episodes that were played in one of `games`."""
    return np.fromiter(map(set(games).__contains__, game_keys(episodes)), bool, len(episodes))


def merge(episodes: EpisodeStatistics, groups: np.ndarray) -> EpisodeStatistics:
    """One entry for each value of `groups`, ascending: its episodes' sums, the first's labels."""
    if not len(episodes):
        return episodes
    order = np.argsort(groups, kind="stable")
    cuts = np.flatnonzero(np.concatenate([[True], np.diff(groups[order]) != 0]))

    def total(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[order], cuts, dtype=values.dtype)  # for bools, "any"

    def total_known(values: np.ndarray) -> np.ndarray:
        is_known = ~np.isnan(values)
        return np.where(total(is_known), total(np.where(is_known, values, 0)), np.nan)

    def first_known(values: np.ndarray) -> np.ndarray:
        return logged.first_in(values[order], logged.is_given(values)[order], cuts)

    return dataclasses.replace(
        episodes[order[cuts]],
        returns=total(episodes.returns),
        discounted_returns=total(episodes.discounted_returns),
        lengths=total(episodes.lengths),
        terminated=total(episodes.terminated),
        successes=None if episodes.successes is None else total(episodes.successes),
        scores=None if episodes.scores is None else total_known(episodes.scores),
        task_names=first_known(episodes.task_names),
        task_ids=first_known(episodes.task_ids),
    )


def check_name_map(name_map: object) -> NameMap:
    if name_map is None:
        return {}
    if not isinstance(name_map, Mapping):
        raise TypeError(
            f"name_map must map task ids to names, but got a {type(name_map).__name__}. For a "
            "list of names, give dict(enumerate(names))."
        )
    return name_map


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
