"""From the options `device` and `directory` to a Place."""

import os
import warnings

from trajkit._util.extras import require
from trajkit._util.files import Path
from trajkit.replay._directory import Directory, nearest_existing
from trajkit.replay._place import Place


def choose_place(device: object, directory: Path | None) -> Place:
    """Memory, if both are None."""
    if device is None:
        return Place() if directory is None else Directory(directory)
    if directory is not None:
        raise ValueError(
            "Give device or directory, not both: a buffer keeps its columns in one place. Move "
            "the samples of a buffer in a directory with trajkit.torch.to_torch(sample, device)."
        )
    require("torch", "torch")
    from trajkit.replay._device import OnDevice

    return OnDevice(device)


def place_of_pickle(device: str | None, directory: str | None) -> dict[str, object]:
    """The options for where a pickled buffer was, or for the next best place. Nothing is made."""
    old = device or directory
    if directory is not None:
        directory = nearest_existing(directory)
        if not (os.path.isdir(directory) and os.access(directory, os.W_OK)):
            directory = None
    try:
        choose_place(device, None)
    except ValueError:
        device = "cpu"
    except ImportError:
        device = None
    if (device or directory) != old:
        warnings.warn(
            f"This replay buffer was in {old}, and is loaded into {directory or 'memory'} instead, "
            "since that cannot be used here. Move it with buffer.to(...).",
            stacklevel=5,
        )
    return {"device": device, "directory": directory}
