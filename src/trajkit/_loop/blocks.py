"""Turning `[T, lanes]` blocks into a batch, with the assembly that the stepping loop uses."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from trajkit._loop.assembly import Origin, assemble
from trajkit._loop.recorder import Steps
from trajkit._loop.recording import CUT, Endings, Recording
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    TERMINAL,
    TIMEOUT,
    Columns,
    InfoColumns,
    Space,
    columns,
    logged,
    map_space,
    tensors,
    tidy_infos,
)

_END_TYPES = np.array([CUT, TIMEOUT, TERMINAL], np.int8)  # by `ended + terminated`


class Block(NamedTuple):
    """T ticks of all lanes, as `[T, lanes, ...]` numpy arrays, tensors or JAX arrays.

    A *cell* is one tick of one lane.

    Attributes:
        next_observations: The true ones. Only those of endings and of the last tick are read.
        final_infos_of: Gives `last_agent_infos`, from the `[N]` ticks and lanes of the last steps.
        has_reset_ticks: Whether the cell after each ending is a reset, and no step.
        has_finals: bool `[T]`: False where the endings' final observations were lost.
    """

    observations: Columns
    actions: Columns
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observations: Columns
    env_infos: InfoColumns
    agent_infos: InfoColumns
    final_infos_of: Callable[[np.ndarray, np.ndarray], InfoColumns] | None = None
    has_reset_ticks: bool = False
    has_finals: np.ndarray | None = None


class Rollout(NamedTuple):
    """A block that an env has taken. Every lane that ended is reset, also in the last tick.

    Attributes:
        block: The ticks. It ends the episodes that reach the sampler's limit.
        shown: `[lanes, ...]`: the observations after it.
        reset_infos: Ticks, the lanes that ended in each, and the infos of their next episodes.
    """

    block: Block
    shown: Columns
    reset_infos: Sequence[tuple[int, np.ndarray, InfoColumns]] = ()


Roller = Callable[[Columns, int], Rollout]
"""From these `[lanes, ...]` observations, takes so many ticks. It may raise BadCell."""


@dataclasses.dataclass(eq=False)
class BadCell(Exception):
    """What is wrong with a step of a block, for whoever knows where its episode began.

    Attributes:
        ended: bool `[T, lanes]`: the block's endings.
    """

    problem: str
    tick: int
    lane: int
    ended: np.ndarray

    def step(self, steps_before: np.ndarray) -> int:
        """Its number in its episode, given the `[lanes]` lengths of those that were open."""
        earlier = np.flatnonzero(self.ended[: self.tick, self.lane])
        return int(self.tick + (-earlier[-1] - 1 if len(earlier) else steps_before[self.lane]))


def assemble_block(
    block: Block,
    recording: Recording,
    episode_start_ticks: np.ndarray,
    spec: EnvSpec,
    origin: Origin,
    n_frames: int = 0,
    has_false_records: Callable[[], bool] = bool,
) -> TrajectoryBatch:
    """The block's trajectories, lane by lane. Tensors stay on their device.

    If the block is all JAX arrays, the batch fetches observations and infos when they are read.

    Args:
        block: With at least one step. The batch may keep views of its tensors.
        recording: With no steps. It moves on to the tick after the block.
        episode_start_ticks: `[lanes]`, as in a LoopState. It moves on too.
        spec, origin, n_frames, has_false_records: As for `assemble`.
    """
    is_plain = not (n_frames or block.has_reset_ticks) and block.has_finals is None
    stays_with_jax = is_plain and all(
        _is_jax(leaf) for _, leaf in columns.leaves((*block[:2], *block[5:8]))
    )
    ticks, ends = _endings(block, recording.first_tick, episode_start_ticks)
    n_ticks, lanes = len(block.rewards), ends.lanes
    late: dict[str, Callable[[], Columns]] = {
        "last_observations": functools.partial(take_cells, block.next_observations, ticks, lanes),
        "last_agent_infos": functools.partial(block.final_infos_of or _no_infos, ticks, lanes),
    }
    actions = columns.map_leaves(_widened, block.actions, map_space(_dtype, spec.action_space))
    shown = block._replace(actions=actions)
    if stays_with_jax:
        for name in ("observations", "env_infos", "agent_infos"):
            late[name] = functools.partial(lane_by_lane, getattr(block, name))
        infos = logged.select(block.env_infos, (*logged.STEP_KEYS, "episode"))
        shown = shown._replace(observations={}, env_infos=infos, agent_infos={})
    else:
        last, last_infos = (read() for read in late.values())
        ends = ends._replace(last_observations=last, last_agent_infos=cast(InfoColumns, last_infos))
    if block.has_finals is not None:
        lost = np.flatnonzero((ends.end_types != CUT) & ~block.has_finals[ticks])
        columns.put(ends.last_observations, lost, columns.zeros(ends.last_observations, 1))
        recording.without_final.append(
            recording.episode_numbers(ends.episode_start_ticks[lost], lanes[lost])
        )
    recorder, recording.endings = recording.steps, [ends]
    recording.steps = _BlockSteps(shown, recording.first_tick)  # type: ignore[assignment]
    try:
        batch = assemble(recording, spec, n_ticks, n_frames, origin, has_false_records)
    finally:
        recording.steps = recorder
        recording.first_tick += n_ticks
    if stays_with_jax:
        for name in late:
            del vars(batch)[name]
        vars(batch)["_on_device"] = _LateFields(block, late)
    return batch


def block_of(batch: TrajectoryBatch) -> Block | None:
    """The block of JAX arrays whose cells, lane by lane, are the batch's rows, if there is one."""
    fields = batch._on_device
    return fields.block if isinstance(fields, _LateFields) else None


def lane_by_lane(cells: Columns) -> Columns:
    """`[lanes * T, ...]` from `[T, lanes, ...]`. JAX arrays are fetched."""
    return columns.map_leaves(_lane_by_lane, cells)


def take_cells(cells: Columns, ticks: np.ndarray, lanes: np.ndarray) -> Columns:
    """`[N, ...]` from `[T, lanes, ...]`. JAX arrays are fetched."""
    for _, leaf in columns.leaves(cells):
        return columns.take(columns.map_leaves(_flat, cells), ticks * leaf.shape[1] + lanes)
    return cells


def _endings(block: Block, first_tick: int, open_since: np.ndarray) -> tuple[np.ndarray, Endings]:
    """Each trajectory's last tick in the block, and its ending, as yet without observations."""
    terminated = columns.as_array(block.terminated).astype(bool, copy=False)
    ended = np.logical_or(terminated, columns.as_array(block.truncated))
    n_ticks, n_lanes = ended.shape
    stops = ended.T.copy()
    stops[:, -1] = True
    cells = stops.ravel().nonzero()[0]
    lanes = cells // n_ticks
    ticks = cells - lanes * n_ticks
    by_time = ticks * n_lanes + lanes
    end_types = _END_TYPES.take(ended.take(by_time).view(np.int8) + terminated.take(by_time))
    stop_ticks, pause = ticks + (first_tick + 1), block.has_reset_ticks
    # Each starts where the one before it stops, but for the first of its lane.
    lasts, start_ticks = (ticks == n_ticks - 1).nonzero()[0], np.empty_like(ticks)
    start_ticks[1:] = stop_ticks[:-1] + pause
    start_ticks[0], start_ticks[lasts[:-1] + 1] = open_since[0], open_since[1:]
    open_since[:] = np.where(ended[-1], first_tick + n_ticks + pause, start_ticks[lasts])
    found = ticks, stop_ticks, lanes, start_ticks, end_types
    if pause:  # a lane's last tick may be a reset
        ticks, stop_ticks, lanes, start_ticks, end_types = columns.take(
            found, stop_ticks > start_ticks
        )
    return ticks, Endings(stop_ticks, lanes, start_ticks, end_types, {}, {})


class _BlockSteps:
    """As much of a Recorder as `assemble` needs."""

    def __init__(self, block: Block, first_tick: int) -> None:
        self._block, self._first_tick = block, first_tick
        self.n_rows = block.rewards.shape[0] * block.rewards.shape[1]

    def read(self, lanes: np.ndarray, start_ticks: np.ndarray, lengths: np.ndarray) -> Steps:
        block = self._block
        rewards = columns.as_array(block.rewards)
        cells = block.observations, block.actions, rewards, block.agent_infos, block.env_infos
        if not block.has_reset_ticks:
            *steps, env_infos = columns.map_leaves(_lane_by_lane, cells)
        else:
            ticks = columns.ranges(start_ticks - self._first_tick, lengths)
            *steps, env_infos = take_cells(cells, ticks, lanes.repeat(lengths))
        return Steps._make([*steps, env_infos and tidy_infos(env_infos)])


class _LateFields(Mapping[str, Columns]):
    """A batch's fields that are with JAX, which would compile for each new number of rows."""

    def __init__(self, block: Block, readers: dict[str, Callable[[], Columns]]) -> None:
        self.block, self._readers = block, readers
        self._fetched: dict[str, Columns] = {}

    def __getitem__(self, name: str) -> Columns:
        if name not in self._fetched:
            arrays = columns.map_leaves(columns.as_array, self._readers[name]())
            self._fetched[name] = columns.freeze(
                tidy_infos(arrays) if name == "env_infos" else arrays
            )
        return self._fetched[name]

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _is_jax(leaf: object) -> bool:
    return not (isinstance(leaf, np.ndarray) or tensors.is_tensor(leaf))


def _dtype(space: Space) -> object:
    return getattr(space, "dtype", None)


def _widened(actions: np.ndarray, dtype: object) -> np.ndarray:
    """JAX has no int64 by default."""
    is_narrow = _is_jax(actions) and actions.dtype == np.int32 and dtype == np.int64
    return np.asarray(actions).astype(np.int64) if is_narrow else actions


def _no_infos(ticks: np.ndarray, lanes: np.ndarray) -> InfoColumns:
    return {}


def _flat(leaf: np.ndarray) -> np.ndarray:
    leaf = leaf if tensors.is_tensor(leaf) else columns.as_array(leaf)
    return leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:])


def _lane_by_lane(leaf: np.ndarray) -> np.ndarray:
    if tensors.is_tensor(leaf):
        return _flat(leaf.swapaxes(0, 1).contiguous())  # type: ignore[attr-defined]
    return _flat(leaf).take(_cells_by_lane(*leaf.shape[:2]), 0)


@functools.lru_cache(4)
def _cells_by_lane(n_ticks: int, n_lanes: int) -> np.ndarray:
    """`take` is several times as fast as a transposed copy of short rows."""
    return np.arange(n_ticks * n_lanes).reshape(n_ticks, n_lanes).T.ravel()
