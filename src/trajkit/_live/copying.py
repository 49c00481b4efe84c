"""Copying users' envs and policies in this process."""

import copy
import types
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from trajkit._live.closures import rebind_functions
from trajkit._live.kinds import modules
from trajkit._live.kinds.envs import reachable, restore_attributes
from trajkit._live.kinds.generators import GLOBAL_NAMES, global_generator
from trajkit._live.reducing import Purpose
from trajkit._live.spans import copy_views
from trajkit._live.table import kinds_of, reduce_live

T = TypeVar("T")


def deep_copy(value: T, memo: dict[int, object] | None = None, skipped: Iterable[object] = ()) -> T:
    """As `copy.deepcopy`, but what refers to a global generator goes on referring to it.

    And a function in the copy that closes over a part of `value` uses that part's copy.
    A live env is copied as it is now, if it can be captured, and not rebuilt by its constructor.
    `skipped` are objects with an entry in `memo`, whose parts need not be looked at.
    """
    memo = {} if memo is None else memo
    memo |= {key: global_generator(name) for key, name in GLOBAL_NAMES.items()}
    parts = [part for part in reachable([value], skipped) if id(part) not in memo]
    with modules.copying(parts, memo):
        known = set(memo)
        try:
            _copy_live_parts(parts, memo)
        except Exception:
            # An attribute can be pickled but not copied. `deepcopy` rebuilds the env, or says why.
            for key in memo.keys() - known:
                del memo[key]
        copied = copy.deepcopy(value, memo)
    rebind_functions(memo)
    return copied


def _copy_live_parts(found: list[object], memo: dict[int, object]) -> None:
    """Put in `deepcopy`'s memo a copy of each of these that the table has a row for.

    `deepcopy` has no `reducer_override`, but it takes what it finds in its memo.
    """
    parts: list[object] = []
    for part in found:
        cls: type = type(part)
        if isinstance(part, types.ModuleType):
            memo[id(part)] = part
        elif kinds := kinds_of(cls, Purpose.COPY):
            is_env = "EzPickle env" in kinds or "converting wrapper" in kinds
            if "MuJoCo owner" in kinds:
                parts.insert(0, part)  # before its views
            elif not (is_env and hasattr(cls, "__deepcopy__")):
                parts.append(part)
    if all(type(part) is np.ndarray for part in parts):
        copy_views(parts, memo)
        return
    from trajkit._live.pickler import Pickler  # which imports cloudpickle

    context = Pickler(Purpose.COPY)
    reductions = [(part, reduce_live(part, context)) for part in parts]
    unfilled = []
    for part, reduced in reductions:
        if reduced and id(part) not in memo:
            memo[id(part)] = reduced[0](*copy.deepcopy(reduced[1], memo))
            if len(reduced) == 6:
                unfilled.append((memo[id(part)], reduced[2]))
    copy_views(parts, memo)
    for empty, attributes in reversed(unfilled):
        restore_attributes(empty, copy.deepcopy(attributes, memo))
