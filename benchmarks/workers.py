"""Sampling in several processes, as a share of the speed of as many loops that record nothing.

Every call sends new weights. Peers get the same number of lanes, and of processes where they allow.
"""

import contextlib
import statistics

import gymnasium

from benchmarks import _peers
from benchmarks._timing import arguments, interleave, ratio, report
from benchmarks._workloads import FloorProcesses, make_env, policy_for, start_ray
from trajkit.sampler import FragmentWorker, MultiprocessingSampler, RaySampler, WorkerFactory

# The env; a worker's lanes; the ticks in a call; the targets for processes and for Ray.
ROWS = {
    "cartpole": ("CartPole-v1", 16, 256, 0.85, 0.75),
    "cheetah": ("HalfCheetah-v5", 16, 256, 0.90, 0.85),
    "atari": ("Atari", 8, 128, 0.85, None),
}
PEERS = ("AsyncVectorEnv", "SubprocVecEnv", "TorchRL")


@contextlib.contextmanager
def ours(sampler_class, env, n_lanes, n_ticks, n_workers):
    factory = WorkerFactory(
        seed=0,
        n_workers=n_workers,
        worker_class=FragmentWorker,
        worker_args={"n_envs": n_lanes, "timesteps_per_call": n_ticks},
    )
    policy = policy_for(env)
    with sampler_class(factory, policy, lambda: make_env(env)) as sampler:
        yield lambda: sampler.obtain_samples(0, 1, policy.get_param_values()).n_steps


def peer(name, env, n_lanes, n_ticks, n_workers):
    if name == "TorchRL":
        return _peers.torchrl(env, n_lanes, n_ticks, n_workers)
    # These two have a process for each lane.
    size = env, n_lanes * n_workers, n_ticks
    if name == "SubprocVecEnv":
        return _peers.stable_baselines(name, *size)
    return _peers.gymnasium_loop(gymnasium.vector.AsyncVectorEnv, *size)


def measure(row, n_workers, peers, args):
    env, n_lanes, n_ticks, *targets = ROWS[row]
    size = env, n_lanes, n_ticks * args.scale, n_workers
    samplers = [MultiprocessingSampler, RaySampler] if args.ray else [MultiprocessingSampler]
    with contextlib.ExitStack() as stack:
        # Peers first: they fork, and should inherit nothing of the others.
        jobs = {name: stack.enter_context(peer(name, *size)) for name in peers}
        floor = stack.enter_context(contextlib.closing(FloorProcesses(env, n_lanes, n_workers)))
        jobs["floor"] = lambda: floor.run(size[2])
        jobs |= {each.__name__: stack.enter_context(ours(each, *size)) for each in samplers}
        seconds = interleave(jobs, args.repeats)
    wanted = {each.__name__: target for each, target in zip(samplers, targets)}
    for name in ["floor", *wanted, *peers]:
        report(
            f"{n_workers} workers x {n_lanes} {env}: {name}",
            ratio(seconds["floor"], seconds[name]),
            at_least=wanted.get(name),
            note=f"{1 / statistics.median(seconds[name]):,.0f} steps/s",
        )


def main():
    parser = arguments(__doc__)
    parser.set_defaults(repeats=45)
    parser.add_argument("--workers", type=int, nargs="+", default=[2], metavar="N")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--ray", action="store_true", help="RaySampler too, on a Ray of its own")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="on CartPole")
    parser.add_argument("--no-peers", dest="peers", action="store_const", const=())
    args = parser.parse_args()
    if args.ray:
        start_ray(max(args.workers))
    for row in args.rows:
        for n_workers in args.workers:
            measure(row, n_workers, args.peers if row == "cartpole" else (), args)


if __name__ == "__main__":
    main()
