"""A worker's own global `random`, numpy and torch generators."""

import dataclasses
import itertools
import operator
import os
import random
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
from typing_extensions import Self

from trajkit._state import State
from trajkit._util.imports import when_imported

P = ParamSpec("P")
T = TypeVar("T")

_STORED = ("python", "numpy", "gaussian", "torch", "mps")
_NO_STATES = itertools.repeat(None)
_legacy: Any = np.random  # its stubs lack the functions that swap generators


@dataclasses.dataclass(slots=True)
class _Generators:
    """The state of the global `random`, numpy and torch generators.

    Attributes:
        gaussian: The spare half of numpy's last pair, which changing its generator would drop.
        torch: The state of the CPU's generator and of each CUDA device's, as far as they are known.
        mps: That of Apple's GPU.
        cuda_seeds: torch's record of the seeds that wait for CUDA to start.
    """

    python: tuple[object, ...]
    numpy: np.random.BitGenerator
    gaussian: float | None
    torch: list[object]
    mps: object = None
    cuda_seeds: Any = None

    @classmethod
    def in_use(cls) -> "_Generators":
        found = cls(random.getstate(), _legacy.get_bit_generator(), _spare_gaussian(), [])
        found.read_torch()
        if (cuda := _waiting_cuda()) is not None:
            found.cuda_seeds = cuda._lazy_seed_tracker
        return found

    def read_torch(self) -> None:
        """Take the states of the generators that exist. That of a GPU yet to start is kept."""
        states = list(map(_get_state, _numbered_generators()))
        self.torch = states + self.torch[len(states) :]
        for generator in _mps_generators():
            self.mps = generator.get_state()

    def state(self) -> State:
        return {name: getattr(self, name) for name in _STORED}

    def install(self, torch_seed: int | None = None) -> None:
        random.setstate(self.python)
        _legacy.set_bit_generator(self.numpy)
        if self.gaussian is not None:
            state = np.random.get_state(legacy=False)
            np.random.set_state({**state, "has_gauss": 1, "gauss": self.gaussian})
        self.install_torch(0, torch_seed)
        if self.cuda_seeds is not None:
            sys.modules["torch"].cuda._lazy_seed_tracker = self.cuda_seeds

    def install_torch(self, first: int, seed: int | None = None) -> None:
        """Those from number `first` on. With a `seed`, one that has no state here is seeded."""
        pairs = list(zip(_numbered_generators(), itertools.chain(self.torch, _NO_STATES)))
        for generator in () if first else _mps_generators():
            pairs.append((generator, self.mps))
        for generator, saved in pairs[first:]:
            if saved is not None:
                generator.set_state(saved)
            elif seed is not None:
                generator.manual_seed(seed)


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
        streams._own = _Generators(*[state[name] for name in _STORED])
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
            self._own.install(self._torch_seed)
            _watch_cuda()
            self._is_installed = True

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
                        self._own.cuda_seeds = None
                        running[index : index + 2] = [_Swap(later.streams, swap.displaced)]
                        break
                self._is_installed = False

    def _keep_state(self) -> None:
        own = self._own
        own.gaussian = None
        own.read_torch()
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
_get_state = operator.methodcaller("get_state")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_swaps.renew_lock)


def generators_in_use() -> State:
    """The state of the global generators, for a checkpoint, which stores these keys."""
    with _swaps.lock:
        return _Generators.in_use().state()


def set_global_generators(saved: State) -> None:
    """Go on from what `generators_in_use` gave."""
    if (
        len(saved["torch"]) > len(_numbered_generators())
        and sys.modules["torch"].cuda.is_available()
    ):
        sys.modules["torch"].cuda.init()
    with _swaps.lock:
        _Generators(**saved).install()


def torch_generators() -> tuple[Any, ...]:
    """The CPU's and each GPU's. None before torch is imported."""
    return _numbered_generators() + _mps_generators()


def _numbered_generators() -> tuple[Any, ...]:
    torch: Any = sys.modules.get("torch")
    try:
        return torch.default_generator, *torch.cuda.default_generators
    except AttributeError:  # or another thread is importing it
        return ()


def _mps_generators() -> tuple[types.SimpleNamespace, ...]:
    torch: Any = sys.modules.get("torch")
    try:
        mps = torch.mps
        if not torch._C._has_mps or mps._is_in_bad_fork() or not torch.backends.mps.is_available():
            return ()
    except AttributeError:
        return ()
    methods = {"get_state": mps.get_rng_state, "set_state": mps.set_rng_state}
    return (types.SimpleNamespace(**methods, manual_seed=mps.manual_seed),)


when_imported("torch", _swaps.take_over_torch)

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
