"""CentralSampler's processes as the parent sees them: updating, seeding and replacing them."""

import contextlib
import dataclasses
import itertools
import math
import pickle
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajkit._live import dumps_apart
from trajkit._processes.channel import Message
from trajkit._processes.parent_setup import ParentSetup
from trajkit._processes.pool import ProcessPool, Request
from trajkit._processes.shared_memory import SharedMemory
from trajkit._util.seeds import ENVS, GLOBALS, RESTART, derived_seed, seed_sequence
from trajkit.data import EnvSpec
from trajkit.data._shared import common_spec
from trajkit.sampler._central.env_process import (
    Create,
    EnvLayout,
    EnvProcess,
    FormGroups,
    Mailboxes,
    Save,
    SavedEnvs,
    Seed,
    UpdateEnvs,
    mailbox_sizes,
    mailboxes_in,
)
from trajkit.sampler._lanes import Options, draw_seeds
from trajkit.sampler._scheduling.journal import Update, extended
from trajkit.sampler._scheduling.messages import WorkerError
from trajkit.sampler._scheduling.remote import SECONDS_TO_START, timeout_reason
from trajkit.sampler._scheduling.scheduler import warn_of_loss


class Settings(NamedTuple):
    """The sampler's, as far as its processes need them."""

    n_workers: int
    overlap: bool
    timeout: float | None
    max_restarts: int


class WorkerLostError(Exception):
    """A worker did not answer. It has been warned of, and is yet to be replaced."""


@dataclasses.dataclass
class EnvWorker:
    """One worker's place.

    Attributes:
        incarnation: Counts the processes that have been started here.
        journal: The env updates that would bring a new process to where this one is.
        group_sizes: How many of its lanes each group has. Group 0 has the first ones.
        mailboxes: For each group.
        saved: Its envs, at the latest checkpoint.
    """

    incarnation: int = 0
    journal: list[Update] = dataclasses.field(default_factory=list)
    group_sizes: tuple[int, ...] = ()
    mailboxes: list[Mailboxes] = dataclasses.field(default_factory=list)
    saved: SavedEnvs | None = None


class EnvWorkers:
    """The processes. They outlast the calls, and are stopped with the runner that started them.

    Attributes:
        workers: By number.
        layouts: Each worker's, after the first update.
        spec: That of all together.
        setup: For the processes to install, before their next message.
        is_interrupted: Set by another thread, to make a wait raise.
    """

    spec: EnvSpec

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.setup: ParentSetup | None = None
        self.is_interrupted = False
        self._timeout = settings.timeout or math.inf
        self._pool = ProcessPool(EnvProcess, 1, timeout_reason(self._timeout))
        self._losses: Counter[int] = Counter()

    def begin_call(self) -> None:
        """`max_restarts` counts from here."""
        self._losses.clear()

    def configure(self, seed: int | None, limit: int | None, n_envs: int, options: Options) -> None:
        """Start again with no envs. Seeds are drawn as one worker with all the lanes would."""
        self.stop()
        self.workers = [EnvWorker() for _ in range(self.settings.n_workers)]
        self.layouts: list[EnvLayout] = []
        self._seed, self._create = seed, Create(limit, n_envs, options, seed=0)
        self._rng = np.random.default_rng(seed_sequence(seed, 0, ENVS))

    def update(self, updates: Sequence[Update | None]) -> None:
        """Apply an update in each worker, and form the groups anew."""
        self.find_lost()
        for worker, update in zip(self.workers, updates):
            if update is not None:
                worker.journal = extended(worker.journal, update)
            elif not worker.journal:
                raise ValueError("A lane has no env, after the update None")
        seeds: list[int] = []
        while True:
            try:
                self.layouts = self._load(range(len(self.workers)), updates)
                self.spec = common_spec([layout.spec for layout in self.layouts])
                starts = self.first_lanes()
                seeds = seeds or draw_seeds(self._rng, starts[-1])
                self._form_groups(
                    {n: seeds[a:b] for n, (a, b) in enumerate(itertools.pairwise(starts))}
                )
                return
            except WorkerLostError:  # the others have had theirs
                updates = [None] * len(updates)

    def replace_lost(self) -> None:
        """Start a process in each place that has none, on random streams of its own."""
        while lost := [number for number in range(len(self.workers)) if number not in self._pool]:
            try:
                seeds = {}
                for number, layout in zip(lost, self._load(lost, [None] * len(self.workers))):
                    if len(layout.limits) != len(self.layouts[number].limits):
                        self._pool.stop(lost)
                        raise WorkerError(f"The new envs of worker {number} have other lanes")
                    seeds[number] = self._new_seeds(number)
                self._form_groups(seeds)
            except BaseException as error:
                self._pool.stop(lost)  # none is left half made
                if not isinstance(error, WorkerLostError):
                    raise

    def find_lost(self) -> None:
        """Warn of the workers that have ended since they were last heard from."""
        self._pool.find_ended()
        self._count_losses()

    def save(self) -> list[str]:
        """Fetch the envs, so that pickling this object keeps them. Returns why some are not."""
        self.find_lost()
        alive = [number for number in range(len(self.workers)) if number in self._pool]
        message = Message(pickle.dumps(Save()))
        seconds = self._timeout + SECONDS_TO_START
        requests = [self._pool.send(n, message, seconds, is_setup=True) for n in alive]
        answers = dict(zip(alive, self.wait(requests)))
        reasons: list[str] = []
        for number, worker in enumerate(self.workers):
            worker.saved = answers.get(number)
            reasons += worker.saved.reasons if worker.saved else []
        return reasons

    def resume(self) -> None:
        """Start processes from what `save` fetched. The others are made anew when needed."""
        saved = {
            n: own for n, worker in enumerate(self.workers) if (own := worker.saved) and own.pickled
        }
        self._pool.start(saved)
        for number in saved:  # for the seed of torch's generator, if an env imports torch later
            self._send_create(number)
        with contextlib.suppress(WorkerLostError):
            self._share_memory(saved, self._timeout + SECONDS_TO_START)
            unasked = [n for n in saved if self.layouts[n].has_false_records is None]
            for number, layout in zip(unasked, self._load(unasked, [None] * len(self.workers))):
                self.layouts[number] = layout
        for number, own in saved.items():
            if own.reasons and number in self._pool:  # new envs, in the wrappers of the old
                self.workers[number].incarnation += 1
                seeds = self._new_seeds(number)
                for group, size in enumerate(self.workers[number].group_sizes):
                    if size:
                        self.send(number, Seed(group, seeds[:size]))
                        seeds = seeds[size:]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("_pool", "setup")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        EnvWorkers.__init__(self, state["settings"])
        vars(self).update(state)

    def first_lanes(self) -> list[int]:
        """Each worker's, and then the number of lanes."""
        return list(itertools.accumulate([len(each.limits) for each in self.layouts], initial=0))

    def is_alive(self, number: int) -> bool:
        """As far as is known."""
        return number in self._pool

    def send(self, number: int, call: object) -> Request:
        """Begin a tick's message."""
        return self._pool.send(number, Message(pickle.dumps(call, 5)), self._timeout, self.setup)

    def wait(self, requests: Collection[Request]) -> list[Any]:
        """The answers, with None for a worker that was lost. Raises the first of their errors."""
        try:
            self._pool.wait(requests, self._check_open)
        finally:
            self._count_losses()
        answers = [self._answer_to(request) for request in requests]
        for answer in answers:
            if isinstance(answer, WorkerError):
                raise answer
        return answers

    def stop(self) -> None:
        """Ask the processes to close their envs and exit."""
        self._pool.stop()

    def kill(self) -> None:
        """End them at once."""
        for number in range(self.settings.n_workers):
            self._pool.kill(number)

    def _load(self, numbers: Sequence[int], updates: Sequence[Update | None]) -> list[EnvLayout]:
        """Send `updates`, or to a worker that must be started, its whole journal."""
        new = [number for number in numbers if number not in self._pool]
        self._pool.start(new)
        requests = []
        for number in numbers:
            worker, update = self.workers[number], updates[number]
            own, seconds = [update] if update else [], self._timeout
            if number in new:
                own, seconds = worker.journal, seconds + SECONDS_TO_START
                worker.incarnation += 1
                self._send_create(number)
            message = Message(*dumps_apart(UpdateEnvs([each.packed for each in own])))
            requests.append(self._pool.send(number, message, seconds, self.setup, is_setup=True))
        return self._wait_for_all(requests)

    def _send_create(self, number: int) -> None:
        seed = derived_seed(self._seed, number, GLOBALS, self.workers[number].incarnation)
        create = Message(*dumps_apart(self._create._replace(seed=seed)))
        seconds = self._timeout + SECONDS_TO_START
        self._pool.send(number, create, seconds, self.setup, is_setup=True)

    def _new_seeds(self, number: int) -> list[int]:
        key = number, RESTART, self.workers[number].incarnation
        rng = np.random.default_rng(seed_sequence(self._seed, *key))
        return draw_seeds(rng, len(self.layouts[number].limits))

    def _form_groups(self, seeds: Mapping[int, list[int]]) -> None:
        calls = {}
        for number, own in seeds.items():
            sizes = _group_sizes(number, self.layouts[number], self.settings.overlap)
            self.workers[number].group_sizes, calls[number] = sizes, FormGroups(sizes, own)
        self._share_memory(calls, self._timeout)

    def _share_memory(self, calls: Mapping[int, object], seconds: float) -> None:
        """Make new mailboxes for these workers, and send each its call with their memory."""
        requests, blocks = [], []
        for number, call in calls.items():
            worker, spec = self.workers[number], self.layouts[number].spec
            blocks.append(memory := SharedMemory(sum(mailbox_sizes(spec, worker.group_sizes))))
            worker.mailboxes = mailboxes_in(memory.array, spec, worker.group_sizes)
            message = Message(pickle.dumps(call), fds=[memory.fd])
            request = self._pool.send(number, message, seconds, self.setup, is_setup=True)
            requests.append(request)
        try:
            self._wait_for_all(requests)
        finally:
            for memory in blocks:
                memory.close()

    def _wait_for_all(self, requests: Collection[Request]) -> list[Any]:
        answers = self.wait(requests)
        if any(request.reply is None for request in requests):
            raise WorkerLostError
        return answers

    def _answer_to(self, request: Request) -> object:
        if request.reply is None:
            return None
        try:
            return request.reply.load()
        except Exception as error:
            return WorkerError(f"Cannot unpickle a worker's results: {error!r}")

    def _count_losses(self) -> None:
        while self._pool.losses:
            number, reason = self._pool.losses.popleft()
            self._losses[number] += 1
            try:
                warn_of_loss(number, reason, self._losses[number], self.settings.max_restarts)
            except WorkerError:
                self._pool.losses.clear()
                self.kill()
                raise

    def _check_open(self) -> None:
        if self.is_interrupted:
            raise RuntimeError("The sampler was closed before the request was done")


def _group_sizes(worker_number: int, layout: EnvLayout, overlap: bool) -> tuple[int, ...]:
    count = len(layout.limits)
    if not overlap:
        return (count,)
    if layout.is_vector_env or count == 1:
        return (0, count) if worker_number % 2 else (count, 0)
    return count - count // 2, count // 2
