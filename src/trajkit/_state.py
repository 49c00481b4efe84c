"""How trajkit's objects are pickled: under a public name, as a versioned state.

A state is a dict of plain values, arrays, generators, public objects and the user's own. It names
no private class, so those can change. To change a state, raise `VERSION`, and have
`_stored.upgrade` turn the earlier one into it.
"""

import functools
import pickle
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, ForwardRef, SupportsIndex, TypeAlias, TypeVar, cast

State: TypeAlias = dict[str, Any]
"""Its keys are part of the stored format, and each has a type of its own."""

_Function = TypeVar("_Function", bound=Callable[..., object])

VERSION = 1
KEY = "trajkit_state"
"""Holds the version and the state. The other keys of a pickle are a subclass's attributes."""

# The classes that users get objects of, but cannot name. Only the keys are stored.
_UNNAMED_CLASSES: dict[str, str] = {
    "subclass's setstate": "trajkit._state:_OwnSetState",
    # Data and its consumers
    "read-only dict": "trajkit.data._columns:FrozenDict",
    "padded batch": "trajkit.data._padded_batch:PaddedBatch",
    "finding": "trajkit.data._check:Finding",
    "akro box": "trajkit.spaces._akro_spaces:Box",
    "akro discrete": "trajkit.spaces._akro_spaces:Discrete",
    "akro multi-discrete": "trajkit.spaces._akro_spaces:MultiDiscrete",
    "akro multi-binary": "trajkit.spaces._akro_spaces:MultiBinary",
    "akro dict": "trajkit.spaces._akro_spaces:Dict",
    "akro tuple": "trajkit.spaces._akro_spaces:Tuple",
    "torch minibatches": "trajkit.io._minibatches:Minibatches",
    "windows": "trajkit.io._windows:Windows",
    # Policies
    "policy changes": "trajkit.policies._changes:Changes",
    "categorical": "trajkit.torch._distributions:Categorical",
    "gaussian": "trajkit.torch._distributions:Gaussian",
    "tensor batch": "trajkit.torch._to_torch:TensorBatch",
    "jax categorical": "trajkit.jax._distributions:Categorical",
    "jax gaussian": "trajkit.jax._distributions:Gaussian",
    "jax params": "trajkit.jax._policy:Params",
    "jax batch": "trajkit.jax._to_jax:JaxBatch",
    # Envs
    "bound env": "trajkit.envs._bounds:BoundActions",
    "bound vector env": "trajkit.envs._bounds:BoundVectorActions",
    "bound other env": "trajkit.envs._bounds:_BoundDuckActions",
    "jax env": "trajkit.envs._jax.vector_env:JaxVectorEnv",
    "unity game": "trajkit.envs._unity_game:UnityGame",
    # Live objects
    "deferred constructor": "trajkit._processes.parent_setup:_Deferred",
    # Sampling
    "future": "trajkit.sampler._future:RequestFuture",
}
_users_classes: "weakref.WeakSet[type[Stateful]]" = weakref.WeakSet()


def cached(function: _Function) -> _Function:
    """For facts about a class. Those that come by value may be many, so not all are kept."""
    return cast(_Function, functools.lru_cache(maxsize=4096)(function))


class Stateful:
    """The base of the classes that users can pickle.

    A user's subclass may add attributes, and pickle in any way that a plain class can.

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
        return {key: getattr(self, name) for key, name in _stored_names(type(self))}

    def _from_state(self, state: State) -> None:
        for key, name in _stored_names(type(self)):
            object.__setattr__(self, name, state[key])

    def __getstate__(self) -> State:
        own = _own_names(type(self))
        is_set_up = not (own and own.isdisjoint(_attributes(self))) or is_ours(type(self))
        return with_attributes(self, self._to_state() if is_set_up else None)

    def __setstate__(self, stored: State) -> None:
        _fill(self, *_unpack(self, stored))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if "_KIND" in vars(type(self)):
            return restore, (self._KIND,), self.__getstate__()
        if type(self) in _users_classes:
            _put_own_methods_first(type(self))
        reduced = super().__reduce_ex__(protocol)
        if 2 < len(reduced) < 6 and type(self) in _users_classes:
            return *reduced[:2], _with_version(self, reduced[2]), *reduced[3:]
        return reduced

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        _put_own_methods_first(cls)
        if not is_ours(cls):
            _users_classes.add(cls)


def adopt_users_classes() -> None:
    """For classes that came by value: pickle gives them their methods only after it made them."""
    for cls in list(_users_classes):
        _put_own_methods_first(cls)


def with_attributes(value: Stateful, state: State | None) -> State:
    """What a pickle holds: the state, and the attributes that the user has added."""
    attributes, own = _attributes(value), _own_names(type(value))
    if own.issuperset(attributes):
        return {KEY: (VERSION, state)}
    return {key: attributes[key] for key in attributes if key not in own} | {KEY: (VERSION, state)}


def declared(cls: type, name: str) -> tuple[str, ...]:
    """The `_STORED` or `_NOT_STORED` of a class and all its bases."""
    return tuple(each for base in reversed(cls.__mro__) for each in vars(base).get(name, ()))


def restore(kind: str, *values: object) -> object:
    """A plain record of the values, or else an empty object for pickle to fill.

    Pickles name this function.
    """
    if kind not in _UNNAMED_CLASSES:
        raise pickle.UnpicklingError(f"This trajkit cannot open a {kind!r}. Upgrade trajkit.")
    cls = _resolve(_UNNAMED_CLASSES[kind])
    return cls(*values) if values else cls.__new__(cls)


def fill(value: Stateful, stored: State) -> None:
    """`__setstate__`, for a state that no method of a subclass gave. Pickles name this function."""
    Stateful.__setstate__(value, stored)


def publish(module: str) -> None:
    """Have public classes and functions pickle under their shortest public name, not their file's.

    A package calls this last, and so does each file that its package imports only on demand.
    """
    package = module.partition("._")[0]
    for name in sys.modules[package].__all__:
        value: Any = vars(sys.modules[module]).get(name)
        if getattr(value, "__qualname__", None) == name and "._" in value.__module__:
            if isinstance(value, type):  # for get_type_hints, which looks in the class's module
                for field, hint in value.__annotations__.items():
                    if isinstance(hint, str):
                        value.__annotations__[field] = ForwardRef(hint, module=value.__module__)
            value.__module__ = "trajkit" if name in sys.modules["trajkit"].__all__ else package


def is_ours(value: type | Callable[..., object]) -> bool:
    """Whether trajkit defines this class or function."""
    return str(value.__module__).partition(".")[0] == "trajkit"


_resolve = functools.cache(pkgutil.resolve_name)


@cached
def _stored_names(cls: type) -> tuple[tuple[str, str], ...]:
    """Each key of the state, and its attribute."""
    return tuple((name.lstrip("_"), name) for name in declared(cls, "_STORED"))


@cached
def _own_names(cls: type) -> frozenset[str]:
    return frozenset(declared(cls, "_STORED") + declared(cls, "_NOT_STORED"))


@cached
def slot_names(cls: type) -> tuple[str, ...]:
    members = [
        each for base in cls.__mro__ if "__slots__" in vars(base) for each in vars(base).items()
    ]
    return tuple(name for name, each in members if isinstance(each, types.MemberDescriptorType))


def _attributes(value: Stateful) -> State:
    attributes = getattr(value, "__dict__", {})
    if slots := slot_names(type(value)):
        return attributes | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return attributes


def _has_own_attributes(value: Stateful, attributes: State) -> bool:
    """Whether these include all that trajkit has given the object, as they are now."""
    now = _attributes(value)
    own = _own_names(type(value)).intersection(now)
    return bool(own) and all(name in attributes and attributes[name] is now[name] for name in own)


def _put_own_methods_first(cls: type[Stateful]) -> None:
    """Let the methods that a user gives the class, by any base, come before trajkit's."""
    ours = {each for base in filter(is_ours, cls.__mro__) for each in base.__mro__}
    theirs = [vars(base) for base in cls.__mro__ if base not in ours]
    for name in ("__getstate__", "__setstate__"):
        method = next((each[name] for each in theirs if name in each), None)
        if name == "__setstate__" and isinstance(method, types.FunctionType):
            method = _OwnSetState(method)
        if method is not None and getattr(cls, name) is not method:
            setattr(cls, name, method)


def _with_each_dict(form: object, convert: Callable[[State], State | None]) -> object:
    """Convert a subclass's attributes, which it may have put in a tuple, a list or another dict."""

    def converted(part: object) -> object:
        result = convert(part) if type(part) is dict else None
        return part if result is None else result

    if type(form) is dict:
        result = converted(form)
        return {key: converted(part) for key, part in form.items()} if result is form else result
    if type(form) is tuple or type(form) is list:
        return type(form)(map(converted, form))
    return form


def _with_version(value: Stateful, form: object) -> object:
    """What a subclass chose to pickle. If that is all of its base's, the state stands for it."""
    own = _own_names(type(value))

    def convert(attributes: State) -> State | None:
        if KEY in attributes:
            return dict(attributes)
        if own.isdisjoint(attributes):
            return None
        if not _has_own_attributes(value, attributes):
            return attributes | {KEY: (VERSION, None)}
        others = {key: each for key, each in attributes.items() if key not in own}
        return others | {KEY: (VERSION, value._to_state())}

    return _with_each_dict(form, convert)


def _unpack(
    value: Stateful, stored: State | tuple[State | None, State]
) -> tuple[State | None, State]:
    """The state, if the pickle has one, and the other attributes."""
    if isinstance(stored, tuple):  # Python's form for slots
        stored = (stored[0] or {}) | stored[1]
    attributes = dict(stored)
    version, state = attributes.pop(KEY, (0, None))
    if version > VERSION:
        raise pickle.UnpicklingError(
            f"This {type(value).__name__} has a state of version {version}, but this trajkit "
            f"reads up to version {VERSION}. Upgrade trajkit."
        )
    if version == VERSION or _has_own_attributes(value, attributes):
        return state, attributes
    try:
        return _resolve("trajkit._stored.upgrade:upgrade")(type(value), attributes)
    except KeyError:
        if is_ours(type(value)):
            raise
        return None, stored  # a subclass's own form, without its base's attributes


def _fill(value: Stateful, state: State | None, attributes: State) -> None:
    for name, each in attributes.items():
        if name in slot_names(type(value)):
            object.__setattr__(value, name, each)
        else:
            vars(value)[name] = each
    if state is not None:
        value._from_state(state)


class _OwnSetState(Stateful):
    """A subclass's `__setstate__`, which expects attributes and need not call its base's.

    It is an object, so that a class that is pickled by value takes none of this code along.
    """

    _KIND = "subclass's setstate"
    _STORED = ("method",)

    def __init__(self, method: Callable[[Stateful, object], None]) -> None:
        self.method = method

    def __get__(self, value: Stateful | None, cls: type | None = None) -> Callable[..., None]:
        return self if value is None else types.MethodType(self, value)

    def __call__(self, value: Stateful, stored: object) -> None:
        self.method(value, _with_each_dict(stored, functools.partial(_as_attributes, value)))


def _as_attributes(value: Stateful, stored: State) -> State | None:
    """Load the state in it, and give today's attributes. None if it holds nothing of trajkit's."""
    state, others = _unpack(value, stored)
    if KEY not in stored and len(others) == len(stored):
        return None
    if state is None:
        return others
    _fill(value, state, others)
    attributes = dict(_attributes(value))
    for name in others.keys() - _own_names(type(value)):  # the subclass decides which it keeps
        vars(value).pop(name, None)
    return attributes
