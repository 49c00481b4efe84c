"""Action distributions, for acting and for a loss. Each takes any leading axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trajkit._state import Stateful
from trajkit.data._shared import is_float_box, kind_of

WITH_LOGITS = ("discrete", "multi_discrete", "multi_binary")
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical(Stateful):
    """Over Discrete, MultiDiscrete or MultiBinary actions. A logit of -inf rules its action out.

    Results and gradients stay finite: where every action is ruled out, as on padding, all count as
    equally likely.
    """

    _KIND = "jax categorical"
    _STORED = ("_logits", "_start", "_n_axes")

    def __init__(self, logits: jax.Array, space: Any) -> None:
        self._logits = jnp.maximum(by_part(logits, space), jnp.finfo(logits.dtype).min)
        self._start, self._n_axes = (
            np.array(getattr(space, "start", 0), space.dtype),
            len(space.shape),
        )

    def mode(self) -> jax.Array:
        """`[..., *action shape]`: the likeliest actions."""
        return self._with(0)

    def sample(self, key: jax.Array) -> jax.Array:
        """`[..., *action shape]`."""
        return self._with(jax.random.gumbel(key, self._logits.shape))

    def log_prob(self, actions: jax.Array) -> jax.Array:
        """`[...]` from `[..., *action shape]`."""
        _check_actions(actions, self._logits.shape[:-1])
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
        shape = space.shape
        if mean.shape[mean.ndim - len(shape) :] != shape:
            raise ValueError(
                f"mean must be rows of the action space's shape, {list(shape)}, but has shape "
                f"{list(mean.shape)}"
            )
        if log_std.shape not in (mean.shape, shape, (1, *shape), (), (1,)):
            raise ValueError(
                f"log_std must be one number, or have the shape of an action, {list(shape)}, or of "
                f"mean, {list(mean.shape)}, but got {list(log_std.shape)}"
            )
        self._mean, self._log_std = mean, jnp.broadcast_to(log_std, mean.shape)
        self._n_axes = len(shape)

    def mode(self) -> jax.Array:
        """`[..., *action shape]`: the mean."""
        return self._mean

    def sample(self, key: jax.Array) -> jax.Array:
        """`[..., *action shape]`, with gradients."""
        return self._with(jax.random.normal(key, self._mean.shape))

    def log_prob(self, actions: jax.Array) -> jax.Array:
        """`[...]` from `[..., *action shape]`."""
        _check_actions(actions, self._mean.shape)
        noise = (actions - self._mean) * jnp.exp(-self._log_std)
        return _sum_last(-0.5 * noise**2 - self._log_std - _LOG_ROOT_TWO_PI, self._n_axes)

    def entropy(self) -> jax.Array:
        """`[...]`."""
        return _sum_last(self._log_std + (0.5 + _LOG_ROOT_TWO_PI), self._n_axes)

    def kl(self, other: "Gaussian") -> jax.Array:
        """`[...]`: KL(self || other)."""
        log_ratio = self._log_std - other._log_std
        distance = (self._mean - other._mean) * jnp.exp(-other._log_std)
        return _sum_last(0.5 * (jnp.expm1(2 * log_ratio) + distance**2) - log_ratio, self._n_axes)

    def _with(self, normal: jax.Array) -> jax.Array:
        return self._mean + jnp.exp(self._log_std) * normal


def shape_by_part(space: Any) -> tuple[int, ...]:
    """That of one row of `by_part`."""
    return *space.shape, 2 if kind_of(space) == "multi_binary" else int(_counts(space).max())


def by_part(logits: jax.Array, space: Any) -> jax.Array:
    """`[..., *action shape, choices]` from `[..., logits]`. A part's lacking choices are -inf."""
    kind, shape = kind_of(space), space.shape
    if kind not in WITH_LOGITS:
        raise ValueError(
            f"logits need a Discrete, MultiDiscrete or MultiBinary action space, but it is {space}"
        )
    if kind == "multi_binary" and logits.shape[1:][-len(shape) :] == shape:
        logits = logits.reshape(*logits.shape[: -len(shape)], -1)
    counts = _counts(space)
    if logits.shape[-1:] != (counts.sum(),):
        raise ValueError(
            f"logits must have shape [..., {counts.sum()}] for this action space, but got "
            f"{list(logits.shape)}"
        )
    if kind == "multi_binary":  # each is the log-odds of a 1
        return jnp.stack([jnp.zeros_like(logits), logits], -1).reshape(
            *logits.shape[:-1], *shape, 2
        )
    if kind == "discrete":
        return logits
    offsets = np.arange(counts.max())
    slots = (counts.cumsum() - counts)[:, None] + offsets
    parts = jnp.where(offsets < counts[:, None], logits.take(slots, -1, mode="clip"), -jnp.inf)
    return parts.reshape(*logits.shape[:-1], *shape, -1)


def _counts(space: Any) -> np.ndarray:
    """The number of logits of each part."""
    if kind_of(space) == "multi_binary":
        return np.ones(math.prod(space.shape), int)
    return np.ravel(space.n if kind_of(space) == "discrete" else space.nvec).astype(int)


def _sum_last(values: jax.Array, n_axes: int) -> jax.Array:
    return values.sum(tuple(range(-n_axes, 0)))


def _check_actions(actions: jax.Array, shape: tuple[int, ...]) -> None:
    if actions.shape != shape:
        raise ValueError(f"actions must have shape {list(shape)}, but got {list(actions.shape)}")
