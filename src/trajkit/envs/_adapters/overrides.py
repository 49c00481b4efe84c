"""What must be different in a library's vector env while it is called, for its data to be true."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from trajkit.data._shared import snapshot_info, stack_values
from trajkit.envs._kinds import is_mjlab
from trajkit.envs._layers import call_in_processes, name_of, unwrapped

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


def guard_processes(env: object) -> None:
    """Keep an AsyncVectorEnv's processes from altering results before they send them."""
    if isinstance(base := unwrapped(env), AsyncVectorEnv):
        options = base.autoreset_mode is AutoresetMode.SAME_STEP, base.shared_memory
        call_in_processes(base, _guard, [options] * base.num_envs)


def _guard(env: gymnasium.Env, resets_in_step: bool, flattens: bool) -> None:
    for name, guarded, is_needed in ("step", _step, resets_in_step), ("reset", _start, flattens):
        if is_needed and getattr(method := getattr(env, name), "func", None) is not guarded:
            setattr(env, name, functools.partial(guarded, env, method))


def _step(
    env: gymnasium.Env,
    step: Callable[..., tuple[object, object, object, object, object]],
    action: object,
) -> object:
    """The reset that follows an ending may overwrite the arrays and dicts that it gave."""
    observation, reward, terminated, truncated, info = step(action)
    if terminated or truncated:
        observation, reward, info = map(snapshot_info, (observation, reward, info))
    return observation, reward, terminated, truncated, info


def _start(
    env: gymnasium.Env, reset: Callable[..., tuple[object, object]], **arguments: object
) -> object:
    """Shared memory takes any array of the right size, and would scramble a transposed image."""
    observation, info = reset(**arguments)
    _check_shapes(env, env.observation_space, observation)
    return observation, info


def _check_shapes(env: gymnasium.Env, space: gymnasium.Space, observation: Any) -> None:
    if isinstance(space, gymnasium.spaces.Dict):
        for key, part in space.items():
            _check_shapes(env, part, observation[key])
    elif isinstance(space, gymnasium.spaces.Tuple):
        for part, value in zip(space, observation):
            _check_shapes(env, part, value)
    elif space.shape and _is_scrambled(np.shape(observation), space.shape):
        raise ValueError(
            f"The observations of {name_of(env)} must conform to observation_space: expected shape "
            f"{space.shape}, but got {np.shape(observation)}"
        )


def _is_scrambled(*shapes: tuple[int, ...]) -> bool:
    given, wanted = ([size for size in shape if size != 1] for shape in shapes)
    return len(given) > 1 and given != wanted


def _add_info(env: VectorEnv, infos: dict[str, Any], info: dict[str, Any], lane: int) -> object:
    """Gymnasium's, which would cast each value to the type that the first lane gave it.

    A SyncVectorEnv calls it after each step and reset of an env, whose arrays the next of those may
    overwrite, even if it is another lane's.
    """
    if (shown := getattr(env, "_env_obs", None)) is not None:
        own = shown[lane]
        shown[lane] = own.copy() if type(own) is np.ndarray else snapshot_info(own)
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
