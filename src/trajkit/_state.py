"""How trajkit's objects are pickled: under a public name, as a versioned state.

A state is a dict of plain values, arrays, generators, public objects and the user's own. It names
no private class, so those can change. To change a state, raise `VERSION`, and have
`_stored.upgrade` turn the earlier one into it.
"""

import functools
import pickle
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, ClassVar, SupportsIndex, TypeAlias

State: TypeAlias = dict[str, Any]
"""Its keys are part of the stored format, and each has a type of its own."""

VERSION = 1
KEY = "trajkit_state"
"""Holds the version and the state. The other keys of a pickle are a subclass's attributes."""

# The classes that users get objects of, but cannot name. Only the keys are stored.
_UNNAMED_CLASSES: dict[str, str] = {
    # Data and its consumers
    # Envs
    # Sampling
}


class Stateful:
    """The base of the classes that users can pickle.

    Attributes:
        _STORED: The attributes that are the state, each under its name less the underscore.
        _NOT_STORED: The class's other attributes, which `_to_state` and `_from_state` see to. Both
            add to those of the bases.
        _KIND: The key of a class that has no public name, in `_UNNAMED_CLASSES`.
    """

    __slots__ = ()
    _STORED: ClassVar[tuple[str, ...]] = ()
    _NOT_STORED: ClassVar[tuple[str, ...]] = ()
    _KIND: ClassVar[str]

    def _to_state(self) -> State:
        return {name.lstrip("_"): getattr(self, name) for name in declared(type(self), "_STORED")}

    def _from_state(self, state: State) -> None:
        for name in declared(type(self), "_STORED"):
            object.__setattr__(self, name, state[name.lstrip("_")])

    def __getstate__(self) -> State:
        return with_attributes(self, self._to_state())

    def __setstate__(self, stored: State) -> None:
        attributes = dict(stored)
        version, state = attributes.pop(KEY, (0, None))
        if version > VERSION:
            raise pickle.UnpicklingError(
                f"This {type(self).__name__} has a state of version {version}, but this trajkit "
                f"reads up to version {VERSION}. Upgrade trajkit."
            )
        if version < VERSION:
            upgrade = pkgutil.resolve_name("trajkit._stored.upgrade:upgrade")
            state, attributes = upgrade(type(self), attributes)
        if attributes:
            vars(self).update(attributes)
        if state is not None:
            self._from_state(state)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if "_KIND" in vars(type(self)):
            return restore, (self._KIND,), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "__setstate__" in vars(cls) and not is_ours(cls):
            cls.__setstate__ = _given_attributes(cls.__setstate__)  # type: ignore[method-assign, assignment]


def with_attributes(value: Stateful, state: State) -> State:
    """What a pickle holds: the state, and the attributes that the user has added."""
    own = declared(type(value), "_STORED") + declared(type(value), "_NOT_STORED")
    others = {key: each for key, each in getattr(value, "__dict__", {}).items() if key not in own}
    return {**others, KEY: (VERSION, state)}


def declared(cls: type, name: str) -> tuple[str, ...]:
    """The `_STORED` or `_NOT_STORED` of a class and all its bases."""
    return tuple(each for base in reversed(cls.__mro__) for each in vars(base).get(name, ()))


def restore(kind: str) -> object:
    """An empty object, for pickle to fill. Pickles name this function."""
    cls = pkgutil.resolve_name(_UNNAMED_CLASSES[kind])
    return cls.__new__(cls)


def publish(module: str) -> None:
    """Have public classes and functions pickle under their shortest public name, not their file's.

    A package calls this last, and so does each file that its package imports only on demand.
    """
    package = module.partition("._")[0]
    for name in sys.modules[package].__all__:
        value = vars(sys.modules[module]).get(name)
        if getattr(value, "__qualname__", None) == name and "._" in value.__module__:
            value.__module__ = "trajkit" if name in sys.modules["trajkit"].__all__ else package


def is_ours(value: type | Callable[..., object]) -> bool:
    """Whether trajkit defines this class or function."""
    return str(value.__module__).partition(".")[0] == "trajkit"


def _given_attributes(set_state: Callable[[Stateful, State], None]) -> Callable[..., None]:
    """A user's `__setstate__` expects attributes, as in any class, and may not call its base's."""

    @functools.wraps(set_state)
    def set_attributes(self: Stateful, stored: State) -> None:
        if isinstance(stored, dict):
            Stateful.__setstate__(self, stored)
            stored = dict(vars(self))
        set_state(self, stored)

    return set_attributes
