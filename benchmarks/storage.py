"""save and load beside np.save and np.load of the same arrays; mmap; the dataset.

Files go to the temporary directory ($TMPDIR) and are read back from the page cache. Unlike numpy,
trajkit checksums the data, with two threads on large arrays, and syncs a save over a file.
"""

import os
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gymnasium import spaces

import trajkit
from benchmarks._timing import arguments, interleave, ratio, report
from trajkit import TrajectoryBatch
from trajkit.data import _columns as columns
from trajkit.io import Dataset
from trajkit.testing import make_env_spec, make_trajectory_batch

LENGTH = 100


def make_batch(observation_space: spaces.Space, action_space: spaces.Space, steps: int):
    spec = make_env_spec(observation_space, action_space)
    seed = make_trajectory_batch([LENGTH] * 10, env_spec=spec, agent_infos={}, provenance=True)
    return TrajectoryBatch.concatenate(*[seed] * (steps // seed.n_steps))


def compare_with_numpy(name: str, batch: TrajectoryBatch, folder: Path, repeats: int) -> None:
    arrays = [leaf for _, leaf in columns.leaves(batch._fields()) if leaf is not None]
    theirs = [folder / f"{index}.npy" for index in range(len(arrays))]
    ours = folder / "batch.traj"
    megabytes = sum(array.nbytes for array in arrays) / 1e6
    work: dict[str, Callable[[], object]] = {
        "numpy": lambda: list(map(np.save, theirs, arrays)),
        "trajkit": lambda: trajkit.save(batch, ours),
    }

    def show(row: str, seconds: dict[str, list[float]], **target: float) -> None:
        speeds = (megabytes / statistics.median(seconds[side]) for side in ("trajkit", "numpy"))
        note = "{:.0f} MB/s; numpy {:.0f}".format(*speeds)
        report(f"{name}: {row}", ratio(seconds["numpy"], seconds["trajkit"]), note=note, **target)

    def remove() -> None:
        for path in folder.iterdir():
            path.unlink()

    fresh = {"remove 1": remove, "numpy": work["numpy"], "remove 2": remove, **work}
    show("save, of np.save", interleave(fresh, repeats), at_least=0.8)
    show("save over a file, of np.save", interleave(work, repeats), at_least=0.8)
    os.sync()  # so that writing back does not compete with the reads
    reads = {"numpy": lambda: list(map(np.load, theirs)), "trajkit": lambda: trajkit.load(ours)}
    show("load, of np.load", interleave(reads, repeats), at_least=0.8)

    opening = interleave({"mmap": lambda: trajkit.load(ours, mmap=True)}, repeats)["mmap"]
    share = 100 * peak_bytes(lambda: trajkit.load(ours, mmap=True)) / ours.stat().st_size
    report(
        f"{name}: open with mmap, ms", 1e3 * statistics.median(opening), note=f"holds {share:.2g}%"
    )
    remove()


def measure_dataset(batch: TrajectoryBatch, folder: Path, repeats: int) -> None:
    dataset = Dataset(folder / "dataset.traj", "a")
    part = batch[: len(batch) // 50]
    seconds = interleave({"append": lambda: dataset.append(part)}, 49)["append"]
    note = f"{part.n_steps} steps each, synced"
    report("dataset: append, ms", 1e3 * statistics.median(seconds), note=note)

    chosen = np.random.default_rng(0).integers(len(dataset), size=200).tolist()
    max_bytes = os.path.getsize(dataset.path) // 4

    def epoch() -> int:
        return sum(len(rows) for rows, _ in dataset.minibatches(256, 0, max_bytes=max_bytes))

    work = {"index": lambda: sum(len(dataset[index]) for index in chosen), "epoch": epoch}
    times = interleave(work, max(1, repeats // 3))
    report("dataset: one trajectory by index, us", 1e6 * statistics.median(times["index"]))
    report("dataset: shuffled minibatches, M steps/s", 1e-6 / statistics.median(times["epoch"]))
    report("dataset: peak memory, of max_bytes", peak_bytes(epoch) / max_bytes)


def peak_bytes(job: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main() -> None:
    args = arguments(__doc__).parse_args()
    state = make_batch(spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,)), 1_000_000 * args.scale)
    frames = spaces.Box(0, 255, (84, 84), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        compare_with_numpy("17 floats", state, Path(folder), args.repeats)
        images = make_batch(frames, spaces.Discrete(6), 20_000 * args.scale)
        compare_with_numpy("84x84 frames", images, Path(folder), args.repeats)
        measure_dataset(state, Path(folder), args.repeats)


if __name__ == "__main__":
    main()
