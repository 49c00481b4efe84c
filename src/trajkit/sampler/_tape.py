"""The steps of one batch: written tick by tick, read back trajectory by trajectory."""

import itertools
from typing import Any

import numpy as np

from trajkit.data._shared import (
    Columns,
    check_infos,
    columns,
    concatenate_infos,
    stack_infos,
    tidy_infos,
)
from trajkit.envs._shared import Infos
from trajkit.sampler._track import Track

# Infos are joined this often, since a small dict or array costs more than the numbers in it.
_TICKS_IN_BLOCK = 1024
_NAMES = ("observations", "actions", "rewards")


class Tape:
    """Each tick's rows, for the lanes in use. Slot `tick * n_lanes + lane` names a row."""

    def __init__(self, n_lanes: int, spares: list[bytearray]) -> None:
        self.n_ticks = 0
        self._spares = spares
        self._n_lanes = n_lanes
        self._lanes: np.ndarray | None = None
        self._changes: list[tuple[int, np.ndarray]] = []
        self._tracks: Any = None
        self._has_masks = False

    @property
    def n_rows(self) -> int:
        return sum((stop - start) * len(lanes) for start, stop, lanes in self._spans())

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
        if self._lanes is not None:
            observations, actions, rewards, agent_infos = [
                columns.take(column, self._lanes)
                for column in (observations, actions, rewards, agent_infos)
            ]
        self.n_ticks += 1
        if self.n_ticks == 1:  # often the only one, and then it needs no copy
            self._first = observations, actions, rewards, agent_infos, env_infos
            return
        add_observations, add_actions, add_rewards = self._tracks or self._lay_tracks()
        add_observations(observations)
        add_actions(actions)
        add_rewards(rewards)
        self._infos.append((len(rewards), agent_infos, env_infos))
        if not self.n_ticks % _TICKS_IN_BLOCK:
            self._fold()

    def read(self, slots: np.ndarray | None) -> dict[str, Any]:
        """The flat columns with these slots as their rows. None reads a single, full tick."""
        if slots is None:
            observations, actions, rewards, agent_infos, env_infos = self._first
            env_infos = self._join_env_infos([env_infos], [len(rewards)])
            if agent_infos:
                check_infos("agent_infos", agent_infos, len(rewards))
        else:
            if self._tracks is None:
                self._lay_tracks()
            self._fold()
            rows = np.searchsorted(self._kept_slots(), slots) if self._changes else slots
            observations, actions, rewards = [track.take(rows) for track in self._columns]
            sizes, *infos = zip(*self._blocks)
            agent_infos, env_infos = [
                columns.take(parts[0] if len(parts) == 1 else concatenate_infos(parts, sizes), rows)
                for parts in infos
            ]
        return {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "agent_infos": agent_infos,
            "env_infos": tidy_infos(env_infos) if self._has_masks and env_infos else env_infos,
        }

    def _lay_tracks(self) -> Any:
        *first, agent_infos, env_infos = self._first
        self._columns = [Track(name, rows, self._spares) for name, rows in zip(_NAMES, first)]
        self._tracks = [track.add for track in self._columns]
        self._infos = [(len(first[-1]), agent_infos, env_infos)]
        self._blocks: list[tuple[int, Any, Any]] = []
        return self._tracks

    def _fold(self) -> None:
        if self._infos:
            sizes, agent_infos, env_infos = zip(*self._infos)
            joined = check_infos("agent_infos", concatenate_infos(agent_infos, sizes), sum(sizes))
            self._blocks.append((sum(sizes), joined, self._join_env_infos(env_infos, sizes)))
            self._infos = []

    def _join_env_infos(self, parts: Any, sizes: Any) -> dict[Any, Any]:
        if not isinstance(parts[0], list):
            self._has_masks = True
            return concatenate_infos(parts, sizes)
        if not any(parts[0]) and parts.count(parts[0]) == len(parts):
            return {}
        return stack_infos(list(itertools.chain.from_iterable(parts)))

    def _spans(self) -> Any:
        """The first tick, the stop and the kept lanes of each stretch."""
        starts, lanes = zip((0, np.arange(self._n_lanes)), *self._changes)
        return zip(starts, [*starts[1:], self.n_ticks], lanes)

    def _kept_slots(self) -> np.ndarray:
        """The slot of each row on the tape."""
        return np.concatenate(
            [
                (np.arange(start, stop)[:, None] * self._n_lanes + lanes).ravel()
                for start, stop, lanes in self._spans()
            ]
        )
