"""Pickling torch tensors as numpy arrays, to arrive on the CPU.

torch's own pickling keeps the device, takes ten times as long, brings the whole storage of every
view, and yet gives separate memory to tensors that shared it.
"""

import pickle
from collections.abc import Collection
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_StorageKey = tuple[object, int, int]  # device, address and size


class TensorPacker:
    """Reduces the tensors of one pickle.

    Args:
        whole: The storages to send whole, so that their tensors still share them on arrival.
        is_exact: Keep every tensor's whole storage, its strides and its device.

    Attributes:
        shared: The storages that several tensors have been seen to use.
    """

    def __init__(self, whole: Collection[_StorageKey] = (), is_exact: bool = False) -> None:
        self.is_exact = is_exact
        self.shared: set[_StorageKey] = set()
        self._whole = whole
        self._seen: dict[_StorageKey, object] = {}

    def reduce(self, torch: ModuleType, tensor: "Tensor") -> object:
        """As `__reduce__`, or NotImplemented for a subclass."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return NotImplemented
        is_parameter = type(tensor) is torch.nn.Parameter
        content = self._content(torch, tensor.detach())
        arguments = content, is_parameter, tensor.requires_grad, vars(tensor)
        return restore_tensor, (*arguments, self._device_of(tensor))

    def _device_of(self, tensor: "Tensor") -> str:
        return str(tensor.device) if self.is_exact else "cpu"

    def _content(self, torch: ModuleType, data: "Tensor") -> object:
        is_plain = data.layout == torch.strided and not (data.is_quantized or data.is_nested)
        if is_plain and data.numel() and not (data.is_conj() or data.is_neg()):
            storage = data.untyped_storage()
            key = data.device, storage.data_ptr(), storage.nbytes()
            if self.is_exact or key in self._whole:
                if key not in self._seen:
                    memory = torch.empty(0, dtype=torch.uint8, device=data.device).set_(storage)
                    self._seen[key] = _Memory(memory.cpu().numpy(), self._device_of(data), storage)
                place = data.storage_offset(), tuple(data.shape), data.stride()
                return self._seen[key], data.dtype, *place
            if key in self._seen:
                self.shared.add(key)
            self._seen[key] = storage  # held, so that no other takes its address
        data = data.cpu()
        try:
            return data.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse and the like
            return pickle.dumps(data.clone())


class _Memory:
    """Unpickles as one tensor of bytes, however many refer to it."""

    def __init__(self, array: np.ndarray, device: str, storage: object) -> None:
        self._array, self._device = array, device
        self._storage = storage  # held, so that no other takes its address

    def __reduce__(self) -> tuple[object, ...]:
        return restore_tensor, (self._array, False, False, {}, self._device)


def restore_tensor(
    content: object,
    is_parameter: bool,
    requires_grad: bool,
    attributes: dict[str, object],
    device: str = "cpu",
) -> "Tensor":
    """Unpickle. Pickled samplers name this function, so it keeps its name and place."""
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
