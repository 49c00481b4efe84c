"""Converting spaces between Gymnasium, gym and akro, keeping dtypes, bounds and key order."""

from collections import OrderedDict
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkit.data._shared import Space, kind_of

if TYPE_CHECKING:
    import gymnasium

__all__ = ["to_akro", "to_gymnasium"]


def to_akro(space: Space) -> Any:
    """An akro space equal to `space`, which may come from Gymnasium, gym or akro.

    The result is hashable, and its `flatten_n` and `unflatten_n` work on a batch's columns.
    Discrete values flatten to one-hots. A space with no akro form, such as Text, is returned as
    it is, and cannot be flattened.
    """
    from trajkit.spaces import _akro_spaces

    return _convert(space, _akro_spaces)


def to_gymnasium(space: Space) -> "gymnasium.Space[Any]":
    """A Gymnasium space equal to `space`, which may come from akro, gym or Gymnasium."""
    from gymnasium import spaces

    return _convert(space, spaces)


def _convert(space: Any, library: ModuleType) -> Any:
    kind = kind_of(space)
    if kind == "dict":
        # From a plain dict, the keys would be sorted.
        return library.Dict(
            OrderedDict((key, _convert(child, library)) for key, child in space.spaces.items())
        )
    if kind == "tuple":
        return library.Tuple([_convert(child, library) for child in space.spaces])
    if kind == "box":
        # mjlab's boxes have one bound for all their numbers.
        low, high = (np.broadcast_to(own, space.shape).copy() for own in (space.low, space.high))
        return library.Box(low, high, space.shape, space.dtype)
    if kind == "discrete":
        converted = library.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
        # Only recent versions of Gymnasium take it as an argument.
        converted.dtype = np.dtype(getattr(space, "dtype", np.int64))
        return converted
    if kind == "multi_discrete":
        return library.MultiDiscrete(space.nvec, space.dtype, start=getattr(space, "start", None))
    if kind == "multi_binary":
        return library.MultiBinary(space.n)
    if not hasattr(space, "contains"):
        raise TypeError(f"Expected a Gymnasium, gym or akro space, but got {space!r}")
    return space
