"""Envs whose rewards are known not to add up to their game's score."""

import re
import warnings
from collections.abc import Sequence

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from trajkit.data._shared import Info
from trajkit.envs._layers import layers

_CHANGERS = {"ClipReward": "clips", "ClipRewardEnv": "clips", "NormalizeReward": "scales"}
_RECORDERS = ("RecordEpisodeStatistics", "Monitor")


def layer_names(env: object) -> list[str]:
    """The classes of the env's layers, outermost first, and then those of its first sub-env."""
    return [names[0] for names in _stacks(env)[0]]


def records_changed_rewards(env: object) -> bool:
    """Whether a wrapper that records episodes sees other rewards than the env's own.

    One that was put between two reward wrappers is trusted, unless the inner one clips or scales.
    """
    for stack in _stacks(env):
        places = [place for place, names in enumerate(stack) if set(names) & set(_RECORDERS)]
        if places:
            outside = [name for names in stack[: places[0]] for name in names]
            inside = [name for names in stack[places[0] : -1] for name in names]
            if changes_rewards(inside) or (_names_rewards(inside) and not _names_rewards(outside)):
                return True
    return False


def _names_rewards(names: Sequence[str]) -> bool:
    return any("Reward" in name for name in names)


def _stacks(env: object) -> list[list[list[str]]]:
    """For each sub-env, from the outermost layer in: the names of each one's class and bases."""

    def names_in(env: object) -> list[list[str]]:
        return [[base.__name__ for base in type(layer).__mro__] for layer in layers(env)]

    *_, base = layers(env)
    if isinstance(base, SyncVectorEnv):
        return [names_in(env) + names_in(each) for each in base.envs]
    if not isinstance(base, AsyncVectorEnv):
        return [names_in(env)]
    described = base.call("__str__")  # as in <TimeLimit<CartPoleEnv<CartPole-v1>>>
    return [names_in(env) + [[name] for name in re.findall(r"<([\w-]+)", own)] for own in described]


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
