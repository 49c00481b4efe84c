"""Pickling a live env so that it goes on exactly, and saying why one cannot."""

from collections.abc import Sequence
from types import NotImplementedType

from trajkit._live.kinds import Kind, Reduction, kind_of
from trajkit._live.parts import by_attributes, reduce_part


def reduce_live_env(value: object) -> Reduction | NotImplementedType:
    """For the `reducer_override` of a cloudpickle Pickler. It leaves `value` as it is.

    An `EzPickle` env whose state cannot be captured is left to be rebuilt, as it asks.
    """
    if (kind := kind_of(value)) is None:
        return NotImplemented
    if kind is not Kind.REBUILT_ENV:
        return reduce_part(value, kind) or NotImplemented
    from trajkit._live.trial import obstacle_in  # imports cloudpickle

    return NotImplemented if obstacle_in(value) else by_attributes(value)


def why_not_captured(env: object) -> str | None:
    """A sentence that names the env and says why no pickle of it goes on exactly, or None.

    It looks at all that `env` holds, so through wrappers and vector envs, and changes nothing.
    A class with its own `__getstate__` or `__reduce__` is trusted to pickle whole.
    """
    from trajkit._live.trial import find_obstacle

    return find_obstacle(env)


def uncaptured(envs: Sequence[object]) -> list[str]:
    """For each kind of env whose state a checkpoint cannot hold, its name and the reason."""
    return list(dict.fromkeys(filter(None, map(why_not_captured, envs))))
