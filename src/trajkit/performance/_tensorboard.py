"""A TensorBoard output that loses no row to a kill, and can drop those after a checkpoint."""

from __future__ import annotations

import math
import numbers
import os
import time
import warnings

from dowel import TabularInput, TensorBoardOutput
from tensorboardX import FileWriter, SummaryWriter
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from trajkit.performance._csv_log import as_scalar


class _EventFile(FileWriter):
    """Writes each event at once. tensorboardX's own queues them, and `flush` does not wait."""

    def __init__(self, directory: str) -> None:
        # Names have whole seconds, so a second file within one would overwrite the first.
        self.event_writer = EventsWriter(os.path.join(directory, "events"), f".{time.time_ns()}")
        self.event_writer.add_event = self.event_writer.write_event
        self._default_metadata: dict[str, object] = {}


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

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "This log's TensorBoard file belongs to the parent process. Open a log in another "
                "directory in the child, or write rows in the parent only."
            )

    def record(self, data: TabularInput, prefix: str = "") -> None:
        self.check_process()
        self.dump()
        self._row = {key: as_scalar(value) for key, value in data.as_dict.copy().items()}
        data.mark_all()

    def dump(self, step: int | None = None) -> None:
        row, self._row = self._row, None
        if row is None or os.getpid() != self._process:
            return
        step = self._step_of(row) if step is None else step
        for key, value in row.items():
            is_nan = isinstance(value, numbers.Real) and value != value
            if not is_nan and not isinstance(value, str | bytes):
                self._record_kv(key, value, step)
        self._writer.events.flush()
        self.next_step = int(step) + 1

    def close(self) -> None:
        if getattr(self, "_is_open", False):  # dowel also closes an output whose constructor failed
            self.dump()
            self._is_open = False
            self._writer.events.close()

    def _step_of(self, row: dict[str, object]) -> int:
        if self._step_column is None:
            return self.next_step
        value = row.get(self._step_column)
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return int(float(value))
        if row and not self.next_step:
            warnings.warn(
                f"TensorBoard takes its step from {self._step_column!r}, which no row has had a "
                f"number for, so the step is 0. This row has {list(row)!r:.200}",
                stacklevel=2,
            )
        return max(self.next_step - 1, 0)
