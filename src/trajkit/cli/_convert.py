"""`trajkit convert`: another library's dataset as a trajkit file."""

import argparse
import os

from trajkit.cli import _sources
from trajkit.data import TrajectoryBatch
from trajkit.io import Dataset, save
from trajkit.io._shared import save_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="an .npz or HDF5 file, or a LeRobot folder")
    parser.add_argument("output", metavar="OUT", help="the file to write, for Dataset or load()")
    _sources.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if os.path.exists(args.output) and os.path.samefile(args.input, args.output):
        raise ValueError(f"{args.output} is the input. Give another name for OUT.")
    folder = os.path.dirname(os.path.abspath(args.output))
    layout, data, doubts = _sources.open_source(args.input, args, folder)
    if isinstance(data, TrajectoryBatch):
        save(data, args.output)
    else:
        save_dataset(_sources.with_progress(data), args.output)

    dataset, unknown, has_rewards = Dataset(args.output), 0, False
    for batch in dataset._outlines():
        unknown += (~batch.last_observation_known).sum()
        has_rewards |= bool(batch.rewards.any())
    counts = f"{len(dataset)} trajectories, {dataset.n_steps} steps"
    print(f"Wrote {args.output}: {counts}, from the layout {layout}")
    if unknown:
        print(f"Trajectories whose final observation is unknown: {unknown}")
    if not has_rewards:
        print("All rewards are 0.")
    for doubt in doubts:
        print(f"Doubtful: {doubt}")
    return 0
