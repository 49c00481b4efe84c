"""Undoing a constructor's `np.random.seed(42)`, which would give all workers one stream."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_WORDS = 624  # in the state of `random`, which is renewed whenever they have all been drawn
_MOST_RENEWALS = 256


class GlobalSeeding:
    """Made before envs are. It tells generators that were seeded from those only drawn from."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = _numpy_bits()._seed_seq
        self._torch = _torch_seed()

    def undo(self, draw_seed: Callable[[], int]) -> None:
        """Give each global generator that has been seeded since a new seed."""
        if not self._python_goes_on():
            random.seed(draw_seed())
        if (bits := _numpy_bits())._seed_seq is not self._numpy:
            bits.__init__(draw_seed())
            np.random.set_state(bits.state)  # which drops a spare Gaussian
        if self._torch is not None and self._torch != _torch_seed():
            sys.modules["torch"].manual_seed(draw_seed())

    def _python_goes_on(self) -> bool:
        words, replay = random.getstate()[1][:_WORDS], random.Random(0)
        replay.setstate(self._python)
        for _ in range(_MOST_RENEWALS):
            if replay.getstate()[1][:_WORDS] == words:
                return True
            replay.getrandbits(32 * _WORDS)
        return False


def _numpy_bits() -> Any:
    legacy: Any = np.random  # its stubs lack this function
    return legacy.get_bit_generator()


def _torch_seed() -> int | None:
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return None if generator is None else generator.initial_seed()
