"""Copying between a vector env's own kind of array and the loop's columns."""

import importlib
import sys
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import numpy as np

from trajkit.data import EnvSpec
from trajkit.data._shared import (
    Columns,
    Info,
    InfoColumns,
    check_samples,
    columns,
    snapshot_columns,
    tensors,
)
from trajkit.envs._adapters.shapes import read_flags

if TYPE_CHECKING:
    import jax
    from torch import Tensor

T = TypeVar("T")
ArrayType: TypeAlias = Literal["numpy", "torch", "jax"]
"""That of the actions that a vector env gets."""


class HostResults:
    """The operations on an env's results, where the loop gets them as numpy arrays."""

    copy = staticmethod(columns.snapshot)
    copy_infos = staticmethod(snapshot_columns)
    as_column = staticmethod(columns.as_array)

    @staticmethod
    def checked(observations: Columns, spec: EnvSpec, n_lanes: int) -> Columns:
        """First observations, which must conform to the spec."""
        shaped = columns.placeholders(observations)
        return check_samples("observations", shaped, spec, "observation_space", n_lanes)


class TensorResults:
    """The same operations, where tensors stay on their device."""

    copy = staticmethod(columns.clone)

    @staticmethod
    def copy_infos(infos: Info) -> InfoColumns:
        return snapshot_columns(infos, True)

    @staticmethod
    def as_column(leaf: Any) -> object:
        if not tensors.is_tensor(leaf):
            return columns.as_array(leaf)
        return leaf.detach() if leaf.requires_grad else leaf

    @staticmethod
    def checked(observations: Columns, spec: EnvSpec, n_lanes: int) -> Columns:
        HostResults.checked(observations, spec, n_lanes)
        return observations


class EnvArrays:
    """For an env that gets numpy actions.

    Attributes:
        device: Where its observations are as tensors, if they ever are.
        keeps_tensors: Whether the loop gets its results as tensors.
        results: The operations on them.
    """

    def __init__(self, device: Any = None, keeps_tensors: bool = False) -> None:
        self.device, self.keeps_tensors = device, keeps_tensors
        self.results = TensorResults() if keeps_tensors else HostResults()

    def read(self, results: T) -> T:
        """The env's results as arrays or tensors, which may share its memory."""
        return results

    def give(self, actions: Columns) -> object:
        """A copy of the actions, for the env."""
        return columns.snapshot(actions)


class AtariArrays(EnvArrays):
    """For ale-py, which takes only the dtype of its action space."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def give(self, actions: Columns) -> object:
        return np.array(actions, self._dtype)


class TorchArrays(EnvArrays):
    """For an env that gets tensors. With `narrows` float64 becomes float32, as simulators need."""

    def __init__(self, device: tensors.Device | None, keeps_tensors: bool, narrows: bool) -> None:
        super().__init__(device, keeps_tensors)
        self._narrows = narrows

    def give(self, actions: Any) -> object:
        is_there = tensors.is_tensor(actions) and actions.device == self.device
        if is_there and not (actions.requires_grad or (self._narrows and actions.itemsize == 8)):
            return actions.clone()  # the usual case, quickly
        return columns.map_leaves(self._copy, actions)

    def _copy(self, leaf: object) -> object:
        moved = tensors.move(leaf, self.device)
        if self._narrows and moved.dtype == sys.modules["torch"].float64:
            return moved.float()
        return columns.clone(leaf) if moved is leaf else moved


class JaxArrays(EnvArrays):
    """For an env that gets JAX arrays."""

    def give(self, actions: Columns) -> object:
        return columns.map_leaves(self._copy, actions)

    def _copy(self, leaf: Any) -> object:
        jax = importlib.import_module("jax")
        if not tensors.is_tensor(leaf):
            return jax.device_put(leaf.copy())
        # Narrowed here, since JAX would do it in a computation of its own.
        dtype = tensors.torch_dtype(jax.dtypes.canonicalize_dtype(tensors.numpy_dtype(leaf)))
        own = tensors.move(leaf, self.device).to(dtype, copy=True).contiguous()
        return jax.dlpack.from_dlpack(own)


class JaxTensors(JaxArrays):
    """The same, where the loop keeps tensors. They cross by DLPack, without a copy."""

    def read(self, results: T) -> T:
        # JAX knows nothing of torch's stream, and would reuse the memory of an array that torch is
        # still to copy. So the arrays are held until the env's next results.
        self._latest = columns.map_leaves(_as_tensor, results)
        return self._latest


def find_arrays(
    observations: object, on_device: bool, is_simulator: bool
) -> tuple[ArrayType, tensors.Device | None, bool]:
    """The array type of an env whose reset gave `observations`, and the rest of its EnvArrays.

    Args:
        observations: As the env gave them.
        on_device: Whether the loop is to keep tensors.
        is_simulator: Whether the env gets actions of its own type even without `on_device`.
    """
    if on_device or is_simulator:
        for _, leaf in columns.leaves(observations):
            if tensors.is_tensor(leaf):
                return "torch", leaf.device, on_device
            if is_jax_array(leaf):
                keeps_tensors = on_device and _torch_runs_on(_platform(leaf))
                return "jax", _as_tensor(leaf).device if keeps_tensors else None, keeps_tensors
    return "numpy", None, False


def is_on_accelerator(observations: object) -> bool:
    """Whether any of them is a tensor or a JAX array that is not on the host."""
    return any(
        _platform(leaf) != "cpu" if is_jax_array(leaf) else not getattr(leaf, "is_cpu", True)
        for _, leaf in columns.leaves(observations)
    )


def with_finals(observations: Columns, final: object, flags: tuple[Any, Any]) -> Columns | None:
    """A copy of `observations` with the rows of `final` where either flag is set.

    It needs no index, so nothing is uploaded. None unless all are tensors that fit each other.
    """
    if not all(map(tensors.is_tensor, flags)) or not are_alike(observations, final):
        return None
    if flags[0].device != flags[1].device or flags[0].shape != flags[1].shape:
        return None
    ended = flags[0].logical_or(flags[1])
    return columns.map_leaves(
        lambda leaf, last: last.detach().where(
            ended.to(leaf.device).view(-1, *[1] * (leaf.ndim - 1)), leaf
        ),
        observations,
        final,
    )


def flags_on(
    device: tensors.Device, flags: tuple[Any, Any], n_lanes: int
) -> tuple["Tensor", "Tensor"]:
    """Both as bool `[lanes]` tensors. Tensors of that shape, or of `[lanes, 1]`, take no wait."""
    if all(tensors.is_tensor(own) and own.shape in ((n_lanes,), (n_lanes, 1)) for own in flags):
        flat = tuple((own if own.ndim == 1 else own[:, 0]).bool() for own in flags)
        return columns.to_device(flat, device)
    return columns.to_device(read_flags(*flags, None, n_lanes)[:2], device)


def are_alike(first: Any, second: Any) -> bool:
    """Whether both are tensors, nested alike, with equal shapes, dtypes and devices."""
    if tensors.is_tensor(first) and tensors.is_tensor(second):
        is_same_form = first.shape == second.shape and first.dtype is second.dtype
        return is_same_form and first.device == second.device
    ours, theirs = dict(columns.leaves(first)), dict(columns.leaves(second))
    is_nested = () not in ours and ours.keys() == theirs.keys()
    return is_nested and all(are_alike(leaf, theirs[path]) for path, leaf in ours.items())


def is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _platform(array: "jax.Array") -> str:
    return next(iter(array.devices())).platform


def _torch_runs_on(platform: str) -> bool:
    """A program that has not imported torch wants no tensors. Its build may be for CPUs only."""
    if platform not in ("cpu", "gpu") or (torch := sys.modules.get("torch")) is None:
        return False
    return platform == "cpu" or torch.cuda.is_available()


def _as_tensor(leaf: object) -> Any:
    return importlib.import_module("torch").from_dlpack(leaf) if is_jax_array(leaf) else leaf
