"""What a game's ending trajectories say of the game: each team's sums, and who never acted."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from trajkit._engine.games.records import UNPLAYED, Unplayed, Visit
from trajkit._engine.games.roster import Roster
from trajkit._engine.totalling import Totaller, with_totals
from trajkit._state import State
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import TERMINAL, InfoMapping, has_ending, logged, stack_infos

_Carriers = dict[int, dict[Hashable, list[int]]]  # by game and team: the trajectories that end


class Sums(NamedTuple):
    """Of some of a team's steps in one game."""

    total: float = 0.0
    length: int = 0
    terminated: bool = False
    success: bool = False
    task_name: object = None
    task_id: object = None

    def plus(self, later: "Sums") -> "Sums":
        return Sums(
            self.total + later.total,
            self.length + later.length,
            self.terminated or later.terminated,
            self.success or later.success,
            later.task_name if self.task_name is None else self.task_name,
            later.task_id if self.task_id is None else self.task_id,
        )


class Note(NamedTuple):
    """What becomes a dict in `episode_totals[kind]`."""

    kind: str
    game_id: int
    team: Hashable
    number: int
    sums: Sums


@dataclasses.dataclass
class GameSums:
    """Each team's sums so far, and how many agents have ended without acting."""

    teams: dict[Hashable, Sums] = dataclasses.field(default_factory=dict)
    n_unplayed: int = 0

    def add(self, team: Hashable, sums: Sums) -> None:
        self.teams[team] = self.teams.get(team, Sums()).plus(sums)

    def with_task(self, sums: Sums) -> Sums:
        """An agent that never acted may have had no info to name it."""
        for own in self.teams.values():
            if sums.task_name is None and sums.task_id is None:
                sums = sums._replace(task_name=own.task_name, task_id=own.task_id)
        return sums


class Scorer:
    """Gives the batches of a worker's games their `episode_totals`.

    A note about a team is carried by that team's trajectories that end in the same game and batch.
    If there are none, the other teams' carry it. If no trajectory ends, it waits for one.
    """

    def __init__(self) -> None:
        self._totallers: dict[Hashable, Totaller] = {}
        self._games: dict[int, GameSums] = {}  # the open ones that were seen from their start
        self._waiting: list[Note] = []

    def state(self) -> State:
        """The sums so far."""
        totals = {team: totaller.state() for team, totaller in self._totallers.items()}
        return {"totals": totals, "open_games": self._games, "notes": self._waiting}

    def load(self, state: State) -> None:
        """Go on with those of a state."""
        self._totallers = {team: Totaller(own) for team, own in state["totals"].items()}
        self._games, self._waiting = state["open_games"], state["notes"]

    def scored(
        self, games: TrajectoryBatch, batches: Mapping[Hashable, TrajectoryBatch], roster: Roster
    ) -> dict[Hashable, TrajectoryBatch]:
        """The teams' `batches`, which were split from `games`, with their totals."""
        assert games.provenance is not None
        ids = games.provenance["episode_id"].tolist()
        for game_id, start_step in zip(ids, games.provenance["start_step"].tolist()):
            if not start_step:
                self._games[game_id] = GameSums()
        carriers: _Carriers = {}
        for team, batch in batches.items():
            self._add_steps(team, batch, carriers)
        notes = [*self._waiting, *self._note_unplayed(games, ids, roster)]
        known, self._games = self._games, {}
        for game_id, is_over in zip(ids, has_ending(games).tolist()):
            if (game := known.get(game_id)) is not None and not is_over:
                self._games[game_id] = game
            elif game is not None:
                for team, sums in game.teams.items():
                    notes.append(Note("teams", game_id, team, 0, game.with_task(sums)))

        totals = {
            team: self._totallers.setdefault(team, Totaller()).add(batch)
            for team, batch in batches.items()
        }
        self._waiting, team_numbers = [], {team: own[0] for team, own in roster.teams.items()}
        for note in notes:
            deliveries = list(self._deliveries(note, team_numbers.get(note.team), carriers))
            if not deliveries:
                self._waiting.append(note)
            for team, rows, entry in deliveries:
                cells = totals[team].setdefault(note.kind, np.empty(len(batches[team]), object))
                for row in rows:
                    cells[row] = (*(cells[row] or ()), entry)
        return {team: with_totals(batch, totals[team]) for team, batch in batches.items()}

    def _add_steps(self, team: Hashable, batch: TrajectoryBatch, carriers: _Carriers) -> None:
        assert batch.provenance is not None
        returns = np.add.reduceat(batch.rewards, batch._starts)
        if (pay := logged.early_pay(batch.episode_infos)) is not None:
            returns += pay * (batch.provenance["start_step"] == 0)
        end_types = batch.step_types[batch._stops - 1]
        figures = _figures(batch.env_infos, batch._starts, batch.episode_infos)
        columns = [returns, batch.lengths, end_types == TERMINAL, *figures]
        game_ids = cast(np.ndarray, batch.episode_infos["game_id"]).tolist()
        for row, sums in enumerate(zip(*[column.tolist() for column in columns])):
            if game := self._games.get(game_ids[row]):
                game.add(team, Sums(*sums))
            if end_types[row] >= TERMINAL:
                carriers.setdefault(game_ids[row], {}).setdefault(team, []).append(row)

    def _note_unplayed(
        self, games: TrajectoryBatch, ids: Sequence[int], roster: Roster
    ) -> Iterator[Note]:
        cells = cast(Sequence[Unplayed | None], games.env_infos.get(UNPLAYED, ()))
        for game_id, cell in zip(np.repeat(ids, games.lengths).tolist(), cells):
            if cell is not None and (game := self._games.get(game_id)):
                for visit in cell.visits:
                    team, sums = roster.team_of[visit.agent], game.with_task(_sums_of(visit))
                    game.add(team, sums)
                    game.n_unplayed += 1
                    yield Note("unplayed", game_id, team, game.n_unplayed, sums)

    def _deliveries(
        self, note: Note, team_number: int | None, carriers: _Carriers
    ) -> Iterator[tuple[Hashable, list[int], dict[str, object]]]:
        """The trajectories that are to carry a note, by team, and the dict that they get."""
        total, *others = note.sums
        entry = {
            "return": total,
            **dict(zip(Sums._fields[1:], others)),
            "number": note.number,
            "team_number": team_number,
        }
        by_team = carriers.get(note.game_id, {})
        if not by_team and note.game_id not in self._games:  # no more will end in that game
            by_team, entry["game_id"] = next(iter(carriers.values()), {}), note.game_id
        if note.team in by_team:
            yield note.team, by_team[note.team], entry
        else:
            yield from (
                (team, rows, {**entry, "team": note.team}) for team, rows in by_team.items()
            )


def _sums_of(visit: Visit) -> Sums:
    figures = _figures(stack_infos([visit.info]), np.zeros(1, np.int64), {})
    success, task_name, task_id = (column.item() for column in figures)
    return Sums(visit.reward, 0, visit.step_type == TERMINAL, success, task_name, task_id)


def _figures(infos: InfoMapping, starts: np.ndarray, first_infos: InfoMapping) -> list[np.ndarray]:
    """`[N]` each: the trajectories' success, task name and task id."""
    found, blank = logged.totals_of(infos, starts), np.empty(len(starts), object)
    tasks = logged.with_reset_tasks(
        {key: found.get(key, blank) for key in logged.TASK_KEYS}, first_infos
    )
    return [found.get("success", np.zeros(len(starts), bool)), *tasks.values()]
