"""Copying and pickling the torch modules and functions that refuse it."""

import contextlib
import copy
import functools
import io
import operator
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from trajkit._live.kinds.envs import restore_empty
from trajkit._live.reducing import PicklerView, Purpose, Reduction

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


@contextlib.contextmanager
def copying(parts: list[object], memo: dict[int, object]) -> Iterator[None]:
    """Around a deep copy of these objects, do for torch's what their own copying does not."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "jit"):
        yield
        return
    own = [part for part in parts if issubclass(type(part), torch.Tensor | torch.nn.Module)]
    # Otherwise the copy could not be written to outside that mode.
    with torch.inference_mode(False) if own else contextlib.nullcontext():
        for part in own:
            if isinstance(part, torch.Tensor) and not part.is_leaf:  # a forward pass has left it
                memo[id(part)] = part.detach().clone()
            elif isinstance(part, torch.nn.parallel.DistributedDataParallel):
                memo[id(part)] = restore_empty(torch.nn.DataParallel)
        yield
        for part in own:
            if isinstance(part, torch.Tensor) or (copied := memo.get(id(part), part)) is part:
                continue
            if isinstance(part, torch.nn.parallel.DistributedDataParallel):
                vars(copied).update(copy.deepcopy(undistributed(vars(part)), memo))
            elif isinstance(part, torch.jit.ScriptModule):
                named = part.named_parameters(remove_duplicate=False)
                restore_tensors(copied, {name: p for name, p in named if memo.get(id(p)) is p})
            elif compiled := vars(part).get("_compiled_call_impl"):
                vars(copied)["_compiled_call_impl"] = compiled  # which is then pointed at the copy


def undistributed(attributes: dict[str, Any]) -> dict[str, object]:
    """The attributes of a DataParallel with no devices, which only calls the module in it.

    It has the same `state_dict` as the DistributedDataParallel, and talks to no other process.
    """
    import torch

    holder = torch.nn.ModuleDict({"module": attributes["_modules"]["module"]})
    return {**vars(holder), "training": attributes["training"], "device_ids": []}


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
    """Or one that is distributed, which is sent without the other ranks."""
    import torch

    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return restore_empty, (torch.nn.DataParallel,), undistributed(vars(module))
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
