"""What episodes that go on carry from one batch to the next: reset infos, and history."""

import numpy as np

from trajkit._loop.recorder import Steps
from trajkit._loop.recording import CUT, Recording
from trajkit.data._shared import (
    Columns,
    InfoColumns,
    columns,
    concatenate_infos,
    frames_before,
    tidy_infos,
)


def take_reset_infos(
    recording: Recording, episodes: np.ndarray, end_types: np.ndarray
) -> InfoColumns:
    """The reset infos of `episodes`. Those of episodes that go on stay in the recording."""
    if not recording.reset_infos:
        return {}
    numbers, parts = zip(*recording.reset_infos)
    goes_on = end_types == CUT
    if len(parts) == 1 and numbers[0].tobytes() == episodes.tobytes():
        infos = tidy_infos(parts[0])
    else:
        known = np.concatenate(numbers)
        order = known.argsort()
        rows = order[np.minimum(known.searchsorted(episodes, sorter=order), len(known) - 1)]
        has_none = known[rows] != episodes
        sizes = list(map(len, numbers))
        if has_none.any():
            rows[has_none] = len(known)
            parts, sizes, goes_on = (*parts, {}), [*sizes, 1], goes_on & ~has_none
        infos = tidy_infos(columns.take(concatenate_infos(parts, sizes), rows))
    recording.reset_infos = []
    if infos and len(going_on := goes_on.nonzero()[0]):
        recording.reset_infos.append((episodes[going_on], columns.take(infos, going_on)))
    return infos


def history_of(
    by_lane: dict[str, Columns],
    steps: Steps,
    lanes: np.ndarray | None,
    is_continued: np.ndarray,
    n_frames: int,
) -> dict[str, Columns]:
    """`[N, ...]`: what came before each trajectory. Zeros where an episode starts.

    `lanes` is None where each lane has one trajectory.
    """
    if not by_lane:
        count = len(is_continued)
        history: dict[str, Columns] = {
            "action": columns.zeros(steps.actions, count),
            "reward": columns.zeros(steps.rewards, count),
        }
        if n_frames:
            history["observations"] = columns.map_leaves(
                lambda leaf: columns.zeros(leaf, count * n_frames).reshape(
                    count, n_frames, *leaf.shape[1:]
                ),
                steps.observations,
            )
        return history
    starting = (~is_continued).nonzero()[0]
    if lanes is not None:
        history = {key: columns.take(part, lanes) for key, part in by_lane.items()}
    elif len(starting):
        history = {
            key: part.copy() if type(part) is np.ndarray else columns.clone(part)
            for key, part in by_lane.items()
        }
    else:
        return by_lane
    if len(starting):
        for part in history.values():
            if type(part) is np.ndarray and part.dtype.kind in "biuf":
                part[starting] = 0
            else:
                columns.put(part, starting, columns.zeros(part, 1))
    return history


def next_history(
    n_lanes: int | None,
    steps: Steps,
    history: dict[str, Columns],
    lanes: np.ndarray,
    lengths: np.ndarray,
    last_rows: np.ndarray,
) -> dict[str, Columns]:
    """`[lanes, ...]`: what will have come before each lane's first trajectory in the next batch.

    `n_lanes` is None where each lane has one step, so that the steps are that already.
    """
    latest: dict[str, Columns] = {"action": steps.actions, "reward": steps.rewards}
    if n_lanes is None:
        last_of_lane = lanes
    else:
        # A lane without a trajectory has no episode to go on with, so any row will do for it.
        last_of_lane = np.searchsorted(lanes, np.arange(n_lanes), "right") - 1
        latest = columns.take(latest, last_rows[last_of_lane])
    if "observations" in history:
        stops = last_rows[last_of_lane] + 1
        starts = stops - lengths[last_of_lane]
        latest["observations"] = frames_before(
            steps.observations, history["observations"], last_of_lane, starts, stops
        )
    return latest
