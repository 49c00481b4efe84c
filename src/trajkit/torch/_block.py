"""How a TorchPolicy acts in a block of ticks: it leaves to the block's end whatever can wait.

On a GPU, or with few lanes, a tick takes as long as its calls of torch, however small they are.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch

from trajkit.data._shared import columns
from trajkit.policies._shared import draws
from trajkit.torch._distributions import Gaussian, check_gaussian, gaussian_log_prob
from trajkit.torch._finite import DeferredCheck
from trajkit.torch._operations import operations_on
from trajkit.torch._outputs import as_tensors

if TYPE_CHECKING:
    from gymnasium.spaces import Box


class BlockActing:
    """For one block.

    Args:
        device: The module's.
        n_ticks: The block's.
        is_wrapped: Whether a wrapper copies the policy's infos in each tick.

    Attributes:
        operations: With them, nothing that the policy returns is overwritten during the block.
        tick: The present one, which the caller sets.
    """

    def __init__(self, device: torch.device, n_ticks: int, is_wrapped: bool) -> None:
        self._device, self._n_ticks, self.tick = device, n_ticks, 0
        self._unchecked: dict[tuple[str, torch.Size], list[tuple[int, torch.Tensor]]] = {}
        self._parameters: dict[
            int, tuple[torch.Tensor, torch.Tensor]
        ] = {}  # as given, and detached
        self._gaussians: _Gaussians | None = None
        usual = operations_on(device, DeferredCheck())
        gaussian = usual.gaussian if is_wrapped else self._gaussian
        self.operations = usual._replace(convert=self._own, check=self._keep, gaussian=gaussian)

    def finish(self) -> tuple[torch.Tensor, ...]:
        """Complete the infos. Returns numbers of which one is NaN if a rule has been broken."""
        if self._gaussians is not None:
            self._gaussians.finish()
        kept = self._unchecked.values()
        return tuple(torch.stack([values for _, values in own]).mul_(0).sum() for own in kept)

    def first_fault(self) -> tuple[str, int, int]:
        """If there is one: what is wrong, the tick and the lane."""
        faults = []
        for (rule, shape), own in self._unchecked.items():
            for tick, values in own:
                are_finite = np.isfinite(columns.as_array(values)).reshape(shape[0], -1).all(1)
                faults += [] if are_finite.all() else [(tick, int(are_finite.argmin()), rule)]
        tick, lane, rule = min(faults)
        problem = f"The module's {rule}, but lane {lane} breaks that. Look for NaN in its weights"
        return f"{problem} or its observations,", tick, lane

    def _own(self, output: torch.Tensor) -> torch.Tensor:
        is_tensor = isinstance(output, torch.Tensor)
        if not is_tensor or output.dtype is torch.bfloat16 or output.device != self._device:
            return columns.clone(as_tensors(output, self._device))
        if not output.requires_grad:  # it may be a buffer that the module uses again
            return output.clone()
        if (key := id(output)) not in self._parameters:
            self._parameters[key] = output, output.detach()
        return self._parameters[key][1]

    def _keep(self, values: torch.Tensor, live: None, rule: str) -> None:
        self._unchecked.setdefault((rule, values.shape), []).append((self.tick, values))

    def _gaussian(
        self,
        mean: torch.Tensor,
        log_std: torch.Tensor,
        space: "Box",
        rng: np.random.Generator | None,
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        form = mean.dtype, log_std.dtype, mean.shape, log_std.shape
        if not self.tick and rng and form[0] is form[1] is torch.float32 and space.dtype == "f":
            check_gaussian(mean.shape, log_std.shape, space.shape)
            self._gaussians = _Gaussians(form, mean, rng, self._n_ticks)
        if self._gaussians is None or form != self._gaussians.form:
            return Gaussian.act_on_tensors(mean, log_std, space, rng)
        return self._gaussians.act(self.tick, mean, log_std)


class _Gaussians:
    """`Gaussian.act_on_tensors` for all ticks, with the same bits. `finish` fills in `log_prob`."""

    def __init__(
        self, form: object, mean: torch.Tensor, rng: np.random.Generator, n_ticks: int
    ) -> None:
        self.form = form
        if mean.is_cuda:  # which takes a seed for each tick
            self._noise = torch.stack([draws.normal(rng, mean, False) for _ in range(n_ticks)])
        else:
            self._noise = draws.normal(rng, mean.expand(n_ticks, *mean.shape), False)
        self._log_probs = mean.new_empty((n_ticks, len(mean)))
        self._ticks = list(zip(self._noise.unbind(), self._log_probs.unbind()))
        self._log_stds, self._latest = [mean] * n_ticks, (mean, mean, mean)

    def act(
        self, tick: int, mean: torch.Tensor, log_std: torch.Tensor
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        if log_std is not self._latest[0] or not tick:
            in_full = log_std.expand_as(mean)
            self._latest = log_std, in_full, in_full.exp()
        (_, in_full, std), (noise, log_prob) = self._latest, self._ticks[tick]
        self._log_stds[tick] = in_full
        return mean.addcmul(std, noise), {"mean": mean, "log_std": in_full, "log_prob": log_prob}

    def finish(self) -> None:
        log_prob = gaussian_log_prob(torch.cat(self._log_stds), self._noise.flatten(0, 1))
        self._log_probs.view(-1).copy_(log_prob)
