"""Writing a LeRobot dataset of v3.0, an episode at a time."""

import contextlib
import json
import math
import numbers
import os
import pathlib
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trajkit._util.files import Path, atomic_directory
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import TERMINAL, TIMEOUT, logged
from trajkit.io._batches import batch_record
from trajkit.io._dataset import Dataset
from trajkit.io._demonstrations import are_frames
from trajkit.io._lerobot import sidecar
from trajkit.io._lerobot.folder import Feature
from trajkit.io._lerobot.frames import encode_images
from trajkit.io._lerobot.series import CHUNK_FILES, FILE, FILE_MB, Series
from trajkit.io._lerobot.statistics import ImageStatistics, NumberStatistics
from trajkit.spaces import to_akro

_PART_BYTES = 64 << 20
_MAX_AXES = 5


def write(episodes: Iterable[TrajectoryBatch], path: Path, fps: float, task: str | None) -> None:
    if isinstance(fps, bool) or not isinstance(fps, numbers.Real) or not 0 < float(fps) < math.inf:
        raise ValueError(f"fps must be a number above 0, but got {fps!r:.60}")
    if not isinstance(task, str | None):
        raise TypeError(f"task must be a str or None, but got {task!r:.60}")
    target = pathlib.Path(path).resolve()
    if target.exists() and not (target.is_dir() and not os.listdir(target)):
        raise FileExistsError(f"{path} already exists. Choose another path, or delete it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_directory(target, build_in=target.parent) as root, contextlib.ExitStack() as files:
        writer = _Writer(pathlib.Path(root), int(fps) if fps % 1 == 0 else float(fps), task, files)
        for episode in episodes:
            writer.add(episode)
        writer.finish()


class _Writer:
    """The first episode decides the features. What is opened is left to `files` to close."""

    def __init__(
        self, root: pathlib.Path, fps: float, task: str | None, files: contextlib.ExitStack
    ) -> None:
        self._root, self._fps, self._task, self._files = root, fps, task, files
        self._data = Series(root / "data", self._data_table)
        self._listing = Series[dict[str, object]](root / "meta/episodes", pa.Table.from_pylist)
        files.callback(self._data.close)
        files.callback(self._listing.close)
        self._sidecar = Dataset(root / sidecar.NAME, "a")
        self._features: dict[str, Feature] = {}
        self._statistics: dict[str, ImageStatistics | NumberStatistics] = {}
        self._tasks: dict[str, int] = {}
        self._n_episodes = self._n_steps = 0

    def add(self, episode: TrajectoryBatch) -> None:
        episode = _with_flat_observations(episode)
        tasks = _tasks(episode) if self._task is None else [self._task] * episode.n_steps
        arrays = self._arrays(episode, tasks)
        if not self._features:
            self._start(arrays)
        self._keep(episode)
        arrays = {name: self._fitted(name, arrays[name]) for name in self._features}

        record = {
            "episode_index": self._n_episodes,
            "tasks": list(dict.fromkeys(tasks)),
            "length": episode.n_steps,
            "dataset_from_index": self._n_steps,
            "dataset_to_index": self._n_steps + episode.n_steps,
        }
        for folder, series in ("data", self._data), ("meta/episodes", self._listing):
            record |= {f"{folder}/{name}": each for name, each in series.start_episode().items()}
        n_values = 0
        for name, statistics in self._statistics.items():
            summary = statistics.add(arrays[name])
            record |= {f"stats/{name}/{key}": value for key, value in summary.items()}
            n_values += len(summary) * np.size(summary["mean"])
        self._write_rows(arrays, episode.n_steps)
        self._listing.add(record, 8 * n_values)
        self._n_episodes += 1
        self._n_steps += episode.n_steps

    def finish(self) -> None:
        if not self._n_episodes:
            raise ValueError("Give at least one episode to to_lerobot")
        self._data.flush()
        self._listing.flush()
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": self._n_episodes,
            "total_frames": self._n_steps,
            "total_tasks": len(self._tasks),
            "chunks_size": CHUNK_FILES,
            "data_files_size_in_mb": FILE_MB,
            "fps": self._fps,
            "splits": {"train": f"0:{self._n_episodes}"},
            "data_path": f"data/{FILE}",
            "video_path": None,
            "features": {
                name: {
                    "dtype": feature.dtype,
                    "shape": feature.shape,
                    "names": ["height", "width", "channels"] if feature.is_camera else None,
                }
                for name, feature in self._features.items()
            },
        }
        statistics = {name: each.total() for name, each in self._statistics.items()}
        (self._root / "meta/info.json").write_text(json.dumps(info, indent=4))
        (self._root / "meta/stats.json").write_text(json.dumps(statistics))
        # LeRobot reads this with pandas, and expects the text as the index.
        column = {"pandas_type": "unicode", "numpy_type": "object", "metadata": None}
        layout = {"index_columns": ["task"], "columns": [{"name": "task", **column}]}
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(layout)})
        pq.write_table(tasks, self._root / "meta/tasks.parquet")

    def _arrays(self, episode: TrajectoryBatch, tasks: list[str]) -> dict[str, np.ndarray]:
        steps, spec = np.arange(episode.n_steps, dtype=np.int64), episode.env_spec
        arrays = _by_name(
            sidecar.named_leaves("observation", episode.observations, spec.observation_space)
        )
        arrays |= _by_name(sidecar.named_leaves("action", episode.actions, spec.action_space))
        arrays["next.reward"] = episode.rewards.astype(np.result_type(episode.rewards, np.float32))
        arrays["next.done"] = episode.step_types >= TERMINAL
        arrays["next.truncated"] = episode.step_types == TIMEOUT
        successes = logged.totals_of(logged.select(episode.env_infos, logged.SUCCESS_KEYS), steps)
        if "success" in successes or "next.success" in self._features:
            arrays["next.success"] = successes.get("success", np.zeros(len(steps), bool))
        indices = [self._tasks.setdefault(task, len(self._tasks)) for task in tasks]
        return arrays | {
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, self._n_episodes),
            "index": steps + self._n_steps,
            "task_index": np.array(indices, np.int64),
        }

    def _start(self, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            if "/" in name:
                raise ValueError(f"LeRobot allows no / in a name, but got {name!r}. Rename it.")
            if name.startswith("observation.") and _is_text(array):
                self._features[name] = Feature("string", (1,))
                continue
            if array.dtype.kind not in "biuf" or not array.size or array.ndim - 1 > _MAX_AXES:
                raise ValueError(
                    f"LeRobot holds frames, text, and numbers with up to {_MAX_AXES} axes, but "
                    f"{name} has the dtype {array.dtype} and the shape {array.shape[1:]}"
                )
            is_camera = name.startswith("observation.") and are_frames(array)
            feature = Feature("image" if is_camera else array.dtype.name, array.shape[1:] or (1,))
            statistics = ImageStatistics() if is_camera else NumberStatistics(feature, self._root)
            self._files.callback(statistics.close)
            self._features[name], self._statistics[name] = feature, statistics

    def _fitted(self, name: str, array: np.ndarray) -> np.ndarray:
        feature = self._features[name]
        if feature.dtype == "string":
            return array
        dtype = np.dtype(np.uint8 if feature.is_camera else feature.dtype)
        if array.dtype != dtype and not np.array_equal(array.astype(dtype), array, equal_nan=True):
            raise ValueError(
                f"{name} is {dtype} in the first episode, which cannot hold its {array.dtype} "
                f"values in episode {self._n_episodes}. Give every batch the same dtypes."
            )
        return array.astype(dtype, copy=False)

    def _keep(self, episode: TrajectoryBatch) -> None:
        """This also refuses spaces and shapes that are not the first episode's."""
        try:
            self._sidecar.append(sidecar.pack(episode))
        except ValueError:
            batch_record(episode, with_spaces=False)  # names a bad info as the user knows it
            raise

    def _write_rows(self, arrays: dict[str, np.ndarray], n_rows: int) -> None:
        count = max(_PART_BYTES // sum(array[:1].nbytes for array in arrays.values()), 1)
        for start in range(0, n_rows, count):
            part = {name: array[start : start + count].copy() for name, array in arrays.items()}
            self._data.add(part, sum(array.nbytes for array in part.values()))

    def _data_table(self, parts: list[dict[str, np.ndarray]]) -> pa.Table:
        rows = {
            name: _column(np.concatenate([part[name] for part in parts]), feature)
            for name, feature in self._features.items()
        }
        images = {name: {"_type": "Image"} for name in rows if self._features[name].is_camera}
        return pa.table(rows, metadata={"huggingface": json.dumps({"info": {"features": images}})})


def _column(array: np.ndarray, feature: Feature) -> pa.Array:
    if feature.is_camera:
        images = pa.array(encode_images(array), pa.binary())
        return pa.StructArray.from_arrays(
            [images, pa.nulls(len(array), "string")], ["bytes", "path"]
        )
    column = pa.array(array.tolist() if feature.dtype == "string" else array.ravel())
    for size in reversed(() if feature.shape == (1,) else feature.shape):
        column = pa.ListArray.from_arrays(
            np.arange(0, len(column) + 1, size, dtype=np.int32), column
        )
    return column


def _with_flat_observations(episode: TrajectoryBatch) -> TrajectoryBatch:
    """With the Dict that `from_lerobot` will give."""
    spec, samples = episode.env_spec, episode.observations
    name = ""
    if isinstance(samples, np.ndarray):
        name = "image" if are_frames(samples) else "state"
    leaves = list(sidecar.named_leaves(name, samples, spec.observation_space))
    last = sidecar.named_leaves(name, episode.last_observations, spec.observation_space)
    space = to_akro(SimpleNamespace(spaces={key: space for key, _, space in leaves}))
    return episode.replace(
        env_spec=EnvSpec(space, spec.action_space, spec.max_episode_length),
        observations=_by_name(leaves),
        last_observations=_by_name(last),
    )


def _by_name(leaves: Iterable[tuple[str, np.ndarray, object]]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, array, _ in leaves:
        if name in arrays:
            raise ValueError(f"Two keys would both be written as {name!r}. Rename one.")
        arrays[name] = array
    return arrays


def _is_text(array: np.ndarray) -> bool:
    return array.ndim == 1 and all(isinstance(each, str) for each in array)


def _tasks(episode: TrajectoryBatch) -> list[str]:
    """For each step, the latest `task_name` that the env has given."""
    latest, tasks = "", []
    for infos, count in (episode.episode_infos, 1), (episode.env_infos, episode.n_steps):
        names = logged.first_values(infos, "task_name", np.arange(count))
        for name in [None] * count if names is None else names:
            tasks.append(latest := latest if name is None else str(name))
    return tasks[1:]
