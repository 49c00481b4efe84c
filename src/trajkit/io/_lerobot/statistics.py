"""The statistics that LeRobot normalizes with, of every value and with exact quantiles."""

import math
import os
import tempfile
from typing import TypeAlias

import numpy as np

from trajkit.io._lerobot.folder import Feature

Summary: TypeAlias = dict[str, list]

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_BLOCK_VALUES = 1 << 22


class NumberStatistics:
    """For each element of a feature. The values wait in a nameless file in `directory`."""

    def __init__(self, feature: Feature, directory: str | os.PathLike[str]) -> None:
        self._feature = feature
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115

    def add(self, values: np.ndarray) -> Summary:
        """Take `[T, ...]` values, and give their own statistics."""
        self._file.write(np.ascontiguousarray(values).data)
        return self._summarize(values)

    def total(self) -> Summary:
        self._file.flush()
        return self._summarize(np.memmap(self._file, self._feature.dtype, "r"))

    def close(self) -> None:
        self._file.close()

    def _summarize(self, values: np.ndarray) -> Summary:
        values = values.reshape(-1, math.prod(self._feature.shape))
        width, parts = max(_BLOCK_VALUES // len(values), 1), []
        for start in range(0, values.shape[1], width):
            block = np.array(values[:, start : start + width].T, np.float64, order="C")
            block.sort()
            with np.errstate(invalid="ignore"):  # infinities
                quantiles = [_between(block, q * (len(values) - 1)) for q in _QUANTILES.values()]
                parts.append([block.min(1), block.max(1), block.mean(1), block.std(1), *quantiles])
        return _summary(np.concatenate(parts, 1).reshape(-1, *self._feature.shape), len(values))


class ImageStatistics:
    """For each channel, from 0 to 1, out of a count of each of its 256 levels."""

    def __init__(self) -> None:
        self._counts, self._frames = np.zeros((3, 256), np.int64), 0

    def add(self, frames: np.ndarray) -> Summary:
        """Take uint8 `[T, H, W, 3]`, and give their own statistics."""
        counts = np.zeros_like(self._counts)
        for frame in frames:
            counts += [np.bincount(channel, minlength=256) for channel in frame.reshape(-1, 3).T]
        self._counts += counts
        self._frames += len(frames)
        return self._summarize(counts, len(frames))

    def total(self) -> Summary:
        return self._summarize(self._counts, self._frames)

    def close(self) -> None:
        pass

    @staticmethod
    def _summarize(counts: np.ndarray, frames: int) -> Summary:
        levels, channels = np.arange(256), []
        for count in counts:
            total = count.sum()
            ranks = np.array([0, 1, *_QUANTILES.values()]) * (total - 1)
            below, above = count.cumsum().searchsorted([np.floor(ranks), np.ceil(ranks)], "right")
            least, most, *quantiles = below + (above - below) * (ranks % 1)
            mean = count @ levels / total
            std = math.sqrt(count @ (levels - mean) ** 2 / total)
            channels.append([least, most, mean, std, *quantiles])
        return _summary(np.transpose(channels)[..., None, None] / 255, frames)


def _between(ordered: np.ndarray, rank: float) -> np.ndarray:
    below, above = ordered[:, math.floor(rank)], ordered[:, math.ceil(rank)]
    return below + (above - below) * (rank % 1)


def _summary(rows: np.ndarray, count: int) -> Summary:
    return {
        **dict(zip(("min", "max", "mean", "std", *_QUANTILES), rows.tolist())),
        "count": [count],
    }
