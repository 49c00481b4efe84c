"""CentralSampler's processes as the parent sees them: updating, seeding and replacing them."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from trajkit._engine.agent_updates import ByWorker
from trajkit._engine.lanes import draw_seeds
from trajkit._engine.protocol import Packed, Result, Setup
from trajkit._live.lending import with_code_of
from trajkit._processes.shared_memory import SharedMemory
from trajkit._state import State
from trajkit._util.seeds import ENVS, GLOBALS, RESTART, derived_seed, seed_sequence
from trajkit.sampler._remote_envs.env_process import (
    Create,
    EnvFacts,
    FormGroups,
    Mailboxes,
    Resume,
    Save,
    Seed,
    UpdateEnvs,
    mailbox_sizes,
    mailboxes_in,
)
from trajkit.sampler._remote_envs.requests import Requests, WorkerLostError
from trajkit.sampler._supervision.messages import SavedWorker, WorkerError


class GamesError(ValueError):
    """The envs are games."""

    def __str__(self) -> str:
        return "CentralSampler cannot play games. Leave sampler_class out."


class EnvProcesses:
    """A process for each of the user's workers.

    The supervisor counts their incarnations, and a new one is brought up by the engine's journal.
    Seeds are drawn as one worker with all the lanes would draw them.

    Attributes:
        facts: Each one's, after the first update.
        mailboxes: Each one's, for each group.
    """

    def __init__(
        self, requests: Requests, setup: Setup, overlap: bool, state: State | None
    ) -> None:
        self.facts: list[EnvFacts] = []
        self.mailboxes: dict[int, list[Mailboxes]] = {}
        self.send, self.wait = requests.send, requests.wait
        self._requests, self._pool = requests, requests.pool
        self._incarnations = requests.supervisor.slots[0].env_incarnations
        self._numbers, self._overlap = range(setup.n_merged), overlap
        self._setup = setup._replace(n_merged=1, on_device=False)  # only arrays can cross
        self._rng = np.random.default_rng(seed_sequence(setup.seed, 0, ENVS))
        self._latest: Packed | None = None  # the update that is under way
        self._saved: dict[int, SavedWorker] = {}
        if state is not None:
            self._rng, self.facts = state["generator"], [EnvFacts(**own) for own in state["facts"]]
            self._saved = {number: SavedWorker(**own) for number, own in state["saved"].items()}

    def incarnation(self, number: int) -> int | None:
        """That of a worker's process. None if it is known to have ended."""
        return self._incarnations[number] if number in self._pool else None

    def first_lanes(self) -> list[int]:
        """Each worker's, and then the number of lanes."""
        return list(itertools.accumulate([len(each.limits) for each in self.facts], initial=0))

    def group_sizes(self, number: int) -> tuple[int, ...]:
        """How many of a worker's lanes each group has. Group 0 has the first ones."""
        count = len(self.facts[number].limits)
        if not self._overlap:
            return (count,)
        if self.facts[number].is_vector_env or count == 1:
            return (0, count) if number % 2 else (count, 0)
        return count - count // 2, count // 2

    def update(self, update: Packed) -> None:
        """Apply an update in each worker, and form the groups anew."""
        self._requests.find_lost()
        self._latest, parts = update, dict(enumerate(self._parts_of(update)))
        if not all(map(self._journal_of, self._numbers)):
            raise ValueError("A lane has no env, after the update None")
        seeds: list[int] = []
        while True:
            try:
                facts = self._load(self._numbers, parts)
                if not all(facts):
                    raise GamesError
                self.facts = facts
                starts = self.first_lanes()
                seeds = seeds or draw_seeds(self._rng, starts[-1])
                self._form_groups({n: seeds[starts[n] : starts[n + 1]] for n in self._numbers})
                self._latest = None
                return
            except WorkerLostError:  # the others have had theirs
                parts = {}

    def replace_lost(self) -> None:
        """Start a process in each place that has none, on random streams of its own."""
        while lost := [number for number in self._numbers if number not in self._pool]:
            try:
                for number, facts in zip(lost, self._load(lost, {})):
                    if len(facts.limits) != len(self.facts[number].limits):
                        raise WorkerError(f"The new envs of worker {number} have other lanes")
                    self.facts[number] = facts
                self._form_groups({number: self._new_seeds(number) for number in lost})
            except BaseException as error:
                self._pool.stop(lost)  # none is left half made
                if not isinstance(error, WorkerLostError):
                    raise

    def steer(self, command: Packed) -> list[list[Result]]:
        """A process that is lost is replaced, and the new one gets the command."""
        parts = self._parts_of(command)
        answers: dict[int, list[Result]] = {}
        self._requests.find_lost()
        while due := [number for number in self._numbers if number not in answers]:
            self.replace_lost()
            requests = [self._requests.send_setup(n, parts[n], is_slow=False) for n in due]
            answers |= {n: own for n, own in zip(due, self.wait(requests)) if own is not None}
        return [answers[number] for number in self._numbers]

    def capture(self) -> list[str]:
        """Fetch the envs, for `state`. Returns why some of their state is not in it."""
        self._requests.find_lost()
        alive = [number for number in self._numbers if number in self._pool]
        answers = self.wait([self._requests.send_setup(n, Save(), is_slow=True) for n in alive])
        self._saved = {number: saved for number, saved in zip(alive, answers) if saved}
        return [reason for saved in self._saved.values() for reason in saved.reasons]

    def state(self) -> State:
        """With the envs as they were at the latest `capture`."""
        return {
            "generator": self._rng,
            "facts": [facts._asdict() for facts in self.facts],
            "saved": {number: saved._asdict() for number, saved in self._saved.items()},
        }

    def resume(self) -> None:
        """Start processes from what `capture` fetched. The others are made anew when needed."""
        saved = {number: own for number, own in self._saved.items() if own.content}
        self._saved = {}
        self._pool.start(saved)
        for number in saved:  # for the seed of torch's generator, if an env imports torch later
            self._send_create(number)
        with contextlib.suppress(WorkerLostError):
            script = self._requests.supervisor.slots[0].script
            calls = {
                number: Resume(with_code_of(script, cast(bytes, own.content)))
                for number, own in saved.items()
            }
            for number, facts in zip(calls, self._share_memory(calls, is_slow=True)):
                self.facts[number] = facts
        for number, own in saved.items():
            if own.reasons and number in self._pool:  # new envs, in the wrappers of the old
                self._incarnations[number] += 1
                seeds = self._new_seeds(number)
                for group, size in enumerate(self.group_sizes(number)):
                    if size:
                        self.send(number, Seed(group, seeds[:size]))
                        seeds = seeds[size:]

    def _parts_of(self, update: Packed) -> Sequence[Packed | None]:
        return update.parts if isinstance(update, ByWorker) else [update] * len(self._numbers)

    def _journal_of(self, number: int) -> list[Packed]:
        """A worker's parts of the engine's env updates, up to the one that it has come to."""
        parts = []
        for update in self._requests.supervisor.env_updates(0):
            parts.append(self._parts_of(update.packed)[number])
            if update.packed is self._latest:
                break
        return list(filter(None, parts))

    def _load(self, numbers: Sequence[int], parts: Mapping[int, Packed | None]) -> list[EnvFacts]:
        """Send these parts, or to a worker that must be started, its whole journal."""
        new = [number for number in numbers if number not in self._pool]
        self._pool.start(new)
        requests = []
        for number in numbers:
            updates = [part] if (part := parts.get(number)) else []
            if number in new:
                updates = self._journal_of(number)
                self._incarnations[number] += 1
                self._send_create(number)
            requests.append(self._requests.send_setup(number, UpdateEnvs(updates), number in new))
        return self._requests.wait_for_all(requests)

    def _send_create(self, number: int) -> None:
        seed = derived_seed(self._setup.seed, number, GLOBALS, self._incarnations[number])
        self._requests.send_setup(number, Create(self._setup, seed), is_slow=True)

    def _new_seeds(self, number: int) -> list[int]:
        key = number, RESTART, self._incarnations[number]
        rng = np.random.default_rng(seed_sequence(self._setup.seed, *key))
        return draw_seeds(rng, len(self.facts[number].limits))

    def _form_groups(self, seeds: Mapping[int, list[int]]) -> None:
        calls = {number: FormGroups(self.group_sizes(number), own) for number, own in seeds.items()}
        self._share_memory(calls, is_slow=False)

    def _share_memory(self, calls: Mapping[int, object], is_slow: bool) -> list[EnvFacts]:
        """Make new mailboxes for these workers, and send each its call with their memory."""
        requests = []
        with contextlib.ExitStack() as blocks:
            for number, call in calls.items():
                spec, sizes = self.facts[number].spec, self.group_sizes(number)
                memory = SharedMemory(sum(mailbox_sizes(spec, sizes)))
                blocks.callback(memory.close)
                self.mailboxes[number] = mailboxes_in(memory.array, spec, sizes)
                requests.append(self._requests.send_setup(number, call, is_slow, [memory.fd]))
            return self._requests.wait_for_all(requests)
