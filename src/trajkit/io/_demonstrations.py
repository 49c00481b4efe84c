"""What LeRobot's and robomimic's files have in common: episodes in which every row is a step."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from trajkit._util.files import Path
from trajkit._util.memory import memory_limit
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import TERMINAL, TIMEOUT, Columns, InfoMapping, columns, step_types_of
from trajkit.io._index import choose

ENDINGS = {"terminal": TERMINAL, "timeout": TIMEOUT}
AS_IN_FILE = "as in the file"
"""The `ending` of those who only look, and so need not be asked."""


@dataclasses.dataclass
class Demonstrations:
    """The chosen episodes of another library's files, before any frame is decoded.

    Attributes:
        path: The file or folder.
        lengths: Each episode's steps.
        step_bytes: About what one step takes in memory.
        read: Gives each episode in turn as a batch, and keeps none.
        smaller: The options that make a step smaller, for messages, as in "cameras or image_size".
        numbers: Each episode's, as the argument `episodes` names it.
        frame_sizes: The height and width of each camera that is decoded.
        all_cameras: The names of those that are declared, whose files may be missing.
    """

    path: Path
    lengths: Sequence[int]
    step_bytes: int
    read: Callable[[], Iterator[TrajectoryBatch]]
    smaller: str
    numbers: Sequence[int]
    frame_sizes: Sequence[tuple[int, ...]] = ()
    all_cameras: Sequence[str] = ()

    def __iter__(self) -> Iterator[TrajectoryBatch]:
        check_memory(
            max(self.lengths) * self.step_bytes,
            f"The longest episode of {self.path}",
            f"Make it smaller with {self.smaller}.",
        )
        return self.read()

    def to_batch(self) -> TrajectoryBatch:
        """All of them. The observations are never held twice."""
        steps = sum(self.lengths)
        check_memory(
            (steps + max(self.lengths)) * self.step_bytes,
            f"Reading {len(self.lengths):,} episodes of {self.path}",
            f"Choose fewer with episodes, or make them smaller with {self.smaller}. "
            "`trajkit convert` writes a Dataset, which need not fit in memory.",
        )
        observations, others, start = None, [], 0
        for episode in self.read():
            if observations is None:
                observations = columns.zeros(episode.observations, steps)
            rows = slice(start, start := start + episode.n_steps)
            observations = columns.put(observations, rows, episode.observations)
            others.append(_with_observations(episode, columns.zeros(observations, 0)))
            del episode
        assert observations is not None
        return _with_observations(TrajectoryBatch.concatenate(*others), observations)


def check_memory(n_bytes: int, what: str, advice: str) -> None:
    """Raise MemoryError if so much cannot be had."""
    try:
        if n_bytes > memory_limit():
            raise MemoryError
        np.empty(n_bytes, np.uint8)  # takes no pages, but meets the process's own limits
    except MemoryError:
        raise MemoryError(
            f"{what} needs {n_bytes / 1e9:,.1f} GB, which would not fit in memory. {advice}"
        ) from None


def are_frames(array: np.ndarray) -> bool:
    """Whether it is uint8 `[T, H, W, 3]`."""
    return array.dtype == np.uint8 and array.shape[3:] == (3,)


def choose_episodes(episodes: Iterable[int] | None, count: int, path: Path) -> list[int]:
    """The positions that the argument `episodes` names, in its order."""
    index = slice(None) if episodes is None else episodes
    try:
        chosen = choose(list(index) if isinstance(index, Iterable) else index, count, "episode")
    except IndexError as error:
        raise IndexError(f"{path}: {error}") from None
    if not len(chosen):
        raise ValueError(f"There are no episodes to read: {path} has {count}, and none is chosen")
    return chosen.tolist()


def choose_ending(
    ending: str | None, found: int, rewards: np.ndarray, name: str, *, is_final_known: bool
) -> int:
    """The type of an episode's last step: the argument `ending`, or else the one in the file."""
    if ending == AS_IN_FILE:
        return found
    if ending is not None:
        if ending not in ENDINGS:
            raise ValueError(f'ending must be "terminal", "timeout" or None, but got {ending!r}')
        return ENDINGS[ending]
    if found != TERMINAL and not is_final_known and rewards[-1].any() and not rewards[:-1].any():
        raise ValueError(
            f"The only reward of {name} is on its last step, which replay would leave out, since "
            "the file has neither a termination there nor the next observation. Give "
            'ending="terminal" (--ending terminal) if the task ends there, or else "timeout".'
        )
    return found


def make_episode(
    env_spec: EnvSpec,
    observations: Columns,
    actions: Columns,
    rewards: np.ndarray,
    last_type: int,
    *,
    last_observations: Columns | None,
    env_infos: InfoMapping,
    episode_infos: InfoMapping,
) -> TrajectoryBatch:
    """One trajectory of `[T, ...]` columns, whose last step is of `last_type`; MID is no ending.

    `episode_infos` and `last_observations` have one row. Without the latter, it is marked unknown.
    """
    return TrajectoryBatch(
        env_spec,
        observations,
        columns.zeros(observations, 1) if last_observations is None else last_observations,
        actions,
        rewards,
        env_infos,
        {},
        step_types_of([len(rewards)], last_type),
        [len(rewards)],
        episode_infos=episode_infos,
        last_observation_known=[False] if last_observations is None else None,
    )


def _with_observations(batch: TrajectoryBatch, observations: Columns) -> TrajectoryBatch:
    return batch._trusted(batch.env_spec, **{**batch._fields(), "observations": observations})
