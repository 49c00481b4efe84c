"""A user's torch module. The pickles name it, so it must stay here as it is."""

import torch


class Net(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head
        self.linear = torch.nn.Linear(2, 2)
        self.log_std = torch.nn.Parameter(torch.full((2,), -1.0))

    def forward(self, observations, state=None, prev_action=None, prev_reward=None):
        hidden, outputs = self.linear(observations), {}
        if state is not None:
            hidden = torch.tanh(hidden + state + prev_action + prev_reward[:, None])
            outputs["state"] = hidden
        if self.head == "mean":
            outputs["log_std"] = self.log_std
        return {self.head: hidden, "value": hidden.sum(1), **outputs}
