"""save and load beside np.save and np.load of the same arrays; mmap; the dataset; windows.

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


def measure_windows(folder: Path, scale: int, repeats: int) -> None:
    """From `--scale 16` on, frames are verified as they are first read, and not up front."""
    spec = make_env_spec(spaces.Box(0, 255, (96, 96, 3), np.uint8), spaces.Box(-1, 1, (7,)))
    episode = make_trajectory_batch([LENGTH], env_spec=spec, env_infos={}, agent_infos={})
    dataset, count = Dataset(folder / "frames.traj", "a"), 100 * scale
    for _ in range(count):
        dataset.append(episode)
    maps = {}
    for name in ("observations", "actions", "rewards"):
        np.save(folder / f"{name}.npy", np.concatenate([getattr(episode, name)] * count))
        maps[name] = np.load(folder / f"{name}.npy", mmap_mode="r")
    os.sync()

    def gather(steps: np.ndarray, before: int, after: int) -> dict[str, np.ndarray]:
        first = steps[:, None] // LENGTH * LENGTH
        seen = np.maximum(steps[:, None] + np.arange(-before, 1), first)
        taken = np.minimum(steps[:, None] + np.arange(after), first + LENGTH - 1)
        return {name: maps[name][seen if name == "observations" else taken] for name in maps}

    def compare(before: int, after: int) -> None:
        windows = dataset.episodes().windows(before, after)
        for array in maps.values():
            array.max()  # so that its pages are mapped too
        ours, theirs = (np.random.default_rng(0) for _ in range(2))
        work = {
            "memmap": lambda: gather(theirs.integers(len(windows), size=256), before, after),
            "trajkit": lambda: windows[ours.integers(len(windows), size=256)],
        }
        seconds = interleave(work, repeats)
        note = f"{1e3 * statistics.median(seconds['trajkit']):.1f} ms"
        row = f"256 windows({before}, {after}) of 96x96x3 frames, of np.memmap"
        report(row, ratio(seconds["memmap"], seconds["trajkit"]), at_least=0.4, note=note)

    compare(0, 16)
    compare(1, 16)


def peak_bytes(job: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--windows", action="store_true", help="measure only those")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure_windows(Path(folder), args.scale, args.repeats)
    if args.windows:
        return
    state = make_batch(spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,)), 1_000_000 * args.scale)
    frames = spaces.Box(0, 255, (84, 84), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        compare_with_numpy("17 floats", state, Path(folder), args.repeats)
        images = make_batch(frames, spaces.Discrete(6), 20_000 * args.scale)
        compare_with_numpy("84x84 frames", images, Path(folder), args.repeats)
        measure_dataset(state, Path(folder), args.repeats)


if __name__ == "__main__":
    main()
