"""Keeping references into a MuJoCo model or its data pointed at the copy.

`MjModel` and `MjData` pickle exactly by themselves. But `data.qpos`, kept by a wrapper, would come
back as an array that the simulation no longer writes to, and `data.body("torso")` not at all.
"""

import contextlib
import operator
import weakref

import numpy as np

from trajkit._live.kinds.origins import origin
from trajkit._live.reducing import PicklerView, Reduction

# A view does not say whose memory it is, so models and data are noted as they are met. Each has
# the address ranges of its arrays, by name, once they have been needed.
_owners: weakref.WeakKeyDictionary[object, dict[str, range]] = weakref.WeakKeyDictionary()


def note_owner(owner: object) -> None:
    _owners.setdefault(owner, {})


def reduce_owner(owner: object, context: PicklerView) -> None:
    note_owner(owner)
    context.has_mujoco = True


def reduce_array(array: np.ndarray, context: PicklerView) -> Reduction | None:
    """A reduction to the same view of the copy, if the array's memory is a model's or data's."""
    base = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    if not context.has_mujoco or type(base).__name__ != "PyCapsule" or not array.size:
        return None
    address = array.ctypes.data
    for owner, ranges in list(_owners.items()):
        if not ranges:
            names = [name for name in dir(owner) if not name.startswith("_")]
            ranges.update({name: span for name in names if (span := _addresses(owner, name))})
        for name, span in ranges.items():
            if address in span and span == _addresses(owner, name):  # constraints' arrays move
                offset = address - span.start
                return restore_view, (owner, name, offset, array.shape, array.strides, array.dtype)
    return None


def _addresses(owner: object, name: str) -> range:
    array = getattr(owner, name, None)
    if not isinstance(array, np.ndarray) or array.flags.owndata:
        return range(0)
    return range(start := array.ctypes.data, start + array.nbytes)


def is_part(cls: type) -> bool:
    package, name = origin(cls)
    is_view = name.startswith("_Mj") and name.endswith("Views")
    return package == "mujoco" and (is_view or name == "MjOption")


def reduce_part(part: object, context: PicklerView) -> Reduction | None:
    """A reduction to the same part of the copy, for `model.opt` or the like of `data.body(1)`."""
    name = type(part).__name__.removeprefix("_MjModel").removeprefix("_MjData")
    find = (
        operator.attrgetter("opt")
        if name == "MjOption"
        else operator.methodcaller(name.removesuffix("Views").lower(), getattr(part, "id", None))
    )
    for owner in list(_owners):
        with contextlib.suppress(AttributeError, IndexError):  # another model's, or its data's
            if find(owner) is part:
                return find, (owner,)
    return None


def restore_view(
    owner: object,
    name: str,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    return np.ndarray(shape, dtype, getattr(owner, name), offset, strides)
