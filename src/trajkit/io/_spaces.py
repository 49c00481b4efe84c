"""A spec's spaces as nested dicts of arrays and plain data, and back."""

import math
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkit._util.arguments import check_count
from trajkit.data import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import Columns, Space, columns, kind_of
from trajkit.io import _values as values
from trajkit.io._text_spaces import with_text_spaces
from trajkit.spaces import to_akro, to_gymnasium

if TYPE_CHECKING:
    import gymnasium

# These two bound what Gymnasium allocates for a Sequence or a Graph, which copies its parts.
MAX_BINARY_VALUES = 1 << 24
_COPYING_LEVELS = 8

SIDES = ("observation_space", "action_space")
_LIBRARIES = {"akro": to_akro, "gymnasium": to_gymnasium}


def describe_spaces(
    env_spec: EnvSpec, batch: TrajectoryBatch | TimeStepBatch | None = None
) -> dict[str, dict[str, object]]:
    """Raises ValueError for a space that only its own code could rebuild, unless it is of text."""
    env_spec = with_text_spaces(env_spec, batch)
    described = {}
    for side in SIDES:
        try:
            described[side] = _describe(getattr(env_spec, side), 0)
            if _binary_values(described[side]) > MAX_BINARY_VALUES:
                raise values.NotStorable(f"more than {MAX_BINARY_VALUES} MultiBinary values")
        except values.NotStorable as error:
            raise ValueError(
                f"Cannot store the {side}: it has {error}. Box, Discrete, MultiDiscrete, "
                "MultiBinary, Dict, Tuple and Gymnasium's Text, Sequence, OneOf and Graph can be "
                "stored; describe the data with those, through batch.replace(env_spec=...)."
            ) from None
        library = "gymnasium" if _is_gymnasium(getattr(env_spec, side)) else "akro"
        described[side]["library"] = library
    return described


def build_spec(described: dict[str, Any], max_episode_length: int | None) -> EnvSpec:
    """The inverse of `describe_spaces`."""
    if max(_binary_values(described[side]) for side in SIDES) > MAX_BINARY_VALUES:
        raise ValueError(f"a space passes the limit of {MAX_BINARY_VALUES} MultiBinary values")
    observation_space, action_space = (
        _LIBRARIES[described[side]["library"]](_duck_typed_space(described[side], 0))
        for side in SIDES
    )
    return EnvSpec(observation_space, action_space, max_episode_length)


def _binary_values(node: dict[str, Any]) -> int:
    """Their count in a whole space. Unlike a Box's, it is not backed by bytes in the file."""
    if node["type"] == "MultiBinary":
        return math.prod(_binary_shape(node))
    parts = node.get("spaces", ())
    return sum(map(_binary_values, parts.values() if isinstance(parts, dict) else parts))


def _binary_shape(node: dict[str, Any]) -> tuple[int, ...]:
    return values.parse_shape(node["n"] if isinstance(node["n"], list) else [node["n"]])


def _is_gymnasium(space: object) -> bool:
    return any(kind.__module__.startswith("gymnasium.") for kind in type(space).__mro__)


def _describe(space: Any, depth: int) -> dict[str, object]:
    if depth > columns.MAX_DEPTH:
        raise values.NotStorable(f"spaces nested more than {columns.MAX_DEPTH} deep")
    kind = kind_of(space)
    if kind == "dict":
        parts = {key: _describe(part, depth + 1) for key, part in space.spaces.items()}
        return {"type": "Dict", "spaces": parts}
    if kind == "tuple":
        return {"type": "Tuple", "spaces": _describe_all(space.spaces, depth + 1)}
    if kind == "box":
        low, high = (
            np.broadcast_to(np.asarray(bound, space.dtype), space.shape)
            for bound in (space.low, space.high)
        )
        return {"type": "Box", "low": low, "high": high}
    if kind == "discrete":
        dtype = np.dtype(getattr(space, "dtype", np.int64)).str
        start = int(getattr(space, "start", 0))
        return {"type": "Discrete", "n": int(space.n), "start": start, "dtype": dtype}
    if kind == "multi_discrete":
        nvec = np.asarray(space.nvec, space.dtype)
        starts = np.asarray(getattr(space, "start", np.zeros_like(nvec)), space.dtype)
        return {"type": "MultiDiscrete", "nvec": nvec, "start": starts}
    if kind == "multi_binary":
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}

    name = type(space).__name__ if type(space).__module__.startswith("gymnasium.") else None
    if name == "Text":
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": name, **lengths, "characters": "".join(space.character_list)}
    if name == "OneOf":
        return {"type": name, "spaces": _describe_all(space.spaces, depth + 1)}
    if name == "Sequence":
        described = _describe_all([space.feature_space], depth + _COPYING_LEVELS)
        return {"type": name, "spaces": described, "stack": bool(space.stack)}
    if name == "Graph":
        present = [part for part in (space.node_space, space.edge_space) if part is not None]
        return {"type": name, "spaces": _describe_all(present, depth + _COPYING_LEVELS)}
    raise values.NotStorable(f"a {type(space).__module__}.{type(space).__qualname__}")


def _describe_all(spaces: Iterable[Space], depth: int) -> tuple[dict[str, object], ...]:
    return tuple(_describe(space, depth) for space in spaces)


def _duck_typed_space(node: dict[str, Any], depth: int) -> "SimpleNamespace | gymnasium.Space":
    """An object with a space's attributes, for `to_akro` or `to_gymnasium` to convert."""
    if depth > columns.MAX_DEPTH:
        raise ValueError(f"its spaces are nested deeper than the limit of {columns.MAX_DEPTH}")
    name = node["type"]
    if name == "Dict":
        parts = {key: _duck_typed_space(part, depth + 1) for key, part in node["spaces"].items()}
        return SimpleNamespace(spaces=parts)
    if name == "Tuple":
        return SimpleNamespace(
            spaces=[_duck_typed_space(part, depth + 1) for part in node["spaces"]]
        )
    if name == "Box":
        low, high = _check_bounds(node["low"], node["high"], "biuf")
        return SimpleNamespace(low=low, high=high, shape=low.shape, dtype=low.dtype)
    if name == "Discrete":
        dtype = values.parse_dtype(node["dtype"])
        if dtype.kind not in "iu":
            raise ValueError(f"a Discrete space cannot have dtype {dtype}")
        return SimpleNamespace(n=check_count("n", node["n"]), start=node["start"], dtype=dtype)
    if name == "MultiDiscrete":
        nvec, start = _check_bounds(node["nvec"], node["start"], "iu")
        return SimpleNamespace(nvec=nvec, start=start, dtype=nvec.dtype)
    if name == "MultiBinary":
        if not (shape := _binary_shape(node)):
            raise ValueError("a MultiBinary space must have an axis")
        return SimpleNamespace(n=node["n"], shape=shape)

    from gymnasium import spaces

    if name == "Text":
        return spaces.Text(
            node["max_length"], min_length=node["min_length"], charset=node["characters"]
        )
    if name not in ("OneOf", "Sequence", "Graph"):
        raise ValueError(f"{name!r:.40} is not a space of the format")
    depth += 1 if name == "OneOf" else _COPYING_LEVELS
    first, *others = (to_gymnasium(_duck_typed_space(part, depth)) for part in node["spaces"])
    if name == "OneOf":
        return spaces.OneOf([first, *others])
    if name == "Sequence":
        return spaces.Sequence(first, stack=bool(node["stack"]))
    return spaces.Graph(first, others[0] if others else None)


def _check_bounds(
    first: np.ndarray, second: np.ndarray, kinds: str
) -> tuple[np.ndarray, np.ndarray]:
    if (first.shape, first.dtype) != (second.shape, second.dtype) or first.dtype.kind not in kinds:
        raise ValueError("a space's bounds are not numbers of one shape and dtype")
    return first, second


def space_of(samples: Columns) -> Space:
    """Boxes that hold any value of each array's dtype."""

    def outline(tree: Columns) -> SimpleNamespace:
        if isinstance(tree, tuple):
            return SimpleNamespace(spaces=tuple(map(outline, tree)))
        if isinstance(tree, Mapping):
            return SimpleNamespace(spaces={key: outline(child) for key, child in tree.items()})
        if tree.dtype.kind not in "biuf":
            raise ValueError(f"No Box holds the dtype {tree.dtype}. Give env_spec.")
        bounds = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(tree.dtype.kind)
        bounds = bounds or (np.iinfo(tree.dtype).min, np.iinfo(tree.dtype).max)
        low, high = (np.full(tree.shape[1:], bound, tree.dtype) for bound in bounds)
        return SimpleNamespace(low=low, high=high, shape=low.shape, dtype=low.dtype)

    return to_akro(outline(samples))
