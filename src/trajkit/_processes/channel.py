"""Messages over a socket, with large arrays sent from and received into their own memory.

On a socket that does not block, sending and receiving stop wherever they must and go on at the next
call. So the parent can serve many children at once, and give up on one that stalls in mid-message.
"""

import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

CALL, PROGRESS, SETUP = range(3)
"""A message is a request or its reply; a child's report before its reply; or a ParentSetup."""

MAX_FDS = 250
"""The most descriptors in a message. Linux allows 253."""

# The kind, the pickle's size, and the numbers of buffers and descriptors. Then come the buffers'
# sizes, the pickle, the buffers, and one byte that carries the descriptors.
_HEADER = struct.Struct("<BQQB")
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Message(NamedTuple):
    """A pickle, and the memory of the large arrays that it leaves out.

    A child gets its own copies of the descriptors in `fds`, and must close them.
    """

    data: bytes | memoryview
    buffers: Sequence[memoryview | np.ndarray] = ()
    kind: int = CALL
    fds: Sequence[int] = ()

    def load(self) -> Any:
        """The value. Its large arrays live in `buffers`."""
        return pickle.loads(self.data, buffers=self.buffers)


class Channel:
    """One end of a socket.

    Attributes:
        unsent: What the socket has not taken yet: bytes, or descriptors.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.unsent: deque[bytes | memoryview | list[int]] = deque()
        self._header = memoryview(bytearray(_HEADER.size))
        self._body: memoryview | None = None  # once the header has come
        self._buffers: list[np.ndarray] | None = None  # once the body has
        self._unfilled = [self._header]  # last first

    def send(self, message: Message) -> None:
        """Queue it, and `flush`."""
        data, buffers, kind, fds = message
        start = _HEADER.pack(kind, len(data), len(buffers), len(fds))
        if buffers:
            start += struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
            views = [each.data if isinstance(each, np.ndarray) else each for each in buffers]
            self.unsent += start + data, *views
        else:
            self.unsent.append(start + data)
        if fds:
            self.unsent.append(list(fds))
        self.flush()

    def flush(self) -> None:
        """Send as much as the socket takes. Raises ConnectionError if the other end is gone."""
        unsent = self.unsent
        try:
            while unsent:
                piece = unsent[0]
                if isinstance(piece, list):
                    socket.send_fds(self.connection, [b"\0"], piece, _NO_SIGNAL)
                elif (count := self.connection.send(piece, _NO_SIGNAL)) < len(piece):
                    unsent[0] = memoryview(piece)[count:]
                    continue
                unsent.popleft()
        except BlockingIOError:
            pass

    def receive(self) -> Message | None:
        """The next message, or None if it has not come whole.

        Raises EOFError or ConnectionError if the other end is gone.
        """
        if not self._fill():
            return None
        kind, size, n_buffers, n_fds = _HEADER.unpack(self._header)
        if self._body is None:
            self._body = memoryview(bytearray(8 * n_buffers + size))
            self._unfilled = [self._body]
            if not self._fill():
                return None
        if n_buffers and self._buffers is None:
            sizes = struct.unpack_from(f"<{n_buffers}Q", self._body)
            self._buffers = [np.empty(length, np.uint8) for length in sizes]
            self._unfilled = [buffer.data for buffer in reversed(self._buffers) if buffer.size]
            if not self._fill():
                return None
        # Only children are sent descriptors, and their end blocks.
        fds = socket.recv_fds(self.connection, 1, n_fds)[1] if n_fds else ()
        message = Message(self._body[8 * n_buffers :], self._buffers or (), kind, fds)
        self._body, self._buffers, self._unfilled = None, None, [self._header]
        return message

    def _fill(self) -> bool:
        unfilled = self._unfilled
        try:
            while unfilled:
                count = self.connection.recv_into(unfilled[-1])
                if count == len(unfilled[-1]):
                    unfilled.pop()
                elif count:
                    unfilled[-1] = unfilled[-1][count:]
                else:
                    raise EOFError
        except BlockingIOError:
            return False
        return True
