"""Envs whose rewards are known not to add up to their game's score."""

import warnings
from collections.abc import Sequence

from trajkit.data._shared import Info

_CHANGERS = {"ClipReward": "clips", "ClipRewardEnv": "clips", "NormalizeReward": "scales"}
_RECORDERS = ("RecordEpisodeStatistics", "Monitor")


def changes_rewards(layer_names: Sequence[str]) -> bool:
    return any(name in _CHANGERS for name in layer_names)


def warn_of_changed_rewards(layer_names: Sequence[str], infos: Info | None) -> None:
    """Warn if a wrapper clips or scales the rewards, and nothing reports the true ones.

    Args:
        layer_names: The classes of the env's wrappers and of the env, outermost first.
        infos: Those of a step that ended an episode.
    """
    places = [place for place, name in enumerate(layer_names) if name in _CHANGERS]
    if not places:
        return
    changer = layer_names[places[-1]]
    outside, inside = layer_names[: places[-1]], layer_names[places[-1] :]
    infos = infos or {}
    # A recorder outside the wrapper adds up the changed rewards.
    has_score = "episode" in infos and not any(name in _RECORDERS for name in outside)
    if not (has_score or "reward" in infos or any(name in _RECORDERS for name in inside)):
        warnings.warn(
            f"{changer} {_CHANGERS[changer]} the rewards of {layer_names[-1]}, so its returns are "
            f"not scores. Put RecordEpisodeStatistics inside {changer}, and the logs gain a true "
            "AverageScore.",
            stacklevel=1,
        )


def warn_of_atari_clipping(is_certain: bool) -> None:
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
