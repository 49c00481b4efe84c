"""Reading a LeRobot dataset, an episode at a time."""

import math
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from trajkit._util.arguments import check_count
from trajkit._util.files import Path
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import MID, TERMINAL, TIMEOUT, Columns, InfoColumns
from trajkit.io._container import FormatError
from trajkit.io._demonstrations import choose_ending, choose_episodes, make_episode
from trajkit.io._lerobot import sidecar
from trajkit.io._lerobot.folder import Folder, ListedEpisode, check_file, reading
from trajkit.io._lerobot.frames import Video, decode_image, resize, to_pixels
from trajkit.io._lerobot.sidecar import Extras, Sidecar
from trajkit.io._lerobot.tables import DataFile, any_values, numbers
from trajkit.io._spaces import space_of

_PREFIX = "observation."
_BOOKKEEPING = ("index", "frame_index", "episode_index", "task_index")


class Reader:
    """Checks its arguments, and that the files are there. Only `read` decodes.

    Attributes:
        episodes: The chosen ones.
        all_cameras: The short names of the dataset's, chosen or not.
        step_bytes: About what one step takes in memory.
    """

    def __init__(
        self,
        path: Path,
        episodes: Iterable[int] | None,
        cameras: Iterable[str] | None,
        image_size: tuple[int, int] | None,
        ending: str | None,
    ) -> None:
        self._folder = folder = Folder(path)
        self._ending, self._size = ending, _check_image_size(image_size)
        self.episodes = _choose_episodes(folder, episodes)
        self.all_cameras = list(map(_short, _choose_cameras(folder, None)))
        self._cameras = {
            name: (*self._size, 3) if self._size else folder.features[name].shape
            for name in _choose_cameras(folder, cameras)
        }
        self._states, self._actions = _find_roles(folder)
        self._sidecar = Sidecar(folder.path) if (folder.path / sidecar.NAME).exists() else None
        # Text is an observation only where its space is known.
        self._texts = [
            name
            for name, feature in folder.features.items()
            if self._sidecar and feature.dtype == "string" and name.startswith(_PREFIX)
        ]
        if not (self._states or self._texts or self._cameras):
            raise ValueError(f"{folder.info_path} has no observation but cameras. Choose one.")
        with reading(folder.info_path):
            self.step_bytes = sum(map(math.prod, self._cameras.values())) + sum(
                math.prod(feature.shape) * np.dtype(feature.dtype).itemsize
                for feature in map(folder.features.__getitem__, self._states + self._actions)
            )
        self._check_files()
        self._spec: EnvSpec | None = None
        self._file: DataFile | None = None
        self._videos: dict[str, Video] = {}

    def read(self) -> Iterator[TrajectoryBatch]:
        return map(self._read_episode, self.episodes)

    def _check_files(self) -> None:
        folder = self._folder
        for path in dict.fromkeys(folder.data_file(episode)[0] for episode in self.episodes):
            check_file(path, "Choose the episodes that are there with episodes.")
        for name in self._cameras:
            others = [_short(other) for other in self._cameras if other != name]
            advice = f"To read without the camera {_short(name)!r}, give cameras={others}."
            if folder.features[name].is_depth:
                raise ValueError(f"{folder.info_path} has a depth map, which is no RGB. {advice}")
            if folder.features[name].dtype == "video":
                for path in dict.fromkeys(folder.clip(each, name).path for each in self.episodes):
                    check_file(path, advice)

    def _read_episode(self, episode: ListedEpisode) -> TrajectoryBatch:
        path, n_rows = self._folder.data_file(episode)
        with reading(path):
            table = self._open(path, n_rows).read(episode)
            states, actions = (
                {name: numbers(table, name, self._folder.features[name]) for name in names}
                for names in (self._states, self._actions)
            )
            infos = self._infos(table)
            states |= {name: infos.pop(name) for name in self._texts}
            rewards, found = _take_outcome(infos, episode.length)
            tasks = self._tasks(table)
        observations = {name.removeprefix(_PREFIX): array for name, array in states.items()}
        if self._sidecar is None:
            nested, extras = _nested(actions), Extras({"env_infos": infos}, None, True)
        else:
            observations, nested = self._sidecar.in_their_form(observations, actions)
            extras = self._sidecar.read(episode, observations, nested, infos)
        last_type = choose_ending(
            self._ending,
            MID if found == TIMEOUT and not extras.has_ending else found,
            rewards,
            f"episode {episode.number} of {self._folder.path}",
            is_final_known="step_types" in extras.fields,  # or the ending was chosen at writing
        )

        final = extras.final and {key: extras.final[key] for key in observations}
        for name, shape in self._cameras.items():
            key = name.removeprefix(_PREFIX)
            with reading(path):
                observations[key] = self._frames(episode, name, table)
            if extras.final is not None and final is not None:
                final[key] = resize(extras.final[key], shape[:2])
        if self._spec is None:
            self._spec = (
                self._sidecar.env_spec(observations)
                if self._sidecar
                else EnvSpec(space_of(observations), space_of(nested))
            )

        observations = {key: observations[key] for key in self._spec.observation_space.spaces}
        final = final and {key: final[key] for key in observations}
        fields = dict(extras.fields)
        env_infos = dict(fields.pop("env_infos"))
        if len(set(tasks)) > 1 or "task_name" in env_infos:
            env_infos["task_name"] = np.array(tasks)
        episode_infos = {**fields.pop("episode_infos", {}), "task_name": np.array(tasks[:1])}
        batch = make_episode(
            self._spec,
            observations,
            nested,
            rewards,
            last_type,
            last_observations=final,
            env_infos=env_infos,
            episode_infos=episode_infos,
        )
        if "step_types" in fields and last_type != MID:
            fields["step_types"] = np.append(fields["step_types"][:-1], batch.step_types[-1])
        return batch.replace(**fields) if fields else batch

    def _open(self, path: pathlib.Path, n_rows: int) -> DataFile:
        if self._file is None or self._file.path != path:
            cameras = {name for name, each in self._folder.features.items() if each.is_camera}
            self._file = DataFile(path, n_rows, cameras - self._cameras.keys())
        return self._file

    def _infos(self, table: pa.Table) -> InfoColumns:
        """Where a file has both `reward` and `next.reward`, the latter is the step's."""
        used = {*self._states, *self._actions, *self._cameras, *_BOOKKEEPING}
        names = sorted(table.column_names, key=lambda name: name.startswith("next."))
        return {
            name.removeprefix("next."): any_values(table, name)
            for name in names
            if name not in used
        }

    def _tasks(self, table: pa.Table) -> list[str]:
        indices = numbers(table, "task_index").ravel().tolist()
        if unknown := set(indices) - self._folder.tasks.keys():
            raise ValueError(
                f"it has the task_index {min(unknown)}, which {self._folder.tasks_path} lacks"
            )
        return [self._folder.tasks[index] for index in indices]

    def _frames(self, episode: ListedEpisode, name: str, table: pa.Table) -> np.ndarray:
        shape, may_resize = self._cameras[name], self._size is not None
        if self._folder.features[name].dtype == "image":
            if name not in table.column_names:
                raise ValueError(
                    f"it lacks the camera {_short(name)!r}. Leave it out with cameras."
                )
            images = (decode_image(self._image_bytes(cell.as_py())) for cell in table[name])
            return to_pixels(images, episode.length, shape, may_resize=may_resize)
        clip = self._folder.clip(episode, name)
        with reading(clip.path):
            if name not in self._videos or self._videos[name].path != clip.path:
                self._videos[name] = Video(clip.path, self._folder.fps)
            frames = self._videos[name].frames(clip, episode)
            return to_pixels(frames, episode.length, shape, may_resize=may_resize)

    def _image_bytes(self, cell: dict[str, Any] | None) -> bytes:
        if not cell:
            raise ValueError("an image is missing")
        return cell.get("bytes") or check_file(self._folder.inside(cell["path"])).read_bytes()


def _nested(actions: dict[str, np.ndarray]) -> Columns:
    """The one action, or a dict of the parts of `action.*`."""
    parts = {name.partition(".")[2]: array for name, array in actions.items()}
    return parts.get("", parts)


def _take_outcome(infos: InfoColumns, length: int) -> tuple[np.ndarray, int]:
    """The rewards and the last step's type. The rewards are taken out of `infos`."""

    def checked(name: str) -> np.ndarray:
        values = infos.get(name, np.zeros(length, bool))
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
            raise ValueError(f"its column of {name} has values that are missing or not numbers")
        return values

    rewards, done, truncated = map(checked, ("reward", "done", "truncated"))
    infos.pop("reward", None)
    rewards = rewards.astype(np.result_type(rewards, np.float32), copy=False)
    return rewards, TERMINAL if done[-1].all() and not truncated[-1].any() else TIMEOUT


def _find_roles(folder: Folder) -> tuple[list[str], list[str]]:
    """The names of the observations that are not cameras, and of the actions."""
    names = [
        name
        for name, feature in folder.features.items()
        if feature.dtype.startswith(("bool", "int", "uint", "float"))
    ]
    states = [name for name in names if name.startswith(_PREFIX)]
    # openpi's datasets have `state` and `actions`.
    states = states or [name for name in names if name in ("observation", "state")]
    actions = [name for name in names if name in ("action", "actions")][:1]
    actions = actions or [name for name in names if name.startswith(("action.", "actions."))]
    if not actions:
        raise FormatError(f"{folder.info_path} has no action among the features {names!r:.200}")
    return states, actions


def _choose_episodes(folder: Folder, episodes: Iterable[int] | None) -> list[ListedEpisode]:
    if episodes is None:
        return list(folder.episodes.values())
    chosen = choose_episodes(episodes, max(folder.episodes) + 1, folder.path)
    if absent := set(chosen) - folder.episodes.keys():
        raise IndexError(f"{folder.path} has no episode {min(absent)}")
    return [folder.episodes[number] for number in chosen]


def _choose_cameras(folder: Folder, cameras: Iterable[str] | None) -> list[str]:
    names = [name for name, feature in folder.features.items() if feature.is_camera]
    if cameras is None:
        return names
    chosen = set()
    for camera in [cameras] if isinstance(cameras, str) else cameras:
        if not (matches := [name for name in names if f".{name}".endswith(f".{camera}")]):
            raise ValueError(
                f"{folder.info_path} has no camera {camera!r}. Its cameras are "
                f"{list(map(_short, names))}."
            )
        chosen.update(matches)
    return [name for name in names if name in chosen]


def _short(camera: str) -> str:
    return camera.removeprefix(_PREFIX).removeprefix("images.")


def _check_image_size(size: tuple[int, int] | None) -> tuple[int, ...] | None:
    if size is None:
        return None
    if np.shape(size) != (2,):
        raise ValueError(f"image_size must be (height, width), but got {size!r:.60}")
    return tuple(check_count("image_size", side) for side in size)
