"""From arrays to tensors."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar, overload

import numpy as np
import torch

from trajkit._state import Stateful
from trajkit.data import TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import Columns, PaddedBatch, columns, stored, tensors
from trajkit.torch._types import (
    HasArray,
    PaddedTensors,
    ReplayTensors,
    SequenceTensors,
    TensorColumns,
    TimeStepTensors,
    TrajectoryTensors,
)

if TYPE_CHECKING:
    from trajkit.replay import ReplaySample, SequenceSample

Device: TypeAlias = torch.device | str | int | None
Key = TypeVar("Key")

_NUMPY_FLOATS: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_ON_HOST = ("indices", "step_ids")  # of a replay sample, to be given back to its buffer
_HUGE_BYTES = 1 << 22  # numpy asks for huge pages from here on, which are much quicker to fill
_SIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64}


@overload
def to_torch(
    batch: TrajectoryBatch, device: Device = None, dtype: torch.dtype | None = None
) -> TrajectoryTensors: ...
@overload
def to_torch(
    batch: TimeStepBatch, device: Device = None, dtype: torch.dtype | None = None
) -> TimeStepTensors: ...
@overload
def to_torch(
    batch: PaddedBatch[np.ndarray], device: Device = None, dtype: torch.dtype | None = None
) -> PaddedTensors[torch.Tensor]: ...
@overload
def to_torch(
    batch: PaddedBatch[Columns], device: Device = None, dtype: torch.dtype | None = None
) -> PaddedTensors[TensorColumns]: ...
@overload
def to_torch(
    batch: "ReplaySample", device: Device = None, dtype: torch.dtype | None = None
) -> ReplayTensors: ...
@overload
def to_torch(
    batch: "SequenceSample", device: Device = None, dtype: torch.dtype | None = None
) -> SequenceTensors: ...
@overload
def to_torch(
    batch: HasArray, device: Device = None, dtype: torch.dtype | None = None
) -> torch.Tensor: ...
@overload
def to_torch(
    batch: Mapping[Key, object], device: Device = None, dtype: torch.dtype | None = None
) -> dict[Key, TensorColumns]: ...
@overload
def to_torch(
    batch: tuple[object, ...], device: Device = None, dtype: torch.dtype | None = None
) -> tuple[TensorColumns, ...]: ...
def to_torch(batch: object, device: Device = None, dtype: torch.dtype | None = None) -> object:
    """Convert a batch's columns to tensors. They are copies: writing to them leaves `batch` alone.

    Text and object columns, which no tensor can hold, stay numpy arrays. Columns that a batch keeps
    on a device are copied from there, and do not pass through the host.

    Args:
        batch: One of these.

            - A TrajectoryBatch, a TimeStepBatch, or what `to_padded` or `to_time_major` gave. The
              result has the same columns as attributes, each converted when it is first read.
              Type checkers know an extra column only by key, as in `result["advantages"]`.
            - A replay sample. The result is of its class; `indices` and `step_ids` stay arrays.
            - An array, or dicts and tuples of arrays.
        device: Where the tensors go. By default the CPU, though a tensor that is given, alone or
            in a replay sample, then stays where it is.
        dtype: For the floating-point columns, such as `torch.float32`. By default each keeps its
            own, but float64 becomes float32 on Apple's GPUs, which lack it. Integers and bools keep
            theirs, except that uint16 to uint64 become signed.
    """
    if isinstance(device, torch.dtype):
        raise TypeError(f"The second argument is the device. Write dtype={device}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch dtype or None, but got {dtype!r}")
    if isinstance(batch, TrajectoryBatch | TimeStepBatch | PaddedBatch):
        return TensorBatch(batch, torch.device("cpu" if device is None else device), dtype)
    convert = functools.partial(
        copy_as_tensors, device=None if device is None else torch.device(device), dtype=dtype
    )
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.name not in _ON_HOST]
        return dataclasses.replace(batch, **{name: convert(getattr(batch, name)) for name in names})
    if not isinstance(batch, dict | tuple) and not hasattr(batch, "__array__"):
        raise TypeError(
            "Expected a batch, a padded batch, a replay sample, an array, or a dict or tuple of "
            f"arrays, but got a {type(batch).__name__}"
        )
    return convert(batch)


def copy_as_tensors(value: object, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """Copies, as tensors, of the numeric arrays in nested columns. Floats become `dtype`."""
    if isinstance(value, np.ndarray):
        return _tensor(value, device, dtype)
    if isinstance(value, dict | tuple):
        return columns.map_leaves(lambda leaf: copy_as_tensors(leaf, device, dtype), value)
    if isinstance(value, torch.Tensor):
        if value.is_cpu and value.nbytes > _HUGE_BYTES and _stays_as_it_is(value, device, dtype):
            return torch.from_numpy(value.numpy().copy())
        if not value.is_floating_point():
            dtype = _SIGNED.get(value.dtype)
        elif device is not None and dtype != torch.float64:
            value = tensors.narrow(value, device)
        return value.to(device, dtype, copy=True)
    return _tensor(np.asarray(value), device, dtype) if hasattr(value, "__array__") else value


def _stays_as_it_is(
    tensor: torch.Tensor, device: torch.device | None, dtype: torch.dtype | None
) -> bool:
    is_plain = type(tensor) is torch.Tensor and not tensor.requires_grad and tensor.is_contiguous()
    is_kept = tensor.dtype in _NUMPY_FLOATS and dtype in (None, tensor.dtype)
    return is_plain and is_kept and device in (None, tensor.device)


def _tensor(
    array: np.ndarray, device: torch.device | None, dtype: torch.dtype | None
) -> torch.Tensor | np.ndarray:
    target = tensors.upload_dtype(array)
    if target is None:
        return columns.snapshot(array)
    chosen = None
    if target.kind == "f" and dtype is not None:
        if dtype not in _NUMPY_FLOATS:
            return torch.from_numpy(array.astype(target, "C")).to(dtype).to(device)
        target = chosen = _NUMPY_FLOATS[dtype]
    if device is None:
        return torch.from_numpy(array.astype(target, "C"))
    return tensors.upload(array, device, chosen)


class TensorBatch(Stateful):
    """A batch's columns as tensors, each converted when it is first read."""

    _KIND = "tensor batch"
    _STORED = ("_source", "_device", "_dtype")  # the columns read so far are stored by name

    _source: TrajectoryBatch | TimeStepBatch | PaddedBatch
    _device: torch.device
    _dtype: torch.dtype | None
    __iter__ = None  # or Python would iterate by calling __getitem__ with 0, 1, ...

    def __init__(
        self,
        source: TrajectoryBatch | TimeStepBatch | PaddedBatch,
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> None:
        self.__dict__.update(_source=source, _device=device, _dtype=dtype)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        value = stored(self._source, name)
        if callable(value):
            raise AttributeError(f"Tensors have no {name}(): call it on the batch, before to_torch")
        self.__dict__[name] = copy_as_tensors(value, self._device, self._dtype)
        return self.__dict__[name]

    def __getitem__(self, name: str) -> object:
        """An extra column of a padded batch."""
        if not isinstance(self._source, PaddedBatch):
            raise TypeError(
                f"Cannot index the tensors of a {type(self._source).__name__}. Its columns are "
                "attributes, as in tensors.rewards. To choose rows, index one of those."
            )
        self._source._check_extra(name)
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"Cannot set {name!r}: keep the tensor in a variable of your own")

    def __len__(self) -> int:
        return len(self._source.valids if isinstance(self._source, PaddedBatch) else self._source)

    def __dir__(self) -> list[str]:
        kind = type(self._source)
        names = [name for name in dir(self._source) if not name.startswith("_")]
        if isinstance(self._source, TrajectoryBatch) and not self._source.is_whole.all():
            names.remove("returns")
        return [name for name in names if not callable(getattr(kind, name, None))]

    def __repr__(self) -> str:
        return f"to_torch({self._source!r})"
