"""The estimators. The package's docstring has the rules that they share."""

import numpy as np

from trajkit._util.arguments import check_count, check_fraction
from trajkit.data import TrajectoryBatch
from trajkit.returns import _inputs as inputs
from trajkit.returns import _scans as scans
from trajkit.returns._types import Array, Numbers, Tensor, Trajectories


def discount_cumsum(
    x: Array | Numbers, discount: Tensor | Numbers, lengths: Tensor | Numbers | None = None
) -> Array:
    """The discounted cumulative sum `y[t] = x[t] + discount * y[t + 1]`, along the first axis.

    Args:
        x: `[S, ...]`.
        discount: From 0 to 1: a number, or an array with the shape of a row.
        lengths: `[N]` integers that sum to S, such as `batch.lengths`. Each piece of `x` is then
            summed on its own.
    """
    array = inputs.as_floats("x", x)
    if not array.ndim:
        raise ValueError(f"x must have shape [S, ...], but got the number {x!r}")
    edges = np.array([0, len(array)]) if lengths is None else inputs.edges_of(lengths, len(array))
    discounts = inputs.check_discounts(discount, array.shape[1:])
    terms = inputs.as_columns(array)
    sums = np.empty(terms.shape, terms.dtype)
    tails = inputs.as_columns(np.zeros((len(edges) - 1, len(discounts))))
    scans.sum_backward(edges, terms, tails, discounts, sums)
    return inputs.like_inputs(sums.reshape(array.shape), x)


def discounted_returns(
    batch: TrajectoryBatch | Trajectories[Array],
    discount: Tensor | Numbers,
    last_values: Array | Numbers | None = None,
    *,
    rewards: Array | Numbers | None = None,
    episodic: bool = True,
    allow_missing_final: bool = False,
) -> Array:
    """`[S]`: the discounted sum of the rewards from each step on.

    `G[t] = r[t] + discount * G[t + 1]`. After a TIMEOUT or an unfinished fragment, G is
    `last_values` (`[N]`). Without `last_values` it is 0, and a trajectory that a sampler cut in
    mid-episode raises ValueError, since its returns would lack the rest of the episode.
    """
    runs = inputs.Runs(batch, rewards, last_values, discount, episodic, allow_missing_final)
    if last_values is None:
        inputs.refuse_cuts(batch)
    like = runs.common[1] if last_values is None else inputs.as_floats("last_values", last_values)
    returns = runs.output(like.dtype)
    scans.sum_backward(*runs.common, returns)
    return runs.result(returns, last_values)


def gae(
    batch: TrajectoryBatch | Trajectories[Array],
    values: Array | Numbers,
    last_values: Array | Numbers,
    discount: Tensor | Numbers,
    gae_lambda: float,
    *,
    rewards: Array | Numbers | None = None,
    episodic: bool = True,
    allow_missing_final: bool = False,
) -> tuple[Array, Array]:
    """`(advantages, returns)`, each `[S]`, by generalized advantage estimation.

    From Schulman et al., "High-Dimensional Continuous Control Using Generalized Advantage
    Estimation":

        error[t] = r[t] + discount * V[t + 1] - V[t]
        advantages[t] = error[t] + discount * gae_lambda * advantages[t + 1]
        returns[t] = advantages[t] + V[t]

    `values` is `[S]` and `last_values` is `[N]`.
    """
    runs = inputs.Runs(
        batch, rewards, _required(last_values), discount, episodic, allow_missing_final, values
    )
    column = runs.per_step("values", values)
    decay = check_fraction("gae_lambda", gae_lambda)
    advantages, returns = runs.output(column.dtype), runs.output(column.dtype)
    scans.gae(*runs.common, column, decay, advantages, returns)
    return runs.result(advantages, values), runs.result(returns, values)


def n_step_returns(
    batch: TrajectoryBatch | Trajectories[Array],
    values: Array | Numbers,
    last_values: Array | Numbers,
    discount: Tensor | Numbers,
    n_step: int,
    *,
    rewards: Array | Numbers | None = None,
    episodic: bool = True,
    allow_missing_final: bool = False,
) -> Array:
    """`[S]`: n-step returns: the next `n_step` rewards, plus the value after them.

        G[t] = r[t] + ... + discount**(n - 1) * r[t + n - 1] + discount**n * V[t + n]

    n is `n_step`, or the steps left in the trajectory if those are fewer. `values` is `[S]` and
    `last_values` is `[N]`.
    """
    runs = inputs.Runs(
        batch, rewards, _required(last_values), discount, episodic, allow_missing_final, values
    )
    column = runs.per_step("values", values)
    returns = runs.output(column.dtype)
    scans.n_step(*runs.common, column, min(check_count("n_step", n_step), len(column)), returns)
    return runs.result(returns, values)


def vtrace(
    batch: TrajectoryBatch | Trajectories[Array],
    values: Array | Numbers,
    last_values: Array | Numbers,
    discount: Tensor | Numbers,
    log_ratios: Array | Numbers,
    *,
    trace_lambda: float = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
    max_advantage_rho: float = 1.0,
    rewards: Array | Numbers | None = None,
    episodic: bool = True,
    allow_missing_final: bool = False,
) -> tuple[Array, Array]:
    """`(advantages, returns)`, each `[S]`, with V-trace's correction for off-policy steps.

    From Espeholt et al., "IMPALA: Scalable Distributed Deep-RL with Importance Weighted
    Actor-Learner Architectures". With `ratio = exp(log_ratios)`:

        error[t] = r[t] + discount * V[t + 1] - V[t]
        later[t] = discount * trace_lambda * (returns[t + 1] - V[t + 1])
        returns[t] = V[t] + min(ratio[t], max_rho) * error[t] + min(ratio[t], max_c) * later[t]
        advantages[t] = min(ratio[t], max_advantage_rho) * (error[t] + later[t])

    `log_ratios` is `[S]`: each action's log-probability under the learner's policy, minus that
    under the policy that took it. Where they are all 0, this is `gae`.
    """
    runs = inputs.Runs(
        batch, rewards, _required(last_values), discount, episodic, allow_missing_final, values
    )
    column = runs.per_step("values", values)
    decay = check_fraction("trace_lambda", trace_lambda)
    limits = np.array([max_rho, max_c, max_advantage_rho], np.float64)
    if not (limits > 0).all():
        raise ValueError(f"max_rho, max_c and max_advantage_rho must be positive, but got {limits}")
    weights = np.exp(
        np.minimum(runs.per_step("log_ratios", log_ratios, runs.shape[:1]), np.log(limits))
    )
    advantages, returns = runs.output(column.dtype), runs.output(column.dtype)
    scans.vtrace(*runs.common, column, weights, decay, advantages, returns)
    return runs.result(advantages, values), runs.result(returns, values)


def _required(last_values: object) -> object:
    if last_values is None:
        raise ValueError(
            "last_values must be [N], the values of batch.last_observations, but got None. "
            "TorchPolicy records them as batch.last_agent_infos['value']."
        )
    return last_values
