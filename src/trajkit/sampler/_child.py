"""The main function of a worker's process."""

import contextlib
import ctypes
import fcntl
import os
import pickle
import signal
import socket
import sys
import threading
import time
from typing import Any

from trajkit.sampler import _channel as channel
from trajkit.sampler._host import Host
from trajkit.sampler._pickling import dump_reply

_SECONDS_BETWEEN_REPORTS = 0.1
_BYTES_WORTH_RETURNING = 2**24


def main(socket_fd: int, lifeline_fd: int, worker_number: int) -> None:
    """Answer orders until the parent closes the socket."""
    _die_with_parent(lifeline_fd)
    connection = socket.socket(fileno=socket_fd)
    connection.set_inheritable(False)
    last_report = 0.0

    def report(steps: int) -> None:
        nonlocal last_report
        if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
            last_report = time.monotonic()
            channel.finish(channel.send(connection, pickle.dumps(steps), []))

    def answer(data: memoryview, buffers: list[Any]) -> int:
        surroundings, order, wants_reports = pickle.loads(data, buffers=buffers)
        if surroundings is not None:
            surroundings.install()
        reply = host.execute(order, report if wants_reports else None)
        sys.stdout.flush()
        pickled, arrays = dump_reply(reply, worker_number)
        channel.finish(channel.send(connection, pickled, arrays))
        return sum(map(len, arrays))

    host = Host()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if answer(*channel.finish(channel.receive(connection))) > _BYTES_WORTH_RETURNING:
                _return_free_memory()
    host.close()


def _return_free_memory() -> None:
    """glibc would keep what a large batch took, just when the parent needs as much again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _die_with_parent(lifeline: int) -> None:
    """Kill this process and its children when the pipe, which only the parent holds, closes."""
    os.set_inheritable(lifeline, False)
    if hasattr(fcntl, "F_SETSIG"):
        # On Linux the kernel does it, so it works even while an env holds the interpreter's lock.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
