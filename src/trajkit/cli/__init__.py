"""The `trajkit` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import trajkit

__all__ = ["main"]

# Command NAME is the module `_NAME`, with `add_arguments(parser)` and `run(args) -> exit status`.
_COMMANDS = {
    "rollout": "run a policy in an env and report its performance",
    "plot": "draw learning curves from CSV logs",
    "inspect": "describe a saved batch, dataset or replay buffer, or a dataset that convert reads",
    "view": "write a page that shows a file's episodes: their curves, frames or transcripts",
    "convert": "turn a LeRobot, robomimic, D4RL, OGBench or d3rlpy dataset into a trajkit file",
    "check": "test an env for mistakes that corrupt data",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Bad input gives one line on stderr."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="trajkit", description="The data layer of RL.")
    parser.add_argument("--version", action="version", version=f"trajkit {trajkit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if argv[:1] == [name]:
            module = importlib.import_module(f"trajkit.cli._{name}")
            module.add_arguments(command)
    args = parser.parse_args(argv)
    # As with `python -m`, the user's envs and policies are found in the working directory.
    if "env_id" in args and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return module.run(args)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"trajkit {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
