"""Random streams: seeds for each purpose, and a worker's own global generators."""

import importlib.util
import random
import sys
from typing import Any

import numpy as np

ENVS, POLICY, GLOBALS, RESTART, EPISODE = range(5)
_legacy: Any = np.random  # its stubs lack the functions that swap generators


def seed_sequence(seed: int | None, *key: int) -> np.random.SeedSequence:
    """The stream of `seed` that `key` names. With no seed, a new one each time."""
    return np.random.SeedSequence(seed, spawn_key=key)


def derived_seed(seed: int | None, *key: int) -> int:
    """A seed from that stream, small enough for a simulator that takes only an int32."""
    return int(seed_sequence(seed, *key).generate_state(1)[0] >> 1)


class GlobalStreams:
    """Inside `with`, the global `random`, numpy and torch generators are this object's own.

    They go on from one `with` to the next, and the caller's are left as they were.
    """

    def __init__(self, seeds: np.random.SeedSequence) -> None:
        python_seed, numpy_seed, self._torch_seed = seeds.generate_state(3, np.uint64).tolist()
        python = random.Random(python_seed)
        self._python = python.getstate()
        self._first_draw: float | None = python.random()  # until anything has used `random`
        # The legacy kind, since np.random.seed and get_state expect it.
        self._numpy = np.random.MT19937(numpy_seed)
        self._torch: dict[Any, Any] = {}
        self._callers_torch: list[tuple[Any, Any]] = []

    def __enter__(self) -> None:
        self._callers_python = random.getstate()
        random.setstate(self._python)
        self._callers_numpy = _legacy.get_bit_generator()
        # Changing generators drops the spare half of a pair of Gaussians.
        self._callers_gaussian = _spare_gaussian()
        _legacy.set_bit_generator(self._numpy)
        if "torch" in sys.modules:
            self._enter_torch()
        else:
            sys.meta_path.insert(0, self)

    def __exit__(self, *exception: Any) -> None:
        if sys.meta_path[0] is self or (not self._callers_torch and self in sys.meta_path):
            sys.meta_path.remove(self)
        for generator, state in self._callers_torch:
            self._torch[generator] = generator.get_state()
            generator.set_state(state)
        self._callers_torch = []
        _legacy.set_bit_generator(self._callers_numpy)
        if self._callers_gaussian is not None:
            state = np.random.get_state(legacy=False)
            np.random.set_state({**state, "has_gauss": 1, "gauss": self._callers_gaussian})
        # Few envs use `random`, and one draw shows that more quickly than its state can be read.
        if self._first_draw is None or random.random() != self._first_draw:
            self._python, self._first_draw = random.getstate(), None
        random.setstate(self._callers_python)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        """As an import hook, take over torch's generator if an env or a policy first imports it."""
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_enter(module: Any) -> None:
            del spec.loader.exec_module
            load(module)
            if _legacy.get_bit_generator() is self._numpy:  # still inside `with`
                self._enter_torch()

        spec.loader.exec_module = load_and_enter
        return spec

    def _enter_torch(self) -> None:
        for generator in torch_generators():
            self._callers_torch.append((generator, generator.get_state()))
            if generator in self._torch:
                generator.set_state(self._torch[generator])
            else:
                generator.manual_seed(self._torch_seed)


def torch_generators() -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    if not hasattr(torch, "cuda") or not hasattr(torch, "default_generator"):
        return ()  # another thread is importing it
    return torch.default_generator, *torch.cuda.default_generators


_SMALL = np.random.SFC64(0)


def _spare_gaussian() -> float | None:
    """The Gaussian that the global numpy generator has drawn and not yet handed out, if any."""
    legacy = _legacy.get_state.__self__
    real = legacy._bit_generator
    # get_state copies the state of whatever is named here, and MT19937's takes 60 us.
    legacy._bit_generator = _SMALL
    try:
        state = legacy.get_state(legacy=False)
    finally:
        legacy._bit_generator = real
    return state["gauss"] if state["has_gauss"] else None
