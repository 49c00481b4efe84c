"""Recording a batch's performance in `dowel.tabular`."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeAlias, overload

import numpy as np

from trajkit._util.arguments import check_fraction
from trajkit._util.imports import import_dowel
from trajkit._util.locks import Lock
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import logged
from trajkit.performance._episode_tracker import Agent
from trajkit.performance._game_sums import LONE, with_games, with_unplayed
from trajkit.performance._measure import ended_episodes
from trajkit.performance._statistics import (
    EpisodeStatistics,
    GameKey,
    NameMap,
    as_text,
    check_name_map,
    game_keys,
)

Episodes: TypeAlias = TrajectoryBatch | EpisodeStatistics
Returns: TypeAlias = list[float] | list[list[float]]
"""Each episode's return, which is a list for vector rewards."""

_POOLED, _BY_TASK = "Average", "TaskAverage"
_COUNTS = ("NumTrajs", "NumGames")

TABLE_LOCK = Lock()
"""Held while `dowel.tabular`, which all threads share, is filled or written."""

_watchers: list[Callable[[dict[str, object]], None]] = []  # one for each open `log_to` block


@overload
def log_performance(itr: int, batch: Episodes, discount: float, prefix: str = ...) -> Returns: ...
@overload
def log_performance(
    itr: int, batch: Mapping[Agent, Episodes], discount: float, prefix: str = ...
) -> dict[Agent, Returns]: ...
def log_performance(itr: int, batch: object, discount: float, prefix: str = "Evaluation") -> object:
    """Record in `dowel.tabular`, under `prefix/`, the episodes that ended in a batch, each whole.

    An episode's steps in earlier batches count too, and no state is kept between calls. If none
    ended, NumTrajs is 0 and the rest NaN. A trajectory without provenance is logged as it is.

    The keys are Iteration, NumTrajs, AverageDiscountedReturn, AverageReturn, StdReturn (of the
    population), MaxReturn, MinReturn, TerminationRate and AverageLength. Vector rewards give
    `AverageReturn_0`, `AverageReturn_1` and so on. The infos `success` or `is_success` add
    SuccessRate, and Gymnasium's `episode` or EnvPool's `reward` add AverageScore. A multi-agent
    sampler's batches add NumGames and AverageTeamReturn, and those of `trajkit.text.rollouts` add
    AverageReplyTokens, CutReplyRate and FailureRate.

    A game is logged with the batch in which it ends, or else with the next in which an agent's
    episode does. An agent or team may then be reported that the mapping has no key for.

    Args:
        itr: Recorded as Iteration.
        batch: A TrajectoryBatch, or what `EpisodeTracker.update` or `gather_episodes` returned. A
            mapping from agent name to either is logged under `prefix/name/`.
        discount: From 0 to 1.
        prefix: Goes after any `tabular.prefix` in force. With "", the keys are bare.

    Returns:
        Each episode's undiscounted return (a list, for vector rewards), in batch order. For a
        mapping, a dict of such lists.

    Raises:
        ValueError: An episode's earlier steps are unknown. Or, within `log_to`, this `itr` and
            `prefix` were logged already, and that row has not been written.
    """
    measured = by_agent(batch, discount, with_tasks=False)
    row = _count_games(prefix, measured)
    for agent, episodes in measured.items():
        row |= _cells(itr, [_join(prefix, agent)], _summarise_all(episodes))
    _record(row)
    returns = {agent: episodes.returns.tolist() for agent, episodes in measured.items()}
    return returns if isinstance(batch, Mapping) else returns[LONE]


@overload
def log_multitask_performance(
    itr: int, batch: Episodes, discount: float, name_map: NameMap | None = ...
) -> Returns: ...
@overload
def log_multitask_performance(
    itr: int,
    batch: Mapping[Agent, Episodes],
    discount: float,
    name_map: NameMap | None = ...,
) -> dict[Agent, Returns]: ...
def log_multitask_performance(
    itr: int, batch: object, discount: float, name_map: NameMap | None = None
) -> object:
    """Record what `log_performance` does for each task, under the task's name.

    An episode's task is its info `task_name`, else its `task_id` through `name_map` (unmapped:
    `Task #id`), else `__unnamed_task__`. Each is read at the first step that has it, else from
    `episode_infos`. `Average/` pools all episodes. `TaskAverage/` has the mean of each key
    over the tasks with episodes, and their total NumTrajs.

    Args:
        itr: Recorded as Iteration.
        batch: As for `log_performance`. Agents are logged under `name/task/`.
        discount: From 0 to 1.
        name_map: From task id to name. A task in it without episodes gets NumTrajs 0 and NaN.

    Returns:
        What `log_performance` returns.
    """
    name_map = check_name_map(name_map)
    measured = by_agent(batch, discount, with_tasks=True)
    row = _count_games("", measured)
    for agent, episodes in measured.items():
        names, table = _summarise_by_task(episodes, name_map)
        row |= _cells(itr, [_join(agent, name) for name in names], table)
        row |= _cells(itr, [_join(agent, _POOLED)], _summarise_all(episodes))
        row |= _cells(itr, [_join(agent, _BY_TASK)], _average_over_tasks(table))
    _record(row)
    returns = {agent: episodes.returns.tolist() for agent, episodes in measured.items()}
    return returns if isinstance(batch, Mapping) else returns[LONE]


def by_agent(
    batch: object, discount: float, *, with_tasks: bool
) -> dict[Hashable, EpisodeStatistics]:
    """Checked statistics for each agent, or for the one agent LONE."""
    discount = check_fraction("discount", discount)
    measured, batches = {}, {}
    for agent, episodes in (batch if isinstance(batch, Mapping) else {LONE: batch}).items():
        if isinstance(episodes, TrajectoryBatch):
            batches[agent] = episodes
            episodes = ended_episodes(episodes, discount, with_tasks=with_tasks)
        elif not isinstance(episodes, EpisodeStatistics):
            where = f" under the key {agent!r}" if isinstance(batch, Mapping) else ""
            raise TypeError(
                "batch must be a TrajectoryBatch, an EpisodeStatistics, or a "
                f"mapping from agent name to either, but got a {type(episodes).__name__}{where}. "
                "For path dicts, use TrajectoryBatch.from_trajectory_list."
            )
        elif episodes.discount != discount:
            raise ValueError(
                f"discount is {discount}, but these episodes were tracked with "
                f"{episodes.discount}. Give the log the one that the EpisodeTracker or "
                "gather_episodes got."
            )
        measured[agent] = episodes
    ended = with_unplayed({agent: measured[agent] for agent in batches}, batches, discount)
    return measured | with_games(ended, batches, discount)


def _summarise_by_task(
    episodes: EpisodeStatistics, name_map: NameMap
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The tasks' names, `name_map`'s first, and each figure for each of them."""
    tasks = {own: own.tasks(name_map) for own in (episodes, episodes.games) if own is not None}
    found = sorted(set().union(*tasks.values()))
    names = list(dict.fromkeys([*map(as_text, name_map.values()), *found]))
    if taken := {_POOLED, _BY_TASK}.intersection(names):
        raise ValueError(
            f"A task is named {min(taken)!r}, which is where the averages go. Rename the task."
        )
    index = {name: position for position, name in enumerate(names)}

    def group(own: EpisodeStatistics) -> np.ndarray:
        return np.fromiter(map(index.__getitem__, tasks[own]), np.intp, len(own))

    return names, _summarise_with_games(episodes, group, len(names))


def _count_games(prefix: str, measured: Mapping[Hashable, EpisodeStatistics]) -> dict[str, object]:
    """The number of games that any of the agents played in."""
    games = [episodes.games for episodes in measured.values() if episodes.games is not None]
    if not games or LONE in measured:
        return {}
    counts = collections.Counter[GameKey]()  # samplers with one seed repeat a key
    for own in games:
        counts |= collections.Counter(game_keys(own))
    return {_join(prefix, "NumGames"): counts.total()}


def _summarise_all(episodes: EpisodeStatistics) -> dict[str, np.ndarray]:
    return _summarise_with_games(episodes, lambda own: np.zeros(len(own), np.intp), 1)


def _summarise_with_games(
    episodes: EpisodeStatistics, group: Callable[[EpisodeStatistics], np.ndarray], n_groups: int
) -> dict[str, np.ndarray]:
    table = _summarise(episodes, group(episodes), n_groups)
    if episodes.games is not None:
        by_game = _summarise(episodes.games, group(episodes.games), n_groups)
        table["NumGames"] = by_game["NumTrajs"]
        for key in filter(lambda key: key.startswith("AverageReturn"), by_game):
            table[key.replace("Return", "TeamReturn")] = by_game[key]
    return table


def _summarise(
    episodes: EpisodeStatistics, groups: np.ndarray, n_groups: int
) -> dict[str, np.ndarray]:
    """Each logged figure as `[n_groups]`, NaN for an empty group. Episode i is in `groups[i]`."""
    counts = np.bincount(groups, minlength=n_groups)
    filled = counts > 0
    order = np.argsort(groups, kind="stable")
    starts = (np.cumsum(counts) - counts)[filled]

    def reduce(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """`[K, n_groups]` from `[N, K]`, or `[n_groups]` from `[N]`."""
        reduced = np.full((n_groups, *values.shape[1:]), np.nan)
        reduced[filled] = operation.reduceat(values[order], starts, dtype=np.float64)
        return reduced.T

    def mean(values: np.ndarray) -> np.ndarray:
        return reduce(np.add, values) / counts

    average_return = mean(episodes.returns)
    figures = {
        "NumTrajs": counts,
        "AverageDiscountedReturn": mean(episodes.discounted_returns),
        "AverageReturn": average_return,
        "StdReturn": np.sqrt(mean((episodes.returns - average_return.T[groups]) ** 2)),
        "MaxReturn": reduce(np.maximum, episodes.returns),
        "MinReturn": reduce(np.minimum, episodes.returns),
        "TerminationRate": mean(episodes.terminated),
        "AverageLength": mean(episodes.lengths),
    }
    if episodes.successes is not None:
        figures["SuccessRate"] = mean(episodes.successes)
    if episodes.scores is not None:
        is_known = ~np.isnan(episodes.scores)
        n_known = reduce(np.add, is_known)
        totals = reduce(np.add, np.where(is_known, episodes.scores, 0))
        figures["AverageScore"] = totals / np.where(n_known > 0, n_known, np.nan)
    figures |= _reply_figures(episodes, functools.partial(reduce, np.add))
    table = {}
    for key, figure in figures.items():
        if figure.ndim == 1:
            table[key] = figure
        else:
            table.update({f"{key}_{component}": row for component, row in enumerate(figure)})
    return table


def _reply_figures(
    episodes: EpisodeStatistics, total: Callable[[np.ndarray], np.ndarray]
) -> dict[str, np.ndarray]:
    """Those of language agents' episodes alone. `total` sums an `[N]` column for each group."""
    found = [logged.numbers_in(episodes.episode_infos, key) for key in logged.REPLY_KEYS]
    counts = [column for column in found if column is not None and column.ndim == 1]
    if len(counts) < len(found):
        return {}
    n_tokens, n_cut, n_failed, group_size = counts

    def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        part, whole = (total(np.where(np.isnan(n_tokens), 0, own)) for own in (part, whole))
        return part / np.where(whole > 0, whole, np.nan)

    lost = n_failed / (group_size - n_failed)  # each episode's share of its group's failures
    return {
        "AverageReplyTokens": ratio(n_tokens, episodes.lengths),
        "CutReplyRate": ratio(n_cut, episodes.lengths),
        "FailureRate": ratio(lost, lost + 1),
    }


def _average_over_tasks(table: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    def mean(figure: np.ndarray) -> np.ndarray:
        known = figure[~np.isnan(figure)]
        return known.mean(keepdims=True) if len(known) else np.full(1, np.nan)

    return {
        key: figure.sum(keepdims=True) if key in _COUNTS else mean(figure)
        for key, figure in table.items()
    }


def _join(*parts: Hashable) -> str:
    return "/".join(str(part) for part in parts if part is not LONE and part != "")


def _cells(itr: int, prefixes: list[str], table: dict[str, np.ndarray]) -> dict[str, object]:
    """Position i of each figure, under `prefixes[i]`."""
    rows = zip(*[figure.tolist() for figure in table.values()])
    return {
        _join(prefix, key): value
        for prefix, values in zip(prefixes, rows)
        for key, value in [("Iteration", itr), *zip(table, values)]
    }


@contextlib.contextmanager
def watching(watcher: Callable[[dict[str, object]], None]) -> Iterator[None]:
    """Within it, `watcher` gets the figures, by their whole keys, before they go in the table."""
    with TABLE_LOCK:
        _watchers.append(watcher)
    try:
        yield
    finally:
        with TABLE_LOCK:
            _watchers.remove(watcher)


def _record(row: Mapping[str, object]) -> None:
    tabular = import_dowel().tabular
    with TABLE_LOCK:
        for watcher in _watchers:
            watcher({tabular._prefix_str + key: value for key, value in row.items()})
        for key, value in row.items():
            tabular.record(key, value)
