"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.io._demonstrations import AS_IN_FILE, ENDINGS, Demonstrations
from trajkit.io._files import map_buffer_state, save_dataset, verify
from trajkit.io._flat_arrays import has_arrays
from trajkit.io._foreign import demonstrations_at, read_flat
from trajkit.io._from_minari import open_minari
from trajkit.io._layouts import LAYOUTS
from trajkit.io._lerobot import open_lerobot
from trajkit.io._robomimic import open_robomimic

__all__ = [
    "AS_IN_FILE",
    "ENDINGS",
    "LAYOUTS",
    "Demonstrations",
    "demonstrations_at",
    "has_arrays",
    "map_buffer_state",
    "open_lerobot",
    "open_minari",
    "open_robomimic",
    "read_flat",
    "save_dataset",
    "verify",
]
