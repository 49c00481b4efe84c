"""Running means and variances."""

from typing import NamedTuple

import numpy as np

from trajkit._state import State

BLOCK = 1 << 20  # values widened to float64 in one go, so that images do not take 8 times the room


class Moments(NamedTuple):
    """The mean and the population variance, in float64, of `n` rows. Before any, 0 and 1."""

    n: int
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(0, np.zeros(shape), np.ones(shape))

    @classmethod
    def from_state(cls, state: State) -> "Moments":
        return cls(state["count"], state["mean"], state["variance"])

    def state(self) -> State:
        return {"count": self.n, "mean": self.mean, "variance": self.variance}

    def to_bytes(self) -> bytes:
        return np.int64(self.n).tobytes() + self.mean.tobytes() + self.variance.tobytes()

    def including(self, rows: np.ndarray) -> "Moments":
        """The moments with `rows` added."""
        moments = self
        stride = max(1, BLOCK // max(1, self.mean.size))
        for start in range(0, len(rows), stride):
            block = rows[start : start + stride].astype(np.float64, copy=False)
            moments = moments.merged(Moments(len(block), block.mean(0), block.var(0)))
        return moments

    def merged(self, other: "Moments") -> "Moments":
        """The moments of the rows of both. Merging centred sums avoids cancellation."""
        if not other.n:
            return self
        n = self.n + other.n
        share, shift = other.n / n, other.mean - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * other.variance
        return Moments(n, np.asarray(self.mean + share * shift), np.asarray(variance))
