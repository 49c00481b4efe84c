"""Interleaved timing, and the one format in which benchmarks report."""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping


def arguments(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scale", type=int, default=1, help="multiply the sizes by this")
    parser.add_argument("--repeats", type=int, default=9, help="timed rounds; the median counts")
    return parser


def interleave(work: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Seconds for each job in each round, after one round of warming up.

    A job that returns an int reports how many units it did, and gets seconds a unit.
    """
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(repeats + 1):
        for name, job in work.items():
            gc.collect()
            start = time.perf_counter()
            result = job()
            elapsed = time.perf_counter() - start
            seconds[name].append(elapsed / (result if type(result) is int else 1))
            del result
    return {name: times[1:] for name, times in seconds.items()}


class Loops:
    """Processes that run `serve(pipe, *args)`, which answers a number of ticks with its steps."""

    def __init__(self, n_workers, serve, *args):
        context = multiprocessing.get_context("spawn")
        self._pipes = []
        for _ in range(n_workers):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, *args), daemon=True).start()
            self._pipes.append(ours)

    def run(self, n_ticks):
        for pipe in self._pipes:
            pipe.send(n_ticks)
        return sum(pipe.recv() for pipe in self._pipes)

    def close(self):
        for pipe in self._pipes:
            pipe.send(0)


def ratio(numerator: list[float], denominator: list[float]) -> float:
    """The median, over rounds, of the ratio within a round."""
    return statistics.median(a / b for a, b in zip(numerator, denominator))


def report(
    row: str,
    value: float,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    note: str = "",
) -> None:
    """Print one figure beside its target, and add it to the file $BENCH_JSON if that is set."""
    target = ""
    if at_least is not None:
        target = f">= {at_least:g} {'met' if value >= at_least else 'MISSED'}"
    elif at_most is not None:
        target = f"<= {at_most:g} {'met' if value <= at_most else 'MISSED'}"
    print(f"{row:<58} {value:8.2f}  {target:<15} {note}", flush=True)
    if path := os.environ.get("BENCH_JSON"):
        entry = {"row": row, "value": value, "at_least": at_least, "at_most": at_most, "note": note}
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
