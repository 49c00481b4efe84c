"""The kinds of live things: how each is recognised, reduced and restored."""

import functools
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajkit._live.kinds import (
    atari,
    distributed,
    drawing,
    envs,
    generators,
    modules,
    physics,
    scripts,
    tensors,
    views,
)
from trajkit._live.kinds.origins import derived_from, named
from trajkit._live.reducing import PicklerView, Purpose, Reduction
from trajkit._live.spans import restore_span, restore_view


class Kind(NamedTuple):
    """A row of the table.

    Attributes:
        recognises: Whether objects of a class may be of this kind.
        reduce: Gives a reduction, or None to leave the object to later rows, and then to pickle.
        purposes: Those for which it is reduced.
        restorers: The functions of trajkit in its reductions, by the names that are stored. Users'
            files hold those names and the arguments, so neither may change.
    """

    recognises: Callable[[type], bool]
    reduce: Callable[[Any, PicklerView], Reduction | None]
    purposes: set[Purpose]
    restorers: Mapping[str, Callable[..., object]] = {}


_ON_THE_CPU = {Purpose.MESSAGE, Purpose.LANE}
_SENT = _ON_THE_CPU | {Purpose.EXACT}
_LIVE = _SENT | {Purpose.COPY, Purpose.CHECK}
_PART = _LIVE | {Purpose.TRIAL}

KINDS = {
    "class": Kind(
        lambda cls: issubclass(cls, type),
        scripts.reduce_class,
        _SENT | {Purpose.PLAIN, Purpose.CHECK, Purpose.DIGEST},
        {
            "script class": scripts.restore_script_class,
            "class state": scripts.restore_class_state,
            "from script": scripts.from_script,
        },
    ),
    "global generator": Kind(
        generators.can_be_global,
        generators.reduce_generator,
        _SENT,
        {"global generator": generators.global_generator},
    ),
    "dtype": Kind(lambda cls: issubclass(cls, np.dtype), tensors.reduce_dtype, {Purpose.EXACT}),
    "tensor": Kind(
        named("torch", "Tensor", "Parameter"),
        tensors.reduce_tensor,
        _SENT,
        {"tensor": tensors.restore_tensor},
    ),
    "device": Kind(named("torch", "device"), tensors.reduce_device, _ON_THE_CPU),
    "scripted module": Kind(
        derived_from("torch", "Module", "ScriptModule"),
        modules.reduce_scripted,
        _SENT,
        {"scripted module": modules.restore_scripted, "module tensors": modules.restore_tensors},
    ),
    "distributed module": Kind(
        derived_from("torch", "DistributedDataParallel"),
        distributed.reduce_distributed,
        {Purpose.EXACT},
        {
            "distributed module": distributed.restore_distributed,
            "distributed attributes": distributed.restore_attributes,
        },
    ),
    "parametrized module": Kind(
        derived_from("torch", "Module"),
        modules.reduce_parametrized,
        _SENT,
        {"parametrized module": modules.restore_parametrized},
    ),
    "compiled function": Kind(
        lambda cls: cls is types.FunctionType, modules.reduce_compiled, _SENT
    ),
    "function": Kind(
        lambda cls: cls is types.FunctionType,
        scripts.reduce_function,
        {Purpose.PLAIN, Purpose.LANE, Purpose.EXACT},
        {
            "script function": scripts.restore_function,
            "function state": scripts.restore_function_state,
        },
    ),
    "EzPickle env": Kind(
        envs.is_ez_pickled,
        envs.reduce_env,
        _LIVE,
        {"empty object": envs.restore_empty, "attributes": envs.restore_attributes},
    ),
    "converting wrapper": Kind(envs.is_converting_wrapper, envs.reduce_wrapper, _PART),
    "MuJoCo renderer": Kind(envs.is_renderer, envs.reduce_renderer, _PART),
    "MuJoCo owner": Kind(named("mujoco", "MjModel", "MjData"), physics.reduce_owner, _PART),
    "MuJoCo part": Kind(physics.is_part, physics.reduce_part, _PART),
    "MuJoCo view": Kind(
        lambda cls: cls is np.ndarray,
        physics.reduce_array,
        _PART,
        {"MuJoCo view": physics.restore_view},
    ),
    "view": Kind(
        views.is_plain_array,
        views.reduce_view,
        {Purpose.LANE, Purpose.EXACT},
        {"shared memory": restore_span, "view": restore_view},
    ),
    "masked array": Kind(
        named("numpy", "MaskedArray"), views.reduce_masked, {Purpose.LANE, Purpose.EXACT}
    ),
    "emulator": Kind(
        atari.is_emulator, atari.reduce_emulator, _PART, {"emulator": atari.restore_emulator}
    ),
    "pygame": Kind(
        named("pygame", "Surface", "Clock", "Font"),
        drawing.reduce_pygame,
        _PART,
        {
            "pygame surface": drawing.restore_surface,
            "pygame window": drawing.restore_window,
            "pygame font": drawing.restore_font,
        },
    ),
}
_RESTORERS = {name: each for kind in KINDS.values() for name, each in kind.restorers.items()}
STORED_NAMES: dict[object, str] = {function: name for name, function in _RESTORERS.items()}


@functools.lru_cache(maxsize=4096)
def kinds_of(cls: type, purpose: Purpose) -> dict[str, Kind]:
    """The rows to try on an object of this class, in order."""
    rows = KINDS.items()
    return {name: kind for name, kind in rows if purpose in kind.purposes and kind.recognises(cls)}


def reduce_live(value: object, context: PicklerView) -> Reduction | None:
    """The reduction from the first row that has one."""
    cls: type = type(value)
    for kind in kinds_of(cls, context.purpose).values():
        if (reduced := kind.reduce(value, context)) is not None:
            return reduced
    return None


def restorer(name: str) -> Callable[..., object]:
    """The function that is stored under this name. Pickles name `restorer` in its place."""
    if name not in _RESTORERS:
        raise pickle.UnpicklingError(f"This trajkit cannot open a {name!r}. Upgrade trajkit.")
    return _RESTORERS[name]
