"""Where trajectories begin and end in the flat arrays of offline datasets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

import numpy as np

from trajkit.data._shared import MID, TERMINAL, TIMEOUT, Columns, columns

_ROWS_SHOWN = 10
_ENOUGH_TIMEOUTS = 5  # to tell a continuous run from chance
_GIVE_THE_LIMIT = (
    "Nothing in these arrays shows where an episode timed out, so it would run on into the next. "
    "Give the limit, as env_spec's max_episode_length or --max-episode-length. If no episode timed "
    "out, add an array `timeouts` of zeros."
)


@dataclasses.dataclass
class FlatRows:
    """S rows as they were given. Flags are bool `[S]`, or None where there is no such array."""

    observations: Columns
    next_observations: Columns | None
    terminals: np.ndarray
    timeouts: np.ndarray | None
    valids: np.ndarray | None
    masks: np.ndarray | None
    max_episode_length: int | None
    doubts: list[str]

    def doubt(self, rows: np.ndarray, what: str) -> None:
        """Note something about the rows in a mask, if there are any."""
        if rows.any():
            self.doubts.append(f"{name_rows(rows)}: {what}")

    def breaks(self) -> np.ndarray:
        """bool `[S]`: where the next row does not start at this row's next observation."""
        assert self.next_observations is not None
        breaks = np.ones(len(self.terminals), bool)
        for rows in columns.chunks(len(breaks) - 1, self.observations):
            reached = columns.take(self.next_observations, rows)
            started = columns.take(self.observations, slice(rows.start + 1, rows.stop + 1))
            breaks[rows] = ~columns.equal_rows(reached, started, rows.stop - rows.start)
        return breaks


@dataclasses.dataclass
class RowRoles:
    """The meaning of each row, as `[S]` arrays.

    Attributes:
        is_last: The last row of a trajectory.
        endings: There, TERMINAL, TIMEOUT, or MID if it is unfinished.
        is_observation_only: A last row that is no step, and only supplies the final observation.
        is_unknown: A last row whose next observation is nowhere in the data.
    """

    is_last: np.ndarray
    endings: np.ndarray
    is_observation_only: np.ndarray
    is_unknown: np.ndarray


def name_rows(mask: np.ndarray) -> str:
    rows = np.flatnonzero(mask)
    more = f" and {len(rows) - _ROWS_SHOWN} more" if len(rows) > _ROWS_SHOWN else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_ROWS_SHOWN]))}{more}"


def _d4rl(rows: FlatRows) -> RowRoles:
    if rows.timeouts is None and rows.max_episode_length is not None:
        rows.timeouts = _timeouts_at_limit(rows, rows.max_episode_length)
    elif _hides_timeouts(rows):
        raise ValueError(_GIVE_THE_LIMIT)
    roles = _cut_at_endings(rows)
    unmarked = roles.is_last & (roles.endings == MID)
    unmarked[-1] = False
    rows.doubt(unmarked, "the next observations break with no flag; cut there, with no ending")
    return roles


def _d3rlpy(rows: FlatRows) -> RowRoles:
    if rows.timeouts is None and rows.terminals.any():  # to d3rlpy, those are then all the endings
        rows.timeouts = np.zeros_like(rows.terminals)
    return _d4rl(rows)


def _transitions(rows: FlatRows) -> RowRoles:
    if _hides_timeouts(rows):
        if rows.max_episode_length is None:
            raise ValueError(_GIVE_THE_LIMIT)
        rows.timeouts = _timeouts_at_limit(rows, rows.max_episode_length)
    return _cut_at_endings(rows)


def _hides_timeouts(rows: FlatRows) -> bool:
    """Next observations that never break may be just the following rows, as D4RL's loader gives."""
    if rows.timeouts is not None or len(rows.terminals) == 1:
        return False
    return rows.next_observations is None or not rows.breaks()[:-1].any()


def _timeouts_at_limit(rows: FlatRows, limit: int) -> np.ndarray:
    """Older files have no timeouts, and D4RL's loader counts steps."""
    ends = rows.terminals if rows.next_observations is None else rows.terminals | rows.breaks()
    numbers = np.arange(len(ends))
    starts = np.maximum.accumulate(np.where(np.append(True, ends[:-1]), numbers, 0))
    return ((numbers - starts + 1) % limit == 0) & ~rows.terminals


def _cut_at_endings(rows: FlatRows) -> RowRoles:
    terminals = rows.terminals
    timeouts = np.zeros_like(terminals) if rows.timeouts is None else rows.timeouts
    rows.doubt(terminals & timeouts, "both a terminal and a timeout; taken for a terminal")
    rows.doubt(
        terminals & np.append(False, terminals[:-1] & ~timeouts[:-1]),
        "a terminal straight after another, as where a task marks every step at its goal; each "
        "ends a trajectory, so these are not whole episodes",
    )
    timeouts = timeouts & ~terminals
    endings = np.select([terminals, timeouts], [TERMINAL, TIMEOUT], MID)
    is_last = terminals | timeouts
    is_last[-1] = True
    if rows.next_observations is None:
        inner = timeouts[:-1]
        smooth = _moves_smoothly(rows.observations, is_last, inner)
        if len(smooth) >= _ENOUGH_TIMEOUTS and smooth.mean() > 0.9:
            rows.doubt(
                timeouts,
                "the observations run on through these timeouts, as if they cut one "
                "continuous run; each still ends a trajectory",
            )
        return RowRoles(is_last, endings, is_last & ~terminals, terminals)

    breaks = rows.breaks()
    is_last |= breaks
    paired = terminals & ~breaks
    # The rest were paired too, with a row that the loader then dropped or that is past the end.
    if paired.any() and 2 * paired.sum() >= terminals[:-1].sum():
        paired = terminals
    rows.doubt(
        paired,
        "a terminal's next observation is the start of the next trajectory, as D4RL's loader "
        "pairs them; it is marked unknown",
    )
    runs_on = timeouts & ~breaks
    is_reset = runs_on.copy()
    is_reset[runs_on] = ~_moves_smoothly(rows.observations, is_last, runs_on[:-1])
    rows.doubt(
        runs_on & ~is_reset, "the run goes on through a timeout, which still ends a trajectory"
    )
    rows.doubt(
        is_reset,
        "a timeout's next observation is the start of the next trajectory, and may be from a "
        "reset; the row supplies the final observation instead",
    )
    return RowRoles(is_last, endings, is_reset, paired)


def _moves_smoothly(observations: Columns, is_last: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """For each row in the mask `chosen`, `[S - 1]`: whether the move to the next looks like a step.

    It does if no component moves further than in some step. That means something only for vectors
    of floats with a component that never crosses half of its range at once.
    """
    smooth, is_telling = np.ones(np.count_nonzero(chosen), bool), False
    inner = ~is_last[:-1]
    for _, leaf in columns.leaves(observations):
        if leaf.dtype.kind == "f" and leaf.ndim <= 2 and len(smooth) and inner.any():
            leaf = leaf.reshape(len(leaf), -1)
            longest = np.zeros(leaf.shape[1], leaf.dtype)
            for rows in columns.chunks(len(inner), leaf):
                moves = np.abs(leaf[1:][rows] - leaf[rows])
                longest = np.maximum(longest, moves[inner[rows]].max(0, initial=0))
            smooth &= (np.abs(leaf[1:][chosen] - leaf[:-1][chosen]) <= 1.01 * longest).all(1)
            is_telling |= bool((2 * longest < np.ptp(leaf, axis=0)).any())
    return smooth & is_telling


def _ogbench(rows: FlatRows) -> RowRoles:
    """The files, and the compact and regular forms that OGBench's loader makes of them."""
    marked = rows.terminals if rows.valids is None else ~rows.valids
    is_last = marked.copy()
    is_last[-1] = True
    if rows.next_observations is not None:
        is_last |= rows.breaks()
    rows.doubt(is_last & ~marked, "a trajectory stops with no flag; cut there, with no ending")
    is_observation_only = is_last & (rows.next_observations is None)
    endings = np.where(marked, TIMEOUT, MID)
    if rows.masks is not None:
        at_goal = np.flatnonzero(~rows.masks & ~is_observation_only)
        at_goal += np.append(is_observation_only[1:], False)[at_goal]
        is_last[at_goal], endings[at_goal] = True, TERMINAL
    return RowRoles(is_last, endings, is_observation_only, np.zeros_like(marked))


@dataclasses.dataclass(frozen=True)
class ArrayLayout:
    """The arrays that a layout must have and may have, and how it is cut."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    cut: Callable[[FlatRows], RowRoles]


_COMMON = ("observations", "actions", "terminals")
_TIMEOUTS = ("timeouts", "episode_terminals")
LAYOUTS = {
    "d4rl": ArrayLayout((*_COMMON, "rewards"), (*_TIMEOUTS, "next_observations"), _d4rl),
    "ogbench": ArrayLayout(_COMMON, ("rewards", "masks", "valids", "next_observations"), _ogbench),
    "transitions": ArrayLayout((*_COMMON, "rewards", "next_observations"), _TIMEOUTS, _transitions),
    "d3rlpy": ArrayLayout((*_COMMON, "rewards"), _TIMEOUTS, _d3rlpy),
}


def find_layout(names: Collection[str]) -> str:
    """The layout that the names of a file's arrays show."""
    if any(name in names for name in ("episode_terminals", "discrete_action", "num_episodes")):
        return "d3rlpy"
    if "timeouts" in names or "truncations" in names:
        return "d4rl"
    if "valids" in names or "masks" in names or ("terminals" in names and "rewards" not in names):
        return "ogbench"
    if "next_observations" in names:
        return "transitions"
    raise ValueError(
        f"its arrays, {list(names)!r:.300}, do not show their layout. Give --layout: one of "
        f"{', '.join(LAYOUTS)}."
    )
