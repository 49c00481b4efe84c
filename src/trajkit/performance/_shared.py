"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.performance._curves import Run, split_seeds
from trajkit.performance._figure import draw
from trajkit.performance._find_logs import LOG_NAME, logs_at
from trajkit.performance._game_sums import LONE, games_of, with_unplayed
from trajkit.performance._intervals import BANDS, STATISTICS
from trajkit.performance._log import Episodes, by_agent
from trajkit.performance._measure import measure, with_earlier_steps, with_reset_infos
from trajkit.performance._read_log import read_run
from trajkit.performance._row_values import flattened
from trajkit.performance._table import as_csv, as_markdown, final_scores

__all__ = [
    "BANDS",
    "LOG_NAME",
    "LONE",
    "STATISTICS",
    "Episodes",
    "Run",
    "as_csv",
    "as_markdown",
    "by_agent",
    "draw",
    "final_scores",
    "flattened",
    "games_of",
    "logs_at",
    "measure",
    "read_run",
    "split_seeds",
    "with_earlier_steps",
    "with_reset_infos",
    "with_unplayed",
]
