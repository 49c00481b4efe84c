"""A batch as a record, and reading it back whole or in part."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from trajkit._state import KEY, is_ours, with_attributes
from trajkit._util.arguments import check_limit
from trajkit.data import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import (
    STEP_FIELDS,
    TERMINAL,
    TRAJECTORY_FIELDS,
    check_lengths,
    columns,
    logged,
    refuse_inner_terminals,
    starts_mid_episode,
    totals,
)
from trajkit.io import _values as values
from trajkit.io._arrays import StoredArray, map_file
from trajkit.io._objects import StoredObjects
from trajkit.io._records import NewRecord, StoredRecord, read_tree, stored_arrays
from trajkit.io._spaces import build_spec, describe_spaces

_KNOWN = "last_observation_known"
_TOTALS = "episode_totals"
_EPISODE_REWARDS = "episode_rewards"  # the one array that all the totals' spans are of
# These are small, and validated.
_NEVER_MAPPED = ("lengths", "step_types", "rewards", "provenance", _KNOWN, _TOTALS)
# Readers of format 1 refuse other keys in `provenance`, and pass over fields that they do not know.
_FORMAT_1_PROVENANCE = ("episode_id", "start_step", "lane", "policy_version")
_MORE_PROVENANCE = "more_provenance"


def batch_record(batch: TrajectoryBatch | TimeStepBatch, *, with_spaces: bool = True) -> NewRecord:
    if not is_ours(type(batch)) and (added := sorted(with_attributes(batch, None).keys() - {KEY})):
        raise ValueError(
            f"A file has no place for this {type(batch).__name__}'s own attributes, {added}. Put "
            "them in its infos, or use save_checkpoint. To leave them out, save "
            f"{'TrajectoryBatch' if isinstance(batch, TrajectoryBatch) else 'TimeStepBatch'}"
            ".concatenate(batch)."
        )
    summary: dict[str, object] = {"kind": "time_steps", "steps": len(batch.rewards)}
    if isinstance(batch, TrajectoryBatch):
        refuse_inner_terminals(batch)
        summary.update(kind="batch", trajectories=len(batch))
    summary["max_episode_length"] = check_limit(batch.env_spec.max_episode_length)
    spaces = {"spaces": describe_spaces(batch.env_spec, batch)} if with_spaces else {}
    fields = batch._fields()
    if _KNOWN in fields and fields[_KNOWN].all():
        del fields[_KNOWN]
    if carried := dict(fields.pop(_TOTALS, {})):
        if "rewards" in carried:
            fields[_EPISODE_REWARDS], _ = totals.flat_rewards(carried)
            del carried["rewards"]
        fields[_TOTALS] = carried
    provenance = fields.get("provenance") or {}
    if more := {key: provenance[key] for key in provenance if key not in _FORMAT_1_PROVENANCE}:
        fields["provenance"] = {key: provenance[key] for key in provenance if key not in more}
        fields[_MORE_PROVENANCE] = more
    # A reader of format 1 would take the zeros of a lost observation for a real one.
    return NewRecord(summary, {**spaces, **fields}, 2 if _KNOWN in fields else 1)


def read_spec(file: BinaryIO, record: StoredRecord) -> EnvSpec:
    spaces = read_tree(file, record.content["spaces"])
    return build_spec(spaces, record.summary["max_episode_length"])


def read_counts(record: StoredRecord) -> tuple[int, int]:
    """The numbers of trajectories and of steps that a batch's header declares."""
    if record.summary["kind"] != "batch":
        raise ValueError(f"expected a batch, but found {record.summary['kind']!r}")
    count, steps = (values.parse_size(record.summary[key]) for key in ("trajectories", "steps"))
    if not 1 <= count <= steps <= record.data_bytes:
        raise ValueError(f"a batch cannot hold the {count} trajectories and {steps} steps declared")
    return count, steps


def read_time_steps(file: BinaryIO, record: StoredRecord, mapped: bool) -> TimeStepBatch:
    fields = {name: record.content[name] for name in TimeStepBatch._FIELDS}
    for tree in fields.values():
        _check_rows(tree, record.summary["steps"])
    return TimeStepBatch(read_spec(file, record), **_read_fields(file, fields, mapped))


def _check_rows(tree: object, rows: int) -> None:
    """Anything but an array would be read whole, whichever rows were asked for."""
    for _, leaf in columns.leaves(tree):
        if not isinstance(leaf, StoredArray | StoredObjects):
            raise ValueError(f"expected a column, but found a {type(leaf).__name__}")
        if leaf.shape[:1] != (rows,):
            raise ValueError(f"{leaf.name} has shape {leaf.shape}, not {rows} rows")


def _read_fields(file: BinaryIO, fields: dict[str, object], mapped: bool) -> dict[str, Any]:
    mapping = map_file(file) if mapped else None
    return {
        name: columns.freeze(
            read_tree(file, tree, None, None if name in _NEVER_MAPPED else mapping)
        )
        for name, tree in fields.items()
    }


class StoredBatch:
    """A batch in a file. Its lengths are in memory; the methods read and validate the rest."""

    def __init__(self, file: BinaryIO, record: StoredRecord, env_spec: EnvSpec) -> None:
        self.count, self.steps = read_counts(record)
        self._env_spec = env_spec
        self.fields = {name: record.content[name] for name in STEP_FIELDS + TRAJECTORY_FIELDS}
        for name in filter(record.content.__contains__, (_KNOWN, _TOTALS)):
            self.fields[name] = record.content[name]
        self._content = record.content
        if _MORE_PROVENANCE in record.content:
            self.fields["provenance"] = self.fields["provenance"] | record.content[_MORE_PROVENANCE]
        for name, tree in self.fields.items():
            if tree is not None:
                _check_rows(tree, self.steps if name in STEP_FIELDS else self.count)
        lengths = check_lengths(self.fields["lengths"].read(file))
        self._bounds = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        # Checking the greatest too, since a sum can wrap around.
        if int(lengths.max()) > self.steps or self._bounds[-1] != self.steps:
            raise ValueError(f"lengths do not add up to the {self.steps} steps")
        # The steps that a learner would bootstrap from an observation that was lost.
        self.rows_without_outcome = np.zeros(0, np.int64)
        if _KNOWN in self.fields:
            rows = self._bounds[1:][~self.fields[_KNOWN].read(file)] - 1
            self.rows_without_outcome = rows[self.fields["step_types"].read(file)[rows] != TERMINAL]

    def read(self, file: BinaryIO, mapped: bool = False) -> TrajectoryBatch:
        return self._batch(file, _read_fields(file, self.fields, mapped))

    def read_outline(self, file: BinaryIO, env_infos: Sequence[str]) -> TrajectoryBatch:
        """Mapped, and with only these of the steps' infos. What tells episodes apart is sound."""
        infos = logged.select(self.fields["env_infos"], env_infos)
        fields = {**self.fields, "env_infos": infos, "agent_infos": {}, "last_agent_infos": {}}
        batch = self._batch(file, _read_fields(file, fields, True))
        for stored in stored_arrays((fields["last_observations"], fields["episode_infos"], infos)):
            stored.verify(file)
        for row in self._bounds[:-1][starts_mid_episode(batch)].tolist():
            read_tree(file, fields["observations"], range(row, row + 1))
        return batch

    def read_trajectories(self, file: BinaryIO, chosen: range) -> TrajectoryBatch:
        rows = range(self._bounds[chosen.start], self._bounds[chosen.stop])
        fields = {
            name: read_tree(file, tree, rows if name in STEP_FIELDS else chosen)
            for name, tree in self.fields.items()
        }
        return self._batch(file, fields)

    def _batch(self, file: BinaryIO, fields: dict[str, Any]) -> TrajectoryBatch:
        if (spans := fields.get(_TOTALS, {}).get("span")) is not None:
            is_given = spans.any(1, keepdims=True)
            stop = int(spans.max())
            start = int(spans.min(initial=stop, where=is_given))
            block = self._content[_EPISODE_REWARDS].read(file, range(start, stop))
            fields[_TOTALS] = fields[_TOTALS] | totals.with_rewards(
                block, (spans - start) * is_given
            )
        return TrajectoryBatch(self._env_spec, **columns.freeze(fields))

    def read_steps(self, file: BinaryIO, rows: range) -> TimeStepBatch:
        """A run of steps, which may begin and end anywhere in a trajectory."""
        fields = {
            name: read_tree(file, self.fields[name], rows)
            for name in STEP_FIELDS
            if name != "observations"
        }
        ahead = range(rows.start, min(rows.stop + 1, self.steps))
        seen = read_tree(file, self.fields["observations"], ahead)
        stops = self._bounds[1:]
        ended = range(*np.searchsorted(stops, [rows.start, rows.stop], "right"))
        following = columns.put(
            columns.take(seen, np.minimum(np.arange(1, len(rows) + 1), len(ahead) - 1)),
            stops[ended.start : ended.stop] - 1 - rows.start,
            read_tree(file, self.fields["last_observations"], ended),
        )
        observations = columns.take(seen, np.arange(len(rows)))  # a view would keep a row more
        return TimeStepBatch(self._env_spec, observations, next_observations=following, **fields)
