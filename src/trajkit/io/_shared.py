"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.io._demonstrations import AS_IN_FILE, ENDINGS, Demonstrations
from trajkit.io._files import map_buffer_state, save_dataset, verify
from trajkit.io._flat_arrays import UnreadArray, has_arrays, open_arrays
from trajkit.io._from_arrays import convert
from trajkit.io._layouts import LAYOUTS, find_layout
from trajkit.io._lerobot import open_lerobot
from trajkit.io._robomimic import is_robomimic, open_robomimic

__all__ = [
    "AS_IN_FILE",
    "ENDINGS",
    "LAYOUTS",
    "Demonstrations",
    "UnreadArray",
    "convert",
    "find_layout",
    "has_arrays",
    "is_robomimic",
    "map_buffer_state",
    "open_arrays",
    "open_lerobot",
    "open_robomimic",
    "save_dataset",
    "verify",
]
