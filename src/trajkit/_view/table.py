"""A row for each episode, whole or partial, from batches that are seen one at a time."""

import dataclasses

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    TERMINAL,
    Chains,
    OpenEpisodes,
    Places,
    columns,
    from_sampler,
    has_ending,
    logged,
    starts_mid_episode,
    stored,
)
from trajkit.performance._shared import measure, with_earlier_steps, with_reset_infos

_NONE = -1
_RESET_KEYS = (*logged.TASK_KEYS, *logged.SUCCESS_KEYS, logged.EARLY_PAY, "game_id", "group")
_MOST_PARTS = 1000  # many small arrays would take far more memory than their values


@dataclasses.dataclass
class Table:
    """E episodes, in the order of their first trajectories. Each array is `[E]`, or `[E, K]`.

    Attributes:
        chains: The positions of each one's trajectories.
        has_start, has_ending, terminated: bool.
        is_known: bool: where the figures are the whole episode's, since it is all here or its last
            fragment carries them. Elsewhere they are those of its steps here.
        returns, lengths: The figures.
        steps_here: How many of its steps are in the source.
        successes, scores: float64, NaN where there is none.
        tasks, task_ids, groups: object, None where there is none.
        games, first_versions, last_versions: -1 where there is none.
        n_findings: Of `check()`, where that was run.
    """

    chains: Chains
    has_start: np.ndarray
    has_ending: np.ndarray
    terminated: np.ndarray
    is_known: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    steps_here: np.ndarray
    successes: np.ndarray
    scores: np.ndarray
    tasks: np.ndarray
    task_ids: np.ndarray
    groups: np.ndarray
    games: np.ndarray
    first_versions: np.ndarray
    last_versions: np.ndarray
    n_findings: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def trajectories(self, row: int) -> list[int]:
        """The positions of one episode's, in the order of their steps."""
        edges = np.append(self.chains.edges, len(self.chains.order))
        return self.chains.order[edges[row] : edges[row + 1]].tolist()


class Tally:
    """Keeps a few figures of each trajectory, and which one it continues."""

    def __init__(self) -> None:
        self.n_trajectories = 0
        self._joined: list[dict[str, np.ndarray]] = []
        self._parts: list[dict[str, np.ndarray]] = []
        # Batches may have lost their past. An EpisodeTracker would not do: it follows one sampler.
        self._open = OpenEpisodes[int]()

    def add(self, batch: TrajectoryBatch, bad: list[int]) -> None:
        """`bad` has the trajectory of each finding."""
        count, blank = len(batch), np.full(len(batch), np.nan)
        infos = logged.fetch(stored(batch, "episode_infos"), _RESET_KEYS)
        own = measure(batch, 1, infos, with_tasks=True)
        whole, lacks_past = with_earlier_steps(batch, own)
        own, whole = with_reset_infos(own), with_reset_infos(whole)
        has_start, ends = ~starts_mid_episode(batch), has_ending(batch)
        at_reset = logged.totals_of(logged.select(infos, logged.SUCCESS_KEYS), np.arange(count))
        successes = at_reset.get("success", blank) if whole.successes is None else whole.successes
        groups = logged.first_values(infos, "group", np.arange(count))
        pay = logged.early_pay(infos)
        self._parts.append(
            {
                "link": self._links(batch, ends),
                "has_start": has_start,
                "has_ending": ends,
                "terminated": batch.step_types[batch._stops - 1] == TERMINAL,
                "is_cut": ~ends & from_sampler(batch),
                "is_carried": ends & ~has_start & from_sampler(batch) & ~lacks_past,
                "own_return": np.add.reduceat(batch.rewards, batch._starts, dtype=np.float64),
                "pay": np.zeros(count) if pay is None else pay,
                "own_length": own.lengths,
                "return": whole.returns,
                "length": whole.lengths,
                "success": successes.astype(np.float64),
                "score": blank if whole.scores is None or whole.scores.ndim > 1 else whole.scores,
                "task": logged.first_known(whole.task_names, own.task_names),
                "task_id": logged.first_known(whole.task_ids, own.task_ids),
                "group": np.empty(count, object) if groups is None else groups,
                "game": np.full(count, _NONE) if own.game_ids is None else own.game_ids,
                "version": _versions(batch),
                "n_findings": np.bincount(np.array(bad, np.int64), minlength=count),
            }
        )
        self.n_trajectories += count
        if len(self._parts) == _MOST_PARTS:
            self._joined.append(columns.concatenate(self._parts, "figures"))
            self._parts.clear()

    def table(self) -> Table:
        """Of all that was added, which must be something."""
        each = columns.concatenate(self._joined + self._parts, "figures")
        chains = Chains.of(each["link"])
        first, last = columns.take(each, chains.firsts), columns.take(each, chains.lasts)
        steps_here, is_carried = chains.sums(each["own_length"]), last["is_carried"]
        joined = chains.sums(each["own_return"]).T + last["pay"] * first["has_start"]

        def first_known(name: str) -> np.ndarray:
            values = np.append(each[name][chains.order], np.empty(1, object))
            places = np.where(logged.is_given(values), np.arange(len(values)), len(values) - 1)
            return values[np.minimum.reduceat(places, chains.edges)]

        return Table(
            chains=chains,
            has_start=first["has_start"],
            has_ending=last["has_ending"],
            terminated=last["terminated"],
            is_known=is_carried | (first["has_start"] & ~last["is_cut"]),
            returns=np.where(is_carried, last["return"].T, joined).T,
            lengths=np.where(is_carried, last["length"], steps_here),
            steps_here=steps_here,
            successes=np.fmax.reduceat(each["success"][chains.order], chains.edges),
            scores=np.where(last["has_ending"], last["score"], np.nan),
            tasks=first_known("task"),
            task_ids=first_known("task_id"),
            groups=first["group"],
            games=first["game"],
            first_versions=first["version"],
            last_versions=last["version"],
            n_findings=chains.sums(each["n_findings"]),
        )

    def _links(self, batch: TrajectoryBatch, ends: np.ndarray) -> np.ndarray:
        """`[N]`: the position of the trajectory that each one continues, or -1."""
        chains, claimed = self._open.claim(batch)
        links = np.empty(len(batch), np.int64)
        links[chains.order] = self.n_trajectories + np.roll(chains.order, 1)
        links[chains.firsts] = [_NONE if earlier is None else earlier for earlier in claimed]
        is_open = ~ends & (Places.of(batch.provenance, len(batch)).start_step >= 0)
        cut = chains.lasts[is_open[chains.lasts]].tolist()
        self._open.leave(batch, {index: self.n_trajectories + index for index in cut})
        return links


def _versions(batch: TrajectoryBatch) -> np.ndarray:
    given = (batch.provenance or {}).get("policy_version", np.full(len(batch), _NONE))
    return columns.as_array(given).astype(np.int64)
