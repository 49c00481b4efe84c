"""Running a module along sequences, for a learner."""

import operator
from collections.abc import Mapping

import numpy as np
import torch

from trajkit.data._shared import Columns, columns
from trajkit.torch._outputs import shapes, step_outputs
from trajkit.torch._types import TensorColumns


def unroll(
    module: torch.nn.Module,
    bare_name: str,
    observations: TensorColumns,
    given: Mapping[str, object],
    initial: Mapping[str, Columns],
) -> dict[str, TensorColumns]:
    """The module's outputs as `[N, T, ...]`.

    Args:
        module: Is called once for each of the T steps.
        bare_name: As for `step_outputs`.
        observations: `[N, T, ...]`.
        given: The `[N, T, ...]` state, previous actions and previous rewards, or Nones.
        initial: One lane's first value of those that the module takes.
    """
    inputs = {name: given[name] for name in initial}
    n_sequences, n_steps = leading = next(columns.leaves(observations))[1].shape[:2]
    for name, value in inputs.items():
        expected = columns.map_leaves(lambda row: [*leading, *row.shape], initial[name])
        if value is None or shapes(value) != expected:
            raise ValueError(
                f"This policy takes {name}, so unroll needs it for {n_sequences} sequences of "
                f"{n_steps} steps, as {expected}, but got {shapes(value)}"
            )
    steps, is_recurrent = [], "state" in initial
    state = columns.map_leaves(operator.itemgetter(np.s_[:, 0]), inputs.pop("state", ()))
    for step in range(n_steps):
        now, keywords = columns.map_leaves(
            operator.itemgetter(np.s_[:, step]), (observations, inputs)
        )
        if is_recurrent:
            keywords["state"] = state
        outputs = step_outputs(module(now, **keywords), bare_name, is_recurrent)
        if is_recurrent:
            state, outputs["state"] = outputs["state"], state
        if "mean" in outputs and "log_std" in outputs:
            outputs["log_std"] = outputs["log_std"].expand_as(outputs["mean"])
        steps.append(outputs)
    return columns.map_leaves(lambda *values: torch.stack(values, 1), *steps)
