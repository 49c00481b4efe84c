"""Calling an env, plain or async, with its own global generators, and checking what it gives."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from typing import Any, Protocol, TypeVar

from trajkit._util.global_generators import GlobalStreams
from trajkit.data._shared import Info, snapshot_info

T = TypeVar("T")


class TextEnv(Protocol):
    """Gymnasium's `reset` and `step`, and optionally `close`. Each may be async."""

    def reset(self, *, seed: int) -> object: ...

    def step(self, action: str, /) -> object: ...


def call(
    streams: GlobalStreams, function: Callable[..., object], *args: object, **kwargs: object
) -> Awaitable[Any]:
    """The function's result, awaited if it must be. Whenever it runs, `streams` are in use."""

    async def result() -> object:
        value = function(*args, **kwargs)
        return await value if inspect.isawaitable(value) else value

    return _WithStreams(streams, result())


class _WithStreams(Coroutine[Any, Any, T], Generator[Any, Any, T]):
    """A coroutine that has the generators from each await to the next, as do tasks it starts."""

    def __init__(self, streams: GlobalStreams, inner: Coroutine[Any, Any, T]) -> None:
        self._streams, self._inner = streams, inner

    def send(self, value: object) -> object:
        return self._resume(self._inner.send, value)

    def throw(self, *error: object) -> object:  # type: ignore[override]
        return self._resume(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, Any, T]:
        return self

    def __getattr__(self, name: str) -> object:  # asyncio and anyio read `cr_frame` and the like
        return getattr(self._inner, name)

    def _resume(self, method: Callable[..., object], *args: object) -> object:
        loop = asyncio.get_running_loop()
        factory: Any = loop.get_task_factory()

        def start(
            loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
        ) -> asyncio.Task[Any]:
            child: Any = _WithStreams(self._streams, coroutine)
            if factory is None:
                return asyncio.Task(child, loop=loop, **options)
            return factory(loop, child, **options)

        try:
            loop.set_task_factory(start)
            return self._streams.run(method, *args)
        finally:
            loop.set_task_factory(factory)


def read_reset(result: object) -> tuple[str, Info]:
    observation, info = _unpack(result, "observation", "info")
    return check_text("An observation", observation), _read_info(info)


def read_step(result: object) -> tuple[str | None, float, bool, bool, Info]:
    """An ending's observation may be None."""
    observation, reward, terminated, truncated, info = _unpack(
        result, "observation", "reward", "terminated", "truncated", "info"
    )
    is_number = hasattr(reward, "__float__") and not getattr(reward, "ndim", 0)
    if not is_number or not math.isfinite(reward):
        raise ValueError(f"A reward must be a finite number, but got {reward!r:.80}")
    if observation is not None or not (terminated or truncated):
        observation = check_text("An observation", observation)
    return observation, float(reward), bool(terminated), bool(truncated), _read_info(info)


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a str, but got {value!r:.80}. Turn it into text.")
    return str.__str__(value)  # files hold no subclass


def _unpack(result: object, *names: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise ValueError(f"Expected ({', '.join(names)}), as in Gymnasium, but got {result!r:.200}")
    return tuple(result)


def _read_info(info: object) -> Info:
    if not isinstance(info, Mapping):
        raise ValueError(f"An info must be a dict, but got {info!r:.80}. Give {{}} for none.")
    return snapshot_info(info)
