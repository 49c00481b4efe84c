"""Choosing the step of an episode whose achieved goal is the new goal, in constant time.

The store links an episode's steps one to the next, and walking that list for every draw would
cost as much as the episode is long. So this index lists each run's ids side by side.
"""

import numpy as np

from trajkit._util.jit import kernel
from trajkit.replay._links import BLANK, NONE, PREVIOUS
from trajkit.replay._store import Store

FUTURE, FINAL, EPISODE = range(3)

# A run is three entries of `lists`, which say where in `lists` its ids are.
_START, _COUNT, _ROOM = range(3)
_HEADER = 3
# Entries of `counters`.
_LISTED = 0  # the id of the next step to list
_USED = 1  # entries of `lists`


class GoalIndex:
    """An index of one store, which is brought up to date each time it is used.

    A run that outgrows its room moves to the end of `lists`, with twice as much. Once that array
    is full, the steps that the store still holds are listed afresh, which drops all the rest.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        # For each slot, its run and its position in it. No run if its outcome is unknown.
        self._places = store.place.new_tables(np.empty((0, 2), np.int64), store.capacity)
        self._lists = np.empty(0, np.int64)
        self._counters = np.zeros(2, np.int64)

    def choose(
        self, slots: np.ndarray, fractions: np.ndarray, probability: float, strategy: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which of `slots` get a goal, as positions, and the pool rows that hold those goals."""
        store = self.store
        if self._counters.item(_LISTED) != store.added:
            self._catch_up()
        chosen, rows = np.empty(len(slots), np.int64), np.empty(len(slots), np.int64)
        tables = (store.links, self._places, self._lists, store.oldest)
        count = _choose(*tables, slots, fractions, probability, strategy, chosen, rows)
        return chosen[:count], rows[:count]

    def _catch_up(self) -> None:
        store, counters = self.store, self._counters

        def fits() -> bool:
            tables = (store.links, self._places, self._lists, counters)
            return _list_steps(*tables, store.oldest, store.added)

        if fits():
            return
        counters[:] = 0
        # With half of it free, the next rebuild is many steps away.
        while not fits() or 2 * counters[_USED] > len(self._lists):
            counters[:] = 0
            size = max(2 * len(self._lists), 3 * store.size + 64)
            self._lists = store.place.new_tables(self._lists, size)


@kernel
def _list_steps(
    links: np.ndarray,
    places: np.ndarray,
    lists: np.ndarray,
    counters: np.ndarray,
    oldest: int,
    added: int,
) -> bool:
    """Append each new step to its run. Returns whether there was room for all."""
    capacity = len(links)
    for step in range(max(oldest, counters[_LISTED]), added):
        slot, used = step % capacity, counters[_USED]
        previous = links[slot, PREVIOUS]
        if links[slot, -1] == BLANK:
            places[slot, 0] = NONE
        else:
            run = places[previous % capacity, 0] if previous >= oldest else NONE
            if run == NONE:
                if used + _HEADER > len(lists):
                    return False
                run, used = used, used + _HEADER
                lists[run + _START], lists[run + _COUNT], lists[run + _ROOM] = used, 0, 0
            start, count = lists[run + _START], lists[run + _COUNT]
            if count == lists[run + _ROOM]:
                is_last = start + count == used
                stop = used + 1 if is_last else used + 2 * count
                if stop > len(lists):
                    return False
                if not is_last:
                    for position in range(count):
                        lists[used + position] = lists[start + position]
                    lists[run + _START] = start = used
                lists[run + _ROOM], used = stop - start, stop
            lists[start + count], lists[run + _COUNT] = step, count + 1
            places[slot, 0], places[slot, 1] = run, count
        counters[_LISTED], counters[_USED] = step + 1, used
    return True


@kernel
def _choose(
    links: np.ndarray,
    places: np.ndarray,
    lists: np.ndarray,
    oldest: int,
    slots: np.ndarray,
    fractions: np.ndarray,
    probability: float,
    strategy: int,
    chosen: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Fill the start of `chosen` and `rows`, and return how far. Short loops overlap cache misses.

    A fraction below `probability` gets a goal, and how far below it is says which.
    """
    runs, count = np.empty(len(slots), np.int64), 0
    for index in range(len(slots)):
        chosen[count] = index
        runs[count], rows[count] = places[slots[index], 0], places[slots[index], 1]
        count += (fractions[index] < probability) & (places[slots[index], 0] != NONE)
    for index in range(count):
        start, size = lists[runs[index] + _START], lists[runs[index] + _COUNT]
        first = size - 1 if strategy == FINAL else rows[index]
        if strategy == EPISODE:
            first = 0
            if lists[start] < oldest:
                first = np.searchsorted(lists[start : start + size], oldest)
        offset = int(fractions[chosen[index]] / probability * (size - first))
        rows[index] = start + min(first + offset, size - 1)
    for index in range(count):
        rows[index] = lists[rows[index]]
    for index in range(count):
        rows[index] = links[rows[index] % len(links), -1]
    return count
