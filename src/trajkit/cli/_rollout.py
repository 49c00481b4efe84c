"""`trajkit rollout`."""

import argparse
import contextlib
import importlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._spec import check_count
from trajkit.envs import spec_of
from trajkit.evaluation._evaluate import play_in_blocks
from trajkit.performance import log_performance
from trajkit.performance._statistics import check_discount
from trajkit.policies import RandomPolicy
from trajkit.policies._batched import is_policy
from trajkit.sampler import RaySampler
from trajkit.sampler._batches import join


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env_id", metavar="ENV_ID", help="a Gymnasium id, such as CartPole-v1 or module:Name-v0")
    add(
        "--policy",
        metavar="MODULE:NAME",
        help="a policy, a function from observations to actions, or a class that takes an "
        "EnvSpec or nothing (default: random actions)",
    )
    add("--episodes", type=int, default=10, metavar="N", help="how many to play (default: 10)")
    add("--envs", type=int, default=1, metavar="N", help="lanes in each worker (default: 1)")
    add("--workers", type=int, default=1, metavar="N", help="processes; figures stay the same")
    add("--ray", action="store_true", help="run the workers on Ray")
    add("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    add("--max-episode-length", type=int, metavar="N", help="time episodes out at N steps")
    add("--stochastic", action="store_true", help="take sampled actions, not the mode or mean")
    add("--discount", type=float, default=0.99, help="for the discounted return (default: 0.99)")
    add("--csv", metavar="FILE", help="append the figures to this log")
    add("--save", metavar="PATH", help="save the episodes, for trajkit.load")


def run(args: argparse.Namespace) -> int:
    for name in ("episodes", "envs", "workers"):
        check_count(f"--{name}", getattr(args, name))
    check_count("--seed", args.seed, 0)
    check_discount(args.discount)
    if args.save is not None:
        _check_writable(args.save)
        if args.csv is not None and Path(args.csv).resolve() == Path(args.save).resolve():
            raise ValueError("--csv and --save must name different files")
    # As with `python -m`, the user's modules are found in the working directory.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    spec = spec_of(args.env_id)
    policy = RandomPolicy(spec) if args.policy is None else _load_policy(args.policy, spec)

    from dowel import tabular

    from trajkit.io import save
    from trajkit.performance import CsvOutput

    with contextlib.ExitStack() as stack:
        log = args.csv and stack.enter_context(contextlib.closing(CsvOutput(args.csv)))
        parts = play_in_blocks(
            policy,
            args.env_id,
            args.episodes,
            seed=args.seed,
            n_lanes=args.envs,
            n_workers=args.workers,
            deterministic=not args.stochastic,
            max_episode_length=args.max_episode_length,
            sampler_class=RaySampler if args.ray else None,
            progress=True,
            sampler_options={},
        )
        batch = join(list(parts if args.save else map(_without_observations, parts)))
        stack.callback(tabular.clear)
        log_performance(0, batch, args.discount)
        print(tabular)
        tabular.mark_all()
        if log:
            log.record(tabular)
            log.dump()
    if args.save is not None:
        save(batch, args.save)
    return 0


def _load_policy(reference: str, spec: EnvSpec) -> Any:
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name:
        raise ValueError(f"--policy must have the form module:name, but got {reference!r}")
    if module_name.endswith(".py"):
        sys.path.insert(0, str(Path(module_name).resolve().parent))
        module_name = Path(module_name).stem
    try:
        policy = importlib.import_module(module_name)
        for part in name.split("."):
            policy = getattr(policy, part)
        if isinstance(policy, type):
            policy = policy(spec) if inspect.signature(policy).parameters else policy()
    except Exception as error:
        raise ValueError(
            f"Cannot load the policy {reference!r}: {type(error).__name__}: {error}"
        ) from error
    if not is_policy(policy):
        raise ValueError(
            f"{reference!r} is a {type(policy).__name__}, not a policy: it has neither get_action "
            "nor get_actions, and is not a function"
        )
    return policy


def _check_writable(path: str) -> None:
    """Find out before the work, not after it."""
    nearest = next(parent for parent in Path(path, "_").absolute().parents[1:] if parent.exists())
    if Path(path).is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"--save must name a file that can be written, but got {path!r}")


def _without_observations(batch: TrajectoryBatch) -> TrajectoryBatch:
    """Enough of a batch for its statistics. Many episodes of images would not fit in memory."""
    emptied = {"observations": {}, "last_observations": {}, "history": None}
    return TrajectoryBatch._trusted(batch.env_spec, **{**batch._fields(), **emptied})
