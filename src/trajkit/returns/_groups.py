"""Advantages against the other episodes of a group, as in GRPO and RLOO."""

import collections
from typing import Literal

import numpy as np

from trajkit._util.arguments import refuse_agents
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import Places, columns, mask_key


def group_advantages(
    batch: TrajectoryBatch,
    *,
    baseline: Literal["mean", "leave_one_out"] = "mean",
    scale: Literal["std"] | None = None,
) -> np.ndarray:
    """float64 `[N]`, or `[N, K]`: each episode's undiscounted return, less its group's baseline.

    A group is the episodes with one `episode_infos["group"]`, wherever they are in the batch.
    Groups from different calls of `trajkit.text.rollouts` stay apart, unless you replace `group`.
    A group of one has advantage 0, and so has one whose returns differ only by rounding.

    Args:
        batch: Of whole episodes.
        baseline: The mean return of the group, or with "leave_one_out", of its other episodes.
        scale: "std" divides by the standard deviation of the group's returns (of the population).
    """
    refuse_agents(batch, "Give each agent's batch on its own.")
    if baseline not in ("mean", "leave_one_out"):
        raise ValueError(f'baseline must be "mean" or "leave_one_out", but got {baseline!r}')
    if scale not in (None, "std"):
        raise ValueError(f'scale must be None or "std", but got {scale!r}')
    groups, returns = _groups(batch), batch.returns

    def total(values: np.ndarray) -> np.ndarray:
        """For each episode, the sum over its group."""
        sums = np.zeros(returns.shape)
        np.add.at(sums, groups, values)
        return sums[groups]

    sizes = total(np.ones(returns.shape))
    advantages = returns - total(returns) / sizes
    deviations = np.sqrt(total(advantages**2) / sizes)
    epsilon = np.finfo(np.result_type(batch.rewards, 0.0)).eps
    magnitudes = np.add.reduceat(np.abs(batch.rewards, dtype=np.float64), batch._starts)
    # Each reward was rounded in its own dtype, and their sums in float64.
    is_tied = deviations <= total(magnitudes) * (epsilon / sizes + np.finfo(np.float64).eps)
    if baseline == "leave_one_out":
        advantages *= sizes / np.maximum(sizes - 1, 1)
    if scale == "std":
        advantages /= np.where(is_tied, 1, deviations)
    return np.where(is_tied, 0.0, advantages)


def _groups(batch: TrajectoryBatch) -> np.ndarray:
    """`[N]`: a number below N for each group."""
    infos = batch.episode_infos
    names = infos.get("group")
    is_given = columns.as_array(infos.get(mask_key("group"), True))
    if getattr(names, "ndim", 0) != 1 or not is_given.all():
        raise ValueError(
            'Every episode needs one value in episode_infos["group"]. Give them with '
            'batch.replace(episode_infos={"group": groups}), or in the info from reset.'
        )
    keys = columns.as_array(names).tolist()
    is_as_played = keys == columns.as_array(infos.get("played_group", ())).tolist()
    if is_as_played and "group_id" in infos:
        keys = list(zip(keys, columns.as_array(infos["group_id"]).tolist()))
        # Calls in which the very same happened have one id. An episode's repeat tells them apart.
        repeats = collections.Counter[object]()
        for row, episode in enumerate(Places.of(batch.provenance, len(batch)).episode_id.tolist()):
            repeats[keys[row], episode] += episode >= 0
            keys[row] = keys[row], repeats[keys[row], episode]
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
