"""Messages over a socket, with large arrays sent from and received into their own memory.

Sending and receiving are generators that pause whenever the socket would block, so that the parent
can serve many workers at once, and give up on one that stalls in mid-message.
"""

import pickle
import socket
import struct
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

CALL, PROGRESS, SETUP = range(3)
"""A message is a request or its reply; a child's report before its reply; or a ParentSetup."""

MAX_FDS = 250
"""The most descriptors in a message. Linux allows 253."""

# The kind, the pickle's size and the number of buffers. Their sizes, the pickle and they follow.
_HEADER = struct.Struct("<BQQ")
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Message(NamedTuple):
    """A pickle, and the memory of the large arrays that it leaves out.

    The receiver gets its own copies of the descriptors in `fds`, and must close them.
    """

    data: bytes | memoryview
    buffers: Sequence[memoryview | np.ndarray] = ()
    kind: int = CALL
    fds: Sequence[int] = ()

    def load(self) -> Any:
        """The value. Its large arrays live in `buffers`."""
        return pickle.loads(self.data, buffers=self.buffers)


def send(connection: socket.socket, message: Message) -> Generator[None, None, None]:
    """Raises ConnectionError if the other end is gone."""
    data, buffers, kind, fds = message
    sizes = struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
    start = memoryview(_HEADER.pack(kind, len(data), len(buffers)) + sizes + data)
    for piece in (start, *buffers):
        rest = piece.data if isinstance(piece, np.ndarray) else piece
        while rest:
            try:
                if fds:
                    count, fds = socket.send_fds(connection, [rest], fds, _NO_SIGNAL), ()
                else:
                    count = connection.send(rest, _NO_SIGNAL)
                rest = rest[count:]
            except BlockingIOError:
                yield


def receive(connection: socket.socket) -> Generator[None, None, Message]:
    """Raises EOFError or ConnectionError if the other end is gone."""
    header = memoryview(bytearray(_HEADER.size))
    fds: list[int] = []
    if connection.getblocking():  # a child's end, the only one that descriptors are sent to
        first, fds, _, _ = socket.recv_fds(connection, _HEADER.size, MAX_FDS)
        header[: len(first)] = first
        yield from _fill(connection, header[len(first) :])
    else:
        yield from _fill(connection, header)
    kind, size, count = _HEADER.unpack(header)
    yield from _fill(connection, body := memoryview(bytearray(8 * count + size)))
    buffers = [np.empty(length, np.uint8) for length in struct.unpack_from(f"<{count}Q", body)]
    for buffer in buffers:
        yield from _fill(connection, buffer.data)
    return Message(body[8 * count :], buffers, kind, fds)


def finish(steps: Generator[None, None, T]) -> T:
    """Run `send` or `receive` to its end, on a blocking socket."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def _fill(connection: socket.socket, view: memoryview) -> Generator[None, None, None]:
    while view:
        try:
            count = connection.recv_into(view)
        except BlockingIOError:
            yield
            continue
        if not count:
            raise EOFError
        view = view[count:]
