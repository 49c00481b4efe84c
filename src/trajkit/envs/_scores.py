"""Envs whose rewards are known not to add up to their game's score."""

import re
from collections.abc import Sequence

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from trajkit.envs._layers import innermost, layers

CHANGERS = {"ClipReward": "clips", "ClipRewardEnv": "clips", "NormalizeReward": "scales"}
RECORDERS = ("RecordEpisodeStatistics", "Monitor")


def layer_names(env: object) -> list[str]:
    """The classes of the env's layers, outermost first, and then those of its first sub-env."""
    return [names[0] for names in _stacks(env)[0]]


def records_changed_rewards(env: object) -> bool:
    """Whether a wrapper that records episodes sees other rewards than the env's own.

    One that was put between two reward wrappers is trusted, unless the inner one clips or scales.
    """
    for stack in _stacks(env):
        places = [place for place, names in enumerate(stack) if set(names) & set(RECORDERS)]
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

    if isinstance(base := innermost(env), SyncVectorEnv):
        return [names_in(env) + names_in(each) for each in base.envs]
    if not isinstance(base, AsyncVectorEnv):
        return [names_in(env)]
    described = base.call("__str__")  # as in <TimeLimit<CartPoleEnv<CartPole-v1>>>
    return [names_in(env) + [[name] for name in re.findall(r"<([\w-]+)", own)] for own in described]


def changes_rewards(layer_names: Sequence[str]) -> bool:
    return any(name in CHANGERS for name in layer_names)
