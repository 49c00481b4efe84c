"""A TensorBoard output that loses no row to a kill, and can drop those after a checkpoint."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import time
from pathlib import Path

import numpy as np
from dowel import Histogram, TabularInput, TensorBoardOutput
from tensorboardX import FileWriter, SummaryWriter
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from trajkit.performance._csv_log import encodable
from trajkit.performance._row_values import is_chart, is_scalar, parts_of


class _EventFile(FileWriter):
    """Writes each event at once. tensorboardX's own queues them, and `flush` does not wait."""

    def __init__(self, directory: str) -> None:
        # Names have whole seconds, so a second file within one would overwrite the first.
        self.event_writer = EventsWriter(os.path.join(directory, "events"), f".{time.time_ns()}")
        self.event_writer.add_event = self.event_writer.write_event
        self._default_metadata: dict[str, object] = {}
        self.tag = ""

    def add_summary(
        self, summary: Summary, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        for value in summary.value:
            value.tag = self.tag  # tensorboardX makes `x_0` of both `x>0` and `x<0`
        super().add_summary(summary, global_step, walltime)


class _Summaries(SummaryWriter):
    def __init__(self, directory: str) -> None:
        self.events = _EventFile(directory)
        super().__init__(directory)

    def _get_file_writer(self) -> FileWriter:
        return self.events


class TensorBoard(TensorBoardOutput):
    """dowel's output, which on its own fails on text and reads the table only when dumped.

    Args:
        directory: Where the events go.
        next_step: A step above all that the log has so far.
        step_column: The key that has each row's step. Without one, steps count up.
    """

    def __init__(self, directory: str, next_step: int, step_column: str | None) -> None:
        self.next_step = next_step
        self._step_column = step_column
        self._has_step = next_step > 0
        self._histogram_samples = 1000
        self._row: dict[str, object] | None = None
        self._process = os.getpid()
        self._writer = _Summaries(directory)
        self._writer.events.flush()
        self._is_open = True

    @property
    def types_accepted(self) -> tuple[type, ...]:
        return (TabularInput,)

    def drop_later_steps(self) -> None:
        """Make TensorBoard forget what earlier files have from `next_step` on."""
        restart = Event(session_log=SessionLog(status=SessionLog.START))
        for _ in range(2):  # it takes the first that it sees for a start, not a restart
            self._writer.events.add_event(restart, self.next_step)
        self._writer.events.flush()

    def start_over(self) -> None:
        self.next_step, self._has_step = 0, False

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "This log's TensorBoard file belongs to the parent process. Open a log in another "
                "directory in the child, or write rows in the parent only."
            )

    def record(self, data: TabularInput, prefix: str = "") -> None:
        self.check_process()
        self.dump()
        self._row = {}
        for key, value in data.as_dict.copy().items():
            self._row |= (parts := dict(parts_of(key, value)))
            if all(is_scalar(own) or is_chart(own) for own in parts.values()):
                data.mark(key)

    def dump(self, step: int | None = None) -> None:
        row, self._row = self._row, None
        if row is None or os.getpid() != self._process:
            return
        step = self._step_of(row, step)
        for key, value in row.items():
            self._writer.events.tag = encodable(key)
            if isinstance(value, numbers.Real | np.bool_):
                if not math.isnan(value):
                    self._record_kv(key, float(value), step)
            elif isinstance(value, Histogram):
                samples = np.asarray(value, np.float64)
                if len(samples := samples[np.isfinite(samples)]):
                    edges = self._writer.default_bins
                    self._record_kv(key, Histogram(samples.clip(edges[0], edges[-1])), step)
            elif is_chart(value):
                self._record_kv(key, value, step)
        self._writer.events.flush()
        self.next_step = int(step) + 1

    def close(self) -> None:
        if getattr(self, "_is_open", False):  # dowel also closes an output whose constructor failed
            self._is_open = False
            with contextlib.closing(self._writer.events):
                self.dump()

    def _step_of(self, row: dict[str, object], given: int | None) -> int:
        if self._step_column is None:
            return self.next_step if given is None else given
        value = row.get(self._step_column)
        if isinstance(value, numbers.Real) and math.isfinite(value):
            self._has_step = True
            return int(float(value)) if given is None else given
        if given is None and row and not self._has_step:
            raise ValueError(
                f"TensorBoard takes its step from {self._step_column!r}, which no row has had a "
                f"number for. This row has {list(row)!r:.200}. Record that column, or until you "
                "do, give the step: write_row(step=0)."
            )
        return max(self.next_step - 1, 0) if given is None else given


def event_files(log: Path, directory: Path) -> list[Path]:
    """Those that were begun before the log's last row. A later one is a new run's own."""
    written = log.stat().st_mtime + 1
    return [
        path
        for path in directory.glob("events.out.tfevents.*")
        if not (began := path.name.split(".")[3]).isdecimal() or int(began) <= written
    ]
