"""The CUDA tests and the GPU benchmarks, torch's and JAX's, and one table of them all.

The targets are for an H100 with 16 cores. It installs nothing, and skips a part whose packages are
missing. Without a GPU it runs everything at small sizes on the CPU, with no targets.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TEST_FOLDERS = "checkpoint envs live replay returns sampler stepping testing torch"


class Part(NamedTuple):
    """A command, whose limit is in seconds. Together the limits stay under eight minutes."""

    name: str
    python: str
    arguments: str
    packages: str
    limit: int


class Row(NamedTuple):
    work: str
    figure: str = ""
    target: str = ""
    verdict: str = ""
    note: str = ""


def parts(has_gpu, jax_python):
    device, n_workers = ("cuda", min(16, os.cpu_count() or 2)) if has_gpu else ("cpu", 2)
    repeats = "--repeats 7" if has_gpu else "--repeats 1"
    size = repeats if has_gpu else f"{repeats} --small"
    folders = " ".join(f"tests/{folder}" for folder in TEST_FOLDERS.split())
    tests = f"-m pytest -q -k cuda -m 'not (ray or outside)' -n {n_workers // 4} {folders}"
    devices = f"-m benchmarks.devices {size} --device {device}"
    replay = f"-m benchmarks.replay {size} --device {device}"
    pixels = f"-m benchmarks.pixels {repeats} --device {device} --no-peers"
    pixels += f" --workers {max(1, n_workers - 1)}"
    workers = f"-m benchmarks.workers {repeats} --no-peers --rows cheetah --workers {n_workers}"
    python = sys.executable
    return [
        Part("tests", python, tests, "torch pytest xdist hypothesis", 100),
        Part("devices", python, devices, "torch torchrl", 40),
        Part("jax", jax_python, f"-m benchmarks.compiled {size}", "jax flax optax gymnax", 110),
        Part("replay", python, replay, "torch torchrl", 45),
        Part("nature", python, f"{pixels} --network nature", "torch ale_py cv2", 70),
        Part("impala", python, f"{pixels} --network impala", "torch ale_py cv2", 50),
        Part("workers", python, workers, "torch mujoco", 50),
    ]


def answer(python, code):
    """What a Python prints. This process imports nothing that would take memory on the GPU."""
    result = subprocess.run([python, "-c", code], capture_output=True, text=True, check=False)
    return result.stdout.strip()


def run(part, has_gpu):
    """The part's rows. Those that it reported before it failed are kept."""
    finder = "from importlib.util import find_spec"
    lacks = answer(
        part.python, f"{finder}; print(*[n for n in {part.packages.split()} if not find_spec(n)])"
    )
    if lacks:
        return [Row(part.name, verdict="SKIPPED", note=f"{part.python} lacks {lacks}")]
    print(f"== python {part.arguments}", flush=True)
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as figures:
        settings = {"OMP_NUM_THREADS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        process = subprocess.Popen(
            [part.python, *shlex.split(part.arguments)],
            cwd=ROOT,
            env={**os.environ, **settings, "BENCH_JSON": figures.name},
            start_new_session=True,
        )
        try:
            status = process.wait(part.limit if has_gpu else None)
            problem = status and f"exit status {status}"
        except subprocess.TimeoutExpired:
            problem = f"stopped after {part.limit} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
                process.wait()
        rows = [row_of(json.loads(line), has_gpu) for line in figures]
    if problem:
        return [*rows, Row(part.name, verdict="FAILED", note=problem)]
    return rows or [Row(part.name, verdict="passed", note="" if has_gpu else "CUDA's were skipped")]


def row_of(entry, has_gpu):
    value, target = entry["value"], entry["at_least"] if has_gpu else None
    if target is None:
        return Row(entry["row"], f"{value:,.2f}", note=entry["note"])
    verdict = "met" if value >= target else "MISSED"
    return Row(entry["row"], f"{value:,.2f}", f"{target:,g}", verdict, entry["note"])


def table(rows):
    rows = [Row("Work", "Figure", "At least", "Verdict", "Note"), *rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def main():
    """Returns 1 if a part failed. A missed target is only shown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax-python", default=sys.executable, help="if JAX is in another one")
    parser.add_argument("--only", nargs="+", choices=[part.name for part in parts(False, "")])
    parser.add_argument("--small", action="store_true", help="run as if there were no GPU")
    options, start = parser.parse_args(), time.monotonic()
    if options.small:
        os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    gpu = answer(sys.executable, "import torch; print(torch.cuda.get_device_name())")
    rows = []
    for part in parts(bool(gpu), options.jax_python):
        if not options.only or part.name in options.only:
            rows += run(part, bool(gpu))
    machine = f"{gpu or 'No GPU, so small sizes'}; {os.cpu_count()} cores"
    print(f"\n{machine}; {time.monotonic() - start:.0f} s\n\n{table(rows)}")
    failures = ("FAILED", "SKIPPED") if os.environ.get("CI") else ("FAILED",)
    return int(any(row.verdict in failures for row in rows))


if __name__ == "__main__":
    sys.exit(main())
