"""Calling a user's module, and reading and setting its tensors and its mode."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from trajkit.data._shared import columns
from trajkit.torch._to_torch import copy_as_tensors

Attributes: TypeAlias = "dict[str, object] | _ScriptAttributes"

_set_grad_enabled = torch._C._set_grad_enabled  # the context manager is as slow as a layer


def without_grad(
    module: torch.nn.Module, observations: object, keywords: Mapping[str, object]
) -> dict[str, torch.Tensor]:
    """The module's outputs, which are yet to be checked."""
    had_grad = torch.is_grad_enabled()
    try:
        _set_grad_enabled(False)
        return module(observations, **keywords)
    finally:
        _set_grad_enabled(had_grad)


def first_tensor(module: torch.nn.Module) -> tuple[torch.nn.Module, str] | None:
    """The owner and name of a float tensor. `module.to` may replace the tensor itself."""
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if tensor.is_floating_point():
            path, _, attribute = name.rpartition(".")
            return dict(module.named_modules())[path], attribute  # TorchScript has no get_submodule
    return None


def tensor_in(owner: torch.nn.Module, name: str) -> torch.Tensor:
    """As `getattr`, which finds a parameter only after raising an AttributeError."""
    parameters: Mapping[str, torch.Tensor] = owner._parameters
    return parameters[name] if name in parameters else getattr(owner, name)


def attributes_of(layer: torch.nn.Module) -> Attributes:
    """Where its `training` is set: `train` and even `setattr` take longer than a small network."""
    return vars(layer) if "training" in vars(layer) else _ScriptAttributes(layer)


def is_noisy(layer: torch.nn.Module) -> bool:
    """Whether it is a NoisyNet's layer, which explores only in training mode."""
    name = getattr(layer, "original_name", type(layer).__name__)  # TorchScript's
    has_weights = next(layer.parameters(recurse=False), None) is not None
    return has_weights and (hasattr(layer, "reset_noise") or "noisy" in str(name).lower())


def set_training(layers: list[Attributes], training: bool) -> None:
    """For what `attributes_of` gave."""
    for attributes in layers:
        attributes["training"] = training


class _ScriptAttributes:
    """TorchScript keeps them elsewhere."""

    def __init__(self, layer: torch.nn.Module) -> None:
        self._layer = layer

    def __getitem__(self, name: str) -> object:
        return getattr(self._layer, name)

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._layer, name, value)


def flatten_rnns(module: torch.nn.Module) -> None:
    """A copy's weights lie apart in memory. cuDNN would warn, and gather them at every call."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.RNNBase):
            layer.flatten_parameters()


def get_values(module: torch.nn.Module) -> dict[str, Any]:
    """A copy of the `state_dict`, as arrays."""
    return {
        name: copy.deepcopy(value) if _is_extra_state(name) else columns.snapshot(value)
        for name, value in module.state_dict().items()
    }


def set_values(module: torch.nn.Module, values: Mapping[str, object]) -> None:
    """Load all of `values`, or raise and load none."""
    own = module.state_dict()
    if not isinstance(values, Mapping):
        raise TypeError(
            f"Expected a dict from get_param_values or state_dict, not {type(values).__name__}"
        )
    # load_state_dict would find these too, but only after it had loaded the rest.
    if own.keys() != values.keys():
        raise ValueError(
            "The parameters and the module's differ in their names: missing "
            f"{[name for name in own if name not in values]}, unexpected "
            f"{[name for name in values if name not in own]}. Call get_param_values() on the "
            "policy that the sampler was given, not on a wrapper of it or another network."
        )
    for name, tensor in own.items():
        if _is_extra_state(name):
            own[name] = copy.deepcopy(values[name])
            continue
        own[name] = copy_as_tensors(values[name], None, None)
        if not torch.nn.parameter.is_lazy(tensor) and own[name].shape != tensor.shape:
            raise ValueError(
                f"{name} must have shape {list(tensor.shape)}, but got {list(own[name].shape)}"
            )
    module.load_state_dict(own)


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"
