"""Reading the arrays that a user's own loop has recorded, as a Block."""

from collections.abc import Mapping

import numpy as np

from trajkit._loop.blocks import Block
from trajkit.data import EnvSpec
from trajkit.data._shared import (
    Columns,
    Space,
    check_same_form,
    check_samples,
    columns,
    kind_of,
    tensors,
)

_SPACES = {
    "observations": "observation_space",
    "next_observations": "observation_space",
    "actions": "action_space",
}


def read_block(spec: EnvSpec, **given: object) -> Block:
    """The Block with these fields. Its rewards and flags are new arrays, on the host."""
    for name in ("env_infos", "agent_infos"):
        if not isinstance(given[name], Mapping):
            raise TypeError(
                f"{name} must be a dict of [T, lanes, ...] arrays, but got a "
                f"{type(given[name]).__name__}"
            )
    rewards = _numbers("rewards", given.pop("rewards"))
    if rewards.ndim not in (2, 3) or not rewards.size:
        raise ValueError(
            f"rewards must have shape [T, lanes] or [T, lanes, K], but got {list(rewards.shape)}. "
            "For one tick, give each array a first axis, as in rewards[None]."
        )
    shape = rewards.shape[:2]
    flags = {name: _flags(name, given.pop(name), shape) for name in ("terminated", "truncated")}
    for name, side in _SPACES.items():
        given[name] = _by_part(given[name], getattr(spec, side))
    cells = {name: _cells(name, value, shape) for name, value in given.items()}
    for name, side in _SPACES.items():
        check_samples(name, form_of(cells[name]), spec, side, shape[1])
    observations, following = cells["observations"], cells.pop("next_observations")
    check_same_form("next_observations", form_of(following), "observations", form_of(observations))
    following = columns.map_leaves(like, observations, following)
    return Block(rewards=rewards, next_observations=following, **flags, **cells)  # type: ignore[arg-type]


def form_of(cells: Columns) -> Columns:
    """For checks: one tick's rows, as arrays that take no memory."""

    def blank(leaf: np.ndarray) -> np.ndarray:
        dtype = tensors.numpy_dtype(leaf)
        is_narrow_float = dtype.kind == "V" and "float" in dtype.name
        return np.broadcast_to(np.zeros((), float if is_narrow_float else dtype), leaf.shape[1:])

    return columns.map_leaves(blank, cells)


def like(model: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """`leaf` where `model` is, and in its dtype if that is a float's."""
    if (device := columns.device_of(model)) is not None:
        moved = tensors.move(leaf if tensors.is_tensor(leaf) else columns.as_array(leaf), device)
        return moved.to(model.dtype) if tensors.numpy_dtype(model).kind == "f" else moved
    if type(leaf) is not type(model):
        leaf = columns.as_array(leaf)
    is_narrowed = model.dtype.kind == "f" and leaf.dtype != model.dtype
    return leaf.astype(model.dtype) if is_narrowed else leaf


def _by_part(value: object, space: Space) -> object:
    """Entries for each tick, as a list for each part of the space. A tuple may hold the parts."""
    if not isinstance(value, list | tuple) or not value:
        return value
    if isinstance(value, tuple) and _is_nested_as(value, space):
        return value
    return columns.map_leaves(lambda *ticks: list(ticks), *value)


def _is_nested_as(value: object, space: Space) -> bool:
    """Whether both start with as many tuples. A tuple of ticks has one more."""
    if isinstance(value, tuple) and kind_of(space) == "tuple":
        return not value or _is_nested_as(value[0], space[0])  # type: ignore[index]
    return not isinstance(value, tuple)


def _cells(name: str, value: object, shape: tuple[int, ...], depth: int = 0) -> Columns:
    if depth > columns.MAX_DEPTH:
        raise ValueError(f"{name:.40} must be nested at most {columns.MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {
            key: _cells(f"{name}[{key!r}]", own, shape, depth + 1) for key, own in value.items()
        }
    if isinstance(value, tuple):
        return tuple(_cells(f"{name}[{i}]", own, shape, depth + 1) for i, own in enumerate(value))
    leaf = _array(name, value)
    if leaf.shape[:2] != shape:
        raise ValueError(
            f"{name} must have shape [T, lanes, ...], starting with {list(shape)} as rewards does, "
            f"but got {list(leaf.shape)}. Entries for each tick go in a list."
        )
    if tensors.is_tensor(leaf) and leaf.swapaxes(0, 1).is_contiguous():  # type: ignore[attr-defined]
        return columns.clone(leaf)  # or the batch would keep a view of it
    if not (isinstance(leaf, np.ndarray) or tensors.is_tensor(leaf)):
        return leaf.copy()  # the batch reads JAX arrays late, when these may have been donated
    return leaf


def _array(name: str, value: object) -> np.ndarray:
    """An array of any library as it is, or a list with one for each tick as one."""
    if tensors.is_tensor(value):
        return value.detach()  # type: ignore[attr-defined]
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return value  # type: ignore[return-value]
    try:
        if isinstance(value, list | tuple) and value and all(map(tensors.is_tensor, value)):
            return tensors.concatenate([each.detach()[None] for each in value])
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array, but cannot be made one: {error}") from None


def _numbers(name: str, value: object) -> np.ndarray:
    """A copy on the host. `[T, lanes, 1]` becomes `[T, lanes]`."""
    array = columns.snapshot(_array(name, value))
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, but has dtype {array.dtype}")
    return array[..., 0] if array.shape[2:] == (1,) else array


def _flags(name: str, value: object, shape: tuple[int, ...]) -> np.ndarray:
    array = _numbers(name, value)
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape [T, lanes], which is {list(shape)} for rewards, but got "
            f"{list(array.shape)}"
        )
    flags = array.astype(bool, copy=False)
    if flags is not array and (odd := array[flags != array]).size:
        raise ValueError(f"{name} must hold only bools, or 0 and 1, but got {odd[0]}")
    return flags
