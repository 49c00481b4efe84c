"""Pickling a script's classes so that loading leaves the loading process's own classes alone.

cloudpickle sends a class that cannot be imported, such as one from a script, by value. When that
comes back to the process that defined the class, it writes the copy's attributes over the class.
Class variables would go back to old values, and methods would read copies of the script's globals.
"""

import functools
import pickle
import sys
import weakref
from collections.abc import Callable

from trajkit._live.reducing import PicklerView, Purpose, Reduction

# For each class that went by value: True if this process had it first, False if it is a copy.
_is_original: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
# A worker from a checkpoint has copies of an earlier process's classes. For these purposes, the
# loading script's class of the same name replaces a copy.
_USES_SCRIPT_CLASSES = (Purpose.MESSAGE, Purpose.LANE, Purpose.EXACT)


def reduce_class(cls: type, context: PicklerView) -> Reduction:
    reduced = context.by_value(cls)
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    if context.purpose is Purpose.DIGEST:
        reduced[2][0].pop("__slotnames__", None)  # Python adds it when it first copies an instance
        return reduced
    _is_original.setdefault(cls, True)
    make, *middle, set_state = reduced
    if context.purpose in _USES_SCRIPT_CLASSES and "." not in cls.__qualname__:
        make = functools.partial(restore_script_class, make)
    return make, *middle, functools.partial(restore_class_state, set_state)


def restore_script_class(make: Callable[..., type], *arguments: object) -> type:
    cls, script = make(*arguments), sys.modules["__main__"]
    own = getattr(script, cls.__name__, None)
    is_same_name = isinstance(own, type) and own.__module__ == cls.__module__ == script.__name__
    if own is None or not is_same_name or _is_original.get(cls):
        return cls
    _is_original[own] = True
    return own


def restore_class_state(
    set_state: Callable[[type, object], object], cls: type, state: object
) -> None:
    if not _is_original.setdefault(cls, False):
        set_state(cls, state)


def from_script(name: str, copy: bytes | None) -> object:
    """The loading script's own class or function, so that it reads that script's globals."""
    script = sys.modules["__main__"]
    return getattr(script, name) if hasattr(script, name) or copy is None else pickle.loads(copy)
