"""Recognising a library's class without importing the library."""

import types
from collections.abc import Callable

_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def origin(definition: type | types.FunctionType) -> tuple[str, str]:
    """The package that a class or function comes from, and its name."""
    module = getattr(definition, "__module__", "")  # the classes of SWIG lack it
    return str(module).partition(".")[0], definition.__name__


def named(package: str, *names: str) -> Callable[[type], bool]:
    """A test for these very classes."""
    return lambda cls: origin(cls) in [(package, name) for name in names]


def derived_from(package: str, *names: str) -> Callable[[type], bool]:
    """A test for the classes that have all of these among their bases."""
    return lambda cls: {(package, name) for name in names} <= set(map(origin, cls.__mro__))


def pickling_classes(cls: type) -> set[type]:
    """The classes, `object` aside, whose methods say how an instance of `cls` is pickled."""
    return {_definer(cls, hook) for hook in _HOOKS} - {object}


def _definer(cls: type, hook: str) -> type:
    """`Stateful` copies a base's method into a subclass, and wraps a `__setstate__` as it does."""
    found = {base: vars(base)[hook] for base in cls.__mro__ if hook in vars(base)}
    methods = {base: getattr(each, "method", each) for base, each in found.items()}
    used = next(iter(methods.values()), None)
    return next((base for base in reversed(methods) if methods[base] is used), object)
