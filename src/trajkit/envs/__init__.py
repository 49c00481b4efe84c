"""Small envs for tests and examples, and env wrappers.

Samplers take Gymnasium envs, old gym envs and VectorEnvs as they are; none needs a wrapper.
"""

from trajkit._state import publish
from trajkit.envs._bounds import bound_actions
from trajkit.envs._from_jax import from_brax, from_gymnax, from_jax
from trajkit.envs._grid_world import GridWorldEnv
from trajkit.envs._make import spec_of
from trajkit.envs._named_task import NamedTask
from trajkit.envs._point import PointEnv
from trajkit.envs._unity_game import from_unity

__all__ = [
    "GridWorldEnv",
    "NamedTask",
    "PointEnv",
    "bound_actions",
    "from_brax",
    "from_gymnax",
    "from_jax",
    "from_unity",
    "spec_of",
]

publish(__name__)
