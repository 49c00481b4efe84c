"""Pickling the torch modules and functions that refuse it."""

import functools
import io
import operator
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def reduce_module(torch: ModuleType, module: "Module", is_exact: bool) -> object:
    """As `__reduce__`, or NotImplemented for a module that needs no help.

    With `is_exact` it stays on its device, and shares its parameters with an optimizer as before.
    """
    if isinstance(module, torch.jit.ScriptModule):
        file = io.BytesIO()
        torch.jit.save(module, file)
        if not is_exact:
            return restore_scripted, (file.getvalue(),)
        tensors = dict(module.named_parameters(remove_duplicate=False))
        tensors.update(module.named_buffers(remove_duplicate=False))
        return restore_scripted, (file.getvalue(), None), tensors, None, None, restore_tensors
    if torch.nn.utils.parametrize.is_parametrized(module):
        # Its class was made for it alone, with a property for each parametrized tensor.
        base = type(module).__bases__[0]
        names = list(module.get_submodule("parametrizations")._modules)
        return restore_parametrized, (base, names), base.__getstate__(module)  # type: ignore[call-arg]
    return NotImplemented


def reduce_compiled(function: object) -> object | None:
    """If `torch.compile` made this function, a reduction to the one that it was made from."""
    if getattr(function, "__globals__", {}).get("__name__") != "torch._dynamo.eval_frame":
        return None
    original = getattr(function, "_torchdynamo_orig_callable", None)
    return None if original is None else (operator.getitem, ((original,), 0))


# Pickled samplers and checkpoints name the functions below, so they keep their names and place.


def restore_scripted(data: bytes, device: str | None = "cpu") -> "Module":
    import torch

    return torch.jit.load(io.BytesIO(data), map_location=device)


def restore_tensors(module: "Module", tensors: dict[str, "Tensor"]) -> None:
    for name, tensor in tensors.items():
        *path, attribute = name.split(".")
        setattr(functools.reduce(getattr, path, module), attribute, tensor)


def restore_parametrized(base: type["Module"], names: list[str]) -> "Module":
    """An empty module, for pickle to fill. Registering anew would change its tensors."""
    from torch.nn.utils import parametrize

    module = object.__new__(base)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module
