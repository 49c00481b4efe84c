"""The data and the helpers that the replay benchmarks share."""

import itertools
import statistics
from collections.abc import Callable, Iterator

import numpy as np
from gymnasium import spaces

from benchmarks._timing import ratio, report
from trajkit import EnvSpec, StepType, TrajectoryBatch

LANES, EPISODE_LENGTH, BATCH_SIZE, CALLS = 16, 1000, 256, 300
FLOATS = EnvSpec(spaces.Box(-np.inf, np.inf, (17,)), spaces.Box(-1, 1, (6,)))
FRAMES = EnvSpec(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(4))


def fragments(spec: EnvSpec, length: int, seed: int) -> Iterator[TrajectoryBatch]:
    """What a sampler gives, call after call: `length` more steps of each lane's episode."""
    rng = np.random.default_rng(seed)

    def draw(space: spaces.Space, *shape: int) -> np.ndarray:
        if space.dtype.kind == "f":
            return rng.random((*shape, *space.shape), space.dtype)
        return rng.integers(0, 4, (*shape, *space.shape), space.dtype)

    lanes = np.arange(LANES)
    for episode in itertools.count(seed * 10**6):
        last = draw(spec.observation_space, LANES)
        for start in range(0, EPISODE_LENGTH, length):
            stream = np.concatenate([last[:, None], draw(spec.observation_space, LANES, length)], 1)
            last = stream[:, -1].copy()
            step_types = np.full((LANES, length), StepType.MID, np.int8)
            if start == 0:
                step_types[:, 0] = StepType.FIRST
            if start + length == EPISODE_LENGTH:
                step_types[:, -1] = StepType.TERMINAL
            yield TrajectoryBatch(
                spec,
                np.concatenate(stream[:, :-1]),
                last,
                draw(spec.action_space, LANES * length),
                rng.random(LANES * length),
                {},
                {},
                step_types.ravel(),
                np.full(LANES, length),
                provenance={
                    "episode_id": episode * LANES + lanes,
                    "start_step": np.full(LANES, start),
                    "lane": lanes,
                    "policy_version": np.zeros(LANES, int),
                },
            )


def repeated(work: Callable[[], object]) -> Callable[[], int]:
    def job() -> int:
        for _ in range(CALLS):
            work()
        return CALLS

    return job


def compare(row: str, ours: list[float], theirs: list[float], **target: float) -> None:
    """Report how many times as fast trajkit is or, against `at_most`, how many times as slow."""
    value = ratio(ours, theirs) if "at_most" in target else ratio(theirs, ours)
    note = f"{statistics.median(ours) * 1e6:.0f} us against {statistics.median(theirs) * 1e6:.0f}"
    report(row, value, note=note, **target)
