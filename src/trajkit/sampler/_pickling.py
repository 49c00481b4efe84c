"""Packing policies, envs and replies for another process."""

import io
import math
import pickle
import sys
import traceback
import types
from typing import Any

import cloudpickle
import numpy as np

from trajkit._util.copying import global_generator
from trajkit.sampler._host import Reply
from trajkit.sampler._tensors import TensorPacker
from trajkit.sampler._transport import WorkerError

_GENERATORS = {id(global_generator(name)): name for name in ("random", "numpy")}
_LARGE = 32 * 1024


def dumps(value: Any) -> bytes:
    """As cloudpickle, but torch tensors and devices arrive on the CPU."""
    return dumps_apart(value, math.inf)[0]


def dumps_apart(value: Any, large: float = _LARGE) -> tuple[bytes, list[memoryview]]:
    """A pickle, and the memory of the arrays of `large` bytes or more, which it leaves out."""
    buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= large:
            buffers.append(view)
        return view.nbytes < large

    def dump(tensors: TensorPacker) -> bytes:
        buffers.clear()
        file = io.BytesIO()
        pickler = _Pickler(file, 5, keep_in_band)
        pickler.tensors = tensors
        pickler.dump(value)
        return file.getvalue()

    data = dump(first := TensorPacker())
    return dump(TensorPacker(first.shared)) if first.shared else data, buffers


class _Pickler(cloudpickle.Pickler):
    tensors: TensorPacker

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray or _is_importable(value):
            return NotImplemented
        if id(value) in _GENERATORS:  # a worker has its own
            return global_generator, (_GENERATORS[id(value)],)
        torch = sys.modules.get("torch")
        if isinstance(value, getattr(torch, "Tensor", ())):
            return self.tensors.reduce(torch, value)
        if isinstance(value, getattr(torch, "device", ())):
            return type(value), ("cpu",)
        return super().reducer_override(value)


def _is_importable(value: Any) -> bool:
    """A quick yes for the classes and functions in every message. cloudpickle is slow to say it."""
    return (
        type(value) in (type, types.FunctionType)
        and str(value.__module__).startswith(("trajkit.", "numpy."))
        and getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value
    )


class Pickled:
    """A parcel for other processes. Journals in pickled samplers name this class."""

    def __init__(self, value: Any, kind: str) -> None:
        named = value if isinstance(value, type | types.FunctionType) else type(value)
        self._name = f"{kind} ({named.__name__})"
        if getattr(main := sys.modules.get("__main__"), "__name__", None) == "__mp_main__":
            # In a process that multiprocessing spawned, cloudpickle takes the script for a module.
            cloudpickle.register_pickle_by_value(main)
        try:
            self.data: Any = dumps(value)
        except Exception as error:
            hint = " Give a function that makes it." if kind == "env" else ""
            raise TypeError(
                f"Cannot pickle the {self._name} to send it to the workers: {error}.{hint}"
            ) from error

    def open(self) -> Any:
        try:
            return pickle.loads(self.data)
        except Exception as error:
            raise TypeError(f"Cannot unpickle the {self._name} in a worker: {error!r}") from error

    def __reduce_ex__(self, protocol: Any) -> Any:
        # As a buffer, the bytes can go to each worker without being copied for each.
        data = pickle.PickleBuffer(self.data) if protocol >= 5 else bytes(self.data)
        return object.__new__, (Pickled,), {"_name": self._name, "data": data}


def dump_reply(reply: Reply, worker_number: int) -> tuple[bytes, list[memoryview]]:
    """As `dumps_apart`. A batch that cannot be pickled becomes an error."""
    try:
        return dumps_apart(_for_parent(reply, worker_number))
    except Exception as error:
        problem = TypeError(f"Cannot pickle the batch, most likely for a value in an info: {error}")
        return dumps_apart(_for_parent(reply._replace(batch=None, error=problem), worker_number))


def load_reply(data: Any, buffers: list[Any]) -> Any:
    """What a worker sent. Its large arrays live in `buffers`."""
    try:
        return pickle.loads(data, buffers=buffers)
    except Exception as error:
        return Reply(
            error=WorkerError(f"Cannot unpickle a worker's batch: {error!r}"), is_intact=False
        )


def _for_parent(reply: Reply, worker_number: int) -> Reply:
    """The reply with its exception, which may not pickle, as a WorkerError with the traceback."""
    if reply.error is None:
        return reply
    when = "" if reply.is_intact else " while taking its env and policy"
    summary = f"Worker {worker_number} raised {type(reply.error).__name__}{when}: {reply.error}"
    trace = "".join(traceback.format_exception(reply.error))
    return reply._replace(error=WorkerError(f"{summary}\n\nIn the worker:\n{trace}"))
