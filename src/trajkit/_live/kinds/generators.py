"""Telling the global generators, of which each worker has its own, from those that are copied.

A frozen scipy distribution refers to a global one, and so does `np.random.randint` kept as an
attribute. With clones of that generator, all copies would draw the same numbers.
"""

import random
import sys
from typing import Any

import numpy as np

from trajkit._live.kinds.origins import origin
from trajkit._live.reducing import PicklerView, Reduction


def global_generator(name: str) -> random.Random | np.random.RandomState:
    """The object behind `random`'s or `np.random`'s functions."""
    function: Any = random.randint if name == "random" else np.random.get_state
    return function.__self__


GLOBAL_NAMES = {id(global_generator(name)): name for name in ("random", "numpy")}


def can_be_global(cls: type) -> bool:
    return issubclass(cls, random.Random | np.random.RandomState)


def reduce_generator(generator: object, context: PicklerView) -> Reduction | None:
    name = GLOBAL_NAMES.get(id(generator))
    return None if name is None else (global_generator, (name,))


def is_private_generator(value: object) -> bool:
    """Whether it is a generator, but not a global one."""
    if can_be_global(type(value)):
        return id(value) not in GLOBAL_NAMES
    return type(value) is np.random.Generator or origin(type(value)) == ("torch", "Generator")


def generator_state(generator: Any) -> object:
    """As plain data, for one of `random`, numpy or torch. It is stored."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        return bits.state
    return generator.get_state().tolist()


def set_generator_state(generator: Any, state: Any) -> None:
    """Restore what `generator_state` gave."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        bits.state = state
    else:
        generator.set_state(sys.modules["torch"].ByteTensor(state))
