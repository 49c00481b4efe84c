"""Setting up dowel's outputs for a run."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from dowel import LogOutput, StdOutput, TabularInput, TensorBoardOutput, logger, tabular

from trajkit.performance._csv_cells import LOG_NAME
from trajkit.performance._csv_output import CsvOutput, as_scalar


@contextlib.contextmanager
def log_to(
    directory: str | os.PathLike[str], *, console: bool = True, tensorboard: bool = False
) -> Iterator[Callable[..., None]]:
    """Send `dowel.logger` to the console and to `directory/progress.csv` within a `with` block.

    It gives a function `write_row(step=None)`, short for `logger.log(tabular)`,
    `logger.dump_all(step)` and `tabular.clear()`. An existing log is continued. Outputs that
    were added elsewhere stay as they are.

    Args:
        directory: Made if it is missing.
        console: Print tables and messages, unless the logger already does.
        tensorboard: Write TensorBoard events in `directory` too. Their step is `step` if given,
            else the row's number in the CSV, from 0.
    """
    csv_output = CsvOutput(Path(directory, LOG_NAME))
    outputs: list[LogOutput] = [csv_output]
    if console and not logger.has_output_type(StdOutput):
        outputs.append(_Console())
    if tensorboard:
        outputs.append(_TensorBoard(os.fspath(directory), first_step=csv_output._n_rows))
    for output in outputs:
        logger.add_output(output)
    try:
        yield _write_row
        if unwritten := [key for key in tabular.as_dict if key not in tabular._recorded]:
            warnings.warn(
                f"{unwritten[0]!r} was recorded but never written. Write `with log_to(directory) "
                "as write_row:`, and call write_row() at the end of each iteration.",
                stacklevel=3,
            )
    finally:
        # dowel removes outputs only by type, which would take those of an outer block too.
        logger._outputs = [output for output in logger._outputs if output not in outputs]
        for output in outputs:
            output.close()


def _write_row(step: int | None = None) -> None:
    logger.log(tabular)
    logger.dump_all(step)
    tabular.clear()


def _plain_copy(data: TabularInput) -> TabularInput:
    """The table with numbers for its 0-d arrays and tensors, which dowel's outputs pass over."""
    copy = TabularInput()
    for key, value in data.as_dict.items():
        copy.record(key, as_scalar(value))
    return copy


class _Console(StdOutput):
    def record(self, data: str | TabularInput, prefix: str = "") -> None:
        super().record(_plain_copy(data) if isinstance(data, TabularInput) else data, prefix)


class _TensorBoard(TensorBoardOutput):
    """dowel's output, which on its own fails on text and reads the table only when dumped."""

    def __init__(self, directory: str, first_step: int) -> None:
        super().__init__(directory)
        self._default_step = first_step
        self._is_dumped = True

    @property
    def types_accepted(self) -> tuple[type, ...]:
        return (TabularInput,)

    def record(self, data: TabularInput, prefix: str = "") -> None:
        self.dump()
        copy = _plain_copy(data)
        for key, value in list(copy.as_dict.items()):
            is_nan = isinstance(value, float | np.floating) and np.isnan(value)
            if is_nan or isinstance(value, str | bytes):
                del copy.as_dict[key]
        data.mark_all()
        super().record(copy, prefix)
        self._is_dumped = False

    def dump(self, step: int | None = None) -> None:
        if not self._is_dumped:
            self._is_dumped = True
            if step is not None:
                self._default_step = step  # given as an argument, 0 would count as none
            super().dump()

    def close(self) -> None:
        if hasattr(self, "_is_dumped"):  # dowel also closes an output whose constructor failed
            self.dump()
            super().close()
