"""The globals and class variables that the user's code reads, and which of them have been learned.

A checkpoint does not hold those variables. That is right for a setting, but not for a table
that a policy looks up. The two differ in that the table changes as the run goes on.
"""

import dis
import hashlib
import itertools
import math
import numbers
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from trajkit._live.kinds.envs import reachable
from trajkit._live.script import SCRIPT_NAMES, data_in, own_script, plain_name, variables_in
from trajkit._state import cached

if TYPE_CHECKING:
    import torch

_NAME = re.compile(r"[A-Za-z_][\w./-]*")  # of a setting or a logged figure
_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
_first_digests: dict[str, bytes | None] = {}


class Variables(NamedTuple):
    """Globals and class variables, by name. An imported one's begins with its module's.

    `mentioned` has the strings in the code that reads them, and the names that it loads.
    """

    of_script: dict[str, object]
    imported: dict[str, object]
    mentioned: set[str]


def variables_read_by(objects: Iterable[object]) -> Variables:
    """What the user's functions and classes among `objects` lead to."""
    script = {plain_name(name): each for name, each in variables_in(own_script().namespace).items()}
    found, searched = Variables({}, {}, set()), dict[int, object]()
    todo, seen = list(filter(is_users_code, objects)), set[int]()
    while todo:
        if id(code := todo.pop()) in seen:
            continue
        seen.add(id(code))
        found.mentioned.update(() if isinstance(code, type) else _mentioned_in(code.__code__))
        parts: list[object] = [
            code.__bases__ if isinstance(code, type) else (code.__closure__, code.__defaults__)
        ]
        for module, name, value in _read_by(code):
            parts.append(value)
            if module in SCRIPT_NAMES and name in script:
                found.of_script[name] = script[name]
            elif module not in (None, *SCRIPT_NAMES) and data_in({name.rpartition(".")[2]: value}):
                found.imported[f"{module}.{name}"] = value
        new = {id(each): each for each in parts if id(each) not in searched}
        searched |= new
        todo += filter(is_users_code, reachable(new.values()))
    return found


def _read_by(code: type | types.FunctionType) -> list[tuple[str | None, str, object]]:
    """The module, name and value of each. The module is None for those that go with its pickle."""
    module: str | None = _module_of(code)
    if module not in SCRIPT_NAMES and "<" in code.__qualname__:  # it is pickled by value
        module = None
    if isinstance(code, type):
        return [(module, f"{code.__name__}.{name}", each) for name, each in vars(code).items()]
    namespace = own_script().namespace if module in SCRIPT_NAMES else code.__globals__
    read = [(module, name, namespace.get(name)) for name in _names_read(code.__code__)]
    entered = set[int]()
    for _, _, value in read:  # which grows, for `package.agent.net`
        if type(value) is types.ModuleType and id(value) not in entered:
            entered.add(id(value))
            if is_users_module(value.__name__):
                names = _loaded_names(code.__code__, "LOAD_ATTR", "LOAD_METHOD")
                read += [(value.__name__, name, vars(value).get(name)) for name in names]
    return read


def is_users_code(value: object) -> TypeGuard[type | types.FunctionType]:
    """Whether it is from the script, or from a module that is not installed as a library is."""
    return isinstance(value, type | types.FunctionType) and is_users_module(_module_of(value))


def _module_of(code: type | types.FunctionType) -> str:
    if isinstance(code, type):
        return str(getattr(code, "__module__", "builtins"))  # SWIG's classes lack it
    return str(code.__globals__.get("__name__"))


@cached
def is_users_module(name: str) -> bool:
    """Whether it is the script, or a module that is not installed as a library is."""
    if name in SCRIPT_NAMES:
        return True
    if (package := name.partition(".")[0]) == "trajkit" or package in sys.stdlib_module_names:
        return False
    own = getattr(sys.modules.get(package), "__dict__", {})
    place = own.get("__file__") or own.get("__path__")
    return place is not None and not re.search("(site|dist)-packages", str(place))


def global_names(code: types.CodeType) -> tuple[str, ...]:
    """Those that it reads, or a function inside it does."""
    return _loaded_names(code, "LOAD_GLOBAL")


@cached
def _loaded_names(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname in operations]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += _loaded_names(inner, *operations)
    return tuple(dict.fromkeys(names))


@cached
def _names_read(code: types.CodeType) -> tuple[str, ...]:
    """Its global names, but for the records that it only appends to."""
    ops = itertools.pairwise(dis.get_instructions(code))
    loads = (pair for pair in ops if pair[0].opname == "LOAD_GLOBAL")
    names = [load.argval for load, then in loads if then.argval not in ("append", "extend")]
    inner = (_names_read(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(names, *inner)))


@cached
def _mentioned_in(code: types.CodeType) -> frozenset[str]:
    if code.co_filename == "<string>" and code.co_name.startswith("__"):  # made for a dataclass
        return frozenset()
    inner = (_mentioned_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str))
    return frozenset(texts).union(_loaded_names(code, *_LOADS), *inner)


def note_tables(read: Variables, most_values: float) -> None:
    """Note the content of the tables in each, unless it has been noted, or one is too large."""
    for name, value in (read.of_script | read.imported).items():
        if name in _first_digests or not _is_container(value):
            continue
        if all(math.prod(getattr(each, "shape", ())) <= most_values for each in tables_in(value)):
            _first_digests[name] = _digest(value)


def has_changed(name: str, value: object) -> bool:
    """Whether a policy or env reads this variable, and its tables are no longer as they were."""
    return name in _first_digests and _digest(value) != _first_digests[name]


def is_unchanged(name: str, value: object) -> bool:
    """Whether a policy reads this variable, and its tables are known to be as they were."""
    return _first_digests.get(name) is not None and not has_changed(name, value)


def is_module(value: object) -> "TypeGuard[torch.nn.Module]":
    library = sys.modules.get("torch")
    return library is not None and isinstance(value, library.nn.Module)


def tables_in(value: object) -> Iterator[object]:
    """Its arrays, its lists of lists of numbers, and its dicts whose keys are not names."""
    parts, seen = [value], set[int]()
    for part in parts:
        if id(part) in seen or not _is_container(part):
            continue
        seen.add(id(part))
        if _is_array(part) or _is_grid(part) or _is_lookup(part):
            yield part
        elif isinstance(part, list | tuple):
            parts += part
        elif isinstance(part, dict):
            parts += part.values()
        else:
            attributes = getattr(part, "__dict__", {})
            parts += [each for name, each in attributes.items() if "_hooks" not in name]


def _is_container(value: object) -> bool:
    is_object = is_users_code(type(value)) or is_module(value)
    return is_object or _is_array(value) or isinstance(value, dict | list | tuple)


def _is_grid(value: object) -> bool:
    depth = 0
    while isinstance(value, list) and value and depth < 32:
        value, depth = value[0], depth + 1
    return depth > 1 and isinstance(value, numbers.Number)


def _is_lookup(value: object) -> bool:
    keys = value if isinstance(value, dict) else ()
    return not all(isinstance(key, str) and _NAME.fullmatch(key) for key in keys)


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array__") and bool(getattr(value, "ndim", 0))


def _digest(value: object) -> bytes | None:
    from trajkit._live.pickling import pickled_if_possible  # which imports cloudpickle

    tables = [dict(each) if isinstance(each, dict) else each for each in tables_in(value)]
    pickled = pickled_if_possible(tables)
    return pickled and hashlib.sha256(pickled).digest()
