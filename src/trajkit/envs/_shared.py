"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.envs._layers import find_attribute, layers
from trajkit.envs._list import EnvList
from trajkit.envs._make import EnvConstructor, close, construct, constructor_seeds, is_constructor
from trajkit.envs._protocol import (
    NO_LANES,
    NO_LIMIT,
    BatchedEnv,
    ResetResult,
    StepInfos,
    StepResult,
)
from trajkit.envs._single import SingleEnv, limits_of
from trajkit.envs._unsupported import refuse_unsupported
from trajkit.envs._vector import batched_vector_env
from trajkit.envs._vector_results import shape_error
from trajkit.envs._vector_traits import is_vector_env, n_lanes_of

__all__ = [
    "NO_LANES",
    "NO_LIMIT",
    "BatchedEnv",
    "EnvConstructor",
    "EnvList",
    "ResetResult",
    "SingleEnv",
    "StepInfos",
    "StepResult",
    "batched_vector_env",
    "close",
    "construct",
    "constructor_seeds",
    "find_attribute",
    "is_constructor",
    "is_vector_env",
    "layers",
    "limits_of",
    "n_lanes_of",
    "refuse_unsupported",
    "shape_error",
]
