"""Pickling the torch modules and functions that refuse it."""

import functools
import io
import operator
from types import FunctionType
from typing import TYPE_CHECKING

from trajkit._live.reducing import PicklerView, Purpose, Reduction

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def reduce_scripted(module: "Module", context: PicklerView) -> Reduction:
    """An exact one stays on its device, and shares its parameters with an optimizer as before."""
    import torch

    torch.jit.save(module, file := io.BytesIO())
    if context.purpose is not Purpose.EXACT:
        return restore_scripted, (file.getvalue(),)
    tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors.update(module.named_buffers(remove_duplicate=False))
    return restore_scripted, (file.getvalue(), None), tensors, None, None, restore_tensors


def reduce_parametrized(module: "Module", context: PicklerView) -> Reduction | None:
    import torch

    if not torch.nn.utils.parametrize.is_parametrized(module):
        return None
    # Its class was made for it alone, with a property for each parametrized tensor.
    base = type(module).__bases__[0]
    names = list(module.get_submodule("parametrizations")._modules)
    return restore_parametrized, (base, names), base.__getstate__(module)  # type: ignore[call-arg]


def reduce_compiled(function: FunctionType, context: PicklerView) -> Reduction | None:
    """If `torch.compile` made this function, a reduction to the one that it was made from."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    original = getattr(function, "_torchdynamo_orig_callable", None)
    if original is None or context.by_value(function) is NotImplemented:
        return None
    return operator.getitem, ((original,), 0)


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
