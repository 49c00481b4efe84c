"""Copying nested columns, and moving them between the host and a device."""

import copy
from typing import Any, TypeVar, overload

import numpy as np

from trajkit.data import _tensors as tensors
from trajkit.data._nested import Columns, ColumnsT, leaves, map_leaves
from trajkit.data._tensors import Device, is_tensor

T = TypeVar("T")


def as_array(value: Any) -> np.ndarray:
    """An array from an array, a tensor on any device, or a list. May share its memory."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # numpy has no bfloat16.
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    array = np.asarray(value)
    # JAX's bfloat16 and 8-bit floats, which numpy takes for raw bytes.
    return (
        array.astype(np.float32)
        if array.dtype.kind == "V" and "float" in array.dtype.name
        else array
    )


@overload
def snapshot(columns: ColumnsT) -> ColumnsT: ...
@overload
def snapshot(columns: object) -> Columns: ...
def snapshot(columns: object) -> Columns:
    """A copy, as arrays, that shares no memory with `columns`, which may hold tensors or lists."""
    if type(columns) is not np.ndarray:
        if isinstance(columns, dict | tuple):
            return map_leaves(snapshot, columns)
        columns = as_array(columns)
    return copy.deepcopy(columns) if columns.dtype.hasobject else columns.copy()


@overload
def clone(columns: ColumnsT) -> ColumnsT: ...
@overload
def clone(columns: object) -> Columns: ...
def clone(columns: Any) -> object:
    """As `snapshot`, but a tensor's copy is a tensor on its device."""
    if is_tensor(columns):
        return (columns.detach() if columns.requires_grad else columns).clone()
    return map_leaves(clone, columns) if isinstance(columns, dict | tuple) else snapshot(columns)


def has_tensors(columns: object) -> bool:
    """Whether any leaf is a tensor."""
    if isinstance(columns, dict):
        columns = columns.values()
    elif not isinstance(columns, tuple):
        return type(columns) is not np.ndarray and is_tensor(columns)
    for child in columns:  # noqa: SIM110  # any() takes twice as long
        if type(child) is not np.ndarray and has_tensors(child):
            return True
    return False


def device_of(columns: Any) -> Device | None:
    """Where the first tensor is. None if there is none."""
    if type(columns) is np.ndarray:
        return None
    if is_tensor(columns):
        return columns.device
    return next((leaf.device for _, leaf in leaves(columns) if is_tensor(leaf)), None)


def to_device(columns: T, device: Device) -> T:
    """With tensors on `device` for all numeric leaves. Those that are there are not copied."""
    if not isinstance(columns, dict | tuple):
        return tensors.move(columns, device)
    return map_leaves(lambda leaf: tensors.move(leaf, device), columns)


def fetch(columns: T) -> T:
    """With an array in place of each tensor. That of a CPU tensor shares its memory."""
    return map_leaves(lambda leaf: as_array(leaf) if is_tensor(leaf) else leaf, columns)


def placeholders(columns: T) -> T:
    """For checks of shapes and dtypes: each tensor as an array of zeros that takes no memory."""

    def placeholder(leaf: Any) -> object:
        if not is_tensor(leaf):
            return leaf
        return np.broadcast_to(np.zeros((), tensors.numpy_dtype(leaf)), leaf.shape)

    return map_leaves(placeholder, columns)


def copy_arrays(value: T) -> T:
    """Copy the arrays in a field, and leave whatever else is there for the validator."""
    return map_leaves(
        lambda leaf: snapshot(leaf) if hasattr(leaf, "__array__") else leaf,
        value,
    )
