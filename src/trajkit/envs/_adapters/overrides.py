"""What must be different in a library's vector env while it is called, for its data to be true."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from trajkit.data._shared import snapshot_info, stack_values
from trajkit.envs._kinds import is_mjlab
from trajkit.envs._layers import unwrapped

_UNSET = object()
_DTYPES: dict[type, np.dtype] = {kind: np.dtype(kind) for kind in (bool, int, float)}


class Overrides:
    """Inside it, `holder` has these attributes. Between calls the user's env is as it was made."""

    def __init__(self, holder: object, **attributes: object) -> None:
        self._holder, self._attributes = holder, attributes

    def __enter__(self) -> None:
        own = vars(self._holder)
        self._before = {name: own.get(name, _UNSET) for name in self._attributes}
        own.update(self._attributes)

    def __exit__(self, *error: object) -> None:
        for name, value in self._before.items():
            if value is _UNSET:
                delattr(self._holder, name)
            else:
                setattr(self._holder, name, value)


def overrides_for(env: object) -> Overrides | None:
    base = unwrapped(env)
    if is_mjlab(base):
        return Overrides(base.cfg, auto_reset=False)
    if not isinstance(base, SyncVectorEnv | AsyncVectorEnv):
        return None
    reset = functools.partial(_reset, base.reset)
    return Overrides(base, _add_info=functools.partial(_add_info, base), reset=reset)


def _add_info(env: VectorEnv, infos: dict[str, Any], info: dict[str, Any], lane: int) -> object:
    """Gymnasium's, which would cast each value to the type that the first lane gave it.

    A SyncVectorEnv calls it with a final observation before the reset, which may overwrite that.
    """
    if not info:
        return infos
    if "final_obs" in info:
        info = snapshot_info(info)
    for key in info.keys() & infos.keys():
        column, value = infos[key], info[key]
        if key == "final_obs" or (isinstance(column, dict) and isinstance(value, dict)):
            continue
        if isinstance(column, dict) or isinstance(value, dict):
            raise ValueError(
                f"The info {key!r} is a dict in only some lanes, which {type(env).__name__} "
                "cannot hold. Give the sampler the constructor of one env in its place."
            )
        if not _holds(column, value):
            infos[key] = stack_values([*column[:lane], value, *column[lane + 1 :]])
    return type(env)._add_info(env, infos, info, lane)


def _holds(column: np.ndarray, value: Any) -> bool:
    if column.ndim == 1 and (column.dtype is _DTYPES.get(type(value)) or column.dtype.hasobject):
        return True
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return is_numpy and (value.dtype, value.shape) == (column.dtype, column.shape[1:])


def _reset(reset: Callable[..., object], **arguments: Any) -> object:
    """Gymnasium's takes `reset_mask` out of the options, so its wrappers would reset all lanes."""
    if arguments.get("options"):
        arguments["options"] = dict(arguments["options"])
    return reset(**arguments)
