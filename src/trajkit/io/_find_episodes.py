"""Finding which trajectories of a run of batches make up each whole episode."""

import dataclasses
import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    OpenEpisodes,
    Places,
    columns,
    has_ending,
    logged,
    starts_mid_episode,
)

_Read = Callable[[int], TrajectoryBatch]


@dataclasses.dataclass(slots=True)
class _Episode:
    """Its trajectories so far, and the sum of their rewards."""

    fragments: list[int]
    total: np.ndarray | float = 0.0
    _digest: bytes = b""
    _n_digested: int = 0

    def digest(self, read: _Read) -> bytes:
        """Of what was played, wherever it was cut. Infos may hold the time of day."""
        for piece in map(read, self.fragments[self._n_digested :]):
            leaves = columns.leaves((piece.observations, piece.actions, piece.rewards))
            for step in zip(*(leaf for _, leaf in leaves)):
                self._digest = hashlib.sha256(self._digest + pickle.dumps(step, 4)).digest()
        self._n_digested = len(self.fragments)
        return self._digest


def find_episodes(batches: Iterable[TrajectoryBatch], read: _Read) -> tuple[np.ndarray, ...]:
    """The bounds, fragments, edges and returns of `Episodes`. `read` gives one trajectory."""

    def are_alike(rivals: list[_Episode]) -> bool:
        if len({rival.digest(read) for rival in rivals}) > 1:
            raise ValueError(
                f"One fragment could continue any of the trajectories "
                f"{[rival.fragments[-1] for rival in rivals]}, whose episodes differ. Samplers "
                "with one seed give that, so give each a seed or a dataset of its own. To use the "
                "episodes that are certain: b = data[:].join_fragments(); Episodes(b[b.is_whole])"
            )
        return True

    waiting, found = OpenEpisodes[_Episode](), list[_Episode]()
    lengths, count = [np.zeros(1, np.int64)], 0
    for batch in (part for each in batches for part in _without_rivals(each, waiting)):
        chains, claimed = waiting.claim(batch, are_alike)
        sums = chains.sums(np.add.reduceat(batch.rewards, batch._starts, dtype=np.float64))
        pay = logged.early_pay(logged.fetch(batch.episode_infos, [logged.EARLY_PAY]))
        has_start, ends = ~starts_mid_episode(batch), has_ending(batch)
        members, edges = (chains.order + count).tolist(), [*chains.edges.tolist(), len(batch)]
        still_open = {}
        for chain, (first, last) in enumerate(zip(chains.firsts.tolist(), chains.lasts.tolist())):
            if claimed[chain] is None and not has_start[first]:
                continue
            episode = claimed[chain] or _Episode([])
            episode.fragments += members[edges[chain] : edges[chain + 1]]
            episode.total += sums[chain]
            if ends[last]:
                episode.total += 0 if pay is None else pay[last]
                found.append(episode)
            elif batch.provenance is not None:
                still_open[last] = episode
        waiting.leave(batch, still_open)
        lengths.append(batch.lengths.astype(np.int64))
        count += len(batch)
    found.sort(key=lambda episode: episode.fragments[0])
    return (
        np.cumsum(np.concatenate(lengths)),
        np.array([each for episode in found for each in episode.fragments], np.int64),
        np.cumsum([0, *(len(episode.fragments) for episode in found)]),
        np.array([episode.total for episode in found], np.float64),
    )


def _without_rivals(
    batch: TrajectoryBatch, waiting: OpenEpisodes[_Episode]
) -> Iterable[TrajectoryBatch]:
    """The batch, or its trajectories in turn if it continues one of them that has a rival.

    `claim` asks whether rivals are alike only where all are of earlier batches.
    """
    places = Places.of(batch.provenance, len(batch))
    cuts = Counter(map(tuple, places.keys(batch.lengths)[~has_ending(batch)].tolist()))
    starts = map(tuple, places.keys()[places.start_step > 0].tolist())
    if any(key in cuts and (cuts[key] > 1 or key in waiting.waiting) for key in starts):
        return batch.split()
    return [batch]
