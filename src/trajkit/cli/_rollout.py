"""`trajkit rollout`."""

import argparse
import contextlib
import functools
import importlib
import inspect
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trajkit._engine.samples import Samples
from trajkit._util.arguments import check_count, check_fraction
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import kind_of
from trajkit.envs import spec_of
from trajkit.envs._shared import close, is_game
from trajkit.evaluation._shared import check_video, in_order, play
from trajkit.performance import log_performance
from trajkit.policies import PerAgentPolicy, RandomPolicy
from trajkit.policies._shared import Policy, is_policy
from trajkit.sampler import CentralSampler, RaySampler, WorkerError
from trajkit.sampler._shared import NoRayError
from trajkit.spaces import to_akro

_Specs = EnvSpec | Mapping[Hashable, EnvSpec]  # for a game, one for each agent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "env_id",
        metavar="ENV_ID",
        help="a Gymnasium id, such as CartPole-v1 or module:Name-v0; or MODULE:NAME of a function "
        "that makes an env or a PettingZoo game, such as mpe2.simple_spread_v4:parallel_env",
    )
    add(
        "--policy",
        metavar="MODULE:NAME",
        help="a policy, a function from observations to actions, or a class that takes an "
        "EnvSpec or nothing; MODULE may be a .py file (default: random actions)",
    )
    add("--episodes", type=int, default=10, metavar="N", help="how many to play (default: 10)")
    add("--envs", type=int, default=1, metavar="N", help="lanes in each worker (default: 1)")
    add("--workers", type=int, default=1, metavar="N", help="processes; figures stay the same")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--ray", action="store_true", help="run the workers on the Ray at RAY_ADDRESS")
    where("--central", action="store_true", help="keep the policy here, and only envs in workers")
    add("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    add("--max-episode-length", type=int, metavar="N", help="time episodes out at N steps")
    add("--stochastic", action="store_true", help="take sampled actions, not the mode or mean")
    add("--discount", type=float, default=0.99, help="for the discounted return (default: 0.99)")
    add("--csv", metavar="FILE", help="append the figures to this log")
    add("--save", metavar="PATH", help="save the episodes, for trajkit.load")
    add("--video", metavar="FILE", help="record the first episode, as a .gif or an .mp4")


def run(args: argparse.Namespace) -> int:
    for name in ("episodes", "envs", "workers"):
        check_count(f"--{name}", getattr(args, name))
    check_count("--seed", args.seed, 0)
    if args.max_episode_length is not None:
        check_count("--max-episode-length", args.max_episode_length)
    check_fraction("discount", args.discount)
    if args.save is not None:
        _check_writable("--save", args.save)
        if args.csv is not None and Path(args.csv).resolve() == Path(args.save).resolve():
            raise ValueError("--csv and --save must name different files")
    if args.video is not None:
        check_video(args.video)
        _check_writable("--video", args.video)
        others = [Path(path).resolve() for path in (args.csv, args.save) if path is not None]
        if Path(args.video).resolve() in others:
            raise ValueError("--video must name a file of its own")
    with warnings.catch_warnings(record=True):  # they come again when the env is made for real
        env, specs = _load_env(args.env_id, has_video=args.video is not None)
    if args.policy is None:
        policy = _one_each(RandomPolicy if isinstance(specs, EnvSpec) else _random_player, specs)
    else:
        policy = _load_policy(args.policy, specs)
    # In blocks, so that the figures are the same for any number of workers.
    play_blocks = functools.partial(
        play, policy, env, seed=args.seed, deterministic=not args.stochastic, in_blocks=True
    )
    if args.policy is not None:
        # One step here, so that a policy which does not fit the env is found before any work.
        try:
            list(play_blocks(min(args.envs, args.episodes), n_envs=args.envs, max_episode_length=1))
        except Exception as error:
            raise ValueError(
                f"The policy {args.policy!r} cannot play {args.env_id}: {_describe(error)}"
            ) from error

    from dowel import tabular

    from trajkit.io import save
    from trajkit.performance import CsvOutput

    with contextlib.ExitStack() as stack:
        log = args.csv and stack.enter_context(contextlib.closing(CsvOutput(args.csv)))
        parts = play_blocks(
            args.episodes,
            n_envs=args.envs * args.workers,
            n_workers=args.workers,
            max_episode_length=args.max_episode_length,
            sampler_class=RaySampler if args.ray else CentralSampler if args.central else None,
            progress=True,
            video=args.video,
        )
        try:
            batch = in_order(list(parts if args.save else map(_for_statistics, parts)))
        except NoRayError:
            raise ValueError(
                "--ray needs RAY_ADDRESS. After `ray start --head`, set it to auto."
            ) from None
        except WorkerError as error:  # it has the worker's traceback; ours would only bury that
            print(f"trajkit rollout: {error}", file=sys.stderr)
            return 1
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


def _load_env(reference: str, has_video: bool) -> tuple[object, _Specs]:
    """The Gymnasium id, or else the constructor that it names, and its specs."""
    try:
        return reference, spec_of(reference)
    except ValueError as not_an_id:
        try:
            function = _import(reference)
        except Exception:
            raise not_an_id from None
    try:
        constructor = (
            functools.partial(function, render_mode="rgb_array") if has_video else function
        )
        env = constructor()
    except Exception as error:
        raise ValueError(f"Cannot make the env {reference!r}: {_describe(error)}") from error
    try:
        if not is_game(env):
            return constructor, spec_of(env)
        return constructor, {
            agent: EnvSpec(to_akro(env.observation_space(agent)), to_akro(env.action_space(agent)))
            for agent in env.possible_agents
        }
    except TypeError as error:
        raise ValueError(f"{reference!r} makes no env: {error}") from error
    finally:
        close(env)


def _import(reference: str) -> Any:
    """What MODULE:NAME names. The module may be the path of a .py file."""
    module_name, _, name = reference.rpartition(":")
    if module_name.endswith(".py"):
        sys.path.insert(0, str(Path(module_name).resolve().parent))
        module_name = Path(module_name).stem
    return functools.reduce(getattr, name.split("."), importlib.import_module(module_name))


def _one_each(make: Callable[[EnvSpec], Policy], specs: _Specs) -> Policy:
    """A policy for the env, or one for each agent of the game."""
    if isinstance(specs, EnvSpec):
        return make(specs)
    return PerAgentPolicy({agent: make(spec) for agent, spec in specs.items()})


def _random_player(spec: EnvSpec) -> Policy:
    """For a game's agent. Many games end at the first illegal move."""
    seen = spec.observation_space
    has_mask = kind_of(seen) == "dict" and "action_mask" in seen.spaces
    return (
        _legal_moves
        if has_mask and kind_of(spec.action_space) == "discrete"
        else RandomPolicy(spec)
    )


def _legal_moves(observations: Mapping[str, np.ndarray]) -> np.ndarray:
    mask = observations["action_mask"]
    return ((mask != 0) + np.random.random(mask.shape)).argmax(1)


def _load_policy(reference: str, specs: _Specs) -> Policy:
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name:
        raise ValueError(f"--policy must have the form module:name, but got {reference!r}")
    try:
        policy: object = _import(reference)
        if isinstance(policy, type):
            policy = _one_each(policy, specs) if _takes_spec(policy) else policy()
    except Exception as error:
        raise ValueError(f"Cannot load the policy {reference!r}: {_describe(error)}") from error
    if not is_policy(policy):
        raise ValueError(
            f"{reference!r} is a {type(policy).__name__}, not a policy: it has neither get_action "
            "nor get_actions, and is not a function"
        )
    return policy


def _takes_spec(policy_class: type) -> bool:
    """Whether the first argument is required, or is named for a spec."""
    first = next(iter(inspect.signature(policy_class).parameters.values()), None)
    if first is None or first.kind in (first.VAR_POSITIONAL, first.VAR_KEYWORD):
        return False
    return first.default is first.empty or first.name in ("env_spec", "spec")


def _describe(error: Exception) -> str:
    """The error, with the last line that it passed in the user's own code."""
    ours = str(Path(__file__).parents[1])
    libraries = ours, "<", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    places = [
        f" ({frame.filename}, line {frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries)
    ]
    return f"{type(error).__name__}: {error}{places[-1] if places else ''}"


def _check_writable(option: str, path: str) -> None:
    """Find out before the work, not after it."""
    nearest = next(parent for parent in Path(path, "_").absolute().parents[1:] if parent.exists())
    if Path(path).is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"{option} must name a file that can be written, but got {path!r}")


def _for_statistics(samples: Samples) -> Samples:
    if isinstance(samples, TrajectoryBatch):
        return _without_observations(samples)
    return {agent: _without_observations(batch) for agent, batch in samples.items()}


def _without_observations(batch: TrajectoryBatch) -> TrajectoryBatch:
    """Enough of a batch for its statistics. Many episodes of images would not fit in memory."""
    emptied: dict[str, object] = {"observations": {}, "last_observations": {}, "history": None}
    return TrajectoryBatch._trusted(batch.env_spec, **{**batch._fields(), **emptied})
