"""Envs whose episodes or rewards are not those of their game."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from trajkit.data._shared import Columns, Info, InfoColumns
from trajkit.envs._adapters.vector import Tick
from trajkit.envs._checks.base import VectorCheck
from trajkit.envs._layers import name_of, unwrapped
from trajkit.envs._scores import CHANGERS, RECORDERS, changes_rewards, layer_names


class Lives(VectorCheck):
    """Where an episode is a life, resetting all lanes for whole episodes restarts the games."""

    _PROGRESS = ("_at_start", "_has_lost_a_life", "_games_go_on")

    def __init__(self, env: object) -> None:
        self._name = name_of(env)
        self._at_start: np.ndarray | None = None
        self._has_lost_a_life = self._games_go_on = False

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if self._has_lost_a_life:
            return self._warn()
        self._at_start = _lives(infos)
        return self._at_start is not None

    def after_step(self, tick: Tick) -> bool:
        lives = _lives(tick.infos)
        if lives is None or self._at_start is None:
            return False
        if len(lanes := tick.ended_before) and not self._games_go_on:
            # The step after a lane's first ending shows whether a new game has begun.
            if not (lives[lanes] < self._at_start[lanes]).any():
                return False
            self._games_go_on = self._has_lost_a_life = True
        if len(tick.ended) and (lives[tick.terminated] > 0).any():
            self._has_lost_a_life = True
        return self._warn() if self._games_go_on and tick.has_idle_lanes else True

    def _warn(self) -> bool:
        warnings.warn(
            f"{self._name} ends an episode at each lost life, and each wave of whole episodes "
            "restarts its games, so later lives are sampled too rarely. Sample fragments, with "
            "FragmentWorker.",
            stacklevel=1,
        )
        return False


def _lives(infos: InfoColumns) -> np.ndarray | None:
    lives = infos.get("lives")
    is_count = isinstance(lives, np.ndarray) and lives.ndim == 1 and lives.dtype.kind in "iuf"
    return np.asarray(lives) if is_count else None


class ChangedRewards(VectorCheck):
    def __init__(self, env: object) -> None:
        self._layer_names = layer_names(env)

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        return changes_rewards(self._layer_names)

    def after_step(self, tick: Tick) -> bool:
        if len(tick.ended):
            warn_of_changed_rewards(self._layer_names, tick.infos)
        return not len(tick.ended)


class AtariClipping(VectorCheck):
    """ale-py keeps no record of `reward_clipping`, unless `make_vec` made the env."""

    def __init__(self, env: object) -> None:
        self._arguments = getattr(unwrapped(env).spec, "kwargs", None)

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        if not isinstance(self._arguments, Mapping):
            return True
        if self._arguments.get("reward_clipping", True):
            _warn_of_atari_clipping(is_certain=True)
        return False

    def after_step(self, tick: Tick) -> bool:
        if tick.rewards is None or not tick.rewards.any():
            return tick.rewards is not None
        if np.abs(tick.rewards).max() <= 1:
            _warn_of_atari_clipping(is_certain=False)
        return False


def warn_of_changed_rewards(layer_names: Sequence[str], infos: Info | None) -> None:
    """Warn if a wrapper clips or scales the rewards, and nothing reports the true ones.

    Args:
        layer_names: The classes of the env's wrappers and of the env, outermost first.
        infos: Those of a step that ended an episode.
    """
    places = [place for place, name in enumerate(layer_names) if name in CHANGERS]
    if not places:
        return
    changer = layer_names[places[-1]]
    outside, inside = layer_names[: places[-1]], layer_names[places[-1] :]
    infos = infos or {}
    # A recorder outside the wrapper adds up the changed rewards.
    has_score = "episode" in infos and not any(name in RECORDERS for name in outside)
    if not (has_score or "reward" in infos or any(name in RECORDERS for name in inside)):
        warnings.warn(
            f"{changer} {CHANGERS[changer]} the rewards of {layer_names[-1]}, so its returns are "
            f"not scores. Put RecordEpisodeStatistics inside {changer}, and the logs gain a true "
            "AverageScore.",
            stacklevel=1,
        )


def _warn_of_atari_clipping(is_certain: bool) -> None:
    """Rewards from -1 to 1 prove nothing: Pong's are all so, and Breakout's first ones."""
    if is_certain:
        message = (
            "AtariVectorEnv clips rewards and reports no score, so its returns are not scores. "
            "Make it with reward_clipping=False, and clip in the learner."
        )
    else:
        message = (
            "AtariVectorEnv clips rewards by default, and does not say whether this one does. If "
            "you gave reward_clipping=False, all is well, and making it with gymnasium.make_vec "
            "avoids this warning. If not, its returns are not scores."
        )
    warnings.warn(message, stacklevel=1)
