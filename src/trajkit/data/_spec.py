"""EnvSpec, and what trajkit needs to know about a space, whichever library made it."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeAlias, overload

import numpy as np

from trajkit._state import Stateful
from trajkit._util.arguments import check_limit
from trajkit.data._nested import Columns

Kind: TypeAlias = Literal[
    "dict", "tuple", "box", "discrete", "multi_discrete", "multi_binary", "other"
]

Bounds: TypeAlias = tuple[np.ndarray | int, np.ndarray | int]
"""The least and the greatest value, which broadcast against a sample."""


class Space(Protocol):
    """What every space of Gymnasium, gym and akro has.

    Its other attributes (`low`, `n`, `spaces`) depend on its kind, which is known only at run
    time. Code that reads them after `kind_of` does not give the space a type.
    """

    @property
    def shape(self) -> tuple[int, ...] | None: ...

    @property
    def dtype(self) -> np.dtype | None: ...

    def sample(self) -> Any: ...

    def contains(self, x: Any, /) -> bool: ...


def kind_of(space: object) -> Kind:
    """The kind of a space, told by its attributes, so that no library is imported."""
    children = getattr(space, "spaces", None)
    if children is not None:
        if isinstance(children, Mapping):
            return "dict"
        return "other" if type(space).__name__ == "OneOf" else "tuple"
    if hasattr(space, "low"):
        return "box"
    if hasattr(space, "nvec"):
        return "multi_discrete"
    if hasattr(space, "n"):
        return "multi_binary" if getattr(space, "shape", ()) else "discrete"
    return "other"


@overload
def map_space(function: Callable[..., np.ndarray], space: Space) -> Columns: ...
@overload
def map_space(function: Callable[..., object], space: Space) -> Any: ...
def map_space(function: Callable[..., object], space: Any) -> object:
    """`function(leaf space)` for each leaf, in dicts and tuples shaped like `space`."""
    kind = kind_of(space)
    if kind == "dict":
        return {key: map_space(function, child) for key, child in space.spaces.items()}
    if kind == "tuple":
        return tuple(map_space(function, child) for child in space.spaces)
    return function(space)


def flat_dim(space: Any) -> int | None:
    """The size of the flat form (one-hot for discrete values), or None if it has none."""
    kind = kind_of(space)
    if kind in ("dict", "tuple"):
        children = space.spaces.values() if kind == "dict" else space.spaces
        sizes = [flat_dim(child) for child in children]
        return None if None in sizes else sum(filter(None, sizes))
    if kind == "discrete":
        return int(space.n)
    if kind == "multi_discrete":
        return int(np.sum(space.nvec))
    shape = getattr(space, "shape", None)
    return None if shape is None else math.prod(shape)


def is_float_box(space: Space) -> bool:
    """Whether its samples are continuous."""
    return kind_of(space) == "box" and np.dtype(space.dtype).kind == "f"


def bounds_of(space: Any) -> Bounds | None:
    """The least and the greatest value of a leaf space, or None if it does not say."""
    kind = kind_of(space)
    if kind == "box":
        return space.low, space.high
    if kind == "multi_binary":
        return 0, 1
    if kind == "other":
        return None
    start = np.asarray(getattr(space, "start", 0), np.int64)
    count = np.asarray(space.n if kind == "discrete" else space.nvec, np.int64)
    return start + 0 * count, start + count - 1


def spaces_equal(first: Any, second: Any) -> bool:
    """Whether two spaces have the same structure, shapes, dtypes and bounds."""
    if first is second:
        return True
    kind = kind_of(first)
    if kind != kind_of(second):
        return False
    if kind == "dict":
        return first.spaces.keys() == second.spaces.keys() and all(
            spaces_equal(child, second.spaces[key]) for key, child in first.spaces.items()
        )
    if kind == "tuple":
        return len(first.spaces) == len(second.spaces) and all(
            map(spaces_equal, first.spaces, second.spaces)
        )
    if kind == "other":
        # Custom spaces often leave == as identity, which no copy would pass.
        if type(first).__eq__ is object.__eq__:
            return type(first) is type(second) and _layout(first) == _layout(second)
        return bool(first == second)
    return _layout(first) == _layout(second) and all(
        map(np.array_equal, bounds_of(first) or (), bounds_of(second) or ())
    )


def _layout(space: Space) -> tuple[tuple[int, ...], np.dtype | None]:
    dtype = getattr(space, "dtype", None)
    return tuple(getattr(space, "shape", None) or ()), None if dtype is None else np.dtype(dtype)


class EnvSpec(Stateful):
    """An env's spaces (akro, gym or Gymnasium) and its maximum episode length.

    Specs are equal when structure, shapes, dtypes, bounds and limit are, whichever library made
    the spaces. The attributes can be assigned.
    """

    _STORED = ("observation_space", "action_space", "max_episode_length")
    # Not typed, since callers read what only their kind of space has, such as `n` or `flat_dim`.
    observation_space: Any
    action_space: Any

    def __init__(
        self, observation_space: Space, action_space: Space, max_episode_length: int | None = None
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.max_episode_length = check_limit(max_episode_length)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EnvSpec):
            return NotImplemented
        return self.max_episode_length == other.max_episode_length and same_spaces(self, other)

    def __repr__(self) -> str:
        return (
            f"EnvSpec({self.observation_space!r}, {self.action_space!r}, "
            f"max_episode_length={self.max_episode_length})"
        )


def same_spaces(first: EnvSpec, second: EnvSpec) -> bool:
    """Whether two specs are equal, their limits aside."""
    return first is second or (
        spaces_equal(first.observation_space, second.observation_space)
        and spaces_equal(first.action_space, second.action_space)
    )


def common_spec(specs: Iterable[EnvSpec]) -> EnvSpec:
    """A spec for data from all of `specs`: their spaces, which must agree, and the widest limit."""
    first, *others = {id(spec): spec for spec in specs}.values()
    limit = first.max_episode_length
    for spec in others:
        if not same_spaces(first, spec):
            raise ValueError(
                f"env_spec must have the same spaces in all, but got {first} and {spec}"
            )
        other = spec.max_episode_length
        limit = None if limit is None or other is None else max(limit, other)
    if limit == first.max_episode_length:
        return first
    return EnvSpec(first.observation_space, first.action_space, limit)
