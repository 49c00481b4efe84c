"""A sampler's `call`, `get_attr` and `set_attr`: checked in all lanes, done, and journalled."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from trajkit._engine.agent_updates import ByWorker
from trajkit._engine.commands import has_rows
from trajkit._engine.protocol import Action, Command, Packed, Result
from trajkit._live import Pickled
from trajkit._live.settings import Path
from trajkit.data._shared import tensors
from trajkit.sampler._supervision.journal import Update, command_effects, extended
from trajkit.sampler._supervision.messages import Steer, WorkerError
from trajkit.sampler._supervision.slots import Status
from trajkit.sampler._supervision.supervisor import Supervisor
from trajkit.sampler._supervision.transport import InProcess

_SAMPLERS_OWN = ("reset", "step", "close")
# What a sampler reads once, when it takes an env.
_DESCRIBED = (
    *("observation_space", "action_space", "single_observation_space", "single_action_space"),
    *("max_episode_length", "num_envs", "autoreset_mode", "possible_agents"),
)
_APPLIED_LIMITS = ("_max_episode_steps", "max_episode_steps")  # by the env itself


class Steering:
    """One of the three calls. The workers are up to date, and none is sampling."""

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be that of an attribute, but got {name!r}")
        if name in _SAMPLERS_OWN:
            raise ValueError(
                f"Only the sampler may use an env's {name}, or its batches would be false. An "
                "env_update starts new episodes, and the sampler's own close ends them."
            )
        self._supervisor, self._name = supervisor, name
        self._is_here = type(supervisor.transport) is InProcess
        self._widths: list[list[int]] = []  # by worker: the lanes in each process of its envs

    def get(self) -> list[object]:
        command = self._command("get")
        return self._values(command, self._checked(command, self._run(command)))

    def call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        command = self._command("call", [(args, kwargs)])
        self._checked(command, self._run(self._command("find")))
        results = self._checked(command, self._run(command))
        gave_results = any(each.value is not None for each in results)
        self._add_to_journals(dataclasses.replace(command, gave_results=gave_results))
        return self._values(command, results)

    def set(self, values: object) -> None:
        given = values if isinstance(values, list) else [values]
        self._refuse_described(given)
        command = self._command("set", given)
        n_lanes = len(self._checked(command, self._run(self._command("find"))))
        if isinstance(values, list) and len(values) != n_lanes:
            raise ValueError(
                f"{command} got a list of {len(values)} values for {n_lanes} lanes. Give one for "
                f"each lane. To give every lane this list, pass [values] * {n_lanes}."
            )
        results = self._run(command)
        if not (has_failed := any(each.error for each in results)):
            self._add_to_journals(command)
        self._run(self._command("undo" if has_failed else "keep"))
        self._checked(command, results)

    def adopt(self, path: Path, value: object, replaced: Sequence[str]) -> None:
        """Give the workers a setting of the script. See `_live.settings.adopt`."""
        command = self._command("adopt", [(path, value, replaced)])
        self._run(command)
        self._add_to_journals(command)

    def _refuse_described(self, values: list[object]) -> None:
        is_refused = self._name in _DESCRIBED
        if self._name in _APPLIED_LIMITS:
            specs = [slot.capacity.spec for slot in self._supervisor.slots]
            limits = [limit for spec in specs if (limit := getattr(spec, "max_episode_length", 0))]
            is_refused = not all(
                isinstance(each, Real) and each <= limit for limit in limits for each in values
            )
        if is_refused:
            raise ValueError(
                f"This {self._name} would not fit the env_spec of the open episodes. Give an "
                "env_update with such an env."
            )

    def _command(self, action: Action, values: Sequence[object] = ()) -> Command:
        """An object that goes to several lanes is packed once."""
        distinct = {id(each): each for each in values}
        packed = {
            key: self._supervisor.transport.pack(_alone(each), "value")
            for key, each in distinct.items()
        }
        own = [packed[id(each)] for each in values] if len(packed) > 1 else list(packed.values())
        return Command(action, self._name, own, not self._is_here, self._is_here)

    def _parts(self, command: Command) -> Iterator[Packed]:
        """That of each worker."""
        first = 0
        for number in range(len(self._supervisor.slots)):
            if len(command.values) < 2:
                yield command
                continue
            starts = list(itertools.accumulate(self._widths[number], initial=first))
            parts = [command.for_lanes(*each) for each in itertools.pairwise(starts)]
            yield ByWorker(parts) if len(parts) > 1 else parts[0]
            first = starts[-1]

    def _run(self, command: Command) -> list[Result]:
        """Each lane's result."""
        jobs = dict(enumerate(map(Steer, self._parts(command))))
        try:
            replies = self._supervisor.run(jobs)
        except BaseException:
            for slot in self._supervisor.slots:  # some may have done what no journal has
                if slot.status is Status.READY and command.action not in ("find", "get"):
                    slot.status = Status.STALE
            raise
        by_worker = [replies[number].results for number in jobs]
        self._widths = [list(map(len, own)) for own in by_worker]
        return [each for own in by_worker for results in own for each in results]

    def _add_to_journals(self, command: Command) -> None:
        for slot, part in zip(self._supervisor.slots, self._parts(command)):
            slot.envs = extended(slot.envs, Update(part, command_effects(command)))

    def _checked(self, command: Command, results: list[Result]) -> list[Result]:
        """Raise the first lane's error."""
        failed = [lane for lane, each in enumerate(results) if each.error]
        if not failed:
            return results
        error = results[failed[0]].error
        assert error is not None
        kind = WorkerError if type(error) is RuntimeError else type(error)  # from the env's code
        message = f"{command} failed in {len(failed)} of {len(results)} lanes. The env in lane "
        message += f"{failed[0]} {error}"
        if not self._supervisor.total_steps and kind in (WorkerError, AttributeError):
            message += "\nThe envs are not reset until the first batch."
        raise kind(message) from error.__cause__

    def _values(self, command: Command, results: list[Result]) -> list[object]:
        values: list[object] = []
        for same in (list(group) for _, group in itertools.groupby(results, id)):
            result, n_lanes = same[0], len(same)
            if result.why_no_value:
                raise TypeError(f"In lane {len(values)}, {command} {result.why_no_value}.")
            value: Any = result.value.open() if isinstance(result.value, Pickled) else result.value
            is_by_lane = result.is_of_all and has_rows(value, n_lanes)
            values += list(value) if is_by_lane else [value] * n_lanes
        return values


def _alone(value: Any) -> object:
    """A copy of a row of a tensor would hold all the other rows too."""
    return value.detach().clone() if tensors.is_tensor(value) and value._is_view() else value
