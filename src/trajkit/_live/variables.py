"""The variables of a script that its code reads, and which of them have been learned.

A checkpoint does not hold a script's variables. That is right for a setting, but not for a table
that a policy looks up. The two differ in that the table changes as the run goes on.
"""

import dis
import hashlib
import types
from collections.abc import Iterable, Iterator
from typing import TypeGuard

from trajkit._live.kinds.envs import reachable
from trajkit._live.script import SCRIPT_NAMES, own_script, plain_name, variables_in
from trajkit._state import cached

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


def tables_in(value: object) -> Iterator[object]:
    """Its arrays, and its dicts whose keys are not names."""
    parts, seen = [value], set[int]()
    for part in parts:
        if id(part) in seen or not _is_container(part):
            continue
        seen.add(id(part))
        if _is_array(part) or (isinstance(part, dict) and set(map(type, part)) - {str}):
            yield part
        elif isinstance(part, list | tuple):
            parts += part
        else:
            parts += (part if isinstance(part, dict) else getattr(part, "__dict__", {})).values()


def _is_container(value: object) -> bool:
    return _is_array(value) or isinstance(value, dict | list | tuple) or is_script_code(type(value))


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array__") and bool(getattr(value, "ndim", 0))


def _digest(value: object) -> bytes | None:
    from trajkit._live.pickling import pickled_if_possible  # which imports cloudpickle

    tables = [dict(each) if isinstance(each, dict) else each for each in tables_in(value)]
    pickled = pickled_if_possible(tables)
    return pickled and hashlib.sha256(pickled).digest()
