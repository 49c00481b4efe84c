"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.envs._game import ACTS, BEGINS, ENDS, Game, Roster, acts, blank
from trajkit.envs._list import EnvList
from trajkit.envs._make import close, construct, is_constructor
from trajkit.envs._protocol import NO_LANES, NO_LIMIT, BatchedEnv, Infos
from trajkit.envs._single import SingleEnv, find_method, layers, limits_of
from trajkit.envs._vector import batched_vector_env, is_vector_env

__all__ = [
    "ACTS",
    "BEGINS",
    "ENDS",
    "NO_LANES",
    "NO_LIMIT",
    "BatchedEnv",
    "EnvList",
    "Game",
    "Infos",
    "Roster",
    "SingleEnv",
    "acts",
    "batched_vector_env",
    "blank",
    "close",
    "construct",
    "find_method",
    "is_constructor",
    "is_vector_env",
    "layers",
    "limits_of",
]
