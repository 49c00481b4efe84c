"""Pickling the envs and wrappers whose own pickles lose their state.

An `EzPickle` env would be rebuilt from its constructor's arguments. It is left to that only if its
state cannot be captured.
"""

import gc
import types
from collections.abc import Iterable, Iterator

from trajkit._live.kinds.generators import is_private_generator
from trajkit._live.kinds.origins import origin, pickling_classes
from trajkit._live.reducing import PicklerView, Purpose, Reduction
from trajkit._state import Stateful

_FOR_LANES = (Purpose.LANE, Purpose.COPY, Purpose.CHECK)
_SEEDED_BY_RESET = ("_np_random", "np_random")
_NEVER_COPIED = (type, types.ModuleType, types.FunctionType, types.FrameType)
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})


def is_ez_pickled(cls: type) -> bool:
    picklers = set(map(origin, pickling_classes(cls) - {Stateful}))
    return picklers in ({("gymnasium", "EzPickle")}, {("gym", "EzPickle")}) and hasattr(cls, "step")


def reduce_env(env: object, context: PicklerView) -> Reduction | None:
    if not context.can_capture(env):
        return None
    return _reduce_for_lane(env) if context.purpose in _FOR_LANES else by_attributes(env)


def _reduce_for_lane(env: object) -> Reduction | None:
    """Its constructor makes its private generators.

    A lane's seed reaches only `np_random` and the spaces. True copies of any other generator would
    give all lanes one stream. Where one lies deep in the env, all of the env is rebuilt.
    """
    attributes = vars(env)
    kept = {
        name: each
        for name, each in attributes.items()
        if name in _SEEDED_BY_RESET or not is_private_generator(each)
    }
    given = [attributes.get(name) for name in ("_ezpickle_args", "_ezpickle_kwargs", "spec")]
    skipped = [env, *given, *map(attributes.get, _SEEDED_BY_RESET)]
    if any(map(is_private_generator, reachable(kept.values(), skipped, into_spaces=False))):
        return None
    if len(kept) == len(attributes):
        return by_attributes(env)
    arguments = type(env), attributes["_ezpickle_args"], attributes["_ezpickle_kwargs"]
    return restore_constructed, arguments, kept, None, None, restore_attributes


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


def restore_constructed(cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return cls(*args, **kwargs)


def restore_attributes(value: object, attributes: dict[str, object]) -> None:
    vars(value).update(attributes)


def reachable(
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
