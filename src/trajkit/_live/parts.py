"""Pickling the parts of envs that do not come back whole by themselves."""

from typing import TYPE_CHECKING, cast

import numpy as np

from trajkit._live import atari, drawing, physics
from trajkit._live.kinds import Kind, Reduction

if TYPE_CHECKING:
    from ale_py import ALEInterface


def reduce_part(value: object, kind: Kind | None) -> Reduction | None:
    """None where pickle is to do as it always does."""
    if isinstance(value, np.ndarray):
        return physics.reduce_array(value) if kind is Kind.ARRAY else None
    if kind is Kind.CONVERTING_WRAPPER:
        return by_attributes(value)
    if kind is Kind.MUJOCO_RENDERER:  # it opens its windows again when it next draws
        return by_attributes(value, viewer=None, _viewers={})
    if kind is Kind.MUJOCO_PART:
        return physics.reduce_part(value)
    if kind is Kind.EMULATOR:
        return atari.reduce_emulator(cast("ALEInterface", value))
    if kind is Kind.PYGAME:
        return drawing.reduce_pygame(value)
    if kind is Kind.MUJOCO_OWNER:
        physics.note_owner(value)
    return None


def by_attributes(value: object, **changes: object) -> Reduction:
    """A reduction that goes around the class's `__getstate__` and `__setstate__`."""
    return restore_empty, (type(value),), vars(value) | changes, None, None, restore_attributes


def restore_empty(cls: type[object]) -> object:
    return cls.__new__(cls)


def restore_attributes(value: object, attributes: dict[str, object]) -> None:
    vars(value).update(attributes)
