"""Multi-agent fragments of mpe2's simple_spread, beside a loop that records nothing."""

import numpy as np
from mpe2 import simple_spread_v4

from benchmarks._timing import arguments, interleave, ratio, report
from trajkit.sampler import LocalSampler, MultiAgentWorker, WorkerFactory

N_GAMES = 16
WEIGHTS = np.random.default_rng(0).normal(size=(18, 5)).astype(np.float32)


def policy(observations):
    return (observations @ WEIGHTS).argmax(1)


class Floor:
    """The plainest loop over the same games, with one policy call a tick."""

    def __init__(self, n_ticks):
        self._n_ticks = n_ticks
        self._games = [simple_spread_v4.parallel_env() for _ in range(N_GAMES)]
        self._seen = [game.reset(seed=seed)[0] for seed, game in enumerate(self._games)]

    def __call__(self):
        seen = self._seen
        for _ in range(self._n_ticks):
            actions = iter(policy(np.array([each for own in seen for each in own.values()])))
            for lane, game in enumerate(self._games):
                seen[lane] = game.step(dict(zip(seen[lane], actions)))[0]
                if not game.agents:
                    seen[lane] = game.reset()[0]


def main() -> None:
    args = arguments(__doc__).parse_args()
    n_ticks, names = 25 * args.scale, simple_spread_v4.parallel_env().possible_agents
    factory = WorkerFactory(
        seed=0,
        n_workers=1,
        worker_class=MultiAgentWorker,
        worker_args={"n_envs": N_GAMES, "teams": {"all": names}, "timesteps_per_call": n_ticks},
    )
    n_steps = N_GAMES * len(names) * n_ticks
    with LocalSampler(factory, policy, simple_spread_v4.parallel_env) as sampler:

        def ours():
            assert sampler.obtain_samples(0, n_steps, None)["all"].n_steps == n_steps

        seconds = interleave({"floor": Floor(n_ticks), "trajkit": ours}, args.repeats)
    report(
        f"Multi-agent fragments, {N_GAMES} simple_spread games, of the floor",
        ratio(seconds["floor"], seconds["trajkit"]),
        at_least=0.8,
        note=f"{n_steps / np.median(seconds['trajkit']):,.0f} agent steps/s",
    )


if __name__ == "__main__":
    main()
