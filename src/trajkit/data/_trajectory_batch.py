"""TrajectoryBatch."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike

from trajkit._util.arguments import check_count
from trajkit.data import _columns as columns
from trajkit.data import _history, _paths, _pieces, _totals
from trajkit.data import _validation as validation
from trajkit.data._check import Finding, find_problems
from trajkit.data._continuity import NONE, Chains, continued, joined_provenance
from trajkit.data._dataframe import to_dataframe
from trajkit.data._immutable import check_batches, stored
from trajkit.data._infos import concatenate_infos
from trajkit.data._nested import BatchIndex, Columns, ColumnsLike, InfoMapping
from trajkit.data._padded_batch import PaddedBatch
from trajkit.data._spec import EnvSpec, common_spec
from trajkit.data._step_type import TERMINAL, TIMEOUT
from trajkit.data._time_step import TimeStepBatch
from trajkit.data._trajectory_columns import (
    STEP_FIELDS,
    TrajectoryColumns,
    inner_terminals,
    rows_with_outcomes,
)

if TYPE_CHECKING:
    import pandas


class TrajectoryBatch(TrajectoryColumns):
    """N trajectories with S steps in all, as flat columns. Immutable and validated.

    Dict and Tuple spaces give dicts and tuples of columns. The constructor keeps the arrays that
    it is given and marks them read-only; it copies only views of writable memory. A bad field
    raises ValueError. Batches are equal if their specs and columns are, apart from `provenance` and
    `episode_totals`, and NaN equals NaN.

    Its dicts are read-only too, as are the cells of its object columns. JAX takes the dicts as
    pytrees; to match one against an ordinary dict, pass it through `jax.device_put` first. For a
    type checker a column may be a dict or a tuple, so narrow it with `np.asarray`.

    An info that is stacked from steps has a dtype that holds all its values exactly, and bfloat16
    becomes float32. It is an object column if there is no such dtype, or if its longest string is
    over 256 characters and over four times the mean length.

    A sampler with `on_device=True` leaves the large columns on a device. Reading such a field
    copies it to the host, once. `trajkit.torch.to_torch` copies it directly from the device.

    Args:
        env_spec: The spaces that observations and actions belong to.
        observations: `[S, ...]`, the observation before each action.
        last_observations: `[N, ...]`, the observation after each trajectory's last action.
        actions: `[S, ...]`.
        rewards: `[S]`, or `[S, K]` for vector rewards.
        env_infos: A dict of `[S, ...]` columns from the env's steps.
        agent_infos: A dict of `[S, ...]` columns from the policy.
        step_types: `[S]` StepTypes.
        lengths: `[N]` integers that sum to S: the steps in each trajectory. Required.
        terminals: bool `[S]`, in place of `step_types`. Each trajectory then starts with FIRST,
            and one that reaches the spec's limit without a True ends with TIMEOUT. Returns and
            replay also stop at a True before a trajectory's last row; logs do not.
        episode_infos: A dict of `[N, ...]` columns from the env's resets.
        last_agent_infos: A dict of `[N, ...]` columns from the policy's `final_info`.
        history: What came before each trajectory, zeros at an episode's start: `action` and
            `reward`, `[N, ...]`, and for stacked frames `observations`, `[N, frames - 1, ...]`.
        provenance: Where each trajectory came from, as a dict of `[N]` integers: `episode_id`,
            `start_step`, `lane` and `policy_version`; and optionally `stream_id` and `lane_step`,
            which link a lane's episodes. With it, a trajectory counts as a sampler's: one with no
            ending was cut.
        last_observation_known: bool `[N]`, False where the final observation was lost, and
            `last_observations` holds zeros in its place. By default all True.
        episode_totals: Another batch's, for the same trajectories. Samplers and `chunk` make them.
        copy: Copy the arrays, and leave the caller's as they are.
    """

    def __init__(
        self,
        env_spec: EnvSpec,
        observations: ColumnsLike,
        last_observations: ColumnsLike,
        actions: ColumnsLike,
        rewards: ArrayLike,
        env_infos: InfoMapping,
        agent_infos: InfoMapping,
        step_types: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        *,
        terminals: ArrayLike | None = None,
        episode_infos: InfoMapping | None = None,
        last_agent_infos: InfoMapping | None = None,
        history: Mapping[str, Columns] | None = None,
        provenance: dict[str, np.ndarray] | None = None,
        last_observation_known: ArrayLike | None = None,
        episode_totals: InfoMapping | None = None,
        copy: bool = False,
    ) -> None:
        validation.check_spec(env_spec)
        lengths = validation.check_lengths(lengths)
        count, steps = len(lengths), int(lengths.sum())
        checked: dict[str, Columns] = {"lengths": lengths}
        for name, value, side, rows in (
            ("observations", observations, "observation_space", steps),
            ("last_observations", last_observations, "observation_space", count),
            ("actions", actions, "action_space", steps),
        ):
            checked[name] = validation.check_samples(name, value, env_spec, side, rows)
        validation.check_same_form(
            "last_observations",
            checked["last_observations"],
            "observations",
            checked["observations"],
        )
        checked["rewards"] = validation.check_rewards(rewards, steps)
        for name, infos, rows in (
            ("env_infos", env_infos, steps),
            ("agent_infos", agent_infos, steps),
            ("episode_infos", episode_infos, count),
            ("last_agent_infos", last_agent_infos, count),
        ):
            checked[name] = validation.check_infos(name, infos, rows)
        fields: dict[str, Columns | None] = {
            **checked,
            "history": validation.check_history(history, count, checked),
            "provenance": validation.check_provenance(provenance, count),
        }
        if last_observation_known is not None:
            fields["last_observation_known"] = validation.check_known(last_observation_known, count)
        if episode_totals:
            fields["episode_totals"] = validation.check_infos(
                "episode_totals", episode_totals, count
            )
            _totals.check(episode_totals, np.asarray(checked["rewards"]))
        fields["step_types"], terminals = validation.check_endings(
            step_types, terminals, lengths, env_spec.max_episode_length
        )
        if terminals is not None:
            fields["terminals"] = terminals
        self._adopt(env_spec, dict(columns.freeze(columns.copy_arrays(fields))) if copy else fields)

    @classmethod
    def concatenate(cls, *batches: TrajectoryBatch) -> TrajectoryBatch:
        """Join batches with equal spaces. An info key that some batches lack gets a mask.

        In `provenance`, a trajectory that lacks a key gets -1. The result has those parts of
        `history` that are known for every trajectory, and the largest episode limit.
        """
        check_batches(TrajectoryBatch, batches)
        attributes = [batch.__dict__ for batch in batches]
        given = set().union(*attributes)
        if "_on_device" in given:
            attributes = [{**batch.__dict__, **batch._on_device} for batch in batches]
        parts = {
            name: list(map(operator.itemgetter(name), attributes))
            for name in ("env_spec", *cls._FIELDS)
        }
        if "last_observation_known" in given:
            parts["last_observation_known"] = [batch.last_observation_known for batch in batches]
        env_spec = common_spec(parts.pop("env_spec"))
        fields: dict[str, Columns | None] = {}
        for name, values in parts.items():
            if name.endswith("_infos"):
                counted = parts["rewards" if name in STEP_FIELDS else "lengths"]
                sizes = list(map(len, counted)) if any(values) else None
                fields[name] = concatenate_infos(values, sizes) if sizes else {}
            elif name == "history":
                fields[name] = _history.concatenate(batches, values) if any(values) else None
            elif name == "provenance":
                fields[name] = joined_provenance(batches, values) if any(values) else None
            elif name == "lengths":  # numpy would join uint64 and int64 as floats
                fields[name] = np.concatenate(values, dtype=np.int64)
            else:
                fields[name] = columns.concatenate(values, name)
        if "episode_totals" in given:
            fields["episode_totals"] = _totals.concatenate(batches)
        return cls._trusted(env_spec, **fields)

    def split(self) -> list[TrajectoryBatch]:
        """A batch for each trajectory. They are views, which keep this batch's memory alive."""
        steps = list(map(slice, self._starts.tolist(), self._stops.tolist()))
        return self._split(len(self), dict.fromkeys(STEP_FIELDS, steps))

    def to_trajectory_list(self) -> list[dict[str, Any]]:
        """A dict of `[T, ...]` columns for each trajectory.

        The keys are observations, next_observations, actions, rewards, step_types, env_infos and
        agent_infos. The batch's other fields are there too, with one row, where they say something:
        episode_infos, last_agent_infos, last_observation_known, history, episode_totals and, with
        fragments or totals, provenance. The dicts may be changed; the arrays are read-only views.
        """
        return _paths.write_paths(self, TimeStepBatch._FIELDS)

    @classmethod
    def from_trajectory_list(
        cls, env_spec: EnvSpec, paths: Sequence[Mapping[str, object]]
    ) -> TrajectoryBatch:
        """A batch from one dict for each trajectory. The data is copied.

        Each has `actions`, `rewards`, `step_types` or `dones`, and optionally the other keys that
        `to_trajectory_list` gives. It has T + 1 `observations`, or T and `next_observations`. With
        T alone, its final observation is marked unknown.
        """
        return cls.concatenate(*_paths.read_paths(cls, env_spec, paths))

    def replace(self, **fields: ColumnsLike | EnvSpec | None) -> TrajectoryBatch:
        """A new batch with some constructor arguments changed. The others are not copied.

        Replacing `rewards`, `actions` or `observations` drops that part of `history`, unless
        `history` is given too. Other arrays for `rewards`, or for an info that logs read, drop
        what `episode_totals` knows of earlier fragments.
        """
        names = {"env_spec", "terminals", "copy", *self._FIELDS, *self._OPTIONAL_FIELDS}
        if unknown := fields.keys() - names:
            raise TypeError(f"TrajectoryBatch has no field {', '.join(sorted(unknown))}")
        kept = dict(columns.freeze(self._stored_fields()))
        if fields.get("terminals") is not None:
            kept["step_types"] = None
            if fields.keys().isdisjoint(("lengths", "env_spec")):  # timeouts and starts stay
                limit = self.env_spec.max_episode_length
                new, _ = validation.check_endings(None, fields["terminals"], self.lengths, limit)
                changes = self.terminals | (new == TERMINAL)
                kept["step_types"] = np.where(changes, new, self.step_types)
        elif "step_types" not in fields and len(inner_terminals(self)):
            kept["terminals"] = self.terminals
        if kept["history"] is not None:
            valid = {
                key: value
                for key, value in kept["history"].items()
                if _history.SOURCES[key] not in fields
            }
            kept["history"] = columns.freeze(valid) or None
        if "episode_totals" in kept:
            kept["episode_totals"] = columns.freeze(self._totals_after(fields))
        arguments: dict[str, Any] = {"env_spec": self.env_spec, **kept, **fields}
        on_device = {
            name: kept[name]
            for name in self._on_device
            if name not in fields and kept[name] is not None
        }
        checked = object.__new__(type(self))
        checked.__dict__["_inherited"] = kept.keys() - fields.keys()
        type(self).__init__(checked, **{**arguments, **columns.placeholders(on_device)})
        if not on_device:
            return checked
        if fields.get("copy"):
            on_device = {name: columns.clone(part) for name, part in on_device.items()}
        return self._trusted(checked.env_spec, **{**checked._fields(), **on_device})

    def chunk(self, length: int) -> TrajectoryBatch:
        """Cut the trajectories into pieces of at most `length` steps. No step changes.

        Where a piece ends at a new cut, its `last_agent_infos` are the next step's `agent_infos`.
        """
        return self._trusted(self.env_spec, **_pieces.chunk(self, check_count("length", length)))

    def cut(self, k: int, start: int, stop: int) -> TrajectoryBatch:
        """Steps `start` to `stop - 1` of trajectory `k`, with their history and provenance."""
        trajectory = self[operator.index(k)]
        start, stop, length = operator.index(start), operator.index(stop), trajectory.n_steps
        if not 0 <= start < stop <= length:
            raise ValueError(
                f"Trajectory {k} has {length} steps, so cut needs 0 <= start < stop <= {length}, "
                f"but got {start} and {stop}"
            )
        offsets = np.array(sorted({0, start, stop} - {length}))
        pieces = _pieces.cut(trajectory, np.zeros_like(offsets), offsets)
        return self._trusted(self.env_spec, **pieces)[int(start > 0)]

    def join_fragments(self) -> TrajectoryBatch:
        """With the fragments that continue one another as one trajectory, in place of the first.

        Other trajectories stay as they are. A joined one has the `policy_version` of its start.
        """
        if ((links := continued(self)) == NONE).all():
            return self
        return self._trusted(self.env_spec, **_pieces.join(self, Chains.of(links)))

    @overload
    def to_padded(self, **extra: ArrayLike) -> PaddedBatch[np.ndarray]: ...
    @overload
    def to_padded(self, **extra: ColumnsLike) -> PaddedBatch[Columns]: ...
    def to_padded(self, **extra: ColumnsLike) -> PaddedBatch[Columns]:
        """The columns as `[N, T, ...]`, padded with zeros. `valids` is False on the padding.

        `extra` are flat `[S, ...]` columns of your own, to be laid out in the same way. Read one as
        `padded["name"]` or `padded.name`; only the first passes a type checker.
        """
        return PaddedBatch.by_trajectory(self, extra)

    @overload
    def to_time_major(self, **extra: ArrayLike) -> PaddedBatch[np.ndarray]: ...
    @overload
    def to_time_major(self, **extra: ColumnsLike) -> PaddedBatch[Columns]: ...
    def to_time_major(self, **extra: ColumnsLike) -> PaddedBatch[Columns]:
        """The columns as `[T, lanes, ...]`, each lane's trajectories end to end, with `valids`.

        Lanes are those in `provenance`, in ascending order. Another sampler's lane, or the rest of
        one after a gap, is a further lane, as is each trajectory without provenance.
        `extra` are flat `[S, ...]` columns of your own, to be laid out in the same way. Read one as
        `padded["name"]` or `padded.name`; only the first passes a type checker.
        """
        return PaddedBatch.by_time(self, extra)

    def to_dataframe(self) -> pandas.DataFrame:
        """A row for each step, in the batch's order. It needs the extra `pandas`.

        `episode` counts as in `join_fragments()`, and `step` from the episode's start. Then come
        `step_type`, `trajectory` and the fields, as in `observations.goal.0`. An array of over 512
        values, such as a frame, is one cell. An info is missing where a step lacks it.
        """
        return to_dataframe(self)

    def minibatches(
        self, size: int, rng: np.random.Generator | int | None
    ) -> Iterator[tuple[np.ndarray, TimeStepBatch]]:
        """Shuffle all steps, and yield `(rows, steps)` for each `size`. The last may be smaller.

        `rows` are the steps' positions in the batch, so they also index your own `[S, ...]`
        columns, such as advantages. `rng` is a numpy generator or a seed. A step is left out if
        its next observation is unknown, unless it is TERMINAL.
        """
        size = check_count("size", size)
        shuffler = rng if hasattr(rng, "permutation") else np.random.default_rng(rng)
        usable = rows_with_outcomes(self)
        order = shuffler.permutation(self.n_steps if usable is None else usable)  # type: ignore[union-attr]
        flat = columns.freeze({name: stored(self, name) for name in TimeStepBatch._FIELDS})
        return (
            (rows, TimeStepBatch._trusted(self.env_spec, **columns.take(flat, rows)))
            for rows in (order[start : start + size] for start in range(0, len(order), size))
        )

    def check(self) -> list[Finding]:
        """Find NaN, infinite and out-of-bounds values. Empty if there are none.

        A finding has `field`, `problem`, `trajectory`, `step` (the first such step) and `count`
        (of such steps in that trajectory), and prints as a sentence.
        """
        return find_problems(self)

    def __iter__(self) -> Iterator[TrajectoryBatch]:
        return iter(self.split())

    def __getitem__(self, index: BatchIndex) -> TrajectoryBatch:
        """The trajectories chosen by an int, a slice, a bool mask or an index array."""
        if isinstance(index, bool | np.bool_ | tuple | str) or index is None:
            raise TypeError(f"Index a batch by int, slice, mask or index array, not {index!r}")
        chosen: slice | np.ndarray
        rows: slice | np.ndarray
        if isinstance(index, int | np.integer):
            if not -len(self) <= index < len(self):
                raise IndexError(f"No trajectory {index} in a batch of {len(self)}")
            first = int(index) % len(self)
            chosen, rows = slice(first, first + 1), slice(self._starts[first], self._stops[first])
        else:
            chosen = np.arange(len(self))[columns.fetch(index)].reshape(-1)
            if not len(chosen):
                raise ValueError("A batch needs at least one trajectory, but the index chose none")
            rows = columns.ranges(self._starts[chosen], self.lengths[chosen])
        fields = self._stored_fields()
        for name, value in fields.items():
            if value is not None:
                fields[name] = columns.take(value, rows if name in STEP_FIELDS else chosen)
        return self._trusted(self.env_spec, **fields)

    def _totals_after(self, replaced: Mapping[str, object]) -> dict[str, np.ndarray]:
        """The `episode_totals` that are still true once these fields are replaced."""
        if "lengths" in replaced:
            return {}
        names = ("rewards", "env_infos", "episode_infos")
        # Infos that the caller has read are arrays by now, also in a batch that is on a device.
        old = [self.__dict__.get(name, self._on_device.get(name)) for name in names]
        before = _totals.sources(*old)
        after = _totals.sources(*map(replaced.get, names, old))
        same = {key: columns.are_same_arrays(before[key], after[key]) for key in before}
        totals = _totals.still_true(self.episode_totals, same)
        if replaced.get("provenance", self.provenance) is None:  # each is then logged as it is
            return {key: totals[key] for key in _totals.SCORE_KEYS if key in totals}
        return totals

    def _fields(self) -> dict[str, Any]:
        fields = super()._fields()
        if "episode_totals" in fields:
            fields["episode_totals"] = columns.freeze(_totals.compacted(self.episode_totals))
        return fields

    def _compared(self) -> dict[str, object]:
        return {
            **self._fields(),
            "last_observation_known": self.last_observation_known,
            "provenance": None,
            "episode_totals": None,
            "history": _history.without_blanks(self.history),
        }

    def __repr__(self) -> str:
        endings = np.bincount(self.step_types[self._stops - 1], minlength=4)
        return (
            f"TrajectoryBatch({len(self)} trajectories, {self.n_steps} steps; "
            f"{endings[TERMINAL]} terminal, {endings[TIMEOUT]} timeout, "
            f"{endings[:TERMINAL].sum()} unfinished)"
        )
