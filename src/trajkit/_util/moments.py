"""Running means and variances."""

from typing import NamedTuple

import numpy as np

_BLOCK = 1 << 20  # values widened to float64 in one go, so that images do not take 8 times the room


class Moments(NamedTuple):
    """The mean and the population variance, in float64, of `n` rows. Before any, 0 and 1."""

    n: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(0, np.zeros(shape), np.ones(shape))

    def including(self, rows: np.ndarray) -> "Moments":
        """The moments with `rows` added. Merging centred sums avoids cancellation."""
        n, mean, variance = self
        stride = max(1, _BLOCK // max(1, mean.size))
        for start in range(0, len(rows), stride):
            block = rows[start : start + stride].astype(np.float64, copy=False)
            n += len(block)
            share = len(block) / n
            shift = block.mean(0) - mean
            mean = mean + share * shift
            variance = (1 - share) * (variance + share * shift**2) + share * block.var(0)
        return Moments(n, np.asarray(mean), np.asarray(variance))
