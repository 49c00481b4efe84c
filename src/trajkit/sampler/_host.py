"""The worker's side of a sampler: carrying out orders, in whichever process it is."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajkit._util.streams import GLOBALS, GlobalStreams, seed_sequence
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import starts_mid_episode
from trajkit.sampler._batches import join, size_of
from trajkit.sampler._workers import LoopWorker, takes_quotas

Report = Callable[[int], None]

# Episode ids of one worker's life stay below 2 ** this.
_ID_BITS = 40


class Birth(NamedTuple):
    """How to make a worker."""

    factory: Any  # a parcel
    worker_number: int
    life: int  # no other worker of this sampler, past or present, has it
    width: int  # how many workers it stands in for


class Order(NamedTuple):
    """One message to a worker. The parts are carried out in this order."""

    birth: Birth | None = None
    envs: Sequence[Any] = ()  # parcels
    agents: Sequence[Any] = ()  # parcels
    job: tuple[str, Any] | None = None  # a method of Host, and its argument
    total_steps: int = 0
    first_lane: int = 0
    policy_version: int = 0
    has_gap: bool = False  # steps that the worker took never reached the user


class Layout(NamedTuple):
    """What the scheduler must know of a worker to deal it work."""

    n_lanes: int
    spec: Any  # None if unknown
    steps_per_round: int | None  # None unless it samples fragments
    takes_quotas: bool  # else it is dealt whole rollouts


class Reply(NamedTuple):
    """The answer to an order."""

    batch: Any = None
    layout: Layout | None = None
    error: BaseException | None = None
    is_intact: bool = True  # False if the error came before the updates were all in place


class Host:
    """Holds one worker, and its global generators."""

    def __init__(self) -> None:
        self._worker: Any = None

    def execute(self, order: Order, report: Report | None = None) -> Reply:
        """Carry out an order. An Exception is returned in the reply, not raised."""
        is_intact = False
        try:
            # Unpacking may import modules, whose draws must not come out of the worker's streams.
            envs = [parcel.open() for parcel in order.envs]
            agents = [parcel.open() for parcel in order.agents]
            if order.birth is not None:
                self._make_worker(order.birth)
            with self._streams:
                for update in envs:
                    self._worker.update_env(update)
                for update in agents:
                    self._worker.update_agent(update)
                layout = self._layout() if envs or order.birth else None
                is_intact = True
                return Reply(order.job and self._do(order, *order.job, report), layout)
        except Exception as error:
            return Reply(error=error, is_intact=is_intact)

    def close(self) -> None:
        """Shut the worker down."""
        worker, self._worker = self._worker, None
        if worker is not None:
            with self._streams:
                worker.shutdown()

    def _make_worker(self, birth: Birth) -> None:
        self.close()
        factory = birth.factory.open()
        self._streams = GlobalStreams(seed_sequence(factory._seed, birth.worker_number, GLOBALS))
        with self._streams:
            worker = self._worker = factory(birth.worker_number)
        self._first_id = birth.life << _ID_BITS
        self._n_ids = 0
        self._has_loop = isinstance(worker, LoopWorker)
        self._takes_quotas = takes_quotas(worker)
        if self._has_loop:
            worker._n_envs *= birth.width
            worker._origin = worker._origin._replace(first_id=self._first_id)

    def _layout(self) -> Layout:
        worker = self._worker
        if not self._has_loop or worker._env is None:
            return Layout(1, None, None, False)
        n_lanes, ticks = len(worker._env.limits), worker._ticks_per_rollout
        return Layout(n_lanes, worker._spec(), ticks and ticks * n_lanes, self._takes_quotas)

    def _do(self, order: Order, job: str, argument: Any, report: Report | None) -> Any:
        worker = self._worker
        self._order = order
        if self._has_loop:
            origin = worker._origin
            if origin[2:] != (news := (order.first_lane, order.policy_version)):
                worker._origin = type(origin)(*origin[:2], *news)
            policy = worker._policy
            if order.has_gap and worker._loop is not None:
                worker._loop.abandon()
        else:
            policy = getattr(worker, "agent", None)
        if hasattr(policy, "set_total_steps"):
            policy.set_total_steps(order.total_steps)
        batch = getattr(self, job)(argument, report)
        if self._takes_quotas and type(batch) is TrajectoryBatch:
            # The scheduler has the spec from the layout. Pickling and comparing one is slow.
            vars(batch)["env_spec"] = None
        return batch

    def episodes(self, quotas: np.ndarray, report: Report | None) -> Any:
        """So many whole episodes in each lane."""
        return self._worker._episodes(quotas, report)

    def rollouts(self, count: int, report: Report | None) -> Any:
        """So many rollouts."""
        if count == 1:
            return self._rollout()
        batches, steps = [], 0
        for _ in range(count):
            batches.append(self._rollout())
            if report is not None:
                report(steps := steps + size_of(batches[-1]))
        return join(batches)

    def trajectories(self, count: int, report: Report | None) -> Any:
        """The first so many trajectories of as many rollouts as that takes."""
        batches: list[TrajectoryBatch] = []
        while (found := sum(map(len, batches))) < count:
            batch = self._rollout()
            batches.append(batch if len(batch) <= count - found else batch[: count - found])
        return join(batches)

    def call(self, request: tuple[str, Any], report: Report | None) -> Any:
        """A method of the worker, with one argument."""
        return getattr(self._worker, request[0])(request[1])

    def _rollout(self) -> Any:
        if self._takes_quotas:
            return self._worker._fragments()
        batch = self._worker.rollout()
        if isinstance(batch, Mapping):
            return batch
        if not isinstance(batch, TrajectoryBatch):
            raise TypeError(
                f"{type(self._worker).__name__}.rollout must return a TrajectoryBatch, but "
                f"returned a {type(batch).__name__}"
            )
        return self._stamp(batch)

    def _stamp(self, batch: TrajectoryBatch) -> TrajectoryBatch:
        """Give a batch from a user's worker its provenance, and arrays of its own."""
        order, count = self._order, len(batch)
        provenance = batch.provenance
        if provenance is not None and self._has_loop:
            return batch
        if provenance is None and not starts_mid_episode(batch).any():
            ids = np.arange(self._n_ids, self._n_ids + count)
            provenance = {"episode_id": ids, "start_step": 0 * ids, "lane": 0 * ids}
            self._n_ids += count
        if provenance is not None:
            provenance = {
                "episode_id": provenance["episode_id"].astype(np.int64) + self._first_id,
                "start_step": provenance["start_step"],
                # Its lanes are not known beforehand, so any but its first get numbers far apart.
                "lane": order.first_lane + (provenance["lane"].astype(np.int64) << 20),
                "policy_version": np.full(count, order.policy_version),
            }
        fields = copy.deepcopy({**batch._fields(), "provenance": provenance})
        return TrajectoryBatch._trusted(batch.env_spec, **fields)
