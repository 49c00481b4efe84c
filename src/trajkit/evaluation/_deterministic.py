"""Acting on a policy's best guess."""

import numpy as np

from trajkit.data._shared import Columns, InfoColumns
from trajkit.policies._shared import BatchedPolicy, Policy, Wrapper, batched


class _Deterministic(Wrapper):
    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        actions, infos = self._inner.get_actions(observations, live)
        return infos.get("mode", infos.get("mean", actions)), infos


def executing(policy: Policy, deterministic: bool) -> Policy:
    """The policy; if `deterministic`, executing its info's `mode`, else `mean`, else its action."""
    return _Deterministic(policy) if deterministic else policy


def acting(policy: Policy, deterministic: bool) -> BatchedPolicy:
    """The same, for a loop."""
    return batched(executing(policy, deterministic))
