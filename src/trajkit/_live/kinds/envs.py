"""Pickling the envs and wrappers whose own pickles lose their state.

An `EzPickle` env would be rebuilt from its constructor's arguments. It is left to that only if its
state cannot be captured.
"""

import gc
import types
from collections.abc import Iterable, Iterator

from trajkit._live.kinds.origins import origin, pickling_classes
from trajkit._live.reducing import PicklerView, Reduction
from trajkit._live.script import Script
from trajkit._state import Stateful


class Onlooker:
    """Refers to objects, such as the script's globals, that are not copied or saved with it."""


_NEVER_COPIED = (type, types.ModuleType, types.FunctionType, types.FrameType, Script, Onlooker)
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def is_ez_pickled(cls: type) -> bool:
    picklers = set(map(origin, pickling_classes(cls) - {Stateful}))
    return picklers in ({("gymnasium", "EzPickle")}, {("gym", "EzPickle")}) and hasattr(cls, "step")


def reduce_env(env: object, context: PicklerView) -> Reduction | None:
    return by_attributes(env) if context.can_capture(env) else None


def is_converting_wrapper(cls: type) -> bool:
    """Whether it is NumpyToTorch or one of its kin, whose pickles lose their spaces."""
    return set(map(origin, pickling_classes(cls))) == {("gymnasium", "ArrayConversion")}


def reduce_wrapper(wrapper: object, context: PicklerView) -> Reduction:
    return by_attributes(wrapper)


def is_renderer(cls: type) -> bool:
    own = "gymnasium", "MujocoRenderer"
    return origin(cls) == own or (own in map(origin, cls.__mro__) and not pickling_classes(cls))


def reduce_renderer(renderer: object, context: PicklerView) -> Reduction:
    return by_attributes(renderer, viewer=None, _viewers={})  # it opens windows when it next draws


def by_attributes(value: object, **changes: object) -> Reduction:
    """A reduction that goes around the class's `__getstate__` and `__setstate__`."""
    return restore_empty, (type(value),), vars(value) | changes, None, None, restore_attributes


def restore_empty(cls: type[object]) -> object:
    return cls.__new__(cls)


def restore_attributes(value: object, attributes: dict[str, object]) -> None:
    vars(value).update(attributes)


def reachable(roots: Iterable[object], skipped: Iterable[object] = ()) -> Iterator[object]:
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
        level = gc.get_referents(*holders)
