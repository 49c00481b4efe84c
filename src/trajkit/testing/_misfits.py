"""How one sample fails to be of its space."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trajkit.data._shared import Space, bounds_of, kind_of


def misfits(name: str, space: Any, sample: object) -> Iterator[tuple[str, str]]:
    """How one sample fails to be of `space`: (shape, dtype or value; a sentence) for each way.

    A Box's `bounds`, and its floats' `precision`, are kinds of their own.
    """
    kind = kind_of(space)
    if kind == "dict":
        if not isinstance(sample, Mapping) or sample.keys() != space.spaces.keys():
            found = list(sample) if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
            yield "shape", f"{name} must have the keys {list(space.spaces)}, but got {found}"
        else:
            for key, child in space.spaces.items():
                yield from misfits(f"{name}[{key!r}]", child, sample[key])
    elif kind == "tuple":
        if not isinstance(sample, tuple | list) or len(sample) != len(space.spaces):
            yield "shape", f"{name} must be a tuple of {len(space.spaces)}, but got {sample!r}"
        else:
            for index, child in enumerate(space.spaces):
                yield from misfits(f"{name}[{index}]", child, sample[index])
    elif kind != "other":
        yield from _leaf_misfits(name, space, sample)
    elif not space.contains(sample):
        yield "value", f"{name} must be in {space}, but got {sample!r}"


def _leaf_misfits(name: str, space: Space, sample: object) -> Iterator[tuple[str, str]]:
    array, dtype, shape = np.asarray(sample), np.dtype(space.dtype), tuple(space.shape or ())
    is_box = kind_of(space) == "box"
    if array.shape != shape or array.dtype.kind not in "biuf":
        found = f"shape {array.shape}" if array.shape != shape else f"a {type(sample).__name__}"
        yield "shape", f"{name} must be numbers of shape {shape}, but got {found}"
        return
    # Integers of every width will do for a choice, and a Python number has no width to get wrong.
    any_width = not is_box or not hasattr(sample, "dtype")
    same_kind = (array.dtype.kind == "f") == (dtype.kind == "f")
    if array.dtype != dtype and not (any_width and same_kind):
        problem = "precision" if same_kind and dtype.kind == "f" else "dtype"
        yield problem, f"{name} must have dtype {dtype}, but got {array.dtype}"
    low, high = (np.broadcast_to(bound, shape) for bound in bounds_of(space) or ())
    finite = np.isfinite(array)
    rounded = array.astype(dtype) if same_kind and dtype.kind == "f" else array
    if len(bad := np.argwhere(~finite | (rounded < low) | (rounded > high))):
        index = tuple(bad[0].tolist())
        where = f"{name}{list(index) if index else ''}"
        if finite.all():
            limits = f"from {low[index]} to {high[index]}"
            yield (
                "bounds" if is_box else "value",
                f"{where} must be {limits}, but is {array[index]}",
            )
        else:
            yield "value", f"{name} must be finite, but holds {array[~finite][0]}"
