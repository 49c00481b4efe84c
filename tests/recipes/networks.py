"""The network that several recipes use."""

import torch


class ActorCritic(torch.nn.Module):
    def __init__(self, n_inputs=4, n_values=1):
        super().__init__()
        self.actor, self.critic = torch.nn.Linear(n_inputs, 2), torch.nn.Linear(n_inputs, n_values)

    def forward(self, observations):
        return {"logits": self.actor(observations), "value": self.critic(observations).squeeze(-1)}
