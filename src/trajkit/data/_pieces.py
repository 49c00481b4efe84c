"""Cutting trajectories into pieces, and joining pieces. The functions give a batch's fields."""

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data import _history, _totals
from trajkit.data._continuity import Chains
from trajkit.data._infos import concatenate_infos, mask_key
from trajkit.data._nested import Columns
from trajkit.data._step_type import FIRST, MID
from trajkit.data._trajectory_columns import STEP_FIELDS, UNKNOWN, TrajectoryColumns, from_sampler

Fields = dict[str, Columns | None]

_FROM_FIRST_PIECE = ("history", "provenance")


def chunk(batch: TrajectoryColumns, length: int) -> Fields:
    """In pieces of at most `length` steps."""
    counts = -(-batch.lengths.astype(np.int64) // length)
    owners = np.repeat(np.arange(len(batch)), counts)
    return cut(batch, owners, columns.ranges(np.zeros_like(counts), counts) * length)


def cut(batch: TrajectoryColumns, owners: np.ndarray, offsets: np.ndarray) -> Fields:
    """With a piece from step `offsets[i]` of trajectory `owners[i]`. They cover it, in order."""
    starts = batch._starts[owners] + offsets
    later = np.flatnonzero(offsets)  # pieces that start at a new cut; `later - 1` end at one
    cuts = starts[later]
    own = batch._stored_fields()

    fields: Fields = {
        **own,
        "lengths": np.diff(starts, append=batch.n_steps),
        "last_observations": columns.put(
            columns.take(own["last_observations"], owners),
            later - 1,
            columns.take(own["observations"], cuts),
        ),
        "episode_infos": columns.take(own["episode_infos"], owners),
        "history": _history.of_pieces(batch, owners, starts, later),
    }
    if "last_observation_known" in own:
        fields["last_observation_known"] = known = own["last_observation_known"][owners]
        known[later - 1] = True
    if (last_infos := own["last_agent_infos"]) and len(cuts):
        wanted = {*last_infos, *map(mask_key, last_infos)}
        shared = {key: column for key, column in own["agent_infos"].items() if key in wanted}
        joined = concatenate_infos(
            [last_infos, columns.take(shared, cuts)], [len(batch), len(cuts)]
        )
        source = owners.copy()
        source[later - 1] = len(batch) + np.arange(len(cuts))
        fields["last_agent_infos"] = columns.take(joined, source)
    if batch.provenance is not None:
        fields["provenance"] = provenance = columns.take(batch.provenance, owners)
        for key in provenance.keys() & {"start_step", "lane_step"}:
            steps = provenance[key].astype(np.int64)  # uint64 would give floats
            provenance[key] = np.where(steps >= 0, steps + offsets, steps)
    if batch.provenance is not None or batch.episode_totals:
        fields["episode_totals"] = _totals_of_pieces(batch, owners, later)
    return fields


def split_at_terminals(batch: TrajectoryColumns, rows: np.ndarray) -> Fields:
    """With a new episode after each of `rows`, which are inside trajectories."""
    starts = np.union1d(batch._starts, rows + 1)
    owners, fresh = batch._stops.searchsorted(starts, "right"), starts.searchsorted(rows + 1)
    fields = cut(batch, owners, starts - batch._starts[owners])
    fields["step_types"] = step_types = batch.step_types.copy()
    step_types[rows[step_types[rows + 1] == MID] + 1] = FIRST
    for _, before in columns.leaves(fields["history"] or {}):
        columns.put(before, fresh, columns.zeros(before, len(fresh)))
    for _, numbers in columns.leaves(fields["provenance"] or {}):
        numbers[fresh] = np.array(UNKNOWN).astype(numbers.dtype)
    return fields


def join(batch: TrajectoryColumns, chains: Chains) -> Fields:
    """With one trajectory for each chain."""
    fields, rows = batch._stored_fields(), chains.rows(batch._starts, batch.lengths)
    for name, value in fields.items():
        if name in STEP_FIELDS:
            fields[name] = columns.take(value, rows)
        elif value is not None:
            chosen = chains.firsts if name in _FROM_FIRST_PIECE else chains.lasts
            fields[name] = columns.take(value, chosen)
    return {**fields, "lengths": chains.sums(batch.lengths.astype(np.int64))}


def _totals_of_pieces(batch: TrajectoryColumns, owners: np.ndarray, later: np.ndarray) -> Columns:
    """Each trajectory's are carried by its last piece."""
    is_cut = np.bincount(owners[later], minlength=len(batch)) > 0
    whole = np.flatnonzero(is_cut & batch.is_whole & from_sampler(batch))
    totals = _totals.with_whole_episodes(batch, whole) if len(whole) else batch.episode_totals
    lasts = np.flatnonzero(np.diff(owners, append=len(batch)))
    return _totals.put({}, len(owners), lasts, totals)
