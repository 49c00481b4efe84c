"""GAE beside Stable-Baselines3's and TorchRL's, on 1024 lanes of 1024 steps."""

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer

from benchmarks._timing import arguments, interleave, ratio, report
from trajkit.returns import gae
from trajkit.testing import make_env_spec, make_trajectory_batch

DISCOUNT, LAMBDA, N_STEPS = 0.99, 0.95, 1024


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--torchrl", action="store_true", help="time TorchRL too")
    args = parser.parse_args()
    n_lanes = 1024 * args.scale
    rng = np.random.default_rng(0)
    rewards, values = rng.normal(size=(2, n_lanes, N_STEPS)).astype(np.float32)
    final_values = rng.normal(size=n_lanes).astype(np.float32)
    done = rng.random((n_lanes, N_STEPS)) < 0.01

    is_last = done.copy()
    is_last[:, -1] = True
    last_rows = np.flatnonzero(is_last)
    space = gymnasium.spaces.Discrete(2)
    batch = make_trajectory_batch(
        np.diff(last_rows, prepend=-1),
        np.where(done.ravel()[last_rows], "terminal", "fragment").tolist(),
        make_env_spec(space, space),
        rewards.ravel(),
    )
    flat_values, last_values = values.ravel(), final_values[last_rows // N_STEPS]

    buffer = RolloutBuffer(N_STEPS, space, space, "cpu", LAMBDA, DISCOUNT, n_lanes)
    buffer.rewards[:], buffer.values[:] = rewards.T, values.T
    buffer.episode_starts[1:] = done.T[:-1]
    final_tensor = torch.from_numpy(final_values)

    def ours():
        return gae(batch, flat_values, last_values, DISCOUNT, LAMBDA)[0]

    def sb3():
        buffer.compute_returns_and_advantage(final_tensor, done[:, -1])
        return buffer.advantages.T

    work = {"trajkit": ours, "SB3": sb3}
    if args.torchrl:
        # Its vectorised form is far slower than this loop on a CPU, with so many episodes.
        from torchrl.objectives.value.functional import generalized_advantage_estimate

        next_values = np.column_stack([values[:, 1:], final_values])
        tensors = [torch.from_numpy(x)[..., None] for x in (values, next_values, rewards, done)]
        work["TorchRL"] = lambda: generalized_advantage_estimate(DISCOUNT, LAMBDA, *tensors)[0]
    for job in work.values():
        np.testing.assert_allclose(np.ravel(job()), ours(), atol=1e-3)

    seconds = interleave(work, args.repeats)
    for peer in list(work)[1:]:
        report(
            f"GAE, {n_lanes} x {N_STEPS} steps, times as fast as {peer}",
            ratio(seconds[peer], seconds["trajkit"]),
            at_least=3 if peer == "SB3" else None,
            note=", ".join(f"{n} {np.median(seconds[n]) * 1e3:.1f} ms" for n in ("trajkit", peer)),
        )


if __name__ == "__main__":
    main()
