import gymnasium
import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_start(performance_log):
    """The same first weights in every run, and a logger that no other test has used."""
    torch.manual_seed(0)


@pytest.fixture
def cartpole():
    return gymnasium.make("CartPole-v1")
