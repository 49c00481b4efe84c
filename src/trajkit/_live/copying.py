"""Copying users' envs and policies."""

import copy
import random
from typing import Any, TypeVar

import numpy as np

from trajkit._live.closures import rebind_functions
from trajkit._live.lanes import copy_live_parts

T = TypeVar("T")


def global_generator(name: str) -> random.Random | np.random.RandomState:
    """The object behind `random`'s or `np.random`'s functions. Pickles name this function."""
    function: Any = random.randint if name == "random" else np.random.get_state
    return function.__self__


def deep_copy(value: T) -> T:
    """As `copy.deepcopy`, but what refers to a global generator goes on referring to it.

    A frozen scipy distribution does, and so does `np.random.randint` kept as an attribute. With
    clones of the generator, all copies would draw the same numbers.

    And a function in the copy that closes over a part of `value` uses that part's copy.
    A live env is copied as it is now, if it can be captured, and not rebuilt by its constructor.
    """
    generators = map(global_generator, ("random", "numpy"))
    shared: dict[int, object] = {id(generator): generator for generator in generators}
    try:
        copy_live_parts(value, memo := dict(shared))
    except Exception:
        # An attribute can be pickled but not copied. `deepcopy` rebuilds the env, or says why not.
        memo = shared
    copied = copy.deepcopy(value, memo)
    rebind_functions(memo)
    return copied
