"""What came before a trajectory: keeping `history` right as batches are joined and cut."""

from collections.abc import Sequence

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._immutable import stored
from trajkit.data._nested import Columns, ColumnsT
from trajkit.data._trajectory_columns import TrajectoryColumns, known_history, starts_mid_episode

SOURCES = {"action": "actions", "reward": "rewards", "observations": "observations"}
"""The flat column that each part of a history leads up to."""


def without_blanks(history: dict[str, Columns] | None) -> dict[str, Columns]:
    """The parts that are not all zeros. For `==`, an all-zero part is the same as a missing one."""
    return {
        key: part
        for key, part in (history or {}).items()
        if any(np.count_nonzero(leaf) for _, leaf in columns.leaves(part))
    }


def concatenate(
    batches: Sequence[TrajectoryColumns], given: Sequence[dict[str, Columns] | None]
) -> dict[str, Columns] | None:
    """The histories `given` of the batches end to end, as far as they are known for all."""
    histories = [history or columns.EMPTY for history in given]
    joined: dict[str, Columns] = {}
    for key in SOURCES:
        parts = [history[key] for history in histories if key in history]
        if not parts or (key == "observations" and len(set(map(n_frames, parts))) > 1):
            continue
        if len(parts) < len(batches):
            lacking = [batch for batch, history in zip(batches, histories) if key not in history]
            if any(starts_mid_episode(batch).any() for batch in lacking):
                continue
            parts = [
                history[key] if key in history else columns.zeros(parts[0], len(batch))
                for batch, history in zip(batches, histories)
            ]
        joined[key] = columns.concatenate(parts, f"history[{key!r}]")
    return joined or None


def n_frames(frames: Columns) -> int:
    """The k of `[N, k, ...]` earlier observations."""
    return next(columns.leaves(frames))[1].shape[1]


def frames_before(
    observations: ColumnsT,
    earlier: Columns,
    owners: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
) -> ColumnsT:
    """The k observations before each of `rows`, oldest first.

    Row `rows[i]` is in, or one past, trajectory `owners[i]`, which begins at row `starts[i]` and
    has the k observations `earlier[owners[i]]` before that.
    """
    depth = n_frames(earlier)
    wanted = rows[:, None] + np.arange(-depth, 0)
    outside = np.nonzero(wanted < starts[:, None])
    slots = (wanted - starts[:, None] + depth)[outside]
    return columns.put(
        columns.take(observations, np.maximum(wanted, 0)),
        outside,
        columns.take(earlier, (owners[outside[0]], slots)),
    )


def of_pieces(
    batch: TrajectoryColumns, owners: np.ndarray, starts: np.ndarray, later: np.ndarray
) -> dict[str, Columns] | None:
    """That of the pieces of trajectories `owners` that begin at the rows `starts`.

    `later` are the pieces that are not the first of their trajectory.
    """
    history: dict[str, Columns] = {}
    for key, before in known_history(batch).items():
        flat = stored(batch, SOURCES[key])
        if key == "observations":
            history[key] = frames_before(flat, before, owners, batch._starts[owners], starts)
        else:
            history[key] = columns.put(
                columns.take(before, owners), later, columns.take(flat, starts[later] - 1)
            )
    return history or None
