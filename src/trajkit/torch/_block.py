"""How a TorchPolicy acts in a block of ticks: it leaves to the block's end whatever can wait.

On a GPU, or with few lanes, a tick takes as long as its calls do, however small the tensors are.
"""

import operator
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from trajkit.data._shared import columns
from trajkit.policies._shared import draws
from trajkit.torch._distributions import gaussian_log_prob
from trajkit.torch._modules import without_grad
from trajkit.torch._operations import OutputOperations
from trajkit.torch._outputs import step_outputs

Chosen: TypeAlias = tuple[Tensor, dict[str, Tensor]]  # actions and infos

_form_of = operator.attrgetter("shape", "dtype", "requires_grad")


class BlockActing:
    """For one block, in place of the policy's `usual` operations on tensors.

    Attributes:
        operations: With them, nothing that the policy returns is overwritten during the block.
        tick: The present one, which the caller sets.
    """

    def __init__(self, usual: OutputOperations) -> None:
        self._device, self._convert, self.tick = usual.device, usual.convert, 0
        self._unchecked: dict[tuple[str, torch.Size], list[tuple[int, Tensor]]] = {}
        self._gaussians: GaussianTicks | None = None
        self.operations = usual._replace(convert=self._own, check=self._keep)

    def actor(
        self,
        module: torch.nn.Module,
        run: Callable[..., tuple[dict[str, Tensor], object]],
        choose: Callable[..., Chosen],
        rng: np.random.Generator,
        n_ticks: int,
    ) -> Callable[[Tensor], Chosen]:
        """Acts as `choose` after `run`, for a float32 policy that samples and has no memory.

        The commonest case, a Gaussian, takes a short way for as long as the ticks are like tick 0.
        """
        gaussians = None

        def act(observations: Tensor) -> Chosen:
            nonlocal gaussians
            if gaussians and observations.dtype is torch.float32:
                outputs = without_grad(module, observations.clone(), {})
                if chosen := gaussians.choose(outputs, self.tick):
                    return chosen
                outputs = step_outputs(outputs, "action", False)
            else:
                outputs, _ = run(observations)
            if gaussians:
                if chosen := gaussians.choose(outputs, self.tick):
                    return chosen
                gaussians.give_back_noise()
                gaussians = None
            chosen = choose(observations, outputs, {})
            if not self.tick and self._is_plain_gaussian(outputs, observations, chosen[0]):
                gaussians = self._gaussians = GaussianTicks(outputs, rng, n_ticks - 1)
            return chosen

        return act

    def finish(self) -> tuple[Tensor, ...]:
        """Complete the infos. Returns numbers of which one is NaN if a rule has been broken."""
        if self._gaussians is not None:
            (rule, _), *_ = self._unchecked
            for tick, *chosen in self._gaussians.finish():
                for values in chosen:
                    self._unchecked[rule, values.shape].append((tick, values))
        kept = self._unchecked.values()
        return tuple(torch.cat([values for _, values in own]).mul_(0).sum() for own in kept)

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

    def _is_plain_gaussian(self, outputs: Mapping[str, object], *others: object) -> bool:
        if "action" in outputs or "logits" in outputs:
            return False
        return all(getattr(each, "dtype", None) is torch.float32 for each in others) and all(
            isinstance(output, Tensor)
            and output.dtype is torch.float32
            and output.device == self._device
            and (name == "log_std" or not output.requires_grad)
            for name, output in outputs.items()
        )

    def _own(self, output: object) -> Tensor:
        """An output may be a buffer that the module uses again."""
        return columns.clone(self._convert(output))

    def _keep(self, values: Tensor, live: None, rule: str) -> None:
        self._unchecked.setdefault((rule, values.shape), []).append((self.tick, values))


class GaussianTicks:
    """Gives the bits that `Gaussian.act_on_tensors` gives, in one call of torch a tick."""

    def __init__(
        self, outputs: Mapping[str, Tensor], rng: np.random.Generator, n_ticks: int
    ) -> None:
        mean = outputs["mean"]
        self._forms = [*outputs, *map(_form_of, outputs.values())]
        self._copied = [name for name in outputs if name != "log_std"]
        self._rng, self._rng_state = rng, rng.bit_generator.state
        self._noise = _normal(rng, mean, n_ticks)
        self._log_probs = mean.new_empty((n_ticks, len(mean)))
        self._rows = zip(self._noise.unbind(), self._log_probs.unbind())
        self._parameter: Tensor | None = None  # the latest log_std, if it cannot change
        self._chosen: list[tuple[int, Tensor, Tensor]] = []
        self._log_stds: list[Tensor] = []

    def choose(self, outputs: Mapping[str, Tensor], tick: int) -> Chosen | None:
        """None if the outputs are not like the first. `finish` fills in the info `log_prob`."""
        try:
            if [*outputs.keys(), *map(_form_of, outputs.values())] != self._forms:
                return None
        except AttributeError:
            return None
        log_std, (noise, log_prob) = outputs["log_std"], next(self._rows)
        infos = dict(outputs)
        for name in self._copied:
            infos[name] = infos[name].clone()
        if log_std is not self._parameter:
            self._parameter = log_std if isinstance(log_std, torch.nn.Parameter) else None
            self._log_std = log_std.detach().clone().expand_as(noise)
            self._std = self._log_std.exp()
        actions = infos["mean"].addcmul(self._std, noise)
        infos["log_std"], infos["log_prob"] = self._log_std, log_prob
        self._log_stds.append(self._log_std)
        self._chosen.append((tick, log_prob, actions))
        return actions, infos

    def give_back_noise(self) -> None:
        """Leave the generator as if only the ticks so far had drawn from it."""
        self._rng.bit_generator.state = self._rng_state
        if self._chosen:
            _normal(self._rng, self._noise[0], len(self._chosen))

    def finish(self) -> list[tuple[int, Tensor, Tensor]]:
        """Returns each tick, with its log-probabilities and actions."""
        if n_ticks := len(self._chosen):
            noise = self._noise[:n_ticks].flatten(0, 1)
            log_probs = gaussian_log_prob(torch.cat(self._log_stds), noise)
            self._log_probs[:n_ticks] = log_probs.view(n_ticks, -1)
        return self._chosen


def _normal(rng: np.random.Generator, mean: Tensor, n_ticks: int) -> Tensor:
    """`[T, lanes, ...]`: the noise that so many ticks would draw, one after the other."""
    if mean.is_cuda:  # which takes a seed for each tick
        return torch.stack([draws.normal(rng, mean, False) for _ in range(n_ticks)])
    return draws.normal(rng, mean.expand(n_ticks, *mean.shape), False)
