"""`trajkit check`."""

import argparse

from trajkit.testing._shared import env_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env_id", metavar="ENV_ID", help="a Gymnasium id; MODULE:ID imports MODULE first"
    )
    parser.add_argument("--steps", type=int, default=1000, help="random steps to look at (1000)")
    parser.add_argument("--seed", type=int, default=0, help="for the env and the actions (0)")
    parser.add_argument("--strict", action="store_true", help="count warnings as failures")


def run(args: argparse.Namespace) -> int:
    """Print a line for each check. The status is 1 if any failed."""
    report = env_report(args.env_id, args.steps, args.seed)
    for name, status, message in report.results:
        print(f"{status:<8} {name}{': ' if message else ''}{message}")
    statuses = [result.status for result in report.results]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    print(f"{report.subject}: {counts}")
    return int(not report.passed or (args.strict and "warning" in statuses))
