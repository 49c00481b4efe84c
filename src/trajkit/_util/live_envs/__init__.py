"""True copies of live envs, for checkpoints, lanes and workers.

Most envs and wrappers pickle whole by themselves. This package knows those that do not: an
`EzPickle` env, which would be rebuilt from its constructor's arguments, and the parts of MuJoCo,
ALE and pygame that envs hold. Pickles name the `restore_*` functions of this package, so those
keep their names, arguments and modules.
"""

from trajkit._util.live_envs.lanes import copy_live_parts, reduce_for_lane
from trajkit._util.live_envs.reducers import reduce_live_env, why_not_captured

__all__ = ["copy_live_parts", "reduce_for_lane", "reduce_live_env", "why_not_captured"]
