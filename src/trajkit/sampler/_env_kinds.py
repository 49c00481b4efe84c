"""Telling games from envs with one agent, for callers that choose the worker themselves."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from trajkit.envs._shared import is_constructor
from trajkit.policies import PerAgentPolicy

T = TypeVar("T")

GAME_OPTIONS = frozenset({"teams", "mask_from_info", "record_state"})
"""MultiAgentWorker's own arguments."""


def first_env(env: object) -> object:
    """The env, or the first in a list of them."""
    return first_env(env[0]) if isinstance(env, list | tuple) and env else env


def is_game(env: object) -> bool:
    """Whether it is a PettingZoo env, not a constructor of one."""
    return not is_constructor(env) and hasattr(env, "possible_agents")


def start_for_env(
    start: Callable[[bool], T], env: object, policy: object, game_args: Mapping[str, object]
) -> T:
    """`start(whether the env is a game)`. A PerAgentPolicy or any `game_args` say that it is.

    A constructor is not called beforehand to find out, since some simulators cannot be made twice,
    or in this process. So a game's is known by the refusal, which may come from another process.
    """
    if game_args or isinstance(policy, PerAgentPolicy) or is_game(first_env(env)):
        return start(True)
    try:
        return start(False)
    except Exception as error:
        if "worker_class=MultiAgentWorker" not in str(error):
            raise
    return start(True)
