"""cloudpickle, changed so that loading leaves the loading process's own classes alone.

cloudpickle sends a class that cannot be imported, such as one from a script, by value. When that
comes back to the process that defined the class, it writes the copy's attributes over the class.
Class variables would go back to old values, and methods would read copies of the script's globals.

Pickles name the `restore_*` functions, so they keep their names and place.
"""

import functools
import io
import sys
import weakref
from collections.abc import Callable

import cloudpickle

# For each class that went by value: True if this process had it first, False if it is a copy.
_is_original: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


class Pickler(cloudpickle.Pickler):
    """The base of trajkit's picklers.

    Attributes:
        uses_script_classes: Whether the loading script's class of the same name replaces a copy.
            A worker from a checkpoint has copies of an earlier process's classes.
    """

    uses_script_classes = False

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if not isinstance(value, type) or reduced is NotImplemented or len(reduced) < 6:
            return reduced
        _is_original.setdefault(value, True)
        make, *middle, set_state = reduced
        if self.uses_script_classes and "." not in value.__qualname__:
            make = functools.partial(restore_script_class, make)
        return make, *middle, functools.partial(restore_class_state, set_state)


def dumps(value: object) -> bytes:
    """As `cloudpickle.dumps`."""
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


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
