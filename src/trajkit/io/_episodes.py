"""Joining fragments into episodes."""

from collections.abc import Iterable, Iterator

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._step_type import TERMINAL
from trajkit.data._trajectory_batch import STEP_FIELDS, TrajectoryBatch


def join_fragments(batches: Iterable[TrajectoryBatch]) -> Iterator[TrajectoryBatch]:
    """The longest runs that can be made, as one-trajectory batches, in the order that they end.

    A fragment continues another only where episode id and step continue and its first observation
    is the other's last, since two runs can repeat ids. Those that never end come last.
    """
    waiting: dict[tuple[int, int], list[list[TrajectoryBatch]]] = {}
    for batch in batches:
        for piece in batch:
            if piece.provenance is None:
                yield piece
                continue
            episode, step = (int(piece.provenance[key][0]) for key in ("episode_id", "start_step"))
            earlier = _claim(waiting, (episode, step), piece)
            if piece.step_types[-1] >= TERMINAL:
                yield _join([*earlier, piece])
            else:
                earlier.append(piece[[0]])  # a copy, since a view would keep all of `batch` alive
                waiting.setdefault((episode, step + piece.n_steps), []).append(earlier)
    for runs in waiting.values():
        yield from map(_join, runs)


def _claim(
    waiting: dict[tuple[int, int], list[list[TrajectoryBatch]]],
    place: tuple[int, int],
    piece: TrajectoryBatch,
) -> list[TrajectoryBatch]:
    """Take from `waiting` the fragments that `piece` continues, if there are any."""
    runs = waiting.get(place, [])
    for index, run in enumerate(runs):
        if columns.equal(run[-1].last_observations, columns.take(piece.observations, slice(1))):
            if len(runs) == 1:
                del waiting[place]
            return runs.pop(index)
    return []


def _join(pieces: list[TrajectoryBatch]) -> TrajectoryBatch:
    if len(pieces) == 1:
        return pieces[0]
    flat, last = TrajectoryBatch.concatenate(*pieces), pieces[-1]
    fields = {
        **pieces[0]._fields(),
        **{name: getattr(flat, name) for name in STEP_FIELDS},
        "lengths": np.array([flat.n_steps]),
        "last_observations": last.last_observations,
        "last_agent_infos": last.last_agent_infos,
    }
    return TrajectoryBatch._trusted(flat.env_spec, **fields)
