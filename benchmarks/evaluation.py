"""`evaluate` on 64 Pendulum episodes, against a sampler that has as many lanes."""

import statistics

import numpy as np

from benchmarks._timing import arguments, interleave, ratio, report
from trajkit import evaluate
from trajkit.sampler import LocalSampler, VecWorker, WorkerFactory

ENV = "Pendulum-v1"
_RNG = np.random.default_rng(0)
WEIGHTS = [_RNG.normal(0, 0.3, shape).astype(np.float32) for shape in [(3, 64), (64, 64), (64, 1)]]


def policy(observations: np.ndarray) -> np.ndarray:
    for weights in WEIGHTS:
        observations = np.tanh(observations @ weights)
    return observations


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--one-lane", action="store_true", help="time n_envs=1 too")
    args = parser.parse_args()
    count = 64 * args.scale
    factory = WorkerFactory(seed=0, n_workers=1, worker_class=VecWorker, worker_args={"n_envs": 64})
    with LocalSampler(factory, policy, ENV) as sampler:
        # The sampler has its envs already, and evaluate makes them in each call.
        work = {
            "sampler": lambda: sampler.obtain_exact_trajectories(count, None).n_steps,
            "n_envs=64": lambda: evaluate(policy, ENV, count, seed=0, n_envs=64).n_steps,
        }
        if args.one_lane:
            work["n_envs=1"] = lambda: evaluate(policy, ENV, count, seed=0).n_steps
        seconds = interleave(work, args.repeats)
    for name in list(work)[1:]:
        report(
            f"evaluate, {count} Pendulum episodes, {name}, of a sampler",
            ratio(seconds["sampler"], seconds[name]),
            at_least=0.7 if name == "n_envs=64" else None,
            note=f"{1 / statistics.median(seconds[name]):.0f} steps/s",
        )


if __name__ == "__main__":
    main()
