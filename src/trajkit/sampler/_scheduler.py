"""The one scheduler: keeps workers up to date, deals them work and replaces those that are lost."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from trajkit.data import EnvSpec
from trajkit.data._shared import common_spec
from trajkit.sampler._batches import join, size_of
from trajkit.sampler._dealing import Dealer, Jobs
from trajkit.sampler._factory import WorkerFactory
from trajkit.sampler._host import Birth, Layout, Order, Report
from trajkit.sampler._journal import Update, agent_effects, env_effects, extended
from trajkit.sampler._transport import Lost, Transport, WorkerError, counting_from
from trajkit.sampler._workers import is_nothing


class Slot:
    """What the parent knows of one worker, and of those that held its place before."""

    def __init__(self) -> None:
        self.n_lives = 0
        self.is_current = False  # whether it is alive, and has had just what the journals hold
        self.has_gap = False  # whether its last steps were lost with a failed call
        self.envs: list[Update] = []
        self.agents: list[Update] = []
        self.layout = Layout(1, None, None, False)
        self.first_lane = 0


class Scheduler:
    """Serves one call at a time: `prepare`, then `samples`, `exactly` or `run`.

    If any worker refuses a call's updates, all go back to where they were, by their journals.

    Args:
        factory: Makes the workers.
        transport: Reaches them.
        max_restarts: How often in one call a worker may be replaced.
        width: How many of the user's workers each stands in for.
    """

    def __init__(
        self, factory: WorkerFactory, transport: Transport, max_restarts: int, width: int = 1
    ) -> None:
        self.transport = transport
        self.slots = [Slot() for _ in range(factory.n_workers)]
        self.total_steps = 0
        self.policy_version = -1
        self._factory = factory
        self._max_restarts = max_restarts
        self._width = width
        self._dealer = Dealer()
        self._envs: dict[int, Update] = {}
        self._agents: dict[int, Update] = {}
        self._losses: list[int] = []

    def prepare(self, agents: Sequence[Any] | None, envs: Sequence[Any] | None) -> None:
        """Begin a call: snapshot its updates, which have one entry for each worker."""
        self._losses = []
        self._agents = self._pack(agents, "policy", agent_effects) if agents else {}
        self._envs = self._pack(envs, "env", env_effects) if envs else {}
        if self._agents:
            self.policy_version += 1

    def settle(self) -> None:
        """Make sure that the layouts are those of this call's envs."""
        if self._envs or not self._dealer.is_arranged:
            self.run({})

    def samples(self, count: int, report: Report | None) -> Any:
        """A batch of at least `count` steps."""
        self.settle()
        batches, steps = [], 0
        while steps < count:
            jobs = self._dealer.wave(count - steps, self._factory._max_episode_length)
            wave = self.run(jobs, report and counting_from(steps, report))
            found = sum(map(size_of, wave))
            if not found:
                raise ValueError("The workers' episodes have no steps in them")
            self._dealer.heard(found)
            batches += wave
            steps += found
        self.total_steps += steps
        return join(batches)

    def exactly(self, count: int, report: Report | None) -> Any:
        """A batch of `count` episodes from each worker."""
        self.settle()
        batch = join(self.run(self._dealer.exactly(count, self._width), report))
        self.total_steps += size_of(batch)
        return batch

    def run(self, jobs: Jobs, report: Report | None = None) -> list[Any]:
        """Deliver the call's updates, if that is still to do, and return each job's result."""
        results = {}
        due = list(range(len(self.slots)))
        if self._dealer.is_arranged and len(jobs) < len(due):
            due = sorted({*jobs, *self._agents, *self._envs})
        try:
            while due:
                orders = {number: self._order(number, jobs.get(number)) for number in due}
                replies: dict[int, Any] = self.transport.run(orders, report)
                due = [number for number, reply in replies.items() if type(reply) is Lost]
                lost = [replies.pop(number) for number in due]
                results.update(self._accept(replies))
                for number, loss in zip(due, lost):
                    self._mourn(number, loss.reason)
        except BaseException:
            for number in jobs:
                self.slots[number].has_gap = True
            # Whatever stopped the call, the workers that missed its updates get them at the next.
            for number in {*self._agents, *self._envs}:
                self._record(number)
                self.slots[number].is_current = False
            raise
        if not self._dealer.is_arranged:
            self._arrange()
        for number in jobs:
            if getattr(results[number], "env_spec", True) is None:
                vars(results[number])["env_spec"] = self.slots[number].layout.spec
        return [results[number] for number in jobs]

    def _accept(self, replies: dict[int, Any]) -> dict[int, Any]:
        """The batches in the replies, or the first of their errors."""
        errors = [reply for reply in replies.values() if reply.error is not None]
        refusals = [reply for reply in errors if not reply.is_intact]
        for number, reply in replies.items():
            slot = self.slots[number]
            if refusals and (number in self._agents or number in self._envs):
                continue
            self._record(number)
            slot.is_current = reply.is_intact
            if reply.layout is not None and not self._dealer.is_arranged:
                slot.layout = reply.layout
        if refusals:
            self.policy_version -= bool(self._agents)
            self._agents, self._envs = {}, {}
        if errors:
            raise (refusals or errors)[0].error
        return {number: reply.batch for number, reply in replies.items()}

    def state(self) -> dict[str, Any]:
        """What a pickled sampler keeps. Stored pickles hold these keys."""
        return {
            "max_restarts": self._max_restarts,
            "total_steps": self.total_steps,
            "policy_version": self.policy_version,
            "slots": [
                {
                    "n_lives": slot.n_lives,
                    "envs": list(map(tuple, slot.envs)),
                    "agents": list(map(tuple, slot.agents)),
                    "spec": slot.layout.spec,
                }
                for slot in self.slots
            ],
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from `state`. Workers are made at the next call."""
        self.total_steps, self.policy_version = state["total_steps"], state["policy_version"]
        for slot, saved in zip(self.slots, state["slots"]):
            slot.n_lives = saved["n_lives"]
            slot.envs = list(map(Update._make, saved["envs"]))
            slot.agents = list(map(Update._make, saved["agents"]))
            slot.layout = slot.layout._replace(spec=saved["spec"])

    def _pack(
        self, updates: Sequence[Any], kind: str, effects: Callable[[Any], tuple[Any, ...]]
    ) -> dict[int, Update]:
        """An object that goes to several workers is packed once."""
        packed: dict[int, Update] = {}
        for update in updates:
            if id(update) not in packed and not (
                update is None or (kind == "env" and is_nothing(update))
            ):
                packed[id(update)] = Update(self.transport.pack(update, kind), effects(update))
        return {
            number: packed[id(update)]
            for number, update in enumerate(updates)
            if id(update) in packed
        }

    def _order(self, number: int, job: tuple[str, Any] | None) -> Order:
        slot = self.slots[number]
        env, agent = self._envs.get(number), self._agents.get(number)
        birth = None
        envs, agents = [env] if env else [], [agent] if agent else []
        if not slot.is_current:
            birth = self._birth(number)
            envs = extended(slot.envs, env) if env else slot.envs
            agents = extended(slot.agents, agent) if agent else slot.agents
        if env:
            self._dealer.is_arranged = False
        # Until it answers. So Ctrl-C, at any point, leaves no worker in a state that is not known.
        slot.is_current = False
        has_gap, slot.has_gap = slot.has_gap, slot.has_gap and job is None
        return Order(
            birth,
            [update.parcel for update in envs],
            [update.parcel for update in agents],
            job,
            self.total_steps,
            slot.first_lane,
            self.policy_version,
            has_gap,
        )

    def _birth(self, number: int) -> Birth:
        slot, factory = self.slots[number], self._factory
        if slot.n_lives or factory._seed is None:
            factory = factory._reseeded(slot.n_lives, self.total_steps)
        life = slot.n_lives * len(self.slots) + number
        slot.n_lives += 1
        return Birth(self.transport.pack(factory, "worker factory"), number, life, self._width)

    def _record(self, number: int) -> None:
        slot = self.slots[number]
        if number in self._envs:
            slot.envs = extended(slot.envs, self._envs[number])
            del self._envs[number]
        if number in self._agents:
            slot.agents = extended(slot.agents, self._agents[number])
            del self._agents[number]

    def _mourn(self, number: int, reason: str) -> None:
        self._losses.append(number)
        if self._losses.count(number) > self._max_restarts:
            self.stop_workers()
            raise WorkerError(
                f"Worker {number} {reason}, after {self._max_restarts} restarts in this call "
                f"(max_restarts={self._max_restarts})"
            )
        warnings.warn(
            f"Worker {number} {reason}. A new one takes over its share.",
            RuntimeWarning,
            stacklevel=2,
        )

    def stop_workers(self) -> None:
        """Shut the workers down. The next call makes new ones."""
        for slot in self.slots:
            slot.is_current = False
        self.transport.stop_workers()

    def _arrange(self) -> None:
        first = self.slots[0].layout.spec
        for slot in self.slots:
            if slot.layout.spec == first:  # then joining their batches need not compare them
                slot.layout = slot.layout._replace(spec=first)
        layouts = [slot.layout for slot in self.slots]
        if all(isinstance(layout.spec, EnvSpec) for layout in layouts):
            common_spec([layout.spec for layout in layouts])  # raises if their spaces differ
        widths = [layout.n_lanes for layout in layouts]
        for slot, first_lane in zip(self.slots, itertools.accumulate(widths, initial=0)):
            slot.first_lane = first_lane
        self._dealer.arrange(layouts)
