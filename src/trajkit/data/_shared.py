"""What other packages of trajkit may use, besides the public names. It is not for users."""

from trajkit.data import _columns as columns
from trajkit.data import _logged as logged
from trajkit.data import _tensors as tensors
from trajkit.data import _totals as totals
from trajkit.data._columns import FrozenDict
from trajkit.data._continuity import Chains, Cuts, OpenEpisodes, Places, continued, follows_ending
from trajkit.data._dataframe import masked_leaves
from trajkit.data._frozen import FrozenCell, FrozenList
from trajkit.data._history import SOURCES as HISTORY_SOURCES
from trajkit.data._history import frames_before, n_frames
from trajkit.data._immutable import check_batches, stored
from trajkit.data._infos import (
    concatenate_infos,
    frozen_infos,
    is_mask,
    mask_key,
    mask_keys,
    snapshot_columns,
    snapshot_info,
    stack_infos,
    stack_samples,
    stack_values,
    tidy_infos,
)
from trajkit.data._nested import (
    BatchIndex,
    Columns,
    ColumnsLike,
    ColumnsT,
    Info,
    InfoColumns,
    InfoMapping,
    KeyPath,
    Rows,
)
from trajkit.data._padded_batch import PaddedBatch
from trajkit.data._pieces import split_at_terminals
from trajkit.data._spec import (
    Space,
    bounds_of,
    common_spec,
    flat_dim,
    is_float_box,
    kind_of,
    map_space,
    same_spaces,
    spaces_equal,
)
from trajkit.data._step_type import FIRST, MID, TERMINAL, TIMEOUT
from trajkit.data._trajectory_columns import (
    STEP_FIELDS,
    TRAJECTORY_FIELDS,
    UNKNOWN,
    Totals,
    from_sampler,
    has_ending,
    inner_terminals,
    refuse_inner_terminals,
    starts_mid_episode,
    unknown_bootstraps,
)
from trajkit.data._validation import (
    check_infos,
    check_lengths,
    check_rewards,
    check_same_form,
    check_samples,
    check_spec,
    check_step_types,
    first_non_finite,
)

__all__ = [
    "FIRST",
    "HISTORY_SOURCES",
    "MID",
    "STEP_FIELDS",
    "TERMINAL",
    "TIMEOUT",
    "TRAJECTORY_FIELDS",
    "UNKNOWN",
    "BatchIndex",
    "Chains",
    "Columns",
    "ColumnsLike",
    "ColumnsT",
    "Cuts",
    "FrozenCell",
    "FrozenDict",
    "FrozenList",
    "Info",
    "InfoColumns",
    "InfoMapping",
    "KeyPath",
    "OpenEpisodes",
    "PaddedBatch",
    "Places",
    "Rows",
    "Space",
    "Totals",
    "bounds_of",
    "check_batches",
    "check_infos",
    "check_lengths",
    "check_rewards",
    "check_same_form",
    "check_samples",
    "check_spec",
    "check_step_types",
    "columns",
    "common_spec",
    "concatenate_infos",
    "continued",
    "first_non_finite",
    "flat_dim",
    "follows_ending",
    "frames_before",
    "from_sampler",
    "frozen_infos",
    "has_ending",
    "inner_terminals",
    "is_float_box",
    "is_mask",
    "kind_of",
    "logged",
    "map_space",
    "mask_key",
    "mask_keys",
    "masked_leaves",
    "n_frames",
    "refuse_inner_terminals",
    "same_spaces",
    "snapshot_columns",
    "snapshot_info",
    "spaces_equal",
    "split_at_terminals",
    "stack_infos",
    "stack_samples",
    "stack_values",
    "starts_mid_episode",
    "stored",
    "tensors",
    "tidy_infos",
    "totals",
    "unknown_bootstraps",
]
