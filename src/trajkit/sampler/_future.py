"""The futures that `request` gives, and the threads that fulfil them."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from trajkit._state import KEY, VERSION, State, Stateful, restore

T = TypeVar("T")


class RequestFuture(Future[T], Stateful):
    """Knows whether its result was taken, so that a checkpoint neither loses nor repeats it."""

    _KIND = "future"
    is_delivered = False

    def result(self, timeout: float | None = None) -> T:
        try:
            return super().result(timeout)
        finally:
            self.is_delivered = self.done()

    def __getstate__(self) -> State:
        return _stored(self)

    def _from_state(self, state: State) -> None:
        Future.__init__(self)
        if state["error"] is None:
            self.set_result(state["result"])
        else:
            self.set_exception(state["error"])
        self.is_delivered = state["is_delivered"]


def as_in_this_thread(work: Callable[[], T]) -> Callable[[], T]:
    """For another thread: `work` with this thread's settings.

    Those are context variables, and torch's device, stream, autocast and gradient modes.
    """
    settings = _torch_settings() if "torch" in sys.modules else []

    def run() -> T:
        with contextlib.ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting())
            return work()

    return functools.partial(contextvars.copy_context().run, run)


def _torch_settings() -> list[Callable[[], contextlib.AbstractContextManager[object]]]:
    """Each is made in the thread that enters it, since it notes what to restore."""
    torch = sys.modules["torch"]
    calls = [
        (torch.inference_mode, torch.is_inference_mode_enabled()),
        (torch.set_grad_enabled, torch.is_grad_enabled()),
    ]
    if (device := torch.get_default_device()).type != "cpu":
        calls.append((torch.device, device))
    if torch.cuda.is_initialized():
        stream = torch.cuda.current_stream()
        calls += [(torch.cuda.device, stream.device), (torch.cuda.stream, stream)]
    settings: list[Callable[[], contextlib.AbstractContextManager[object]]]
    settings = [functools.partial(setting, value) for setting, value in calls]
    for kind in filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps", "xpu")):
        if torch.is_autocast_enabled(kind):
            settings.append(functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind)))
    return settings


def reduce_future(future: Future[T]) -> tuple[object, ...]:
    """For a checkpoint: wait for any future, and have it load as a finished one."""
    return restore, (RequestFuture._KIND,), _stored(future)


def _stored(future: Future[T]) -> State:
    error = future.exception()
    result = None if error else Future.result(future)
    is_delivered = getattr(future, "is_delivered", False)
    return {KEY: (VERSION, {"result": result, "error": error, "is_delivered": is_delivered})}
