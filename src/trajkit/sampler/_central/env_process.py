"""What runs in each of CentralSampler's processes: envs, and no policy."""

import contextlib
import pickle
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from trajkit._live import dumps_apart, dumps_exactly, pickled_if_possible, uncaptured
from trajkit._processes.channel import Message
from trajkit._processes.shared_memory import map_memory
from trajkit._util.global_generators import GlobalStreams, generators_in_use, set_global_generators
from trajkit._util.seeds import seed_sequence
from trajkit.data import EnvSpec
from trajkit.data._shared import InfoColumns, columns
from trajkit.envs._shared import BatchedEnv, StepInfos, is_vector_env
from trajkit.sampler._central.mailbox import Mailbox, Posted, room_for
from trajkit.sampler._lanes import Lanes, Options
from trajkit.sampler._runner import Report
from trajkit.sampler._scheduling.messages import Packed
from trajkit.sampler._scheduling.remote import worker_error

# Messages that cross in every tick are plain tuples, which pickle several times as fast.
Step: TypeAlias = tuple[int, Posted, list[int] | None, bool]
"""The group, its actions, the lanes to step, and whether to reset those that end at once."""
WasReset: TypeAlias = tuple[Posted, list[int], InfoColumns, list[int]]
"""The observations of the ready lanes; those lanes; their infos; and the resetting lanes."""
Stepped: TypeAlias = tuple[
    Posted, Posted, list[int], list[int], StepInfos | None, WasReset | None, bool
]
"""The stepped lanes' observations and rewards; as in a StepResult; the reset that followed; and
whether the lanes that ended lack their final observations."""


class Create(NamedTuple):
    """The first message. `seed` is that of the global generators."""

    limit: int | None
    n_envs: int
    options: Options
    seed: int


class UpdateEnvs(NamedTuple):
    """Apply env updates, in order. The answer is an EnvLayout."""

    updates: Sequence[Packed]


class EnvLayout(NamedTuple):
    """What a worker's envs are like, as BatchedEnv's attributes of these names say."""

    spec: EnvSpec
    limits: np.ndarray
    has_reset_ticks: bool
    is_vector_env: bool
    has_false_records: bool | None = None  # until a resumed worker is asked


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
    """The answer is a SavedEnvs."""


class SavedEnvs(NamedTuple):
    """A process's envs, for a checkpoint. A new process that is sent them, and memory, goes on.

    Attributes:
        pickled: None if they cannot be pickled.
        reasons: Why some of their state is not captured.
    """

    pickled: bytes | None
    reasons: list[str]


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

    _lanes: Lanes
    _env: BatchedEnv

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

    def _do(self, call: object, fds: Sequence[int]) -> EnvLayout | WasReset | SavedEnvs | None:
        if isinstance(call, Reset):
            env, mailboxes = self._groups[call.group]
            if call.restarts:
                env.restart()
            mailboxes.results.clear()
            return _reset(env, np.array(call.lanes, np.int64), mailboxes.results)
        if isinstance(call, UpdateEnvs):
            return self._update(call.updates)
        if isinstance(call, Save):
            return self._save()
        if isinstance(call, SavedEnvs):
            self._resume(call, map_memory(fds[0]))
        elif isinstance(call, FormGroups):
            self._form_groups(call, map_memory(fds[0]))
        elif isinstance(call, Seed):
            self._groups[call.group][0].seed(call.seeds)
        elif isinstance(call, Create):
            self._n_envs = call.n_envs
            self._lanes = Lanes(call.limit, np.random.default_rng(call.seed))
            self._lanes.options = call.options._replace(on_device=False)  # only arrays can cross
            GlobalStreams(seed_sequence(call.seed)).install()
            self._cleanup.callback(self._lanes.close)
        return None

    def _update(self, updates: Sequence[Packed]) -> EnvLayout:
        for packed in updates:
            self._env = self._lanes.update(update := packed.open(), self._n_envs)
            self._unseeded.append(update)
        env = self._env
        is_vector = is_vector_env(self._lanes.envs[0])
        return EnvLayout(
            env.spec, env.limits, env.has_reset_ticks, is_vector, env.has_false_records()
        )

    def _form_groups(self, call: FormGroups, memory: np.ndarray) -> None:
        while self._unseeded:
            self._lanes.seed(self._env, call.seeds, self._unseeded.pop())
        self._groups, self._group_sizes, start = {}, call.group_sizes, 0
        for group, mailboxes in enumerate(mailboxes_in(memory, self._env.spec, call.group_sizes)):
            if size := call.group_sizes[group]:
                is_whole = size == len(self._env.limits)
                env = self._env if is_whole else self._lanes.part(range(start, start + size))
                self._groups[group], start = (env, mailboxes), start + size

    def _save(self) -> SavedEnvs:
        envs = {group: env for group, (env, _) in self._groups.items()}
        own = self._lanes, self._env, envs, self._n_envs, self._group_sizes, generators_in_use()
        reasons = uncaptured(self._lanes.envs)
        return SavedEnvs(pickled_if_possible(own) if reasons else dumps_exactly(own), reasons)

    def _resume(self, saved: SavedEnvs, memory: np.ndarray) -> None:
        own = pickle.loads(saved.pickled or b"")
        self._lanes, self._env, envs, self._n_envs, self._group_sizes, generators = own
        self._cleanup.callback(self._lanes.close)
        mailboxes = mailboxes_in(memory, self._env.spec, self._group_sizes)
        self._groups = {group: (env, mailboxes[group]) for group, env in envs.items()}
        set_global_generators(generators)

    def _step(self, group: int, actions: Posted, lanes: list[int] | None, resets: bool) -> Stepped:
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
