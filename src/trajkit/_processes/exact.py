"""Pickling for checkpoints: what comes back goes on bit for bit, on the device where it was."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from trajkit._processes.pickling import _Pickler
from trajkit._processes.tensors import TensorPacker
from trajkit._util.live_envs import reduce_live_env

_LARGE = 32 * 1024


def dumps_exactly(
    value: object,
    buffers: list[memoryview] | None = None,
    reduce: Callable[[object], object] = lambda value: NotImplemented,
) -> bytes:
    """A pickle of `value`, with the state of any live envs in it.

    Args:
        value: What to pickle.
        buffers: Gets the memory of the large arrays, which the pickle then leaves out.
        reduce: Is asked first about each object, as a `reducer_override` is.
    """

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if buffers is None or view.nbytes < _LARGE:
            return True
        buffers.append(view)
        return False

    pickler = _ExactPickler(file := io.BytesIO(), 5, keep_in_band)
    pickler.tensors, pickler.reduce_first = TensorPacker(is_exact=True), reduce
    pickler.reduce_env, pickler.has_mujoco = reduce_live_env, True
    pickler.dump(value)
    return file.getvalue()


def pickled_if_possible(value: object) -> bytes | None:
    """For what holds an env that is known not to be captured, and may not pickle at all."""
    try:
        return dumps_exactly(value)
    except Exception:
        return None


class _ExactPickler(_Pickler):
    reduce_first: Callable[[object], object]

    def reducer_override(self, value: object) -> Any:
        if (reduced := self.reduce_first(value)) is not NotImplemented:
            return reduced
        if isinstance(value, np.dtype) and value.isbuiltin == 1:
            return np.dtype, (value.char,)  # numpy's own gives a copy, and fast paths ask `is`
        if isinstance(value, getattr(sys.modules.get("torch"), "device", ())):
            return NotImplemented
        return super().reducer_override(value)
