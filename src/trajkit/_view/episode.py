"""One episode in full, or as much of it as fits: charts, cameras, texts and a transcript."""

import base64
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np

from trajkit._view.choice import spread
from trajkit._view.frames import Camera, camera, is_picture
from trajkit._view.texts import as_text, clipped, fitted, size_of
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import TERMINAL, Places, columns, logged, masked_leaves
from trajkit.returns import discounted_returns

Decode: TypeAlias = Callable[[list[int]], str]

_MOST_VALUES = 64  # in a step of an array that is drawn
_LINES_A_CHART = 8
_MOST_LINES, _MOST_CAMERAS, _MOST_TEXTS, _MOST_FACTS, _MOST_FINDINGS = 256, 8, 16, 32, 20
_MOST_POINTS = 2000
_LONGEST_NAME, _LONGEST_FACT = 80, 300
_FIELDS = ("rewards", "actions", "observations", "env_infos", "agent_infos")
_TOKEN_KEYS = ("context", "tokens")


class Column(NamedTuple):
    """An array with a row for each step. `present` is False where an info is absent."""

    name: str
    values: np.ndarray
    present: np.ndarray | None = None
    final: np.ndarray | None = None
    labels: list[str] | None = None


class Chart(NamedTuple):
    """`data` is base64 of `[3 or 1, lines, points]`: the values, and if thinned their extremes."""

    name: str
    field: str
    labels: list[str]
    data: str
    is_double: bool
    has_gaps: bool


class Turn(NamedTuple):
    context: str
    reply: str
    reward: str
    was_cut: bool


@dataclasses.dataclass
class Detail:
    """What the page has of one episode.

    Attributes:
        first_step: The number in the episode of the first step here, from which all others count.
        length: The steps here.
        steps: Those at which the slider stops. `length` stands for the final observation.
        findings: Each as its field, its step and a sentence.
        texts: For each name, a text for each of `steps` but the final one; likewise `turns`.
        last_words: The final observation of a transcript.
    """

    first_step: int
    length: int
    steps: list[int] = dataclasses.field(default_factory=list)
    facts: dict[str, str] = dataclasses.field(default_factory=dict)
    findings: list[tuple[str, int, str]] = dataclasses.field(default_factory=list)
    cameras: list[Camera] = dataclasses.field(default_factory=list)
    charts: list[Chart] = dataclasses.field(default_factory=list)
    texts: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    turns: list[Turn] = dataclasses.field(default_factory=list)
    last_words: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


def describe(episode: TrajectoryBatch, room: int, discount: float, decode: Decode | None) -> Detail:
    """A batch of one trajectory, in about `room` bytes."""
    length = episode.n_steps
    detail = Detail(max(0, int(Places.of(episode.provenance, 1).start_step[0])), length)
    _add_facts(detail, episode, room // 20)
    _add_findings(detail, episode)
    spoken = _spoken(episode, decode)
    pictures, curves, texts = _sort_columns(detail, episode, discount, spoken, room)

    # Half of the room is for numbers and text, which may leave more for the frames.
    n_lines = sum(math.prod(each.values.shape[1:]) for each in curves)
    step_bytes = 11 * n_lines + 100 * len(texts) + (500 if spoken else 0) + 8
    is_thinned = length > max(2, min(_MOST_POINTS, room // 2 // step_bytes))
    most = min(_MOST_POINTS, room // 2 // (step_bytes + 22 * n_lines)) if is_thinned else length
    marked = [step for _, step, _ in detail.findings if step < length][: most // 4]
    steps = np.union1d(spread(length, max(2, most)), np.array(marked, np.int64))
    if is_thinned:
        detail.notes.append(
            f"Thinned to {len(steps):,} of {length:,} steps. Bands show the extremes between them."
        )
    detail.charts = [chart for each in curves for chart in _charts(each, steps, is_thinned)]
    room -= size_of(detail.charts) + size_of([detail.facts, detail.findings, steps.tolist()])
    for each in texts:
        share = room // (4 if pictures or spoken else 1) // len(texts)
        detail.texts[each.name] = fitted([_cell(each, step) for step in steps.tolist()], share)
    room -= size_of(detail.texts)
    if spoken:
        _add_transcript(detail, episode, spoken, steps, decode, room // (2 if pictures else 1))
        room -= size_of(detail.turns)
    if any(each.final is not None for each in pictures):
        steps = np.append(steps, length)
    detail.steps = steps.tolist()
    for each in pictures:
        detail.cameras.append(
            camera(each.name, each.values, each.final, steps, room // len(pictures))
        )
    return detail


def _add_facts(detail: Detail, episode: TrajectoryBatch, room: int) -> None:
    facts = [
        (_name(".".join(map(as_text, path))), clipped(as_text(leaf[0]), _LONGEST_FACT))
        for field in ("episode_infos", "provenance")
        for path, leaf, present in masked_leaves(episode, field)
        if (present is None or present[0]) and (field != "provenance" or path == ("lane",))
    ]
    shown = facts[:_MOST_FACTS]
    detail.facts = dict(zip((name for name, _ in shown), fitted([own for _, own in shown], room)))
    if len(facts) > len(shown):
        detail.notes.append(f"{len(facts) - len(shown):,} episode infos are left out.")


def _add_findings(detail: Detail, episode: TrajectoryBatch) -> None:
    found = episode.check()
    for field, problem, _, step, count in found[:_MOST_FINDINGS]:
        more = f" and {count - 1:,} later steps" if count > 1 else ""
        sentence = f"{_name(field)} is {problem} at step {detail.first_step + step}{more}"
        detail.findings.append((_name(field.removeprefix("last_")), step, sentence))
    if len(found) > _MOST_FINDINGS:
        detail.notes.append(f"{len(found) - _MOST_FINDINGS:,} more bad values are not marked.")


def _sort_columns(
    detail: Detail, episode: TrajectoryBatch, discount: float, spoken: list[Column], room: int
) -> tuple[list[Column], list[Column], list[Column]]:
    """The pictures, the curves and the texts. What is none of them, or too much, is noted."""
    pictures: list[Column] = []
    curves: list[Column] = []
    texts: list[Column] = []
    left_out, n_lines = [], 0
    for column in _columns(detail, episode, discount):
        if column.name in [each.name for each in spoken]:
            continue
        column = _with_numbers(column)
        size, kind = math.prod(column.values.shape[1:]), column.values.dtype.kind
        if is_picture(column.values):
            target, fits = pictures, len(pictures) < min(_MOST_CAMERAS, 1 + room // 100_000)
        elif kind in "biuf":
            most = min(_MOST_LINES, room // 1000)
            target, fits = curves, 0 < size <= _MOST_VALUES and n_lines + size <= most
            n_lines += size * fits
        else:
            target, fits = texts, len(texts) < _MOST_TEXTS
        if fits:
            target.append(column)
        else:
            left_out.append(f"{column.name} {list(column.values.shape[1:])}")
    if left_out:
        detail.notes.append(f"Too large or too many to draw: {clipped(', '.join(left_out), 1000)}.")
    return pictures, curves, texts


def _columns(detail: Detail, episode: TrajectoryBatch, discount: float) -> Iterator[Column]:
    finals = dict(columns.leaves(episode.last_observations))
    compared = _value_and_return(detail, episode, discount)
    for field in _FIELDS:
        for path, leaf, present in masked_leaves(episode, field):
            name, final = _name(columns.path_name(field, path)), None
            if field == "observations":
                shape = episode.env_spec.observation_space.shape
                if not path and shape and leaf.shape[1:] == (math.prod(shape),):  # the flat form
                    leaf = leaf.reshape(-1, *shape)
                if episode.last_observation_known[0]:
                    final = finals[path].reshape(1, *leaf.shape[1:])[0]
            if not (compared and name == compared[0].name):
                yield Column(name, leaf, present, final)
        if field == "rewards":
            yield from compared


def _value_and_return(detail: Detail, episode: TrajectoryBatch, discount: float) -> list[Column]:
    """For each component of the rewards, the value beside the return from each step on."""
    values = logged.numbers_in(episode.agent_infos, "value")
    if values is None or values.size != episode.rewards.size:
        return []
    values = values.reshape(episode.rewards.shape)

    def returns(rewards: np.ndarray, last: float) -> np.ndarray:
        lasts = np.full((1, *rewards.shape[1:]), last)
        return discounted_returns(
            episode, discount, lasts, rewards=rewards, allow_missing_final=True
        )

    earned = returns(episode.rewards.astype(np.float64), 0.0)
    lines = {"value": values, "real return": earned}
    note = f"The real return is discounted by {discount:g}, and is of the rewards as recorded."
    if episode.step_types[-1] == TERMINAL:
        note += " The episode terminated, so nothing is added at its end."
    else:
        last = logged.numbers_in(episode.last_agent_infos, "value")
        stand_in = "the value of its final observation"
        is_recorded = last is not None and last.size == values[0].size and not np.isnan(last).any()
        if last is None or not (is_recorded and episode.last_observation_known[0]):
            last, stand_in = values[-1], "its last step's value, as the final one was not recorded"
        weights = returns(np.zeros(values.shape), 1.0)
        with np.errstate(invalid="ignore"):
            tail = np.where(weights > 0, weights * last.reshape(values.shape[1:]), 0)
        lines = {"value": values, "return, bootstrapped": earned + tail, "rewards alone": earned}
        how = "timed out" if episode.timeouts[-1] else "is unfinished"
        note += f" The episode {how}, so what would have followed is taken from {stand_in}."
    detail.notes.append(note)
    stacked = np.stack(list(lines.values()), -1).reshape(len(values), -1, len(lines))
    suffixes = [""] if values.ndim == 1 else [f" {index}" for index in range(stacked.shape[1])]
    return [
        Column("agent_infos['value']", stacked[:, index], labels=[key + suffix for key in lines])
        for index, suffix in enumerate(suffixes)
    ]


def _with_numbers(column: Column) -> Column:
    """Objects that are all numbers or None, as floats."""
    cells = column.values
    if cells.dtype != object or cells.ndim > 1:
        return column
    is_given = logged.is_given(cells)
    if not all(isinstance(cell, numbers.Real | np.bool_) for cell in cells[is_given]):
        return column
    try:
        values = cells.astype(np.float64)
    except OverflowError:
        return column
    present = is_given if column.present is None else is_given & column.present
    return column._replace(values=values, present=present)


def _charts(column: Column, steps: np.ndarray, is_thinned: bool) -> Iterator[Chart]:
    shape = column.values.shape[1:]
    lines = column.values.reshape(len(column.values), -1).astype(np.float64)
    has_gaps = column.present is not None and not column.present.all()
    if column.present is not None:
        lines[~column.present] = np.nan
    extremes = [each.reduceat(lines, steps) for each in (np.fmin, np.fmax) if is_thinned]
    data = np.stack([lines[steps], *extremes]).transpose(0, 2, 1)
    labels = column.labels or [str(list(index) or "") for index in np.ndindex(shape)]
    size = math.ceil(len(labels) / math.ceil(len(labels) / _LINES_A_CHART))
    for start in range(0, len(labels), size):
        own = slice(start, start + size)
        with np.errstate(over="ignore"):
            is_double = not np.array_equal(data[:, own].astype("<f4"), data[:, own], equal_nan=True)
        encoded = base64.b64encode(data[:, own].astype("<f8" if is_double else "<f4").tobytes())
        name = "value against return" if column.labels else column.name
        yield Chart(name, column.name, labels[own], encoded.decode(), is_double, has_gaps)


def _spoken(episode: TrajectoryBatch, decode: Decode | None) -> list[Column]:
    """The columns of a transcript: its context, its replies, and those that they stand for."""
    tokens, words = (
        [Column(name, leaf) for name, leaf in fields.items() if _holds(leaf, kind)]
        for kind, fields in (
            (np.ndarray, {f"agent_infos[{k!r}]": episode.agent_infos.get(k) for k in _TOKEN_KEYS}),
            (str, {"observations": episode.observations, "actions": episode.actions}),
        )
    )
    pairs = [pair for pair in ((tokens, words) if decode else (words, tokens)) if len(pair) == 2]
    return list(itertools.chain(*pairs))


def _holds(leaf: object, kind: type) -> TypeGuard[np.ndarray]:
    is_flat = isinstance(leaf, np.ndarray) and leaf.ndim == 1
    return is_flat and all(isinstance(cell, kind) for cell in np.asarray(leaf))


def _add_transcript(
    detail: Detail,
    episode: TrajectoryBatch,
    spoken: list[Column],
    steps: np.ndarray,
    decode: Decode | None,
    room: int,
) -> None:
    def words(cell: str | np.ndarray) -> str:
        if isinstance(cell, str):
            return str(cell)
        return as_text(decode(cell.tolist())) if decode else " ".join(map(str, cell.tolist()))

    said = [words(column.values[step]) for step in steps for column in spoken[:2]]
    has_last = _holds(episode.last_observations, str) and episode.last_observation_known[0]
    last = [as_text(np.asarray(episode.last_observations)[0])] if has_last else []
    said = fitted(said + last, room - 250 * len(steps))
    reasons = episode.agent_infos.get("finish_reason")
    for index, step in enumerate(steps.tolist()):
        was_cut = isinstance(reasons, np.ndarray) and as_text(reasons[step]) == "length"
        context, reply = said[2 * index : 2 * index + 2]
        detail.turns.append(Turn(context, reply, as_text(episode.rewards[step]), was_cut))
    detail.last_words = said[-1] if has_last else None
    if not decode and spoken[0].name != "observations":
        detail.notes.append("The transcript is token ids. For text, give decode=tokenizer.decode.")


def _cell(column: Column, step: int) -> str:
    is_absent = column.present is not None and not column.present[step]
    return "(absent)" if is_absent else as_text(column.values[step])


def _name(name: str) -> str:
    return clipped(name, _LONGEST_NAME)
