"""Packing policies, envs and replies for another process."""

import io
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from trajkit.sampler._host import Reply
from trajkit.sampler._transport import WorkerError

_LARGE = 32 * 1024


def dumps(value: Any, buffer_callback: Callable[[Any], Any] | None = None) -> bytes:
    """As cloudpickle, but torch tensors and devices arrive on the CPU."""
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback).dump(value)
    return file.getvalue()


def dumps_apart(value: Any) -> tuple[bytes, list[memoryview]]:
    """A pickle, and the memory of the large arrays that it leaves out."""
    buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _LARGE:
            buffers.append(view)
        return view.nbytes < _LARGE

    return dumps(value, keep_in_band), buffers


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if isinstance(value, getattr(torch, "Tensor", ())):
            return _reduce_tensor(torch, value)
        if isinstance(value, getattr(torch, "device", ())):
            return type(value), ("cpu",)
        return super().reducer_override(value)


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return NotImplemented
    data = tensor.detach().cpu()
    try:
        # torch's own pickling takes ten times as long, and brings the whole storage of a view.
        content = data.numpy()
    except (TypeError, RuntimeError):  # bfloat16, sparse and the like
        content = pickle.dumps(data)
    is_parameter = type(tensor) is torch.nn.Parameter
    return _tensor, (content, is_parameter, tensor.requires_grad, vars(tensor))


def _tensor(content: Any, is_parameter: bool, requires_grad: bool, attributes: Any) -> Any:
    """Unpickle. Pickled samplers name this function, so it keeps its name and place."""
    import torch

    # A copy, because math libraries may round differently in memory that torch has not aligned.
    tensor = pickle.loads(content) if isinstance(content, bytes) else torch.tensor(content)
    tensor = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


class Pickled:
    """A parcel for other processes. Journals in pickled samplers name this class."""

    def __init__(self, value: Any, kind: str) -> None:
        self._name = f"{kind} ({type(value).__name__})"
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
