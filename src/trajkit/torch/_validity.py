"""Finding the lanes in which a module gave no valid action: at once, or later with one wait."""

import numpy as np
import torch

from trajkit.data._shared import tensors


def check_finite(values: np.ndarray, live: np.ndarray | None, rule: str) -> None:
    """Raise ValueError if a row of `values` is not finite, unless it is False in `live`."""
    finite = np.isfinite(values)
    if np.count_nonzero(finite) < finite.size:  # quicker than all()
        bad = ~finite.reshape(len(values), -1).all(1) & (True if live is None else live)
        if bad.any():
            raise ValueError(
                f"The module's {rule}, but lane {bad.argmax()} breaks that. Look for NaN in its "
                "weights or its observations."
            )


class DeferredCheck:
    """`check_finite` for tensors. `add` never waits for their device; `finish` does, once."""

    def __init__(self) -> None:
        # [lanes] sums of `x - x`, which is 0 where x is finite and otherwise NaN.
        self._sums: dict[tuple[str, int, torch.device], torch.Tensor] = {}

    def add(self, values: torch.Tensor, live: np.ndarray | None, rule: str) -> None:
        zeros = values - values
        if zeros.ndim != 1:
            zeros = zeros.reshape(len(values), -1).sum(1)
        if live is not None:
            zeros = zeros.where(tensors.upload(np.asarray(live, bool), values.device), 0)
        key = rule, len(zeros), zeros.device
        self._sums[key] = self._sums[key] + zeros if key in self._sums else zeros

    def finish(self) -> None:
        sums, self._sums = self._sums, {}
        for (rule, _, _), total in sums.items():
            check_finite(total.float().cpu().numpy(), None, rule)
