"""Replay speed and memory, beside cpprb, Stable-Baselines3 and TorchRL."""

import itertools
import tracemalloc
import warnings
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from benchmarks import _replay_options
from benchmarks._replay_data import (
    BATCH_SIZE,
    CALLS,
    FLOATS,
    FRAMES,
    LANES,
    compare,
    fragments,
    repeated,
)
from benchmarks._timing import arguments, interleave, ratio, report
from trajkit import TrajectoryBatch
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer

CPPRB_COLUMNS = {
    "obs": {"shape": 17},
    "act": {"shape": 6},
    "rew": {},
    "next_obs": {"shape": 17},
    "done": {},
}


def for_cpprb(batch: TrajectoryBatch) -> dict[str, np.ndarray]:
    """Writable, and already in cpprb's dtype."""
    values = batch.observations, batch.actions, batch.rewards, batch.next_observations
    return {
        name: np.array(column, np.float32)
        for name, column in zip(CPPRB_COLUMNS, (*values, batch.terminals))
    }


def speed(capacity: int, repeats: int) -> None:
    import cpprb
    from stable_baselines3.common import buffers as sb3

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
        ("Prioritized sample + update", "prioritized", "cpprb prioritized", {"at_least": 3.5}),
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
    import cpprb
    from stable_baselines3.common import buffers as sb3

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
    parser = arguments(__doc__)
    parser.add_argument("--device", help="time replay on this torch device, such as cuda or cpu")
    parser.add_argument("--directory", nargs="?", const="", help="fill 4 GB of files, here")
    parser.add_argument("--small", action="store_true", help="with --device, a quick run")
    options = parser.parse_args()
    scale, repeats = options.scale, options.repeats
    if options.device:
        for name, spec, (capacity, batch_size, depth), target in (
            ("512 Atari 4-stacks", FRAMES, (20_000, 512, 4), 1000),
            ("32,768 of 2 million, 64 floats", _replay_options.WIDE, (2_000_000, 32_768, 1), 200),
        ):
            sizes = (500, 8, depth) if options.small else (capacity * scale, batch_size, depth)
            name = f"8 of 500, as {name}" if options.small else name
            _replay_options.on_device(name, spec, sizes, target, options.device, repeats)
    elif options.directory is not None:
        _replay_options.in_directory(570_000 * scale, options.directory or None)
    else:
        speed(1_000_000 * scale, repeats)
        _replay_options.hindsight(100_000 * scale, repeats)
        memory(10_000 * scale)


if __name__ == "__main__":
    main()
