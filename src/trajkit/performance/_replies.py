"""The figures that logs add for a language agent's episodes."""

from collections.abc import Callable

import numpy as np

from trajkit.data._shared import logged
from trajkit.performance._statistics import EpisodeStatistics


def reply_figures(
    episodes: EpisodeStatistics, total: Callable[[np.ndarray], np.ndarray]
) -> dict[str, np.ndarray]:
    """`total` sums an `[N]` column for each row of the log. Other episodes count in none."""
    found = [logged.numbers_in(episodes.episode_infos, key) for key in logged.REPLY_KEYS]
    counts = [column for column in found if column is not None and column.ndim == 1]
    if len(counts) < len(found):
        return {}
    n_tokens, n_cut, n_failed, group_size = counts

    def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        part, whole = (total(np.where(np.isnan(n_tokens), 0, own)) for own in (part, whole))
        return part / np.where(whole > 0, whole, np.nan)

    lost = n_failed / (group_size - n_failed)  # each episode's share of its group's failures
    return {
        "AverageReplyTokens": ratio(n_tokens, episodes.lengths),
        "CutReplyRate": ratio(n_cut, episodes.lengths),
        "FailureRate": ratio(lost, lost + 1),
    }
