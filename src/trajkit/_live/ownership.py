"""Finding the random generators that only one env holds, and reseeding them in place.

One that the program holds too, such as the learner's, must keep its stream. So an object counts as
shared if it has more references than the env's parts account for, as in Python's own collector, and
so does all that it holds. A worker's process has no program, so there the env gets every generator.
"""

import functools
import gc
import itertools
import random
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from trajkit._live.kinds.generators import GLOBAL_NAMES
from trajkit._live.kinds.origins import origin

_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.CodeType)
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_MOST_ITEMS = 10_000  # a larger container is data, and is not searched
_NUMPY = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_SPACES = {("gymnasium", "Space"), ("gym", "Space")}
_is_worker = False


def mark_as_worker() -> None:
    """Say that this process has only copies of the program's generators, as all others like it."""
    global _is_worker
    _is_worker = True


def generators_owned_by(
    owners: Sequence[object],
    skipped: Iterable[object],
    is_copy: bool,
    collect: Callable[[], object],
) -> list[object]:
    """The generators and spaces that `owners` lead to, with None for each that is shared.

    Args:
        owners: An env and its wrappers.
        skipped: Are left out, with what they hold.
        is_copy: Whether the env is a deep copy, whose generators are shared only if their holders
            are. Their own counts may be wrong: torch leaks references to those that it copies.
        collect: Frees garbage, whose references would count as the program's.
    """
    parts, links = _explore(owners, skipped)
    found = [key for key in parts if _draws(parts[key])]
    if _is_worker:
        return [parts[key] for key in found] + _in_classes(dict.fromkeys(map(type, owners)), parts)
    arguments = parts, links, set(map(id, owners)), found if is_copy else ()
    shared = _shared(*arguments) if found else set()
    if any(key in shared and not _is_space(type(parts[key])) for key in found):
        collect()
        shared = _shared(*arguments)
    return [None if key in shared else parts[key] for key in found]


def _shared(
    parts: dict[int, object], links: dict[int, list[int]], roots: set[int], uncounted: Iterable[int]
) -> set[int]:
    n_inside = Counter(itertools.chain.from_iterable(links.values()))
    # Two references are this module's: in `parts`, and as the argument.
    todo = [key for key in parts if sys.getrefcount(parts[key]) - 2 > n_inside[key]]
    todo = list(set(todo).difference(uncounted))
    shared = set()
    while todo:
        if (key := todo.pop()) not in shared and key not in roots:
            shared.add(key)
            todo += links.get(key, ())
    return shared


def _in_classes(classes: Iterable[type], known: dict[int, object]) -> list[object]:
    """The other generators among the attributes of these classes, and their methods' globals."""
    values = [value for cls in classes for base in cls.__mro__ for value in vars(base).values()]
    methods = [value for value in values if type(value) is types.FunctionType]
    for names in {id(each.__globals__): each.__globals__ for each in methods}.values():
        values += [names[name] for name in sorted(names)]
    found = {id(each): each for each in values if _draws(each) and not _is_space(type(each))}
    return [each for key, each in found.items() if key not in known and key not in GLOBAL_NAMES]


def reseed(generators: Sequence[Any], seed: int) -> None:
    """Give each a stream that is unlike the others', and unlike `default_rng(seed)`."""
    for index, generator in enumerate(generators):
        sequence = np.random.SeedSequence([seed, index + 1])
        if isinstance(generator, np.random.RandomState):
            fresh = np.random.RandomState(type(generator._bit_generator)(sequence))
            generator.set_state(fresh.get_state(legacy=False))
        elif isinstance(generator, _NUMPY):
            bits: Any = getattr(generator, "bit_generator", generator)
            bits.__init__(sequence)  # setting its state would leave what it spawns as it was
        elif generator is not None:
            number = int(sequence.generate_state(1, np.uint64)[0] >> np.uint64(1))
            getattr(generator, "manual_seed", generator.seed)(number)


def _explore(
    owners: Sequence[object], skipped: Iterable[object]
) -> tuple[dict[int, object], dict[int, list[int]]]:
    """By id: all that `owners` lead to, depth first; and what each of those refers to."""
    parts: dict[int, object] = {}
    links: dict[int, list[int]] = {}
    left_out, todo = {*map(id, skipped), *GLOBAL_NAMES}, list(owners)
    while todo:
        part = todo.pop()
        if id(part) not in parts and id(part) not in left_out:
            parts[id(part)] = part
            held = [each for each in _referents(part) if type(each) not in _PLAIN]
            links[id(part)] = list(map(id, held))
            todo += held
    return parts, links


def _referents(value: object) -> Sequence[object]:
    if type(value) is types.FunctionType:  # not its globals
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    if issubclass(type(value), _NOT_ENTERED) or _draws(value):
        return ()
    held = gc.get_referents(value)
    return held if len(held) <= _MOST_ITEMS else ()


def _draws(value: object) -> bool:
    cls: type = type(value)
    return _is_generator_or_space(cls)


@functools.lru_cache(maxsize=4096)
def _is_generator_or_space(cls: type) -> bool:
    is_torchs = ("torch", "Generator") in map(origin, cls.__mro__)
    return is_torchs or _is_space(cls) or issubclass(cls, (random.Random, *_NUMPY))


def _is_space(cls: type) -> bool:
    return not _SPACES.isdisjoint(map(origin, cls.__mro__))
