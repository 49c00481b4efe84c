"""`trajkit inspect`: what a file holds, and whether anything in it is wrong."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from trajkit.data import EnvSpec, StepType, TimeStepBatch, TrajectoryBatch
from trajkit.data import _columns as columns
from trajkit.data._history import starts_mid_episode
from trajkit.io import Dataset, load
from trajkit.io._files import verify
from trajkit.performance import EpisodeTracker

_FINDINGS_SHOWN = 20
_LONGEST_VALUE = 400

Rows = Iterator[tuple[str, object]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a file from save(), a Dataset or trajkit rollout --save")
    parser.epilog = "Exit status: 0 if all is well, 1 for bad values, 2 if the file cannot be read."


def run(args: argparse.Namespace) -> int:
    verify(args.path)
    content = load(args.path, mmap=True)
    summary = _Summary()
    if isinstance(content, Dataset):
        for batch in content.batches():
            summary.add(batch)
    else:
        summary.add(content)

    _print("file", f"{args.path} ({type(content).__name__}, {_size(os.path.getsize(args.path))})")
    for rows in (_spec_rows(content.env_spec), summary.rows()):
        for label, value in rows:
            _print(label, value)
    return 1 if summary.n_findings else 0


class _Summary:
    """Totals over batches that are seen one at a time, so that a dataset need not fit in memory."""

    def __init__(self) -> None:
        self.n_findings = 0
        self._findings: list[str] = []
        self._trajectories = 0
        self._step_types = np.zeros(len(StepType), np.int64)
        self._columns: dict[tuple[str, str], int] = {}
        self._tracker = EpisodeTracker(1.0)
        self._returns: list[np.ndarray] = []
        self._lengths: list[np.ndarray] = []

    def add(self, batch: TrajectoryBatch | TimeStepBatch) -> None:
        self._step_types += [np.count_nonzero(batch.step_types == kind) for kind in StepType]
        for field, tree in batch._fields().items():
            for path, leaf in columns.leaves({} if tree is None else tree):
                dtype = "text" if leaf.dtype.kind == "U" else leaf.dtype.name
                key = columns.path_name(field, path), f"{dtype} {list(leaf.shape[1:]) or ''}"
                self._columns[key] = self._columns.get(key, 0) + leaf.nbytes
        if isinstance(batch, TimeStepBatch):
            for finding in _as_trajectories(batch).check():
                field = finding.field.replace("last_observations", "next_observations", 1)
                self._note(f"{field} is {finding.problem} at step {finding.trajectory}")
            return
        for finding in batch.check():
            self._note(finding._replace(trajectory=finding.trajectory + self._trajectories))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the steps outside whole episodes are reported below
            episodes = self._tracker.update(_with_provenance(batch, self._trajectories))
        self._returns.append(episodes.returns)
        self._lengths.append(episodes.lengths)
        self._trajectories += len(batch)

    def rows(self) -> Rows:
        steps = self._step_types.sum()
        terminal, timeout = self._step_types[[StepType.TERMINAL, StepType.TIMEOUT]]
        endings = f"{terminal} terminal, {timeout} timeout"
        if self._trajectories:
            unfinished = self._trajectories - terminal - timeout
            yield "steps", steps
            yield "trajectories", f"{self._trajectories} ({endings}, {unfinished} unfinished)"
            yield from self._episode_rows(steps)
        else:
            yield "steps", f"{steps} ({endings})"
        width = max((len(name) for name, _ in self._columns), default=0)
        for index, ((name, layout), nbytes) in enumerate(self._columns.items()):
            size = "" if layout.startswith("object") else _size(nbytes)
            yield "" if index else "columns", f"{name:<{min(width, 40)}}  {layout:<20} {size:>9}"
        yield "check", f"{self.n_findings} found" if self.n_findings else "no bad values"
        yield from (("", finding) for finding in self._findings)
        if self.n_findings > _FINDINGS_SHOWN:
            yield "", f"and {self.n_findings - _FINDINGS_SHOWN} more"

    def _episode_rows(self, steps: int) -> Rows:
        returns, lengths = np.concatenate(self._returns), np.concatenate(self._lengths)
        outside = steps - lengths.sum()
        note = f" ({outside} steps are in partial ones, and not counted)" if outside else ""
        yield "whole episodes", f"{len(lengths)}{note}"
        if len(lengths):
            for index in np.ndindex(returns.shape[1:]):
                yield columns.path_name("return", index), _statistics(returns.T[index])
            yield "length", _statistics(lengths)

    def _note(self, finding: object) -> None:
        self.n_findings += 1
        if self.n_findings <= _FINDINGS_SHOWN:
            self._findings.append(str(finding))


def _as_trajectories(steps: TimeStepBatch) -> TrajectoryBatch:
    """Each step as a trajectory of its own, which gives it `check`."""
    fields = steps._fields()
    last = fields.pop("next_observations")
    lengths = np.ones(len(steps), np.int64)
    return TrajectoryBatch(steps.env_spec, last_observations=last, lengths=lengths, **fields)


def _with_provenance(batch: TrajectoryBatch, first: int) -> TrajectoryBatch:
    """Where there is none, each trajectory is of an episode of its own."""
    if batch.provenance is not None:
        return batch
    unknown = np.full(len(batch), -1)
    return batch.replace(
        provenance={
            "episode_id": unknown - first - np.arange(len(batch)),
            "start_step": starts_mid_episode(batch).astype(np.int64),
            "lane": unknown,
            "policy_version": unknown,
        }
    )


def _spec_rows(env_spec: EnvSpec | None) -> Rows:
    if env_spec is not None:
        yield "observation space", " ".join(str(env_spec.observation_space).split())
        yield "action space", " ".join(str(env_spec.action_space).split())
        yield "episode limit", env_spec.max_episode_length or "none"


def _statistics(values: np.ndarray) -> str:
    with np.errstate(all="ignore"):
        figures = {
            "mean": np.mean,
            "std": np.std,
            "min": np.min,
            "median": np.median,
            "max": np.max,
        }
        return "  ".join(f"{name} {compute(values):.6g}" for name, compute in figures.items())  # type: ignore[operator]


def _size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def _print(label: str, value: Any) -> None:
    """Text from a file must not move the cursor, nor fail in a terminal that lacks its script."""
    text = str(value)
    if len(text) > _LONGEST_VALUE:
        text = f"{text[: _LONGEST_VALUE // 2]} ... {text[-_LONGEST_VALUE // 2 :]}"
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    print(f"{label:<18} {text.encode(encoding, 'backslashreplace').decode(encoding)}".rstrip())
