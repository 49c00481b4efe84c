"""Compiling loops with numba, on first use."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function, *, fused: bool = False) -> Function:
    """Decorate a function of arrays and numbers, which numba compiles at its first call.

    The machine code is cached beside the source or, failing that, in the user's cache directory.
    Where neither can be written, each process compiles for itself. Indices are not checked,
    division by zero follows numpy, arguments go by position, and one kernel cannot call another.
    With `fused`, `a * b + c` may be one instruction that rounds once, where the processor has it.
    """
    compiled = None

    @functools.wraps(function)
    def call(*args: object) -> object:
        nonlocal compiled
        if compiled is None:
            try:
                compiled = _compile(function, fused, cache=True)
            except RuntimeError:  # numba found no directory to write in
                compiled = _compile(function, fused, cache=False)
        try:
            return compiled(*args)
        except OSError:  # it found one, and then the disk was full or a file was another user's
            compiled = _compile(function, fused, cache=False)
            return compiled(*args)

    return cast(Function, call)


def _compile(function: Callable[..., object], fused: bool, *, cache: bool) -> Callable[..., object]:
    import numba

    fastmath = {"contract"} if fused else False
    return numba.njit(function, cache=cache, nogil=True, error_model="numpy", fastmath=fastmath)
