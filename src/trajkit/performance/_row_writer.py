"""Setting up dowel's outputs for a run."""

from __future__ import annotations

import contextlib
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from dowel import LogOutput, StdOutput, TabularInput, logger, tabular

from trajkit._state import State, Stateful, publish
from trajkit.performance._csv_cells import LOG_NAME
from trajkit.performance._csv_log import CsvOutput, LogPosition, as_scalar, scalars
from trajkit.performance._log import TABLE_LOCK, refusing_repeats
from trajkit.performance._read_log import read_log
from trajkit.performance._tensorboard import TensorBoard

RowFunction: TypeAlias = Callable[[dict[str, Any]], object]
"""Takes a row. Whether a value is a number or text is up to the code that recorded it."""


class RowWriter(Stateful):
    """What `log_to` gives. Its pickle holds the log's position, for `log_to(resume=)`."""

    _NOT_STORED = ("_saved", "_csv", "_tensorboard")

    def __init__(self, position: LogPosition, next_step: int) -> None:
        self._saved = position, next_step
        self._csv: CsvOutput | None = None
        self._tensorboard: TensorBoard | None = None

    def __call__(
        self,
        row: Mapping[str, object] | int | None = None,
        /,
        step: int | None = None,
        **values: object,
    ) -> None:
        """Add the values to the table, log it as a row, flush the outputs and clear the table.

        Give values by keyword, or as a dict: `write_row({"Train/Loss": loss}, Epochs=4)`. `step`
        is for TensorBoard, and may come first in place of the dict.
        """
        if isinstance(row, Mapping):
            values = {**row, **values}
        elif row is not None and step is None:
            step = row
        elif row is not None:
            raise TypeError(
                f"Write write_row(values, step=...), but got {row!r:.40} and {step!r:.40}"
            )
        if not isinstance(as_scalar(step), numbers.Real | None):
            raise TypeError(
                f"step must be a number, but got {step!r:.60}. Give the values to log as one dict, "
                "or by keyword."
            )
        if self._tensorboard is not None:
            self._tensorboard.check_process()  # before any other output has written
        with TABLE_LOCK:
            for key, value in values.items():
                tabular.record(key, as_scalar(value))
            logger.log(tabular)
            logger.dump_all(step)
            tabular.clear()

    def _to_state(self) -> State:
        position, next_step = self._progress()
        return {"position": position._asdict(), "next_step": next_step}

    def _from_state(self, state: State) -> None:
        RowWriter.__init__(self, LogPosition(**state["position"]), state["next_step"])

    def _progress(self) -> tuple[LogPosition, int]:
        with TABLE_LOCK:
            if self._csv is None:
                return self._saved
            position = self._csv._position()
            if self._tensorboard is None:
                return position, position.n_rows
            self._tensorboard.dump()
            return position, self._tensorboard.next_step


@contextlib.contextmanager
def log_to(
    directory: str | os.PathLike[str],
    *,
    console: bool = True,
    tensorboard: bool | str = False,
    outputs: Iterable[LogOutput | RowFunction] = (),
    resume: RowWriter | None = None,
) -> Iterator[RowWriter]:
    """Send `dowel.logger` to the console and to `directory/progress.csv` within a `with` block.

    It gives a writer, to call as `write_row(step=None, **values)` or `write_row(dict)`. That
    writes a row of those values, and of all that was logged since the last row. An existing log is
    continued. Outputs that were added elsewhere stay as they are.

    Args:
        directory: Made if it is missing.
        console: Print tables and messages, unless the logger already does.
        tensorboard: Write TensorBoard events in `directory` too. Their step is `step` if given,
            else the row's number in the CSV, from 0. Give a column's name, such as
            "TotalEnvSteps", to have that in place of the row's number.
        outputs: More dowel outputs, which are closed at the end, or functions that take each
            row as a dict of Python numbers and text.
        resume: A writer from a checkpoint. Rows that were written after it was saved move to
            `progress.discarded-*.csv`, and TensorBoard drops them. The block gives that writer.

    Raises:
        ValueError: The log does not begin with the rows that `resume` had written.
    """
    if resume is not None and not isinstance(resume, RowWriter):
        raise TypeError(
            "resume must be the writer that log_to gave, as loaded from a checkpoint, or None, "
            f"but got {resume!r:.60}"
        )
    others = _as_outputs(outputs)
    path = Path(directory, LOG_NAME)
    csv_output = CsvOutput(path)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(csv_output.close)
        writer = resume or RowWriter(LogPosition(0, 0, 0), csv_output._n_rows)
        position, next_step = writer._progress()
        if resume is not None:
            csv_output._rewind(position)
        events = None
        if tensorboard:
            column = tensorboard if isinstance(tensorboard, str) else None
            next_step = _step_after(path, column) if column else next_step
            events = TensorBoard(os.fspath(directory), next_step, column)
            cleanup.callback(events.close)
            if resume is not None:
                events.drop_later_steps()
        for output in others:
            cleanup.callback(output.close)
        writer._csv, writer._tensorboard = csv_output, events

        added: list[LogOutput] = [csv_output]
        if console and not logger.has_output_type(StdOutput):
            added.append(_Console())
        added += [events, *others] if events else others
        with TABLE_LOCK:
            logger._outputs = [*logger._outputs, *added]
        cleanup.callback(_remove_outputs, added)
        cleanup.enter_context(refusing_repeats())
        yield writer
        if unwritten := [key for key in tabular.as_dict.copy() if key not in tabular._recorded]:
            warnings.warn(
                f"{unwritten[0]!r} was recorded but never written. Write `with log_to(directory) "
                "as write_row:`, and call write_row() at the end of each iteration.",
                stacklevel=3,
            )


def _remove_outputs(outputs: list[LogOutput]) -> None:
    # dowel removes outputs only by type, which would take those of an outer block too.
    with TABLE_LOCK:
        logger._outputs = [output for output in logger._outputs if output not in outputs]


def _as_outputs(outputs: Iterable[LogOutput | RowFunction]) -> list[LogOutput]:
    if not isinstance(outputs, Iterable):
        raise TypeError(f"outputs must be a list: write outputs=[...] around {outputs!r:.60}")
    checked = []
    for output in outputs:
        is_output_class = isinstance(output, type) and issubclass(output, LogOutput)
        if is_output_class or not (isinstance(output, LogOutput) or callable(output)):
            raise TypeError(
                "Each of outputs must be an instance of a dowel output, or a function of a row's "
                f"dict, but got {output!r:.60}"
            )
        checked.append(output if isinstance(output, LogOutput) else _FunctionOutput(output))
    return checked


def _step_after(path: Path, column: str) -> int:
    """One more than the column's last number in the log, or 0."""
    steps = read_log(path, decimal=".").get(column, np.zeros(0))
    steps = steps[:0] if steps.dtype == object else steps[np.isfinite(steps)]
    return int(steps[-1]) + 1 if len(steps) else 0


class _Console(StdOutput):
    def record(self, data: str | TabularInput, prefix: str = "") -> None:
        if isinstance(data, TabularInput):
            # dowel passes over 0-d arrays and tensors.
            values, data = data.as_dict.copy(), TabularInput()
            for key, value in values.items():
                data.record(key, as_scalar(value))
        super().record(data, prefix)


class _FunctionOutput(LogOutput):
    def __init__(self, function: RowFunction) -> None:
        self._function = function

    @property
    def types_accepted(self) -> tuple[type, ...]:
        return (TabularInput,)

    def record(self, data: TabularInput, prefix: str = "") -> None:
        row = {
            key: value.item() if isinstance(value, np.generic) else value
            for key, value in scalars(data).items()
            if value is not None
        }
        if row:
            self._function(row)


publish(__name__)
