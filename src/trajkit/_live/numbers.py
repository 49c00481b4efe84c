"""The numbers, flags and words that a policy's or an env's code reads from variables.

A checkpoint has each as it was when first seen, and as it is. If the loading script has the first,
it gets the second. Otherwise the script has been edited, or has set the number itself.
"""

import argparse
import collections
import math
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trajkit._live.kinds.envs import reachable
from trajkit._live.variables import has_changed, is_users_code, note_tables, variables_read_by

Place: TypeAlias = tuple[str, tuple[str | int, ...]]
"""A module's name, and the attributes and keys that lead from it to a number."""

Numbers: TypeAlias = dict[Place, tuple[object, object]]
"""Each one's first and latest value. It is stored."""

_SCALARS = (bool, int, float, str, type(None))
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_DEEPEST, _LONGEST_LIST, _LARGEST_DICT = 3, 16, 1000
ABSENT = object()


class _First(NamedTuple):
    """A number when first seen, the variable that it is in, and the lengths of those beside it."""

    value: object
    variable: Place | None = None
    lengths: list[int] | None = None


_first: dict[Place, _First] = {}


def watch_variables(reader: object, most_values: float = math.inf) -> None:
    """Note the tables and numbers that a policy or envs read, unless they have been noted."""
    read = variables_read_by(reachable([reader]))
    note_tables(read, most_values)
    for prefix, variables in ("__main__.", read.of_script), ("", read.imported):
        for name, value in variables.items():
            module, *path = (prefix + name).split(".")
            if path[-1] in read.mentioned:
                variable = module, tuple(path)
                for place in _places_in(value, variable, read.mentioned, _DEEPEST):
                    if (first := _first.get(place, _First(_at(place)))).variable is None:
                        _first[place] = _First(first.value, variable, _lengths_beside(place))


def watched_numbers() -> Numbers:
    """Without those that describe data which has changed, as a replay memory's position does."""
    variables = {each.variable for each in _first.values() if each.variable}
    changed = {own for own in variables if has_changed(_name_of(own), _at(own))}
    return {
        place: (first.value, now)
        for place, first in _first.items()
        if _is_scalar(now := _at(place)) and _is_scalar(first.value)
        if first.variable not in changed
        if first.lengths is None or first.lengths == _lengths_beside(place)
    }


def restore_numbers(numbers: Numbers) -> None:
    for place, (first, latest) in numbers.items():
        if _is_scalar(own := _at(place)):
            _first.setdefault(place, _First(own))
            if own == first and own != latest:
                set_part(_at((place[0], place[1][:-1])), place[1][-1], latest)


def _name_of(variable: Place) -> str:
    return ".".join(map(str, (variable[0], *variable[1]))).removeprefix("__main__.")


def _places_in(
    value: object, place: Place, mentioned: Collection[str], depth: int
) -> Iterator[Place]:
    if _is_scalar(value):
        yield place
    for key, part in parts_of(value).items() if depth else ():
        if type(key) is int if isinstance(value, list) else key in mentioned:
            yield from _places_in(part, (place[0], (*place[1], key)), mentioned, depth - 1)


def parts_of(value: Any) -> dict[Any, object]:
    """Those of something that may hold settings."""
    if isinstance(value, dict):
        return value if len(value) <= _LARGEST_DICT else {}
    if isinstance(value, list):
        return dict(enumerate(value)) if len(value) <= _LONGEST_LIST else {}
    if not (is_users_code(cls := type(value)) or cls in _NAMESPACES):
        return {}
    names = [*getattr(cls, "__dataclass_fields__", ()), *getattr(value, "__dict__", ())]
    return {name: getattr(value, name, ABSENT) for name in names}


def _lengths_beside(place: Place) -> list[int]:
    holder = _at((place[0], place[1][:-1]))
    parts = [holder, *parts_of(holder).values()]
    return [len(each) for each in parts if isinstance(each, list | collections.deque)]


def _is_scalar(value: object) -> bool:
    return type(value) in _SCALARS or isinstance(value, np.number | np.bool_)


def _at(place: Place) -> object:
    return part_at(sys.modules.get(place[0], ABSENT), place[1])


def part_at(value: object, keys: Iterable[str | int]) -> object:
    """What these attributes and keys lead to, or ABSENT."""
    for key in keys:
        is_code = isinstance(value, type | types.ModuleType)
        value = vars(value).get(str(key), ABSENT) if is_code else parts_of(value).get(key, ABSENT)
    return value


def set_part(holder: object, key: str | int, value: object) -> None:
    if isinstance(holder, dict | list):
        holder[key] = value  # type: ignore[index]
    else:  # a frozen dataclass may have been replaced by another
        (setattr if isinstance(holder, type) else object.__setattr__)(holder, str(key), value)
