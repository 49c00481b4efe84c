"""Vector envs whose episodes are the lives of a game."""

import warnings

import numpy as np

from trajkit.data._shared import Columns, InfoColumns
from trajkit.envs._adapters.vector import Tick, VectorLanes
from trajkit.envs._checks.base import VectorCheck, refuse
from trajkit.envs._kinds import is_atari
from trajkit.envs._layers import name_of

_ATARI_LIVES = "make it with life_loss_info=True, autoreset_mode='SameStep'"


class Lives(VectorCheck):
    """Where a game goes on after a lost life, a reset of all lanes would skip its later ones."""

    _PROGRESS = ("_at_start", "_lives", "_spared", "_all_lost", "_games_go_on")

    def __init__(self, lanes: VectorLanes) -> None:
        super().__init__(lanes)
        self._has_reset_ticks, self._is_atari = lanes.has_reset_ticks, is_atari(self._env)
        self._at_start: np.ndarray | None = None
        self._lives: np.ndarray | None = None
        self._spared = np.zeros(len(lanes.limits), bool)  # just terminated, with lives to spare
        self._all_lost = False  # whether each lane has just lost a life, as at the end of a wave
        self._games_go_on = False

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if self._all_lost:
            return self._refuse_whole_episodes()
        self._at_start = self._lives = _lives(infos)
        self._spared[:] = False
        return self._lives is not None

    def after_step(self, tick: Tick) -> bool:
        before, lives = self._lives, _lives(tick.infos)
        if lives is None or before is None or self._at_start is None:
            return False
        if len(tick.ended) and (at_reset := _lives(tick.reset_infos)) is not None:
            lives[tick.ended] = at_reset
        spared, lost = tick.terminated & (before > 1), lives < before
        starting = self._spared if self._has_reset_ticks else spared
        self._lives, self._spared, self._all_lost = lives, spared, bool((spared & lost).all())
        if not self._games_go_on:
            if not starting.any():
                return not (lost & ~tick.terminated).any()  # a life lost within an episode
            self._games_go_on = bool((lives < self._at_start)[starting].any())
            if self._is_atari:
                self._check_atari()
        if self._games_go_on and tick.has_idle_lanes:
            return self._refuse_whole_episodes()
        return self._games_go_on

    def _check_atari(self) -> None:
        """ale-py keeps no record of its options, so they show only after the first lost life."""
        if not self._games_go_on:
            warnings.warn(
                "With episodic_life, AtariVectorEnv starts a new game at each lost life, so every "
                f"episode is a first life. For games that go on, {_ATARI_LIVES} instead.",
                stacklevel=1,
            )
        elif self._has_reset_ticks:
            raise ValueError(
                "AtariVectorEnv declares next-step autoreset, but the step after a lost life is a "
                f"real one, which would be lost. For episodes of one life, {_ATARI_LIVES}."
            )

    def _refuse_whole_episodes(self) -> bool:
        refuse(
            f"{name_of(self._env)} ends an episode at each lost life, and each wave of whole "
            "episodes restarts its games, so later lives would be skipped. Make it with whole "
            f"games as episodes, or {f'{_ATARI_LIVES} and ' * self._is_atari}sample fragments, "
            "with a Collector or FragmentWorker.",
            self._env,
        )
        return False


def _lives(infos: InfoColumns) -> np.ndarray | None:
    """A copy of the info `lives`, if that is a number for each lane."""
    lives = infos.get("lives")
    is_count = isinstance(lives, np.ndarray) and lives.ndim == 1 and lives.dtype.kind in "iuf"
    return np.array(lives) if is_count else None
