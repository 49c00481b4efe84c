"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.performance._csv_cells import LOG_NAME
from trajkit.performance._curves import Run
from trajkit.performance._figure import draw
from trajkit.performance._games import games_of
from trajkit.performance._statistics import check_discount

__all__ = ["LOG_NAME", "Run", "check_discount", "draw", "games_of"]
