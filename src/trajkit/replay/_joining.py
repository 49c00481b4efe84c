"""Joining the fields of samples along their first axis."""

import math
from collections.abc import Sequence
from typing import Any

from trajkit.data._shared import InfoColumns, check_batches, columns, concatenate_infos

_IDS = ("indices", "step_ids")


def concatenate(cls: type, samples: Sequence[object]) -> dict[str, Any]:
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
