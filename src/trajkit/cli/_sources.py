"""Other libraries' datasets, with the options that `convert`, `inspect` and `view` share."""

import argparse
import functools
import itertools
import re
from collections.abc import Iterator

from tqdm import tqdm

from trajkit._util.arguments import check_limit
from trajkit.data import TrajectoryBatch
from trajkit.io._shared import (
    ENDINGS,
    LAYOUTS,
    Demonstrations,
    demonstrations_at,
    open_lerobot,
    open_robomimic,
    read_flat,
)

_OPTIONS = {
    "lerobot": ("episodes", "cameras", "image_size", "ending"),
    "robomimic": ("episodes", "cameras", "image_size", "ending", "split", "keys"),
    "flat arrays": ("max_episode_length",),
}


def add_arguments(parser: argparse.ArgumentParser, *, with_episodes: bool = True) -> None:
    add = parser.add_argument
    add("--layout", choices=[*LAYOUTS, "lerobot", "robomimic"], help="if the file does not show it")
    add(
        "--max-episode-length",
        type=int,
        metavar="N",
        help="the env's limit. It places the timeouts of flat arrays that show none",
    )
    add = parser.add_argument_group("LeRobot and robomimic").add_argument
    if with_episodes:
        add("--episodes", nargs="+", type=span, metavar="N", help="as in 0:50 72")
    add("--cameras", nargs="*", metavar="NAME", help="those to read")
    add("--image-size", nargs="+", metavar="N", help="the height and width to resize frames to")
    add("--ending", choices=list(ENDINGS), help="that of every episode")
    add("--split", metavar="NAME", help="robomimic's list of demos in mask/, such as train")
    add("--keys", nargs="+", metavar="NAME", help="robomimic's observations to read")


def open_source(
    path: str, args: argparse.Namespace, scratch: str, ending: str | None = None
) -> tuple[str, Demonstrations | TrajectoryBatch, list[str]]:
    """The layout, the data and any doubts. Large flat arrays are kept in files in `scratch`.

    `ending` stands for that option if it is not given.
    """
    layout, opener = find_opener(path, args, ending)
    if layout is None or opener is None:
        return read_flat(path, layout, check_limit(args.max_episode_length), scratch)
    try:
        return layout, opener(episodes=numbers(args.episodes)), []
    except IndexError as error:  # no such episode
        raise ValueError(error) from None


def find_opener(
    path: str, args: argparse.Namespace, ending: str | None
) -> tuple[str | None, functools.partial[Demonstrations] | None]:
    """The layout, if it is known yet, and for LeRobot or robomimic the reader with its options."""
    layout = args.layout or demonstrations_at(path)
    refuse_other_options(args, layout if layout in _OPTIONS else "flat arrays")
    if layout not in _OPTIONS:
        return layout, None
    opener = functools.partial(
        open_lerobot if layout == "lerobot" else open_robomimic,
        path,
        cameras=_names(args.cameras),
        image_size=_size(args.image_size),
        ending=args.ending or ending,
    )
    if layout == "robomimic":
        opener = functools.partial(opener, split=args.split, keys=_names(args.keys))
    return layout, opener


def with_progress(episodes: Demonstrations) -> Iterator[TrajectoryBatch]:
    """One at a time, with a bar if there is a terminal."""
    with tqdm(total=sum(episodes.lengths), unit="step", leave=False, disable=None) as bar:
        for episode in episodes:
            steps = episode.n_steps
            yield episode
            del episode
            bar.update(steps)


def refuse_other_options(args: argparse.Namespace, kind: str) -> None:
    def flag(name: str) -> str:
        return f"--{name.replace('_', '-')}"

    if args.layout and kind not in _OPTIONS:
        raise ValueError(f"--layout does not apply to {kind}")
    for name in dict.fromkeys(name for names in _OPTIONS.values() for name in names):
        if getattr(args, name) is not None and name not in _OPTIONS.get(kind, ()):
            own = ", ".join(map(flag, _OPTIONS.get(kind, ())))
            advice = own and f", whose options are {own}"
            raise ValueError(f"{flag(name)} does not apply to {kind}{advice}")


def numbers(spans: list[range] | None) -> Iterator[int] | None:
    return None if spans is None else itertools.chain(*spans)


def span(text: str) -> range:
    if not re.fullmatch(r"((-?\d+)?:)?-?\d+", text):
        raise argparse.ArgumentTypeError(f"expected N or START:STOP, as in 0:50, but got {text!r}")
    start, colon, stop = text.partition(":")
    return range(int(start or 0), int(stop)) if colon else range(int(text), int(text) + 1)


def _names(words: list[str] | None) -> list[str] | None:
    return words and [name for word in words for name in word.split(",")]


def _size(words: list[str] | None) -> tuple[int, int] | None:
    if words is None:
        return None
    if not (found := re.fullmatch(r"([1-9]\d*)(?:[ x,]([1-9]\d*))?", " ".join(words))):
        raise ValueError(f"--image-size takes a height and a width, as in 96 128, not {words}")
    return int(found[1]), int(found[2] or found[1])
