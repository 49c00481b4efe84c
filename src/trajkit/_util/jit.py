"""Compiling loops with numba, on first use."""

import functools
from collections.abc import Callable
from typing import Any


def kernel(function: Callable[..., Any], *, fused: bool = False) -> Callable[..., Any]:
    """Decorate a function of arrays and numbers, which numba compiles at its first call.

    The machine code is cached beside the source or, failing that, in the user's cache directory.
    Where neither can be written, each process compiles for itself. Indices are not checked,
    division by zero follows numpy, arguments go by position, and one kernel cannot call another.
    With `fused`, `a * b + c` may be one instruction that rounds once, where the processor has it.
    """
    compiled = None

    @functools.wraps(function)
    def call(*args: Any) -> Any:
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

    return call


def _compile(function: Callable[..., Any], fused: bool, *, cache: bool) -> Any:
    import numba

    fastmath = {"contract"} if fused else False
    return numba.njit(function, cache=cache, nogil=True, error_model="numpy", fastmath=fastmath)
