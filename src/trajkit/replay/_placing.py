"""From the options `device` and `directory` to a Place."""

import warnings

from trajkit._util.extras import require
from trajkit._util.files import Path
from trajkit.replay._directory import Directory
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
    """The options for where a pickled buffer was, or for memory if this machine lacks that."""
    try:
        choose_place(device, directory)
    except (ValueError, OSError, ImportError) as error:
        fallback = "cpu" if isinstance(error, ValueError) else None
        warnings.warn(
            f"This replay buffer was in {device or directory}, and is loaded into memory instead "
            f"({error}). Move it with buffer.to(...).",
            stacklevel=5,
        )
        return {"device": fallback}
    return {"device": device, "directory": directory}
