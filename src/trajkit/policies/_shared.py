"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.policies import _draws as draws
from trajkit.policies._adapter import BatchedPolicy
from trajkit.policies._batched import PolicyGroup, batched, copy_policy
from trajkit.policies._protocol import Policy, is_policy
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
    "HasSpaces",
    "Policy",
    "PolicyGroup",
    "SingleActionMixin",
    "SpaceSource",
    "Wrapper",
    "batched",
    "check_lanes",
    "child_seeds",
    "copy_policy",
    "draws",
    "is_policy",
    "sample_leaf",
    "space_of",
]
