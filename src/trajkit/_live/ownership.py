"""Finding the random generators that only one env holds, and reseeding them in place.

One that the program holds too, such as the learner's, must keep its stream. So an object counts as
shared if it has more references than the env's parts account for, as in Python's own collector, and
so does all that it holds. A worker's process has no program, so there the env gets every generator.
"""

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
from trajkit._live.script import is_worker
from trajkit._state import cached

_NOT_ENTERED = (type, types.ModuleType, types.FrameType, types.CodeType)
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_MOST_ITEMS = 10_000  # a larger container is data, and is not searched
_NUMPY = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_SPACES = {("gymnasium", "Space"), ("gym", "Space")}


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
    left_out = {*map(id, skipped), *GLOBAL_NAMES}
    parts, links = _explore(owners, left_out)
    found = list(itertools.compress(parts, map(_draws, map(type, parts.values()))))
    if is_worker():
        return [parts[key] for key in found] + _in_code(dict.fromkeys(map(type, owners)), parts)
    n_inside, left_out = Counter(links), left_out.union(map(id, owners))

    def find_shared() -> set[int]:
        # Two references are this function's: in `parts`, and as the argument.
        held = {key for key in parts if sys.getrefcount(parts[key]) - 2 > n_inside[key]}
        held.difference_update(found if is_copy else ())
        return set(_explore([parts[key] for key in held], left_out)[0])

    shared = find_shared() if found else set()
    if any(key in shared and not is_space(type(parts[key])) for key in found):
        collect()
        shared = find_shared()
    return [None if key in shared else parts[key] for key in found]


def _in_code(classes: Iterable[type], known: dict[int, object]) -> list[object]:
    """The other generators: in these classes, or globals of their methods or known functions."""
    values = [value for cls in classes for base in cls.__mro__ for value in vars(base).values()]
    functions = [value for value in (*values, *known.values()) if type(value) is types.FunctionType]
    for names in {id(each.__globals__): each.__globals__ for each in functions}.values():
        values += [names[name] for name in sorted(names)]
    found = {id(each): each for each in values if _draws(type(each)) and not is_space(type(each))}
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


def _explore(roots: Sequence[object], left_out: set[int]) -> tuple[dict[int, object], list[int]]:
    """All that `roots` lead to, by id and depth first; and the id in each reference among those."""
    parts: dict[int, object] = {}
    links: list[int] = []
    todo = list(roots)
    while todo:
        part: Any = todo.pop()
        if (key := id(part)) in parts or key in left_out:
            continue
        parts[key] = part
        if (cls := type(part)) is types.FunctionType:  # not its globals
            held = [part.__closure__, part.__defaults__, part.__kwdefaults__]
        elif not _is_entered(cls) or len(held := gc.get_referents(part)) > _MOST_ITEMS:
            continue
        for each in held:
            if type(each) not in _PLAIN:
                links.append(id(each))
                todo.append(each)
    return parts, links


@cached
def _is_entered(cls: type) -> bool:
    return not (issubclass(cls, _NOT_ENTERED) or _draws(cls))


@cached
def _draws(cls: type) -> bool:
    is_torchs = ("torch", "Generator") in map(origin, cls.__mro__)
    return is_torchs or is_space(cls) or issubclass(cls, (random.Random, *_NUMPY))


def is_space(cls: type) -> bool:
    return not _SPACES.isdisjoint(map(origin, cls.__mro__))
