"""Reading, setting and calling an attribute of the envs, in the process that has them."""

import contextlib
import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from trajkit._engine.protocol import Command, Packed, Result
from trajkit._live import Pickled, deep_copy, dumps
from trajkit._live.settings import adopt
from trajkit.data._shared import columns, tensors
from trajkit.envs._shared import call_in_processes, is_vector_env, n_lanes_of
from trajkit.policies._shared import only_reads

_SCALARS = frozenset({type(None), bool, int, float, str})  # which need no copy
_METHODS = ("call", "get_attr", "set_attr")
_LINKS = ("env", "aec_env", "_env", "unwrapped")  # Gymnasium's, PettingZoo's and ManiSkill's
# By the id of what has just been set, until all workers have answered. It is global for the sake of
# an AsyncVectorEnv's processes, which have no engine.
_undos: dict[int, Callable[[], object]] = {}


def carry_out(command: Command, envs: Sequence[object]) -> list[Result]:
    """In every lane, whatever happens in the others. `envs` are single, or one VectorEnv."""
    if command.action == "adopt":
        adopt(envs, *_opened(command.values)[0])
        return []
    if len(envs) == 1 and is_vector_env(envs[0]):
        return _in_vector(envs[0], command)
    return [_in_single(env, command.for_lanes(lane, lane + 1)) for lane, env in enumerate(envs)]


def replay(command: Command, envs: Sequence[object], is_due: Callable[[object], bool]) -> None:
    """Repeat it in a new worker's envs, or in those of them that are due."""
    if command.action == "adopt":
        path, value, _ = _opened(command.values)[0]
        return adopt(envs, path, value, None)
    errors = []
    for lane, env in enumerate(envs):
        own = command if len(envs) == 1 else command.for_lanes(lane, lane + 1)
        if is_due(env):
            errors += [each.error for each in carry_out(own, [env]) if each.error]
    carry_out(Command("keep", command.name), envs)
    if errors:
        advice = " If it is only for its results, make it a property, and use get_attr."
        raise RuntimeError(
            f"A new env could not repeat the latest {command}, so it would not be as the lost one "
            f"was. Give an env_update to go on.{advice * command.gave_results} It {errors[0]}"
        )


def has_rows(value: object, n_lanes: int) -> bool:
    """Whether this attribute of a vector env has an entry for each lane."""
    if isinstance(value, list):
        return len(value) == n_lanes
    shape = getattr(value, "shape", None)
    return hasattr(value, "__array__") and isinstance(shape, tuple) and shape[:1] == (n_lanes,)


def _in_single(env: object, command: Command) -> Result:
    holder = _holder(env, command.name)
    if holder is None:
        return _missing(env, command.name)
    result = _attempt(command, functools.partial(_act, holder, command))
    # A getter that is repeated may need a finished episode, and must not end the run.
    if result.error and command.gave_results and not any(_opened(command.values)[0]):
        return Result() if only_reads(holder, command.name) else result
    return result


def _in_vector(env: object, command: Command) -> list[Result]:
    """The outermost layer that has the attribute, or methods for its lanes, decides."""
    n_lanes, name = n_lanes_of(env), command.name
    for layer in _layers(env):
        methods = [getattr(type(layer), each, None) for each in _METHODS]
        if all(methods):
            results = _in_lanes(layer, command, methods)
            is_own = isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and _has(layer, name)
            if not (is_own and isinstance(results[0].error, AttributeError)):
                return results
        # Each wrapper has `render` and the like, which it only passes on.
        if _has(layer, name) and not hasattr(VectorWrapper, name):
            break
    result = _in_whole(env, command, n_lanes)
    return [result._replace(is_of_all=True)] * n_lanes


def _in_lanes(env: Any, command: Command, methods: list[object]) -> list[Result]:
    """Gymnasium's own methods would make a missing attribute, or end a process at an error."""
    lanes = range(n_lanes_of(env))
    if methods == [getattr(SyncVectorEnv, each) for each in _METHODS]:
        return carry_out(command, env.envs)
    if methods == [getattr(AsyncVectorEnv, each) for each in _METHODS]:
        try:
            values = [Pickled(each.open(), "value") for each in command.values]
        except TypeError as error:
            return [Result(error=TypeError(f"is in a process of its own. {error}"))] * len(lanes)
        sent = dataclasses.replace(command, values=values, is_remote=True)
        parts = [[sent.for_lanes(lane, lane + 1)] for lane in lanes]
        results = cast(Sequence[Result], call_in_processes(env, _in_single, parts))
        return [Result._make(each) for each in results]
    try:
        return [_sent(each, command) for each in _by_own_methods(env, command, len(lanes))]
    except Exception as error:
        result = _raised(error, AttributeError if isinstance(error, AttributeError) else None)
        return [result._replace(is_of_all=True)] * len(lanes)


def _by_own_methods(env: Any, command: Command, n_lanes: int) -> Sequence[object]:
    name = command.name
    results: Sequence[object] = [None] * n_lanes
    if command.action == "get":
        results = env.get_attr(name)
    elif command.action == "call":
        args, kwargs = _opened(command.values)[0]
        results = env.call(name, *args, **kwargs)
    elif command.action == "set":
        _undos[id(env)] = functools.partial(env.set_attr, name, deep_copy([*env.get_attr(name)]))
        env.set_attr(name, _opened(command.values, n_lanes))
    elif command.action != "find":  # which cannot be told, since their get_attr may call a method
        _finish_setting(env, command)
    if len(results) != n_lanes:
        raise ValueError(f"Expected a result for each of {n_lanes} lanes, but got {results!r:.200}")
    return results


def _in_whole(env: object, command: Command, n_lanes: int) -> Result:
    """For an attribute that the vector env itself has, once for all its lanes."""
    holder = _holder(env, command.name)
    if holder is None or command.action != "set":
        return _in_single(env, command)
    try:
        value = _joined(getattr(holder, command.name, None), command.values, n_lanes)
    except Exception as error:
        return Result(error=ValueError(f"cannot take these values: {error}"))
    return _attempt(command, functools.partial(_set, holder, command.name, value))


def _joined(old: Any, values: Sequence[Packed], n_lanes: int) -> object:
    """The lanes' values, in the form that the attribute has."""
    if not has_rows(old, n_lanes):
        first, *others = _opened(values)
        if others and set(map(dumps, others)) != {dumps(first)}:
            raise ValueError("the vector env has one for all its lanes. Give a single value.")
        return first
    if isinstance(old, list):
        return _opened(values, n_lanes)
    shape = old.shape[1:] if len(values) > 1 else old.shape
    rows = [np.broadcast_to(columns.as_array(each), shape) for each in _opened(values)]
    new, dtype = np.array(rows).reshape(old.shape), tensors.numpy_dtype(old)
    keeps_dtype = dtype.kind == "f" or np.array_equal(new.astype(dtype), new)
    if tensors.is_tensor(old):
        new = tensors.upload(new, old.device)
        return new.to(old.dtype) if keeps_dtype else new
    return old.__array_namespace__().asarray(new, dtype=dtype if keeps_dtype else None)


def _act(holder: object, command: Command) -> object:
    if command.action == "get":
        return getattr(holder, command.name)
    if command.action == "call":
        (args, kwargs), value = _opened(command.values)[0], getattr(holder, command.name)
        return value(*args, **kwargs) if callable(value) or args or kwargs else value
    if command.action == "set":
        _set(holder, command.name, command.values[0].open())
    elif command.action != "find":
        _finish_setting(holder, command)
    return None


def _set(holder: object, name: str, value: object) -> None:
    with contextlib.suppress(Exception):  # a setter may well work where its getter raises
        old = getattr(holder, name)
        if isinstance(getattr(type(holder), name, None), property):  # it may write into `old`
            old = deep_copy(old)
        _undos[id(holder)] = functools.partial(setattr, holder, name, old)
    setattr(holder, name, value)


def _finish_setting(holder: object, command: Command) -> None:
    undo = _undos.pop(id(holder), None)
    if undo and command.action == "undo":
        undo()


def _opened(values: Sequence[Packed], n_lanes: int = 1) -> list[Any]:
    """Copies of them. A lone one gives one for each of `n_lanes`."""
    opened = [each.open() for each in values]
    if len(opened) > 1 or type(opened[0]) in _SCALARS:
        return opened * (n_lanes // len(opened) or 1)
    return opened + [values[0].open() for _ in range(n_lanes - 1)]


def _attempt(command: Command, act: Callable[[], object]) -> Result:
    try:
        return _sent(act(), command)
    except Exception as error:
        return _raised(error)


def _sent(value: object, command: Command) -> Result:
    if command.action == "get" and inspect.ismethod(value):
        return Result(why_no_value="is a method. Use call")
    if type(value) in _SCALARS:
        return Result(value)
    try:
        return Result(Pickled(value, "result") if command.is_remote else deep_copy(value))
    except Exception as error:
        return Result(why_no_value=f"gave what cannot be copied: {error.__cause__ or error}")


def _raised(error: Exception, kind: type[Exception] | None = None) -> Result:
    trace = "".join(traceback.format_exception(error))
    told = (kind or RuntimeError)(f"raised {type(error).__name__}: {error}\n\n{trace}")
    told.__cause__ = error  # which a pickle leaves out
    return Result(error=told)


def _missing(env: object, name: str) -> Result:
    names = ", ".join(type(layer).__name__ for layer in _layers(env))
    return Result(error=AttributeError(f"has no attribute {name!r}, in any of {names}"))


def _holder(env: object, name: str) -> object:
    """The outermost layer that has it. One that only passes lookups on would hide a new value."""
    layers = list(_layers(env))
    for layer in layers:
        if _has(layer, name):
            return layer
    for layer in reversed(layers):
        with contextlib.suppress(Exception):
            getattr(layer, name)
            return layer
    return None


def _has(layer: object, name: str) -> bool:
    """Without running a property or `__getattr__`, or asking for `__dict__`, which slows an env."""
    if any(name in vars(base) for base in type(layer).__mro__):
        return True
    try:
        object.__getattribute__(layer, name)
    except AttributeError:
        return False
    return True


def _layers(env: object) -> Iterator[object]:
    seen = set()
    while env is not None:
        seen.add(id(env))
        yield env
        inner = (getattr(env, link) for link in _LINKS if _has(env, link))
        env = next((each for each in inner if hasattr(each, "step") and id(each) not in seen), None)
