"""What a recurrent policy carries from one step of a lane to the next."""

from typing import Any

import numpy as np
import torch

from trajkit._state import State
from trajkit.data._shared import Columns, columns, tensors
from trajkit.policies._shared import check_lanes
from trajkit.torch._outputs import shapes


class Memory:
    """Named `[lanes, ...]` columns that go back to their initial values at each episode's start.

    Arrays are replaced and never written to, so those handed out stay as they were.

    Args:
        initial: One lane's values, as arrays with no leading axis.
        current: None until the number of lanes is known.
        device: Where the current columns are tensors. None for arrays.
    """

    def __init__(
        self,
        initial: dict[str, Columns],
        current: dict[str, Columns] | None = None,
        device: tensors.Device | None = None,
    ) -> None:
        self.initial = initial
        self.current = current
        self._device = device

    def state(self) -> State:
        return {"initial": self.initial, "current": self.current}

    def move(self, device: tensors.Device | None) -> None:
        """From now on, keep tensors on `device`; or arrays, if it is None."""
        self._device = device
        self.current = self.current and self._copy(self.current)

    def recall(self, n_lanes: int) -> dict[str, Columns]:
        if self.current is None:
            if self._device is not None:
                return columns.map_leaves(
                    lambda row: row.expand(n_lanes, *row.shape).clone(), self._initial_rows()
                )
            return columns.map_leaves(lambda row: row[None].repeat(n_lanes, 0), self.initial)
        check_lanes(self.current, n_lanes)
        return self.current

    def keep(self, n_lanes: int, **values: object) -> None:
        """Replace some of the columns with copies of `values`. Unknown names are ignored."""
        kept = dict(self.recall(n_lanes))
        for name in values.keys() & kept.keys():
            new = self._copy(values[name])
            if shapes(new) != shapes(kept[name]):
                hint = {"state": "initial_state", "prev_reward": "reward_shape"}
                raise ValueError(
                    f"{name} must be {shapes(kept[name])}, which is {n_lanes} lanes of "
                    f"{hint.get(name, 'the action space')}, but got {shapes(new)}"
                )
            kept[name] = new
        self.current = kept

    def reset(self, do_resets: np.ndarray | None) -> None:
        if self.current is None or do_resets is None or do_resets.all():
            self.current = None  # the number of lanes may change
            return
        fresh = self.recall(len(do_resets))
        self.current = columns.put(self._copy(fresh), do_resets, self._initial_rows())

    def reset_where(self, ended: torch.Tensor) -> None:
        """`reset` by a bool `[lanes]` tensor on the device, which is not waited for."""

        def restart(rows: torch.Tensor, initial: torch.Tensor) -> torch.Tensor:
            rows, initial = tensors.promote([rows, initial])
            return initial.where(ended.view(-1, *[1] * initial.ndim), rows)

        self.current = columns.map_leaves(restart, self.current, self._initial_rows())

    def _initial_rows(self) -> dict[str, Columns]:
        if (device := self._device) is None:
            return self.initial
        return columns.map_leaves(lambda row: tensors.constant(row, device), self.initial)

    def _copy(self, values: object) -> Any:
        if self._device is None:
            return columns.snapshot(values)
        return columns.to_device(columns.clone(values), self._device)
