"""A LeRobot dataset's `meta/`: its features, episodes and tasks, and where their files are."""

import contextlib
import io
import json
import math
import os
import pathlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from trajkit._util.arguments import check_count, check_size
from trajkit._util.files import Path
from trajkit.io._container import FormatError

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_FIELD = re.compile(r"\{(\w+)(:0?\dd)?\}")
_UNNAMED = "__index_level_0__"
_KILLED = "A recorder that is killed before it calls finalize() leaves a dataset so."
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class Feature(NamedTuple):
    """An entry of `features`. A camera's shape is that of its frames here, `(H, W, 3)`."""

    dtype: str
    shape: tuple[int, ...]
    is_depth: bool = False

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")


class ListedEpisode(NamedTuple):
    """`record` is its row of the metadata."""

    number: int
    length: int
    record: dict[str, Any]


class Clip(NamedTuple):
    """An episode's part of a video, in seconds."""

    path: pathlib.Path
    start: float
    stop: float


class Folder:
    """Raises FormatError if the metadata is malformed, or disagrees with itself.

    Attributes:
        version: "v2.0", "v2.1" or "v3.0".
        fps: Steps in a second.
        features: By their names in the files.
        episodes: By their numbers, in order.
        tasks: The text of each `task_index`.
    """

    def __init__(self, path: Path) -> None:
        self.path = pathlib.Path(path)
        self.info_path = self.path / "meta/info.json"
        if not self.info_path.is_file():
            raise FileNotFoundError(
                f"{self.info_path} is missing, so {path} is not the folder of a LeRobot dataset. "
                "Nothing is downloaded: fetch a published one with `hf download`."
            )
        with reading(self.info_path):
            self._info = info = json.loads(self.info_path.read_bytes())
            self.version = info["codebase_version"]
            if self.version not in _VERSIONS:
                raise FormatError(
                    f"{self.info_path} has the version {self.version!r:.20}, but only "
                    f"{', '.join(_VERSIONS)} can be read"
                )
            self.fps = float(info["fps"])
            if not 0 < self.fps < math.inf:
                raise ValueError(f"its fps is {self.fps}")
            self.features = {name: _feature(name, each) for name, each in info["features"].items()}
            stated = info["total_episodes"], info["total_frames"]
        self._listing = self.path / ("meta/episodes" if self._is_v3 else "meta/episodes.jsonl")
        episodes = self._read_episodes()
        self.episodes = {each.number: each for each in sorted(episodes, key=lambda one: one.number)}
        found = len(self.episodes), sum(each.length for each in episodes)
        if found != stated or len(episodes) != found[0]:
            raise FormatError(
                f"{self.info_path} counts {stated[0]!r:.20} episodes and {stated[1]!r:.20} frames, "
                f"but {self._listing} lists {found[0]} and {found[1]}."
                + (f" {_KILLED}" if self._is_v3 else "")
            )
        if not episodes:
            raise FormatError(f"{self.info_path} counts no episodes: none was saved")
        self.tasks_path = self.path / ("meta/tasks.parquet" if self._is_v3 else "meta/tasks.jsonl")
        self.tasks = self._read_tasks()
        self._rows_in_file: Counter[tuple[int, ...]] = Counter()
        with reading(self._listing):
            for episode in episodes:
                self._rows_in_file[tuple(self._place(episode, "data").values())] += episode.length

    def data_file(self, episode: ListedEpisode) -> tuple[pathlib.Path, int]:
        """The parquet file with the episode's rows, and how many rows it should have in all."""
        place = self._place(episode, "data")
        return self._find("data_path", place), self._rows_in_file[tuple(place.values())]

    def clip(self, episode: ListedEpisode, camera: str) -> Clip:
        start, stop = 0.0, math.inf
        with reading(self._listing):
            place = self._place(episode, f"videos/{camera}")
            if self._is_v3:
                start = float(episode.record[f"videos/{camera}/from_timestamp"])
                stop = float(episode.record[f"videos/{camera}/to_timestamp"])
        return Clip(self._find("video_path", {**place, "video_key": camera}), start, stop)

    def inside(self, name: str) -> pathlib.Path:
        """A path that the dataset names. Links are followed, as Hugging Face's cache needs."""
        relative = pathlib.PureWindowsPath(name)  # which knows both separators, and drives
        if relative.anchor or ".." in relative.parts or not name.isprintable():
            raise ValueError(f"the path {name!r:.200} leaves the dataset's folder")
        return self.path.joinpath(*relative.parts)

    @property
    def _is_v3(self) -> bool:
        return self.version == "v3.0"

    def _place(self, episode: ListedEpisode, kind: str) -> dict[str, int]:
        """The numbers in the name of an episode's file."""
        if self._is_v3:
            names = "chunk_index", "file_index"
            return {name: _whole(name, episode.record[f"{kind}/{name}"]) for name in names}
        chunk = episode.number // _whole("chunks_size", self._info.get("chunks_size") or 1000)
        return {"episode_index": episode.number, "episode_chunk": chunk}

    def _find(self, template: str, fields: dict[str, Any]) -> pathlib.Path:
        def fill(match: re.Match[str]) -> str:
            return format(fields[match[1]], (match[2] or "")[1:])

        with reading(self.info_path):
            name = _FIELD.sub(fill, self._info[template])
            path = self.inside(name)
            if not self._is_v3 and not path.exists():
                # Converters misstate the chunks, and here a file's name is enough to know it by.
                return min(self.path.glob(re.sub(r"chunk-\d+", "chunk-*", name)), default=path)
        return path

    def _read_episodes(self) -> list[ListedEpisode]:
        episodes = []
        for path in sorted(self._listing.glob("*/*.parquet")) if self._is_v3 else [self._listing]:
            with reading(path):
                for row in _read_rows(path):
                    number = _whole("episode_index", row["episode_index"])
                    length = check_size(f"the length of episode {number}", row["length"])
                    episodes.append(ListedEpisode(number, length, row))
        return episodes

    def _read_tasks(self) -> dict[int, str]:
        with reading(self.tasks_path):
            return {  # pandas saved the text as an index, which may have had no name
                row["task_index"]: str(
                    row[_UNNAMED if _UNNAMED in row and "task" not in row else "task"]
                )
                for row in _read_rows(self.tasks_path)
            }


@contextlib.contextmanager
def reading(path: pathlib.Path) -> Iterator[None]:
    """Turn what is raised for content of the wrong form into one line that names the file."""
    try:
        yield
    except FormatError:
        raise
    except (*_MALFORMED, OSError, pa.ArrowNotImplementedError) as error:
        if isinstance(error, PermissionError):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise FormatError(f"{path} is damaged: {cause:.300}") from None


def check_file(path: pathlib.Path, advice: str = "") -> pathlib.Path:
    """Refuse what is no regular file, since opening a pipe would wait for ever."""
    if not os.path.isfile(path):
        raise FormatError(f"{path} is missing. {advice}".rstrip())
    with open(path, "rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise FormatError(f"{path} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
    return path


def open_parquet(path: pathlib.Path) -> pq.ParquetFile:
    with open(check_file(path), "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 4, 0))
        if file.read() != b"PAR1":
            raise FormatError(f"{path} is truncated: it has no parquet footer. {_KILLED}")
    return pq.ParquetFile(pa.OSFile(str(path)))  # pyarrow might take a name for a URL


def _read_rows(path: pathlib.Path) -> list[dict[str, Any]]:
    if path.suffix == ".parquet":
        with contextlib.closing(open_parquet(path)) as file:
            names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            return file.read(names).to_pylist()
    data = check_file(path).read_bytes()
    lines = io.StringIO(data.decode(json.detect_encoding(data)), newline=None)
    return [json.loads(line) for line in lines if line.strip()]


def _whole(name: str, value: object) -> int:
    return check_count(name, _as_int(value), 0)


def _as_int(value: object) -> Any:
    """pandas turns a column of integers into floats as it merges datasets."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _feature(name: str, entry: dict[str, Any]) -> Feature:
    feature = Feature(str(entry["dtype"]), tuple(map(_as_int, entry["shape"])))
    if not feature.is_camera:
        return feature
    shape = [check_count(f"a size of {name!r}", size) for size in feature.shape]
    if len(shape) not in (2, 3):
        raise ValueError(f"the camera {name!r} has the shape {shape}")
    if len(shape) == 3 and shape[0] in (1, 3, 4) and shape[2] not in (1, 3, 4):
        shape = shape[1:]
    notes = {**(entry.get("video_info") or {}), **(entry.get("info") or {})}
    is_depth = bool(notes.get("is_depth_map") or notes.get("video.is_depth_map"))
    return Feature(feature.dtype, (*shape[:2], 3), is_depth)
