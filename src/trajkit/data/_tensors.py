"""One torch tensor as a column, without importing torch: if a tensor exists, torch is loaded.

Nothing here waits for a GPU, except a very large upload. Indexing a CUDA tensor with an array or a
bool mask would, so every index is made into integers on the host and uploaded from pinned memory.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np


class Device(Protocol):
    """A `torch.device`."""

    @property
    def type(self) -> str: ...

    def __hash__(self) -> int: ...


# torch never frees pinned memory, so larger arrays are uploaded without it, which waits.
_MAX_PINNED_BYTES = 1 << 26
# torch has few operations on the wider unsigned integers, and no long double.
_SUBSTITUTES = {"u2": np.int32, "u4": np.int64, "u8": np.int64, "f16": np.float64}
_PLAIN = frozenset(map(np.dtype, ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]))
_SINGLE: dict[str, np.dtype] = {"d": np.dtype(np.float32), "D": np.dtype(np.complex64)}


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_device(device: object) -> Device:
    """From a device, its name or a GPU's number."""
    kind = sys.modules["torch"].device
    return device if type(device) is kind else kind(device)  # type: ignore[return-value]


def numpy_dtype(column: Any) -> np.dtype:
    """The dtype of an array, or the one that a tensor would have as an array."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return dtype
    return np.dtype(str(dtype).removeprefix("torch.").replace("bfloat16", "float32"))


@functools.cache  # numpy is slow to work out a dtype's name
def torch_dtype(dtype: np.dtype) -> object:
    """The dtype of the tensors that hold numbers of this one."""
    return getattr(sys.modules["torch"], np.dtype(_SUBSTITUTES.get(dtype.str[1:], dtype)).name)


def has_float64(device: Device) -> bool:
    """False for Apple's GPUs."""
    if device.type in ("cpu", "cuda"):
        return True
    torch = sys.modules["torch"]
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def held_dtype(dtype: np.dtype, device: Device) -> object:
    """As `torch_dtype`, but in single precision on a device that has no other."""
    return torch_dtype(_narrowed(dtype, device))


def _narrowed(dtype: np.dtype, device: Device) -> np.dtype:
    return dtype if dtype.char not in _SINGLE or has_float64(device) else _SINGLE[dtype.char]


def upload_dtype(array: np.ndarray) -> np.dtype | None:
    """The dtype in which a tensor can hold `array`. None for text, objects and huge integers."""
    if array.dtype in _PLAIN:
        return array.dtype
    code = array.dtype.str[1:]
    if array.dtype.kind not in "biufc" or (code == "u8" and (array >= 2**63).any()):
        return None
    return np.dtype(_SUBSTITUTES.get(code, code))


def upload(array: np.ndarray, device: Device, dtype: np.dtype | None = None) -> Any:
    """A copy of `array` on `device`, or `array` itself if no tensor can hold it."""
    if dtype is None:
        if (dtype := upload_dtype(array)) is None:
            return array
        dtype = _narrowed(dtype, device)
    if not _uploads_without_waiting(device, array.nbytes):
        return sys.modules["torch"].from_numpy(array.astype(dtype, "C")).to(device)
    staged = _staging_buffer(array.shape, torch_dtype(dtype), device)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def _uploads_without_waiting(device: Device, n_bytes: int) -> bool:
    return device.type in ("cuda", "meta") and n_bytes <= _MAX_PINNED_BYTES


def _staging_buffer(shape: tuple[int, ...], dtype: object, device: Device) -> Any:
    """Pinned memory, which torch does not reuse until the copies from it are done."""
    pins = device.type == "cuda"
    return sys.modules["torch"].empty(shape, dtype=dtype, device="cpu", pin_memory=pins)


def move(column: Any, device: Device) -> Any:
    """An array or a tensor as a tensor on `device`. A tensor that is there is not copied."""
    if isinstance(column, np.ndarray | np.generic):
        return upload(np.asarray(column), device)
    if not is_tensor(column) or column.device == device:
        return column
    column = narrow(column, device)
    if column.is_cpu and _uploads_without_waiting(device, column.nbytes):
        # Always a new buffer: the owner of a pinned tensor may overwrite it during the copy.
        staged = _staging_buffer(column.shape, column.dtype, device).copy_(column)
        return staged.to(device, non_blocking=True)
    return column.to(device)


def narrow(tensor: Any, device: Device) -> Any:
    """The tensor, in single precision if `device` has no other."""
    is_double = tensor.dtype is sys.modules["torch"].float64
    return tensor.float() if is_double and not has_float64(device) else tensor


def constant(array: np.ndarray, device: Device) -> Any:
    """`upload` for a small array that is needed in every tick. Never write to the result."""
    return _constant(array.tobytes(), array.dtype, array.shape, device)


@functools.lru_cache(maxsize=64)
def _constant(data: bytes, dtype: np.dtype, shape: tuple[int, ...], device: Device) -> object:
    with sys.modules["torch"].inference_mode(False):  # or a later loss could not use it
        return upload(np.frombuffer(data, dtype).reshape(shape), device)


def index_on(rows: object, device: Device) -> Any:
    """A numpy index, as one for a tensor on `device`."""
    if isinstance(rows, tuple):
        return tuple([index_on(axis, device) for axis in rows])
    if isinstance(rows, list):
        rows = np.array(rows)
    if isinstance(rows, np.ndarray):
        if rows.dtype.kind == "b":
            return index_on(rows.nonzero(), device)
        return upload(rows, device, np.dtype(np.int64))
    return int(rows) if isinstance(rows, np.integer) else move(rows, device)


def indexable(column: Any) -> Any:
    """A tensor of uint16 to uint64, which torch cannot index, viewed as signed. Others as is."""
    if column.dtype.is_signed or column.dtype.itemsize == 1:
        return column
    return column.view(torch_dtype(np.dtype(f"i{column.dtype.itemsize}")))


def put(column: Any, rows: object, values: object) -> object:
    """Write into `rows` of a tensor, or of a wider copy if its dtype cannot hold `values`."""
    column, values = promote([column, values])
    indexable(column)[index_on(rows, column.device)] = indexable(values)
    return column


def concatenate(parts: Sequence[Any], axis: int = 0) -> Any:
    """Join tensors and numeric arrays on the device of the first, which is a tensor."""
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
        raise ValueError("their shapes differ")
    return sys.modules["torch"].cat(promote(parts), axis)


def promote(parts: Sequence[Any]) -> list[Any]:
    """As tensors on the device of the first, in the dtype that numpy would promote them to.

    torch's own rules would put int64 values into float32, and refuse uint16 to uint64.
    """
    device = parts[0].device
    moved = [move(part, device) for part in parts]
    by_dtype = {part.dtype: part for part in moved}
    if len(by_dtype) == 1:
        return moved
    dtype = held_dtype(np.result_type(*map(numpy_dtype, by_dtype.values())), device)
    return [part.to(dtype) for part in moved]
