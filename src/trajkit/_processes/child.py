"""One child process, as the parent holds it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref

# A new interpreter, not a fork, so that it needs no __main__ guard and inherits no locks or CUDA.
# `main` enables the garbage collector again once its imports are done.
_BOOT = (
    "import gc, json, sys; gc.disable(); sys.path[:], *arguments = json.loads(sys.argv.pop()); "
    "from trajkit._processes.serve import main; main(*arguments)"
)
_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# Room for a typical message, so that its sender need not wait for its reader.
_SOCKET_BYTES = 2**20
STACK_SIGNAL = "SIGWINCH"  # harmless before it has a handler, and unused without a terminal
_SECONDS_FOR_A_STACK = 0.3
_alive: "weakref.WeakSet[Child]" = weakref.WeakSet()


def thread_settings(n_threads: int) -> dict[str, str]:
    """The environment variables that hold math libraries to so many threads."""
    return dict.fromkeys(_THREAD_SETTINGS, str(n_threads))


class StackFile:
    """Where the children of a pool write their stacks, when one is asked to."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - until `close`
        self.fd, self.close = self._file.fileno(), self._file.close

    def take(self) -> str:
        """What has been written since the last time."""
        self._file.seek(0)
        text = self._file.read()
        self._file.truncate(0)
        self._file.seek(0)
        return text.decode(errors="replace")


class Child:
    """A child in a process group of its own, so that Ctrl-C reaches only the parent.

    Args:
        handler: The importable class that answers requests in the child. It is given `number`.
        number: The child's place in its pool.
        n_threads: For the math libraries.
        stacks: The pool's.
    """

    def __init__(self, handler: type, number: int, n_threads: int, stacks: StackFile) -> None:
        self._stacks = stacks
        self.connection, theirs = socket.socketpair()
        self.connection.setblocking(False)
        for end in self.connection, theirs:
            with contextlib.suppress(OSError):  # the system may allow less
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        read_end, write_end = os.pipe()
        self._parent_pipe = open(write_end, "wb", buffering=0)  # noqa: SIM115 - open as long as the child is wanted
        _alive.add(self)
        paths = [path for path in sys.path if isinstance(path, str)]
        handler_name = f"{handler.__module__}:{handler.__qualname__}"
        try:
            self._popen = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOT,
                    json.dumps([paths, theirs.fileno(), read_end, stacks.fd, handler_name, number]),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), read_end, stacks.fd),
                start_new_session=True,
                env={**os.environ, **thread_settings(n_threads)},
            )
        except BaseException:
            self.disconnect()
            raise
        finally:
            theirs.close()
            os.close(read_end)

    def has_ended(self) -> bool:
        return self._popen.poll() is not None

    def stack(self) -> str:
        """Where its threads are, even in C code that holds the interpreter's lock."""
        os.kill(self._popen.pid, getattr(signal, STACK_SIGNAL))
        time.sleep(_SECONDS_FOR_A_STACK)
        return self._stacks.take()

    def ask_to_exit(self) -> None:
        """Ask it to close what it holds and exit."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def kill(self, grace_seconds: float = 0) -> str:
        """Wait so long for it to exit, then kill it and its children. Returns how it ended."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(max(grace_seconds, 0))
        finally:
            # While any member of the group lives, the system gives its id to no other process.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self.disconnect()
        status = self._popen.wait()
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"

    def disconnect(self) -> None:
        self.connection.close()
        self._parent_pipe.close()


def _disconnect_all() -> None:
    """A fork of the parent, such as a DataLoader's, must not keep the workers alive."""
    for child in _alive:
        child.disconnect()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disconnect_all)
