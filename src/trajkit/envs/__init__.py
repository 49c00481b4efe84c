"""Small envs for tests and examples, and env wrappers.

Samplers take Gymnasium envs, old gym envs and VectorEnvs as they are; none needs a wrapper.

- An episode limit of 2147483647 or more means none.
- A constructor with a required `seed` gets one for each lane, or 0 from `spec_of` and `check_env`,
  and its generators are left as it made them. Any other is called with no arguments. If it seeds
  the global generators, they are seeded anew after it.
- In your own process, a generator that your program also holds, as in a module or a class, keeps
  its stream. In a worker's or an AsyncVectorEnv's process it gets the lane's seed. No seed reaches
  a generator in C++.
- These vector envs can reset single lanes, and so take a `max_episode_length` below their own: any
  with autoreset disabled, mjlab's, those of `from_jax`, `from_gymnax` and `from_brax`, and an
  unwrapped SyncVectorEnv, AsyncVectorEnv or AtariVectorEnv (ale-py 0.12.1 or later).
- With same-step autoreset, ale-py gives no infos for an episode's last step. They are marked as
  missing.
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
