"""Writing what an env renders to a GIF or an MP4."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium
import numpy as np

from trajkit._util.extras import require
from trajkit._util.files import atomic_write
from trajkit.envs import spec_of
from trajkit.envs._shared import find_attribute

_DEFAULT_FPS = 30
_SHORTEST_GIF_FRAME = 20  # in milliseconds; viewers show shorter ones for 100

FrameWriter = Callable[[object], None]
"""Adds what an env now shows to a video."""


def check_video(path: str | os.PathLike[str]) -> None:
    """Raise if a video of that name cannot be encoded."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"A video's name must end in .gif or .mp4, but got {path!r}")
    require("imageio", "video")
    if Path(path).suffix.lower() == ".mp4":
        require("imageio_ffmpeg", "video")


def rendering(env: object) -> object:
    """For a Gymnasium id, a constructor of that env with frames. Any other env as it is."""
    return functools.partial(_make_rendering, env) if isinstance(env, str) else env


@contextlib.contextmanager
def video_writer(path: str | os.PathLike[str]) -> Iterator[FrameWriter]:
    """The file appears once the body has finished. If that raises, an older file stays."""
    suffix = Path(path).suffix.lower()
    with atomic_write(path) as file, tempfile.TemporaryDirectory() as directory:
        encoded = Path(directory, f"video{suffix}")  # ffmpeg needs a name, and reads it as a format
        with contextlib.ExitStack() as stack:
            append: Callable[[np.ndarray], None] | None = None

            def add_frame(env: object) -> None:
                nonlocal append
                frame = _frame_of(env)
                if append is None:
                    writer = require("imageio.v2", "video").get_writer(
                        encoded, **_options(env, suffix)
                    )
                    append = stack.enter_context(writer).append_data
                append(frame)

            yield add_frame
        with open(encoded, "rb") as source:
            shutil.copyfileobj(source, file)


def _make_rendering(env_id: str) -> object:
    spec_of(env_id)  # which registers Atari's games, and names a bad id
    try:
        return gymnasium.make(env_id, render_mode="rgb_array")
    except TypeError as error:
        raise ValueError(f"Cannot make {env_id!r} with render_mode='rgb_array': {error}") from error


def _frame_of(env: object) -> np.ndarray:
    mode = find_attribute(env, "render_mode")
    if mode != "rgb_array":
        raise ValueError(
            f"A video needs an env whose render_mode is 'rgb_array', but {env} has {mode!r}. Make "
            "it as in gymnasium.make(env_id, render_mode='rgb_array'), or give its id."
        )
    frame = np.array(find_attribute(env, "render")())  # a copy, since the env may draw over it
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
        raise ValueError(
            f"render() must give a uint8 [height, width, 3] image, but {env} gave {frame.dtype} "
            f"{list(frame.shape)}"
        )
    return frame[..., :3]


def _options(env: object, suffix: str) -> dict[str, float]:
    fps = (find_attribute(env, "metadata") or {}).get("render_fps") or _DEFAULT_FPS
    if suffix == ".gif":
        return {"duration": max(1000 / fps, _SHORTEST_GIF_FRAME), "loop": 0}
    return {"fps": fps, "macro_block_size": 2}  # H.264 needs even sides, and no more
