"""Filling in the template, and writing the file."""

import base64
import dataclasses
import hashlib
import html
import importlib.resources
import os
import pathlib
from collections.abc import Hashable, Sequence

import jinja2
import numpy as np

from trajkit._util.arguments import check_fraction
from trajkit._util.files import Path, atomic_write, check_replaceable
from trajkit._view import choice
from trajkit._view.episode import Decode, Detail, describe
from trajkit._view.rows import Rows, rows_of
from trajkit._view.sources import Source, Sources
from trajkit._view.table import Table, Tally
from trajkit._view.texts import as_text, clipped

_SIGNATURE = b"<!DOCTYPE html><!-- trajkit view -->"
_TABLE_BYTES, _DETAIL_BYTES = 7_000_000, 11_000_000


@dataclasses.dataclass(frozen=True, repr=False)
class Page:
    """A page that was written. In a notebook it is shown in a frame that cannot reach the rest."""

    path: pathlib.Path
    html: str

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Page({str(self.path)!r})"

    def _repr_html_(self) -> str:
        return (
            '<iframe title="Episodes" sandbox="allow-scripts" style="width: 100%; height: 800px; '
            f'border: 0" srcdoc="{html.escape(self.html)}"></iframe>'
        )


def check_destination(path: Path) -> None:
    """Refuse to replace anything but an earlier page, or an empty file."""
    if check_replaceable(path, os.path.realpath(path)):
        with open(path, "rb") as file:
            if file.read(len(_SIGNATURE)) not in (_SIGNATURE, b""):
                raise FileExistsError(
                    f"{os.fspath(path)} is there already, and is not a page of episodes. Give "
                    "another name for the page, or delete that file."
                )


def write_page(
    sources: Sources,
    path: Path,
    episodes: list[int] | None,
    discount: float,
    decode: Decode | None = None,
    *,
    worst: int | None = None,
    best: int | None = None,
) -> Page:
    """With `episodes` in full, and so many of the `worst` and `best`; or else the default ones."""
    discount = check_fraction("discount", discount)
    scanned = {agent: _scan(source) for agent, source in sources.by_agent.items()}
    tables = {agent: table for agent, table in scanned.items() if table is not None}
    if not tables:
        raise ValueError(f"There are no episodes in {sources.title or 'the source'}")
    agents, listed = list(tables), list(tables.values())
    parts = [sources.by_agent[agent] for agent in agents]
    numbers = [np.array(each.numbers or range(len(own))) for each, own in zip(parts, listed)]
    shown = {} if episodes is None else choice.by_number(numbers, episodes)
    if episodes is None or worst is not None or best is not None:
        shown = choice.by_return(listed, worst, best) | shown
    choice.check_fits(len(shown))

    details = []
    for agent, row in shown:
        episode = parts[agent].read(listed[agent].trajectories(row)).join_fragments()
        details.append(describe(episode, _DETAIL_BYTES // max(len(shown), 3), discount, decode))
        del episode
    rows = rows_of(agents, listed, numbers, shown, _TABLE_BYTES)
    text = _render(sources.title, rows, details, _notes(parts, listed, rows, shown), agents, shown)
    data = text.encode(errors="backslashreplace")
    check_destination(path)
    with atomic_write(path) as file:
        file.write(data)
    return Page(pathlib.Path(path), data.decode())


def _scan(source: Source) -> Table | None:
    tally = Tally()
    for batch in source.batches:
        tally.add(batch, [each.trajectory for each in batch.check()] if source.is_checked else [])
        del batch
    return tally.table() if tally.n_trajectories else None


def _notes(
    sources: Sequence[Source], tables: Sequence[Table], rows: Rows, shown: choice.Choice
) -> list[str]:
    count, steps = sum(map(len, tables)), sum(int(each.steps_here.sum()) for each in tables)
    summary = f"{count:,} episode{'s' * (count > 1)}, {steps:,} step{'s' * (steps > 1)}. "
    if len(shown) == count:
        summary += "All are shown in full."
    else:
        summary += (
            f"Shown in full: {len(shown):,}. Only in the table, in grey: {count - len(shown):,}. "
            "To see one of those, give its number as episodes= or --episodes."
        )
    n_partial = sum(int((~(each.has_start & each.has_ending)).sum()) for each in tables)
    n_bad = sum(np.count_nonzero(each.n_findings) for each in tables)
    notes = {
        summary: True,
        f"Partial, with no start or no ending here: {n_partial:,}. A return is the whole "
        "episode's, or blank where that is unknown.": n_partial,
        f"Episodes with NaN, infinite or out-of-bounds values: {n_bad:,}.": n_bad,
        "The data is large, so only the episodes shown in full were checked for bad values.": any(
            not each.is_checked for each in sources
        ),
        "Vector returns are ranked by their sum.": any(each.returns.ndim > 1 for each in tables),
        f"The table is thinned to {rows.count:,} rows.": rows.count < count,
    }
    own = list(dict.fromkeys(clipped(note, 500) for each in sources for note in each.notes))
    return [note for note, applies in notes.items() if applies] + own


def _render(
    title: str,
    rows: Rows,
    details: list[Detail],
    notes: list[str],
    agents: list[Hashable],
    shown: choice.Choice,
) -> str:
    files = importlib.resources.files("trajkit._view")
    template, style, script = (
        files.joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    names = ["" if agent is None else clipped(as_text(agent), 40) for agent in agents]
    return environment.from_string(template).render(
        title=title or "Episodes",
        notes=notes,
        rows=rows,
        episodes=[
            {"agent": names[agent], "why": why, "row": row, "detail": detail, "cells": rows.at(row)}
            for ((agent, _), why), row, detail in zip(shown.items(), rows.shown, details)
        ],
        style=style,
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
