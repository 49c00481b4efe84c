"""What runs in each of CentralSampler's processes: envs, and no policy."""

import contextlib
import itertools
import pickle
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from trajkit._engine.env_updates import per_lane
from trajkit._engine.local_lanes import LocalLanes
from trajkit._engine.protocol import Command, Packed, Report, Setup
from trajkit._live import dumps_apart, dumps_exactly, pickled_if_possible
from trajkit._processes.channel import Message
from trajkit._processes.shared_memory import map_memory
from trajkit._state import State
from trajkit._util.global_generators import GlobalStreams, generators_in_use, set_global_generators
from trajkit._util.seeds import seed_sequence
from trajkit.data import EnvSpec
from trajkit.data._shared import InfoColumns, columns
from trajkit.envs._shared import BatchedEnv, StepInfos, batch_singles, restore_singles
from trajkit.sampler._remote_envs.mailbox import Mailbox, Posted, room_for
from trajkit.sampler._supervision.messages import SavedWorker
from trajkit.sampler._supervision.remote import worker_error

# Messages that cross in every tick are plain tuples, which pickle several times as fast.
WasReset: TypeAlias = tuple[Posted, list[int], InfoColumns, list[int]]
"""The observations of the ready lanes; those lanes; their infos; and the resetting lanes."""
Stepped: TypeAlias = tuple[
    Posted, Posted, list[int], list[int], StepInfos | None, WasReset | None, bool
]
"""The stepped lanes' observations and rewards; as in a StepResult; the reset that followed; and
whether the lanes that ended lack their final observations."""


class Create(NamedTuple):
    """The first message. `seed` is that of the global generators, and of constructors."""

    setup: Setup
    seed: int


class UpdateEnvs(NamedTuple):
    """Apply env updates, in order. The answer is an EnvFacts, or None if they are games."""

    updates: Sequence[Packed]


class EnvFacts(NamedTuple):
    """What a worker's envs are like, as BatchedEnv's attributes of these names say."""

    spec: EnvSpec
    limits: np.ndarray
    has_reset_ticks: bool
    has_false_records: bool
    is_vector_env: bool
    ignores_seed: bool = False


class FormGroups(NamedTuple):
    """Share the lanes among the groups, and seed those that the updates changed.

    The descriptor of the memory for the mailboxes comes with the message.
    """

    group_sizes: tuple[int, ...]
    seeds: list[int]


class Seed(NamedTuple):
    """Seed all of a group's lanes."""

    group: int
    seeds: list[int]


class Reset(NamedTuple):
    """Reset these lanes of a group; with `restarts`, after dropping its open episodes."""

    group: int
    lanes: list[int]
    restarts: bool


class Save(NamedTuple):
    """The answer is a SavedWorker."""


class Resume(NamedTuple):
    """Go on from a SavedWorker's content. Memory comes with it, and the answer is an EnvFacts."""

    content: bytes


class Mailboxes(NamedTuple):
    """Those of one group in one worker."""

    actions: Mailbox
    results: Mailbox


def mailbox_sizes(spec: EnvSpec, group_sizes: Sequence[int]) -> list[int]:
    """For each group, the bytes for its actions, and then for a step's and a reset's results."""
    return [
        size
        for count in group_sizes
        for size in (
            room_for(spec.action_space, count),
            2 * room_for(spec.observation_space, count) + 1024 * count,
        )
    ]


def mailboxes_in(memory: np.ndarray, spec: EnvSpec, group_sizes: Sequence[int]) -> list[Mailboxes]:
    """Each group's, in a worker's shared memory."""
    parts = np.split(memory, np.cumsum(mailbox_sizes(spec, group_sizes)))
    return [
        Mailboxes(Mailbox(parts[2 * i]), Mailbox(parts[2 * i + 1])) for i in range(len(group_sizes))
    ]


class EnvProcess:
    """The handler in each child process. An answer is a value, or a WorkerError."""

    _setup: Setup

    def __init__(self, worker_number: int) -> None:
        self._worker_number = worker_number
        self._cleanup = contextlib.ExitStack()
        self._unseeded: list[object] = []  # the updates since FormGroups
        self._groups: dict[int, tuple[BatchedEnv, Mailboxes]] = {}

    def answer(self, request: Message, report: Report) -> Message:
        call = request.load()
        result: object
        try:
            result = self._step(*call) if type(call) is tuple else self._do(call, request.fds)
        except Exception as error:
            when = " while taking its env" if isinstance(call, UpdateEnvs) else ""
            result = worker_error(self._worker_number, error, when)
        try:
            with contextlib.suppress(Exception):  # cloudpickle is slower, and seldom needed
                return Message(pickle.dumps(result, 5))
            return Message(*dumps_apart(result))
        except Exception as error:
            cause = f"Cannot pickle a step's results, most likely for a value in an info: {error}"
            return Message(pickle.dumps(worker_error(self._worker_number, TypeError(cause))))

    def close(self) -> None:
        self._cleanup.close()

    def _do(self, call: object, fds: Sequence[int]) -> object:
        if isinstance(call, Reset):
            env, mailboxes = self._groups[call.group]
            if call.restarts:
                env.restart()
            mailboxes.results.clear()
            return _reset(env, np.array(call.lanes, np.int64), mailboxes.results)
        if isinstance(call, UpdateEnvs):
            for packed in call.updates:
                self._lanes.update(update := packed.open())
                # A Command follows a reset, which has taken the seeds.
                self._unseeded = [] if isinstance(update, Command) else [*self._unseeded, update]
            return self._facts()
        if isinstance(call, Command):
            return self._lanes.steer(call)[0]
        if isinstance(call, Save):
            return self._save()
        if isinstance(call, Resume):
            state = pickle.loads(call.content)
            self._use(LocalLanes(self._setup, state["lanes"]))
            self._form_groups(state["group_sizes"], map_memory(fds[0]), state["groups"])
            set_global_generators(state["generators"])
            return self._facts()
        if isinstance(call, FormGroups):
            self._seed_updated_lanes(call.seeds)
            self._form_groups(call.group_sizes, map_memory(fds[0]), {})
        elif isinstance(call, Seed):
            self._groups[call.group][0].seed(call.seeds)
        elif isinstance(call, Create):
            self._setup = call.setup
            self._use(LocalLanes(call.setup, rng=np.random.default_rng(call.seed)))
            GlobalStreams(seed_sequence(call.seed)).install()
        return None

    def _use(self, lanes: LocalLanes) -> None:
        self._lanes = lanes
        self._cleanup.callback(lanes.close)

    def _facts(self) -> EnvFacts | None:
        """None for games."""
        if self._lanes.roster is not None:
            return None
        env = self._lanes.groups[0].env
        kind = self._lanes.has_vector_env, self._lanes.ignores_seed
        return EnvFacts(env.spec, env.limits, env.has_reset_ticks, env.has_false_records(), *kind)

    def _seed_updated_lanes(self, seeds: Sequence[int]) -> None:
        """In place of the seeds that they drew here."""
        singles = self._lanes.singles
        while self._unseeded:
            update = self._unseeded.pop()
            if not singles:
                self._lanes.seed(seeds)
                continue
            for single, seed, own in zip(singles, seeds, per_lane(update, len(singles))):
                if own is not None:
                    single.seed(seed)

    def _form_groups(
        self, sizes: Sequence[int], memory: np.ndarray, states: Mapping[int, State]
    ) -> None:
        whole, singles = self._lanes.groups[0].env, self._lanes.singles
        mailboxes = mailboxes_in(memory, whole.spec, sizes)
        self._groups, self._group_sizes = {}, sizes
        for group, stop in enumerate(itertools.accumulate(sizes)):
            own = singles[stop - sizes[group] : stop]
            if sizes[group] == len(whole.limits):
                self._groups[group] = whole, mailboxes[group]
            elif group in states:
                self._groups[group] = restore_singles(own, states[group]), mailboxes[group]
            elif own:
                self._groups[group] = batch_singles(own, self._setup.limit), mailboxes[group]

    def _save(self) -> SavedWorker:
        whole, reasons = self._lanes.groups[0].env, self._lanes.capture()
        state = {
            "lanes": self._lanes.state(),
            "group_sizes": self._group_sizes,
            "groups": {
                at: env.state() for at, (env, _) in self._groups.items() if env is not whole
            },
            "generators": generators_in_use(),
        }
        return SavedWorker(pickled_if_possible(state) if reasons else dumps_exactly(state), reasons)

    def _step(self, group: int, actions: Posted, lanes: list[int] | None, resets: bool) -> Stepped:
        """With `resets`, the lanes that end are reset at once."""
        env, mailboxes = self._groups[group]
        stepped = None if lanes is None else np.array(lanes)
        env.start_step(mailboxes.actions.read(actions), stepped, resets)
        result = env.finish_step()
        observations, rewards = result.observations, result.rewards
        if stepped is not None:
            observations, rewards = columns.take(observations, stepped), rewards[stepped]
        outbox = mailboxes.results
        outbox.clear()
        return (
            outbox.post(observations),
            outbox.post(rewards),
            result.ended.tolist(),
            list(map(int, result.end_types)),
            result.infos if any(result.infos) or isinstance(result.infos, dict) else None,
            _reset(env, result.ended, outbox)
            if resets and (len(result.ended) or len(env.resetting))
            else None,
            result.without_final is not None,
        )


def _reset(env: BatchedEnv, lanes: np.ndarray, outbox: Mailbox) -> WasReset:
    result = env.reset(lanes)
    observations = outbox.post(columns.take(result.observations, result.ready))
    return observations, result.ready.tolist(), result.infos, env.resetting.tolist()
