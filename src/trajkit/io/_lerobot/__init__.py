"""LeRobot's datasets. The modules here import pyarrow and PyAV, so they are loaded at first use."""

from __future__ import annotations

from collections.abc import Iterable

from trajkit._util.extras import require
from trajkit._util.files import Path
from trajkit.data import TrajectoryBatch
from trajkit.io._dataset import Dataset
from trajkit.io._demonstrations import Demonstrations
from trajkit.io._episodes import Episodes
from trajkit.io._fragments import join_fragments


def from_lerobot(
    path: Path,
    episodes: Iterable[int] | None = None,
    *,
    cameras: Iterable[str] | None = None,
    image_size: tuple[int, int] | None = None,
    ending: str | None = None,
) -> TrajectoryBatch:
    """Read a LeRobot dataset of v2.0, v2.1 or v3.0. Nothing is downloaded or unpickled.

    Every row is a step. Observations are a Dict, named as in the files less `observation.`, and
    frames are uint8 `[S, H, W, 3]`. Final observations are marked unknown, unless `to_lerobot`
    kept them. Missing rewards are 0. Actions are `action`, or else a Dict of each `action.KEY`.
    The task is `episode_infos["task_name"]`, and also an env info if it changes within an episode.
    The other columns are `env_infos`, named less `next.`. Depth maps are not read.

    Args:
        path: The folder that has `meta/info.json`.
        episodes: Their numbers, such as `range(10)`. By default all. Only their files are needed.
        cameras: Those to decode, by the last part of their names, as in `["top"]`. By default all.
        image_size: `(height, width)` to resize frames to.
        ending: "terminal" or "timeout", for every episode. By default one is TERMINAL if its last
            row is done and not truncated, and otherwise TIMEOUT.

    Raises:
        FormatError: A file is missing or damaged, or disagrees with the metadata.
        MemoryError: The result would not fit. This is raised before anything is decoded.
    """
    return open_lerobot(
        path, episodes, cameras=cameras, image_size=image_size, ending=ending
    ).to_batch()


def open_lerobot(
    path: Path,
    episodes: Iterable[int] | None = None,
    *,
    cameras: Iterable[str] | None = None,
    image_size: tuple[int, int] | None = None,
    ending: str | None = None,
) -> Demonstrations:
    """What `from_lerobot` would read, an episode at a time."""
    _require_extra()
    from trajkit.io._lerobot.reader import Reader

    reader = Reader(path, episodes, cameras, image_size, ending)
    lengths = [episode.length for episode in reader.episodes]
    numbers = [episode.number for episode in reader.episodes]
    sizes = [shape[:2] for shape in reader._cameras.values()]
    smaller = "cameras or image_size"
    return Demonstrations(
        path, lengths, reader.step_bytes, reader.read, smaller, numbers, sizes, reader.all_cameras
    )


def to_lerobot(
    batches: TrajectoryBatch | Dataset | Episodes | Iterable[TrajectoryBatch],
    path: Path,
    *,
    fps: float,
    task: str | None = None,
) -> None:
    """Write a LeRobot dataset of v3.0, atomically. Its statistics are exact, quantiles too.

    Fragments are joined into episodes. An observation is written as `observation.KEY`, or if it is
    no Dict, as `observation.state` or `observation.image`. Frames, uint8 `[H, W, 3]`, are kept
    exactly, as PNG. What LeRobot has no place for is in `meta/trajkit.traj`, from which
    `from_lerobot` restores final observations, spaces, infos, and episodes that never ended.

    Args:
        batches: A batch, a Dataset, Episodes or an iterable of batches. Only unfinished episodes
            are kept in memory.
        path: A folder that does not exist yet, or is empty.
        fps: Steps in a second.
        task: What to do, in words, for every episode. By default the info `task_name`, or "".
    """
    _require_extra()
    from trajkit.io._lerobot.writer import write

    write(join_fragments(batches), path, fps, task)


def _require_extra() -> None:
    require("pyarrow", "lerobot")
    require("av", "lerobot")
