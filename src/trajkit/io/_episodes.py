"""Joining fragments into episodes."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import STEP_FIELDS, TERMINAL, Columns, columns

T = TypeVar("T")


class OpenEpisodes(Generic[T]):
    """A value for each episode that has stopped at a cut, until a fragment continues it.

    A fragment continues another only where stream, episode id and step continue and its first
    observation is the other's last. Lanes play no part: a file may hold several runs, which repeat
    ids too. Runs with one seed may fit one fragment; it continues none unless they are equal.
    """

    def __init__(self) -> None:
        self._waiting: dict[tuple[int, int, int], list[tuple[Columns, T]]] = {}

    def leave(self, batch: TrajectoryBatch, index: int, value: T) -> None:
        """Keep `value` for whatever continues trajectory `index` of a batch with provenance."""
        stream, episode, step = _start(batch, index)
        # A copy, since a view would keep all of `batch` alive.
        last = columns.take(batch.last_observations, np.array([index]))
        place = stream, episode, step + int(batch.lengths[index])
        self._waiting.setdefault(place, []).append((last, value))

    def claim(self, batch: TrajectoryBatch, index: int) -> T | None:
        """Take the value of what trajectory `index` continues, or None if it continues nothing."""
        place = _start(batch, index)
        candidates = self._waiting.get(place, [])
        first = columns.take(batch.observations, batch._starts[[index]])
        fitting = [at for at, (last, _) in enumerate(candidates) if columns.equal(last, first)]
        if not fitting:
            return None
        value = candidates[fitting[0]][1]
        if not all(columns.equal(value, candidates[other][1]) for other in fitting[1:]):
            return None
        del candidates[fitting[0]]
        if not candidates:
            del self._waiting[place]
        return value

    def __iter__(self) -> Iterator[T]:
        return (value for candidates in self._waiting.values() for _, value in candidates)


def _start(batch: TrajectoryBatch, index: int) -> tuple[int, int, int]:
    provenance = batch.provenance
    assert provenance is not None
    stream = int(provenance["stream_id"][index]) if "stream_id" in provenance else -1
    return stream, int(provenance["episode_id"][index]), int(provenance["start_step"][index])


def join_fragments(batches: Iterable[TrajectoryBatch]) -> Iterator[TrajectoryBatch]:
    """The longest runs that can be made, as one-trajectory batches, in the order that they end.

    Those that never end come last.
    """
    waiting = OpenEpisodes[list[TrajectoryBatch]]()
    for batch in batches:
        for piece in batch:
            if piece.provenance is None:
                yield piece
                continue
            earlier = waiting.claim(piece, 0) or []
            if piece.step_types[-1] >= TERMINAL:
                yield _join([*earlier, piece])
            else:
                earlier.append(piece[[0]])  # a copy, since a view would keep all of `batch` alive
                waiting.leave(piece, 0, earlier)
    yield from map(_join, waiting)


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
    if not last.last_observation_known[0]:
        fields["last_observation_known"] = last.last_observation_known
    return TrajectoryBatch._trusted(flat.env_spec, **fields)
