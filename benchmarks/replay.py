"""Replay speed and memory, beside cpprb and Stable-Baselines3."""

import itertools
import statistics
import tracemalloc
import warnings
from collections.abc import Callable, Iterator

import cpprb
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers as sb3

from benchmarks._timing import arguments, interleave, ratio, report
from trajkit import EnvSpec, StepType, TrajectoryBatch
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer

LANES, EPISODE_LENGTH, BATCH_SIZE, CALLS = 16, 1000, 256, 300
FLOATS = EnvSpec(spaces.Box(-np.inf, np.inf, (17,)), spaces.Box(-1, 1, (6,)))
FRAMES = EnvSpec(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(4))
CPPRB_COLUMNS = {
    "obs": {"shape": 17},
    "act": {"shape": 6},
    "rew": {},
    "next_obs": {"shape": 17},
    "done": {},
}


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


def for_cpprb(batch: TrajectoryBatch) -> dict[str, np.ndarray]:
    """Writable, and already in cpprb's dtype."""
    values = batch.observations, batch.actions, batch.rewards, batch.next_observations
    return {
        name: np.array(column, np.float32)
        for name, column in zip(CPPRB_COLUMNS, (*values, batch.terminals))
    }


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


def speed(capacity: int, repeats: int) -> None:
    rng = np.random.default_rng(0)
    uniform = ReplayBuffer(FLOATS, capacity, seed=0)
    prioritized = PrioritizedReplayBuffer(FLOATS, capacity, seed=0)
    three_step = PrioritizedReplayBuffer(FLOATS, capacity, n_step=3, seed=0)
    their_uniform = cpprb.ReplayBuffer(capacity, CPPRB_COLUMNS)
    their_prioritized = cpprb.PrioritizedReplayBuffer(capacity, CPPRB_COLUMNS)
    baselines = sb3.ReplayBuffer(
        capacity, FLOATS.observation_space, FLOATS.action_space, "cpu", n_envs=LANES
    )
    infos: list[dict] = [{}] * LANES

    for batch in fragments(FLOATS, 250, seed=0):
        if len(uniform) == capacity:
            break
        values = for_cpprb(batch)
        for buffer in (uniform, prioritized, three_step):
            buffer.add(batch)
        their_uniform.add(**values)
        their_prioritized.add(**values)
        ticks = [values[name] for name in ("obs", "next_obs", "act", "rew", "done")]
        for tick in zip(*[np.split(column, 250) for column in ticks]):
            baselines.add(*tick, infos)
    priorities = rng.exponential(size=capacity)
    their_prioritized.update_priorities(np.arange(capacity), priorities)
    for buffer in (prioritized, three_step):
        buffer.update_priorities(buffer.total_steps - 1 - np.arange(capacity), priorities)

    errors = rng.exponential(size=BATCH_SIZE)

    def learn(buffer: PrioritizedReplayBuffer) -> Callable[[], None]:
        return lambda: buffer.update_priorities(buffer.sample(BATCH_SIZE).indices, errors)

    def they_learn() -> None:
        indices = their_prioritized.sample(BATCH_SIZE, beta=0.4)["indexes"]
        their_prioritized.update_priorities(indices, errors)

    work = {
        "prioritized": learn(prioritized),
        "three_step": learn(three_step),
        "cpprb prioritized": they_learn,
        "uniform": lambda: uniform.sample(BATCH_SIZE),
        "cpprb uniform": lambda: their_uniform.sample(BATCH_SIZE),
        "sb3": lambda: baselines.sample(BATCH_SIZE),
    }
    times = interleave({name: repeated(job) for name, job in work.items()}, repeats)
    for row, ours, theirs, target in (
        ("Prioritized sample + update", "prioritized", "cpprb prioritized", {"at_least": 2.5}),
        ("The same with n_step=3", "three_step", "cpprb prioritized", {}),
        ("Uniform sample", "uniform", "cpprb uniform", {}),
    ):
        compare(f"{row}, speed of cpprb's", times[ours], times[theirs], **target)
    compare("Uniform sample, speed of SB3's (which makes tensors)", times["uniform"], times["sb3"])

    ticks = list(itertools.islice(fragments(FLOATS, 1, seed=1), CALLS * (repeats + 1)))
    converted = list(map(for_cpprb, ticks))

    def adding(add: Callable, items: list) -> Callable[[], int]:
        remaining = iter(items)
        return repeated(lambda: add(next(remaining)))

    def add_and_prioritize(batch: TrajectoryBatch) -> None:
        prioritized.add(batch)
        prioritized._enter_new_steps()  # which the next sample would otherwise pay for

    def add_to_baselines(row: dict[str, np.ndarray]) -> None:
        baselines.add(row["obs"], row["next_obs"], row["act"], row["rew"], row["done"], infos)

    times = interleave(
        {
            "uniform": adding(uniform.add, ticks),
            "prioritized": adding(add_and_prioritize, ticks),
            "cpprb uniform": adding(lambda row: their_uniform.add(**row), converted),
            "cpprb prioritized": adding(lambda row: their_prioritized.add(**row), converted),
            "sb3": adding(add_to_baselines, converted),
        },
        repeats,
    )
    for kind in ("uniform", "prioritized"):
        row = f"Add 16 one-step fragments, {kind}, time of cpprb's"
        compare(row, times[kind], times[f"cpprb {kind}"], at_most=2)
    report(
        "Add 16 one-step fragments, uniform, time of SB3's", ratio(times["uniform"], times["sb3"])
    )


def frames_a_step(fill: Callable[[int], object], capacity: int) -> float:
    """All that a full buffer has allocated, in frames of 84x84 bytes a step."""
    fill(LANES)  # so that compiling is not counted
    tracemalloc.start()
    buffer = fill(capacity)
    allocated, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del buffer
    return allocated / capacity / (84 * 84)


def memory(capacity: int) -> None:
    stack = spaces.Box(0, 255, (4, 84, 84), np.uint8)

    def ours(capacity: int) -> object:
        buffer = PrioritizedReplayBuffer(FRAMES, capacity, n_step=3, frame_stack=4)
        for batch in fragments(FRAMES, 10, seed=0):
            buffer.add(batch)
            if buffer.total_steps > 2 * capacity:
                buffer.sample(32)
                return buffer
        raise AssertionError("fragments never end")

    # The peers allocate everything when they are made.
    def baselines(capacity: int) -> object:
        return sb3.ReplayBuffer(capacity, stack, FRAMES.action_space, "cpu")

    def theirs(capacity: int, **options: str) -> object:
        frames = {"shape": (84, 84, 4), "dtype": np.uint8}
        layout = {"obs": frames, "act": {}, "rew": {}, "done": {}}
        return cpprb.ReplayBuffer(capacity, layout, next_of="obs", **options)

    row = "Memory, 4-stacks of 84x84, frames a step"
    report(row, frames_a_step(ours, capacity), at_most=1.05, note="after wrapping around")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it would not fit in this machine
        report("  SB3", frames_a_step(baselines, capacity))
    report("  cpprb, with next_of", frames_a_step(theirs, capacity))
    compressed = frames_a_step(lambda size: theirs(size, stack_compress="obs"), capacity)
    report("  cpprb, with stack_compress too", compressed, note="before its per-episode cache")


def main() -> None:
    options = arguments(__doc__).parse_args()
    speed(1_000_000 * options.scale, options.repeats)
    memory(10_000 * options.scale)


if __name__ == "__main__":
    main()
