"""Returns and advantages of a TrajectoryBatch, as flat `[S]` columns.

The estimators share these rules.

- `values` is `[S]`, of `batch.observations`, and `last_values` is `[N]`, of
  `batch.last_observations`. After TERMINAL a last value is ignored; after TIMEOUT or a cut it is
  bootstrapped from. Nothing flows from one trajectory into another.
- With vector rewards, rewards, values and results all end in `K`, and `discount` may be `[K]`.
  A wrong shape raises ValueError: nothing is broadcast.
- `rewards=` stands in for `batch.rewards`: scaled, shaped or intrinsic ones.
- `episodic=False` ignores endings, as intrinsic returns do. The return runs on into the episode
  that follows in the same lane of `batch.provenance`, in batch order; in a team's batch, into that
  of the same agent. Where there is none, the last value is bootstrapped from, after TERMINAL too.
- It is a ValueError to bootstrap where `batch.last_observation_known` is False. With
  `allow_missing_final=True`, the value of the trajectory's last step stands in there.
  `discounted_returns`, which has no such value, then takes `last_values` as they are.
- Arrays give arrays. If any input is a torch tensor the results are too, on its device and with no
  gradient. They have the float dtype of the values, or else of the rewards; sums are float64.
"""

from trajkit.returns._estimators import (
    discount_cumsum,
    discounted_returns,
    gae,
    n_step_returns,
    vtrace,
)
from trajkit.returns._scaler import RewardScaler

__all__ = [
    "RewardScaler",
    "discount_cumsum",
    "discounted_returns",
    "gae",
    "n_step_returns",
    "vtrace",
]
