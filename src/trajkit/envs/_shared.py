"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.envs._adapters.autoreset import SameStepLanes
from trajkit.envs._adapters.protocol import (
    NO_LANES,
    NO_LIMIT,
    BatchedEnv,
    ResetResult,
    StepInfos,
    StepResult,
)
from trajkit.envs._adapters.shapes import shape_error
from trajkit.envs._adapters.single import SingleEnv
from trajkit.envs._adapters.vector import VectorLanes
from trajkit.envs._batch import batch_singles, batch_vector, restore_singles, restore_vector
from trajkit.envs._bounds import BoundVectorActions
from trajkit.envs._checks.base import refuse
from trajkit.envs._checks.layer import unchecked_lanes
from trajkit.envs._checks.watchers import WatchedEnv
from trajkit.envs._description import limits_of
from trajkit.envs._generators import GlobalSeeding, OwnGenerators, ignores_seed
from trajkit.envs._kinds import EnvConstructor, is_constructor, is_game, is_vector_env, n_lanes_of
from trajkit.envs._layers import call_in_processes, find_attribute, innermost, layers
from trajkit.envs._make import close, construct, constructor_seeds, lane_space
from trajkit.envs._unsupported import refuse_unsupported

__all__ = [
    "NO_LANES",
    "NO_LIMIT",
    "BatchedEnv",
    "BoundVectorActions",
    "EnvConstructor",
    "GlobalSeeding",
    "OwnGenerators",
    "ResetResult",
    "SameStepLanes",
    "SingleEnv",
    "StepInfos",
    "StepResult",
    "VectorLanes",
    "WatchedEnv",
    "batch_singles",
    "batch_vector",
    "call_in_processes",
    "close",
    "construct",
    "constructor_seeds",
    "find_attribute",
    "ignores_seed",
    "innermost",
    "is_constructor",
    "is_game",
    "is_vector_env",
    "lane_space",
    "layers",
    "limits_of",
    "n_lanes_of",
    "refuse",
    "refuse_unsupported",
    "restore_singles",
    "restore_vector",
    "shape_error",
    "unchecked_lanes",
]
