"""Executing a policy's mode or mean in place of its sampled action."""

import numpy as np

from trajkit.data._shared import Columns, InfoColumns
from trajkit.policies import PerAgentPolicy
from trajkit.policies._shared import Policy, Wrapper


class Evaluated(Wrapper):
    """A policy whose schedules stay where they are, whatever the sampler has counted.

    If `deterministic`, it executes its info's `mode`, else its `mean`, else its action.
    """

    _is_stateless = True

    def __init__(self, policy: Policy, deterministic: bool) -> None:
        super().__init__(policy)
        self._deterministic = deterministic

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        return self._executed(*self._inner_on_arrays().get_actions(observations, live))

    def get_tensor_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        return self._executed(*self._inner_on_tensors().get_actions(observations, live))

    def set_total_steps(self, steps: int) -> None:
        pass

    def __repr__(self) -> str:
        return repr(self.policy)

    def _executed(self, actions: Columns, infos: InfoColumns) -> tuple[Columns, InfoColumns]:
        if self._deterministic:
            actions = infos.get("mode", infos.get("mean", actions))
        return actions, infos


def executing(policy: Policy, deterministic: bool) -> Policy:
    """The policy as it is or, if `deterministic`, wrapped in Evaluated."""
    if not deterministic:
        return policy
    if isinstance(policy, PerAgentPolicy):
        wrapped = {id(each): Evaluated(each, True) for each in policy.policies.values()}
        return PerAgentPolicy({name: wrapped[id(each)] for name, each in policy.policies.items()})
    return Evaluated(policy, True)
