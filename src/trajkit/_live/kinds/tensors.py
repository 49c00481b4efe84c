"""Pickling torch tensors as numpy arrays, to arrive on the CPU.

torch's own pickling keeps the device, takes ten times as long, brings the whole storage of every
view, and yet gives separate memory to tensors that shared it.
"""

import pickle
from typing import TYPE_CHECKING

import numpy as np

from trajkit._live.kinds.modules import restore_tensors
from trajkit._live.reducing import PicklerView, Purpose, Reduction
from trajkit._live.spans import Span, span_of

if TYPE_CHECKING:
    from torch import Tensor


def reduce_tensor(tensor: "Tensor", context: PicklerView) -> Reduction:
    """An exact one keeps its whole storage, its strides, its device and its gradient."""
    import torch

    content = _content(tensor.detach(), context)
    arguments = content, type(tensor) is torch.nn.Parameter, tensor.requires_grad, vars(tensor)
    if context.purpose is Purpose.EXACT:
        reduced = restore_tensor, (*arguments, str(tensor.device))
        if tensor.is_leaf and tensor.grad is not None:
            return *reduced, {"grad": tensor.grad}, None, None, restore_tensors
        return reduced
    return restore_tensor, arguments


def reduce_device(device: object, context: PicklerView) -> Reduction:
    return type(device), ("cpu",)


def reduce_dtype(dtype: np.dtype, context: PicklerView) -> Reduction | None:
    """numpy's own reduction gives a copy of a built-in dtype, and fast paths ask `is`."""
    return (np.dtype, (dtype.char,)) if dtype.isbuiltin == 1 else None


def _content(data: "Tensor", context: PicklerView) -> object:
    import torch

    is_plain = data.layout == torch.strided and not (data.is_quantized or data.is_nested)
    if is_plain and data.numel() and not (data.is_conj() or data.is_neg()):
        storage, seen = data.untyped_storage(), context.storages
        key = data.device, storage.data_ptr(), storage.nbytes()
        is_exact = context.purpose is Purpose.EXACT
        if is_exact or key in context.whole_storages:
            if key not in seen:
                memory = torch.empty(0, dtype=torch.uint8, device=data.device).set_(storage)
                device = str(data.device) if is_exact else "cpu"
                array = memory.cpu().numpy()
                seen[key] = _Memory(array, device, storage, span_of(array, context.spans))
            return seen[key], data.dtype, data.storage_offset(), tuple(data.shape), data.stride()
        if key in seen:
            context.shared_storages.add(key)
        seen[key] = storage  # held, so that no other takes its address
    data = data.cpu()
    try:
        return data.numpy()
    except (TypeError, RuntimeError):  # bfloat16, sparse and the like
        return pickle.dumps(data.clone())


class _Memory:
    """Unpickles as one tensor of bytes, however many refer to it."""

    def __init__(self, array: np.ndarray, device: str, storage: object, span: Span | None) -> None:
        self._array, self._device, self._span = array, device, span
        self._storage = storage  # held, so that no other takes its address

    def __reduce__(self) -> Reduction:
        import torch

        if self._span is not None:  # numpy arrays use it too
            return torch.from_numpy, (self._array,)
        return restore_tensor, (self._array, False, False, {}, self._device)


def restore_tensor(
    content: object,
    is_parameter: bool,
    requires_grad: bool,
    attributes: dict[str, object],
    device: str = "cpu",
) -> "Tensor":
    import torch

    if isinstance(content, tuple):
        memory, dtype, *place = content
        tensor = torch.empty(0, dtype=dtype, device=device).set_(memory.untyped_storage(), *place)
    elif isinstance(content, bytes):
        tensor = pickle.loads(content)
    else:
        # A copy, because math libraries may round differently in memory that torch has not aligned.
        tensor = torch.tensor(content)
    tensor = tensor.to(device)
    tensor = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)
