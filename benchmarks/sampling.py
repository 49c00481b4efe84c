"""Sampling in one process, as a share of the speed of a loop that records nothing."""

import contextlib
import functools
import itertools
import statistics

import gymnasium

from benchmarks import _peers
from benchmarks._timing import arguments, interleave, ratio, report
from benchmarks._workloads import Floor, Mlp, policy_for, vector_floor
from trajkit.sampler import FragmentWorker, LocalSampler, VecWorker, WorkerFactory

ENV, LANES = "CartPole-v1", 16


def job(n_steps, env=ENV, policy=None, n_calls=1, worker_class=FragmentWorker, **worker_args):
    factory = WorkerFactory(
        seed=0, n_workers=1, worker_class=worker_class, worker_args={"n_envs": LANES, **worker_args}
    )
    sampler = LocalSampler(factory, policy or policy_for(ENV), env)
    return lambda: sum(sampler.obtain_samples(0, n_steps, None).n_steps for _ in range(n_calls))


def several(make):
    """A job that takes turns among five made alike.

    Where in memory one set of envs and weights happens to lie changes its speed by a few percent.
    """
    jobs = [make() for _ in range(5)]
    for each in jobs:
        each()
    turns = itertools.cycle(jobs)
    return lambda: next(turns)()


def compare(row, target, floor, ours, repeats, peers=()):
    """Time the jobs in turn, and report each as a share of the floor's speed."""
    seconds = interleave({"floor": floor, "trajkit": ours, **dict(peers)}, repeats)
    for name in ["trajkit", *dict(peers)]:
        report(
            f"{row}: {name}",
            ratio(seconds["floor"], seconds[name]),
            at_least=target if name == "trajkit" else None,
            note=f"{1 / statistics.median(seconds[name]):,.0f} steps/s",
        )


def native(row, target, n_lanes, n_ticks, repeats):
    def parts():
        env = gymnasium.make_vec(ENV, n_lanes)
        return env, Mlp(env.single_observation_space, env.single_action_space)

    floor = several(lambda: functools.partial(vector_floor(*parts()), n_ticks))
    ours = several(lambda: job(1, *parts(), timesteps_per_call=n_ticks))
    compare(row, target, floor, ours, repeats)


def floors(n_ticks):
    return several(lambda: functools.partial(Floor(ENV, LANES).run, n_ticks))


def main():
    parser = arguments(__doc__)
    parser.set_defaults(repeats=25)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    n_ticks, repeats = 256 * args.scale, args.repeats
    floor = floors(n_ticks)
    with contextlib.ExitStack() as stack:
        size = ENV, LANES, n_ticks
        peers = {
            "Gymnasium loop": _peers.gymnasium_loop(gymnasium.vector.SyncVectorEnv, *size),
            "Stable-Baselines3": _peers.stable_baselines("DummyVecEnv", *size),
            "TorchRL": _peers.torchrl(*size),
        }
        peers = {} if args.no_peers else {k: stack.enter_context(v) for k, v in peers.items()}
        ours = several(lambda: job(1, timesteps_per_call=n_ticks))
        compare("Fragments, 16 CartPole", 0.93, floor, ours, repeats, peers)
    ours = several(lambda: job(1, n_calls=n_ticks))
    compare("One step a call", 0.55, floor, ours, repeats)
    ours = several(lambda: job(4 * n_ticks * LANES, worker_class=VecWorker))
    compare("Whole episodes, 16 lanes", 0.80, floors(4 * n_ticks), ours, repeats)
    native("CartPoleVectorEnv, 256 lanes", 0.90, 256, n_ticks, repeats)


if __name__ == "__main__":
    main()
