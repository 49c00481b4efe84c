"""Action distributions, for acting and for a loss. Each takes any leading axes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trajkit._state import Stateful
from trajkit.data._shared import is_float_box
from trajkit.policies._shared import heads


class Categorical(Stateful):
    """Over Discrete, MultiDiscrete or MultiBinary actions. A logit of -inf rules its action out.

    Results and gradients stay finite: where every action is ruled out, as on padding, all count as
    equally likely.
    """

    _KIND = "jax categorical"
    _STORED = ("_logits", "_start", "_n_axes")

    def __init__(self, logits: jax.Array, choices: heads.Choices) -> None:
        self._logits = jnp.maximum(by_part(logits, choices), jnp.finfo(logits.dtype).min)
        self._start = np.array(0 if choices.start is None else choices.start, choices.dtype)
        self._n_axes = len(choices.shape)

    def mode(self) -> jax.Array:
        """`[..., *action shape]`: the likeliest actions."""
        return self._with(0)

    def sample(self, key: jax.Array) -> jax.Array:
        """`[..., *action shape]`."""
        return self._with(jax.random.gumbel(key, self._logits.shape))

    def log_prob(self, actions: jax.Array) -> jax.Array:
        """`[...]` from `[..., *action shape]`."""
        heads.check_actions(actions.shape, self._logits.shape[:-1])
        indices = jnp.where(actions == 0, np.maximum(self._start, 0), actions)  # 0 may be padding
        chosen = (indices - self._start)[..., None] == jnp.arange(self._logits.shape[-1])
        return _sum_last(jnp.where(chosen, self._log_probs, 0), self._n_axes + 1)

    def entropy(self) -> jax.Array:
        """`[...]`."""
        return -self._expected(self._log_probs)

    def kl(self, other: "Categorical") -> jax.Array:
        """`[...]`: KL(self || other)."""
        return self._expected(self._log_probs - other._log_probs)

    @property
    def _log_probs(self) -> jax.Array:
        return jax.nn.log_softmax(self._logits)

    def _with(self, gumbel: jax.Array | int) -> jax.Array:
        dtype = jax.dtypes.canonicalize_dtype(self._start.dtype)
        return ((self._logits + gumbel).argmax(-1) + self._start).astype(dtype)

    def _expected(self, values: jax.Array) -> jax.Array:
        probs = jnp.exp(self._log_probs)
        return _sum_last(probs * jnp.where(probs == 0, 0, values), self._n_axes + 1)


class Gaussian(Stateful):
    """Independent normal values over Box actions. They are not clipped or squashed."""

    _KIND = "jax gaussian"
    _STORED = ("_mean", "_log_std", "_n_axes")

    def __init__(self, mean: jax.Array, log_std: jax.Array, space: Any) -> None:
        if not is_float_box(space):
            raise ValueError(
                f"mean and log_std need a Box of floats, but the action space is {space}"
            )
        heads.check_gaussian(mean.shape, log_std.shape, space.shape, least_axes=0)  # under vmap
        self._mean, self._log_std = mean, jnp.broadcast_to(log_std, mean.shape)
        self._n_axes = len(space.shape)

    def mode(self) -> jax.Array:
        """`[..., *action shape]`: the mean."""
        return self._mean

    def sample(self, key: jax.Array) -> jax.Array:
        """`[..., *action shape]`, with gradients."""
        return self._with(jax.random.normal(key, self._mean.shape))

    def log_prob(self, actions: jax.Array) -> jax.Array:
        """`[...]` from `[..., *action shape]`."""
        heads.check_actions(actions.shape, self._mean.shape)
        noise = (actions - self._mean) * jnp.exp(-self._log_std)
        return _sum_last(-0.5 * noise**2 - self._log_std - heads.LOG_ROOT_TWO_PI, self._n_axes)

    def entropy(self) -> jax.Array:
        """`[...]`."""
        return _sum_last(self._log_std + (0.5 + heads.LOG_ROOT_TWO_PI), self._n_axes)

    def kl(self, other: "Gaussian") -> jax.Array:
        """`[...]`: KL(self || other)."""
        log_ratio = self._log_std - other._log_std
        distance = (self._mean - other._mean) * jnp.exp(-other._log_std)
        return _sum_last(0.5 * (jnp.expm1(2 * log_ratio) + distance**2) - log_ratio, self._n_axes)

    def _with(self, normal: jax.Array) -> jax.Array:
        return self._mean + jnp.exp(self._log_std) * normal


def by_part(logits: jax.Array, choices: heads.Choices) -> jax.Array:
    """`[..., *shape, n_choices]` from `[..., n_logits]`. A part's lacking choices are -inf."""
    leading = choices.leading_axes(logits.shape)
    if choices.is_binary:
        logits = logits.reshape(*leading, *choices.shape)
        return jnp.stack([jnp.zeros_like(logits), logits], -1)
    if (slots := choices.slots) is None:
        return logits
    return jnp.where(slots < choices.n_logits, logits.take(slots, -1, mode="clip"), -jnp.inf)


def _sum_last(values: jax.Array, n_axes: int) -> jax.Array:
    return values.sum(tuple(range(-n_axes, 0)))
