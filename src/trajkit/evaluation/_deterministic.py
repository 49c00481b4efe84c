"""Executing a policy's mode or mean in place of its sampled action."""

import numpy as np

from trajkit._state import is_ours
from trajkit.data._shared import Columns, InfoColumns
from trajkit.policies import PerAgentPolicy
from trajkit.policies._shared import (
    EVALUATION,
    Calls,
    Evaluation,
    Policy,
    Wrapper,
    layers_of,
    mode_in,
)


class Evaluated(Wrapper):
    """A policy whose schedules stay where they are, whatever the sampler has counted.

    If `deterministic`, it executes its info's `mode`, else its `mean`, else its action.
    """

    _is_stateless = True

    def __init__(self, policy: Policy, deterministic: bool) -> None:
        super().__init__(policy)
        self._deterministic = deterministic
        self._has_own_layers = not all(is_ours(type(layer)) for layer in layers_of(policy))

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        return self._act(self._inner_on_arrays(), observations, live)

    def get_tensor_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        return self._act(self._inner_on_tensors(), observations, live)

    def set_total_steps(self, steps: int) -> None:
        pass

    def __repr__(self) -> str:
        return repr(self.policy)

    def _act(
        self, calls: Calls, observations: Columns, live: np.ndarray | None
    ) -> tuple[Columns, InfoColumns]:
        if not self._deterministic:
            return calls.get_actions(observations, live)
        outer = EVALUATION.get()
        try:
            EVALUATION.set(Evaluation(self._has_own_layers, []))
            actions, infos = calls.get_actions(observations, live)
        finally:
            EVALUATION.set(outer)
        return mode_in(infos, actions), infos


def executing(policy: Policy, deterministic: bool) -> Policy:
    """The policy as it is or, if `deterministic`, wrapped in Evaluated."""
    if not deterministic:
        return policy
    if isinstance(policy, PerAgentPolicy):
        wrapped = {id(each): Evaluated(each, True) for each in policy.policies.values()}
        return PerAgentPolicy({name: wrapped[id(each)] for name, each in policy.policies.items()})
    return Evaluated(policy, True)
