"""Numbered child processes, which are sent requests and waited for together."""

import dataclasses
import math
import select
import time
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable

from trajkit._live import dumps_apart
from trajkit._processes import channel
from trajkit._processes.channel import Channel, Message
from trajkit._processes.child import Child, StackFile
from trajkit._processes.parent_setup import ParentSetup

SECONDS_TO_EXIT = 3.0
"""How long children have to close their envs."""
POLL_SECONDS = 0.25
"""Poll interval for detecting dead children, and a sampler that was closed."""
_SECONDS_TO_WARN, _SECONDS_TO_WARN_AT_FIRST, _TIMES_THE_USUAL = 10.0, 30.0, 20


@dataclasses.dataclass(slots=True, eq=False)
class Request:
    """One message to a child, and what came of it.

    Attributes:
        number: The child's.
        seconds_left: How much longer the parent will wait, once the earlier requests are answered.
        is_setup: Whether it starts a child or makes envs, and so says nothing of the usual time.
        silence: The seconds of waiting since the child was last heard from.
        has_warned: Whether that silence has been warned of.
        progress: What the child last reported.
        reply: Its answer, when that has come whole.
        loss: In place of a reply: how the child ended, as in "exited with status 1".
    """

    number: int
    seconds_left: float
    is_setup: bool = False
    silence: float = 0
    has_warned: bool = False
    progress: int = 0
    reply: Message | None = None
    loss: str | None = None

    @property
    def is_done(self) -> bool:
        return self.reply is not None or self.loss is not None


class _Link:
    """A child, the channel to it, and the requests that it has yet to answer."""

    def __init__(self, child: Child) -> None:
        self.child = child
        self.channel = Channel(child.connection)
        self.fd = child.connection.fileno()
        self.setup: ParentSetup | None = None
        self.unanswered: deque[Request] = deque()

    def write(self, message: Message | None = None) -> None:
        """Send as much as the socket takes, of earlier messages and this one."""
        try:
            if message is None:
                self.channel.flush()
            else:
                self.channel.send(message)
        except ConnectionError:  # `read` finds that too, after any reply that came before
            self.channel.unsent.clear()

    def read(self) -> None:
        """Receive what has come, up to one reply. Raises as `Channel.receive` does."""
        while (message := self.channel.receive()) is not None:
            if message.kind != channel.PROGRESS:
                self.unanswered.popleft().reply = message
                return
            self.unanswered[0].progress = message.load()


class ProcessPool:
    """Each child answers its requests in order. One that is lost fails all that it has.

    Args:
        handler: The importable class that answers, in each child. See `serve.Handler`.
        n_threads: For each child's math libraries.
        timeout_reason: What to say of a child that was killed for taking too long.

    Attributes:
        losses: The latest children that were lost, not stopped, and how. For the owner to take.
    """

    def __init__(self, handler: type, n_threads: int, timeout_reason: str) -> None:
        self.losses: deque[tuple[int, str]] = deque(maxlen=1024)
        self._timeout_reason = timeout_reason
        self._handler = handler
        self._longest_silence = 0.0
        self._stacks: StackFile | None = None
        self._n_threads = n_threads
        self._links: dict[int, _Link] = {}

    def __contains__(self, number: int) -> bool:
        """Whether that child has been started, and is not known to have ended."""
        return number in self._links

    def __len__(self) -> int:
        return len(self._links)

    def find_ended(self) -> None:
        """Look for children that have ended while nothing was asked of them."""
        for number in [number for number, link in self._links.items() if link.child.has_ended()]:
            self._lose(number)

    def start(self, numbers: Collection[int]) -> None:
        """Start these children, in place of any that have their numbers."""
        self.stop(numbers)
        for number in numbers:
            self._stacks = self._stacks or StackFile()
            self._links[number] = _Link(Child(self._handler, number, self._n_threads, self._stacks))

    def send(
        self,
        number: int,
        message: Message,
        seconds: float,
        setup: ParentSetup,
        is_setup: bool = False,
    ) -> Request:
        """Begin to send, without waiting. The child installs `setup` first, if it is new to it."""
        link, request = self._links[number], Request(number, seconds, is_setup)
        link.unanswered.append(request)
        if setup is not link.setup:
            link.setup = setup
            link.write(Message(*dumps_apart(setup), kind=channel.SETUP))
        link.write(message)
        return request

    def wait(self, requests: Collection[Request], on_wake: Callable[[], None]) -> None:
        """Sleep until all are done. `on_wake` is called at each poll, and may raise."""
        while numbers := [request.number for request in requests if not request.is_done]:
            self.poll(set(numbers), wake_for=numbers[-1])
            on_wake()

    def poll(self, numbers: Collection[int], wake_for: int | None = None) -> None:
        """Sleep until one of these children can be read or written, or for one poll interval.

        With `wake_for`, only that child's reply ends the sleep. Each wake-up takes a core from a
        child, so one for several replies is quicker.
        """
        links = {number: self._links[number] for number in numbers}
        seconds = min(POLL_SECONDS, *[link.unanswered[0].seconds_left for link in links.values()])
        start, poller, others = time.monotonic(), select.poll(), []
        for number, link in links.items():
            if link.channel.unsent:
                poller.register(link.fd, select.POLLIN | select.POLLOUT)
            elif wake_for is None or number == wake_for:
                poller.register(link.fd, select.POLLIN)
            else:
                others.append(link.fd)
        is_quiet = not (events := poller.poll(1000 * max(seconds, 0)))
        if others:
            for fd in others:
                poller.register(fd, select.POLLIN)
            events = poller.poll(0)
        # Any longer, and this process was suspended, perhaps while the children waited for it.
        waited, ready = min(time.monotonic() - start, POLL_SECONDS), dict(events)
        for number, link in links.items():
            request = link.unanswered[0]
            request.seconds_left -= waited
            request.silence += waited
            if link.fd in ready:
                self._transfer(number)
                if not request.is_setup:
                    self._longest_silence = max(self._longest_silence, request.silence)
                request.silence = 0
            elif is_quiet and link.child.has_ended():  # a child of its own holds the socket
                self._transfer(number)
                if not request.is_done:
                    self._lose(number)
            elif is_quiet and request.seconds_left == math.inf:
                self._warn_if_hung(request, link.child)
            if request.seconds_left <= 0 and not request.is_done:
                self._lose(number, reason=self._timeout_reason)

    def kill(self, number: int, grace_seconds: float = 0, reason: str | None = None) -> str:
        """End a child and its own children. Returns `reason`, or else how it ended."""
        if (link := self._links.pop(number, None)) is None:
            return "was stopped"
        ending = link.child.kill(grace_seconds)
        for request in link.unanswered:
            request.loss = reason or ending
        if not self._links and self._stacks is not None:
            self._stacks.close()
            self._stacks = None
        return reason or ending

    def stop(self, numbers: Iterable[int] | None = None) -> None:
        """Ask these children, or all, to exit, and kill those that do not."""
        leaving = [n for n in list(self._links if numbers is None else numbers) if n in self]
        for number in leaving:
            self._links[number].child.ask_to_exit()
        deadline = time.monotonic() + SECONDS_TO_EXIT
        try:
            for number in leaving:
                self.kill(number, deadline - time.monotonic())
        finally:
            for number in leaving:
                self.kill(number)

    def _warn_if_hung(self, request: Request, child: Child) -> None:
        usual = 0 if request.is_setup else self._longest_silence
        if seems_hung(request.silence, usual) and not request.has_warned:
            request.has_warned = True
            stack = child.stack() or "(It does not say: it may be stopped.)"
            warnings.warn(
                f"{hang_message(request.number, request.silence)} It is here:\n{stack}",
                RuntimeWarning,
                stacklevel=1,
            )

    def _transfer(self, number: int) -> None:
        link = self._links[number]
        try:
            if link.channel.unsent:
                link.write()
            link.read()
        except (EOFError, ConnectionError):
            self._lose(number, grace_seconds=1)  # time to exit, so that its own status is reported

    def _lose(self, number: int, grace_seconds: float = 0, reason: str | None = None) -> None:
        self.losses.append((number, self.kill(number, grace_seconds, reason)))


def seems_hung(seconds: float, usual: float) -> bool:
    """Whether a silence of so long is worth a warning. `usual` is the longest so far, or 0."""
    if not usual:
        return seconds > _SECONDS_TO_WARN_AT_FIRST
    return seconds > max(_SECONDS_TO_WARN, _TIMES_THE_USUAL * usual)


def hang_message(number: int, seconds: float) -> str:
    """What to say of a worker that is far slower than usual."""
    return (
        f"Worker {number} has not answered for {seconds:.0f} seconds, and may hang. The sampler "
        "waits for it; with timeout=, it would replace it."
    )
