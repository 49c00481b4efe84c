"""A sum tree: choosing slots in proportion to their masses."""

import numpy as np

from trajkit._util.jit import kernel

_FAN_BITS = 3
_FAN = 2**_FAN_BITS  # children a node: the float64s in a cache line


class SumTree:
    """`size` masses, at first 0, under levels of sums.

    A sum is always recomputed from its children, never adjusted by a difference. So no error
    accumulates, and the tree depends on the masses alone and not on how they came to be.
    """

    def __init__(self, size: int) -> None:
        widths = [-(-size // _FAN) * _FAN]
        while widths[-1] > _FAN:
            widths.append(-(-widths[-1] // _FAN**2) * _FAN)
        # Where each level starts, from the leaves up. The root is last.
        self._levels = np.cumsum([0, *widths], dtype=np.int64)
        nodes = np.zeros(self._levels[-1] + 1 + _FAN)
        aligned = -nodes.ctypes.data // nodes.itemsize % _FAN
        self._nodes = nodes[aligned : aligned + self._levels[-1] + 1]
        self.masses = self._nodes[:size]

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return self._nodes.item(-1)

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:
        """Set the float64 masses of int64 slots. Where a slot repeats, the last one counts."""
        _set(self._nodes, self._levels, slots, masses)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The slot at each of these fractions of a positive total. Never one of mass 0."""
        slots = np.zeros(len(fractions), np.int64)
        _find(self._nodes, self._levels, fractions * self.total, slots)
        return slots

    def draw(self, fractions: np.ndarray, oldest: int) -> tuple[np.ndarray, np.ndarray]:
        """As `find`, but gives step ids, and for each the least drawn mass divided by its own."""
        ids, ratios = self.find(fractions), np.empty(len(fractions))
        _slots_to_ids(self.masses, ids, oldest, ratios)
        return ids, ratios

    def held(
        self, ids: np.ndarray, masses: np.ndarray, oldest: int, limit: float
    ) -> tuple[np.ndarray, float]:
        """The slots of a ring's steps from `oldest` on, and their greatest mass.

        It overwrites both arrays, so that `masses` begins with those of the slots. If any mass is
        above `limit`, that one is returned.
        """
        count, top = _ids_to_slots(ids, masses, oldest, len(self.masses), limit)
        return ids[:count], top


@kernel
def _slots_to_ids(masses: np.ndarray, slots: np.ndarray, oldest: int, ratios: np.ndarray) -> None:
    least, first = np.inf, oldest % len(masses)
    for index, slot in enumerate(slots):
        ratios[index] = masses[slot]
        least = min(least, masses[slot])
        slots[index] = oldest + slot - first + (len(masses) if slot < first else 0)
    for index in range(len(ratios)):
        ratios[index] = least / ratios[index]


@kernel
def _ids_to_slots(
    ids: np.ndarray, masses: np.ndarray, oldest: int, size: int, limit: float
) -> tuple[int, float]:
    """Move the steps that are still held to the front. Returns their count and greatest mass."""
    count, top = 0, 0.0
    for index in range(len(ids)):
        if masses[index] > limit:
            return 0, masses[index]
        if ids[index] >= oldest:
            top = max(top, masses[index])
            ids[count], masses[count] = ids[index] % size, masses[index]
            count += 1
    return count, top


# These two go level by level, so that the cache misses of different slots overlap.


@kernel
def _set(nodes: np.ndarray, levels: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> None:
    for index in range(len(slots)):
        nodes[slots[index]] = masses[index]
    for level in range(1, len(levels)):
        done = -1
        for slot in slots:
            parent = slot >> (_FAN_BITS * level)
            if parent != done:
                first, total = levels[level - 1] + parent * _FAN, 0.0
                for child in range(_FAN):
                    total += nodes[np.uint64(first + child)]
                nodes[levels[level] + parent] = total
                done = parent


@kernel
def _find(nodes: np.ndarray, levels: np.ndarray, rests: np.ndarray, slots: np.ndarray) -> None:
    u = np.uint64  # an unsigned index needs no test for being negative
    firsts, starts = np.empty(len(slots)), np.zeros(_FAN)
    for level in range(len(levels) - 2, -1, -1):
        offset = levels[level]
        # A loop that only loads keeps the most cache misses under way at once.
        for index in range(len(slots)):
            firsts[index] = nodes[u(offset + slots[index] * _FAN)]
        for index in range(len(slots)):
            first, rest = offset + slots[index] * _FAN, rests[index]
            # The last child that starts at or before `rest`, by counting, which needs no branch.
            chosen, start = 0, firsts[index]
            for child in range(1, _FAN):
                starts[child] = start
                chosen += start <= rest
                start += nodes[u(first + child)]
            while nodes[u(first + chosen)] == 0 and chosen:  # rounding put `rest` past the end
                chosen -= 1
            slots[index] = slots[index] * _FAN + chosen
            rests[index] = rest - starts[u(chosen)]
