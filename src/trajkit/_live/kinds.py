"""Telling by its class, with no import, whether an object needs help to be copied."""

import enum
import functools
from collections.abc import Callable

import numpy as np

# As `__reduce__` gives: a function, its arguments, and perhaps a state and how to set it.
Reduction = (
    tuple[Callable[..., object], tuple[object, ...]]
    | tuple[Callable[..., object], tuple[object, ...], dict[str, object], None, None, object]
)


class Kind(enum.Enum):
    REBUILT_ENV = enum.auto()  # pickles as its constructor's arguments
    CONVERTING_WRAPPER = enum.auto()  # NumpyToTorch and its kin, whose pickles lose their spaces
    ARRAY = enum.auto()
    EMULATOR = enum.auto()
    MUJOCO_OWNER = enum.auto()
    MUJOCO_PART = enum.auto()
    MUJOCO_RENDERER = enum.auto()
    PYGAME = enum.auto()


_BY_CLASS = {
    ("ale_py", "ALEInterface"): Kind.EMULATOR,
    ("trajkit", "RestoredEmulator"): Kind.EMULATOR,
    ("mujoco", "MjModel"): Kind.MUJOCO_OWNER,
    ("mujoco", "MjData"): Kind.MUJOCO_OWNER,
    ("mujoco", "MjOption"): Kind.MUJOCO_PART,
    ("gymnasium", "MujocoRenderer"): Kind.MUJOCO_RENDERER,
    ("pygame", "Surface"): Kind.PYGAME,
    ("pygame", "Clock"): Kind.PYGAME,
    ("pygame", "Font"): Kind.PYGAME,
}
_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def kind_of(value: object) -> Kind | None:
    cls: type = type(value)
    return _kind_of_class(cls)


@functools.lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> Kind | None:
    if cls is np.ndarray:
        return Kind.ARRAY
    package, name = origin(cls)
    if package == "mujoco" and name.startswith("_Mj") and name.endswith("Views"):
        return Kind.MUJOCO_PART
    if (package, name) in _BY_CLASS:
        return _BY_CLASS[package, name]
    picklers = set(map(origin, pickling_classes(cls)))
    if picklers in ({("gymnasium", "EzPickle")}, {("gym", "EzPickle")}) and hasattr(cls, "step"):
        return Kind.REBUILT_ENV
    if picklers == {("gymnasium", "ArrayConversion")}:
        return Kind.CONVERTING_WRAPPER
    if not picklers and ("gymnasium", "MujocoRenderer") in map(origin, cls.__mro__):
        return Kind.MUJOCO_RENDERER
    return None


def origin(cls: type) -> tuple[str, str]:
    """The package that a class comes from, and its name."""
    return str(cls.__module__).partition(".")[0], cls.__name__


def pickling_classes(cls: type) -> set[type]:
    """The classes, `object` aside, whose methods say how an instance of `cls` is pickled."""
    first = (next((base for base in cls.__mro__ if hook in vars(base)), object) for hook in _HOOKS)
    return set(first) - {object}
