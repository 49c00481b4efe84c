"""RaySampler."""

import contextlib
import math
import time
import warnings
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from trajkit._engine.protocol import Packed, Report
from trajkit._engine.samples import SamplesT
from trajkit._live.script import mark_as_worker
from trajkit._processes.channel import Message
from trajkit._processes.parent_setup import ParentSetup
from trajkit._processes.pool import POLL_SECONDS, SECONDS_TO_EXIT, hang_message, seems_hung
from trajkit._util.arguments import check_seconds
from trajkit._util.extras import require
from trajkit.sampler._base import Sampler
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._ray_cluster import check_room, current_job, join_ray, leave_ray, with_threads
from trajkit.sampler._supervision.batch_memory import BatchMemory
from trajkit.sampler._supervision.messages import Lost, Order, Reply, WorkerError
from trajkit.sampler._supervision.remote import Remote, RemoteHost, load_reply, timeout_reason
from trajkit.sampler._supervision.supervisor import Supervisor
from trajkit.sampler._supervision.transport import Transport, steps_in

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

_SECONDS_TO_PLACE = 60.0
_Pickle = tuple[bytes, list[np.ndarray]]  # with the large arrays that it leaves out


class RaySampler(Sampler[SamplesT]):
    """Runs each worker as a Ray actor. Needs the extra `ray`, and trajkit on every node.

    It uses the Ray that this program has initialised, or connects to the one at RAY_ADDRESS, and
    never starts one. A sampler that was loaded does so at its first call. It gives the same
    batches as LocalSampler, and treats errors and lost workers as MultiprocessingSampler does.

    Args:
        worker_factory: Makes the workers.
        agents: A policy, or a list with one for each worker. Its tensors arrive on the CPU.
        envs: As for `env_update`.
        actor_options: As for an actor's `options`. Each worker reserves one CPU by default.
            Math libraries get a thread for each CPU that it reserves, and at least one.
        timeout: The seconds that a worker may take over one job before it is replaced. A new
            worker gets 60 more seconds to start.
        max_restarts: How many times a worker may be replaced in one call, before WorkerError.
        placement_timeout: The seconds to wait for an actor to start, as on an autoscaler. By
            default, too small a cluster is an error at once, and a busy one after 60 seconds.
        progress: Show a progress bar in each call.
        allow_missing_final: As for LocalSampler.
    """

    _works_in_background = True

    def __init__(
        self,
        worker_factory: WorkerFactory[SamplesT],
        agents: object,
        envs: object,
        *,
        actor_options: Mapping[str, object] | None = None,
        timeout: float | None = None,
        max_restarts: int = 3,
        placement_timeout: float | None = None,
        progress: bool = False,
        allow_missing_final: bool = False,
    ) -> None:
        self._start(
            worker_factory,
            agents,
            envs,
            progress=progress,
            max_restarts=max_restarts,
            allow_missing_final=allow_missing_final,
            timeout=timeout,
            actor_options=dict(actor_options or {}),
            placement_timeout=check_seconds("placement_timeout", placement_timeout),
        )

    def _make_transport(self, supervisor: Supervisor) -> Transport:
        return Actors(self._factory.n_workers, **self._options)

    def _prepare(self, agents: object, envs: object, in_background: bool = False) -> None:
        if self._finalizer.alive:
            cast(Actors, self._scheduler.supervisor.transport).connect()
        super()._prepare(agents, envs, in_background)


class TrajkitWorker:
    """The actor."""

    def __init__(self, worker_number: int) -> None:
        mark_as_worker()
        self._host = RemoteHost(worker_number)

    def install(self, setup: ParentSetup) -> None:
        setup.install()

    def execute(self, order: Order, n_envs: int, *updates: Packed) -> _Pickle:
        order = order._replace(envs=updates[:n_envs], agents=updates[n_envs:])
        message = self._host.dump(self._host.execute(order, None, None))
        return bytes(message.data), [np.frombuffer(buffer, np.uint8) for buffer in message.buffers]

    def close(self) -> None:
        self._host.close()


# Yields each object to wait for and its deadline, and is sent that object's value.
_Exchange = Generator[tuple["ObjectRef", float], _Pickle, Reply]


class Actors(Remote, Transport):
    """An actor for each slot."""

    def __init__(
        self,
        n_workers: int,
        timeout: float | None,
        actor_options: dict[str, Any],
        placement_timeout: float | None,
    ) -> None:
        super().__init__(timeout)
        self._actors: dict[int, ActorHandle] = {}
        self._suspended = self._longest_job = 0.0
        self._installed: dict[int, ParentSetup] = {}
        self._n_workers, self._placement_timeout = n_workers, placement_timeout
        self._placement_seconds = placement_timeout or _SECONDS_TO_PLACE
        self._options = {"num_cpus": 1, **actor_options}
        self._job: tuple[str, str] | None = None

    def connect(self) -> None:
        """Join Ray, if that is still to do."""
        if self._job is not None:
            return
        self._ray = ray = require("ray", "ray")
        join_ray(ray)
        try:
            # An actor that Ray restarted would have no worker in it.
            options = {**with_threads(self._options), "max_restarts": 0}
            self._class = ray.remote(TrajkitWorker).options(**options)
            if self._placement_timeout is None:
                check_room(ray, self._n_workers, self._options)
            self._job = current_job(ray)
        except BaseException:
            leave_ray(ray)
            raise

    def run(
        self, orders: dict[int, Order], report: Report | None, memory: BatchMemory | None
    ) -> dict[int, Reply | Lost]:
        if not orders:  # as for a checkpoint of a sampler that has not connected
            return {}
        ray = self._ray
        self._check_open()
        self._stop([slot for slot, order in orders.items() if order.create is not None])
        stored: dict[int, ObjectRef] = {}
        exchanges = {slot: self._exchange(slot, order, stored) for slot, order in orders.items()}
        replies: dict[int, Reply | Lost] = {}
        is_setup = any(order.create is not None for order in orders.values())
        usual = 0 if is_setup else self._longest_job
        try:
            waiting = {slot: next(each) for slot, each in exchanges.items()}
            start, has_warned = self._now(), self._timeout < math.inf
            while waiting:
                references = [reference for reference, _ in waiting.values()]
                left = min(deadline for _, deadline in waiting.values()) - self._now()
                seconds = max(0.0, min(left, POLL_SECONDS))
                before = time.monotonic()
                ready = set(ray.wait(references, num_returns=len(references), timeout=seconds)[0])
                self._suspended += max(0, time.monotonic() - before - 4 * POLL_SECONDS)
                self._check_open()
                for slot, (reference, deadline) in list(waiting.items()):
                    try:
                        if reference in ready:
                            waiting[slot] = exchanges[slot].send(ray.get(reference))
                        elif self._now() > deadline:
                            exchanges[slot].throw(TimeoutError)
                    except StopIteration as stop:
                        replies[slot] = stop.value
                    except ray.exceptions.RayTaskError as error:
                        raise WorkerError(f"Worker {slot} failed: {error}") from None
                    except (TimeoutError, ray.exceptions.RayError) as error:
                        self._kill(slot)
                        is_late = isinstance(error, TimeoutError)
                        replies[slot] = Lost(
                            timeout_reason(self._timeout) if is_late else _cause(error)
                        )
                waiting = {slot: wait for slot, wait in waiting.items() if slot not in replies}
                if report is not None:
                    report(steps_in(replies.values()))
                if left < math.inf and not has_warned:  # only placement has a deadline then
                    start = self._now()
                seconds = self._now() - start
                if waiting and not has_warned and seems_hung(seconds, usual):
                    has_warned, hint = True, " `ray stack` shows where it is."
                    warnings.warn(hang_message(min(waiting), seconds) + hint, RuntimeWarning, 1)
            if not is_setup:
                self._longest_job = max(self._longest_job, self._now() - start)
        except BaseException:
            for slot in orders.keys() - replies.keys():
                self._kill(slot)
            raise
        return {slot: replies[slot] for slot in orders}

    def stop_workers(self) -> None:
        self._stop(list(self._actors))

    def close(self) -> None:
        try:
            self.stop_workers()
        finally:
            if self._job is not None:
                leave_ray(self._ray)

    def _now(self) -> float:
        """A clock that stands still while this process is suspended, as by Ctrl-Z."""
        return time.monotonic() - self._suspended

    def _has_ray(self) -> bool:
        return current_job(self._ray) == self._job

    def _check_open(self) -> None:
        super()._check_open()
        if not self._has_ray():
            raise RuntimeError(
                "Ray was shut down, and this sampler's workers with it. Make a new sampler."
            )

    def _exchange(self, slot: int, order: Order, stored: dict[int, "ObjectRef"]) -> _Exchange:
        def store(value: object) -> "ObjectRef":
            """Each object goes into the object store once, however many workers get it."""
            if id(value) not in stored:
                stored[id(value)] = self._ray.put(value)
            return stored[id(value)]

        if order.create is not None:
            self._actors[slot] = self._class.remote(slot)
        actor, capacity = self._actors[slot], None
        if self._installed.get(slot) is not self._setup:
            self._installed[slot] = self._setup
            try:
                yield (
                    actor.install.remote(store(self._setup)),
                    self._now() + self._placement_seconds,
                )
            except TimeoutError:
                if order.create is None:
                    raise
                raise WorkerError(
                    f"Ray did not place worker {slot}, with {self._options}, in "
                    f"{self._placement_seconds:g} seconds. The cluster has "
                    f"{self._ray.available_resources()} free. Ask for less, or raise "
                    "placement_timeout."
                ) from None
        for message, seconds in self._phases(order):
            updates = map(store, [*message.envs, *message.agents])
            bare = message._replace(envs=(), agents=())
            reference = actor.execute.remote(bare, len(message.envs), *updates)
            data, buffers = yield reference, self._now() + seconds
            # Copies, because the arrays lie in the object store, which ends with Ray.
            reply = load_reply(Message(data, [buffer.copy() for buffer in buffers]))
            capacity = reply.capacity or capacity
            if reply.error is not None:
                break
        return reply._replace(capacity=capacity)

    def _stop(self, slots: list[int]) -> None:
        leaving = [self._actors[slot] for slot in slots if slot in self._actors]
        try:
            if leaving and self._has_ray():
                with contextlib.suppress(Exception):  # the cluster may be gone
                    closing = [actor.close.remote() for actor in leaving]
                    self._ray.wait(closing, num_returns=len(closing), timeout=SECONDS_TO_EXIT)
        finally:
            for slot in slots:
                self._kill(slot)

    def _kill(self, slot: int) -> None:
        self._installed.pop(slot, None)
        actor = self._actors.pop(slot, None)
        if actor is not None and self._has_ray():
            with contextlib.suppress(Exception):
                self._ray.kill(actor)


def _cause(error: Exception) -> str:
    return f"was lost ({type(error).__name__}: {str(error).strip().splitlines()[-1]:.300})"
