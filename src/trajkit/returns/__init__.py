"""Returns and advantages of a TrajectoryBatch, as flat `[S]` columns.

`group_advantages` is `[N]`. The other estimators share these rules.

- `values` is `[S]`, the values of `batch.observations`. `last_values` is `[N]`, the values of
  `batch.last_observations`. A last value is ignored after TERMINAL, and bootstrapped from after a
  TIMEOUT or an unfinished fragment. No return includes a reward from another trajectory.
- With vector rewards, the rewards, values and results all have a last axis `K`, and `discount` may
  be `[K]`. A wrong shape raises ValueError: nothing is broadcast.
- `rewards=` is used instead of `batch.rewards`, for scaled, shaped or intrinsic rewards.
- `episodic=False` ignores endings, as intrinsic returns do. A return then includes the episode
  that follows in the same lane of the same sampler; in a team's batch, that of the same agent.
  Where the batch has none, it bootstraps from the last value, even after TERMINAL.
- Bootstrapping where `batch.last_observation_known` is False raises ValueError. With
  `allow_missing_final=True`, the value of the trajectory's last step is used there instead.
  `discounted_returns` has no `values`, so it then uses `last_values` unchanged.
- Results are numpy arrays, unless an input is a torch tensor: then they are tensors on its device,
  with no gradient. They have the float dtype of the values, or else of the rewards. Sums are
  computed on the CPU, in float64.

numba compiles each estimator at its first call, and caches it on disk. Where it cannot write that
cache, every process compiles again.
"""

from trajkit._state import publish
from trajkit.returns._estimators import (
    discount_cumsum,
    discounted_returns,
    gae,
    n_step_returns,
    vtrace,
)
from trajkit.returns._groups import group_advantages
from trajkit.returns._scaler import RewardScaler

__all__ = [
    "RewardScaler",
    "discount_cumsum",
    "discounted_returns",
    "gae",
    "group_advantages",
    "n_step_returns",
    "vtrace",
]

publish(__name__)
