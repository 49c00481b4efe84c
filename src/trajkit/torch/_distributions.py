"""Action distributions.

`act` samples in numpy, which is several times quicker than torch on a tick's few rows, and
`act_on_tensors` does the same on a device. An instance gives the learner differentiable
log-probabilities and entropies.
"""

import functools
import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from trajkit._state import Stateful
from trajkit.data._shared import tensors
from trajkit.policies._shared import draws, heads

if TYPE_CHECKING:
    from gymnasium.spaces import Box


class Choices(heads.Choices):
    """From a module's logits to actions."""

    def by_part(self, logits: torch.Tensor) -> torch.Tensor:
        """`[..., *shape, n_choices]` from `[..., n_logits]`. A part's lacking choices are -inf."""
        leading = self.leading_axes(logits.shape)
        if self.is_binary:
            logits = logits.reshape(*leading, *self.shape)
            return torch.stack([torch.zeros_like(logits), logits], -1)
        if self.slots is None:
            return logits
        padded = torch.nn.functional.pad(logits, (0, 1), value=-math.inf)
        if logits.is_cpu:
            return padded[..., torch.from_numpy(self.slots)]
        return padded[..., tensors.constant(self.slots, logits.device)]

    def actions(self, indices: np.ndarray) -> np.ndarray:
        """Actions from positions along the last axis of `by_part`."""
        if self.start is not None:
            indices = indices + self.start
        return indices.astype(self.dtype, copy=False)

    def tensor_actions(self, indices: torch.Tensor) -> torch.Tensor:
        if self.start is not None:
            indices = indices + tensors.constant(self.start, indices.device)
        return indices.to(tensors.torch_dtype(self.dtype))


class Categorical(Stateful):
    """Over Discrete, MultiDiscrete or MultiBinary actions. A logit of -inf rules its action out.

    Results and gradients stay finite: where every action is ruled out, as on padding, all count as
    equally likely.
    """

    _KIND = "categorical"
    _STORED = ("_log_probs", "_start", "_n_axes")

    def __init__(self, logits: torch.Tensor, choices: Choices) -> None:
        parts = choices.by_part(logits.clamp(min=torch.finfo(logits.dtype).min))
        self._log_probs = parts.log_softmax(-1)
        self._start, self._n_axes = choices.start, len(choices.shape)

    @staticmethod
    def act(
        logits: np.ndarray, log_probs: np.ndarray, choices: Choices, rng: np.random.Generator | None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Actions, the likeliest if there is no `rng`, and their infos."""
        mode = log_probs.argmax(-1)
        # The Gumbel-max trick, which can never pick a logit of -inf.
        chosen = mode if rng is None else (log_probs + rng.gumbel(size=log_probs.shape)).argmax(-1)
        firsts = np.arange(0, log_probs.size, log_probs.shape[-1])
        log_prob = log_probs.take(firsts + chosen.ravel())
        if choices.shape:
            log_prob = log_prob.reshape(len(logits), -1).sum(1)
        infos = {"logits": logits, "log_prob": log_prob, "mode": choices.actions(mode)}
        return choices.actions(chosen), infos

    @staticmethod
    def act_on_tensors(
        logits: torch.Tensor,
        log_probs: torch.Tensor,
        choices: Choices,
        rng: np.random.Generator | None,
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        mode = log_probs.argmax(-1)
        chosen = mode if rng is None else (log_probs + draws.gumbel(rng, log_probs)).argmax(-1)
        log_prob = log_probs.gather(-1, chosen.unsqueeze(-1)).squeeze(-1)
        infos = {
            "logits": logits,
            "log_prob": _sum_last(log_prob, len(choices.shape)),
            "mode": choices.tensor_actions(mode),
        }
        return choices.tensor_actions(chosen), infos

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        """`[...]` from `[..., *action shape]`."""
        heads.check_actions(actions.shape, self._log_probs.shape[:-1])
        indices = actions.long()
        if self._start is not None:
            indices = indices - indices.new_tensor(self._start)
            # Padding is 0, which such a space may lack.
            nearest = indices.clamp(0, self._log_probs.shape[-1] - 1)
            indices = torch.where(actions == 0, nearest, indices)
        return self._total(self._log_probs.gather(-1, indices.unsqueeze(-1)).squeeze(-1))

    def entropy(self) -> torch.Tensor:
        """`[...]`."""
        return -self._expected(self._log_probs)

    def kl(self, other: "Categorical") -> torch.Tensor:
        """`[...]`: KL(self || other)."""
        return self._expected(self._log_probs - other._log_probs)

    def _expected(self, values: torch.Tensor) -> torch.Tensor:
        probs = self._log_probs.exp()
        return self._total((probs * values.masked_fill(probs == 0, 0)).sum(-1))

    def _total(self, values: torch.Tensor) -> torch.Tensor:
        return _sum_last(values, self._n_axes)


class Gaussian(Stateful):
    """Independent normal values over Box actions. They are not clipped or squashed."""

    _KIND = "gaussian"
    _STORED = ("_mean", "_log_std", "_n_axes")

    def __init__(self, mean: torch.Tensor, log_std: torch.Tensor, shape: tuple[int, ...]) -> None:
        heads.check_gaussian(tuple(mean.shape), tuple(log_std.shape), shape)
        self._mean, self._log_std = mean, log_std.expand_as(mean)
        self._n_axes = len(shape)

    @staticmethod
    def act(
        mean: np.ndarray, log_std: np.ndarray, space: "Box", rng: np.random.Generator | None
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Actions, the mean if there is no `rng`, and their infos."""
        shape, dtype = mean.shape, mean.dtype
        half, minus_ones, offset = _constants(shape, log_std.shape, space.shape, dtype)
        in_full = np.empty(shape, dtype)
        in_full[...] = log_std
        noise = np.zeros_like(in_full) if rng is None else rng.standard_normal(shape, half.dtype)
        actions = (mean + np.exp(in_full) * noise).astype(space.dtype, copy=False)
        terms = half * noise * noise + in_full
        # A product with a vector sums short rows several times as fast as sum(1) does.
        log_prob = terms.reshape(shape[0], -1).dot(minus_ones) - offset
        return actions, {"mean": mean, "log_std": in_full, "log_prob": log_prob}

    @staticmethod
    def act_on_tensors(
        mean: torch.Tensor, log_std: torch.Tensor, space: "Box", rng: np.random.Generator | None
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        heads.check_gaussian(tuple(mean.shape), tuple(log_std.shape), space.shape)
        in_full = log_std.to(mean.dtype).expand_as(mean)
        if rng is None:
            noise = torch.zeros_like(mean)
        else:
            noise = draws.normal(rng, mean, wide=mean.dtype == torch.float64)
        actions = mean.addcmul(in_full.exp(), noise).to(tensors.torch_dtype(np.dtype(space.dtype)))
        log_prob = gaussian_log_prob(in_full, noise)
        return actions, {"mean": mean, "log_std": in_full, "log_prob": log_prob}

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        """`[...]` from `[..., *action shape]`."""
        heads.check_actions(actions.shape, self._mean.shape)
        noise = (actions - self._mean) * torch.exp(-self._log_std)
        return _sum_last(
            -0.5 * noise.square() - self._log_std - heads.LOG_ROOT_TWO_PI, self._n_axes
        )

    def entropy(self) -> torch.Tensor:
        """`[...]`."""
        return _sum_last(self._log_std + (0.5 + heads.LOG_ROOT_TWO_PI), self._n_axes)

    def kl(self, other: "Gaussian") -> torch.Tensor:
        """`[...]`: KL(self || other)."""
        log_ratio = self._log_std - other._log_std
        distance = (self._mean - other._mean) * torch.exp(-other._log_std)
        terms = 0.5 * (torch.expm1(2 * log_ratio) + distance.square()) - log_ratio
        return _sum_last(terms, self._n_axes)


def gaussian_log_prob(log_std: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """`[rows]`, of the actions that `[rows, ...]` standard normal `noise` gave."""
    terms = log_std.addcmul(noise, noise, value=0.5).reshape(len(noise), -1)
    return -terms.shape[1] * heads.LOG_ROOT_TWO_PI - terms.sum(1)


@functools.lru_cache(64)
def _constants(
    mean: heads.Shape, log_std: heads.Shape, action: heads.Shape, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `Gaussian.act`, if the shapes fit. numpy is slow to convert a Python float."""
    heads.check_gaussian(mean, log_std, action)
    size, precision = math.prod(mean[1:]), np.result_type(dtype, np.float32)
    offset = np.array(size * heads.LOG_ROOT_TWO_PI, precision)
    return np.array(0.5, precision), np.full(size, -1, precision), offset


def _sum_last(values: torch.Tensor, n_axes: int) -> torch.Tensor:
    return values.sum(tuple(range(-n_axes, 0))) if n_axes else values
