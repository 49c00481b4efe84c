"""Sending messages to CentralSampler's processes, and waiting for their answers."""

import pickle
import weakref
from collections.abc import Collection
from typing import Any

from trajkit._live import dumps_apart
from trajkit._processes.channel import Message
from trajkit._processes.pool import ProcessPool, Request
from trajkit.sampler._remote_envs.env_process import EnvProcess
from trajkit.sampler._supervision.messages import WorkerError
from trajkit.sampler._supervision.remote import SECONDS_TO_START, Remote, timeout_reason
from trajkit.sampler._supervision.supervisor import Supervisor


class WorkerLostError(Exception):
    """A worker did not answer. It has been warned of, and is yet to be replaced."""


class Requests(Remote):
    """The pool of processes. The supervisor is told of each one that is lost."""

    def __init__(self, supervisor: Supervisor, timeout: float | None) -> None:
        super().__init__(timeout)
        self.supervisor: Supervisor = weakref.proxy(supervisor)  # which holds this
        self.pool = ProcessPool(EnvProcess, 1, timeout_reason(self._timeout))

    def send(self, number: int, call: object) -> Request:
        """Begin a tick's message."""
        return self.pool.send(number, Message(pickle.dumps(call, 5)), self._timeout, self._setup)

    def send_setup(
        self, number: int, call: object, is_slow: bool, fds: Collection[int] = ()
    ) -> Request:
        """Begin any other. One that `is_slow` gets the time that a new process has to start."""
        seconds = self._timeout + SECONDS_TO_START * is_slow
        message = Message(*dumps_apart(call), fds=list(fds))
        return self.pool.send(number, message, seconds, self._setup, is_setup=True)

    def wait(self, requests: Collection[Request]) -> list[Any]:
        """The answers, with None for a worker that was lost. Raises the first of their errors."""
        try:
            self.pool.wait(requests, self._check_open)
        finally:
            self._count_losses()
        answers = list(map(_answer_to, requests))
        for answer in answers:
            if isinstance(answer, WorkerError):
                raise answer
        return answers

    def wait_for_all(self, requests: Collection[Request]) -> list[Any]:
        """As `wait`, but a loss raises WorkerLostError."""
        answers = self.wait(requests)
        if any(request.reply is None for request in requests):
            raise WorkerLostError
        return answers

    def find_lost(self) -> None:
        """Warn of the workers that have ended since they were last heard from."""
        self.pool.find_ended()
        self._count_losses()

    def kill(self) -> None:
        """End all the processes at once."""
        self.pool.losses.clear()
        for number in range(self.supervisor.placement.n_merged):
            self.pool.kill(number)

    def _count_losses(self) -> None:
        while self.pool.losses:
            self.supervisor.count_loss(*self.pool.losses.popleft(), give_up=self.kill)


def _answer_to(request: Request) -> object:
    if request.reply is None:
        return None
    try:
        return request.reply.load()
    except Exception as error:
        return WorkerError(f"Cannot unpickle a worker's results: {error!r}")
