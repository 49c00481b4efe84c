"""Finding the random generators that only one env holds, and reseeding them in place.

One that the program holds too, such as the learner's, must keep its stream. So an object counts as
shared if it has more references than the env's parts account for, as in Python's own collector, and
so does all that it holds.
"""

import functools
import gc
import itertools
import random
import sys
import types
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trajkit._live.kinds.generators import GLOBAL_NAMES
from trajkit._live.kinds.origins import origin

_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.CodeType)
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_MOST_ITEMS = 10_000  # a larger container is data, and is not searched
_NUMPY = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_OTHERS = {("torch", "Generator"), ("gymnasium", "Space"), ("gym", "Space")}


def generators_owned_by(
    owners: Sequence[object], skipped: Iterable[object], is_copy: bool
) -> list[object]:
    """The generators and spaces that nothing but `owners` leads to, in the order of attributes.

    Args:
        owners: An env and its wrappers.
        skipped: Are left out, with what they hold.
        is_copy: Whether the env is a deep copy, whose generators are shared only if their holders
            are. Their own counts may be wrong: torch leaks references to those that it copies.
    """
    parts, links = _explore(owners, skipped)
    found = [key for key in parts if _draws(parts[key])]
    if not found:
        return []
    n_inside = Counter(itertools.chain.from_iterable(links.values()))
    roots = set(map(id, owners))
    # Two references are this function's: in `parts`, and as the argument.
    todo = [key for key in parts if sys.getrefcount(parts[key]) - 2 > n_inside[key]]
    todo = list(set(todo).difference(found if is_copy else ()))
    shared = set()
    while todo:
        if (key := todo.pop()) not in shared and key not in roots:
            shared.add(key)
            todo += links.get(key, ())
    return [parts[key] for key in found if key not in shared]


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
        else:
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
    is_other = not _OTHERS.isdisjoint(map(origin, cls.__mro__))
    return is_other or issubclass(cls, (random.Random, *_NUMPY))
