"""Generalized advantage estimation, for time-major JAX arrays."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from trajkit._util.arguments import check_fraction
from trajkit.data._shared import TERMINAL


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    step_types: ArrayLike,
    discount: ArrayLike,
    gae_lambda: ArrayLike,
    valids: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(advantages, returns)`, as from `trajkit.returns.gae` but `[T, lanes]`. It can be jitted.

        error[t] = rewards[t] + discount * next_values[t] - values[t]
        advantages[t] = error[t] + discount * gae_lambda * advantages[t + 1]
        returns[t] = advantages[t] + values[t]

    A next value is ignored after TERMINAL. No advantage reaches past an ending, or a lane's last
    step. The results carry no gradient.

    Args:
        rewards: `[T, lanes]`, as from `to_jax(batch.to_time_major())`.
        values: `[T, lanes]`, those of `observations`.
        next_values: `[T, lanes]`, those of `next_observations`.
        step_types: `[T, lanes]` StepTypes.
        discount: From 0 to 1.
        gae_lambda: From 0 to 1.
        valids: bool `[T, lanes]`, False on padding, where both results are then 0.
    """
    for name, fraction in ("discount", discount), ("gae_lambda", gae_lambda):
        if not isinstance(fraction, jax.Array):
            check_fraction(name, fraction)
    valids = jnp.ones(jnp.shape(rewards), bool) if valids is None else valids
    given = {
        "values": values,
        "next_values": next_values,
        "step_types": step_types,
        "valids": valids,
    }
    for name, column in {"rewards": rewards, **given}.items():
        if jnp.ndim(column) != 2 or jnp.shape(column) != jnp.shape(rewards):
            raise ValueError(
                f"{name} must be [T, lanes], as the columns of batch.to_time_major() are, but has "
                f"shape {list(jnp.shape(column))}, and rewards has {list(jnp.shape(rewards))}"
            )
    if jnp.result_type(step_types).kind not in "iu":
        raise ValueError(
            f"step_types must be the batch's, which tell TERMINAL from TIMEOUT, but got an array "
            f"of {jnp.result_type(step_types)}"
        )
    return _gae(rewards, discount=discount, gae_lambda=gae_lambda, **given)


@jax.jit
def _gae(
    rewards: jax.Array,
    values: jax.Array,
    next_values: jax.Array,
    step_types: jax.Array,
    discount: jax.Array,
    gae_lambda: jax.Array,
    valids: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    dtype = jnp.result_type(rewards, values, next_values, jnp.float32)
    later_values = jnp.where(step_types == TERMINAL, 0, next_values.astype(dtype))
    errors = jnp.where(valids, rewards + discount * later_values - values, 0).astype(dtype)
    goes_on = jnp.logical_and(valids, step_types < TERMINAL)

    def back(later: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantages = row[0] + jnp.where(row[1], discount * gae_lambda * later, 0).astype(dtype)
        return advantages, advantages

    _, advantages = jax.lax.scan(back, jnp.zeros_like(errors[0]), (errors, goes_on), reverse=True)
    return jax.lax.stop_gradient((advantages, jnp.where(valids, advantages + values, 0)))
