"""Pickling for checkpoints: what comes back goes on bit for bit, on the device where it was."""

import hashlib
import io
import math

import cloudpickle
import numpy as np

from trajkit._live.pickler import ProcessPickler, Reducer
from trajkit._live.reducers import reduce_live_env
from trajkit._live.tensors import TensorPacker


def dumps_exactly(value: object) -> bytes:
    """A pickle of `value`, with the state of any live envs in it."""
    return ExactPickler().dumps(value)[0]


def pickled_if_possible(value: object) -> bytes | None:
    """For what holds an env that is known not to be captured, and may not pickle at all."""
    try:
        return dumps_exactly(value)
    except Exception:
        return None


class ExactPickler(ProcessPickler):
    """Keeps tensors' devices, strides and storages.

    Args:
        large: Arrays of so many bytes or more are left out of the pickle.
        reduce_first: Is asked about each object before anything else is.
    """

    has_mujoco = True

    def __init__(
        self, large: float = math.inf, reduce_first: Reducer = lambda value: NotImplemented
    ) -> None:
        super().__init__(TensorPacker(is_exact=True), reduce_live_env, large)
        self._reduce_first = reduce_first

    def reducer_override(self, value: object) -> object:
        if (reduced := self._reduce_first(value)) is not NotImplemented:
            return reduced
        if isinstance(value, np.dtype) and value.isbuiltin == 1:
            return np.dtype, (value.char,)  # numpy's own gives a copy, and fast paths ask `is`
        return super().reducer_override(value)


class _SteadyPickler(cloudpickle.Pickler):
    """Leaves out the cache that Python adds to a class when it first copies an instance."""

    shares_classes: bool

    def reducer_override(self, value: object) -> object:
        if self.shares_classes and isinstance(value, type) and value.__module__ == "__main__":
            return str, (value.__qualname__,)  # this pickle is never loaded
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            reduced[2][0].pop("__slotnames__", None)
        return reduced


def digest(value: object, shares_classes: bool) -> bytes:
    pickler = _SteadyPickler(file := io.BytesIO())
    pickler.shares_classes = shares_classes
    pickler.dump(value)
    return hashlib.sha256(file.getbuffer()).digest()
