"""Setting up dowel's outputs for a run."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from dowel import LogOutput, StdOutput, TabularInput, logger, tabular

from trajkit._state import State, Stateful, publish
from trajkit._util.arguments import check_count
from trajkit._util.ranks import rank_and_size
from trajkit.performance._csv_log import LogPosition
from trajkit.performance._log import TABLE_LOCK, watching
from trajkit.performance._row_values import (
    MOST_ELEMENTS,
    as_scalar,
    flattened,
    is_chart,
    is_scalar,
    parts_of,
)
from trajkit.performance._run_log import OtherRankLog, RunLog
from trajkit.performance._tensorboard import TensorBoard

RowFunction: TypeAlias = Callable[[dict[str, Any]], object]
"""Takes a row. Whether a value is a number or text is up to the code that recorded it."""

# The outputs of each open block, other than the console, which all share.
_blocks: dict[RunLog, list[LogOutput]] = {}


class RowWriter(Stateful):
    """What `log_to` gives. Its pickle holds the log's position, for `log_to(resume=)`."""

    _NOT_STORED = ("_saved", "_log")

    def __init__(self, position: LogPosition, next_step: int) -> None:
        self._saved = position, next_step, False
        self._log: RunLog | None = None

    def __call__(
        self,
        row: Mapping[str, object] | int | None = None,
        /,
        step: int | None = None,
        **values: object,
    ) -> None:
        """Add the values to the table, log it as a row, flush the outputs and clear the table.

        Give values by keyword, or as a dict: `write_row({"Train/Loss": loss}, Epochs=4)`. `step`
        is for TensorBoard, and may come first in place of the dict. A value that is itself a dict,
        or an array of up to 100 elements, gets a column for each. Other objects are logged as text,
        but a `dowel.Histogram` or a figure goes only to TensorBoard.
        """
        if isinstance(row, Mapping):
            values = {**row, **values}
        elif row is not None and step is None:
            step = row
        elif row is not None:
            raise TypeError(
                f"Write write_row(values, step=...), but got {row!r:.40} and {step!r:.40}"
            )
        if isinstance(step, list | tuple) or not isinstance(as_scalar(step), numbers.Real | None):
            raise TypeError(
                f"step must be a number, but got {step!r:.60}. Give the values to log as one dict, "
                "or by keyword."
            )
        with TABLE_LOCK:
            others = [each for log, own in _blocks.items() if log is not self._log for each in own]
            is_open = self._log in _blocks
            outputs = [each for each in logger._outputs if not is_open or each not in others]
            if not outputs:
                raise RuntimeError(
                    "No log is open, so this row would be lost. Call write_row inside its "
                    "`with log_to(directory) as write_row:` block."
                )
            for key, value in values.items():
                tabular.record(key, as_scalar(value))
            _write(outputs, step)

    def _to_state(self) -> State:
        position, next_step, is_new = self._progress()
        return {"position": position._asdict(), "next_step": next_step, "is_new": is_new}

    def _from_state(self, state: State) -> None:
        self._saved = LogPosition(**state["position"]), state["next_step"], state["is_new"]
        self._log = None

    def _progress(self) -> tuple[LogPosition, int, bool]:
        """The log's position, TensorBoard's next step, and whether the run has written no row."""
        with TABLE_LOCK:
            if self._log is None:
                return self._saved
            self._log.dump()
            position, events = self._log.csv._position(), self._log.events
            return position, events.next_step if events else position.n_rows, self._log.is_new


@contextlib.contextmanager
def log_to(
    directory: str | os.PathLike[str],
    *,
    console: bool = True,
    tensorboard: bool | str = False,
    outputs: Iterable[LogOutput | RowFunction] = (),
    resume: RowWriter | None = None,
    rank: int | None = None,
) -> Iterator[RowWriter]:
    """Send `dowel.logger` to the console and to `directory/progress.csv` within a `with` block.

    It gives a writer, to call as `write_row(step=None, **values)` or `write_row(dict)`. That
    writes a row of those values, and of all that was logged since the last row. What is left in the
    table at the end is the last row. Outputs that were added elsewhere stay as they are. Threads
    share the table, so a row holds whatever any of them has recorded.

    An existing log is continued, unless the run starts over: it has no `resume`, and its first
    row's Iteration (or `*/Iteration`, else TotalEnvSteps) is at most the log's first. The old log
    and its TensorBoard events then move to `directory/earlier-1`, `earlier-2` and so on.

    Args:
        directory: Made if it is missing.
        console: Print tables and messages, unless the logger already does.
        tensorboard: Write TensorBoard events in `directory` too. Their step is `step` if given,
            else the row's number in the CSV, from 0. Give a column's name, such as
            "TotalEnvSteps", to have its latest value in place of the row's number.
        outputs: More dowel outputs, which are closed at the end, or functions that take each
            row as a dict of Python numbers and text.
        resume: A writer from a checkpoint. Rows that were written after it was saved move to
            `progress.discarded-*.csv`, and TensorBoard drops them. The block gives that writer.
            Saving a writer syncs its rows to disk. If some are missing even so, that is a warning.
        rank: By default torch.distributed's, or else `RANK` in the environment. Only rank 0 prints,
            and writes the log, events and `outputs`, so all ranks may run the same code. Another
            rank's rows go to `rank-R.progress.csv`.

    Raises:
        ValueError: The log does not begin with the rows that `resume` had written.
    """
    if resume is not None and not isinstance(resume, RowWriter):
        raise TypeError(
            "resume must be the writer that log_to gave, as loaded from a checkpoint, or None, "
            f"but got {resume!r:.60}"
        )
    others = _as_outputs(outputs)
    rank = rank_and_size()[0] if rank is None else check_count("rank", rank, 0)
    log = OtherRankLog(Path(directory), rank) if rank else RunLog(Path(directory))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(log.csv.close)
        writer, next_step = resume or RowWriter(LogPosition(0, 0, 0), 0), log.csv._n_rows
        is_rewound = False
        if resume is not None:
            position, saved_step, log.is_new = resume._progress()
            # A writer that had no row yet knows only the log that its run then moved aside.
            # Another rank may have been given rank 0's.
            if is_rewound := not (log.is_new or rank) or log.csv._begins_with(position):
                log.csv._rewind(position)
                next_step = saved_step
        if tensorboard and not rank:
            column = tensorboard if isinstance(tensorboard, str) else None
            if column:
                next_step = int([-1, *log.csv._numbers(column)][-1]) + 1
            log.events = TensorBoard(os.fspath(directory), next_step, column)
            cleanup.callback(log.events.close)
            if is_rewound:
                log.events.drop_later_steps()
        for output in others:
            cleanup.callback(output.close)
        writer._log = log

        printer = [_Console()] if console and not logger.has_output_type(StdOutput) else []
        added: list[LogOutput] = [log] if rank else [log, *printer, *others]
        with TABLE_LOCK:
            logger._outputs = [*logger._outputs, *added]
            _blocks[log] = [log, *others]
        cleanup.callback(_leave, log, added)
        cleanup.enter_context(watching(log.watch))
        try:
            yield writer
        except BaseException:
            # The user's outputs may fail on half a row, and nothing must hide the first error.
            with contextlib.suppress(Exception):
                _write_rest(log, lambda: _write([log], None))
            raise
        _write_rest(log, writer)


def _write(outputs: list[LogOutput], step: int | None) -> None:
    """Write the table as a row, and clear it."""
    try:
        for output in outputs:
            if isinstance(tabular, output.types_accepted):
                output.record(tabular, prefix=logger._prefix_str)
        for output in outputs:
            output.dump(step=step)
    finally:
        table = tabular.as_dict
        lost = [
            (name, own)
            for key in table.keys() - tabular._recorded
            for name, own in parts_of(key, table[key])
            if not is_scalar(own) and not is_chart(own)
        ]
        tabular._recorded.update(table if lost else ())
        tabular.clear()
    if lost and any(isinstance(output, RunLog) for output in outputs):
        raise TypeError(
            f"The row was written without {lost[0][0]!r}, as no cell can hold its value: "
            f"{lost[0][1]!r:.60}. Log up to {MOST_ELEMENTS:,} numbers, vars(value), str(value) or "
            "dowel.Histogram(value)."
        )


def _write_rest(log: RunLog, write: Callable[[], None]) -> None:
    """Leave nothing of this block's in the table, where the next run would find it."""
    with TABLE_LOCK:
        if log.has_unwritten():
            log.write_replaced()
            write()
        elif tabular._recorded.issuperset(tabular.as_dict):
            tabular.clear()


def _leave(log: RunLog, outputs: list[LogOutput]) -> None:
    # dowel removes outputs only by type, which would take those of an outer block too.
    with TABLE_LOCK:
        logger._outputs = [output for output in logger._outputs if output not in outputs]
        del _blocks[log]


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


class _Console(StdOutput):
    def record(self, data: str | TabularInput, prefix: str = "") -> None:
        super().record(flattened(data) if isinstance(data, TabularInput) else data, prefix)


class _FunctionOutput(LogOutput):
    def __init__(self, function: RowFunction) -> None:
        self._function = function

    @property
    def types_accepted(self) -> tuple[type, ...]:
        return (TabularInput,)

    def record(self, data: TabularInput, prefix: str = "") -> None:
        row = {
            key: value.item() if isinstance(value, np.generic) else value
            for key, value in flattened(data).as_dict.items()
            if value is not None
        }
        if row:
            self._function(row)


publish(__name__)
