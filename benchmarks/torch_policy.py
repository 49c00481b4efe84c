"""TorchPolicy.get_actions beside a hand-written no_grad call that records the same things."""

import math

import gymnasium
import numpy as np
import torch
from torch import nn

from benchmarks._timing import arguments, interleave, ratio, report
from trajkit.torch import TorchPolicy

CALLS = 300


class Network(nn.Module):
    """A 64x64 MLP with an action head and a value head."""

    def __init__(self, n_outputs: int, gaussian: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.action, self.value = nn.Linear(64, n_outputs), nn.Linear(64, 1)
        self.log_std = nn.Parameter(torch.zeros(n_outputs))
        self.gaussian = gaussian

    def forward(self, observations):
        hidden = self.body(observations)
        action, value = self.action(hidden), self.value(hidden).squeeze(-1)
        if self.gaussian:
            return {"mean": action, "log_std": self.log_std, "value": value}
        return {"logits": action, "value": value}


def categorical_by_hand(network, observations):
    with torch.no_grad():
        out = network(torch.from_numpy(observations))
        log_probs = out["logits"].log_softmax(-1)
        actions = torch.multinomial(log_probs.exp(), 1)
        out["log_prob"] = log_probs.gather(-1, actions).squeeze(-1)
        return actions.squeeze(-1).numpy(), {name: value.numpy() for name, value in out.items()}


def gaussian_by_hand(network, observations):
    with torch.no_grad():
        out = network(torch.from_numpy(observations))
        noise = torch.randn_like(out["mean"])
        actions = out["mean"] + out["log_std"].exp() * noise
        terms = -0.5 * noise.square() - out["log_std"] - 0.5 * math.log(2 * math.pi)
        out["log_prob"] = terms.sum(-1)
        return actions.numpy(), {name: value.numpy() for name, value in out.items()}


def with_distributions(network, observations):
    with torch.no_grad():
        out = network(torch.from_numpy(observations))
        if network.gaussian:
            distribution = torch.distributions.Normal(out["mean"], out["log_std"].exp())
        else:
            distribution = torch.distributions.Categorical(logits=out["logits"])
        actions = distribution.sample()
        log_prob = distribution.log_prob(actions)
        out["log_prob"] = log_prob.sum(-1) if network.gaussian else log_prob
        return actions.numpy(), {name: value.numpy() for name, value in out.items()}


def repeated(function, *args):
    def job() -> int:
        for _ in range(CALLS):
            function(*args)
        return CALLS

    return job


def main() -> None:
    args = arguments(__doc__).parse_args()
    for head, space, by_hand in (
        ("categorical", gymnasium.spaces.Discrete(6), categorical_by_hand),
        ("Gaussian", gymnasium.spaces.Box(-1, 1, (6,)), gaussian_by_hand),
    ):
        network = Network(6, gaussian=head == "Gaussian")
        for n_lanes in (args.scale, 16 * args.scale, 256 * args.scale):
            observations = np.random.default_rng(0).standard_normal((n_lanes, 17), np.float32)
            work = {
                "trajkit": repeated(TorchPolicy(network, space).get_actions, observations),
                "by hand": repeated(by_hand, network, observations),
                "torch.distributions": repeated(with_distributions, network, observations),
            }
            seconds = interleave(work, args.repeats)
            report(
                f"TorchPolicy, {head}, {n_lanes} lanes, of hand-written speed",
                ratio(seconds["by hand"], seconds["trajkit"]),
                at_least=1,
                note=", ".join(
                    f"{name} {np.median(s) * 1e6:.0f} us" for name, s in seconds.items()
                ),
            )


if __name__ == "__main__":
    main()
