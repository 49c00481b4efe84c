"""A worker's own global `random`, numpy and torch generators."""

import dataclasses
import importlib.util
import operator
import os
import random
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
from typing_extensions import Self

from trajkit._state import State

P = ParamSpec("P")
T = TypeVar("T")

_legacy: Any = np.random  # its stubs lack the functions that swap generators


@dataclasses.dataclass(slots=True)
class _Generators:
    """The state of the global `random`, numpy and torch generators.

    Attributes:
        gaussian: The spare half of numpy's last pair, which changing its generator would drop.
        torch: The state of each device's generator, by its place in `torch_generators`.
    """

    python: tuple[object, ...]
    numpy: np.random.BitGenerator
    gaussian: float | None
    torch: list[object]

    @classmethod
    def in_use(cls) -> "_Generators":
        return cls(
            random.getstate(), _legacy.get_bit_generator(), _spare_gaussian(), _torch_states()
        )

    def state(self) -> State:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def install(self) -> None:
        random.setstate(self.python)
        _legacy.set_bit_generator(self.numpy)
        if self.gaussian is not None:
            state = np.random.get_state(legacy=False)
            np.random.set_state({**state, "has_gauss": 1, "gauss": self.gaussian})
        for generator, saved in zip(torch_generators(), self.torch):
            generator.set_state(saved)


class GlobalStreams:
    """Global `random`, numpy and torch generators of its own, which are in use inside `run`.

    They go on from one `run` to the next. The caller's are left as they were, also after Ctrl-C and
    when runs overlap in several threads. While they overlap, all draw from the latest to begin.
    """

    def __init__(self, seeds: np.random.SeedSequence) -> None:
        python_seed, numpy_seed, self._torch_seed = seeds.generate_state(3, np.uint64).tolist()
        python = random.Random(python_seed)
        # The legacy kind for numpy, since np.random.seed and get_state expect it.
        self._own = _Generators(python.getstate(), np.random.MT19937(numpy_seed), None, [])
        self._first_draw: float | None = python.random()  # until anything has used `random`
        self._is_installed = False

    def state(self) -> State:
        """Where its generators stand, between runs. It shares numpy's, so pickle or copy it."""
        return {**self._own.state(), "torch_seed": self._torch_seed, "first_draw": self._first_draw}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Streams that go on from what `state` gave."""
        streams = cls.__new__(cls)
        streams._own = _Generators(
            state["python"], state["numpy"], state["gaussian"], state["torch"]
        )
        streams._torch_seed, streams._first_draw = state["torch_seed"], state["first_draw"]
        streams._is_installed = False
        return streams

    def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function. Not a `with`, whose exit Ctrl-C can cut short before it has begun."""
        try:
            try:
                self.install()
                return function(*args, **kwargs)
            finally:
                self.uninstall()
        except BaseException:
            self.uninstall()  # in case the exception came from inside the first attempt
            raise

    def install(self) -> None:
        """Put them in use. Outside `run`, that is for good."""
        with _swaps.lock:
            displaced = _Generators.in_use()
            _swaps.running.append(_Swap(self, displaced))
            self._own.install()
            if len(displaced.torch) > len(self._own.torch):
                self.seed_new_torch_generators()
            elif "torch" not in sys.modules and _swaps not in sys.meta_path:
                sys.meta_path.insert(0, _swaps)
            self._is_installed = True

    def seed_new_torch_generators(self) -> None:
        for generator in torch_generators()[len(self._own.torch) :]:
            generator.manual_seed(self._torch_seed)

    def uninstall(self) -> None:
        """Undo `install`. Whatever line it is interrupted at, calling it again finishes the job."""
        with _swaps.lock:
            running = _swaps.running
            if running and running[-1].streams is self:
                if self._is_installed:
                    self._is_installed = False
                    self._keep_state()
                running[-1].displaced.install()
                del running[-1]
            else:  # a run that began later has put these aside, and takes over what they displaced
                for index, swap in enumerate(running[:-1]):
                    if swap.streams is self:
                        later = running[index + 1]
                        self._own, self._first_draw = later.displaced, None
                        running[index : index + 2] = [_Swap(later.streams, swap.displaced)]
                        break
                self._is_installed = False
            if not running and "torch" not in sys.modules and _swaps in sys.meta_path:
                sys.meta_path.remove(_swaps)

    def _keep_state(self) -> None:
        own = self._own
        own.gaussian, own.torch = None, _torch_states()
        # Few envs use `random`, and one draw shows that more quickly than its state can be read.
        if self._first_draw is None or random.random() != self._first_draw:
            own.python, self._first_draw = random.getstate(), None


class _Swap(NamedTuple):
    streams: GlobalStreams
    displaced: _Generators


class _Swaps:
    """The GlobalStreams that are running in this process, the one in use last."""

    def __init__(self) -> None:
        self.running: list[_Swap] = []
        self.renew_lock()

    def renew_lock(self) -> None:
        self.lock = threading.RLock()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """As an import hook, take over torch's generator if an env or a policy first imports it."""
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_swap(module: object) -> None:
            del spec.loader.exec_module
            load(module)
            with self.lock:
                for streams, displaced in self.running:
                    displaced.torch = _torch_states()
                    streams.seed_new_torch_generators()

        spec.loader.exec_module = load_and_swap
        return spec


_swaps = _Swaps()
_get_state = operator.methodcaller("get_state")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_swaps.renew_lock)


def generators_in_use() -> State:
    """The state of the global generators, for a checkpoint, which stores these keys."""
    with _swaps.lock:
        return _Generators.in_use().state()


def set_global_generators(saved: State) -> None:
    """Go on from what `generators_in_use` gave."""
    if len(saved["torch"]) > len(torch_generators()) and sys.modules["torch"].cuda.is_available():
        sys.modules["torch"].cuda.init()
    with _swaps.lock:
        _Generators(**saved).install()


def _torch_states() -> list[object]:
    return list(map(_get_state, torch_generators()))


def torch_generators() -> tuple[Any, ...]:
    """The CPU's and each GPU's. None before torch is imported."""
    torch: Any = sys.modules.get("torch")
    try:
        return torch.default_generator, *torch.cuda.default_generators
    except AttributeError:  # or another thread is importing it
        return ()


_SMALL = np.random.SFC64(0)


def _spare_gaussian() -> float | None:
    """The Gaussian that the global numpy generator has drawn and not yet handed out, if any."""
    legacy = _legacy.get_state.__self__
    real = legacy._bit_generator
    # get_state copies the state of whatever is named here, and MT19937's takes 60 us.
    try:
        legacy._bit_generator = _SMALL
        state = legacy.get_state(legacy=False)
        legacy._bit_generator = real
    except BaseException:  # not `finally`, which Ctrl-C can cut short as it begins
        legacy._bit_generator = real
        raise
    return state["gauss"] if state["has_gauss"] else None
