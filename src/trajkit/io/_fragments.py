"""Joining fragments into episodes, for writers of formats that hold only those."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from trajkit._util.arguments import refuse_agents
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import OpenEpisodes, Places, has_ending, refuse_inner_terminals
from trajkit.io._dataset import Dataset


def join_fragments(
    batches: TrajectoryBatch | Iterable[TrajectoryBatch],
) -> Iterator[TrajectoryBatch]:
    """The longest runs that can be made, as one-trajectory batches, in the order that they end.

    Those that never end come last. `batches` may also be a Dataset or Episodes.
    """
    given: Iterable[object] = [batches]
    if isinstance(batches, Iterable) and not isinstance(batches, TrajectoryBatch | Mapping | str):
        given = batches.batches() if isinstance(batches, Dataset) else batches
    waiting = OpenEpisodes[list[TrajectoryBatch]]()
    for batch in given:
        if not isinstance(batch, TrajectoryBatch):
            refuse_agents(batch, "Write each agent's batches to a dataset of their own.")
            raise TypeError(
                "Expected a TrajectoryBatch, a Dataset, Episodes or an iterable of "
                f"TrajectoryBatches, but got a {type(batch).__name__}"
            )
        refuse_inner_terminals(batch)
        chains, claimed = waiting.claim(batch)
        members = np.split(chains.order, chains.edges[1:])
        may_go_on = ~has_ending(batch) & (Places.of(batch.provenance, len(batch)).start_step >= 0)
        still_open = {}
        for chain in chains.lasts.argsort().tolist():
            pieces, last = claimed[chain] or [], int(chains.lasts[chain])
            if may_go_on[last]:
                pieces.append(batch[members[chain]])  # a copy: a view would keep `batch` alive
                still_open[last] = pieces
            elif len(members[chain]) == 1:
                yield _join([*pieces, batch[last]])
            else:
                yield _join([*pieces, batch[members[chain]]])
        waiting.leave(batch, still_open)
    yield from map(_join, waiting)


def _join(pieces: list[TrajectoryBatch]) -> TrajectoryBatch:
    return (
        pieces[0] if len(pieces) == 1 else TrajectoryBatch.concatenate(*pieces)
    ).join_fragments()
