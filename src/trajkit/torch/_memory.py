"""What a recurrent policy carries from one step of a lane to the next."""

import numpy as np

from trajkit.data._shared import Columns, columns
from trajkit.policies._shared import check_lanes


class Memory:
    """Named `[lanes, ...]` columns that go back to their initial values at each episode's start.

    Arrays are replaced and never written to, so those handed out stay as they were.
    """

    def __init__(self, initial: dict[str, Columns]) -> None:
        """`initial` holds one lane's values, with no leading axis."""
        self.initial = columns.snapshot(initial)
        self.current: dict[str, Columns] | None = None

    def recall(self, n_lanes: int) -> dict[str, Columns]:
        if self.current is None:
            return columns.map_leaves(lambda row: row[None].repeat(n_lanes, 0), self.initial)
        check_lanes(self.current, n_lanes)
        return self.current

    def keep(self, n_lanes: int, **values: object) -> None:
        """Replace some of the columns with copies of `values`. Unknown names are ignored."""
        kept = dict(self.recall(n_lanes))
        for name in values.keys() & kept.keys():
            new = columns.snapshot(values[name])
            if _shapes(new) != _shapes(kept[name]):
                hint = {"state": "initial_state", "prev_reward": "reward_shape"}
                raise ValueError(
                    f"{name} must be {_shapes(kept[name])}, which is {n_lanes} lanes of "
                    f"{hint.get(name, 'the action space')}, but got {_shapes(new)}"
                )
            kept[name] = new
        self.current = kept

    def reset(self, do_resets: np.ndarray | None) -> None:
        if self.current is None or do_resets is None or do_resets.all():
            self.current = None  # the number of lanes may change
            return
        fresh = self.recall(len(do_resets))
        self.current = columns.put(columns.snapshot(fresh), do_resets, self.initial)


def _shapes(value: Columns) -> object:
    return columns.map_leaves(lambda leaf: list(leaf.shape), value)
