"""A worker's own global `random`, numpy and torch generators."""

import ctypes
import dataclasses
import operator
import os
import random
import sys
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np
from typing_extensions import Self

from trajkit._state import State
from trajkit._util.imports import when_imported

if TYPE_CHECKING:
    from torch import Generator

P = ParamSpec("P")
T = TypeVar("T")

_get_state = operator.methodcaller("get_state")
_STATELESS = types.SimpleNamespace(state={"bit_generator": "none"})
_legacy: Any = np.random  # its stubs lack the functions that swap generators


def _twister_of(generator: random.Random) -> memoryview:
    """The bytes of its Mersenne Twister. `getstate` and `setstate` make or read 625 Python ints."""
    start, stop = object.__basicsize__, random.Random.__bases__[0].__basicsize__
    return memoryview((ctypes.c_char * (stop - start)).from_address(id(generator) + start)).cast(
        "B"
    )


_PYTHON: Any = vars(random)["_inst"]  # its stubs lack `gauss_next`
_TWISTER = _twister_of(_PYTHON)


@dataclasses.dataclass(slots=True)
class _Generators:
    """The state of the global `random`, numpy and torch generators.

    Attributes:
        python: The twister of `random`, and its spare Gaussian.
        gaussian: The spare half of numpy's last pair, which changing its generator would drop.
        torch: The state of the CPU's generator and of each CUDA device's, as far as they are known.
        mps: That of Apple's GPU.
        cuda_seeds: torch's record of the seeds that wait for CUDA to start.
    """

    python: tuple[bytes, float | None]
    numpy: np.random.BitGenerator
    gaussian: float | None
    torch: list[object]
    mps: object = None
    cuda_seeds: Any = None

    @classmethod
    def in_use(cls) -> "_Generators":
        python = _TWISTER.tobytes(), _PYTHON.gauss_next
        found = cls(python, _legacy.get_bit_generator(), _spare_gaussian(), [])
        found.read_torch()
        if (cuda := _waiting_cuda()) is not None:
            found.cuda_seeds = cuda._lazy_seed_tracker
        return found

    @classmethod
    def from_state(cls, state: State) -> "_Generators":
        (own := random.Random(0)).setstate(state["python"])
        python = _twister_of(own).tobytes(), vars(own)["gauss_next"]
        return cls(python, state["numpy"], state["gaussian"], state["torch"], state.get("mps"))

    def state(self) -> State:
        own = random.Random(0)
        _twister_of(own)[:], vars(own)["gauss_next"] = self.python
        others = {name: getattr(self, name) for name in ("numpy", "gaussian", "torch", "mps")}
        return {"python": own.getstate(), **others}

    def read_torch(self) -> None:
        """Take the states of the generators that exist. That of a GPU yet to start is kept."""
        numbered, mps = _torch_generators()
        self.torch = [*map(_get_state, numbered), *self.torch[len(numbered) :]]
        if mps:
            self.mps = mps[0].get_state()

    def install(self, torch_seed: int | None = None) -> None:
        _TWISTER[:], _PYTHON.gauss_next = self.python
        _legacy.set_bit_generator(self.numpy)
        if self.gaussian is not None:
            state = np.random.get_state(legacy=False)
            np.random.set_state({**state, "has_gauss": 1, "gauss": self.gaussian})
        self.install_torch(0, torch_seed)
        if self.cuda_seeds is not None:
            sys.modules["torch"].cuda._lazy_seed_tracker = self.cuda_seeds

    def install_torch(self, first: int, seed: int | None = None) -> None:
        """Those from number `first` on. With a `seed`, one that has no state here is seeded."""
        numbered, mps = _torch_generators()
        states = self.torch
        for number in range(first, len(numbered)):
            if number < len(states):
                numbered[number].set_state(states[number])
            elif seed is not None:
                numbered[number].manual_seed(seed)
        if mps and not first:
            if self.mps is not None:
                mps[0].set_state(self.mps)
            elif seed is not None:
                mps[0].manual_seed(seed)


class GlobalStreams:
    """Global `random`, numpy and torch generators of its own, which are in use inside `run`.

    They go on from one `run` to the next. The caller's are left as they were, also after Ctrl-C and
    when runs overlap in several threads. While they overlap, all draw from the latest to begin.
    Unless `keeps_gaussian`, numpy's spare Gaussian is dropped at the end of a run, and so is one
    draw of `random` after the first run that uses it.
    """

    _keeps_gaussian = False

    def __init__(self, seeds: np.random.SeedSequence, keeps_gaussian: bool = False) -> None:
        self._keeps_gaussian = keeps_gaussian
        python_seed, numpy_seed, self._torch_seed = seeds.generate_state(3, np.uint64).tolist()
        # The legacy kind for numpy, since np.random.seed and get_state expect it.
        seeded = {
            "python": random.Random(python_seed).getstate(),
            "numpy": np.random.MT19937(numpy_seed),
        }
        self._own = _Generators.from_state({**seeded, "gaussian": None, "torch": [], "mps": None})
        self._first_draw = None if keeps_gaussian else random.Random(python_seed).random()
        self._is_installed = False

    def state(self) -> State:
        """Where its generators stand, between runs. It shares numpy's, so pickle or copy it."""
        return {**self._own.state(), "torch_seed": self._torch_seed, "first_draw": self._first_draw}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Streams that go on from what `state` gave."""
        streams = cls.__new__(cls)
        streams._own, streams._torch_seed = _Generators.from_state(state), state["torch_seed"]
        streams._first_draw, streams._is_installed = state["first_draw"], False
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
            _swaps.running.append((self, displaced))
            self._own.install(self._torch_seed)
            if displaced.cuda_seeds is not None:
                _watch_cuda()
            self._is_installed = True

    def uninstall(self) -> None:
        """Undo `install`. Whatever line it is interrupted at, calling it again finishes the job."""
        with _swaps.lock:
            running = _swaps.running
            if running and running[-1][0] is self:
                if self._is_installed:
                    self._is_installed, own = False, self._own
                    own.gaussian = _spare_gaussian() if self._keeps_gaussian else None
                    # One draw shows whether `random` was used. Seeded batches depend on it.
                    if self._first_draw is None or _PYTHON.random() != self._first_draw:
                        own.python = _TWISTER.tobytes(), _PYTHON.gauss_next
                        self._first_draw = None
                    own.read_torch()
                running[-1][1].install()
                del running[-1]
            else:  # a run that began later has put these aside, and takes over what they displaced
                for index, (streams, displaced) in enumerate(running[:-1]):
                    if streams is self:
                        later, self._own = running[index + 1]
                        self._own.cuda_seeds = self._first_draw = None
                        running[index : index + 2] = [(later, displaced)]
                        break
                self._is_installed = False


class _Swaps:
    """The GlobalStreams that are running, the one in use last, each with what it displaced."""

    def __init__(self) -> None:
        self.running: list[tuple[GlobalStreams, _Generators]] = []
        self.renew_lock()

    def renew_lock(self) -> None:
        self.lock = threading.RLock()

    def take_over_torch(self) -> None:
        """Swap the generators that have just come to exist, in the middle of any runs."""
        with self.lock:
            for streams, displaced in self.running:
                known = len(displaced.torch)
                if displaced.cuda_seeds is not None:
                    for seed, _ in filter(None, displaced.cuda_seeds.get_calls()):
                        seed()
                now = _Generators.in_use()
                displaced.torch += now.torch[known:]
                if not known:  # torch is new, and CUDA has yet to start
                    displaced.mps, displaced.cuda_seeds = now.mps, now.cuda_seeds
                    _watch_cuda()
                streams._own.install_torch(known, streams._torch_seed)


def _waiting_cuda() -> Any:
    """`torch.cuda`, if this torch has CUDA and it has yet to start."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if getattr(cuda, "_cudart", None) and not cuda.is_initialized() else None


def _watch_cuda() -> None:
    """CUDA's generators are made when it starts. It then runs a queue of calls, and then any seeds.

    torch has no public hook there, and starting it early would break forks. The caller's calls stay
    ahead of ours, and the seeds that are given from now on are recorded apart from the caller's.
    """
    if (cuda := _waiting_cuda()) is not None:
        cuda._lazy_seed_tracker = type(cuda._lazy_seed_tracker)()
        cuda._queued_calls[:] = [call for call in cuda._queued_calls if call is not _ON_START]
        cuda._queued_calls.append(_ON_START)


_swaps = _Swaps()
_ON_START: tuple[object, list[str]] = (_swaps.take_over_torch, [])
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_swaps.renew_lock)


def generators_in_use() -> State:
    """The state of the global generators, for a checkpoint, which stores these keys."""
    with _swaps.lock:
        return _Generators.in_use().state()


def set_global_generators(saved: State) -> None:
    """Go on from what `generators_in_use` gave."""
    if (
        len(saved["torch"]) > len(_torch_generators()[0])
        and sys.modules["torch"].cuda.is_available()
    ):
        sys.modules["torch"].cuda.init()
    with _swaps.lock:
        _Generators.from_state(saved).install()


def torch_generators() -> tuple["Generator | types.SimpleNamespace", ...]:
    """The CPU's and each GPU's. None before torch is imported."""
    numbered, mps = _torch_generators()
    return numbered + mps


def _torch_generators() -> tuple[tuple["Generator", ...], tuple[types.SimpleNamespace, ...]]:
    """The CPU's and CUDA's; and that of Apple's GPU."""
    torch: Any = sys.modules.get("torch")
    try:
        numbered = (torch.default_generator,) + torch.cuda.default_generators  # noqa: RUF005
    except AttributeError:  # or another thread is importing it
        return (), ()
    try:
        if (
            not torch._C._has_mps
            or torch.mps._is_in_bad_fork()
            or not torch.backends.mps.is_available()
        ):
            return numbered, ()
    except AttributeError:
        return numbered, ()
    methods = {"get_state": torch.mps.get_rng_state, "set_state": torch.mps.set_rng_state}
    return numbered, (types.SimpleNamespace(**methods, manual_seed=torch.mps.manual_seed),)


when_imported("torch", _swaps.take_over_torch)


def _spare_gaussian() -> float | None:
    """The Gaussian that the global numpy generator has drawn and not yet handed out, if any."""
    legacy = _legacy.get_state.__self__
    real = legacy._bit_generator
    # get_state copies the state of whatever is named here, and MT19937's takes 60 us.
    try:
        legacy._bit_generator = _STATELESS
        state = legacy.get_state(legacy=False)
        legacy._bit_generator = real
    except BaseException:  # not `finally`, which Ctrl-C can cut short as it begins
        legacy._bit_generator = real
        raise
    return state["gauss"] if state["has_gauss"] else None
