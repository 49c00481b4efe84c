"""Which policies and envs have their rollouts compiled."""

import functools

from trajkit._engine.block_rollout import Roller
from trajkit.envs._shared import BoundVectorActions, VectorLanes, layers
from trajkit.policies._shared import BatchedPolicy, pure_policy


def roller_for(lanes: VectorLanes, policy: BatchedPolicy) -> Roller | None:
    """One compiled scan, if both are pure JAX functions. It skips none of the user's own code."""
    if type(policy) is not BatchedPolicy or (pure := pure_policy(policy.policy)) is None:
        return None
    *wrappers, env = layers(lanes.env)
    is_pure = hasattr(type(env), "is_jax_env") and "step" not in vars(env)
    if not is_pure or any(type(each) is not BoundVectorActions for each in wrappers):
        return None
    from trajkit._engine.scan import roll  # which imports JAX

    return functools.partial(roll, lanes, pure)
