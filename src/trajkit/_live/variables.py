"""The variables of a script that its code reads, and which of them have been learned.

A checkpoint does not hold a script's variables. That is right for a setting, but not for a table
that a policy looks up. The two differ in that the table changes as the run goes on.
"""

import dis
import hashlib
import numbers
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeGuard

from trajkit._live.kinds.envs import reachable
from trajkit._live.script import SCRIPT_NAMES, own_script, plain_name, variables_in
from trajkit._state import cached

if TYPE_CHECKING:
    import torch

_NAME = re.compile(r"[A-Za-z_][\w./-]*")  # of a setting or a logged figure
_first_digests: dict[str, bytes | None] = {}


def variables_read_by(objects: Iterable[object]) -> dict[str, object]:
    """By name, what the script's functions and classes among `objects` lead to."""
    namespace, found = own_script().namespace, dict[str, object]()
    variables = {plain_name(name): each for name, each in variables_in(namespace).items()}
    todo, seen = list(filter(is_script_code, objects)), set[int]()
    while todo:
        if id(code := todo.pop()) in seen:
            continue
        seen.add(id(code))
        if isinstance(code, type):
            read = {f"{code.__name__}.{name}": each for name, each in vars(code).items()}
            others: object = code.__bases__
        else:
            read = {name: namespace.get(name) for name in global_names(code.__code__)}
            others = [code.__closure__, code.__defaults__]
        found |= {name: variables[name] for name in read.keys() & variables.keys()}
        todo += filter(is_script_code, reachable([*read.values(), others]))
    return found


def is_script_code(value: object) -> TypeGuard[type | types.FunctionType]:
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__") in SCRIPT_NAMES
    return isinstance(value, type) and value.__module__ in SCRIPT_NAMES


@cached
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """Those that it reads, or a function inside it does."""
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return tuple(dict.fromkeys(names + [name for each in inner for name in global_names(each)]))


def watch_tables(policy: object) -> None:
    """Note the content of the arrays and tables that a policy reads from the script."""
    for name, value in variables_read_by(reachable([policy])).items():
        if name not in _first_digests and _is_container(value):
            _first_digests[name] = _digest(value)


def has_changed(name: str, value: object) -> bool:
    """Whether a policy reads this variable, and its tables are no longer as they were."""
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
    is_object = is_script_code(type(value)) or is_module(value)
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
