"""What takes all the ticks of a rollout at once, in place of the stepping loop."""

from trajkit._engine.block_rollout import Roller
from trajkit.envs._shared import VectorLanes
from trajkit.policies._shared import BatchedPolicy


def roller_for(lanes: VectorLanes, policy: BatchedPolicy) -> Roller | None:
    """The one for a same-step vector env, just after its due resets. None for the stepping loop."""
    return None
