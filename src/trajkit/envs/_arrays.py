"""Copying between a vector env's own kind of array and the loop's columns."""

import importlib.util
import sys
from typing import Any, TypeVar

from trajkit.data._shared import Columns, columns, tensors

T = TypeVar("T")


class EnvArrays:
    """For an env that gets numpy actions, and whose results are copied to the host.

    Attributes:
        keeps_tensors: Whether the loop gets the env's results as tensors.
    """

    keeps_tensors = False

    def read(self, results: T) -> T:
        """The env's results as arrays or tensors, which may share its memory."""
        return results

    def give(self, actions: Columns) -> object:
        """A copy of the actions, for the env."""
        return columns.snapshot(actions)


class TorchArrays(EnvArrays):
    """For an env that gets tensors on `device`.

    Args:
        device: That of its observations.
        keeps_tensors: As for the base class.
        narrows: Whether float64 actions become float32, which is all that a simulator takes.
    """

    def __init__(self, device: tensors.Device, keeps_tensors: bool, narrows: bool) -> None:
        self._device, self.keeps_tensors, self._narrows = device, keeps_tensors, narrows

    def give(self, actions: Columns) -> object:
        return columns.map_leaves(self._copy, actions)

    def _copy(self, leaf: object) -> object:
        moved = tensors.move(leaf, self._device)
        if self._narrows and moved.dtype == sys.modules["torch"].float64:
            return moved.float()
        return columns.clone(leaf) if moved is leaf else moved


class JaxArrays(EnvArrays):
    """For an env that gets JAX arrays. The loop's tensors cross by DLPack, without a copy."""

    def __init__(self, observation: Any, keeps_tensors: bool) -> None:
        self.keeps_tensors = keeps_tensors and _torch_runs_on(_platform(observation))
        if self.keeps_tensors:
            self._device = _as_tensor(observation).device

    def read(self, results: T) -> T:
        if self.keeps_tensors:
            # JAX knows nothing of torch's stream, and would reuse the memory of an array that
            # torch is still to copy. So the arrays are held until the env's next results.
            results = self._latest = columns.map_leaves(_as_tensor, results)
        return results

    def give(self, actions: Columns) -> object:
        return columns.map_leaves(self._copy, actions)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_latest"}

    def _copy(self, leaf: Any) -> object:
        jax = importlib.import_module("jax")
        if not tensors.is_tensor(leaf):
            return jax.device_put(leaf.copy())
        # Narrowed here, since JAX would do it in a computation of its own.
        dtype = tensors.torch_dtype(jax.dtypes.canonicalize_dtype(tensors.numpy_dtype(leaf)))
        own = tensors.move(leaf, self._device).to(dtype, copy=True).contiguous()
        return jax.dlpack.from_dlpack(own)


def arrays_for(observations: object, on_device: bool, is_simulator: bool) -> EnvArrays:
    """The copier for an env whose reset gave `observations`.

    Args:
        observations: As the env gave them.
        on_device: Whether the loop is to keep tensors.
        is_simulator: Whether the env gets actions of its own type even without `on_device`.
    """
    if on_device or is_simulator:
        for _, leaf in columns.leaves(observations):
            if tensors.is_tensor(leaf):
                return TorchArrays(leaf.device, on_device, narrows=is_simulator)
            if is_jax_array(leaf):
                return JaxArrays(leaf, on_device)
    return EnvArrays()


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
    if not all(map(tensors.is_tensor, flags)) or not _are_alike(observations, final):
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


def _are_alike(first: Any, second: Any) -> bool:
    """Whether both are tensors, nested alike, with equal shapes, dtypes and devices."""
    if tensors.is_tensor(first) and tensors.is_tensor(second):
        return (first.shape, first.dtype, first.device) == (
            second.shape,
            second.dtype,
            second.device,
        )
    ours, theirs = dict(columns.leaves(first)), dict(columns.leaves(second))
    is_nested = () not in ours and ours.keys() == theirs.keys()
    return is_nested and all(_are_alike(leaf, theirs[path]) for path, leaf in ours.items())


def is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _platform(array: Any) -> str:
    return next(iter(array.devices())).platform


def _torch_runs_on(platform: str) -> bool:
    """JAX may have a GPU where the installed torch is a build for CPUs."""
    if platform not in ("cpu", "gpu") or importlib.util.find_spec("torch") is None:
        return False
    return platform == "cpu" or importlib.import_module("torch").cuda.is_available()


def _as_tensor(leaf: object) -> Any:
    return importlib.import_module("torch").from_dlpack(leaf) if is_jax_array(leaf) else leaf
