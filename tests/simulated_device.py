"""A device that is as strict as CUDA and counts its transfers and waits, with no GPU.

Inside `with SimulatedDevice() as device`, torch's "meta" device holds real data. As on CUDA, numpy
cannot read its tensors, and an operation cannot mix them with the host's. What counts as a wait is
what makes CUDA's stream synchronise:

- a copy to the host, `item`, `tolist` and `bool`;
- an operation whose result's shape depends on the data, such as `nonzero` or a boolean index;
- an upload, unless it is `non_blocking`. Indexing by a host array is such an upload.

With `poses_as`, it also has a global generator of its own, which torch's functions for that kind of
device reach:

- "cuda" starts at its first operation, through torch's own code, which then makes the generator.
- "mps" answers to that name, and refuses float64.
"""

import contextlib
import importlib
import inspect
import traceback
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, APPLE = torch.device("meta"), torch.device("mps", 0)
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_SUBSCRIPTS = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_TAKE_A_DEVICE = (torch.Tensor.to, torch._C._nn._parse_to)
_READING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)


class _OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    shown_device = DEVICE

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @property
    def device(self):
        return self.shown_device

    @property
    def is_mps(self):
        return self.shown_device == APPLE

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


def _without_apple(value):
    is_apple = isinstance(value, str | torch.device) and torch.device(value).type == "mps"
    return DEVICE if is_apple else value


class _Constructors(TorchFunctionMode):
    """For the meta device, these would drop their data before any operation could see it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if _OnDevice.shown_device == APPLE and func in _TAKE_A_DEVICE:
            args = tuple(map(_without_apple, args))
        if _OnDevice.shown_device == APPLE and "device" in kwargs:
            kwargs["device"] = _without_apple(kwargs["device"])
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

    def __init__(self, poses_as=None):
        super().__init__()
        self._poses_as, self._generator = poses_as, torch.Generator()
        self.clear()

    def clear(self):
        self.waits, self.fetched, self.uploaded, self.n_operations = [], [], [], 0

    def __enter__(self):
        importlib.import_module("torch._dynamo")  # else the first operation does, and is misled
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(_Constructors())
        for patch in [(torch, "Generator", _HostGenerator), *self._disguise()]:
            self._stack.enter_context(mock.patch.object(*patch, create=True))
        return super().__enter__()

    def _disguise(self):
        cuda = torch.cuda
        if self._poses_as == "mps":
            yield _OnDevice, "shown_device", APPLE
            yield torch._C, "_has_mps", True
            yield torch.backends.mps, "is_available", lambda: True
            yield torch.mps, "_default_mps_generator", self._generator
        elif self._poses_as == "cuda":
            generators = (self._generator,)
            yield torch._C, "_cuda_init", lambda: setattr(cuda, "default_generators", generators)
            yield torch._C, "_cuda_getDeviceCount", lambda: 1
            yield cuda.random, "device_count", lambda: 1
            yield cuda, "is_available", lambda: True
            yield cuda, "_cudart", object()
            yield cuda, "_initialized", False
            yield cuda, "_queued_calls", []
            yield cuda, "_lazy_seed_tracker", type(cuda._lazy_seed_tracker)()
            yield cuda, "default_generators", ()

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
        if self._poses_as == "cuda":
            torch.cuda.init()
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
            if self._poses_as == "mps" and result.dtype in (torch.float64, torch.complex128):
                raise TypeError(f"The simulated device has no {result.dtype}, in {func}")
            return given[id(result)] if id(result) in given else _OnDevice(result)

        if self._poses_as and torch.Tag.nondeterministic_seeded in func.tags:
            with self._drawing():
                return tree_map(placed, func(*args, **kwargs))
        return tree_map(placed, func(*args, **kwargs))

    @contextlib.contextmanager
    def _drawing(self):
        hosts = torch.get_rng_state()
        torch.set_rng_state(self._generator.get_state())
        try:
            yield
        finally:
            self._generator.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)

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
