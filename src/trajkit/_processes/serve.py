"""The main function of a child process."""

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import os
import pickle
import pkgutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from trajkit._live.script import mark_as_worker
from trajkit._processes import channel
from trajkit._processes.channel import Channel, Message
from trajkit._processes.child import STACK_SIGNAL

_SECONDS_BETWEEN_REPORTS = 0.1
_BYTES_WORTH_RETURNING = 2**24


class Handler(Protocol):
    """What a child process is for. Its class is called with the child's number."""

    def answer(self, request: Message, report: Callable[[int], None]) -> Message:
        """Carry out one request. `report` tells the parent how far it has come."""

    def close(self) -> None:
        """The parent has closed the channel."""


def main(
    socket_fd: int, parent_pipe_fd: int, stack_fd: int, handler_name: str, number: int
) -> None:
    """Answer requests, in order, until the parent closes the socket."""
    _die_with_parent(parent_pipe_fd)
    os.set_inheritable(stack_fd, False)
    stack_signal = getattr(signal, STACK_SIGNAL)
    faulthandler.register(stack_signal, stack_fd)
    # So it goes to the thread that watches the parent, and cuts short no sleep in an env.
    signal.pthread_sigmask(signal.SIG_BLOCK, [stack_signal])
    connection = socket.socket(fileno=socket_fd)
    connection.set_inheritable(False)
    parent = Channel(connection)
    mark_as_worker()
    handler: Handler = pkgutil.resolve_name(handler_name)(number)
    # Scanning the modules for garbage, during imports and at exit, is a quarter of a short life.
    # Nothing of the user's has arrived yet, so all of that is collected as usual.
    gc.freeze()
    gc.enable()
    last_report = 0.0

    def report(progress: int) -> None:
        nonlocal last_report
        if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
            last_report = time.monotonic()
            parent.send(Message(pickle.dumps(progress), kind=channel.PROGRESS))

    def answer(request: Message | None) -> int:
        """Returns the size of the reply's buffers, which are free by then."""
        nonlocal last_report
        assert request is not None, "the socket blocks"
        if request.kind == channel.SETUP:
            request.load().install()
            return 0
        for fd in request.fds:
            os.set_inheritable(fd, False)
        last_report = time.monotonic()
        reply = handler.answer(request, report)
        for fd in request.fds:
            os.close(fd)
        sys.stdout.flush()
        parent.send(reply)
        return sum(map(len, reply.buffers))

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if answer(parent.receive()) > _BYTES_WORTH_RETURNING:
                _return_free_memory()
    handler.close()


def _return_free_memory() -> None:
    """glibc would keep what a large batch took, just when the parent needs as much again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _die_with_parent(pipe: int) -> None:
    """Kill this process and its children when the pipe, which only the parent holds, closes."""
    os.set_inheritable(pipe, False)
    if hasattr(fcntl, "F_SETSIG"):
        # On Linux the kernel does it, so it works even while an env holds the interpreter's lock.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(pipe, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
