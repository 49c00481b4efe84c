"""The checkpoints of a job of several ranks. No rank ever waits for another.

A rank's save goes to `by-rank/NAME/rank-R.LAUNCH-COUNT.CHECKSUM` beside the path, and is then
linked to the path. LAUNCH rises with each start of the job, and COUNT counts the saves to that path
since, so the ranks' saves of one moment have the same numbers. Each rank keeps the save before,
too: after a kill between two ranks' saves, all load the last one that all have.
"""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trajkit._checkpoint.file import checksum_in, checksum_of, write_blocks
from trajkit._util import files
from trajkit._util.ranks import rank_and_size, start_of_job

_FOLDER = "by-rank"
_NAME = re.compile(r"rank-(\d+)\.(\d+)-(\d+)\.\w{8}")


class _Save(NamedTuple):
    launch: int
    number: int


_Saves = dict[_Save, Path]
_latest: dict[tuple[Path, int], _Save] = {}  # this process's, by path and rank
_loaded: dict[tuple[Path, int], _Save] = {}


def write_for_rank(given: files.Path, blocks: Sequence[memoryview]) -> None:
    """Write this rank's checkpoint. If several ranks give one path, the file there is rank 0's."""
    rank, size = rank_and_size()
    if size == 1:
        return write_blocks(given, blocks)
    path = Path(os.path.realpath(given))
    like = path if files.check_replaceable(given, path) else None
    own, everyones = _saves(path, rank), _saves_of_job(path, rank, size)
    before = _latest.get((path, rank))
    launch = before.launch if before else max(start_of_job(), max(own, default=(0,))[0] + 1)
    launch = max([launch, *(save.launch for saves in everyones for save in saves)])
    new = _Save(launch, before.number + 1 if before else 1)
    file = _folder(path) / f"rank-{rank}.{new.launch}-{new.number}.{checksum_of(blocks):08x}"
    write_blocks(file, blocks, like)
    _latest[path, rank] = new

    if not (rank and path.exists() and any(save.launch == launch for save in _saves(path, 0))):
        try:
            files.link_over(file, path)
        except OSError:  # a file system without hard links
            write_blocks(given, blocks)
    # Until the others have saved in this launch too, they can go back only to where it began.
    kept = {new, before, _loaded.get((path, rank)) if new.number <= 2 else None}
    for save in own.keys() - kept:
        own[save].unlink(missing_ok=True)
    _sweep(path.parent, rank)


def file_for_rank(given: files.Path) -> files.Path:
    """The file to load: this rank's part of the last save that all made, else the given one."""
    rank, size = rank_and_size()
    path = Path(os.path.realpath(given))
    if size == 1 or not (own := _saves(path, rank)) or not _is_from_job(path):
        return given
    if save := _latest.get((path, rank)):
        return own.get(save, given)
    everyones = _saves_of_job(path, rank, size)
    if not (save := max(set.intersection(*map(set, everyones)), default=None)):
        lasts = {max(saves).launch: saves[max(saves)].parent for saves in everyones if saves}
        if len(set(lasts.values())) > 1:
            raise ValueError(
                f"{given} and another rank's checkpoint are from different runs, or from different "
                "starts of one. To load each as it is, remove the by-rank folder beside it."
            )
        return given
    if save < max(own):
        warnings.warn(
            f"Not every rank made the last save to {given}, so all load an earlier one. To load "
            "that file as it is, remove the by-rank folder beside it.",
            RuntimeWarning,
            stacklevel=3,
        )
    _loaded[path, rank] = save
    return own[save]


def _folder(path: Path) -> Path:
    return path.parent / _FOLDER / path.name


def _saves(path: Path, rank: int) -> _Saves:
    found = ((_NAME.fullmatch(file.name), file) for file in _folder(path).glob(f"rank-{rank}.*"))
    return {_Save(int(name[2]), int(name[3])): file for name, file in found if name}


def _saves_of_job(path: Path, rank: int, size: int) -> list[_Saves]:
    """Each rank's: at this path, or at one that has its number in place of this rank's."""

    def paths_of(other: int) -> Iterator[Path]:
        yield path
        for number in reversed(list(re.finditer(r"\d+", text := str(path)))):
            if int(number[0]) == rank:
                for spelt in (str(other), str(other).zfill(len(number[0]))):
                    theirs = Path(text[: number.start()] + spelt + text[number.end() :])
                    if not _saves(theirs, rank):  # or it is another job's, such as another seed's
                        yield theirs

    return [
        next(filter(None, (_saves(each, other) for each in paths_of(other))), {})
        for other in range(size)
    ]


def _is_from_job(path: Path) -> bool:
    """False if the file was put there later in another way, as by copying a better one over it."""
    status, suffix = path.stat(), f".{checksum_in(path):08x}"
    saves, linked = list(_folder(path).glob("rank-*")), []
    for file in saves:
        with contextlib.suppress(FileNotFoundError):  # a quicker rank is saving already
            if os.path.samestat(status, file.stat()):  # so `cp` to the path overwrites it too
                linked.append(file)
    is_saved = any(file.suffix == suffix for file in linked or saves)
    return is_saved or not os.path.samestat(status, path.stat())


def _sweep(directory: Path, rank: int) -> None:
    """Remove this rank's saves of the checkpoints that have been deleted."""
    for folder in (directory / _FOLDER).iterdir():
        if not (path := directory / folder.name).exists() and (saves := _saves(path, rank)):
            for file in saves.values():
                file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # other ranks' are still in it
                folder.rmdir()
