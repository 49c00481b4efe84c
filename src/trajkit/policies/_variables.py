"""Undoing what a copy of a policy has written outside itself.

A copy in this process shares its functions and classes with the original, and so their variables.
Only the names that acting both writes and uses are put back. Another thread may be training those
that it only uses, and those that it only writes are a record, which the user wants to read.
"""

import collections
import contextlib
import copy
import functools
import random
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from trajkit._live.kinds.envs import reachable
from trajkit._live.kinds.generators import (
    generator_state,
    is_private_generator,
    set_generator_state,
)
from trajkit._live.ownership import is_space
from trajkit._state import declared
from trajkit.policies._abilities import OwnPolicy
from trajkit.policies._effects import Effect, effects_of, used_by, with_inner, written_by
from trajkit.policies._parts import (
    ABSENT,
    Kind,
    code_parts,
    content_of,
    is_instance,
    kind_of,
    part_of,
    set_part,
)
from trajkit.policies._picture import is_shareable
from trajkit.policies._reach import Reach, is_users

if TYPE_CHECKING:
    from torch import Tensor

Undo = Callable[[], object]
Container = dict[object, object] | list[object] | set[object] | collections.deque[object]


@contextlib.contextmanager
def variables_kept(policy: object) -> Iterator[None]:
    """Afterwards the state that its code keeps in globals, closures and classes is as before."""
    reach = Reach(policy, enters_packages=False)
    written, seen = written_by(reach.codes) & used_by(reach.codes), set[int]()
    functions = [each for each in reach.found if isinstance(each, types.FunctionType)]
    variables = [each for own in filter(is_users, functions) for each in code_parts(own).values()]
    copied = {id(each) for each in reachable([policy], variables)}
    with contextlib.ExitStack() as stack:
        for value in reach.found:
            is_code = isinstance(value, type | types.FunctionType | types.ModuleType)
            if is_users(value) if is_code else id(value) not in copied:
                for undo in _saved_parts(value, written, seen):
                    stack.callback(undo)
        yield


def only_reads(holder: object, method: str) -> bool:
    """Whether this is a method in Python that plainly changes nothing."""
    codes = with_inner(Reach(holder, [method], enters_packages=False).codes)
    names, effects = [method], list[Effect]()
    for name in names:
        effects += [each for code in codes if code.co_name == name for each in effects_of(code)]
        names += {mentioned for each in effects for mentioned in each.mentions}.difference(names)
    changes = (each.name or (each.reads and not each.is_test) for each in effects)
    return bool(effects) and not any(changes)


def _saved_parts(holder: object, written: set[str], seen: set[int]) -> Iterator[Undo]:
    if isinstance(holder, types.FunctionType):
        code = holder.__code__
        for name in written.intersection((*code_parts(holder), *code.co_names)):
            yield functools.partial(_put_back, holder, name, part := part_of(holder, name))
            yield from _saved(part, seen)
        yield from _saved((holder.__defaults__, holder.__kwdefaults__), seen)
        if written.intersection(vars(holder)):
            yield from _saved(vars(holder), seen)
    elif isinstance(holder, type | types.ModuleType) or kind_of(holder) is Kind.OBJECT:
        own = declared(type(holder), "_WRITTEN_BY_ACTING") if isinstance(holder, OwnPolicy) else ()
        for name in written.union(own):
            part = _own_part(holder, name)
            yield functools.partial(_put_back, holder, name, part)
            yield from _saved(part, seen)
        if is_instance(holder, "torch", "Module"):
            yield from _saved(getattr(holder, "_buffers", None), seen)
    elif is_private_generator(holder):
        yield from _saved(holder, seen)
    elif is_space(type(holder)):
        for space in filter(lambda each: is_space(type(each)), reachable([holder])):
            generator = vars(space).get("_np_random")
            yield functools.partial(setattr, space, "_np_random", generator)
            yield from _saved(generator, seen)


def _own_part(holder: object, name: str) -> object:
    return (
        vars(holder).get(name, ABSENT)
        if type(holder) is types.ModuleType
        else part_of(holder, name)
    )


def _put_back(holder: object, name: str, part: object) -> None:
    if _own_part(holder, name) is not part:
        set_part(holder, name, part)


def _saved(value: object, seen: set[int]) -> Iterator[Undo]:
    """For what can change in place."""
    if id(value) in seen or (kind := kind_of(value)) is Kind.PLAIN:
        return
    if not isinstance(value, tuple):
        seen.add(id(value))
    if isinstance(value, dict | list | set | collections.deque | tuple):
        if not isinstance(value, tuple):
            yield functools.partial(_refill, value, copy.copy(value))
        for each in list(value.values() if isinstance(value, dict) else value):
            yield from _saved(each, seen)
    elif kind is Kind.ARRAY and not is_shareable(value):
        array = cast("np.ndarray | Tensor", value)
        old = array.copy() if isinstance(array, np.ndarray) else array.detach().clone()
        yield functools.partial(_rewrite, array, old)
    elif kind is Kind.GENERATOR and not isinstance(value, random.SystemRandom):
        yield functools.partial(set_generator_state, value, generator_state(value))


def _refill(container: Container, old: Container) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(cast(dict[object, object], old))
    else:
        (container.update if isinstance(container, set) else container.extend)(old)


def _rewrite(array: "np.ndarray | Tensor", old: "np.ndarray | Tensor") -> None:
    if array.shape == old.shape and content_of(array) != content_of(old):
        (array if isinstance(array, np.ndarray) else array.data)[...] = old
