"""`episode_totals` for batches that the stepping loop did not assemble itself."""

import itertools

import numpy as np

from trajkit._loop.ledger import Fragments, Ledger
from trajkit._state import State
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    TERMINAL,
    OpenEpisodes,
    Places,
    Totals,
    columns,
    logged,
    stored,
    totals,
)

_SPARE_SLOT = 0  # for whole episodes, which leave nothing to keep


class Totaller:
    """Follows the episodes in one worker's batches by their provenance."""

    def __init__(self, state: State | None = None) -> None:
        self._ledger = Ledger(1, state and state["ledger"])
        # Each one's lane, and its slot in the ledger.
        self._open = OpenEpisodes[tuple[int, int]](state["open"] if state else None)

    def state(self) -> State:
        """What the constructor takes to go on from here."""
        return {"ledger": self._ledger.state(), "open": self._open.waiting}

    def add(self, batch: TrajectoryBatch) -> Totals:
        """Take the next batch, and return its totals. Its own stay where no others are known."""
        given = dict(batch.episode_totals)
        infos = logged.fetch(stored(batch, "env_infos"), logged.STEP_KEYS)
        if "reward" not in infos and batch.is_whole.all():
            return given
        chains, claimed = self._open.claim(batch)
        places = Places.of(batch.provenance, len(batch))
        lanes, start_steps = places.lane[chains.firsts], places.start_step[chains.firsts]
        moved_on = set(lanes.tolist())
        self._open.discard(lambda episode: episode[0] in moved_on)
        end_types = batch.step_types[batch._stops[chains.lasts] - 1]
        is_cut = end_types < TERMINAL

        slots = np.array([_SPARE_SLOT if episode is None else episode[1] for episode in claimed])
        lacks_start = (slots == _SPARE_SLOT) & (start_steps != 0)
        in_pieces = chains.firsts != chains.lasts
        self._give_slots(slots, (slots == _SPARE_SLOT) & (is_cut | lacks_start | in_pieces))
        if lacks_start.any():
            self._ledger.lose(slots[lacks_start])
        rows = chains.rows(batch._starts, batch.lengths)
        fragments = Fragments(
            slots,
            np.abs(start_steps),  # an unknown one must not be taken for 0
            chains.sums(batch.lengths.astype(np.int64)),
            end_types,
            batch.rewards[rows],
            columns.take(infos, rows),
        )
        found = self._ledger.add(fragments, lanes=lanes, in_pieces=in_pieces)
        left_open = zip(lanes[is_cut].tolist(), slots[is_cut].tolist())
        self._open.leave(batch, dict(zip(chains.lasts[is_cut].tolist(), left_open)))
        scores = {key: found.pop(key) for key in totals.SCORE_KEYS if key in found}
        known = np.flatnonzero(found["span"][:, 1] if found else [])
        result = totals.put(given, len(batch), chains.lasts[known], columns.take(found, known))
        return totals.put({}, len(batch), chains.lasts, scores) | result

    def _give_slots(self, slots: np.ndarray, lacking: np.ndarray) -> None:
        taken = {_SPARE_SLOT, *slots.tolist(), *(slot for _, slot in self._open)}
        free = itertools.filterfalse(taken.__contains__, itertools.count())
        slots[lacking] = list(itertools.islice(free, int(lacking.sum())))
        self._ledger.make_room(int(slots.max()) + 1)


def with_totals(batch: TrajectoryBatch, episode_totals: Totals) -> TrajectoryBatch:
    """The batch with these in place of its own."""
    if not episode_totals and not batch.episode_totals:
        return batch
    fields = {**batch._stored_fields(), "episode_totals": episode_totals}
    return TrajectoryBatch._trusted(batch.env_spec, **fields)
