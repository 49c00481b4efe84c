"""Refusing a checkpoint that lacks what the run has learned."""

import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from trajkit._live.kinds.envs import reachable
from trajkit._live.variables import (
    has_changed,
    is_module,
    is_unchanged,
    tables_in,
    variables_read_by,
)
from trajkit.sampler import Collector

if TYPE_CHECKING:
    import torch


def is_of_interest(value: object) -> bool:
    """Whether the check needs to know that a checkpoint has this."""
    library = sys.modules.get("torch")
    of_torch = (library.nn.Module, library.optim.Optimizer) if library else ()
    return isinstance(value, (type, types.FunctionType, Collector, *of_torch))


def check_nothing_left_out(objects: Mapping[str, object], met: Sequence[object]) -> None:
    """Raise ValueError if, after loading, the run would go on with other weights than it trains.

    Args:
        objects: Those to be saved.
        met: What pickling them came upon, that `is_of_interest`.
    """
    optimizers, loose = _optimizers_among(met)
    read, imported, _ = variables_read_by(met)
    _check_no_network_is_only_a_state_dict([objects, read], met, optimizers)
    variables = {name: each for name, each in read.items() if name not in objects}
    learned = {name: _learned_in(name, each) for name, each in variables.items()}
    # A module may not be the user's to change, so there only what is seen to learn counts.
    trained = set(map(id, _trained_by(optimizers)))
    for name in sorted(imported.keys() - objects.keys()):
        value = imported[name]
        if has_changed(name, value) or (trained and trained & set(map(id, reachable([value])))):
            learned[name] = _learned_in(name, value)
    if not (loose or any(learned.values())):
        return

    closures = [each.__closure__ for each in met if isinstance(each, types.FunctionType)]
    parts = list(reachable([objects, *closures], skipped=optimizers))
    held, memory = set(map(id, parts)), {each.data_ptr() for each in _tensors_among(parts)}
    for name, own in learned.items():
        shared = {id(each) for each in _tensors_among(own) if each.data_ptr() in memory}
        # A state_dict has only their memory. A module's code would not see a loaded object.
        if set(map(id, own)) - (shared - held if name in imported else shared | held):
            owner = "" if name in imported else "the script's "
            keyword = f"{name}={name}" if name.isidentifier() else f"**{{{name!r}: {name}}}"
            raise ValueError(
                f"The saved code reads {owner}`{name}`, which loading would not restore, "
                f"so a resumed run would lose what it has learned. Add {keyword}, and after "
                f"loading set `{name} = saved[{name!r}]`. If the script restores it by other "
                f"means, give None under that name."
            )
    if orphans := [each for each in loose if id(each) not in held]:
        raise ValueError(
            f"An optimizer trains {len(orphans)} tensors that nothing else in the checkpoint "
            f"holds, the first of shape {tuple(orphans[0].shape)}, so after loading it would train "
            "copies that nothing uses. Save their module too, or only optimizer.state_dict()."
        )


def _check_no_network_is_only_a_state_dict(
    roots: Sequence[object], met: Sequence[object], optimizers: Sequence[object]
) -> None:
    """The script would load that into a network of its own, with which nothing acts."""
    collectors = [each for each in met if isinstance(each, Collector)]
    modules = [each for each in met if is_module(each)]
    if not (collectors and modules):
        return
    parts = list(reachable(roots, skipped=[*collectors, *optimizers]))
    held = [_shapes_in(each) for each in parts if is_module(each)]  # a state_dict may be theirs
    dicts = [each for each in parts if isinstance(each, dict)]
    for module in modules:
        if not (shapes := _shapes_in(module)) or shapes in held:
            continue
        for each in dicts:
            if all(getattr(each.get(name), "shape", None) == shapes[name] for name in shapes):
                raise ValueError(
                    f"A Collector acts with a {type(module).__name__} of which you save only the "
                    "state_dict. After loading, it would act with its own copy, while you train "
                    "another. Save the module itself and its optimizer, and go on with those "
                    "that load_checkpoint gives."
                )


def _shapes_in(module: "torch.nn.Module") -> dict[str, tuple[int, ...]]:
    return {name: each.shape for name, each in module.named_parameters() if _tensors_among([each])}


def _learned_in(name: str, value: object) -> Sequence[object]:
    """A variable's trainable tensors; or if it has none, its tables if they have changed."""
    tensors = _tensors_among(reachable([value]))
    weights = [each for each in tensors if each.requires_grad and each.is_leaf]
    is_fixed = is_module(value) and not value.training  # as a pretrained encoder is
    if is_fixed and all(each.grad is None for each in weights) and is_unchanged(name, value):
        return []
    return weights or (list(tables_in(value)) if has_changed(name, value) else [])


def _optimizers_among(
    met: Sequence[object],
) -> "tuple[list[torch.optim.Optimizer], list[torch.Tensor]]":
    """They, and what they train that is in none of the modules."""
    if (library := sys.modules.get("torch")) is None:
        return [], []
    modules = [each for each in met if isinstance(each, library.nn.Module)]
    in_modules = {id(each) for module in modules for each in module.parameters()}
    optimizers = [each for each in met if isinstance(each, library.optim.Optimizer)]
    return optimizers, [each for each in _trained_by(optimizers) if id(each) not in in_modules]


def _trained_by(optimizers: "Sequence[torch.optim.Optimizer]") -> "list[torch.Tensor]":
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _tensors_among(values: Iterable[object]) -> "list[torch.Tensor]":
    """Those that have memory of their own: not the sparse or the lazy ones."""
    if (library := sys.modules.get("torch")) is None:
        return []
    plain = [each for each in values if type(each) in (library.Tensor, library.nn.Parameter)]
    return [each for each in plain if each.layout == library.strided]  # type: ignore[attr-defined]
