"""akro's spaces, completed: dtypes kept, `start`, the two Multi spaces, hashing, and columns."""

import contextlib
import io
import math
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trajkit._state import Stateful
from trajkit.data._shared import (
    Columns,
    Space,
    columns,
    flat_dim,
    kind_of,
    spaces_equal,
    stack_samples,
)

# gym, on import, prints that it is unmaintained. Users of trajkit do not use it.
with contextlib.redirect_stderr(io.StringIO()):
    import akro
    import gym.spaces

_Rows = np.ndarray | Sequence[ArrayLike]
"""A column of a leaf space's samples, or a list of them."""


class _Space(Stateful):
    """What follows from `flatten_n` and `unflatten_n`. gym's attributes pickle as they are."""

    flatten_n: Callable[..., np.ndarray]
    unflatten_n: Callable[[np.ndarray], Columns]

    @property
    def flat_dim(self) -> int:
        size = flat_dim(self)
        if size is None:
            raise TypeError(f"{self} has a part with no flat form")
        return size

    def flatten(self, x: object) -> np.ndarray:
        return self.flatten_n([x])[0]

    def unflatten(self, x: ArrayLike) -> Any:
        return columns.take(self.unflatten_n(np.asarray(x)[None]), 0)

    def __eq__(self, other: object) -> bool:
        return spaces_equal(self, other)

    def __hash__(self) -> int:
        return hash((kind_of(self), flat_dim(self)))


class _WithoutAkroTwin(_Space):
    """akro.Space's remaining abstract methods."""

    def concat(self, other: Space) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} spaces cannot be concatenated")

    def to_tf_placeholder(self, name: str, batch_dims: int) -> object:
        return akro.Box(0, 1, (self.flat_dim,)).to_tf_placeholder(name, batch_dims)

    def to_theano_tensor(self, name: str, batch_dims: int) -> object:
        return akro.Box(0, 1, (self.flat_dim,)).to_theano_tensor(name, batch_dims)


class Box(_Space, akro.Box):
    _KIND = "akro box"

    def __init__(
        self, low: np.ndarray, high: np.ndarray, shape: Sequence[int], dtype: DTypeLike
    ) -> None:
        # gym's constructor passes integer bounds through floats, which rounds the largest.
        super().__init__(0, 1, shape, dtype)
        self.low, self.high = low.astype(dtype), high.astype(dtype)
        self.bounded_below, self.bounded_above = -np.inf < self.low, self.high < np.inf
        self.low_repr, self.high_repr = _short(self.low), _short(self.high)

    def flatten_n(self, xs: _Rows) -> np.ndarray:
        return np.asarray(xs).reshape(len(xs), self.flat_dim)

    def unflatten_n(self, xs: _Rows) -> np.ndarray:
        return np.asarray(xs).reshape(len(xs), *self.shape)

    def concat(self, other: "Box") -> "Box":
        low, high = (np.append(*pair) for pair in zip(self.bounds, other.bounds))
        return Box(low, high, low.shape, low.dtype)


class Discrete(_Space, akro.Discrete):
    _KIND = "akro discrete"

    def flatten_n(self, xs: _Rows) -> np.ndarray:
        return _one_hot(self, xs, np.array([self.n]), self.start)

    def unflatten_n(self, xs: _Rows) -> np.ndarray:
        return (np.asarray(xs).argmax(1) + self.start).astype(self.dtype)

    def weighted_sample(self, weights: ArrayLike) -> int:
        return self.start + super().weighted_sample(weights)


class MultiDiscrete(_WithoutAkroTwin, gym.spaces.MultiDiscrete, akro.Space):
    _KIND = "akro multi-discrete"
    _STORED = ("start",)

    def __init__(self, nvec: ArrayLike, dtype: DTypeLike, start: ArrayLike | None = None) -> None:
        super().__init__(nvec, dtype)
        self.start = np.zeros_like(self.nvec) if start is None else np.array(start, dtype)

    def __repr__(self) -> str:
        start = f", start={self.start}" if self.start.any() else ""
        return f"MultiDiscrete({self.nvec}{start})"

    def __getitem__(self, index: Any) -> "Discrete | MultiDiscrete":
        nvec, start = self.nvec[index], self.start[index]
        part = (
            MultiDiscrete(nvec, self.dtype, start)
            if nvec.ndim
            else Discrete(int(nvec), start=int(start))
        )
        part.dtype = self.dtype
        part.np_random.bit_generator.state = self.np_random.bit_generator.state
        return part

    def sample(self, mask: tuple[object, ...] | None = None) -> np.ndarray:
        return super().sample(mask) + self.start

    def contains(self, x: ArrayLike) -> bool:
        return np.shape(x) == self.shape and super().contains(np.asarray(x) - self.start)

    def flatten_n(self, xs: _Rows) -> np.ndarray:
        return _one_hot(self, xs, self.nvec.ravel(), self.start.ravel())

    def unflatten_n(self, xs: _Rows) -> np.ndarray:
        parts = np.split(np.asarray(xs), np.cumsum(self.nvec, dtype=np.int64)[:-1], 1)
        values = np.stack([part.argmax(1) for part in parts], 1).reshape(len(xs), *self.shape)
        return (values + self.start).astype(self.dtype)


class MultiBinary(_WithoutAkroTwin, gym.spaces.MultiBinary, akro.Space):
    _KIND = "akro multi-binary"
    flatten_n = Box.flatten_n
    unflatten_n = Box.unflatten_n


class Dict(_Space, akro.Dict):
    _KIND = "akro dict"

    def __init__(self, spaces: Mapping[Hashable, Space]) -> None:
        # akro's constructor would convert the children, and gym's refuses foreign ones.
        self.spaces = OrderedDict(spaces)
        gym.spaces.Space.__init__(self, None, None)

    def flatten_n(self, xs: Any) -> np.ndarray:
        """From a dict of columns, or a list of samples."""
        xs = xs if isinstance(xs, Mapping) else stack_samples(self, xs)
        return _flatten_parts(self, self.spaces.values(), [xs[key] for key in self.spaces])

    def unflatten_n(self, xs: _Rows) -> dict[Hashable, Columns]:
        """A dict of columns, each in its space's dtype."""
        return dict(zip(self.spaces, _unflatten_parts(list(self.spaces.values()), xs)))

    def unflatten_with_keys(self, x: ArrayLike, keys: Container[Hashable]) -> dict[Hashable, Any]:
        return Dict({key: part for key, part in self.spaces.items() if key in keys}).unflatten(x)

    def concat(self, other: "Dict") -> "Dict":
        shared = {key: self[key].concat(other[key]) for key in self.spaces if key in other.spaces}
        return Dict(dict(sorted({**self.spaces, **other.spaces, **shared}.items())))

    def seed(self, seed: int | Mapping[Hashable, object] | None = None) -> list[object]:
        seeds = [seed[key] for key in self.spaces] if isinstance(seed, Mapping) else seed
        return _seed_parts(self, list(self.spaces.values()), seeds)


class Tuple(_Space, akro.Tuple):
    _KIND = "akro tuple"

    def __init__(self, spaces: Iterable[Space]) -> None:
        self.spaces = tuple(spaces)
        gym.spaces.Space.__init__(self, None, None)

    def flatten_n(self, xs: Any) -> np.ndarray:
        """From a tuple of columns, or a list of samples."""
        return _flatten_parts(
            self, self.spaces, xs if isinstance(xs, tuple) else stack_samples(self, xs)
        )

    def unflatten_n(self, xs: _Rows) -> tuple[Columns, ...]:
        """A tuple of columns, each in its space's dtype."""
        return tuple(_unflatten_parts(self.spaces, xs))

    def concat(self, other: "Tuple") -> "Tuple":
        return Tuple(self.spaces + other.spaces)

    def seed(self, seed: int | Sequence[object] | None = None) -> list[object]:
        return _seed_parts(self, self.spaces, seed)


def _seed_parts(
    whole: Dict | Tuple, parts: Sequence[Any], seed: int | Sequence[object] | None
) -> list[object]:
    """As gym does, which expects a list of seeds from each part. Gymnasium's give none."""
    used: list[object] = []
    if not isinstance(seed, Sequence):
        used += gym.spaces.Space.seed(whole, seed)
        seed = whole.np_random.integers(np.iinfo(np.int32).max, size=len(parts)).tolist()
    for part, own in zip(parts, seed, strict=True):
        result = part.seed(own)
        used += result if isinstance(result, list) else [result]
    return used


def _flatten_parts(whole: _Space, spaces: Iterable[Any], parts: Iterable[object]) -> np.ndarray:
    if flat_dim(whole) is None:
        raise TypeError(f"{whole} has a part with no flat form")
    return np.concatenate([space.flatten_n(part) for space, part in zip(spaces, parts)], 1)


def _unflatten_parts(spaces: Sequence[Any], flat: _Rows) -> list[Columns]:
    edges = np.cumsum([space.flat_dim for space in spaces])[:-1]
    parts = [
        space.unflatten_n(part) for space, part in zip(spaces, np.split(np.asarray(flat), edges, 1))
    ]
    return [
        part.astype(space.dtype, copy=False) if isinstance(part, np.ndarray) else part
        for space, part in zip(spaces, parts)
    ]


def _one_hot(
    space: Discrete | MultiDiscrete, xs: _Rows, counts: np.ndarray, start: np.ndarray | int
) -> np.ndarray:
    counts = counts.astype(np.int64)
    xs = np.asarray(xs)
    if xs.size != len(xs) * math.prod(space.shape):
        raise ValueError(f"Expected samples of {space}, but got an array of shape {xs.shape}")
    given = xs.reshape(len(xs), len(counts))
    values = given.astype(np.int64) - start
    outside = (values < 0) | (values >= counts)
    if given.dtype.kind == "f":
        outside |= given != values + start
    if outside.any():
        raise ValueError(f"{xs[outside.any(1)][0]} is not in {space}")
    flat = np.zeros((len(xs), counts.sum()), np.float32)
    np.put_along_axis(flat, values + (np.cumsum(counts) - counts), 1, 1)
    return flat


def _short(bound: np.ndarray) -> str:
    return str(bound.min() if bound.size and bound.min() == bound.max() else bound)
