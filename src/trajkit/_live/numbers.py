"""The numbers, flags and words that a policy's or an env's code reads from variables.

A small container of them, such as a range, counts as one. A checkpoint has each as it was when
first seen, and as it is. If the loading script has the first, it gets the second. Otherwise the
script has been edited, or has set the number itself.
"""

import argparse
import collections
import dataclasses
import math
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trajkit._live.kinds.envs import reachable
from trajkit._live.script import fingerprint
from trajkit._live.variables import (
    has_changed,
    is_users_code,
    note_tables,
    tables_in,
    variables_read_by,
)

Place: TypeAlias = tuple[str, tuple[str | int, ...]]
"""A module's name, and the attributes and keys that lead from it to a number."""

Numbers: TypeAlias = dict[Place, tuple[str, object, bool] | None]
"""For each that has changed: its first fingerprint, its latest value, and whether that is still the
first object. It is stored."""

_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_DEEPEST, _LONGEST_LIST, _LARGEST_DICT = 3, 16, 1000
ABSENT = object()


class _First(NamedTuple):
    """A number when first seen, the variable that it is in, and the lengths of lists beside it."""

    value: object
    fingerprint: str | None
    variable: Place | None = None
    lengths: Mapping[str | int, int] = {}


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
                    if (first := _note(place)).variable is None:
                        lengths = _lengths_beside(place, read.mentioned)
                        _first[place] = first._replace(variable=variable, lengths=lengths)


def watched_numbers() -> Numbers:
    """Without those that describe data which is left out, as a replay memory's position does."""
    lost = set(
        filter(_has_lost_table, {each.variable for each in _first.values() if each.variable})
    )
    numbers: Numbers = {}
    for place, first in _first.items():
        if first.fingerprint and (own := _fingerprint_of(now := _at(place))):
            is_lost = first.variable in lost or _is_beside_lost_list(place, first.lengths)
            is_due = own != first.fingerprint and (isinstance(now, float) or not is_lost)
            numbers[place] = (first.fingerprint, now, now is first.value) if is_due else None
    return numbers


def restore_numbers(numbers: Numbers) -> None:
    for place, change in numbers.items():
        if (own := _at(place)) is ABSENT:
            continue
        _note(place)
        if change and _fingerprint_of(own) == change[0]:
            _, latest, is_first_object = change
            if not (is_first_object and _refill(own, latest)):
                set_part(_holder_of(place), place[1][-1], latest)


def _note(place: Place) -> _First:
    if place not in _first:
        _first[place] = _First(own := _at(place), _fingerprint_of(own))
    return _first[place]


def _fingerprint_of(value: object) -> str | None:
    """None for a config too, since only its parts that the code mentions are restored."""
    is_config = dataclasses.is_dataclass(value) or type(value) in _NAMESPACES
    return None if is_config else fingerprint(value)


def _refill(container: object, content: object) -> bool:
    """In place, since the script may have other names for it. False if that cannot be done."""
    if isinstance(container, dict | set):
        container.clear()
        container.update(content)  # type: ignore[arg-type, call-overload]
    elif isinstance(container, list | collections.deque):
        container.clear()
        container.extend(content)  # type: ignore[arg-type]
    elif isinstance(container, np.ndarray):
        container[...] = content
    else:
        return False
    return True


def _places_in(
    value: object, place: Place, mentioned: Collection[str], depth: int
) -> Iterator[Place]:
    parts = {
        key: part
        for key, part in parts_of(value).items()
        if (type(key) is int if isinstance(value, list) else key in mentioned)
    }
    if _fingerprint_of(value) and not (parts and isinstance(value, dict)):
        yield place
    elif depth:
        for key, part in parts.items():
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


def _lengths_beside(place: Place, names: Collection[str]) -> dict[str | int, int]:
    parts = {key: each for key, each in parts_of(_holder_of(place)).items() if key in names}
    lists = {key: each for key, each in parts.items() if isinstance(each, list | collections.deque)}
    return {key: len(each) for key, each in lists.items()}


def _is_beside_lost_list(place: Place, lengths: Mapping[str | int, int]) -> bool:
    return any(
        isinstance(own := part_at(_holder_of(place), [key]), Sized)
        and len(own) != length
        and not fingerprint(own)
        for key, length in lengths.items()
    )


def _has_lost_table(variable: Place) -> bool:
    name = ".".join(map(str, (variable[0], *variable[1]))).removeprefix("__main__.")
    value = _at(variable)
    return has_changed(name, value) and not all(map(fingerprint, tables_in(value)))


def _holder_of(place: Place) -> object:
    return _at((place[0], place[1][:-1]))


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
