"""Sampling stacks of four 84x84 frames. Needs ale-py and OpenCV.

By default, the rows for two cores. With `--network`, those for many cores and a GPU, as in
`--network nature --device cuda --workers 15`.
"""

import contextlib
import functools
import statistics
import time

import gymnasium
import numpy as np

from benchmarks._pong import EnvsAlone, make_pong
from benchmarks._timing import arguments, interleave, ratio, report
from trajkit.sampler import CentralSampler, FragmentWorker, VecSampler, WorkerFactory

LANES, SHAPE = 8, (4, 84, 84)
PEERS = ("AsyncVectorEnv", "SubprocVecEnv")


class Sleeping:
    """Stands in for a policy on a GPU: it takes a millisecond, and no CPU."""

    def __init__(self):
        self._rng = np.random.default_rng(0)

    def get_actions(self, observations):
        time.sleep(0.001)
        return self._rng.integers(6, size=len(observations)), {}


class SameFrames(gymnasium.vector.VectorEnv):
    """Takes no time: every step shows the same array."""

    def __init__(self, n_lanes):
        self.num_envs, self.metadata = n_lanes, {"autoreset_mode": "NextStep"}
        self.single_observation_space = gymnasium.spaces.Box(0, 255, SHAPE, np.uint8)
        self.single_action_space = gymnasium.spaces.Discrete(6)
        self.frames = np.random.default_rng(0).integers(256, size=(n_lanes, *SHAPE), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.frames, {}

    def step(self, actions):
        going_on = np.zeros(self.num_envs, bool)
        return self.frames, np.zeros(self.num_envs), going_on, going_on, {}


def factory(n_workers, n_ticks):
    worker_args = {"n_envs": LANES, "timesteps_per_call": n_ticks}
    return WorkerFactory(
        seed=0, n_workers=n_workers, worker_class=FragmentWorker, worker_args=worker_args
    )


def job(sampler, device=None):
    """With a device, the time runs until the columns that a learner needs are tensors there."""

    def run():
        batch = sampler.obtain_samples(0, 1, None)
        if device is not None:
            from benchmarks._networks import deliver

            deliver(batch, device)
        return batch.n_steps

    return run


@contextlib.contextmanager
def peer(name, policy, n_lanes, n_ticks):
    """A plain loop over a process for each lane, which keeps the observations and actions."""
    if name == "SubprocVecEnv":
        from stable_baselines3.common.vec_env import SubprocVecEnv

        env = SubprocVecEnv([make_pong] * n_lanes, start_method="fork")
        latest = [env.reset()]
    else:
        env = gymnasium.vector.AsyncVectorEnv([make_pong] * n_lanes, autoreset_mode="SameStep")
        latest = [env.reset(seed=0)[0]]

    def run():
        observations = np.empty((n_ticks, n_lanes, *SHAPE), np.uint8)
        actions = np.empty((n_ticks, n_lanes), np.int64)
        for tick in range(n_ticks):
            observations[tick] = latest[0]
            actions[tick] = policy.get_actions(latest[0])[0]
            latest[0] = env.step(actions[tick])[0]
        return n_ticks * n_lanes

    with contextlib.closing(env):
        yield run


def compare(row, jobs, targets, repeats):
    """Report each job as a share of the speed of the first."""
    seconds = interleave(jobs, repeats)
    limit = next(iter(seconds.values()))
    for name, own in seconds.items():
        note = f"{1 / statistics.median(own):,.0f} steps/s"
        report(f"{row}: {name}", ratio(limit, own), at_least=targets.get(name), note=note)


def pong(row, target, make_policy, args):
    n_workers, n_ticks = args.workers, 64 * args.scale
    with contextlib.ExitStack() as stack:
        policy = make_policy()
        peers = {
            name: stack.enter_context(peer(name, policy, n_workers * LANES, n_ticks))
            for name in args.peers
        }
        alone = stack.enter_context(contextlib.closing(EnvsAlone(n_workers, LANES)))
        jobs = {"the envs alone": functools.partial(alone.run, n_ticks)}
        for name, overlap in ("CentralSampler", True), ("overlap=False", False):
            sampler = CentralSampler(
                factory(n_workers, n_ticks), policy, make_pong, overlap=overlap
            )
            jobs[name] = job(stack.enter_context(sampler), args.network and args.device)
        row = f"{n_workers} x {LANES} Pong, {row}"
        compare(row, jobs | peers, {"CentralSampler": target}, args.repeats)


def same_frames(args):
    env, n_ticks = SameFrames(64), 64 * args.scale

    def write_once():
        written = np.empty((n_ticks, *env.frames.shape), np.uint8)
        for tick in range(n_ticks):
            written[tick] = env.frames
        return n_ticks * env.num_envs

    with VecSampler(factory(1, n_ticks), lambda seen: np.zeros(len(seen), int), env) as sampler:
        jobs = {"writing each once": write_once, "VecSampler": job(sampler)}
        compare("The same 64 stacks of frames", jobs, {"VecSampler": 0.45}, args.repeats)


def native_atari(policy, args):
    from ale_py.vector_env import AtariVectorEnv

    from benchmarks._workloads import vector_floor

    n_lanes, n_ticks = args.workers * LANES, 64 * args.scale
    envs = [AtariVectorEnv("pong", n_lanes, reward_clipping=False) for _ in range(2)]
    floor = functools.partial(vector_floor(envs[0], policy), n_ticks)
    with VecSampler(factory(1, n_ticks), policy, envs[1], on_device=True) as sampler:
        jobs = {"floor": floor, "VecSampler": job(sampler, args.device)}
        row = f"AtariVectorEnv, {n_lanes} lanes, {args.network} on {args.device}"
        compare(row, jobs, {"VecSampler": 0.90}, args.repeats)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--network", choices=["nature", "impala"])
    parser.add_argument("--device", default="cpu", help="the network's")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--no-peers", dest="peers", action="store_const", const=(), default=PEERS)
    args = parser.parse_args()
    if args.network is None:
        same_frames(args)
        pong("a policy that sleeps 1 ms", 0.82, Sleeping, args)
        return
    from benchmarks._networks import policy_of

    make_policy = functools.partial(policy_of, args.network, args.device)
    target = {"nature": 0.85, "impala": 0.70}[args.network] if args.device != "cpu" else None
    pong(f"{args.network} on {args.device}", target, make_policy, args)
    if args.network == "nature":
        native_atari(make_policy(), args)


if __name__ == "__main__":
    main()
