"""The script's settings that envs read, and giving a worker's copy of one its new value."""

import contextlib
import dataclasses
import types
from collections.abc import Collection, Iterator
from typing import TypeAlias

from trajkit._live.kinds.envs import reachable
from trajkit._live.numbers import ABSENT, part_at, parts_of, set_part
from trajkit._live.script import SCRIPT_NAMES, fingerprint, own_script
from trajkit._live.variables import global_names, variables_read_by

Path: TypeAlias = tuple[str, ...]
"""A global's name, and the attributes and keys that lead from it to a setting."""

_DEEPEST = 3


def settings_read_by(envs: object) -> Iterator[Path]:
    """Those that the script's code in `envs` mentions, in its globals, classes and configs."""
    read = variables_read_by(reachable([envs]))
    for name, value in read.of_script.items():
        if (path := tuple(name.split(".")))[-1] in read.mentioned:
            yield from _settings_in(value, path, read.mentioned, _DEEPEST)


def setting_at(path: Path) -> object:
    return part_at(own_script().namespace.get(path[0], ABSENT), path[1:])


def adopt(envs: object, path: Path, value: object, replaced: Collection[str] | None) -> None:
    """Set it in each copy of the script that a worker's envs have.

    Args:
        envs: The worker's.
        path: The setting's.
        value: The script's own.
        replaced: The fingerprints that a copy may have, or None for any. One that has another has
            been changed by the envs, as a count of their steps is, and stays theirs.
    """
    for scope in _scopes_of(envs):
        if (own := part_at(scope.get(path[0], ABSENT), path[1:])) is ABSENT:
            continue
        if replaced is None or fingerprint(own) in replaced:
            holder = part_at(scope[path[0]], path[1:-1]) if path[1:] else scope
            with contextlib.suppress(AttributeError):  # a property, which follows its sources
                set_part(holder, path[-1], value)


def _scopes_of(envs: object) -> list[dict[str, object]]:
    """The globals of their functions from the script, and each of its classes under its name."""
    scopes: dict[int, dict[str, object]] = {}
    roots, seen = [envs], list[object]()
    while new := list(reachable(roots, skipped=seen)):
        roots, seen = [], seen + new
        for each in new:
            if isinstance(each, type) and getattr(each, "__module__", None) in SCRIPT_NAMES:
                scopes[id(each)] = {each.__name__: each}
                roots += [*each.__bases__, *vars(each).values()]
            elif type(each) is types.FunctionType:
                roots += [each.__closure__, each.__defaults__]
                if each.__globals__.get("__name__") in SCRIPT_NAMES:
                    scopes[id(each.__globals__)] = each.__globals__
                    roots += map(each.__globals__.get, global_names(each.__code__))
    return list(scopes.values())


def _settings_in(
    value: object, path: Path, mentioned: Collection[str], depth: int
) -> Iterator[Path]:
    is_config = hasattr(value, "__dict__") or dataclasses.is_dataclass(value)
    parts = {key: each for key, each in parts_of(value).items() if key in mentioned}
    if fingerprint(value) and not (is_config and parts):
        yield path
    elif depth:
        for key, part in parts.items():
            yield from _settings_in(part, (*path, key), mentioned, depth - 1)
