"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.policies import _draws as draws
from trajkit.policies._abilities import OwnPolicy
from trajkit.policies._adapted import BatchedPolicy
from trajkit.policies._calls import Calls, RaggedCalls
from trajkit.policies._changes import Changes
from trajkit.policies._groups import PolicyGroup, batched, copy_policy, restore_policy
from trajkit.policies._protocol import Policy, is_policy
from trajkit.policies._ragged import has_ragged_parts
from trajkit.policies._seeding import child_seeds
from trajkit.policies._simple import sample_leaf
from trajkit.policies._wrapper import (
    HasSpaces,
    SingleActionMixin,
    SpaceSource,
    Wrapper,
    check_lanes,
    space_of,
)

__all__ = [
    "BatchedPolicy",
    "Calls",
    "Changes",
    "HasSpaces",
    "OwnPolicy",
    "Policy",
    "PolicyGroup",
    "RaggedCalls",
    "SingleActionMixin",
    "SpaceSource",
    "Wrapper",
    "batched",
    "check_lanes",
    "child_seeds",
    "copy_policy",
    "draws",
    "has_ragged_parts",
    "is_policy",
    "restore_policy",
    "sample_leaf",
    "space_of",
]
