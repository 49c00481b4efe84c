"""The recorder that keeps steps in numpy arrays."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from trajkit._loop.buffers import ColumnBuffer
from trajkit._loop.destination import LaneTable, no_columns, with_leaf
from trajkit._state import State
from trajkit.data._shared import (
    Columns,
    Info,
    InfoColumns,
    KeyPath,
    check_infos,
    columns,
    concatenate_infos,
    stack_infos,
    tidy_infos,
)
from trajkit.envs._shared import StepInfos

# Results are joined this often, since a small dict or array costs more than the numbers in it.
_TICKS_IN_BLOCK = 1024

# Actions, rewards, agent infos and env infos.
_Tick = tuple[Columns, np.ndarray, InfoColumns, StepInfos]
_Block = tuple[Columns, np.ndarray, InfoColumns, InfoColumns]


class Steps(NamedTuple):
    """The recorded `[S, ...]` columns of a batch."""

    observations: Columns
    actions: Columns
    rewards: np.ndarray
    agent_infos: InfoColumns
    env_infos: InfoColumns


class Span(NamedTuple):
    """From `first_row` to the next span, each tick from `first_tick` on has rows for `lanes`."""

    first_row: int
    first_tick: int
    lanes: np.ndarray


class Recorder:
    """Stores steps tick by tick, and gives them back trajectory by trajectory.

    Its columns are `[ticks * lanes, ...]`, less the rows of idle lanes. Large observations go
    straight to their place in the batch, if `record_into` offers one.

    Attributes:
        n_rows: The rows since the last `read`. A lane's reset ticks have rows too.
    """

    n_rows: int
    _tables: dict[KeyPath, LaneTable]
    _latest_lanes: np.ndarray | None
    _spans: list[Span]
    _ticks: list[_Tick]
    _blocks: list[_Block]

    def __init__(self, n_lanes: int) -> None:
        self._n_lanes = n_lanes
        self.clear()

    def clear(self) -> None:
        """Drop all rows."""
        self._observations = ColumnBuffer("observations")
        self._start_batch()

    def record_into(self, tables: dict[KeyPath, np.ndarray]) -> None:
        """Offer `[lanes, ticks, ...]` arrays for these leaves of the next batch's observations."""
        self._tables = {path: LaneTable(array) for path, array in tables.items()}

    def add_observations(self, tick: int, lanes: np.ndarray, observations: Columns) -> None:
        """Copy in what `lanes` show at the start of `tick`.

        While the lanes stay the same from one tick to the next, `lanes` is the same object.
        """
        if lanes is not self._latest_lanes:
            self._latest_lanes = lanes
            self._spans.append(Span(self.n_rows, tick, lanes))
        if self._tables:
            observations = self._write_tables(tick, lanes, observations)
        self._observations.append(observations)
        self.n_rows += len(lanes)

    def add_results(
        self, actions: Columns, rewards: np.ndarray, agent_infos: InfoColumns, env_infos: StepInfos
    ) -> None:
        """Complete the earliest rows that have only observations. The recorder keeps these."""
        self._ticks.append((actions, rewards, agent_infos, env_infos))
        if len(self._ticks) == _TICKS_IN_BLOCK:
            self._end_block()

    def read(self, lanes: np.ndarray, start_ticks: np.ndarray, lengths: np.ndarray) -> Steps:
        """The steps of these `[N]` trajectories, end to end. The recorder is then empty."""
        if len(lanes) == self.n_rows == self._n_lanes == len(self._spans[0].lanes):
            # One tick of all lanes, whose rows are in order already.
            observations = self._observations.take(None)
            actions, rewards, agent_infos, given = self._ticks[0]
            if type(given) is list:
                env_infos = stack_infos(given)
            else:
                env_infos = self._as_columns([given], [len(rewards)])
            if agent_infos:
                check_infos("agent_infos", agent_infos, len(rewards))
        else:
            rows = self._rows_of(lanes, start_ticks, lengths)
            observations = self._observations.take(rows)
            actions, rewards, agent_infos, env_infos = self._take_results()
            actions, rewards = columns.take(actions, rows), columns.take(rewards, rows)
            agent_infos, env_infos = columns.take(agent_infos, rows), columns.take(env_infos, rows)
        for path, table in self._tables.items():
            leaf = table.read(lanes, start_ticks - self._spans[0].first_tick, lengths)
            observations = with_leaf(observations, path, leaf)
        if self._has_vector_masks and env_infos:
            env_infos = tidy_infos(env_infos)
        self._start_batch()
        return Steps(observations, actions, rewards, agent_infos, env_infos)

    def state(self) -> State:
        """The rows so far, if there are any."""
        return {
            "spans": list(map(tuple, self._spans)),
            "observations": self._observations_so_far(),
            "blocks": self._blocks,
            "ticks": self._ticks,
            "has_vector_masks": self._has_vector_masks,
        }

    def load(self, state: State) -> None:
        """Take the rows of a state. The recorder must be empty."""
        self._spans = list(map(Span._make, state["spans"]))
        self._blocks, self._ticks = list(state["blocks"]), list(state["ticks"])
        self._has_vector_masks = state["has_vector_masks"]
        self._keep(state["observations"])
        self.n_rows = columns.n_rows(state["observations"])

    def _observations_so_far(self) -> Columns:
        return copy.deepcopy(self._observations).take(None)

    def _keep(self, observations: Columns) -> None:
        self._observations.append(observations)

    def _start_batch(self) -> None:
        self.n_rows = 0
        self._tables = {}
        self._spans = []
        self._latest_lanes = None
        self._ticks = []
        self._blocks = []
        self._has_vector_masks = False

    def _write_tables(self, tick: int, lanes: np.ndarray, observations: Columns) -> Columns:
        """Returns the observations without the leaves that have a table."""
        leaves = dict(columns.leaves(observations))
        for path, table in self._tables.items():
            table.write(tick - self._spans[0].first_tick, lanes, leaves[path])
            observations = with_leaf(observations, path, no_columns(leaves[path]))
        return observations

    def _rows_of(
        self, lanes: np.ndarray, start_ticks: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """`[S]`: where each step of these trajectories is stored."""
        # First its cell in a full [ticks, lanes] table: one tick after the cell of the step
        # before, except that it jumps where a trajectory starts.
        width, first_tick = self._n_lanes, self._spans[0].first_tick
        stops = lengths.cumsum()
        jumps = (start_ticks - first_tick) * width + lanes
        jumps[1:] -= jumps[:-1] + (lengths[:-1] - 1) * width
        cells = np.full(stops[-1], width)
        cells[stops - lengths] = jumps
        cells.cumsum(out=cells)
        if len(self._spans) == 1 and len(self._spans[0].lanes) == width:
            return cells
        stored = []
        for span, stop in zip(self._spans, [*(s.first_row for s in self._spans[1:]), self.n_rows]):
            ticks = np.arange((stop - span.first_row) // len(span.lanes)) + span.first_tick
            stored.append(((ticks[:, None] - first_tick) * width + span.lanes).ravel())
        stored_cells = np.concatenate(stored)
        order = stored_cells.argsort(kind="stable")
        return order[np.searchsorted(stored_cells[order], cells)]

    def _take_results(self) -> _Block:
        if self._ticks:
            self._end_block()
        blocks, self._blocks = self._blocks, []
        return blocks[0] if len(blocks) == 1 else _joined(blocks, concatenate_infos)

    def _end_block(self) -> None:
        self._blocks.append(_joined(self._ticks, self._as_columns))
        self._ticks = []

    def _as_columns(self, ticks: Sequence[StepInfos], sizes: Sequence[int]) -> InfoColumns:
        """The env infos of several ticks. An env gives the same form in every tick."""
        if not isinstance(ticks[0], list):
            self._has_vector_masks = True
            return concatenate_infos(cast("Sequence[InfoColumns]", ticks), sizes)
        if not any(ticks[0]) and ticks.count(ticks[0]) == len(ticks):
            return {}
        rows: list[Info] = list(itertools.chain.from_iterable(ticks))
        return stack_infos(rows)


def _joined(parts: Sequence[_Tick], join_env_infos: Callable[..., InfoColumns]) -> _Block:
    actions, rewards, agent_infos, env_infos = zip(*parts)
    sizes = list(map(len, rewards))
    if joined_infos := concatenate_infos(agent_infos, sizes):
        check_infos("agent_infos", columns.placeholders(joined_infos), sum(sizes))
    return (
        columns.concatenate(actions, "actions"),
        columns.concatenate(rewards, "rewards"),
        joined_infos,
        join_env_infos(env_infos, sizes),
    )
