"""A policy as a graph: which objects hold which, and how a part of one is read and written."""

import collections
import contextlib
import enum
import functools
import inspect
import io
import pathlib
import sys
import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkit._live.kinds.generators import can_be_global
from trajkit._live.kinds.origins import origin, pickling_classes
from trajkit._live.variables import global_names
from trajkit._state import cached, declared, is_ours, slot_names
from trajkit.policies._abilities import OwnPolicy

if TYPE_CHECKING:
    from torch import Tensor
    from torch.jit import ScriptModule

Parts = dict[Any, object]

ABSENT: Any = object()
"""What `part_of` gives for a key that the holder lacks."""


class Kind(enum.Enum):
    """How objects of a class are looked at."""

    PLAIN = enum.auto()  # it does not change, and is compared with ==
    GENERATOR = enum.auto()  # each worker goes on with its own
    SAMPLER = enum.auto()  # a worker has None in its place
    FIXED = enum.auto()  # only its replacement counts
    ARRAY = enum.auto()
    TABLE = enum.auto()  # a large container of mere data, which is compared and sent whole
    SET = enum.auto()
    DICT = enum.auto()
    LIST = enum.auto()
    FROZEN = enum.auto()  # its parts may change, but cannot be replaced
    CODE = enum.auto()  # a class or a function
    SCRIPTED = enum.auto()
    OBJECT = enum.auto()
    OPAQUE = enum.auto()  # only its pickle shows what it holds


_FROZEN_PARTS = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_PLAIN = (
    *(type(None), int, float, complex, str, bytes, range, slice, frozenset, enum.Enum),
    *(np.number, np.bool_, np.dtype, pathlib.PurePath, types.ModuleType),
    types.MemberDescriptorType,
)
_IMMUTABLE = frozenset({("jaxlib", "ArrayImpl"), ("jax", "PRNGKeyArray"), ("flax", "FrozenDict")})
_BY_BASE = {
    **dict.fromkeys([("torch", "dtype"), ("torch", "device"), ("trajkit", "EnvSpec")], Kind.PLAIN),
    **dict.fromkeys([("gymnasium", "Space"), ("gym", "Space")], Kind.PLAIN),
    **dict.fromkeys([("numpy", "Generator"), ("numpy", "BitGenerator")], Kind.GENERATOR),
    ("torch", "Generator"): Kind.GENERATOR,
    **dict.fromkeys([("trajkit", "Collector"), ("trajkit", "Sampler")], Kind.SAMPLER),
    **dict.fromkeys([("torch", "Optimizer"), ("trajkit", "Fixed"), *_IMMUTABLE], Kind.FIXED),
    **dict.fromkeys([("torch", "Tensor"), ("numpy", "ndarray")], Kind.ARRAY),
    ("torch", "ScriptModule"): Kind.SCRIPTED,
    ("torch", "Module"): Kind.OBJECT,
    **dict.fromkeys([("builtins", "list"), ("collections", "deque")], Kind.LIST),
    ("builtins", "dict"): Kind.DICT,
    ("builtins", "set"): Kind.SET,
    ("builtins", "tuple"): Kind.FROZEN,
    **dict.fromkeys([("builtins", "type"), ("builtins", "function")], Kind.CODE),
}
_TORCH_CACHES = ("_flat_weight_refs", "dynamo_ctx")
SCALARS = frozenset({type(None), bool, int, float, str})


@cached
def kind_of_class(cls: type) -> Kind:
    if issubclass(cls, _PLAIN) or can_be_global(cls):
        return Kind.GENERATOR if can_be_global(cls) else Kind.PLAIN
    if cls in _FROZEN_PARTS:
        return Kind.FROZEN
    for base in map(origin, cls.__mro__):
        if base in _BY_BASE:
            return _BY_BASE[base]
    acts = any(name in vars(base) for base in cls.__mro__ for name in _WAYS_TO_ACT)
    is_open = cls is types.SimpleNamespace or (_is_python(cls) and not pickling_classes(cls))
    return Kind.OBJECT if is_open or (acts and cls.__dictoffset__) else Kind.OPAQUE


_WAYS_TO_ACT = ("get_actions", "get_action", "__call__")


def _is_python(cls: type) -> bool:
    """Whether its instances hold nothing but their attributes."""
    slots = sum(name != "__weakref__" for name in slot_names(cls))
    slots += (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)  # newer Pythons keep them apart
    return cls.__basicsize__ <= object.__basicsize__ + 8 * slots and cls is not object


def kind_of(value: Any) -> Kind:
    if (cls := type(value)) in SCALARS:
        return Kind.PLAIN
    kind = kind_of_class(cls)
    if kind is Kind.DICT and not all(map(is_plain, value)):
        return Kind.OPAQUE
    if kind is Kind.ARRAY and isinstance(value, np.ndarray) and value.dtype.hasobject:
        return Kind.OPAQUE
    if kind is Kind.CODE and _is_importable(value):
        return Kind.PLAIN
    if kind is Kind.FROZEN and isinstance(value, tuple) and all(map(is_plain, value)):
        return Kind.PLAIN
    return kind


def is_plain(value: object) -> bool:
    return type(value) in SCALARS or kind_of(value) is Kind.PLAIN


def is_fixed(value: object) -> bool:
    return kind_of_class(type(value)) is Kind.FIXED


def is_immutable(value: object) -> bool:
    """Whether it is an array, or a tree of them, that copies of a policy can share."""
    return not _IMMUTABLE.isdisjoint(_origins(type(value)))


def is_key(value: Any) -> bool:
    """Whether it is a typed JAX key, or a JAX array with the form of a legacy one."""
    if is_instance(value, "jaxlib", "ArrayImpl"):
        return bool(value.dtype == np.uint32 and value.shape[-1:] == (2,))
    return is_instance(value, "jax", "PRNGKeyArray")


def is_instance(value: object, package: str, name: str) -> bool:
    """As `isinstance`, without importing the class."""
    return (package, name) in _origins(type(value))


@cached
def _origins(cls: type) -> frozenset[tuple[str, str]]:
    return frozenset(map(origin, cls.__mro__))


def defines(value: object, *methods: str) -> bool:
    """Whether a class of the user's gives `value` all of these methods."""
    for name in methods:
        if not inspect.isfunction(method := getattr(type(value), name, None)) or is_ours(method):
            return False
    return True


def acts(value: object) -> bool:
    """Whether it is a policy with methods, and no mere function."""
    return hasattr(type(value), "get_actions") or hasattr(type(value), "get_action")


def parts_of(value: Any, kind: Kind, with_code: bool) -> Parts:
    """What `value` holds. Keys that begin with a dot are not attributes.

    `with_code` is for other processes, which have their own copies of the classes and functions
    that they cannot import, and of the variables that those use.
    """
    if kind is Kind.DICT:
        return dict(value)
    if kind is Kind.LIST or (kind is Kind.FROZEN and isinstance(value, tuple)):
        return dict(enumerate(value))
    if kind is Kind.FROZEN:
        return {name: getattr(value, name) for name in _FROZEN_PARTS[type(value)]}
    if kind is Kind.CODE:
        return code_parts(value) if with_code else {}
    if kind is Kind.SCRIPTED:
        return _scripted_parts(value)
    if kind is not Kind.OBJECT:
        return {}
    parts: Parts = dict(getattr(value, "__dict__", ()))
    for name in slot_names(type(value)):
        with contextlib.suppress(AttributeError):
            parts[name] = object.__getattribute__(value, name)
    if isinstance(value, OwnPolicy):
        for name in declared(type(value), "_STORED") + declared(type(value), "_NOT_STORED"):
            parts.pop(name, None)
        parts |= value._parts()
    elif is_instance(value, "torch", "DistributedDataParallel") or (
        is_instance(value, "torch", "DataParallel") and type(value).__module__.startswith("torch.")
    ):  # the copy of the first is the second, and has only the module
        return {"_modules": parts["_modules"]}
    elif is_instance(value, "torch", "Module"):
        for name in (*_TORCH_CACHES, *empty_hooks(value)):
            parts.pop(name, None)
    return parts | {".class": type(value)} if with_code else parts


def empty_hooks(module: object) -> dict[str, dict[object, object]]:
    """A module's dozen dicts of hooks are no parts while they are empty. That halves the time."""
    items = vars(module).items() if is_instance(module, "torch", "Module") else ()
    return {
        name: each
        for name, each in items
        if "_hooks" in name and isinstance(each, dict) and not each
    }


def code_parts(code: Any) -> Parts:
    """A class's attributes and bases; or a function's closure, defaults and globals."""
    if isinstance(code, type):
        own = {
            name: each
            for name, each in vars(code).items()
            if not name.startswith(("__", "_abc_")) or inspect.isfunction(each)
        }
        return {**own, ".bases": code.__bases__}
    if str(code.__globals__.get("__name__")).startswith("torch."):  # compiled, or a decorator's
        return {}
    names = (*global_names(code.__code__), *code.__code__.co_freevars, ".defaults")
    return {name: each for name in names if (each := part_of(code, name)) is not ABSENT}


def part_of(holder: Any, key: Any) -> Any:
    """The part under a key that `parts_of` gives, or ABSENT."""
    try:
        if isinstance(holder, dict):
            return dict.get(holder, key, ABSENT)
        if isinstance(key, int):
            return holder[key] if isinstance(holder, list | tuple | collections.deque) else ABSENT
        if key in (".class", ".bases", ".defaults"):
            return getattr(holder, f"__{key[1:]}__")
        if isinstance(holder, types.FunctionType):
            cell = _cell(holder, key)
            return holder.__globals__[key] if cell is None else cell.cell_contents
        if isinstance(holder, OwnPolicy) and key.startswith("."):
            return holder._parts()[key]
        if isinstance(holder, type) or _is_in_dict(holder, key):
            return vars(holder)[key]
        return getattr(holder, key)
    except (AttributeError, LookupError, TypeError, ValueError):
        return ABSENT


def set_part(holder: Any, key: Any, value: object) -> None:
    """Give a part this value, or remove it if that is ABSENT, as unpickling would."""
    entries: Any = getattr(holder, "__dict__", None)
    if isinstance(holder, dict | list | collections.deque):
        if not isinstance(holder, dict) and part_of(holder, key) is ABSENT:
            return
        entries = holder
    elif key in (".class", ".bases", ".defaults"):
        return object.__setattr__(holder, f"__{key[1:]}__", value)
    elif isinstance(holder, types.FunctionType):
        if (cell := _cell(holder, key)) is not None:
            cell.cell_contents = value
            return
        entries = holder.__globals__
    elif isinstance(holder, OwnPolicy) and key.startswith("."):
        return holder._set_part(key, value)
    elif not _is_in_dict(holder, key):
        if value is not ABSENT:
            setattr(holder, key, value)
        elif hasattr(holder, key):
            delattr(holder, key)
        return
    if value is ABSENT:
        entries.pop(key, None)
    else:
        entries[key] = value


def content_of(array: Any) -> bytes:
    """The bytes of an array or a tensor. A tensor's version misses what is written to `data`."""
    if isinstance(array, np.ndarray):
        return array.tobytes()
    try:
        return array.detach().cpu().numpy().tobytes()
    except (TypeError, RuntimeError, ValueError):  # bfloat16, sparse and the like
        return _as_bytes(array).cpu().numpy().tobytes()


def contents_of(tensors: Sequence["Tensor"]) -> list[bytes]:
    """Likewise for several on one device, which is waited for only once."""
    flat = list(map(_as_bytes, tensors))
    fetched = io.BytesIO(sys.modules["torch"].cat(flat).cpu().numpy().tobytes())
    return [fetched.read(len(each)) for each in flat]


def _as_bytes(tensor: "Tensor") -> "Tensor":
    torch = sys.modules["torch"]
    if is_instance(tensor, "torch", "UninitializedTensorMixin") or not tensor.numel():
        return torch.zeros(0, dtype=torch.uint8, device=tensor.device)
    data = tensor.detach()
    data = data.dequantize() if data.is_quantized else data.to_dense().resolve_conj().resolve_neg()
    return data.new_empty(data.numel()).copy_(data.reshape(-1)).view(torch.uint8)


def form_of(value: Any, kind: Kind) -> object:
    """What cannot be changed by an edit, so that it takes a new object."""
    if kind is Kind.ARRAY:
        is_lazy = is_instance(value, "torch", "UninitializedTensorMixin")
        return None if is_lazy else (tuple(value.shape), value.dtype)
    if kind is Kind.LIST or isinstance(value, tuple):
        return len(value), getattr(value, "maxlen", None)
    if kind is Kind.TABLE:
        return getattr(value, "maxlen", None)
    if kind is Kind.SET:
        return frozenset(value)
    return value.__code__ if isinstance(value, types.FunctionType) else None


def _is_in_dict(holder: object, name: str) -> bool:
    return kind_of_class(cls := type(holder)) is Kind.OBJECT and name not in slot_names(cls)


def _scripted_parts(module: "ScriptModule") -> Parts:
    """TorchScript keeps them outside Python."""
    described = sys.modules["torch"]._C.ConcreteModuleType.from_jit_type(module._c._type())
    names = [*described.get_attributes(), *dict(module.named_children())]
    parts = {name: getattr(module, name) for name in names}
    return {name: each for name, each in parts.items() if not isinstance(each, list | Mapping)}


def _cell(function: types.FunctionType, name: str) -> types.CellType | None:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get(name)


def _is_importable(code: type | types.FunctionType) -> bool:
    found: object = None if code.__module__ == "__main__" else sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    is_made_by_torch = isinstance(code, type) and origin(code)[0] == "torch"  # as for parametrize
    return found is code or is_made_by_torch
