"""The futures that `request` gives."""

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


def reduce_future(future: Future[T]) -> tuple[object, ...]:
    """For a checkpoint: wait for any future, and have it load as a finished one."""
    return restore, (RequestFuture._KIND,), _stored(future)


def _stored(future: Future[T]) -> State:
    error = future.exception()
    result = None if error else Future.result(future)
    is_delivered = getattr(future, "is_delivered", False)
    return {KEY: (VERSION, {"result": result, "error": error, "is_delivered": is_delivered})}
