"""Telling the state of open episodes from the rest, in a policy that has no `get_state`.

The user's own copy may act between batches. What that leaves in it must not reach a worker's lanes.
"""

import dis
import functools
import types
import zlib
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajkit._state import cached
from trajkit.policies._node import Node
from trajkit.policies._parts import ABSENT, Kind, acts, content_of, defines, kind_of
from trajkit.policies._picture import Picture, is_shareable
from trajkit.policies._reach import Reach, is_large
from trajkit.policies._tables import unpacked

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR")
_OTHER_ENDS = ("STORE_", "DELETE_", "POP_TOP", "RETURN_", "FOR_ITER")
_FORM = ("shape", "dtype", "device", "ndim")


def mark_for(picture: Picture, holder: Node, key: Hashable, new: object) -> object:
    """The mark of an edit that gives a part the value `new`. See `Edit`."""
    if holder.path[-1:] in (("_buffers",), ("_parameters",)) or holder.kind is Kind.SCRIPTED:
        return None
    policy = next((each for each in (holder, *holder.holders()) if acts(each.value)), None)
    if not policy or not defines(policy.value, "reset"):
        return None
    if defines(policy.value, "get_state", "set_state"):
        return None
    part = holder.parts.get(key, holder.hidden.get(key, ABSENT))
    is_setting = isinstance(part, float | str) and hasattr(policy.value, "get_actions")
    if is_setting or str(key).startswith(".") or "_hooks" in str(key):
        return None
    if policy not in picture.reset_codes:
        picture.reset_codes[policy] = Reach(policy.value, ["reset"]).codes
    assigned, touched = _joined(*map(_writes_in, picture.reset_codes[policy]))
    path, is_scalar = (*holder.path[len(policy.path) :], key), isinstance(part, int | float | str)
    while holder.parent and holder.kind in (Kind.DICT, Kind.LIST, Kind.FROZEN):
        holder, key, is_scalar = holder.parent, holder.path[-1], False
    if not assigned.isdisjoint((*path, "*")) or (key in touched and not is_scalar):
        return mark_of(part, picture.nodes)
    # Acting may size it for its lanes.
    return (_shapes_in(part), shapes) if (shapes := _shapes_in(new)) else None


def is_lane_state(part: object, mark: object) -> bool:
    """Whether a worker in mid-episode keeps its own part, and does not make an edit."""
    if isinstance(mark, tuple):
        return _shapes_in(part) not in mark
    return mark is not None and mark != mark_of(part, {})


def mark_of(value: Any, earlier: Mapping[int, Node], depth: int = 3) -> object:
    """Plain data for the numbers and arrays in a value, as they were in any `earlier` nodes."""
    node, kind = earlier.get(id(value)), kind_of(value)
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if node and node.table:
        return mark_of(unpacked(node.table), {}, depth)
    if kind is Kind.ARRAY and not is_shareable(value):
        return zlib.crc32(node.content or b"" if node else content_of(value))
    if depth and (kind in (Kind.DICT, Kind.LIST) or isinstance(value, tuple)):
        parts = node.parts if node else dict(value if kind is Kind.DICT else enumerate(value))
        return [mark_of(each, earlier, depth - 1) for each in parts.values()]
    return "absent" if value is ABSENT else value is None


def _shapes_in(value: object, depth: int = 2) -> list[tuple[int, ...]]:
    if not isinstance(value, dict | list | tuple):
        is_array = kind_of(value) is not Kind.PLAIN and hasattr(type(value), "__array__")
        return [tuple(getattr(value, "shape", ()))] if is_array else []
    parts = value.values() if isinstance(value, dict) else value
    is_small = depth and not is_large(value)
    return [shape for each in parts for shape in _shapes_in(each, depth - 1)] if is_small else []


class _Writes(NamedTuple):
    """The names to which some code gives a value of its own, and those that it may update."""

    assigned: frozenset[str]
    touched: frozenset[str]


@functools.lru_cache(maxsize=256)
def _joined(*writes: _Writes) -> _Writes:
    return _Writes(*(frozenset[str]().union(*(own[i] for own in writes)) for i in (0, 1)))


@cached
def _writes_in(code: types.CodeType) -> _Writes:
    """A name that is read only for a condition, or for another's value, is in neither set."""
    assigned = {"*"} if {"setattr", "vars", "__dict__"} & set(code.co_names) else set()
    touched, loaded = set[str](), list[str]()  # in the present statement
    for op in dis.get_instructions(code):
        if op.opname in _LOADS:
            loaded = loaded[:-1] if op.argval in _FORM else [*loaded, op.argval]
            continue
        if op.opname in _STORES:
            (touched if op.argval in loaded else assigned).add(op.argval)
        elif op.opname.startswith(_OTHER_ENDS):
            touched.update(loaded)
        elif not op.opname.startswith("POP_JUMP"):
            continue
        loaded = []
    inner = (_writes_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return _joined(_Writes(frozenset(assigned), frozenset(touched)), *inner)
