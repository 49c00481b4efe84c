"""A user's modules and tensor envs. Stored files name them, so they must stay as they are."""

import types

import gymnasium
import torch

from tests.stored.parts import Strolls


class TensorStrolls(Strolls):
    def give(self, array):
        return torch.tensor(array)


class Simulator(gymnasium.Env):
    """As Isaac Lab's envs: no VectorEnv, though it steps a batch, and it takes only tensors."""

    is_vector_env, num_envs, device, max_episode_length = True, 3, "cpu", 9

    def __init__(self, has_finals=True):
        self.lanes = TensorStrolls("SameStep", has_finals)
        self.metadata = self.lanes.metadata
        self.cfg = types.SimpleNamespace(compute_final_obs=has_finals)
        for name in ("observation_space", "action_space"):
            setattr(self, name, getattr(self.lanes, name))
            setattr(self, f"single_{name}", getattr(self.lanes, f"single_{name}"))

    def reset(self, *, seed=None, options=None):
        return self.lanes.reset(seed=seed)[0], {}

    def step(self, actions):
        *results, infos = self.lanes.step(actions.numpy())
        infos.pop("final_info", None)
        return *results, infos


class Scale(torch.nn.Module):
    """Gives the same bits on every processor, and can be scripted."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([-0.5, -0.25]))
        self.register_buffer("shift", torch.tensor([0.25, 0.5]))

    def forward(self, observations):
        return observations * self.weight + self.shift


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


class Actor(torch.nn.Module):
    """With the head `action`, it draws from torch's global generator."""

    def __init__(self, head="action", scale=None):
        super().__init__()
        self.head, self.scale = head, Scale() if scale is None else scale

    def forward(self, observations, state=None, prev_action=None, prev_reward=None):
        hidden, outputs = self.scale(observations), {}
        if state is not None:
            hidden = (hidden + state / 2 + prev_action / 4 + prev_reward[:, None] / 8).clamp(-2, 2)
            outputs["state"] = hidden
        outputs["value"] = hidden[:, 0] - hidden[:, 1]
        if self.head == "action":
            return {"action": hidden + torch.randint(-1, 2, hidden.shape), **outputs}
        if self.head == "mean":
            return {"mean": hidden, "log_std": torch.full((2,), -1.0), **outputs}
        return {"logits": torch.cat([hidden, hidden[:, :1] * 0], 1), **outputs}
