"""The futures that `request` gives."""

from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class RequestFuture(Future[T]):
    """Knows whether its result was taken, so that a checkpoint neither loses nor repeats it."""

    is_delivered = False

    def result(self, timeout: float | None = None) -> T:
        try:
            return super().result(timeout)
        finally:
            self.is_delivered = self.done()


def outcome_of(future: Future[T]) -> tuple[T | None, BaseException | None, bool]:
    """Wait for it, and return the arguments of `finished_future`."""
    error = future.exception()
    result = None if error else Future.result(future)
    return result, error, getattr(future, "is_delivered", False)


def finished_future(result: T, error: BaseException | None, is_delivered: bool) -> Future[T]:
    """Checkpoints name this function."""
    future: RequestFuture[T] = RequestFuture()
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
    future.is_delivered = is_delivered
    return future
