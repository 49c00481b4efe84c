"""Deciding beforehand which lane plays which episodes, so that their lengths pick none of them."""

from collections.abc import Sequence
from typing import NamedTuple


class Round(NamedTuple):
    """Episodes that are played together, with the policy and the global generators seeded once.

    What a round gives does not depend on the worker that plays it, nor on earlier rounds.

    Attributes:
        task: The index of their env.
        lanes: For each lane, the numbers of its episodes, in order. The last lanes may have none.
    """

    task: int
    lanes: Sequence[Sequence[int]]

    @property
    def first(self) -> int:
        """The episode whose number seeds the round."""
        return self.lanes[0][0]


def blocks(n_episodes: int, n_tasks: int, width: int) -> list[Round]:
    """Rounds of one episode a lane, which are the same for any number of workers."""
    rounds = []
    for task in range(min(n_tasks, n_episodes)):
        episodes = range(task, n_episodes, n_tasks)
        n_lanes = min(width, len(episodes))
        for start in range(0, len(episodes), n_lanes):
            rounds.append(spread(task, episodes[start : start + n_lanes], n_lanes))
    return sorted(rounds, key=lambda each: each.first)


def shares(n_episodes: int, n_tasks: int, n_lanes: int, n_workers: int) -> list[Round]:
    """A round for each task and worker, in which a lane that finishes goes on to its next."""
    rounds = []
    for task in range(min(n_tasks, n_episodes)):
        episodes = range(task, n_episodes, n_tasks)
        lanes = spread(task, episodes, min(n_lanes, len(episodes))).lanes
        rounds += [Round(task, lanes[at::n_workers]) for at in range(min(n_workers, len(lanes)))]
    return rounds


def spread(task: int, episodes: Sequence[int], n_lanes: int) -> Round:
    """The episodes, dealt to the lanes in turn."""
    return Round(task, [episodes[lane::n_lanes] for lane in range(n_lanes)])
