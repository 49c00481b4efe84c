"""Convert a dataset, and read an epoch of its windows, under a cap on private memory (Linux).

The files go to the temporary directory ($TMPDIR), and take up to three times `--gigabytes`.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import h5py
import numpy as np

from benchmarks._timing import arguments, report
from trajkit import cli
from trajkit.io import Dataset

LENGTH, FRAME = 200, (96, 96, 3)


def write(path: str, layout: str, count: int) -> None:
    """Each action is the number of its row, and each pixel that number's last byte."""
    with h5py.File(path, "w") as file:
        if layout == "d4rl":
            frames = file.create_dataset("observations", (count * LENGTH, *FRAME), np.uint8)
            rows = np.arange(count * LENGTH)
            file.update(actions=rows, rewards=0.0 * rows, terminals=rows < 0)
            file["timeouts"] = rows % LENGTH == LENGTH - 1
        for number in range(count):
            rows = np.arange(number * LENGTH, (number + 1) * LENGTH)
            pixels = np.broadcast_to(rows.astype(np.uint8)[:, None, None, None], (LENGTH, *FRAME))
            if layout == "d4rl":
                frames[rows[0] : rows[-1] + 1] = pixels
            else:
                file.create_group(f"data/demo_{number}").update(
                    {"obs/eye": pixels, "actions": rows}
                )


def convert_and_read(source: str, cap: int) -> tuple[int, float, float]:
    """The windows in an epoch, each checked, and the seconds for converting and for reading."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    start = time.perf_counter()
    assert cli.main(["convert", source, f"{source}.traj"]) == 0
    middle = time.perf_counter()
    windows, seen = Dataset(f"{source}.traj").episodes().windows(1, 16), set()
    order = np.random.default_rng(0).permutation(len(windows))
    for first in range(0, len(order), 256):
        batch = windows[order[first : first + 256]]
        frames, rows = batch["observations"], batch["actions"][:, 0]
        frames = frames["eye"] if isinstance(frames, dict) else frames
        assert (frames[:, -1, -1, -1, -1] == rows % 256).all()
        seen.update(rows.tolist())
    return len(seen), middle - start, time.perf_counter() - middle


def measure(layout: str, gigabytes: float, cap: float) -> int:
    with tempfile.TemporaryDirectory() as folder:
        source = os.path.join(folder, "source.hdf5")
        write(source, layout, int(np.ceil(gigabytes * 1e9 / LENGTH / np.prod(FRAME))))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            count, converting, reading = pool.submit(
                convert_and_read, source, int(cap * 1e9)
            ).result()
    report(f"{layout}, {gigabytes:g} GB under {cap:g} GB: convert, s", converting)
    report(f"{layout}: an epoch of windows(1, 16), s", reading, note=f"{count} windows")
    return count


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--cap", type=float, default=1, help="in GB")
    args = parser.parse_args()
    for layout in ("robomimic", "d4rl"):
        measure(layout, args.gigabytes * args.scale, args.cap)


if __name__ == "__main__":
    main()
