"""What all samplers are, to their users."""

import contextlib
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, Generic, cast

from typing_extensions import Self

from trajkit._live import dumps
from trajkit._util.arguments import check_count, check_size
from trajkit.data import EnvSpec
from trajkit.data._shared import common_spec
from trajkit.sampler._batches import Samples, SamplesT
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._lanes import Options
from trajkit.sampler._requests import RequestFuture
from trajkit.sampler._runner import Report
from trajkit.sampler._scheduling.messages import Job
from trajkit.sampler._scheduling.scheduler import Scheduler
from trajkit.sampler._scheduling.slots import Checkpoint
from trajkit.sampler._scheduling.transport import Transport

_Requests = list[tuple[Future[Any], threading.Thread]]
_NOT_PICKLED = ("_scheduler", "_finalizer", "_requests", "_latest", "_is_serving", "_lock", "_pid")
_SECONDS_FOR_A_CALL_TO_END = 60


class Sampler(Generic[SamplesT]):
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

    _works_in_background = False
    _worker_options = Options()
    _is_serving = False
    _latest: RequestFuture[SamplesT] | None = None

    def _start(
        self,
        worker_factory: WorkerFactory[SamplesT],
        agents: object,
        envs: object,
        *,
        progress: bool,
        max_restarts: int = 0,
        **options: object,
    ) -> None:
        if not isinstance(worker_factory, WorkerFactory):
            raise TypeError(f"worker_factory must be a WorkerFactory, but got {worker_factory!r}")
        self._factory = worker_factory
        self._progress = progress
        self._options: dict[str, Any] = options
        self._scheduler = self._make_scheduler(check_count("max_restarts", max_restarts, 0))
        self._close_when_dropped()
        try:
            self._prepare(agents, envs)
            self._scheduler.policy_version = 0
            self._scheduler.refresh_layouts()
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
        return self._scheduler.total_steps

    @property
    def env_spec(self) -> Any:
        """The batches' EnvSpec: one for each agent in a game, and None for a custom Worker."""
        specs = [slot.layout.spec for slot in self._scheduler.slots]
        return common_spec(cast(list[EnvSpec], specs)) if type(specs[0]) is EnvSpec else specs[0]

    @property
    def pending(self) -> Future[SamplesT] | None:
        """The future of the latest `request`, until its `result()` is taken. Otherwise None.

        A checkpoint waits for this request, and saves its result.
        """
        return self._undelivered()

    def obtain_samples(
        self, itr: int, num_samples: int, agent_update: object, env_update: object = None
    ) -> SamplesT:
        """A TrajectoryBatch of at least `num_samples` steps, all from this call's policy and envs.

        Every episode that the call starts is played to its end. With FragmentWorker, every worker
        instead does the same number of rollouts. `itr` is not used.
        """
        count = check_size("num_samples", num_samples)
        with self._turn():
            self._prepare(agent_update, env_update)
            return self._serve(self._scheduler.samples, count, count)

    def obtain_exact_trajectories(
        self, n_traj_per_worker: int, agent_update: object, env_update: object = None
    ) -> SamplesT:
        """Exactly `n_traj_per_worker` whole episodes from each worker, in worker order.

        A FragmentWorker drops its open episodes for this.
        """
        count = check_count("n_traj_per_worker", n_traj_per_worker)
        with self._turn():
            self._prepare(agent_update, env_update)
            return self._serve(self._scheduler.exactly, count, None)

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

        def work() -> None:
            try:
                future.set_result(self._serve(self._scheduler.samples, count, count))
            except Exception as error:
                future.set_exception(error)

        with self._turn():
            self._prepare(agent_update, env_update, self._works_in_background)
            self._latest = future
            if self._works_in_background:
                thread = threading.Thread(target=work, name="trajkit-request", daemon=True)
                self._requests[:] = [(future, thread)]
                thread.start()
            else:
                work()
        return future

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

    def __getstate__(self) -> dict[str, bytes]:
        # A forked child may pickle its parent's sampler, and so make one of its own.
        with self._lock if self._pid == os.getpid() else contextlib.nullcontext():
            if self._pid == os.getpid():
                wait([future for future, _ in self._requests])
            kept = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
            # Through cloudpickle, so that plain pickle copes with lambdas too.
            return {"sampler": dumps((kept, self._scheduler.saved()))}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        kept, saved = pickle.loads(state["sampler"])
        vars(self).update(kept)
        self._scheduler = self._make_scheduler(saved["max_restarts"])
        self._scheduler.restore(saved)
        self._close_when_dropped()

    def _undelivered(self) -> Future[SamplesT] | None:
        return None if self._latest is None or self._latest.is_delivered else self._latest

    def _make_transport(self) -> Transport:
        raise NotImplementedError

    def _make_scheduler(self, max_restarts: int) -> Scheduler:
        return Scheduler(self._factory, self._make_transport(), max_restarts, self._worker_options)

    def _for_workers(
        self, agents: object, envs: object
    ) -> tuple[list[object] | None, list[object] | None]:
        """Each update as a list with one entry for each worker, or None."""
        messages = self._factory.prepare_worker_messages
        return (
            None if agents is None else messages(agents),
            None if envs is None else messages(list(envs) if type(envs) is tuple else envs),
        )

    def _close_when_dropped(self) -> None:
        """Close when garbage collected, or at exit."""
        self._requests: _Requests = []
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._finalizer = weakref.finalize(
            self, _close, self._scheduler.transport, self._requests, self._lock, self._pid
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

    def _prepare(self, agents: object, envs: object, in_background: bool = False) -> None:
        if not self._finalizer.alive:
            raise RuntimeError(f"This {type(self).__name__} is closed")
        if self._requests and not self._requests[0][0].done():
            raise RuntimeError("A request is pending. Wait for its result() first.")
        self._latest = None
        self._scheduler.transport.begin_call(in_background)
        self._scheduler.prepare(*self._for_workers(agents, envs))

    def _serve(
        self, work: Callable[[int, Report | None], Samples], count: int, total: int | None
    ) -> SamplesT:
        self._is_serving = True
        try:
            if not self._progress:
                return cast(SamplesT, work(count, None))
            return cast(SamplesT, _with_progress_bar(work, count, total))
        finally:
            self._is_serving = False


def _with_progress_bar(
    work: Callable[[int, Report | None], Samples], count: int, total: int | None
) -> Samples:
    from tqdm.auto import tqdm

    with tqdm(total=total, desc="Sampling", unit="step", leave=False) as bar:

        def report(steps: int) -> None:
            bar.update(max(0, min(steps, total or steps) - bar.n))

        return work(count, report)


class NotSavableNowError(RuntimeError):
    """The sampler is closed, or in the middle of a call."""


def reduce_exactly(
    sampler: Sampler[Samples], held: contextlib.ExitStack, reasons: list[str]
) -> tuple[object, ...]:
    """As `__reduce__`, for a checkpoint. The sampler serves no other thread until `held` ends.

    Why some envs are not captured goes in `reasons`.
    """
    held.enter_context(sampler._turn())
    wait([future for future, _ in sampler._requests])
    if not sampler._finalizer.alive:
        raise NotSavableNowError(f"This {type(sampler).__name__} is closed, and its envs with it")
    if sampler._is_serving:
        raise NotSavableNowError(
            f"This {type(sampler).__name__} is in the middle of a call. From a signal handler, set "
            "a flag, and save when the call has returned."
        )
    sampler._scheduler.transport.begin_call(in_background=False)
    kept = {name: value for name, value in vars(sampler).items() if name not in _NOT_PICKLED}
    state = {**kept, "_latest": sampler._undelivered()}, sampler._scheduler.checkpoint(reasons)
    return object.__new__, (type(sampler),), state, None, None, _resume


def _resume(sampler: Sampler[Samples], state: tuple[dict[str, object], Checkpoint]) -> None:
    """Checkpoints name this function."""
    attributes, checkpoint = state
    vars(sampler).update(attributes)
    sampler._scheduler = sampler._make_scheduler(checkpoint.max_restarts)
    sampler._scheduler.resume(checkpoint)
    sampler._close_when_dropped()


def run_jobs(sampler: Sampler[SamplesT], jobs: Mapping[int, Job]) -> list[SamplesT]:
    """Have the workers with these numbers do jobs of your own, and return what each gave."""
    return cast(list[SamplesT], sampler._scheduler.run(jobs))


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
