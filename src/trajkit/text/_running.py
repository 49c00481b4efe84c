"""Running a coroutine from plain code, so that Ctrl-C ends it soon and cleanly."""

import asyncio
import contextlib
import contextvars
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Run:
    """The first Ctrl-C cancels the task, and is raised only in a plain call of the user's."""

    def __init__(self) -> None:
        self.task: asyncio.Task[object] | None = None
        self.is_pressed = self.is_in_plain_call = False

    def run(self, work: Coroutine[object, object, T]) -> T:
        async def main() -> T:
            _current.set(self)
            self.task = asyncio.current_task()
            if self.is_pressed:
                self.cancel()
            return await work

        try:
            return asyncio.run(main())
        finally:
            if self.is_pressed:
                raise KeyboardInterrupt from None

    def cancel(self) -> None:
        self.is_pressed = True
        if self.task is not None:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                self.task.get_loop().call_soon_threadsafe(self.task.cancel)

    def on_ctrl_c(self, number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.cancel()
        if self.is_in_plain_call:
            raise KeyboardInterrupt


_current: contextvars.ContextVar[_Run] = contextvars.ContextVar("trajkit.text")


def run_to_end(work: Coroutine[object, object, T]) -> T:
    """`asyncio.run`, which also works where an event loop is running, as in a notebook."""
    run = _Run()
    if asyncio._get_running_loop() is not None:
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(contextvars.copy_context().run, lambda: run.run(work)).result()
            except KeyboardInterrupt:
                run.cancel()
                raise
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return run.run(work)
    try:
        signal.signal(signal.SIGINT, run.on_ctrl_c)
        return run.run(work)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def interruptible(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function that may block. Ctrl-C ends it, and after Ctrl-C it does not begin."""
    run = _current.get(None) or _Run()
    try:
        run.is_in_plain_call = True
        if run.is_pressed:
            raise KeyboardInterrupt
        return function(*args, **kwargs)
    finally:
        run.is_in_plain_call = False
