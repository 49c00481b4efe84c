"""The PPO example beside Stable-Baselines3's PPO: equal networks and hyperparameters.

Each job is a whole run on CartPole-v1, from making the envs to the last update, with a CSV log.
"""

import contextlib
import io
import tempfile

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

from benchmarks._timing import arguments, interleave, ratio, report
from examples import ppo


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--epochs", type=int, default=ppo.EPOCHS, help="for both; SB3's default is 10"
    )
    args = parser.parse_args()
    ppo.EPOCHS = args.epochs
    n_envs = ppo.N_WORKERS * ppo.N_ENVS
    steps = 5 * args.scale * n_envs * ppo.FRAGMENT_LENGTH

    def ours() -> int:
        with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(io.StringIO()):
            ppo.main(["--steps", str(steps), "--target", "inf", "--log-dir", logs, "--quiet"])
        return steps

    def sb3(**optimizer_options) -> int:
        model = PPO(
            "MlpPolicy",  # separate 64x64 tanh networks for actor and critic, as in the example
            make_vec_env("CartPole-v1", n_envs),
            learning_rate=ppo.LEARNING_RATE,
            n_steps=ppo.FRAGMENT_LENGTH,
            batch_size=ppo.MINIBATCH,
            n_epochs=ppo.EPOCHS,
            gamma=ppo.DISCOUNT,
            gae_lambda=ppo.GAE_LAMBDA,
            clip_range=ppo.CLIP,
            ent_coef=ppo.ENTROPY_WEIGHT,
            vf_coef=ppo.VALUE_WEIGHT,
            max_grad_norm=ppo.MAX_GRADIENT,
            policy_kwargs={"optimizer_kwargs": {"eps": 1e-5, **optimizer_options}},
            seed=1,
            device="cpu",
        )
        with tempfile.TemporaryDirectory() as logs:
            model.set_logger(configure(logs, ["csv"]))
            model.learn(steps)
            model.logger.close()
        return model.num_timesteps

    # The example uses torch's fused Adam. SB3 by default does not, so it is timed both ways.
    work = {"trajkit": ours, "SB3": sb3, "SB3 with fused Adam": lambda: sb3(fused=True)}
    seconds = interleave(work, args.repeats)
    for peer in list(work)[1:]:
        report(
            f"PPO, {ppo.EPOCHS} epochs, times as fast as {peer}",
            ratio(seconds[peer], seconds["trajkit"]),
            at_least=1.5,
            note=", ".join(
                f"{n} {1 / np.median(seconds[n]):.0f} steps/s" for n in ("trajkit", peer)
            ),
        )


if __name__ == "__main__":
    main()
