"""Compiling loops with numba, on first use."""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, cast

if TYPE_CHECKING:
    from numba.core.dispatcher import Dispatcher

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function, *, fused: bool = False) -> Function:
    """Decorate a function of arrays and numbers, which numba compiles at its first call.

    The machine code is cached beside the source or, failing that, in the user's cache directory.
    Where neither can be written, each process compiles for itself. A cache that cannot be read is
    written anew. Indices are not checked, division by zero follows numpy, arguments go by position,
    and a kernel may call only those of its own file, since the cache follows that file alone.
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
        except Exception as error:  # unpickling a damaged cache can raise anything
            if not isinstance(error, OSError) and _has_run(compiled, args):
                raise
        try:
            fresh = _compile(function, fused, cache=True)
            fresh.recompile()  # empties the cache's index
            compiled = fresh
            return compiled(*args)
        except OSError:  # the disk is full, or a file is another user's
            compiled = _compile(function, fused, cache=False)
            return compiled(*args)

    return cast(Function, call)


def _has_run(compiled: "Dispatcher", args: tuple[object, ...]) -> bool:
    """Whether an error came from the kernel itself, which must then not be run a second time."""
    import numba

    if not numba.extending.is_jitted(compiled):  # under NUMBA_DISABLE_JIT
        return True
    return tuple(map(numba.typeof, args)) in compiled.overloads


def _compile(function: Callable[..., object], fused: bool, *, cache: bool) -> "Dispatcher":
    import numba

    names = function.__globals__
    called = {
        name: _compile(names[name].__wrapped__, fused, cache=False)
        for name in function.__code__.co_names
        if isinstance(names.get(name), types.FunctionType) and hasattr(names[name], "__wrapped__")
    }
    if called:
        function = types.FunctionType(function.__code__, names | called)
    fastmath = {"contract"} if fused else False
    return numba.njit(function, cache=cache, nogil=True, error_model="numpy", fastmath=fastmath)
