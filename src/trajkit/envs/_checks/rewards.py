"""Envs whose rewards are not their game's. Their data are true, so they are only warned of."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from trajkit.data._shared import Columns, Info, InfoColumns
from trajkit.envs._adapters.vector import Tick, VectorLanes
from trajkit.envs._checks.base import VectorCheck
from trajkit.envs._layers import unwrapped
from trajkit.envs._scores import CHANGERS, RECORDERS, changes_rewards, layer_names


class ChangedRewards(VectorCheck):
    def __init__(self, lanes: VectorLanes) -> None:
        self._layer_names = layer_names(lanes.env)

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        return changes_rewards(self._layer_names)

    def after_step(self, tick: Tick) -> bool:
        if len(tick.ended):
            warn_of_changed_rewards(self._layer_names, tick.infos)
        return not len(tick.ended)


class AtariClipping(VectorCheck):
    """ale-py keeps no record of `reward_clipping`, unless `make_vec` made the env."""

    def __init__(self, lanes: VectorLanes) -> None:
        self._arguments = getattr(unwrapped(lanes.env).spec, "kwargs", None)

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
