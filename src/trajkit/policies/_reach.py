"""What a policy's acting can reach, so that the rest, such as a replay memory, costs no time.

It goes by names: an attribute, a method or a module's global is reached once reached code mentions
its name. Code that looks attributes up in another way reaches them all.
"""

import collections
import functools
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from trajkit._live.kinds.origins import origin
from trajkit._state import cached
from trajkit.policies._parts import Kind, code_parts, kind_of, kind_of_class

ACTING = ("get_actions", "get_action", "get_tensor_actions", "forward", "observe", "final_info")
_PROTOCOL = (
    *ACTING,
    *("reset", "get_state", "set_state", "set_total_steps", "seed", "device", "frame_stack"),
    *("get_param_values", "set_param_values", "get_extra_state", "set_extra_state"),
)
_PICKLING = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__")
_MAKING = ("__init__", "__post_init__")
_NOT_ACTING = ("train", "__repr__", "__eq__", "__replace__", *_MAKING, *_PICKLING)
_LOOKUPS = frozenset(
    {"getattr", "vars", "globals", "exec", "__dict__", "__getattribute__", "getmembers"}
    | {"attrgetter", "methodcaller", "asdict", "astuple", "__import__", "import_module"}
)
_LIBRARIES = {"trajkit", "torch", "numpy", "gymnasium", "jax", "jaxlib", *sys.stdlib_module_names}
_LEAVES = (Kind.GENERATOR, Kind.SAMPLER, Kind.FIXED, Kind.ARRAY, Kind.PLAIN)
_IS_LARGE: dict[tuple[str, str], Callable[[Any], bool]] = {
    **dict.fromkeys([("builtins", "list"), ("collections", "deque")], lambda own: len(own) >= 16),
    ("builtins", "set"): lambda own: len(own) >= 256,
    # A dict of names is more often one of settings.
    ("builtins", "dict"): lambda own: len(own) >= (256 if type(next(iter(own), "")) is str else 16),
    ("numpy", "ndarray"): lambda array: array.size >= 4096,
    ("torch", "Tensor"): lambda tensor: tensor.numel() >= 4096,
    ("trajkit", "ReplayBuffer"): lambda _: True,
}
_INSTALLED = ("site-packages", "dist-packages")
_MEMOIZED = type(functools.cache(len))
_chain = itertools.chain.from_iterable


def is_large(value: object) -> bool:
    """Whether it is slow to look at."""
    return (measure := _measure_of(type(value))) is not None and measure(value)


@cached
def _measure_of(cls: type) -> Callable[[Any], bool] | None:
    bases = set(map(origin, cls.__mro__))
    found = (measure for base, measure in _IS_LARGE.items() if base in bases)
    is_weight = bases & {("torch", "Parameter"), ("torch", "UninitializedTensorMixin")}
    return None if is_weight else next(found, None)


class Reach:
    """What these methods of a policy lead to. By default, they are all that a sampler calls.

    Without `enters_packages`, it leaves out the globals of installed packages. With `skims`, the
    first few values of a large container stand for all.

    A large package, such as pandas, mentions most names, and so seems to call all of the user's
    methods. `is_narrow` leaves out packages' opaque objects, and lets a package's code reach the
    user's methods only if the package has a class that acts, or one that the user has subclassed.

    Attributes:
        found: All of it, in an order that is the same in every run.
        codes: Those of the functions among it, but for the best-known libraries'.
    """

    def __init__(
        self,
        policy: object,
        methods: Iterable[str] = _PROTOCOL,
        enters_packages: bool = True,
        skims: bool = False,
        is_narrow: bool = False,
    ) -> None:
        self._reached: dict[int, object] = {}
        self._names, self.codes = set(methods), list[types.CodeType]()
        self._waiting: dict[str, list[object]] = collections.defaultdict(list)
        found, made = [policy], set[type]()
        # With `is_narrow`: packages that may call the user's methods, and the names that count.
        callers, called = set[str](), set(methods)
        uncalled = collections.defaultdict[str, list[object]](list)
        while found:
            if id(value := found.pop()) in self._reached:
                continue
            self._reached[id(value)] = value
            made.update(type(value).__mro__)
            if is_narrow:
                cls = value if isinstance(value, type) else type(value)
                if _is_opaque_package_class(cls):
                    continue
                callers.update(_calling_packages(cls))
            if isinstance(value, type) and value not in made:  # it may be called
                found += [getattr(value, name, None) for name in _MAKING]
            if isinstance(value, types.FunctionType) and not _is_library(value.__globals__):
                self._names.update(own := sorted(_names_in(value.__code__)))
                self.codes.append(value.__code__)
                found += [each for name in own for each in self._waiting.pop(name, ())]
                found += [sys.modules.get(name) for name in own]  # it may import them
                if is_narrow and (is_users(value) or origin(value)[0] in callers):
                    called.update(own)
                    found += [each for name in own for each in uncalled.pop(name, ())]
            is_code = isinstance(value, types.FunctionType | types.ModuleType)
            if is_code and not enters_packages and not is_users(value):
                found += getattr(value, "__closure__", None) or () if callable(value) else ()
                continue
            if skims and isinstance(value, dict | list | collections.deque) and is_large(value):
                found += itertools.islice(value.values() if isinstance(value, dict) else value, 16)
                continue
            for name, part in _members(value):
                if name is None:
                    found.append(part)
                elif is_narrow and isinstance(part, types.FunctionType) and is_users(part):
                    (found if name in called else uncalled[name]).append(part)
                else:
                    (found if name in self._names else self._waiting[name]).append(part)
        self.found = self._reached.values()
        if self._names & _LOOKUPS:
            self._waiting.clear()
        self._apart = set(map(id, _chain(self._waiting.values()))) - self._reached.keys()

    def misses(self, value: object, key: object, holders: Sequence[object]) -> bool:
        """Whether the only way to a part is through a name that is never mentioned."""
        if key in _always_used(type(holders[0])) or id(value) in self._reached:
            return False
        return not self._apart.isdisjoint(map(id, (value, *holders)))


def is_users(code: object) -> bool:
    """Whether a function, class or module is the program's own, and no installed package's."""
    if isinstance(code, type):
        module = sys.modules.get(code.__module__)
        return not _is_library(code) and (module is None or is_users(module))
    names = code.__globals__ if isinstance(code, types.FunctionType) else vars(code)
    return not (
        _is_library(names) or any(each in str(names.get("__file__")) for each in _INSTALLED)
    )


def is_memoized(value: object) -> "TypeGuard[functools._lru_cache_wrapper[object]]":
    """Whether it is a function of the user's under `functools.lru_cache`."""
    inner = getattr(value, "__wrapped__", None) if type(value) is _MEMOIZED else None
    return isinstance(inner, types.FunctionType) and is_users(inner)


def methods_of(cls: type) -> Iterator[types.CodeType]:
    """The code of those that are no known library's, but for making, copying and `reset`."""
    for base in itertools.filterfalse(_is_library, cls.__mro__):
        for name, each in vars(base).items():
            if name not in (*_MAKING, *_PICKLING, "reset", "set_state", "seed"):
                method = each.fset if isinstance(each, property) else each
                method = inspect.unwrap(method) if inspect.isfunction(method) else None
                yield from [method.__code__] if isinstance(method, types.FunctionType) else ()


def _members(value: object) -> Iterator[tuple[str | None, object]]:
    """What it leads to, each with the name that code must mention to get there, if any."""
    parts: list[object] = []
    if isinstance(value, types.FunctionType):
        parts += [*(value.__closure__ or ()), value.__kwdefaults__]
        parts += () if _is_library(value.__globals__) else code_parts(value).values()
    elif isinstance(value, types.ModuleType):
        yield from () if _is_library(vars(value)) else list(vars(value).items())
    elif isinstance(value, type):
        theirs = [vars(base) for base in value.__mro__ if _is_library(base)]
        for base in value.__mro__:
            for name, each in () if _is_library(base) else vars(base).items():
                is_hook = name.startswith("__") or any(name in own for own in theirs)
                yield None if is_hook and name not in _NOT_ACTING else name, each
    elif type(value).__dictoffset__ and kind_of(value) is Kind.OBJECT:
        always = _always_used(type(value))
        for name, each in vars(value).items():
            yield None if name in always or _is_library(type(value)) else name, each
        own = {id(each) for each in (vars(value), *vars(value).values())}
        parts += [each for each in gc.get_referents(value) if id(each) not in own]  # with its class
    elif isinstance(value, types.FrameType):  # a generator's in Python 3.10, which leads everywhere
        around = value.f_globals, value.f_builtins, value.f_back
        parts += [each for each in gc.get_referents(value) if id(each) not in map(id, around)]
    elif isinstance(value, tuple | dict) or kind_of(value) not in _LEAVES:
        parts += [each for each in gc.get_referents(value) if type(each) not in (int, float, str)]
    yield from ((None, each) for each in parts)


@cached
def _is_opaque_package_class(cls: type) -> bool:
    return kind_of_class(cls) is Kind.OPAQUE and not (_is_library(cls) or is_users(cls))


@cached
def _calling_packages(cls: type) -> frozenset[str]:
    may_call = is_users(cls) or any(hasattr(cls, name) for name in ACTING)
    return frozenset(origin(base)[0] for base in cls.__mro__ if may_call)


@cached
def _always_used(cls: type) -> frozenset[str]:
    """The attributes that a library's methods, or its own way of pickling, mention."""
    methods = [
        each.fget if isinstance(each, property) else each
        for base in cls.__mro__
        for name, each in vars(base).items()
        if _is_library(base) or name in _PICKLING
    ]
    codes = (each.__code__ for each in methods if isinstance(each, types.FunctionType))
    return frozenset().union(*map(_names_in, codes))


@cached
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str))
    # `net.train()` is torch's switch, and does not call the method with which an agent learns.
    return frozenset(code.co_names).union(texts, *inner) - {"train"}


def _is_library(owner: type | Mapping[str, object]) -> bool:
    """For a class, or a module's globals. Such code knows none of the user's attributes."""
    name = owner.__module__ if isinstance(owner, type) else owner.get("__name__")
    return str(name).partition(".")[0] in _LIBRARIES
