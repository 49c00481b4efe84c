"""Reading a local Minari dataset into a batch."""

from __future__ import annotations

import json
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    FIRST,
    MID,
    TERMINAL,
    TIMEOUT,
    check_lengths,
    columns,
    common_spec,
    map_space,
)
from trajkit.io._minari import OUR_METADATA, import_minari, namespace_of
from trajkit.io._minari_infos import look_like_ours, read_infos
from trajkit.spaces import to_akro

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset

_COMBINED = "combined_datasets"


def from_minari(
    dataset: str | MinariDataset, episodes: Iterable[int] | None = None
) -> TrajectoryBatch:
    """Read episodes of a local Minari dataset into one batch.

    Args:
        dataset: An id or a MinariDataset. Nothing is downloaded.
        episodes: Positions in the dataset, such as `range(100)`. By default all.
    """
    minari = import_minari()
    if isinstance(dataset, str):
        namespace_of(minari, dataset)
        if not (minari.storage.get_dataset_path(dataset) / "data").exists():
            raise FileNotFoundError(
                f"Minari has no dataset {dataset} in {minari.storage.get_dataset_path()}. If it is "
                f"a published one, fetch it with minari.download_dataset({dataset!r})."
            )
        dataset = minari.load_dataset(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"Expected a Minari id or a MinariDataset, but got {dataset!r:.60}")
    ids = np.asarray(dataset.episode_indices)
    ids = ids if episodes is None else ids[list(episodes)]
    if not len(ids):
        raise ValueError("A batch needs at least one trajectory, but there are no episodes to read")

    sources = _sources(minari, dataset.storage.read_raw_metadata(dataset.storage.data_path))
    raw = sources[0]
    observation_space, action_space = (
        to_akro(_in_written_order(getattr(dataset, side), json.loads(raw.get(side, "{}"))))
        for side in ("observation_space", "action_space")
    )
    env_limit = getattr(dataset.env_spec, "max_episode_steps", None)
    limits = [
        source[OUR_METADATA]["max_episode_length"] if OUR_METADATA in source else env_limit
        for source in sources
    ]
    env_spec = common_spec(EnvSpec(observation_space, action_space, limit) for limit in limits)
    if OUR_METADATA in raw and dataset.storage.jpeg_encoding and _has_image(minari, dataset):
        warnings.warn(
            f"The images of {dataset.id} are not exact: Minari's combine_datasets stores them as "
            "JPEG. To keep them, give to_minari the batches of all the datasets.",
            stacklevel=2,
        )
    first_ids = np.cumsum([0, *[source["total_episodes"] for source in sources[:-1]]])
    batches, early = [], 0
    for episode in dataset.iterate_episodes(ids):
        source = sources[np.searchsorted(first_ids, episode.id, "right") - 1]
        is_ours = OUR_METADATA in source or (
            _COMBINED in source and look_like_ours(episode.infos, len(episode.rewards))
        )
        try:
            batches.append(_read_episode(env_spec, episode, is_ours=is_ours))
        except ValueError as error:
            raise ValueError(f"In episode {episode.id} of {dataset.id}: {error}") from None
        early += bool(np.any(episode.terminations[:-1]) or np.any(episode.truncations[:-1]))
    if early:
        warnings.warn(
            f"{early} episodes are marked terminated or truncated before their last step; those "
            "marks are dropped",
            stacklevel=2,
        )
    return TrajectoryBatch.concatenate(*batches)


def _sources(minari: ModuleType, raw: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """The metadata of the datasets that one was combined from, which Minari does not pass on.

    Where they are gone or have changed, or there are none, its own.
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
    totals = ("total_episodes", "total_steps")
    adds_up = all(sum(source[key] for source in sources) == raw[key] for key in totals)
    return sources if sources and adds_up else [raw]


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


def _read_episode(env_spec: EnvSpec, episode: EpisodeData, *, is_ours: bool) -> TrajectoryBatch:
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
    step_types = np.full(steps, MID, np.int8)
    step_types[0] = FIRST
    if episode.terminations[-1] or episode.truncations[-1]:
        step_types[-1] = TERMINAL if episode.terminations[-1] else TIMEOUT
    return TrajectoryBatch(
        env_spec,
        columns.take(seen, slice(steps)),
        columns.take(seen, slice(steps, None)),
        actions,
        episode.rewards,
        step_types=step_types,
        lengths=np.array([steps]),
        **read_infos(episode.infos, steps, is_ours=is_ours),  # type: ignore[arg-type]
    )
