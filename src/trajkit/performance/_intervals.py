"""A statistic over seeds, and a band around it.

Scores come as strata: for each task, `[points, seeds]`.
"""

import math
from collections.abc import Sequence

import numpy as np

STATISTICS = {"mean": "mean", "median": "median", "iqm": "interquartile mean"}
BANDS = ("std", "ci95", "minmax")

_RESAMPLES = 2000
_BLOCK = 2**22  # resampled scores in memory at once


def check_choices(statistic: str, band: str) -> None:
    for name, value, choices in (("statistic", statistic, STATISTICS), ("band", band, BANDS)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, but got {value!r:.60}")


def describe_band(statistic: str, band: str) -> str:
    if band == "ci95":
        return "95% interval (Student's t)" if statistic == "mean" else "95% interval (bootstrap)"
    return "\u00b1 one standard deviation" if band == "std" else "least to greatest"


def summarise(strata: Sequence[np.ndarray], statistic: str, band: str) -> np.ndarray:
    """`[3, points]`: the statistic, and the band's ends. NaN ends where there is no interval."""
    center, pooled = _statistic(strata, statistic), np.concatenate(strata, -1)
    if band == "std":
        ends = [center - pooled.std(-1), center + pooled.std(-1)]
    elif band == "minmax":
        ends = [pooled.min(-1), pooled.max(-1)]
    elif min(scores.shape[-1] for scores in strata) < 2:
        ends = [center * np.nan] * 2
    elif statistic == "mean":
        radius = _t_radius(strata)
        ends = [center - radius, center + radius]
    else:
        ends = list(_bootstrap(strata, statistic))
    return np.array([center, *ends])


def _statistic(strata: Sequence[np.ndarray], statistic: str) -> np.ndarray:
    """Over the last axes. In the mean each task counts once; in the others, each score."""
    from scipy import stats

    if statistic == "mean":
        return np.mean([scores.mean(-1) for scores in strata], 0)
    pooled = np.concatenate(strata, -1)
    return np.median(pooled, -1) if statistic == "median" else stats.trim_mean(pooled, 0.25, -1)


def _t_radius(strata: Sequence[np.ndarray]) -> np.ndarray:
    """Student's t, with Welch's degrees of freedom, which are n - 1 for one stratum."""
    from scipy import stats

    counts = np.array([scores.shape[-1] for scores in strata])[:, None]
    variances = np.array([scores.var(-1, ddof=1) for scores in strata]) / counts
    total = variances.sum(0)
    shares = np.divide(variances, total, out=np.ones_like(variances), where=total > 0)
    freedom = 1 / (shares**2 / (counts - 1)).sum(0)
    return stats.t.ppf(0.975, freedom) * np.sqrt(total) / len(strata)


def _bootstrap(strata: Sequence[np.ndarray], statistic: str) -> np.ndarray:
    """`[2, points]`: percentile intervals. Each task's seeds are resampled among themselves."""
    from scipy import stats

    size = sum(scores.size for scores in strata) * _RESAMPLES
    n_blocks = min(math.ceil(size / _BLOCK), len(strata[0]))
    blocks = [
        stats.bootstrap(
            block,
            lambda *resampled, axis: _statistic(resampled, statistic),
            n_resamples=_RESAMPLES,
            vectorized=True,
            axis=-1,
            method="percentile",
            random_state=np.random.default_rng(0),  # the same draws at every point
        ).confidence_interval
        for block in zip(*[np.array_split(scores, n_blocks) for scores in strata])
    ]
    return np.concatenate(blocks, -1)
