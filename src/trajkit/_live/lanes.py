"""Copying a live env for a lane, which must not draw the same numbers as the other lanes."""

import copy
import gc
import random
import types
from collections.abc import Iterable, Iterator
from types import NotImplementedType

import numpy as np

from trajkit._live import physics
from trajkit._live.kinds import Kind, Reduction, kind_of, origin
from trajkit._live.parts import restore_attributes
from trajkit._live.reducers import reduce_live_env

_SEEDED_BY_RESET = ("_np_random", "np_random")
_NEVER_COPIED = (type, types.ModuleType, types.FunctionType, types.FrameType)
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def reduce_for_lane(value: object) -> Reduction | NotImplementedType:
    """As `reduce_live_env`, but an `EzPickle` env's constructor makes its private generators.

    A lane's seed reaches only `np_random` and the spaces. True copies of any other generator would
    give all lanes one stream. Where one lies deep in the env, all of the env is rebuilt.
    """
    reduced = reduce_live_env(value)
    if reduced is NotImplemented or kind_of(value) is not Kind.REBUILT_ENV:
        return reduced
    attributes = vars(value)
    kept = {
        name: each
        for name, each in attributes.items()
        if name in _SEEDED_BY_RESET or not _is_private_generator(each)
    }
    given = [attributes.get(name) for name in ("_ezpickle_args", "_ezpickle_kwargs", "spec")]
    skipped = [value, *given, *map(attributes.get, _SEEDED_BY_RESET)]
    if any(map(_is_private_generator, _reachable(kept.values(), skipped, into_spaces=False))):
        return NotImplemented
    if len(kept) == len(attributes):
        return reduced
    arguments = type(value), attributes["_ezpickle_args"], attributes["_ezpickle_kwargs"]
    return restore_constructed, arguments, kept, None, None, restore_attributes


def restore_constructed(cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return cls(*args, **kwargs)


def copy_live_parts(value: object, memo: dict[int, object]) -> None:
    """Put in `deepcopy`'s memo a copy of each part of `value` that `reduce_for_lane` knows.

    `deepcopy` has no `reducer_override`, but it takes what it finds in its memo.
    """
    parts = []
    for part in _reachable([value]):
        kind = kind_of(part)
        if isinstance(part, types.ModuleType):
            memo[id(part)] = part
        elif kind is Kind.MUJOCO_OWNER:
            physics.note_owner(part)
        elif kind is not None:
            is_env = kind in (Kind.REBUILT_ENV, Kind.CONVERTING_WRAPPER)
            if not (is_env and hasattr(type(part), "__deepcopy__")):
                parts.append(part)
    reductions = [(part, reduce_for_lane(part)) for part in parts]
    unfilled = []
    for part, reduced in reductions:
        if isinstance(reduced, tuple) and id(part) not in memo:
            memo[id(part)] = reduced[0](*copy.deepcopy(reduced[1], memo))
            if len(reduced) == 6:
                unfilled.append((memo[id(part)], reduced[2]))
    for empty, attributes in reversed(unfilled):
        restore_attributes(empty, copy.deepcopy(attributes, memo))


def _reachable(
    roots: Iterable[object], skipped: Iterable[object] = (), into_spaces: bool = True
) -> Iterator[object]:
    """The objects that a deep copy of `roots` could come to, nearest first."""
    seen = {id(each): each for each in skipped}
    level = list(roots)
    while level:
        new = {
            id(each): each for each in level if type(each) not in _PLAIN and id(each) not in seen
        }
        seen |= new
        yield from new.values()
        holders = [each for each in new.values() if not issubclass(type(each), _NEVER_COPIED)]
        if not into_spaces:
            holders = [each for each in holders if not _is_space(each)]
        level = gc.get_referents(*holders)


def _is_space(value: object) -> bool:
    return hasattr(type(value), "sample") and hasattr(type(value), "contains")


def _is_private_generator(value: object) -> bool:
    """Whether it is a generator, but not a global one, which copies go on sharing."""
    if issubclass(type(value), random.Random | np.random.RandomState):
        functions = random.randint, np.random.get_state
        return all(value is not getattr(function, "__self__", None) for function in functions)
    return type(value) is np.random.Generator or origin(type(value)) == ("torch", "Generator")
