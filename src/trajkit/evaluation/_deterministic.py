"""Acting on a policy's best guess."""

from typing import Any

import numpy as np

from trajkit.data._shared import Columns
from trajkit.policies._shared import BatchedPolicy, Wrapper, batched


class _Deterministic(Wrapper):
    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, dict[Any, Any]]:
        actions, infos = self._inner.get_actions(observations, live)
        return infos.get("mode", infos.get("mean", actions)), infos


def acting(policy: Any, deterministic: bool) -> BatchedPolicy:
    """The policy; if `deterministic`, executing its info's `mode`, else `mean`, else its action."""
    return batched(_Deterministic(policy) if deterministic else policy)
