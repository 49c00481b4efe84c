"""Policies for stacks of four 84x84 frames."""

import gymnasium
import torch
from torch import nn

from examples.ppo_atari import NatureCnn
from trajkit.torch import TorchPolicy, to_torch


class Residual(nn.Sequential):
    def __init__(self, width):
        layers = [[nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)] for _ in range(2)]
        super().__init__(*layers[0], *layers[1])

    def forward(self, inputs):
        return inputs + super().forward(inputs)


class ImpalaResNet(NatureCnn):
    """The deep network of Espeholt et al. (2018), without its LSTM."""

    def __init__(self, n_actions):
        super().__init__(n_actions)
        layers = []
        for before, width in (4, 16), (16, 32), (32, 32):
            layers += nn.Conv2d(before, width, 3, padding=1), nn.MaxPool2d(3, 2, 1)
            layers += Residual(width), Residual(width)
        ending = nn.ReLU(), nn.Flatten(), nn.Linear(32 * 11 * 11, 512), nn.ReLU()
        self.body = nn.Sequential(*layers, *ending)


def policy_of(network, device):
    torch.manual_seed(0)
    module = {"nature": NatureCnn, "impala": ImpalaResNet}[network](6)
    return TorchPolicy(module, gymnasium.spaces.Discrete(6), device=device, seed=0)


def deliver(batch, device):
    """Wait until the observations, actions and agent infos are tensors on the device."""
    data = to_torch(batch, device)
    tensors = data.observations, data.actions, data.agent_infos
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()
    return tensors
