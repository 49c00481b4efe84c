"""The recorder that keeps steps in tensors, on their device."""

from typing import TYPE_CHECKING

import numpy as np

from trajkit._loop.destination import check_row_shape
from trajkit._loop.recorder import Recorder, Span, Steps
from trajkit.data._shared import Columns, KeyPath, columns, tensors, tidy_infos

if TYPE_CHECKING:
    from torch import Tensor


class TensorRecorder(Recorder):
    """A Recorder that never waits for the device until `read`, which fetches the rewards.

    Columns that come as arrays, such as a numpy env's infos, stay arrays.

    Args:
        n_lanes: The number of lanes.
        n_ticks: How many ticks the batch will have, if each lane is likely to step in all of them.
            The observations then go straight to their place in the batch.
    """

    _table: Columns | None  # `[lanes, ticks, ...]`
    _parts: list[Columns]  # each tick's observations, if there is no table

    def __init__(self, n_lanes: int, n_ticks: int | None) -> None:
        self._n_ticks = n_ticks
        super().__init__(n_lanes)

    def record_into(self, tables: dict[KeyPath, np.ndarray]) -> None:
        """Host memory is of no use here."""

    def add_observations(self, tick: int, lanes: np.ndarray, observations: Columns) -> None:
        if not self.n_rows and self._n_ticks and _are_all_tensors(observations):
            shape = self._n_lanes, self._n_ticks
            self._table = columns.map_leaves(
                lambda leaf: leaf.new_empty(shape + leaf.shape[1:]), observations
            )
        if lanes is not self._latest_lanes:
            self._latest_lanes = lanes
            self._spans.append(Span(self.n_rows, tick, lanes))
        self.n_rows += len(lanes)
        if self._table is None:
            self._parts.append(columns.clone(observations))
            return
        rows = lanes if len(lanes) < self._n_lanes else slice(None)
        column = tick - self._spans[0].first_tick
        self._table = columns.map_leaves(
            lambda table, leaf: _written(table, rows, column, leaf), self._table, observations
        )

    def read(self, lanes: np.ndarray, start_ticks: np.ndarray, lengths: np.ndarray) -> Steps:
        n_steps = int(lengths.sum())
        recorded: tuple[Columns, ...] = self._take_results()
        if self._table is None:
            recorded += (columns.concatenate(self._parts, "observations"),)
            self._parts = []
        if n_steps == self.n_rows and [len(span.lanes) for span in self._spans] == [self._n_lanes]:
            # No index has to be worked out or uploaded.
            taken = columns.map_leaves(self._lane_by_lane, recorded)
        else:
            taken = columns.take(recorded, self._rows_of(lanes, start_ticks, lengths))
        actions, rewards, agent_infos, env_infos, *rest = taken
        observations = rest[0] if rest else self._read_table(lanes, start_ticks, lengths)
        if self._has_vector_masks and env_infos:
            env_infos = tidy_infos(env_infos)
        self._start_batch()
        return Steps(observations, actions, columns.as_array(rewards), agent_infos, env_infos)

    def _observations_so_far(self) -> Columns:
        if self._table is None:
            return columns.concatenate(self._parts, "observations")
        n_ticks = self.n_rows // self._n_lanes
        return columns.map_leaves(
            lambda table: table[:, :n_ticks].swapaxes(0, 1).flatten(0, 1), self._table
        )

    def _keep(self, observations: Columns) -> None:
        self._parts.append(observations)

    def _start_batch(self) -> None:
        super()._start_batch()
        self._table = None
        self._parts = []

    def _lane_by_lane(self, leaf: "Tensor") -> "Tensor":
        """The rows of a full `[ticks * lanes, ...]` column, in the order of a batch."""
        by_tick = leaf.reshape(len(leaf) // self._n_lanes, self._n_lanes, *leaf.shape[1:])
        return by_tick.swapaxes(0, 1).reshape(leaf.shape)

    def _read_table(
        self, lanes: np.ndarray, start_ticks: np.ndarray, lengths: np.ndarray
    ) -> Columns:
        flat = columns.map_leaves(lambda table: table.flatten(0, 1), self._table)
        n_cells = columns.n_rows(flat)
        if lengths.sum() == n_cells:
            return flat
        starts = lanes * (n_cells // self._n_lanes) + start_ticks - self._spans[0].first_tick
        return columns.take(flat, columns.ranges(starts, lengths))


def _are_all_tensors(observations: Columns) -> bool:
    return all(tensors.is_tensor(leaf) for _, leaf in columns.leaves(observations))


def _written(table: "Tensor", lanes: np.ndarray | slice, column: int, rows: "Tensor") -> "Tensor":
    """`table`, or a wider or longer copy, with `rows` in one column."""
    check_row_shape(rows.shape[1:], table.shape[2:])
    if column == table.shape[1]:
        table = tensors.concatenate([table, table[:, :1]], axis=1)
    if isinstance(lanes, slice) and (rows.dtype, rows.device) == (table.dtype, table.device):
        table.select(1, column).copy_(rows)  # the usual case, in two operations
        return table
    return columns.put(table, (lanes, column), rows)
