"""Reading flat arrays from a mapping, an .npz file or an HDF5 file. Nothing is unpickled."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajkit._util.extras import require
from trajkit._util.files import Path
from trajkit.data._shared import InfoColumns, columns

METADATA = "metadata"
"""D4RL's group for the policy that made the data. It has no row for each step."""


def read_arrays(source: Mapping[str, object] | Path) -> InfoColumns:
    """Nested dicts of arrays. A name such as `infos/qpos` is a path."""
    if isinstance(source, Mapping):
        return _nested(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            "arrays must be a mapping of arrays, or the path of an .npz or .hdf5 file, but got a "
            f"{type(source).__name__}"
        )
    if not os.path.isfile(source):
        raise FileNotFoundError(f"No such file: {source}")
    with open(source, "rb") as file:
        start = file.read(4)
    try:
        if start == b"PK\x03\x04":
            with np.load(source, allow_pickle=False) as archive:
                return _nested(archive)
        if start == b"\x89HDF":
            with require("h5py", "hdf5").File(source, "r") as groups:
                return _nested(groups)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {source}: {error}") from None
    raise ValueError(f"Cannot read {source}: it is not an .npz or HDF5 file. Pickles are not read.")


def _nested(source: Mapping[Any, object], depth: int = 0) -> InfoColumns:
    if depth > columns.MAX_DEPTH:
        raise ValueError(f"arrays must be nested at most {columns.MAX_DEPTH} deep")
    tree: dict[Any, Any] = {}
    for key in source:
        *parents, name = key.split("/") if isinstance(key, str) else [key]
        if not depth and (parents or [name])[0] == METADATA:
            continue
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
            if not isinstance(branch, dict):
                raise ValueError(f"{parent!r} is both an array and a group of arrays")
        try:
            value = source[key]
            if isinstance(value, Mapping):
                branch[name] = _nested(value, depth + 1)
            else:
                branch[name] = columns.as_array(value)
        except (ValueError, KeyError) as error:
            raise ValueError(f"{key!r} cannot be read as an array: {error}") from None
    return tree
