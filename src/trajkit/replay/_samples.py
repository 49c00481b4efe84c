"""What replay buffers return. The arrays are copies, which the caller may change.

From a buffer with `device=`, the numeric ones other than the ids are tensors on that device.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from trajkit._state import Stateful
from trajkit.data._shared import (
    Columns,
    InfoColumns,
    check_batches,
    columns,
    concatenate_infos,
    snapshot_info,
)

_IDS = ("indices", "step_ids")
_SHARED_FIELDS = (
    *("observations", "actions", "rewards", "next_observations", "terminals", "discounts"),
    *("weights", "indices", "env_infos", "agent_infos"),
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReplaySample(Stateful):
    """B sampled steps. Each starts a *window* of up to `n_step` steps, whose rewards are summed.

    The TD target is `rewards + discounts * value(next_observations)`, however the window ends.
    `rewards`, `discounts` and `weights` are float32 if the stored rewards are, and else float64.

    Attributes:
        observations: `[B, ...]`, or `[B, frame_stack, ...]`, oldest first.
        actions: `[B, ...]`.
        rewards: `[B]` or `[B, K]`, the discounted sum over the window.
        next_observations: The observation after the window's last step, shaped like `observations`.
        terminals: bool `[B]`, whether the window ends in TERMINAL.
        discounts: `[B]`, `discount ** steps in the window`, or 0 after TERMINAL.
        weights: `[B]` importance weights, scaled so that the largest is 1.
        indices: `[B]` ids for `update_priorities`.
        env_infos: `[B, ...]` columns of the env infos that the buffer keeps, for the sampled step.
        agent_infos: The same for agent infos.
    """

    observations: Columns
    actions: Columns
    rewards: np.ndarray
    next_observations: Columns
    terminals: np.ndarray
    discounts: np.ndarray
    weights: np.ndarray
    indices: np.ndarray
    env_infos: InfoColumns
    agent_infos: InfoColumns

    _STORED = _SHARED_FIELDS

    @classmethod
    def concatenate(cls, *samples: ReplaySample) -> ReplaySample:
        """Join samples, such as one of offline data and one of online data.

        An info key that some samples lack gets a mask. If any sample has tensors, the result has
        tensors on that device. Each row keeps the `indices` and `weights` of its own buffer.
        """
        return cls(**_joined_fields(ReplaySample, samples))

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"ReplaySample({len(self)} steps)"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SequenceSample(Stateful):
    """B sequences of consecutive steps, as `[B, T, ...]` columns with `T = burn_in + length`.

    Each starts in column 0, and is padded with zeros. Every step is a one-step transition,
    whatever the buffer's `n_step`.

    Attributes:
        observations: `[B, T, ...]`, or `[B, T, frame_stack, ...]`.
        actions: `[B, T, ...]`.
        rewards: `[B, T]` or `[B, T, K]`.
        next_observations: The observation after each step, shaped like `observations`.
        terminals: bool `[B, T]`, the TERMINAL steps.
        discounts: `[B, T]`, the discount, or 0 at TERMINAL steps and padding.
        valids: bool `[B, T]`, True for real steps and False for padding.
        loss_mask: bool `[B, T]`, the real steps that are not burn-in.
        initial_state: `[B, ...]`, `agent_infos["state"]` in column 0. None if that is not kept.
        prev_actions: `[B, T, ...]`, the action before each step. None without `keep_prev`.
        prev_rewards: The reward before each step. None without `keep_prev`.
        weights: `[B]` importance weights, scaled so that the largest is 1.
        indices: `[B]` ids for `update_priorities`, of the first step after each burn-in.
        env_infos: `[B, T, ...]` columns of the env infos that the buffer keeps.
        agent_infos: The same for agent infos.
        is_first: bool `[B, T]`, the steps that start an episode.
        step_ids: `[B, T]` ids for `update_agent_infos`, or -1 in the padding.
    """

    observations: Columns
    actions: Columns
    rewards: np.ndarray
    next_observations: Columns
    terminals: np.ndarray
    discounts: np.ndarray
    valids: np.ndarray
    loss_mask: np.ndarray
    initial_state: Columns | None
    prev_actions: Columns | None
    prev_rewards: np.ndarray | None
    weights: np.ndarray
    indices: np.ndarray
    env_infos: InfoColumns
    agent_infos: InfoColumns
    is_first: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, bool))
    step_ids: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))

    _STORED = (
        *_SHARED_FIELDS,
        *("valids", "loss_mask", "initial_state", "prev_actions", "prev_rewards"),
        *("is_first", "step_ids"),
    )

    @classmethod
    def concatenate(cls, *samples: SequenceSample) -> SequenceSample:
        """Join samples with the same T, as `ReplaySample.concatenate` does.

        The result has `prev_actions` and `prev_rewards` only if all have them.
        """
        return cls(**_joined_fields(SequenceSample, samples))

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"SequenceSample({len(self)} sequences of up to {self.valids.shape[1]} steps)"


Sample = TypeVar("Sample", ReplaySample, SequenceSample)


def with_own_objects(sample: Sample) -> Sample:
    """The sample, with object columns that share nothing with the store."""
    return type(sample)(**columns.map_leaves(_copy_if_objects, vars(sample)))


def _copy_if_objects(column: np.ndarray | None) -> np.ndarray | None:
    """Taking rows of an object column copies only references, to graphs or ragged arrays."""
    if column is None or column.dtype != object:
        return column
    return np.fromiter(map(snapshot_info, column.flat), object, column.size).reshape(column.shape)


def _joined_fields(cls: type, samples: Sequence[object]) -> dict[str, Any]:
    """The fields of the joined sample. If any has tensors, they are tensors on its device."""
    check_batches(cls, samples, "samples")
    parts = [dict(vars(sample)) for sample in samples]
    shapes = [tuple(part["terminals"].shape) for part in parts]
    if len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(
            "Sequences must have one burn_in + length to be joined, but have "
            f"{[shape[1] for shape in shapes]}"
        )
    ids = {
        name: columns.concatenate([columns.as_array(part.pop(name)) for part in parts], name)
        for name in _IDS
        if name in parts[0]
    }
    device = columns.device_of(tuple(parts))
    if device is not None:
        parts = [columns.to_device(part, device) for part in parts]
    fields: dict[str, Any] = {}
    for name in parts[0]:
        values = [part[name] for part in parts]
        if name.endswith("_infos"):
            fields[name] = _join_infos(values, shapes)
        elif any(value is None for value in values):
            fields[name] = None
        else:
            fields[name] = columns.concatenate(values, name)
    if fields.get("initial_state", ()) is None and "state" in fields["agent_infos"]:
        first = columns.take(fields["agent_infos"]["state"], (slice(None), 0))
        fields["initial_state"] = columns.clone(first)
    return {**(fields if device is None else columns.to_device(fields, device)), **ids}


def _join_infos(parts: Sequence[InfoColumns], shapes: Sequence[tuple[int, ...]]) -> InfoColumns:
    """A key that some lack gets a mask, as in a batch. `shapes` are `[B]` or `[B, T]`."""
    sizes, depth = list(map(math.prod, shapes)), len(shapes[0])
    flat = [
        columns.map_leaves(lambda leaf, size=size: leaf.reshape(size, *leaf.shape[depth:]), part)
        for part, size in zip(parts, sizes)
    ]
    shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    joined = concatenate_infos(flat, sizes)
    return columns.map_leaves(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), joined)
