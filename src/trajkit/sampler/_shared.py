"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.sampler._base import NotSavableNowError, is_any_open, supervisor_of
from trajkit.sampler._by_value import StatefulByValue
from trajkit.sampler._factory import fitting_envs
from trajkit.sampler._future import reduce_future
from trajkit.sampler._game_worker import GAME_OPTIONS
from trajkit.sampler._given_envs import check_normalizers
from trajkit.sampler._ray_cluster import NoRayError
from trajkit.sampler._remote_envs.processes import GamesError
from trajkit.sampler._supervision.twins import TwinCheck

__all__ = [
    "GAME_OPTIONS",
    "GamesError",
    "NoRayError",
    "NotSavableNowError",
    "StatefulByValue",
    "TwinCheck",
    "check_normalizers",
    "fitting_envs",
    "is_any_open",
    "reduce_future",
    "supervisor_of",
]
