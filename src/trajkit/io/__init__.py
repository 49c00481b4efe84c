"""Trajectories on disk: single files, datasets larger than memory, Minari and flat arrays.

The format is versioned and numpy alone can read it. Loading never unpickles or runs anything.
"""

from trajkit._state import publish
from trajkit.io._container import FormatError
from trajkit.io._dataset import Dataset
from trajkit.io._episodes import Episodes
from trajkit.io._files import load, save
from trajkit.io._from_arrays import from_arrays
from trajkit.io._from_minari import from_minari
from trajkit.io._lerobot import from_lerobot, to_lerobot
from trajkit.io._robomimic import from_robomimic
from trajkit.io._to_minari import to_minari

__all__ = [
    "Dataset",
    "Episodes",
    "FormatError",
    "from_arrays",
    "from_lerobot",
    "from_minari",
    "from_robomimic",
    "load",
    "save",
    "to_lerobot",
    "to_minari",
]

publish(__name__)
