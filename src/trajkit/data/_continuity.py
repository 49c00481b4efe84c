"""The two rules for which trajectories belong together. Replay's kernels apply the same ones.

A fragment *continues* a trajectory that was cut if they have the same `stream_id` and `episode_id`,
its `start_step` is where the other stopped, and its first observation is the other's last.

A trajectory *follows* another in its lane if it continues it. It also does if it starts an episode,
the other ends one, they have the same `stream_id` and `lane`, and its `lane_step` is where the
other stopped. Without a `lane_step`, the other must be the lane's previous one in the batch.

Samplers with one seed repeat all these numbers. So each trajectory, in batch order, takes the
earlier one that fits and is not taken, and nothing is guessed: where several fit, it takes none.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._immutable import stored
from trajkit.data._nested import Columns
from trajkit.data._trajectory_columns import UNKNOWN, TrajectoryColumns, has_ending

T = TypeVar("T")

NONE = -1

_Fits = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Places(NamedTuple):
    """The provenance of N trajectories as int64 `[N]`, UNKNOWN where they lack it."""

    stream_id: np.ndarray
    episode_id: np.ndarray
    start_step: np.ndarray
    lane: np.ndarray
    lane_step: np.ndarray

    @classmethod
    def of(cls, provenance: Mapping[str, object] | None, count: int) -> "Places":
        given = provenance or {}
        return cls._make(
            columns.as_array(given[key]).astype(np.int64, copy=False)
            if key in given
            else np.full(count, UNKNOWN)
            for key in cls._fields
        )

    def keys(self, steps_on: np.ndarray | int = 0) -> np.ndarray:
        """`[N, 3]`: the stream, the episode and the step, so many steps after each start."""
        steps = np.add(self.start_step, steps_on, dtype=np.int64)
        return np.stack([self.stream_id, self.episode_id, steps], 1)


def joined_provenance(
    batches: Sequence[TrajectoryColumns], given: Sequence[dict[str, np.ndarray] | None]
) -> dict[str, np.ndarray]:
    """The provenance `given` of the batches end to end, UNKNOWN where one lacks a key."""
    parts = [own or {} for own in given]
    joined = {}
    for key in max(parts, key=len):
        try:
            found = list(map(operator.itemgetter(key), parts))
        except KeyError:
            found = [own.get(key, np.full(len(each), UNKNOWN)) for own, each in zip(parts, batches)]
        joined[key] = np.concatenate(found, dtype=np.int64)  # or uint64 and int64 would give floats
    return joined


class Cuts(NamedTuple):
    """Where M trajectories of earlier batches were cut.

    Attributes:
        keys: `[M, 3]`: the stream, episode and step at which each would go on.
        observations: `[M, ...]`: their last ones. With None, no observations are compared.
        are_alike: Says of several that fit one fragment whether it makes no difference which it
            continues.
    """

    keys: np.ndarray
    observations: Columns | None
    are_alike: Callable[[np.ndarray], bool] | None = None


def continued(batch: TrajectoryColumns, cuts: Cuts | None = None) -> np.ndarray:
    """`[N]`: what each trajectory continues, or NONE. M `cuts` are numbered before the batch."""
    links = np.full(len(batch), NONE)
    places = Places.of(batch.provenance, len(batch))
    if not len(later := np.flatnonzero(places.start_step > 0)):
        return links
    earlier = np.flatnonzero(~has_ending(batch) & (places.start_step >= 0))
    keys, n_cuts = places.keys(batch.lengths)[earlier], 0 if cuts is None else len(cuts.keys)
    if cuts is not None:
        keys, earlier = np.concatenate([cuts.keys, keys]), np.r_[:n_cuts, n_cuts + earlier]

    def fits(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        same = np.ones(len(left), bool)
        if not len(left):  # so nothing is fetched from JAX
            return same
        observations, lasts = stored(batch, "observations"), stored(batch, "last_observations")
        sources = [(left >= n_cuts, lasts, n_cuts)]
        if cuts is not None:
            if cuts.observations is None:
                return same
            sources.append((left < n_cuts, cuts.observations, 0))
        for chosen, source, offset in sources:
            if count := int(chosen.sum()):
                firsts = columns.take(observations, batch._starts[right[chosen] - n_cuts])
                same[chosen] = _equal_rows(
                    firsts, columns.take(source, left[chosen] - offset), count
                )
        return same

    def are_alike(left: np.ndarray) -> bool:
        return bool(cuts and cuts.are_alike and left.max() < n_cuts and cuts.are_alike(left))

    links[later] = _match(keys, earlier, places.keys()[later], n_cuts + later, fits, are_alike)
    return links


def follows_ending(places: Places, lengths: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`[N]`: the ended trajectory after which each one starts its lane's next episode, or NONE."""
    links, starts = np.full(len(ends), NONE), places.start_step == 0
    is_counted = places.lane_step >= 0
    earlier, later = np.flatnonzero(ends & is_counted), np.flatnonzero(starts & is_counted)
    keys = np.stack([places.stream_id, places.lane, places.lane_step], 1)
    stops = keys[earlier]
    stops[:, 2] += lengths[earlier].astype(np.int64)
    links[later] = _match(stops, earlier, keys[later], later)

    others = np.flatnonzero(~is_counted & (places.start_step >= 0))
    others = others[places.lane[others].argsort(kind="stable")]
    earlier, later = others[:-1], others[1:]
    follows = (places.lane[earlier] == places.lane[later]) & ends[earlier] & starts[later]
    links[later[follows]] = earlier[follows]
    return links


def followed(batch: TrajectoryColumns) -> np.ndarray:
    """`[N]`: the trajectory that each one follows in its lane, or NONE."""
    places, lengths = Places.of(batch.provenance, len(batch)), batch.lengths.astype(np.int64)
    links, steps = continued(batch), places.lane_step
    is_next = np.where(
        steps >= 0,
        (steps[links] >= 0) & ((steps + lengths)[links] == steps),
        links < np.arange(len(links)),
    )
    return np.where(
        is_next & (links != NONE), links, follows_ending(places, lengths, has_ending(batch))
    )


class Chains(NamedTuple):
    """Linked trajectories as C chains, which are in the order of their first members.

    Attributes:
        order: `[N]`: the members of one chain after another.
        firsts, lasts: `[C]`: each chain's first and last member.
        edges: `[C]`: where each chain begins in `order`.
    """

    order: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, links: np.ndarray) -> "Chains":
        """From `[N]`: the member before each, or NONE."""
        depths = (links != NONE).astype(np.int64)
        heads = np.where(depths, links, np.arange(len(links)))
        while (further := depths[heads]).any():  # each pass doubles the distance covered
            depths, heads = depths + further, heads[heads]
        order = np.lexsort((depths, heads))
        edges = np.flatnonzero(depths[order] == 0)
        return cls(order, order[edges], order[np.append(edges[1:], len(order)) - 1], edges)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """`[C, ...]` from a row for each member."""
        return np.add.reduceat(values[self.order], self.edges)

    def rows(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """`[S]`: the members' rows, chain by chain."""
        return columns.ranges(starts[self.order], lengths[self.order])


Waiting: TypeAlias = dict[tuple[int, ...], list[tuple[Columns, T]]]
"""By the place of the next fragment: each cut trajectory's last observation, and its value."""


class OpenEpisodes(Generic[T]):
    """Keeps a value for each trajectory that was cut, until a later batch continues it."""

    def __init__(self, waiting: Waiting[T] | None = None) -> None:
        self.waiting: Waiting[T] = waiting or {}

    def claim(
        self, batch: TrajectoryColumns, are_alike: Callable[[list[T]], bool] = lambda _: False
    ) -> tuple[Chains, list[T | None]]:
        """The batch's fragments by episode, and for each chain the value that it takes over.

        `are_alike` is that of `Cuts`, but is given the values.
        """
        starts = map(tuple, Places.of(batch.provenance, len(batch)).keys().tolist())
        found = [(key, own) for key in dict.fromkeys(starts) for own in self.waiting.get(key, ())]
        cuts = None
        if found:
            lasts = columns.concatenate([last for _, (last, _) in found], "observations")
            keys, kept = np.array([key for key, _ in found]), [value for _, (_, value) in found]
            cuts = Cuts(keys, lasts, lambda rows: are_alike([kept[row] for row in rows]))
        links = continued(batch, cuts)
        chains = Chains.of(np.maximum(links - len(found), NONE))
        values: list[T | None] = []
        for link in links[chains.firsts].tolist():
            values.append(None if link == NONE else self._remove(*found[link]))
        return chains, values

    def leave(self, batch: TrajectoryColumns, values: Mapping[int, T]) -> None:
        """Keep a value for each of these trajectories of the batch, by its index."""
        keys = Places.of(batch.provenance, len(batch)).keys(batch.lengths)
        lasts = columns.take(stored(batch, "last_observations"), np.array(list(values), np.intp))
        lasts = columns.fetch(lasts)
        for row, (index, value) in enumerate(values.items()):
            last = columns.take(lasts, np.array([row]))  # a view would keep the others alive
            self.waiting.setdefault(tuple(keys[index].tolist()), []).append((last, value))

    def discard(self, is_abandoned: Callable[[T], bool]) -> None:
        """Stop waiting for some."""
        for key, entries in list(self.waiting.items()):
            for entry in entries:
                if is_abandoned(entry[1]):
                    self._remove(key, entry)

    def __iter__(self) -> Iterator[T]:
        return (value for entries in self.waiting.values() for _, value in entries)

    def _remove(self, key: tuple[int, ...], entry: tuple[Columns, T]) -> T:
        self.waiting[key] = [other for other in self.waiting[key] if other is not entry]
        if not self.waiting[key]:
            del self.waiting[key]
        return entry[1]


def _equal_rows(first: Columns, second: Columns, count: int) -> np.ndarray:
    if columns.describe(first) != columns.describe(second):
        return np.zeros(count, bool)
    return columns.equal_rows(first, second, count)


def _match(
    left_keys: np.ndarray,
    left: np.ndarray,
    right_keys: np.ndarray,
    right: np.ndarray,
    fits: _Fits | None = None,
    are_alike: Callable[[np.ndarray], bool] | None = None,
) -> np.ndarray:
    """For each of `right`, the one of `left` that has its key and `fits` it, or NONE."""
    matches = np.full(len(right), NONE)
    if not len(left) or not len(right):
        return matches
    keys = np.concatenate([left_keys, right_keys])
    order = np.lexsort(keys.T[::-1])  # stable, so those of `left` come first among equals
    keys, n_left = keys[order], len(left)
    edges = np.flatnonzero(np.concatenate([[True], (keys[1:] != keys[:-1]).any(1), [True]]))
    starts, stops = edges[:-1], edges[1:]
    has_both = (order[starts] < n_left) & (order[stops - 1] >= n_left)
    is_pair = stops - starts == 2

    pairs = starts[has_both & is_pair]
    found, rows = left[order[pairs]], order[pairs + 1] - n_left
    matches[rows] = found if fits is None else np.where(fits(found, right[rows]), found, NONE)
    crowded = has_both & ~is_pair
    for start, stop in zip(starts[crowded].tolist(), stops[crowded].tolist()):
        members = order[start:stop]
        rows = members[members >= n_left] - n_left
        matches[rows] = _match_in_turn(
            left[members[members < n_left]], right[rows], fits, are_alike
        )
    return matches


def _match_in_turn(
    left: np.ndarray,
    right: np.ndarray,
    fits: _Fits | None,
    are_alike: Callable[[np.ndarray], bool] | None,
) -> list[int]:
    """The same where all have one key. Those that are out of order are matched last."""

    def fitting(candidates: np.ndarray, later: int) -> list[int]:
        if fits is not None:
            candidates = candidates[fits(candidates, np.full(len(candidates), later))]
        return candidates.tolist()

    matches = dict.fromkeys(right.tolist(), NONE)
    for later in matches:
        found = fitting(left[left < later], later)
        if len(found) == 1 or (found and are_alike and are_alike(np.array(found))):
            matches[later], left = found[0], left[left != found[0]]
    choices = {later: fitting(left, later) for later, found in matches.items() if found == NONE}
    wanted = [each for found in choices.values() for each in found]
    for later, found in choices.items():
        if len(found) == 1 and wanted.count(found[0]) == 1:
            matches[later] = found[0]
    return list(matches.values())
