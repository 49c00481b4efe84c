"""`trajkit convert`: an offline dataset's flat arrays as a trajkit file."""

import argparse
import os

from trajkit._util.arguments import check_limit
from trajkit.io import save
from trajkit.io._shared import LAYOUTS, convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="an .npz or .hdf5 file")
    parser.add_argument("output", metavar="OUT", help="the file to write, for load() or Dataset")
    parser.add_argument("--layout", required=True, choices=list(LAYOUTS))
    parser.add_argument(
        "--max-episode-length",
        type=int,
        metavar="N",
        help="the env's limit. It places the timeouts of a file that shows none",
    )


def run(args: argparse.Namespace) -> int:
    if os.path.exists(args.output) and os.path.samefile(args.input, args.output):
        raise ValueError(f"{args.output} is the input. Give another name for OUT.")
    batch, doubts = convert(args.input, args.layout, None, check_limit(args.max_episode_length))
    save(batch, args.output)
    print(f"Wrote {args.output}: {batch}")
    if unknown := (~batch.last_observation_known).sum():
        print(f"Trajectories whose final observation is unknown: {unknown}")
    if not batch.rewards.any():
        print("All rewards are 0.")
    for doubt in doubts:
        print(f"Doubtful: {doubt}")
    return 0
