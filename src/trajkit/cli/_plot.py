"""`trajkit plot`: learning curves from logs."""

import argparse
import glob
import os
import sys
import warnings
from pathlib import Path

from trajkit._util.files import atomic_write
from trajkit.performance._shared import (
    BANDS,
    LOG_NAME,
    STATISTICS,
    Run,
    as_csv,
    as_markdown,
    draw,
    final_scores,
    logs_at,
    read_run,
    split_seeds,
)

_TABLES = {".csv": as_csv, ".md": as_markdown}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help=f"a CSV or JSON-lines file, or a directory with {LOG_NAME} in or below it. Logs are "
        "seeds of one curve; write LABEL=LOG for a curve for each label",
    )
    parser.add_argument(
        "--y",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column, or its name after the task for a panel a task; may be repeated "
        "(default: AverageReturn)",
    )
    parser.add_argument(
        "--x", metavar="COLUMN", help="default: TotalEnvSteps, else Iteration, else step, else Row"
    )
    parser.add_argument(
        "--smooth", type=int, default=1, metavar="N", help="average each run's last N points"
    )
    parser.add_argument(
        "--stat",
        choices=list(STATISTICS),
        default="mean",
        help="over seeds; iqm is the interquartile mean (default: %(default)s)",
    )
    parser.add_argument(
        "--band",
        choices=BANDS,
        help="a standard deviation, a 95%% interval or the range (default: std; in a table, ci95)",
    )
    parser.add_argument(
        "--table", type=Path, metavar="FILE", help="write final scores to a .csv or .md file too"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("progress.png"),
        metavar="FILE",
        help="a .png, .pdf or .svg file (default: %(default)s)",
    )
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', for an ambiguous log"
    )
    parser.add_argument("--encoding", metavar="NAME", help="for a log that is not UTF-8")


def run(args: argparse.Namespace) -> int:
    from matplotlib.backend_bases import FigureCanvasBase

    if args.smooth < 1:
        raise ValueError(f"--smooth must be at least 1, but got {args.smooth}")
    if args.output.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"-o must name a picture, such as a .png, .pdf or .svg: got {args.output}")
    paths: dict[str, dict[Path, Path]] = {}
    for argument in args.logs:
        label, found = _find_logs(argument)
        # A log that is named twice is still one seed.
        paths.setdefault(label, {}).update({path.resolve(): path for path in found})
    if args.table:
        if args.table.suffix.lower() not in _TABLES:
            raise ValueError(f"--table must name a .csv or .md file: got {args.table}")
        if any(args.table.resolve() in found for found in paths.values()):
            raise ValueError(f"--table would overwrite the log {args.table}. Give another name.")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        groups = {
            label: [seed for path in found.values() for seed in _read(path, args)]
            for label, found in paths.items()
        }
        choices = groups, args.y, args.x, args.smooth, args.stat
        figure = draw(*choices, args.band or "std")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.output, dpi=120)
        if args.table:
            text = _TABLES[args.table.suffix.lower()](final_scores(*choices, args.band or "ci95"))
            with atomic_write(args.table) as file:
                file.write(text.encode(errors="backslashreplace"))
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"trajkit plot: {message}", file=sys.stderr)
    print(f"Wrote {args.output}" + (f" and {args.table}" if args.table else ""))
    return 0


def _read(path: Path, args: argparse.Namespace) -> list[Run]:
    log = read_run(path, decimal=args.decimal, encoding=args.encoding)
    if not any(map(len, log.columns.values())):
        raise ValueError(f"{path} has no rows")
    return split_seeds(log)


def _find_logs(argument: str) -> tuple[str, list[Path]]:
    """The label, or "", and the files. Both a label and a path may have an = in them."""
    for cut in [-1, *(index for index, sign in enumerate(argument) if sign == "=")]:
        pattern = os.path.expanduser(argument[cut + 1 :])
        # A shell does not expand a pattern that follows a label.
        if matches := [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern)):
            logs = [log for match in matches for log in logs_at(Path(match))]
            return argument[: max(cut, 0)], logs
    raise ValueError(f"No such file or directory: {argument}")
