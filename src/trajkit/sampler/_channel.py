"""Messages over a socket, with large arrays sent from and received into their own memory.

Sending and receiving are generators that pause whenever the socket would block, so that the parent
can serve many workers at once, and give up on one that stalls in mid-message.
"""

import socket
import struct
from collections.abc import Generator
from typing import Any

import numpy as np

# A message is its pickle's size and its number of buffers; their sizes; the pickle; the buffers.
_HEADER = struct.Struct("<QQ")


def send(
    connection: socket.socket, data: bytes, buffers: list[memoryview]
) -> Generator[None, None, None]:
    """Send a pickle and its buffers. Raises ConnectionError if the other end is gone."""
    sizes = struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
    pieces = [memoryview(_HEADER.pack(len(data), len(buffers)) + sizes + data), *buffers]
    for piece in pieces:
        while piece:
            try:
                piece = piece[connection.send(piece, getattr(socket, "MSG_NOSIGNAL", 0)) :]
            except BlockingIOError:
                yield


def receive(connection: socket.socket) -> Generator[None, None, tuple[memoryview, list[Any]]]:
    """A pickle and its buffers. Raises EOFError or ConnectionError if the other end is gone."""
    size, count = _HEADER.unpack((yield from _fill(connection, bytearray(_HEADER.size))))
    body = yield from _fill(connection, bytearray(8 * count + size))
    buffers = []
    for length in struct.unpack_from(f"<{count}Q", body):
        buffers.append((yield from _fill(connection, np.empty(length, np.uint8))))
    return memoryview(body)[8 * count :], buffers


def finish(steps: Generator[None, None, Any]) -> Any:
    """Run `send` or `receive` to its end, on a blocking socket."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def _fill(connection: socket.socket, buffer: Any) -> Generator[None, None, Any]:
    view = memoryview(buffer)
    while view:
        try:
            count = connection.recv_into(view)
        except BlockingIOError:
            yield
            continue
        if not count:
            raise EOFError
        view = view[count:]
    return buffer
