"""The steps of one batch: written tick by tick, read back trajectory by trajectory."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._columns import Columns
from trajkit.data._infos import concatenate_infos, stack_infos, tidy_infos
from trajkit.data._validation import check_infos
from trajkit.envs._protocol import Infos

# Ticks are joined this often, since a small array costs more than the numbers in it.
_TICKS_IN_BLOCK = 1024
# Rows of this many bytes go straight to their place, which saves a copy of the whole column.
_WIDE = 1024


class Tape:
    """Each tick's rows, for the lanes in use. Slot `tick * n_lanes + lane` names a row."""

    def __init__(self, n_lanes: int) -> None:
        self.n_ticks = 0
        self._n_lanes = n_lanes
        self._lanes: np.ndarray | None = None
        self._changes: list[tuple[int, np.ndarray]] = []
        self._ticks: list[tuple[Any, ...]] = []
        self._blocks: list[tuple[Any, ...]] = []
        self._observations: list[Columns] = []
        self._has_masks = False

    @property
    def n_rows(self) -> int:
        return sum(len(part[-3]) for part in (*self._blocks, *self._ticks))

    def keep_only(self, lanes: np.ndarray) -> None:
        """Leave out the other lanes from now on."""
        self._lanes = lanes
        self._changes.append((self.n_ticks, lanes))

    def add(
        self,
        observations: Columns,
        actions: Columns,
        rewards: np.ndarray,
        agent_infos: dict[Any, Any],
        env_infos: Infos,
    ) -> None:
        """Adopt one tick. `env_infos` has the kept lanes; the rest have all."""
        if self._lanes is None:
            self._ticks.append((observations, actions, rewards, agent_infos, env_infos))
        else:
            kept = [
                columns.take(column, self._lanes)
                for column in (observations, actions, rewards, agent_infos)
            ]
            self._ticks.append((*kept, env_infos))
        self.n_ticks += 1
        if len(self._ticks) == _TICKS_IN_BLOCK:
            self._fold()

    def read(self, slots: np.ndarray | None) -> dict[str, Any]:
        """The flat columns with these slots as their rows. None reads a single, full tick."""
        if slots is None:
            observations, actions, rewards, agent_infos, env_infos = self._ticks[0]
            env_infos = self._join_env_infos([env_infos], [len(rewards)])
            if agent_infos:
                check_infos("agent_infos", agent_infos, len(rewards))
        else:
            if self._ticks:
                self._fold()
            rows = np.searchsorted(self._kept_slots(), slots) if self._changes else slots
            joined = self._blocks[0] if len(self._blocks) == 1 else _join(*zip(*self._blocks))
            actions, rewards, agent_infos, env_infos = columns.take(joined, rows)
            observations = columns.map_leaves(
                lambda *parts: _gather(parts, rows), *self._observations
            )
        return {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "agent_infos": agent_infos,
            "env_infos": tidy_infos(env_infos) if self._has_masks and env_infos else env_infos,
        }

    def _fold(self) -> None:
        observations, *rest = zip(*self._ticks)
        if any(_is_wide(leaf) for _, leaf in columns.leaves(observations[0])):
            self._observations += observations
        else:
            self._observations.append(columns.concatenate(observations, "observations"))
        self._blocks.append(_join(*rest, join_env_infos=self._join_env_infos))
        self._ticks.clear()

    def _join_env_infos(self, parts: Sequence[Any], sizes: Sequence[int]) -> dict[Any, Any]:
        if isinstance(parts[0], list):
            if not any(parts[0]) and parts.count(parts[0]) == len(parts):
                return {}
            return stack_infos(list(itertools.chain.from_iterable(parts)))
        self._has_masks = True
        return concatenate_infos(parts, sizes)

    def _kept_slots(self) -> np.ndarray:
        """The slot of each row on the tape."""
        starts, lanes = zip((0, np.arange(self._n_lanes)), *self._changes)
        return np.concatenate(
            [
                (np.arange(start, stop)[:, None] * self._n_lanes + kept).ravel()
                for start, stop, kept in zip(starts, [*starts[1:], self.n_ticks], lanes)
            ]
        )


def _join(*parts: Any, join_env_infos: Any = concatenate_infos) -> tuple[Any, ...]:
    """The parts of the actions, the rewards, the agent infos and the env infos, each end to end."""
    actions, rewards, agent_infos, env_infos = parts
    sizes = list(map(len, rewards))
    return (
        columns.concatenate(actions, "actions"),
        columns.concatenate(rewards, "rewards"),
        check_infos("agent_infos", concatenate_infos(agent_infos, sizes), sum(sizes)),
        join_env_infos(env_infos, sizes),
    )


def _is_wide(leaf: np.ndarray) -> bool:
    return leaf.nbytes >= _WIDE * len(leaf)


def _gather(parts: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """`np.concatenate(parts)[rows]`, for rows that do not repeat."""
    if len(parts) == 1:
        return parts[0].take(rows, 0)
    if not _is_wide(parts[0]):
        return np.concatenate(parts).take(rows, 0)
    places = np.full(sum(map(len, parts)), -1)
    places[rows] = np.arange(len(rows))
    dtype = np.result_type(*{part.dtype for part in parts})
    gathered = np.empty((len(rows), *parts[0].shape[1:]), dtype)
    for part, stop in zip(parts, itertools.accumulate(map(len, parts))):
        targets = places[stop - len(part) : stop]
        if len(rows) < len(places):
            targets, part = targets[targets >= 0], part[targets >= 0]
        gathered[targets] = part
    return gathered
