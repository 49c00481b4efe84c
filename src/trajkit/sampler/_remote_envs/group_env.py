"""One group's lanes, in all the workers, as a batched env."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from trajkit._processes.pool import Request
from trajkit._state import State
from trajkit.data._shared import Columns, Info, columns, common_spec, concatenate_infos, stack_infos
from trajkit.envs._shared import NO_LANES, ResetResult, StepInfos, StepResult
from trajkit.sampler._remote_envs.env_process import Mailboxes, Reset, Seed, Stepped, WasReset
from trajkit.sampler._remote_envs.processes import EnvProcesses

_NO_INCARNATION = -1  # that of no process


@dataclasses.dataclass(slots=True)
class _Part:
    """The lanes that one worker has in the group.

    Attributes:
        number: The worker's.
        start: The first, among the group's lanes.
        size: How many.
        incarnation: That of the process in which their episodes run. None if they have none.
        resetting: Those that spend the next step on a reset, counted from `start`.
        stepped: Those in the step that is under way, counted likewise. None for all.
        request: For that step.
        early_reset: The reset that the worker did right after its last step.
    """

    number: int
    start: int
    size: int
    incarnation: int | None = None
    resetting: list[int] = dataclasses.field(default_factory=list)
    stepped: list[int] | None = None
    request: Request | None = None
    early_reset: WasReset | None = None

    def own(self, lanes: np.ndarray) -> list[int]:
        """Those of the group's ascending `lanes` that are here, counted from `start`."""
        first, stop = lanes.searchsorted([self.start, self.start + self.size]).tolist()
        return (lanes[first:stop] - self.start).tolist()


class GroupEnv:
    """A BatchedEnv whose steps run in other processes, while this one does something else.

    If a worker is lost, its lanes spend that tick `resetting`, and start new episodes in the
    process that replaces it. Results are copied out of shared memory only after their message.

    Attributes:
        lane_numbers: Its lanes among all the sampler's.
        worker_numbers: The workers that have lanes in it.
    """

    _observations: Columns | None

    def __init__(self, processes: EnvProcesses, group: int, state: State | None) -> None:
        self._processes, self._group = processes, group
        self._parts: list[_Part] = []
        numbers: list[int] = []
        for number, first in enumerate(processes.first_lanes()[:-1]):
            sizes = processes.group_sizes(number)
            if size := sizes[group]:
                self._parts.append(_Part(number, len(numbers), size))
                first += sum(sizes[:group])
                numbers += range(first, first + size)
        facts = processes.facts
        self.lane_numbers = np.array(numbers, np.int64)
        self.worker_numbers = [part.number for part in self._parts]
        self.spec = common_spec([each.spec for each in facts])
        self.limits = np.concatenate([each.limits for each in facts])[self.lane_numbers]
        self.has_reset_ticks = any(each.has_reset_ticks for each in facts)
        self._gives_info_columns = any(each.is_vector_env for each in facts)
        self._seeds: dict[int, list[int]] = {}  # by worker, until its lanes have been reset
        self._rewards = np.zeros(0, np.float32)  # the latest, whose form lost lanes' zeros take
        self.restart()
        if state is not None:
            self._seeds, self._rewards = state["seeds"], state["rewards"]
            self._observations = state["observations"]
            for part, own in zip(self._parts, state["workers"]):
                part.incarnation, part.resetting = own
            self._gather_resetting()

    def state(self) -> State:
        return {
            "seeds": self._seeds,
            "observations": self._observations,
            "rewards": self._rewards,
            "workers": [(part.incarnation, part.resetting) for part in self._parts],
        }

    def seed(self, seeds: Sequence[int]) -> None:
        for part in self._parts:
            if own := list(seeds[part.start : part.start + part.size]):
                self._seeds[part.number] = own

    def restart(self) -> None:
        self._observations = None
        self.resetting = NO_LANES
        # A worker answers a step that is still under way before it sees anything else.
        self._parts = [_Part(part.number, part.start, part.size) for part in self._parts]

    def has_false_records(self) -> bool:
        return any(each.has_false_records for each in self._processes.facts)

    def note_losses(self) -> None:
        """Let the lanes of workers that have been lost since the last step ask for a reset."""
        for part in filter(self._is_lost, self._parts):
            part.resetting = list(range(part.size))
        self._gather_resetting()

    def give_up(self, lanes: np.ndarray) -> np.ndarray:
        """Treat the workers that have any of the sampler's `lanes` here as lost.

        Returns the numbers of all the lanes that they have here.
        """
        taken = [NO_LANES]
        for part in self._parts:
            own = self.lane_numbers[part.start : part.start + part.size]
            if np.isin(own, lanes).any():
                part.incarnation = _NO_INCARNATION
                taken.append(own)
        self.note_losses()
        return np.concatenate(taken)

    def reset(self, lanes: np.ndarray) -> ResetResult:
        answers: dict[int, WasReset] = {}
        due = [part for part in self._parts if part.resetting or part.own(lanes)]
        incarnations = [part.incarnation for part in due]
        while waiting := [part for part in due if part.number not in answers]:
            self._processes.replace_lost()
            asked = [(part, self._ask_to_reset(part, lanes)) for part in waiting]
            replies = iter(self._processes.wait([request for _, request in asked if request]))
            for part, request in asked:
                answer, part.early_reset = next(replies) if request else part.early_reset, None
                if answer is not None:
                    answers[part.number], part.resetting = answer, answer[3]
                    self._seeds.pop(part.number, None)
        self._gather_resetting()
        result = self._take_resets([(part, answers[part.number]) for part in due])
        replaced = [
            part for part, old in zip(due, incarnations) if old not in (None, part.incarnation)
        ]
        if replaced:
            result.lost = np.concatenate([part.start + np.arange(part.size) for part in replaced])
        return result

    def start_step(self, actions: Columns, lanes: np.ndarray | None, resets_follow: bool) -> None:
        self._stepped_lanes = lanes
        for part in self._parts:
            stepped = None if lanes is None else part.own(lanes)
            part.stepped = None if stepped is None or len(stepped) == part.size else stepped
            part.request = None
            if part.stepped != [] and part.incarnation is not None and not self._is_lost(part):
                (mailbox := self._mailboxes(part).actions).clear()
                rows = slice(part.start, part.start + part.size)
                own = actions[rows] if type(actions) is np.ndarray else columns.take(actions, rows)
                call = self._group, mailbox.post(own), part.stepped, resets_follow
                part.request = self._processes.send(part.number, call)

    def finish_step(self) -> StepResult:
        replies = iter(self._processes.wait([part.request for part in self._parts if part.request]))
        observations: list[Columns] = []
        rewards: list[Columns] = []
        infos: list[tuple[int, StepInfos | None]] = []
        ended: list[int] = []
        end_types: list[int] = []
        lost: list[int] = []
        without_final: list[int] = []
        for part in self._parts:
            answer: Stepped | None = next(replies) if part.request else None
            part.request = None
            stepped = range(part.size) if part.stepped is None else part.stepped
            if answer is not None:
                mailbox = self._mailboxes(part).results
                observations.append(mailbox.read(answer[0]))
                rewards.append(mailbox.read(answer[1]))
                ended += [part.start + lane for lane in answer[2]]
                end_types += answer[3]
                part.early_reset = answer[5]
                if answer[6]:
                    without_final += [part.start + lane for lane in answer[2]]
            elif stepped:
                part.resetting = list(stepped)
                lost += [part.start + lane for lane in stepped]
            if stepped:
                infos.append((len(stepped), answer and answer[4]))
        lanes = self._stepped_lanes
        if lost:
            self._gather_resetting()
            lanes = np.setdiff1d(np.arange(len(self.limits)) if lanes is None else lanes, lost)
        return StepResult(
            self._take_observations(lanes, observations),
            self._take_rewards(lanes, rewards),
            np.array(ended) if ended else NO_LANES,
            end_types,
            self._joined_infos(infos),
            np.array(without_final) if without_final else None,
        )

    def _is_lost(self, part: _Part) -> bool:
        """Whether its episodes ran in a process that is gone."""
        known = part.incarnation
        return known is not None and known != self._processes.incarnation(part.number)

    def _mailboxes(self, part: _Part) -> Mailboxes:
        return self._processes.mailboxes[part.number][self._group]

    def _ask_to_reset(self, part: _Part, lanes: np.ndarray) -> Request | None:
        """None if the worker has done it already. After a loss, all its lanes start again."""
        is_lost = self._is_lost(part)
        if part.early_reset is not None and not is_lost:
            return None
        own = list(range(part.size)) if is_lost else part.own(lanes)
        call = Reset(self._group, own, restarts=is_lost or part.incarnation is None)
        part.incarnation = self._processes.incarnation(part.number)
        if part.number in self._seeds:
            self._processes.send(part.number, Seed(self._group, self._seeds[part.number]))
        return self._processes.send(part.number, call)

    def _take_resets(self, answers: list[tuple[_Part, WasReset]]) -> ResetResult:
        answers = [(part, answer) for part, answer in answers if answer[1]]
        ready = np.array([part.start + lane for part, answer in answers for lane in answer[1]], int)
        if answers:
            views = [self._mailboxes(part).results.read(each[0]) for part, each in answers]
            rows = columns.concatenate(views, "observations")
            if self._observations is None:
                # A lane that has not begun shows a real observation, which any policy can take.
                source = np.zeros(len(self.limits), np.int64)
                source[ready] = np.arange(len(ready))
                self._observations = columns.take(rows, source)
            else:
                self._observations = columns.put(self._observations, ready, rows)
        assert self._observations is not None, "the first reset has a lane"
        sizes = [len(answer[1]) for _, answer in answers]
        infos = concatenate_infos([answer[2] for _, answer in answers], sizes)
        return ResetResult(self._observations, ready, infos)

    def _take_observations(self, lanes: np.ndarray | None, views: list[Columns]) -> Columns:
        """Those of all lanes, given the new rows of `lanes`."""
        assert self._observations is not None, "a reset comes first"
        if lanes is None:
            self._observations = columns.concatenate(views, "observations")
        else:
            self._observations = columns.snapshot(self._observations)
            if views:
                rows = columns.concatenate(views, "observations")
                self._observations = columns.put(self._observations, lanes, rows)
        return self._observations

    def _take_rewards(self, lanes: np.ndarray | None, views: list[Columns]) -> np.ndarray:
        """Those of all lanes: zeros outside `lanes`."""
        if views:
            self._rewards = np.asarray(columns.concatenate(views, "rewards"))
        if lanes is None:
            return self._rewards
        blank = columns.zeros(self._rewards, len(self.limits))
        return columns.put(blank, lanes, self._rewards) if views else blank

    def _joined_infos(self, parts: list[tuple[int, StepInfos | None]]) -> StepInfos:
        """From the number of lanes that each worker stepped, and their infos."""
        if self._gives_info_columns:
            given = [stack_infos(own) if isinstance(own, list) else own or {} for _, own in parts]
            return concatenate_infos(given, [count for count, _ in parts])
        rows: list[Info] = []
        for count, own in parts:
            rows += own if isinstance(own, list) else [columns.EMPTY] * count
        return rows

    def _gather_resetting(self) -> None:
        lanes = [part.start + lane for part in self._parts for lane in part.resetting]
        self.resetting = np.array(lanes) if lanes else NO_LANES
