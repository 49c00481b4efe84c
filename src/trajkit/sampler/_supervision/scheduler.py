"""From the size that a call asks for to one batch: waves of plans, and memory for their results."""

import itertools
from collections.abc import Mapping, Sequence

from trajkit._engine.local_lanes import reserve
from trajkit._engine.protocol import Plan
from trajkit._engine.samples import Samples, join, size_of
from trajkit._state import State
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import KeyPath, common_spec
from trajkit.envs._shared import is_vector_env
from trajkit.policies._shared import Changes
from trajkit.sampler._supervision.batch_memory import (
    BatchMemory,
    Form,
    Share,
    is_worth_placing,
    large_leaves,
)
from trajkit.sampler._supervision.dealing import Dealer
from trajkit.sampler._supervision.env_settings import EnvSettings
from trajkit.sampler._supervision.messages import BatchFields, Reply
from trajkit.sampler._supervision.slots import READY
from trajkit.sampler._supervision.snapshots import Copied
from trajkit.sampler._supervision.steering import Steering
from trajkit.sampler._supervision.supervisor import Supervisor
from trajkit.sampler._supervision.transport import InProcess, counting_from
from trajkit.sampler._supervision.twins import TwinCheck


class Scheduler:
    """Serves one call at a time: `prepare`, and then `sample`.

    Args:
        supervisor: Has the workers.
        progress: Whether each call shows a progress bar.

    Attributes:
        is_sampling: Whether a call is under way.
    """

    def __init__(self, supervisor: Supervisor, progress: bool) -> None:
        self.supervisor = supervisor
        self.is_sampling = False
        self._progress = progress
        self._knows_capacities = False
        self._large_leaves: dict[KeyPath, Form] = {}
        self._lone_ticks = 0  # of a rollout, where one needs no dealing, memory or progress bar
        self._dealer = Dealer()
        self._twins = TwinCheck()
        self._settings = EnvSettings()

    def prepare(self, agents: Sequence[object] | None, envs: Sequence[object] | None) -> None:
        """Begin a call with these updates, which have one entry for each worker."""
        has_agents, has_envs = self.supervisor.prepare(agents, envs)
        if has_envs:
            self._knows_capacities, self._lone_ticks = False, 0
        if has_agents:
            self._dealer.expect_other_lengths()
        if has_envs and type(self.supervisor.transport) is not InProcess:
            self._settings.watch(envs)
        if due := self._settings.due(has_envs):
            if not self._knows_capacities:
                self.learn_capacities()
            self._settings.send(self.supervisor, due)

    def sample(self, count: int, is_exact: bool = False) -> Samples:
        """A batch of at least `count` steps, or of exactly `count` episodes from each worker."""
        supervisor, dealer = self.supervisor, self._dealer
        bar = memory = None
        try:
            self.is_sampling = True
            bar = _ProgressBar(None if is_exact else count) if self._progress else None
            if not self._knows_capacities:
                self.learn_capacities()
            if self._large_leaves:
                n_wanted = 0 if is_exact else count
                memory = supervisor.transport.batch_memory(self._large_leaves, n_wanted)
            batches: list[Samples] = []
            steps = 0
            while not batches if is_exact else steps < count:
                if is_exact:
                    plans = dealer.exactly(count, supervisor.placement.n_merged)
                else:
                    plans = dealer.wave(count, steps, supervisor.factory._max_episode_length)
                report = counting_from(steps, bar.show) if bar else None
                shares = self._deal_memory(plans, memory) if memory else {}
                replies = supervisor.run(plans, report, memory, shares)
                wave = [self._samples_in(replies[number], number) for number in plans]
                sizes = list(map(size_of, wave))
                if not is_exact:
                    dealer.update_mean_length(sizes)
                batches += wave
                steps += sum(sizes)
            samples = memory.join(batches) if memory else join(batches)
        finally:
            self.is_sampling = False
            if memory:
                memory.close()
            if bar:
                bar.close()
        if self._twins.is_watching:
            self._twins.look_at(dict.fromkeys(range(len(supervisor.slots)), samples))
        supervisor.total_steps += steps
        return samples

    def sample_alone(self, agent_update: object) -> TrajectoryBatch | None:
        """`prepare` and `sample(1)` in one, with no dealing, messages or journal.

        None unless the only worker is ready, is in this process and has nothing to update.
        """
        supervisor = self.supervisor
        # A Collector sends empty Changes where only the shared parameters may have changed.
        is_plain = agent_update is None or (
            type(agent_update) is Changes
            and not (agent_update.edits or agent_update.parameters)
            and agent_update.policy is None
        )
        if not (is_plain and self._lone_ticks and supervisor.slots[0].status is READY):
            return None
        supervisor.policy_version += agent_update is not None
        try:
            self.is_sampling = True
            batch = supervisor.run_alone(self._lone_ticks)
        finally:
            self.is_sampling = False
        if self._twins.is_watching:
            self._twins.look_at({0: batch})
        supervisor.total_steps += len(batch.rewards)
        return batch

    def learn_capacities(self) -> None:
        """Bring all workers up to date, and get ready to make plans for their envs."""
        slots, n_merged = self.supervisor.slots, self.supervisor.placement.n_merged
        self.supervisor.run(dict.fromkeys(range(len(slots))))
        widths = [slot.capacity.n_lanes for slot in slots]
        specs = [spec for slot in slots if isinstance(spec := slot.capacity.spec, EnvSpec)]
        if len(specs) == len(slots):
            common_spec(specs)  # raises if their spaces differ
        elif specs and any(isinstance(slot.capacity.spec, Mapping) for slot in slots):
            raise ValueError("A list of envs must be all games, or all envs with one agent")
        first, round_steps = slots[0].capacity.spec, self.supervisor.factory._round_steps
        for slot, first_lane in zip(slots, itertools.accumulate(widths, initial=0)):
            slot.first_lane = first_lane
            if slot.capacity.spec == first:  # then joining their batches need not compare them
                slot.capacity = slot.capacity._replace(spec=first)
            if round_steps is not None:
                slot.capacity = slot.capacity._replace(n_ticks=max(1, round_steps // sum(widths)))
        self._use_capacities()
        self._twins = TwinCheck([slot.capacity for slot in slots], n_merged)

    def steer(self, name: str, may_change: bool) -> Steering:
        """In place of `sample`: get ready for a command on this attribute of the envs."""
        if not self._knows_capacities:
            self.learn_capacities()
        slots, n_merged = self.supervisor.slots, self.supervisor.placement.n_merged
        # Levels that all lanes are told to play are no sign of a shared seed.
        if may_change and self._twins.is_watching:
            self._twins = TwinCheck([slot.capacity for slot in slots], n_merged)
        return Steering(self.supervisor, name)

    def state(self, reasons: list[str] | None) -> State:
        """As the supervisor's. With `reasons`, it goes on with the same plans too."""
        is_exact = reasons is not None
        return {
            **self.supervisor.state(reasons),
            "knows_capacities": is_exact and self._knows_capacities,
            "dealing": self._dealer.state() if is_exact else None,
            "settings": self._settings.sent,
        }

    def load(self, state: State) -> None:
        """Go on from there."""
        self.supervisor.load(state)
        self._settings.sent = dict(state["settings"])
        for slot in self.supervisor.slots:
            for packed, _ in slot.envs:
                if isinstance(packed, Copied) and is_vector_env(packed.value):
                    reserve(packed.value, packed)
        if state["knows_capacities"]:
            self._use_capacities()
        if state["dealing"] is not None:
            self._dealer.load(state["dealing"])

    def _use_capacities(self) -> None:
        capacities = [slot.capacity for slot in self.supervisor.slots]
        self._dealer.set_capacities(capacities)
        can_place = all(capacity.takes_quotas for capacity in capacities)
        self._large_leaves = large_leaves(capacities[0].spec) if can_place else {}
        self.supervisor.n_lanes = sum(capacity.n_lanes for capacity in capacities)
        n_rows = capacities[0].steps_per_rollout
        is_plain = (
            can_place
            and isinstance(capacities[0].spec, EnvSpec)
            and self.supervisor.transport.lone_host is not None
            and not self._progress
            and not any(is_worth_placing(form, n_rows) for form in self._large_leaves.values())
        )
        self._lone_ticks = (capacities[0].n_ticks or 0) if is_plain else 0
        self._knows_capacities = True

    def _deal_memory(
        self, plans: Mapping[int, Plan], memory: BatchMemory
    ) -> dict[int, Share | None]:
        """Shares for plans of fragments, whose size is known beforehand."""
        if not (n_ticks := next(iter(plans.values())).n_ticks):
            return {}
        capacities = [self.supervisor.slots[number].capacity for number in plans]
        n_rows = [
            plan.n_rollouts * own.steps_per_rollout for plan, own in zip(plans.values(), capacities)
        ]
        # Ticks that go to resets leave the batch short, and further waves make up for them.
        n_spare = sum(n_rows) if any(own.has_reset_ticks for own in capacities) else 0
        return dict(zip(plans, memory.deal_fragments(n_rows, n_ticks, n_spare)))

    def _samples_in(self, reply: Reply, number: int) -> Samples:
        """What a plan gave. An engine's batch gets the very spec object of its capacity."""
        samples, spec = reply.samples, self.supervisor.slots[number].capacity.spec
        assert samples is not None
        if isinstance(samples, BatchFields):
            fields = samples.fields
        elif reply.has_known_spec and type(samples) is TrajectoryBatch:
            if samples.env_spec is spec:
                return samples
            fields = samples._stored_fields()
        else:
            return samples
        assert isinstance(spec, EnvSpec)
        return TrajectoryBatch._trusted(spec, **fields)


class _ProgressBar:
    def __init__(self, total: int | None) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(total=total, desc="Sampling", unit="step", leave=False)
        self._total, self.close = total, self._bar.close

    def show(self, steps: int) -> None:
        self._bar.update(max(0, min(steps, self._total or steps) - self._bar.n))
