"""Finding the lanes in which a module gave no valid action: at once, or later with one wait."""

from collections.abc import Iterable

import numpy as np
import torch

from trajkit.data._shared import tensors


def check_finite(values: np.ndarray, live: np.ndarray | None, rule: str) -> None:
    """Raise ValueError if a row of `values` is not finite, unless it is False in `live`."""
    finite = np.isfinite(values)
    if 0 in finite.tobytes():  # quicker than all()
        bad = ~finite.reshape(len(values), -1).all(1) & (True if live is None else live)
        if bad.any():
            raise ValueError(
                f"The module's {rule}, but lane {bad.argmax()} breaks that. Look for NaN in its "
                "weights or its observations."
            )


class DeferredCheck:
    """`check_finite` for tensors. `add` never waits for their device; `finish` does, once."""

    def __init__(self, marks: Iterable[tuple[str, torch.Tensor]] = ()) -> None:
        self._marks = {(rule, own.shape, own.device): own for rule, own in marks}

    def marks(self) -> list[tuple[str, torch.Tensor]]:
        """Each rule, with zeros that are NaN wherever a value of that shape has not been finite."""
        return [(rule, own) for (rule, _, _), own in self._marks.items()]

    def add(self, values: torch.Tensor, live: np.ndarray | None, rule: str) -> None:
        if live is not None:
            mask = np.asarray(live, bool).reshape(-1, *[1] * (values.ndim - 1))
            values = values.where(tensors.upload(mask, values.device), 0)
        key = rule, values.shape, values.device
        marks = self._marks.get(key)
        # One operation a tick: `0 + x * 0` is 0 where x is finite, and otherwise NaN.
        self._marks[key] = values * 0 if marks is None else marks.addcmul(values, marks)

    def finish(self) -> None:
        marks, self._marks = self._marks, {}
        by_rule: dict[tuple[str, int, torch.device], torch.Tensor] = {}
        for (rule, shape, device), own in marks.items():
            key = rule, shape[0], device
            by_rule[key] = own.reshape(shape[0], -1).sum(1) + by_rule.get(key, 0)
        for (rule, _, _), lanes in by_rule.items():
            check_finite(lanes.float().cpu().numpy(), None, rule)
