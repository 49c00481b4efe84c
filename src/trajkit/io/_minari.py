"""What writing and reading Minari's local datasets share. Nothing downloads or uploads."""

import sys
from types import ModuleType

from trajkit._util.extras import require

OUR_METADATA = "trajkit"
"""A key of the dataset's metadata, and of each episode's `options`, which combining keeps.

The latter is JSON: `max_episode_length`, `has_start`, `has_ending`, and for a part of an episode
`fields`, with its provenance and history as trajkit's files encode values.
"""


def import_minari() -> ModuleType:
    if sys.version_info < (3, 11):  # the extra installs no Minari there
        raise ModuleNotFoundError(
            "Minari needs Python 3.11 or later. Install trajkit[minari] under that.",
            name="minari",
        )
    minari = require("minari", "minari")
    require("h5py", "minari")
    require("PIL", "minari")  # Minari's HDF5 storage imports it, whether or not there are images
    if [int(part) for part in minari.__version__.split(".")[:2]] < [0, 6]:
        raise ImportError(
            f"Minari {minari.__version__} loses data: it keeps images only as JPEG, or drops "
            "metadata when it combines datasets. Install 0.6 or later."
        )
    return minari


def namespace_of(minari: ModuleType, dataset_id: str) -> str | None:
    try:
        return minari.dataset.minari_dataset.parse_dataset_id(dataset_id)[0]
    except (ValueError, TypeError):
        raise ValueError(
            f'A Minari id has the form "namespace/name-v0" or "name-v0", in letters, digits, _ and '
            f"-, with two or more in a namespace. Got {dataset_id!r:.60}"
        ) from None
