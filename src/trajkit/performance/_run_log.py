"""A run's own files: whether it goes on from an earlier run, and what it has yet to write."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Collection, Mapping
from pathlib import Path

from dowel import LogOutput, TabularInput, tabular

from trajkit.performance._csv_log import CsvOutput, LogPosition
from trajkit.performance._find_logs import LOG_NAME, RANK_LOG_NAME
from trajkit.performance._row_values import flattened, is_scalar, parts_of
from trajkit.performance._tensorboard import TensorBoard, event_files


class RunLog(LogOutput):
    """The CSV file and the TensorBoard events of one `log_to` block.

    Attributes:
        is_new: Whether the run has yet to write its first row, and so may start over.
    """

    def __init__(self, directory: Path, name: str = LOG_NAME) -> None:
        self.csv = CsvOutput(directory / name)
        self._stem = Path(name).stem
        self.events: TensorBoard | None = None
        self.is_new = True
        self._replaced: list[TabularInput] = []  # kept until the block writes a row
        self._directory = directory.resolve()
        self._earlier_events = event_files(self.csv._path, self._directory)
        self._iteration_keys: set[str] = set()
        self._has_written = False
        self._seen = tabular.as_dict.copy()  # as the block began, or as it was last written

    @property
    def types_accepted(self) -> tuple[type, ...]:
        return (TabularInput,)

    def record(self, data: TabularInput, prefix: str = "") -> None:
        if self.events:
            self.events.check_process()  # before anything is written
        self._add_row(data)
        if data is tabular:
            self._seen = tabular.as_dict.copy()
        if self.events:
            self.events.record(data)

    def dump(self, step: int | None = None) -> None:
        if self.events:
            self.events.dump(step)

    def watch(self, figures: Mapping[str, object]) -> None:
        """Look at figures that are about to go in the table, for those that they would replace."""
        table = tabular.as_dict
        keys = [key for key in figures if _is_iteration(key)]
        waiting = self._iteration_keys.intersection(keys, table) - tabular._recorded
        for key in waiting:
            if table[key] == figures[key]:
                raise ValueError(
                    f"{key} {table[key]} is logged already, and those figures would be lost. Give "
                    "the second call another prefix, call write_row() between the two, or log "
                    "both batches as one: TrajectoryBatch.concatenate(a, b)."
                )
        if waiting and not self._has_written:
            self._replaced.append(TabularInput())
            self._replaced[-1].as_dict.update({key: table[key] for key in figures if key in table})
        self._iteration_keys.update(keys)

    def has_unwritten(self) -> bool:
        """Whether the table has a value that was recorded in this block, and is in no row."""
        table, seen = tabular.as_dict.copy(), self._seen
        if self._has_written and any(
            all(is_scalar(own) for _, own in parts_of(key, table[key]))
            for key in table.keys() - tabular._recorded
        ):
            return True
        return any(key not in seen or value is not seen[key] for key, value in table.items())

    def write_replaced(self) -> None:
        """If the block never wrote a row, save the figures that later ones replaced."""
        for figures in self._replaced:
            self._add_row(figures)

    def _add_row(self, data: TabularInput) -> None:
        data = flattened(data)
        if self.is_new and data.as_dict:
            self.csv._claim()
            if self._starts_over(data.as_dict):
                self._move_aside()
        n_rows = self.csv._n_rows
        self.csv.record(data)
        if self.csv._n_rows != n_rows:
            self.is_new, self._has_written, self._replaced = False, True, []

    def _starts_over(self, row: Mapping[str, object]) -> bool:
        now = {key: value for key, value in row.items() if isinstance(value, numbers.Real)}
        ours, theirs = _iterations(now), _iterations(self.csv._names)
        pairs = [(key, key) for key in ours] + [*itertools.product(ours[:1], theirs[:1])]
        for own, old in [*pairs, ("TotalEnvSteps", "TotalEnvSteps")]:
            if own in now and (first := next(self.csv._numbers(old), None)) is not None:
                return float(now[own]) <= first
        return False

    def _move_aside(self) -> None:
        """The log goes last, so that the next run finishes a move that a kill has cut short."""
        earlier = f"{self._stem}.earlier.csv"  # a name that no search for logs finds
        folders = (self._directory / f"earlier-{number}" for number in itertools.count(1))
        folder = next(folder for folder in folders if not (folder / earlier).exists())
        folder.mkdir(exist_ok=True)
        for path in [*self._earlier_events, *self._directory.glob(f"{self._stem}.discarded-*")]:
            if path.exists():
                path.replace(folder / path.name)
        self.csv._move_rows(LogPosition(0, 0, 0), folder / earlier)
        if self.events:
            self.events.start_over()


class OtherRankLog(RunLog):
    """The rows of a rank other than 0, in a file of their own. Messages and charts are dropped."""

    def __init__(self, directory: Path, rank: int) -> None:
        super().__init__(directory, RANK_LOG_NAME.format(rank))
        self._earlier_events = []  # which are rank 0's

    @property
    def types_accepted(self) -> tuple[type, ...]:
        return str, TabularInput  # or dowel warns of each message

    def record(self, data: str | TabularInput, prefix: str = "") -> None:
        if isinstance(data, TabularInput):
            super().record(data)
            data.mark_all()


def _is_iteration(key: str) -> bool:
    return key.rpartition("/")[2] == "Iteration"


def _iterations(keys: Collection[str]) -> list[str]:
    return sorted(filter(_is_iteration, keys), key=lambda key: "/" in key)
