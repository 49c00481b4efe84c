"""`trajkit view`: a page that shows a file's episodes."""

import argparse
import os

from trajkit._util.arguments import check_count, check_limit
from trajkit._view import sources
from trajkit._view.choice import check_numbers
from trajkit._view.page import check_destination, write_page
from trajkit.cli import _sources
from trajkit.io._shared import AS_IN_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="FILE", help="what trajkit inspect takes, or a Minari folder or id")
    add("-o", "--output", metavar="PAGE", help="default: FILE's name with .html, in this folder")
    add("--worst", type=int, metavar="N", help="show in full the N episodes of lowest return")
    add("--best", type=int, metavar="N", help="and the N of highest")
    add("--episodes", nargs="+", type=_sources.span, metavar="N", help="and these, as in 0:5 72")
    add("--discount", type=float, default=0.99, help="for the real return (default: 0.99)")
    _sources.add_arguments(parser, with_episodes=False)
    parser.epilog = "By default, a few of the worst, median and best episodes are shown in full."


def run(args: argparse.Namespace) -> int:
    for name in ("worst", "best"):
        if getattr(args, name) is not None:
            check_count(f"--{name}", getattr(args, name), 0)
    title = sources.title_of(args.path)
    output = args.output or f"{os.path.splitext(title)[0]}.html"
    check_destination(output)
    episodes, args.episodes = check_numbers(_sources.numbers(args.episodes)), None
    if sources.is_foreign(args.path):
        found = sources.Sources(title, {None: _foreign(args, episodes)})
    else:
        _sources.refuse_other_options(args, "this file")
        found = sources.open_sources(args.path, episodes)
    write_page(found, output, episodes, args.discount, worst=args.worst, best=args.best)
    print(f"Wrote {output}")
    return 0


def _foreign(args: argparse.Namespace, episodes: list[int] | None) -> sources.Source:
    layout, opener = _sources.find_opener(args.path, args, AS_IN_FILE)
    if opener is None:
        return sources.of_flat_arrays(args.path, layout, check_limit(args.max_episode_length))
    return sources.of_demonstrations(opener, episodes)
