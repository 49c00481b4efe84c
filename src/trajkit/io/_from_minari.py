"""Reading a local Minari dataset into a batch."""

from __future__ import annotations

import itertools
import json
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkit._util.files import Path
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    MID,
    TERMINAL,
    TIMEOUT,
    check_lengths,
    check_spec,
    columns,
    common_spec,
    map_space,
    step_types_of,
)
from trajkit.io._minari import OUR_METADATA, import_minari, namespace_of
from trajkit.io._minari_infos import look_like_ours, read_infos
from trajkit.io._spaces import SIDES
from trajkit.io._values import decode
from trajkit.spaces import to_akro, to_gymnasium

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

_COMBINED = "combined_datasets"
_TOTALS = ("total_episodes", "total_steps")


def from_minari(
    dataset: str | MinariDataset,
    episodes: Iterable[int] | None = None,
    *,
    env_spec: EnvSpec | None = None,
) -> TrajectoryBatch:
    """Read episodes of a local Minari dataset into one batch. No env is made or imported.

    A termination or truncation before an episode's last step ends a trajectory there.

    Args:
        dataset: An id or a MinariDataset. Nothing is downloaded.
        episodes: Positions in the dataset, such as `range(100)`. By default all.
        env_spec: In place of the dataset's own. One that does not record its spaces needs it.
    """
    minari = import_minari()
    env_spec = None if env_spec is None else check_spec(env_spec)
    if isinstance(dataset, str):
        dataset = _open(minari, dataset, env_spec)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"Expected a Minari id or a MinariDataset, but got {dataset!r:.60}")
    ids = np.asarray(dataset.episode_indices)
    ids = ids if episodes is None else ids[list(episodes)]
    if not len(ids):
        raise ValueError("A batch needs at least one trajectory, but there are no episodes to read")

    own = dataset.storage.read_raw_metadata(dataset.storage.data_path)
    sources = _sources(minari, own)
    raw = sources[0]
    observation_space, action_space = [
        to_akro(_in_written_order(getattr(dataset, side), json.loads(raw.get(side, "{}"))))
        for side in SIDES
    ]
    env_limit = getattr(dataset.env_spec, "max_episode_steps", None)
    limits = [
        source[OUR_METADATA]["max_episode_length"] if OUR_METADATA in source else env_limit
        for source in sources
    ]
    spec = env_spec or common_spec(
        EnvSpec(observation_space, action_space, limit) for limit in limits
    )
    if OUR_METADATA in raw and dataset.storage.jpeg_encoding and _has_image(minari, dataset):
        warnings.warn(
            f"The images of {dataset.id} are not exact: Minari's combine_datasets stores them as "
            "JPEG. To keep them, give to_minari the batches of all the datasets.",
            stacklevel=2,
        )
    if any(sum(source[key] for source in sources) != own[key] for key in _TOTALS):
        sources = [own]  # they were filtered, so an episode's place does not tell its source
    first_ids = np.cumsum([0, *[source["total_episodes"] for source in sources[:-1]]])
    batches = []
    for episode, metadata in zip(
        dataset.iterate_episodes(ids), list(dataset.storage.get_episode_metadata(ids))
    ):
        source = sources[np.searchsorted(first_ids, episode.id, "right") - 1]
        try:
            note = json.loads((metadata.get("options") or {}).get(OUR_METADATA, "{}"))
            is_ours = bool(note) or OUR_METADATA in source
            is_ours |= _COMBINED in source and look_like_ours(episode.infos, len(episode.rewards))
            own_spec = spec
            if note and env_spec is None and _COMBINED in raw:  # its source is gone
                own_spec = EnvSpec(observation_space, action_space, note["max_episode_length"])
            batches.append(_read_episode(own_spec, episode, note, is_ours=is_ours))
        except ValueError as error:
            raise ValueError(f"In episode {episode.id} of {dataset.id}: {error}") from None
    if early := sum(len(batch) > 1 for batch in batches):
        warnings.warn(
            f"{early} episodes are marked terminated or truncated before their last step. Each "
            "mark ends a trajectory, so the batch has more trajectories than there are episodes.",
            stacklevel=2,
        )
    return TrajectoryBatch.concatenate(*batches)


def open_minari(name: Path) -> MinariDataset:
    """From its folder or its id. No env is made or imported."""
    minari = import_minari()
    if not os.path.isdir(data := os.path.join(name, "data")):
        return _open(minari, os.fspath(name), None)
    raw = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data)
    if not all(side in raw for side in SIDES):
        raise ValueError(f"{name} does not record its spaces. Read it with from_minari's env_spec.")
    return minari.MinariDataset(data)


def _open(minari: ModuleType, dataset_id: str, env_spec: EnvSpec | None) -> MinariDataset:
    """As `minari.load_dataset`, which would make the dataset's env to learn its spaces."""
    namespace_of(minari, dataset_id)
    if not (path := minari.storage.get_dataset_path(dataset_id) / "data").exists():
        raise FileNotFoundError(
            f"Minari has no dataset {dataset_id} in {minari.storage.get_dataset_path()}. If it is "
            f"a published one, fetch it with minari.download_dataset({dataset_id!r})."
        )
    raw = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(path)
    if all(side in raw for side in SIDES):
        return minari.load_dataset(dataset_id)
    if env_spec is None:
        raise ValueError(
            f"{dataset_id} does not record its spaces, and making the env that it names would run "
            "that env's code. Give env_spec=trajkit.envs.spec_of(your_env)."
        )
    from minari.dataset._storages import get_minari_storage

    spaces = [to_gymnasium(getattr(env_spec, side)) for side in SIDES]
    is_jpeg = raw.get("jpeg_encoding", True)
    return minari.MinariDataset(get_minari_storage(raw["data_format"])(path, *spaces, is_jpeg))


def _sources(minari: ModuleType, raw: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """The metadata of the datasets that one was combined from, which Minari does not pass on.

    Where they are gone, or there are none, its own.
    """
    sources = []
    for name in raw.get(_COMBINED, ()) if depth < columns.MAX_DEPTH else ():
        try:
            namespace_of(minari, name)
            path = minari.storage.get_dataset_path(name) / "data"
            own = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(path)
        except (ValueError, OSError):
            return [raw]
        sources += _sources(minari, own, depth + 1)
    return sources or [raw]


def _has_image(minari: ModuleType, dataset: MinariDataset) -> bool:
    is_image = map_space(minari.dataset.minari_storage.is_image_space, dataset.observation_space)
    return any(flag for _, flag in columns.leaves(is_image))


def _in_written_order(space: Any, written: dict[str, Any]) -> Any:
    """Minari sorts a Dict's keys as it reads them, which would change how samples flatten."""
    parts = written.get("subspaces")
    if parts is None:
        return space
    if isinstance(parts, list):
        return type(space)(list(map(_in_written_order, space.spaces, parts)))
    return type(space)(
        OrderedDict((key, _in_written_order(space[key], part)) for key, part in parts.items())
    )


def _read_episode(
    env_spec: EnvSpec, episode: EpisodeData, note: dict[str, Any], *, is_ours: bool
) -> TrajectoryBatch:
    steps = len(episode.rewards)
    seen, actions = (
        columns.map_leaves(np.asarray, samples)
        for samples in (episode.observations, episode.actions)
    )
    if columns.n_rows(seen) != steps + 1:
        raise ValueError(
            f"{steps} steps need {steps + 1} observations, the final one included, but there are "
            f"{columns.n_rows(seen)}"
        )
    check_lengths([steps])
    endings = np.where(episode.terminations, TERMINAL, np.where(episode.truncations, TIMEOUT, MID))
    ending = endings[-1] if note.get("has_ending", True) else MID
    step_types = step_types_of([steps], ending, note.get("has_start", True))
    fields = read_infos(episode.infos, steps, is_ours=is_ours) | decode(
        note.get("fields", {"dict": []})
    )
    whole = TrajectoryBatch(
        env_spec,
        columns.take(seen, slice(steps)),
        columns.take(seen, slice(steps, None)),
        actions,
        episode.rewards,
        step_types=step_types,
        lengths=np.array([steps]),
        **fields,  # type: ignore[arg-type]
    )
    if not len(early := np.flatnonzero(endings[:-1] != MID)):
        return whole
    edges = itertools.pairwise([0, *early + 1, steps])
    step_types = np.where(endings != MID, endings, step_types).astype(np.int8)
    pieces = TrajectoryBatch.concatenate(*[whole.cut(0, *ends) for ends in edges])
    return pieces.replace(step_types=step_types)
