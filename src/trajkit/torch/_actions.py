"""From a module's outputs to actions, and to the distribution that they came from."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trajkit.data._shared import is_float_box
from trajkit.policies._shared import EVALUATION, heads
from trajkit.torch._distributions import Categorical, Choices, Gaussian
from trajkit.torch._operations import OutputOperations
from trajkit.torch._outputs import shapes
from trajkit.torch._types import TensorColumns

_NO_MODE = (
    "The module returns its own 'action' and a 'mean', but no 'mode', so its deterministic action "
    "is not known. Also return that, as 'mode': mean.tanh() if it squashes, and otherwise mean."
)


class ActionChooser:
    """For one action space.

    Attributes:
        bare_name: The output that a module means when it returns one tensor.
    """

    def __init__(self, space: Any) -> None:
        self._space = space
        self._is_continuous = is_float_box(space)
        self.bare_name = "logits" if heads.takes_logits(space) else "action"

    def distribution(self, outputs: Mapping[str, torch.Tensor]) -> Categorical | Gaussian:
        if "logits" in outputs:
            return Categorical(outputs["logits"], self._choices)
        self._require_gaussian(outputs)
        return Gaussian(outputs["mean"], outputs["log_std"], self._space.shape)

    def choose(
        self,
        outputs: Mapping[str, Any],
        n_lanes: int,
        live: np.ndarray | None,
        rng: np.random.Generator | None,
        operations: OutputOperations,
    ) -> tuple[TensorColumns, dict[str, TensorColumns]]:
        """One tick's actions and infos.

        Args:
            outputs: The module's, by name.
            n_lanes: The number of rows that they must have.
            live: The lanes whose actions will be used. None for all.
            rng: None for the likeliest actions.
            operations: Decide whether the results are arrays or tensors.
        """
        convert, check = operations.convert, operations.check
        infos = {name: convert(value) for name, value in outputs.items()}
        if "action" in infos:
            actions = infos.pop("action")
            is_unknown = (
                "mode" not in infos and outputs.get("mean", own := outputs["action"]) is not own
            )
            if is_unknown and (rng is None or EVALUATION.get()):
                raise ValueError(_NO_MODE)
            if rng is None:
                actions = infos.get("mode", actions)
            if self._is_continuous:
                check(actions, live, "action must be finite")
            return actions, infos
        if "logits" in infos:
            choices = self._choices
            log_probs = convert(choices.by_part(outputs["logits"]).log_softmax(-1))
            actions, added = operations.categorical(infos["logits"], log_probs, choices, rng)
            rule = "logits must be finite or -inf, and not all -inf"
        else:
            self._require_gaussian(infos)
            actions, added = operations.gaussian(infos["mean"], infos["log_std"], self._space, rng)
            rule = "mean and log_std must be finite"
        if actions.shape != (n_lanes, *self._space.shape):
            raise ValueError(
                f"The module must give one distribution for each of {n_lanes} lanes, but its "
                f"outputs have the shapes {shapes(outputs)}"
            )
        check(added["log_prob"], live, rule)
        if self._is_continuous:
            check(actions, live, rule)
        infos.update(added)
        return actions, infos

    @functools.cached_property
    def _choices(self) -> Choices:
        return Choices(self._space)

    def _require_gaussian(self, outputs: Mapping[str, object]) -> None:
        if "mean" not in outputs or "log_std" not in outputs:
            raise ValueError(
                "Expected 'logits', or 'mean' and 'log_std' (or, to act with no distribution, "
                f"'action'), but the module's outputs are {list(outputs)}"
            )
        if not self._is_continuous:
            raise ValueError(
                f"mean and log_std need a Box of floats, but the action space is {self._space}"
            )
