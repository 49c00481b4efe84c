"""GridWorldEnv."""

from collections.abc import Sequence
from typing import SupportsInt

import gymnasium

from trajkit._state import Stateful
from trajkit._util.arguments import check_limit

# The two lakes are FrozenLake's.
_MAPS = {
    "chain": "G" + "F" * 13 + "S" + "F" * 13 + "G",
    "4x4": "SFFF FHFH FFFH HFFG",
    "4x4_safe": "SFFF FWFW FFFW WFFG",
    "8x8": "SFFFFFFF FFFFFFFF FFFHFFFF FFFFFHFF FFFHFFFF FHHFFFHF FHFFHFHF FFFHFFFG",
}
_MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))
_SYNONYMS = str.maketrans(".xo", "FWH")


class GridWorldEnv(Stateful, gymnasium.Env):
    """A deterministic walk on a grid. The observation is `row * width + column`.

    Actions are 0 left, 1 down, 2 right and 3 up. A goal pays 1 and terminates; a hole only
    terminates; a wall or the edge stops the move.

    Args:
        desc: "chain", "4x4", "4x4_safe" or "8x8"; or rows of S (the start), F or . (free),
            W or x (a wall), H or o (a hole) and G (a goal).
        max_episode_length: Truncate after this many steps.
    """

    _STORED = ("max_episode_length", "_cells", "_height", "_width", "_cell", "_steps")

    def __init__(
        self, desc: str | Sequence[Sequence[str]] = "4x4", max_episode_length: int | None = None
    ) -> None:
        if isinstance(desc, str):
            if desc not in _MAPS:
                raise ValueError(f"desc must be rows, or one of {list(_MAPS)}, but got {desc!r}")
            desc = _MAPS[desc].split()
        rows = ["".join(row).translate(_SYNONYMS) for row in desc]
        self._cells = "".join(rows)
        if (
            len(set(map(len, rows))) != 1
            or self._cells.count("S") != 1
            or set(self._cells) - set("SFWHG")
        ):
            raise ValueError(
                f"desc must be rows of one length, with one S and else F, W, H or G, not {rows}"
            )
        self._height, self._width = len(rows), len(rows[0])
        self.observation_space = gymnasium.spaces.Discrete(len(self._cells))
        self.action_space = gymnasium.spaces.Discrete(len(_MOVES))
        self.max_episode_length = check_limit(max_episode_length)
        self._cell = self._cells.index("S")
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[int, dict[str, object]]:
        """Go back to the start."""
        super().reset(seed=seed)
        self._cell = self._cells.index("S")
        self._steps = 0
        return self._cell, {}

    def step(self, action: SupportsInt) -> tuple[int, float, bool, bool, dict[str, object]]:
        """Move one cell."""
        if action not in range(len(_MOVES)):
            raise ValueError(f"The action must be 0, 1, 2 or 3, but got {action!r}")
        down, right = _MOVES[int(action)]
        row, column = divmod(self._cell, self._width)
        if 0 <= row + down < self._height and 0 <= column + right < self._width:
            target = self._cell + down * self._width + right
            if self._cells[target] != "W":
                self._cell = target
        self._steps += 1
        kind = self._cells[self._cell]
        truncated = self._steps == self.max_episode_length
        return self._cell, float(kind == "G"), kind in "GH", truncated, {}
