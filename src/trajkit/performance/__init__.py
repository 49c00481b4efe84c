"""Episode statistics, logging them through dowel, and reading the logs back.

dowel takes seconds to import, so it loads only when something is logged or an output is named.
"""

import importlib
from typing import TYPE_CHECKING

from trajkit._state import publish
from trajkit._util.imports import import_dowel
from trajkit.performance._aggregate import Aggregate, aggregate
from trajkit.performance._episode_tracker import EpisodeTracker
from trajkit.performance._log import log_multitask_performance, log_performance
from trajkit.performance._read_log import read_log
from trajkit.performance._statistics import EpisodeStatistics

if TYPE_CHECKING:
    from trajkit.performance._csv_log import CsvOutput
    from trajkit.performance._row_writer import RowWriter, log_to

__all__ = [
    "Aggregate",
    "CsvOutput",
    "EpisodeStatistics",
    "EpisodeTracker",
    "RowWriter",
    "aggregate",
    "log_multitask_performance",
    "log_performance",
    "log_to",
    "read_log",
]

_NEED_DOWEL = {"CsvOutput": "_csv_log", "RowWriter": "_row_writer", "log_to": "_row_writer"}


def _load(name: str) -> object:
    if name in _NEED_DOWEL:
        import_dowel()
        return getattr(importlib.import_module(f"{__name__}.{_NEED_DOWEL[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *_NEED_DOWEL})


publish(__name__)
