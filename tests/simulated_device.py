"""A device that is as strict as CUDA and counts its transfers and waits, with no GPU.

Inside `with SimulatedDevice() as device`, torch's "meta" device holds real data. As on CUDA, numpy
cannot read its tensors, and an operation cannot mix them with the host's. What counts as a wait is
what makes CUDA's stream synchronise:

- a copy to the host, `item`, `tolist` and `bool`;
- an operation whose result's shape depends on the data, such as `nonzero` or a boolean index;
- an upload, unless it is `non_blocking`. Indexing by a host array is such an upload.
"""

import contextlib
import inspect
import traceback
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("meta")
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_SUBSCRIPTS = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_READING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)


class _OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("The simulated device was used outside its `with` block")

    def __repr__(self):
        return f"{self.held} on the simulated device"

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(id(self), torch.nn.Parameter(copied) if is_parameter else copied)

    def numpy(self):
        raise TypeError("can't convert a tensor on the simulated device to numpy")

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()


def _is_device(value):
    return isinstance(value, str | torch.device) and torch.device(value) == DEVICE


class _Constructors(TorchFunctionMode):
    """For the meta device, these would drop their data before any operation could see it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch.tensor, torch.as_tensor) and _is_device(kwargs.get("device")):
            if not isinstance(args[0], torch.Tensor):
                del kwargs["device"]
                return func(*args, **kwargs).to(DEVICE)
        elif func in _SUBSCRIPTS and isinstance(args[0], _OnDevice):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = [torch.tensor(i) if isinstance(i, list | np.ndarray) else i for i in index]
            values = [
                torch.full((), value, dtype=args[0].dtype, device=DEVICE)
                if isinstance(value, int | float)
                else value
                for value in args[2:]
            ]
            args = args[0], tuple(index), *values
        return func(*args, **kwargs)


class _HostGenerator(torch.Generator):
    """Stands in for the device's generator."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)


class SimulatedDevice(TorchDispatchMode):
    """Attributes hold what happened since the last `clear`.

    Attributes:
        waits: For each wait, the function outside torch that caused it.
        fetched: The shape of each tensor that was copied to the host.
        uploaded: The shape of each that was copied to the device.
        n_operations: Those on the device, without views. Each is about one kernel launch.
    """

    def __init__(self):
        super().__init__()
        self.clear()

    def clear(self):
        self.waits, self.fetched, self.uploaded, self.n_operations = [], [], [], 0

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(_Constructors())
        self._stack.enter_context(mock.patch.object(torch, "Generator", _HostGenerator))
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._stack.close()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        own = [tensor for tensor in tensors if isinstance(tensor, _OnDevice)]
        target = kwargs.get("device")
        if not own and not _is_device(target):
            return func(*args, **kwargs)
        stays = target is None or _is_device(target)
        operation = func.overloadpacket
        if operation is aten._to_copy:
            self._copy(args[0], stays, kwargs.get("non_blocking"))
        elif operation is aten.copy_:
            self._copy(args[1], isinstance(args[0], _OnDevice), args[2:] == (True,))
        elif operation in _INDEXING:
            self._index(*args[:3])
        elif operation in _READING:
            self._wait()
        elif own and any(tensor.ndim and not isinstance(tensor, _OnDevice) for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        if operation is aten._to_copy:
            kwargs.pop("pin_memory", None)
        self.n_operations += not func.is_view
        given = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}
        args, kwargs = tree_map(lambda each: getattr(each, "held", each), (args, kwargs))

        def placed(result):
            if not isinstance(result, torch.Tensor) or not stays:
                return result
            return given[id(result)] if id(result) in given else _OnDevice(result)

        return tree_map(placed, func(*args, **kwargs))

    def _copy(self, source, to_device, non_blocking):
        if isinstance(source, _OnDevice) != to_device:
            (self.uploaded if to_device else self.fetched).append(tuple(source.shape))
            if not (to_device and non_blocking):
                self._wait()

    def _index(self, tensor, indices, values=None):
        if not isinstance(tensor, _OnDevice):
            raise RuntimeError("A tensor on the host cannot take indices or values from the device")
        if values is not None and values.ndim and not isinstance(values, _OnDevice):
            raise RuntimeError("Expected all tensors to be on the same device, in index_put_")
        for index in indices:
            if index is not None:
                self._copy(index, True, False)
                if index.dtype == torch.bool and isinstance(index, _OnDevice):
                    self._wait()

    def _wait(self):
        codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
        outside = (code for code in codes if "-packages" not in code.co_filename)
        self.waits.append(" < ".join(c.co_name for c in outside if c.co_filename != __file__)[:90])
