"""Telling games from envs with one agent, for callers that choose the worker themselves."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from trajkit.envs._shared import close, construct, is_constructor

T = TypeVar("T")

GAME_OPTIONS = frozenset({"teams", "mask_from_info", "record_state"})
"""MultiAgentWorker's own arguments."""


def first_env(env: object) -> object:
    """The env, or the first in a list of them."""
    return first_env(env[0]) if isinstance(env, list | tuple) and env else env


def is_game(env: object) -> bool:
    """Whether it is a PettingZoo env, not a constructor of one."""
    return not is_constructor(env) and hasattr(env, "possible_agents")


def start_for_env(start: Callable[[bool], T], env: object, must_be_game: bool) -> T:
    """`start(whether the env is a game)`.

    A constructor is called to find out only after `start(False)` has failed, since some simulators
    cannot be made twice, or in this process.
    """
    first = first_env(env)
    if must_be_game or is_game(first):
        return start(True)
    try:
        return start(False)
    except Exception:
        if not _makes_game(first):
            raise
    return start(True)


def _makes_game(env: object) -> bool:
    if not is_constructor(env) or isinstance(env, str):
        return False
    with contextlib.suppress(Exception):  # the caller has the error that matters
        made = construct(env)
        close(made)
        return is_game(made)
    return False
