"""Naming a module's outputs, and converting them for a sampler."""

from collections.abc import Mapping
from typing import Any

import torch

from trajkit.data._shared import columns
from trajkit.torch._types import TensorColumns

_HALVES = (torch.float16, torch.bfloat16)


def by_name(outputs: object, bare_name: str) -> dict[str, Any]:
    """A new dict of a module's outputs. A bare tensor of floats goes under `bare_name`.

    A distribution's parameters get at least 32 bits, or its log-probabilities would be far off.
    """
    if isinstance(outputs, torch.Tensor):
        named = {bare_name if outputs.is_floating_point() else "action": outputs}
        if "action" in named:
            return named
    elif isinstance(outputs, dict | Mapping):
        named = dict(outputs)
    else:
        raise TypeError(
            "The module must return a tensor or a dict, such as {'logits': ..., 'value': ...}, "
            f"but returned a {type(outputs).__name__}"
        )
    for name in ("logits",) if "logits" in named else ("mean", "log_std"):
        if getattr(named.get(name), "dtype", None) in _HALVES and "action" not in named:
            named[name] = named[name].float()
    return named


def step_outputs(outputs: object, bare_name: str, is_recurrent: bool) -> dict[str, Any]:
    """`by_name` for one step's `[lanes, ...]` outputs. A `[lanes, 1]` value becomes `[lanes]`."""
    named = by_name(outputs, bare_name)
    if ("state" in named) != is_recurrent:
        raise ValueError(
            "A recurrent policy needs both initial_state= and a module that returns its "
            f"next 'state', but has only one. The module returned {list(named)}."
        )
    value = named.get("value")
    if isinstance(value, torch.Tensor) and value.ndim == 2 and value.shape[1] == 1:
        named["value"] = value.squeeze(1)
    return named


def as_arrays(value: Any) -> Any:
    """An output as numpy, nested as the module nested it."""
    try:
        if value.is_cpu:  # one with gradients is a parameter, which the next update will change
            return value.numpy(force=True).copy() if value.requires_grad else value.numpy()
    except (AttributeError, RuntimeError, TypeError):  # nested, or not what numpy can view
        pass
    return columns.snapshot(value)


def as_tensors(value: object, device: torch.device) -> TensorColumns:
    """An output on `device`, with the dtypes and the copies that `as_arrays` gives."""
    if not isinstance(value, torch.Tensor):
        if isinstance(value, dict | tuple):
            return columns.map_leaves(lambda leaf: as_tensors(leaf, device), value)
        return columns.to_device(columns.snapshot(value), device)
    tensor = value.detach().clone() if value.requires_grad else value
    return columns.to_device(tensor.float() if tensor.dtype == torch.bfloat16 else tensor, device)


def shapes(value: object) -> object:
    """Each leaf's shape as a list, for comparisons and messages."""
    return columns.map_leaves(lambda leaf: leaf if leaf is None else list(leaf.shape), value)
