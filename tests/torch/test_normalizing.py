"""NormalizeObservations, given the learner's tensors."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from trajkit.policies import NormalizeObservations
from trajkit.testing import make_env_spec, make_trajectory_batch
from trajkit.torch import to_torch

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
@pytest.mark.parametrize("clip", [1, None])
def test_tensors_give_tensors_with_the_bits_of_arrays(device, clip):
    space = Dict(
        far=Box(1e4, 1e4 + 1, (2,)),
        wide=Box(0, 9, (), np.float64),
        fuel=Box(0, 255, (1,), np.uint8),
        door=Discrete(3),
    )
    batch = make_trajectory_batch([20], env_spec=make_env_spec(space))
    policy = NormalizeObservations(len, space, clip=clip, keys=["far", "wide", "fuel"])
    tensors = to_torch(batch, device)
    policy.update(tensors)
    expected = to_torch(policy.normalize(batch.observations), device)
    torch.testing.assert_close(policy.normalize(tensors.observations), expected, rtol=0, atol=0)


def test_gradients_pass_through():
    policy = NormalizeObservations(len, Box(-99, 99, (1,)))
    policy.update(np.array([[8.0], [12.0]]))
    observations = torch.tensor([[12.0], [99.0]], requires_grad=True)
    policy.normalize(observations).sum().backward()
    assert observations.grad.tolist() == [[0.5], [0]]  # the second is clipped
