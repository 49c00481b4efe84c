"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.policies import _draws as draws
from trajkit.policies import _heads as heads
from trajkit.policies._abilities import OwnPolicy, layers_of, pure_policy
from trajkit.policies._adapted import BatchedPolicy
from trajkit.policies._calls import Calls, RaggedCalls
from trajkit.policies._changes import Changes
from trajkit.policies._editing import Copies, edit_policy
from trajkit.policies._env_reads import state_read
from trajkit.policies._exploration import follow_schedules
from trajkit.policies._groups import (
    PolicyGroup,
    batched,
    copied_for_each_row,
    copy_in_worker,
    copy_policy,
    restore_policy,
)
from trajkit.policies._modes import EVALUATION, Evaluation, for_outer_layer, mode_in
from trajkit.policies._protocol import Policy, is_policy
from trajkit.policies._pure import INVALID_ACTION, Actor, Fixed, Manner, PurePolicy, Tree
from trajkit.policies._ragged import has_ragged_parts
from trajkit.policies._seeding import child_seeds
from trajkit.policies._simple import sample_leaf
from trajkit.policies._tracking import Known, Tracker
from trajkit.policies._variables import only_reads, variables_kept
from trajkit.policies._wrapper import (
    HasSpaces,
    SingleActionMixin,
    SpaceSource,
    Wrapper,
    check_lanes,
    space_of,
)

__all__ = [
    "EVALUATION",
    "INVALID_ACTION",
    "Actor",
    "BatchedPolicy",
    "Calls",
    "Changes",
    "Copies",
    "Evaluation",
    "Fixed",
    "HasSpaces",
    "Known",
    "Manner",
    "OwnPolicy",
    "Policy",
    "PolicyGroup",
    "PurePolicy",
    "RaggedCalls",
    "SingleActionMixin",
    "SpaceSource",
    "Tracker",
    "Tree",
    "Wrapper",
    "batched",
    "check_lanes",
    "child_seeds",
    "copied_for_each_row",
    "copy_in_worker",
    "copy_policy",
    "draws",
    "edit_policy",
    "follow_schedules",
    "for_outer_layer",
    "has_ragged_parts",
    "heads",
    "is_policy",
    "layers_of",
    "mode_in",
    "only_reads",
    "pure_policy",
    "restore_policy",
    "sample_leaf",
    "space_of",
    "state_read",
    "variables_kept",
]
