"""`trajkit inspect`: what a file holds, and whether anything in it is wrong."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trajkit._view.table import Tally
from trajkit.cli import _sources
from trajkit.data import EnvSpec, StepType, TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import Columns, columns
from trajkit.io import Dataset, load
from trajkit.io._shared import AS_IN_FILE, has_arrays, map_buffer_state, verify
from trajkit.performance import EpisodeStatistics
from trajkit.performance._shared import games_of, with_unplayed

if TYPE_CHECKING:
    from trajkit.replay import ReplayBuffer

_BLOCK = 4096
_FIGURES = ("mean", "std", "min", "median", "max")
_FINDINGS_SHOWN = 20
_LONGEST_VALUE = 400

Rows = Iterator[tuple[str, object]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a trajkit file, or what trajkit convert takes")
    _sources.add_arguments(parser)
    parser.epilog = "Exit status: 0 if all is well, 1 for bad values, 2 if the file cannot be read."


def run(args: argparse.Namespace) -> int:
    if os.path.isdir(args.path) or has_arrays(args.path):
        return _describe_source(args)
    _sources.refuse_other_options(args, "a trajkit file")
    verify(args.path)
    try:
        content = load(args.path, mmap=True)
    except MemoryError as error:  # a replay buffer from a larger machine
        raise ValueError(f"Cannot open {args.path}: {error}") from None
    size = _size(os.path.getsize(args.path))
    if not isinstance(content, Mapping):
        _print("file", f"{args.path} ({type(content).__name__}, {size})")
        return _describe(content, args.path, _Summary())
    _print("file", f"{args.path} (batches by agent, {size})")
    statuses, unplayed = [0], with_unplayed({}, content, 1)
    for agent in dict.fromkeys([*content, *unplayed]):
        print()
        _print("agent", agent)
        summary = _Summary(unplayed.get(agent))
        if agent in content:
            statuses.append(_describe(content[agent], args.path, summary))
        else:
            for label, value in summary.episode_rows():
                _print(label, value)
    return max(statuses)


def _describe_source(args: argparse.Namespace) -> int:
    """Describe what converting would give."""
    layout, data, doubts = _sources.open_source(args.path, args, tempfile.gettempdir(), AS_IN_FILE)
    summary = _Summary()
    for batch in [data] if isinstance(data, TrajectoryBatch) else _sources.with_progress(data):
        summary.add_trajectories(batch)
        env_spec = batch.env_spec
        del batch
    _print("file", f"{args.path} ({layout})")
    for label, value in (*_spec_rows(env_spec), *summary.rows()):
        _print(label, value)
    for doubt in doubts:
        _print("doubtful", doubt)
    return 1 if summary.n_findings else 0


def _describe(
    content: "TrajectoryBatch | TimeStepBatch | ReplayBuffer | Dataset",
    path: str,
    summary: "_Summary",
) -> int:
    """Print what there is to say of one agent's data, and return the exit status."""
    rows: list[tuple[str, object]] = []
    if isinstance(content, Dataset):
        for batch in content.batches():
            summary.add_trajectories(batch)
    elif isinstance(content, TrajectoryBatch):
        summary.add_trajectories(content)
    elif isinstance(content, TimeStepBatch):
        summary.add_columns(content._fields())
        summary.add_steps(content)
    else:
        state = map_buffer_state(path)
        options = "  ".join(f"{name} {value}" for name, value in state["options"].items())
        rows += [("options", options), ("steps ever added", state["total_steps"])]
        if len(content):
            summary.add_columns({"observations": state["observations"], **state["steps"]})
            for steps in _buffer_steps(content.env_spec, state):
                summary.add_steps(steps)

    for label, value in (*rows, *_spec_rows(content.env_spec), *summary.rows()):
        _print(label, value)
    return 1 if summary.n_findings else 0


class _Summary:
    """Totals over batches that are seen one at a time, so that a dataset need not fit in memory."""

    def __init__(self, unplayed: EpisodeStatistics | None = None) -> None:
        self.n_findings = 0
        self._findings: list[str] = []
        self._step_types = np.zeros(len(StepType), np.int64)
        self._columns: dict[tuple[str, str], int] = {}
        self._tally = Tally()
        self._games: set[tuple[int, int]] = set()
        self._n_unknown = 0
        self._rewards: list[np.ndarray] = []  # of steps that are in no trajectory
        self._unplayed = unplayed

    def add_columns(self, fields: Mapping[str, Columns | None]) -> None:
        for field, tree in fields.items():
            for path, leaf in columns.leaves({} if tree is None else tree):
                dtype = "text" if leaf.dtype.kind == "U" else leaf.dtype.name
                key = columns.path_name(field, path), f"{dtype} {list(leaf.shape[1:]) or ''}"
                self._columns[key] = self._columns.get(key, 0) + leaf.nbytes

    def add_steps(self, steps: TimeStepBatch) -> None:
        first = self._step_types.sum()
        for finding in _as_trajectories(steps).check():
            field = finding.field.replace("last_observations", "next_observations", 1)
            self._note(f"{field} is {finding.problem} at step {first + finding.trajectory}")
        self._step_types += np.bincount(steps.step_types, minlength=len(StepType))
        self._rewards.append(steps.rewards.astype(np.float64))

    def add_trajectories(self, batch: TrajectoryBatch) -> None:
        self.add_columns(batch._fields())
        self._step_types += np.bincount(batch.step_types, minlength=len(StepType))
        first = self._tally.n_trajectories
        for finding in batch.check():
            self._note(finding._replace(trajectory=first + finding.trajectory))
        self._tally.add(batch, [])
        self._n_unknown += int(np.count_nonzero(~batch.last_observation_known))
        self._games.update(games_of(batch))

    def rows(self) -> Rows:
        steps = self._step_types.sum()
        terminal, timeout = self._step_types[[StepType.TERMINAL, StepType.TIMEOUT]]
        endings = f"{terminal} terminal, {timeout} timeout"
        if count := self._tally.n_trajectories:
            unfinished = count - terminal - timeout
            yield "steps", steps
            yield "trajectories", f"{count} ({endings}, {unfinished} unfinished)"
            if self._n_unknown:
                yield "", f"{self._n_unknown} lack their final observation"
            if self._games:
                yield "games", len(self._games)
            yield from self.episode_rows()
        else:
            yield "steps", f"{steps} ({endings})"
            if steps:
                yield from _statistics("reward", np.concatenate(self._rewards))
        width = max((len(name) for name, _ in self._columns), default=0)
        for index, ((name, layout), nbytes) in enumerate(self._columns.items()):
            size = "" if layout.startswith("object") else _size(nbytes)
            yield "" if index else "columns", f"{name:<{min(width, 40)}}  {layout:<20} {size:>9}"
        yield "check", f"{self.n_findings} found" if self.n_findings else "no bad values"
        yield from (("", finding) for finding in self._findings)
        if self.n_findings > _FINDINGS_SHOWN:
            yield "", f"and {self.n_findings - _FINDINGS_SHOWN} more"

    def episode_rows(self) -> Rows:
        parts = [] if self._unplayed is None else [(self._unplayed.returns, self._unplayed.lengths)]
        outside = 0
        if self._tally.n_trajectories:
            table = self._tally.table()
            is_whole = table.has_ending & table.is_known
            parts.append((table.returns[is_whole], table.lengths[is_whole]))
            outside = table.steps_here[~is_whole].sum()
        returns, lengths = map(np.concatenate, zip(*parts))
        note = f" (steps in partial ones, left out: {outside})" if outside else ""
        yield "whole episodes", f"{len(lengths)}{note}"
        if len(lengths):
            yield from _statistics("return", returns)
            yield from _statistics("length", lengths)

    def _note(self, finding: object) -> None:
        self.n_findings += 1
        if self.n_findings <= _FINDINGS_SHOWN:
            self._findings.append(str(finding))


def _buffer_steps(env_spec: EnvSpec, state: dict[str, Any]) -> Iterator[TimeStepBatch]:
    """A replay buffer's steps, oldest first, a block at a time."""
    for start in range(0, len(state["steps"]["rewards"]), _BLOCK):
        steps = columns.take(state["steps"], slice(start, start + _BLOCK))
        steps["observations"] = columns.take(state["observations"], steps["frames"][:, -2])
        steps["next_observations"] = columns.take(state["observations"], steps["frames"][:, -1])
        yield TimeStepBatch(env_spec, *[steps[name] for name in TimeStepBatch._FIELDS])


def _as_trajectories(steps: TimeStepBatch) -> TrajectoryBatch:
    """Each step as a trajectory of its own, which gives it `check`."""
    fields = steps._fields()
    last = fields.pop("next_observations")
    lengths = np.ones(len(steps), np.int64)
    return TrajectoryBatch(steps.env_spec, last_observations=last, lengths=lengths, **fields)


def _spec_rows(env_spec: EnvSpec | None) -> Rows:
    if env_spec is not None:
        yield "observation space", " ".join(str(env_spec.observation_space).split())
        yield "action space", " ".join(str(env_spec.action_space).split())
        yield "episode limit", env_spec.max_episode_length or "none"


def _statistics(label: str, values: np.ndarray) -> Rows:
    """A row, or one for each component of vectors."""
    for index in np.ndindex(values.shape[1:]):
        with np.errstate(all="ignore"):
            figures = [f"{name} {getattr(np, name)(values.T[index]):.6g}" for name in _FIGURES]
        yield columns.path_name(label, index), "  ".join(figures)


def _size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def _print(label: str, value: object) -> None:
    """Text from a file must not move the cursor, nor fail in a terminal that lacks its script."""
    text = str(value)
    if len(text) > _LONGEST_VALUE:
        text = f"{text[: _LONGEST_VALUE // 2]} ... {text[-_LONGEST_VALUE // 2 :]}"
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    print(f"{label:<18} {text.encode(encoding, 'backslashreplace').decode(encoding)}".rstrip())
