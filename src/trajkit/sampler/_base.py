"""What all samplers are, to their users."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Generic, cast

from typing_extensions import Self

from trajkit._engine.samples import Samples, SamplesT
from trajkit._state import State
from trajkit._util.arguments import check_count, check_size
from trajkit._util.interrupts import ctrl_c_put_off
from trajkit.data import EnvSpec
from trajkit.data._shared import common_spec
from trajkit.sampler._by_value import StatefulByValue
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._future import RequestFuture, as_in_this_thread
from trajkit.sampler._given_envs import check_policies_see_lanes
from trajkit.sampler._supervision.messages import Placement
from trajkit.sampler._supervision.scheduler import Scheduler
from trajkit.sampler._supervision.steering import Steering
from trajkit.sampler._supervision.supervisor import Supervisor
from trajkit.sampler._supervision.transport import Transport

_Requests = list[tuple[Future[Any], threading.Thread]]
_SECONDS_FOR_A_CALL_TO_END = 60
_opened: "weakref.WeakValueDictionary[int, Sampler[Samples]]" = weakref.WeakValueDictionary()


class NotSavableNowError(RuntimeError):
    """The sampler is closed, another process's, or in the middle of a call."""


class Sampler(StatefulByValue, Generic[SamplesT]):
    """The methods that every sampler has.

    Each sampling method first applies two updates, for which None means no change.

    - `agent_update` is a policy, which replaces the workers' copies, or parameters (a dict, tuple
      or array), which go to the copies' `set_param_values`. A list has one for each worker.
    - `env_update` is an env, a constructor, a Gymnasium id or an EnvUpdate. A list has one for each
      worker, and a list inside it has one for each of that worker's lanes.

    A pickled sampler keeps its latest policy and envs; pickling waits for a pending request. The
    unpickled sampler starts new episodes, with new random numbers. To continue bit for bit, use
    `trajkit.save_checkpoint`.
    """

    _STORED = (
        *("_factory", "_progress", "_max_restarts", "_on_device", "_allow_missing_final"),
        "_options",  # the transport's
    )
    _NOT_STORED = (
        *("_scheduler", "_finalizer", "_requests", "_latest", "_lock", "_pid"),
        "_lanes_per_worker",  # where one worker stands in for all
    )
    _latest: RequestFuture[SamplesT] | None
    _works_in_background = False

    def _start(
        self,
        worker_factory: WorkerFactory[SamplesT],
        agents: object,
        envs: object,
        *,
        progress: bool,
        allow_missing_final: bool,
        on_device: bool = False,
        max_restarts: int = 0,
        **options: object,
    ) -> None:
        if not isinstance(worker_factory, WorkerFactory):
            raise TypeError(f"worker_factory must be a WorkerFactory, but got {worker_factory!r}")
        self._factory, self._progress = worker_factory, progress
        self._max_restarts = check_count("max_restarts", max_restarts, 0)
        self._on_device, self._allow_missing_final = on_device, allow_missing_final
        self._options: State = options
        check_policies_see_lanes(agents, envs, is_here=not self._works_in_background)
        self._open()
        try:
            self._prepare(agents, envs)
            self._scheduler.supervisor.policy_version = 0
            self._scheduler.learn_capacities()
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_worker_factory(
        cls,
        worker_factory: WorkerFactory[SamplesT],
        agents: object,
        envs: object,
        **options: object,
    ) -> Self:
        """Make a sampler, as the constructor does. This is garage's name for it."""
        return cls(worker_factory, agents, envs, **options)  # type: ignore[call-arg]

    @property
    def total_env_steps(self) -> int:
        """The steps in all batches so far. It is passed to the policy's `set_total_steps`."""
        return self._scheduler.supervisor.total_steps

    @property
    def env_spec(self) -> Any:
        """The batches' EnvSpec: one for each agent in a game, and None for a custom Worker."""
        specs = [slot.capacity.spec for slot in self._scheduler.supervisor.slots]
        return common_spec(cast(list[EnvSpec], specs)) if type(specs[0]) is EnvSpec else specs[0]

    @property
    def pending(self) -> Future[SamplesT] | None:
        """The future of the latest `request`, until its `result()` is taken. Otherwise None.

        A checkpoint waits for this request, and saves its result.
        """
        return None if self._latest is None or self._latest.is_delivered else self._latest

    def obtain_samples(
        self, itr: int, num_samples: int, agent_update: object, env_update: object = None
    ) -> SamplesT:
        """A TrajectoryBatch of at least `num_samples` steps, all from this call's policy and envs.

        Every episode that the call starts is played to its end. With FragmentWorker, every worker
        instead does the same number of rollouts. `itr` is not used.
        """
        count = check_size("num_samples", num_samples)
        with self._turn():
            if count == 1 and env_update is None:
                self._begin_call()
                if (batch := self._scheduler.sample_alone(agent_update)) is not None:
                    return batch  # type: ignore[return-value]
            self._prepare(agent_update, env_update)
            return cast(SamplesT, self._scheduler.sample(count))

    def obtain_exact_trajectories(
        self, n_traj_per_worker: int, agent_update: object, env_update: object = None
    ) -> SamplesT:
        """Exactly `n_traj_per_worker` whole episodes from each worker, in worker order.

        A FragmentWorker drops its open episodes for this.
        """
        count = check_count("n_traj_per_worker", n_traj_per_worker)
        with self._turn():
            self._prepare(agent_update, env_update)
            return cast(SamplesT, self._scheduler.sample(count, is_exact=True))

    def request(
        self, num_samples: int, agent_update: object, env_update: object = None
    ) -> Future[SamplesT]:
        """Begin `obtain_samples`, and return a future whose `result()` is the batch.

        The updates are copied first, so the learner may go on changing them. Any other call raises
        RuntimeError until the future is done. LocalSampler and VecSampler finish the work here.
        """
        count = check_size("num_samples", num_samples)
        future: RequestFuture[SamplesT] = RequestFuture()
        future.set_running_or_notify_cancel()

        sample: Callable[[], Samples] = functools.partial(self._scheduler.sample, count)
        if self._works_in_background:
            sample = as_in_this_thread(sample)

        def work(caught: type[BaseException]) -> None:
            try:
                future.set_result(cast(SamplesT, sample()))
            except caught as error:
                future.set_exception(error)

        with self._turn():
            self._prepare(agent_update, env_update, self._works_in_background)
            if self._works_in_background:
                thread = threading.Thread(
                    target=work, args=[BaseException], name="trajkit-request", daemon=True
                )
                self._latest, self._requests[:] = future, [(future, thread)]
                thread.start()
            else:
                work(Exception)  # Ctrl-C reaches the caller, and leaves nothing pending
                self._latest = future
        return future

    def call(self, name: str, /, *args: object, **kwargs: object) -> list[Any]:
        """Call a method of each lane's env, through its wrappers, and give each lane's result.

        Episodes stay open, and arguments and results are copies. A pending request is waited for.
        A worker that replaces a lost one repeats the latest call of each name, after one reset.
        If that fails, it is an error, unless the method only reads.

        Raises:
            AttributeError: If any lane lacks it. None has then been called.
            WorkerError: If it raises, with the lane and the traceback. The other lanes are called.
            ValueError: For `reset`, `step` and `close`.
        """
        with self._steering(name) as steering:
            return steering.call(args, kwargs)

    def get_attr(self, name: str) -> list[Any]:
        """A copy of an attribute of each lane's env, or of the outermost wrapper that has it.

        A vector env's wrappers come first, then its own `get_attr`, `set_attr` and `call`. Without
        those, an attribute with a row for each lane is shared out, and any other is one value for
        all. A custom worker's lanes are its `envs`, its `env`, or the envs in its other attributes.
        """
        with self._steering(name, may_change=False) as steering:
            return steering.get()

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute that each lane's env, or one of its wrappers, has. Episodes stay open.

        `values` is a list with one for each lane; anything else, even a tuple, is for every lane.
        Each lane gets a copy, as do those of a worker that replaces a lost one. An error changes
        no lane. A value that would change `env_spec` is a ValueError.
        """
        with self._steering(name) as steering:
            steering.set(values)

    def shutdown_worker(self) -> None:
        """Stop the workers and close their envs. A pending request fails. Safe to call again."""
        self._finalizer()

    def close(self) -> None:
        """The same as `shutdown_worker`."""
        self.shutdown_worker()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown_worker()

    def __getstate__(self) -> State:
        if self._pid != os.getpid():  # a forked child may so make a sampler of its own
            return super().__getstate__()
        with self._lock:
            wait([future for future, _ in self._requests])
            return super().__getstate__()

    def _checkpointed(self, held: contextlib.ExitStack, reasons: list[str]) -> tuple[object, ...]:
        """As `__reduce__`, for a checkpoint. The sampler serves no other thread until `held` ends.

        Why some envs are not captured goes in `reasons`.
        """
        try:
            held.enter_context(self._turn())
        except RuntimeError as error:  # in a forked child
            raise NotSavableNowError(*error.args) from None
        wait([future for future, _ in self._requests])
        if not self._finalizer.alive:
            raise NotSavableNowError(f"This {type(self).__name__} is closed, and its envs with it")
        if self._scheduler.is_sampling:
            raise NotSavableNowError(
                f"This {type(self).__name__} is in the middle of a call. From a signal handler, "
                "set a flag, and save when the call has returned."
            )
        self._scheduler.supervisor.transport.begin_call(in_background=False)
        state = {**super()._to_state(), **self._scheduler.state(reasons), "pending": self.pending}
        return self._reduced(state)

    def _to_state(self) -> State:
        return {**super()._to_state(), **self._scheduler.state(None), "pending": None}

    def _finish_loading(self, state: State) -> None:
        self._open()
        self._scheduler.load(state)
        self._latest = state["pending"]

    def _open(self) -> None:
        """Get ready for workers, and to close them when garbage collected, or at exit."""
        factory = self._hosted_factory()
        placement = Placement(
            factory._takes_any_kind,
            self._factory.n_workers // factory.n_workers,
            self._on_device,
            self._allow_missing_final,
        )
        supervisor = Supervisor(factory, placement, self._max_restarts, self._make_transport)
        self._scheduler = Scheduler(supervisor, self._progress)
        self._requests: _Requests = []
        self._latest = None
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._finalizer = weakref.finalize(
            self, _close, supervisor.transport, self._requests, self._lock, self._pid
        )
        _opened[id(self)] = self

    def _hosted_factory(self) -> WorkerFactory[Samples]:
        """That of the workers that are made, one of which may stand in for all the user's."""
        return self._factory

    def _make_transport(self, supervisor: Supervisor) -> Transport:
        raise NotImplementedError

    def _for_workers(
        self, agents: object, envs: object
    ) -> tuple[list[object] | None, list[object] | None]:
        """Each update as a list with one entry for each worker, or None."""
        messages = self._factory.prepare_worker_messages
        return (
            None if agents is None else messages(agents),
            None if envs is None else messages(list(envs) if type(envs) is tuple else envs),
        )

    def _turn(self) -> "threading.RLock":
        """Held during a call, so that the calls of several threads take turns."""
        if self._pid != os.getpid():
            if self._works_in_background:
                raise RuntimeError(
                    f"This {type(self).__name__} and its workers belong to the process that this "
                    "one was forked from. Make a sampler of its own here."
                )
            self._pid, self._lock = os.getpid(), threading.RLock()
        return self._lock

    @contextlib.contextmanager
    def _steering(self, name: str, may_change: bool = True) -> Iterator[Steering]:
        with self._turn():
            wait([future for future, _ in self._requests])
            if self._scheduler.is_sampling:
                raise RuntimeError("The envs are in the middle of a batch. Wait until it returns.")
            with ctrl_c_put_off():  # which would cost the workers, and their open episodes
                latest = self._latest
                self._prepare(None, None)
                self._latest = latest
                yield self._scheduler.steer(name, may_change)

    def _prepare(self, agents: object, envs: object, in_background: bool = False) -> None:
        self._begin_call()
        self._scheduler.supervisor.transport.begin_call(in_background)
        self._scheduler.prepare(*self._for_workers(agents, envs))

    def _begin_call(self) -> None:
        if not self._finalizer.alive:
            raise RuntimeError(f"This {type(self).__name__} is closed")
        if self._requests and not self._requests[0][0].done():
            raise RuntimeError("A request is pending. Wait for its result() first.")
        self._latest = None


def is_any_open() -> bool:
    """Whether this process has a sampler that has not been closed."""
    return any(each._finalizer.alive for each in list(_opened.values()))


def supervisor_of(sampler: Sampler[Samples]) -> Supervisor:
    """For a caller that deals jobs of its own."""
    return sampler._scheduler.supervisor


def _close(transport: Transport, requests: _Requests, lock: "threading.RLock", pid: int) -> None:
    if os.getpid() != pid:  # a fork's copy: the workers are its parent's
        return
    transport.interrupt()
    for future, thread in requests:
        if not future.done() and thread is not threading.current_thread():
            with contextlib.suppress(RuntimeError):  # it never started
                thread.join()
    # Another thread's call, which ends soon if its workers are in other processes.
    is_free = lock.acquire(timeout=_SECONDS_FOR_A_CALL_TO_END)
    try:
        transport.close()
    finally:
        if is_free:
            lock.release()
