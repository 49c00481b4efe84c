"""The simulated device can fail a test: it refuses and counts what CUDA would."""

import numpy as np
import pytest
import torch

from tests.simulated_device import DEVICE, SimulatedDevice


@pytest.mark.parametrize(
    ("operation", "n_waits"),
    [
        (lambda x: (x + 1).cumsum(0)[1:], 0),
        (lambda x: x[torch.tensor([1]).to(DEVICE, non_blocking=True)], 0),
        (lambda x: x.cpu(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[np.array([1])], 1),
        (lambda x: torch.as_tensor(np.ones(2), device=DEVICE), 1),
    ],
)
def test_it_counts_waits(operation, n_waits):
    with SimulatedDevice() as device:
        operation(torch.arange(3.0, device=DEVICE))
        assert len(device.waits) == n_waits


def test_it_holds_data_that_the_host_cannot_touch():
    with SimulatedDevice() as device:
        tensor = torch.tensor([1.0, 2.0], device=DEVICE)
        tensor[0] = 5
        assert (2 * tensor).tolist() == [10, 4]
        assert device.fetched == device.uploaded == [(2,)]
        with pytest.raises(RuntimeError, match="same device"):
            tensor + torch.ones(2)
        with pytest.raises(TypeError, match="numpy"):
            np.asarray(tensor)


def test_a_module_moves_to_it():
    module, inputs = torch.nn.Linear(2, 3), torch.ones(4, 2)
    expected = module(inputs).tolist()
    with SimulatedDevice():
        assert module.to(DEVICE)(inputs.to(DEVICE)).tolist() == expected


def test_as_apples_it_refuses_float64():
    with SimulatedDevice("mps"):
        tensor = torch.ones(2).to("mps")
        assert tensor.is_mps and tensor.device.type == "mps"
        for make in tensor.double, lambda: torch.as_tensor(np.ones(2), device="mps"):
            with pytest.raises(TypeError, match="float64"):
                make()


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_it_has_a_generator_of_its_own(kind):
    with torch.random.fork_rng([]), SimulatedDevice(kind):
        torch.manual_seed(3)
        assert not torch.cuda.is_initialized()
        drawn = [torch.rand(2, device=DEVICE).tolist() for _ in range(2)]
        assert torch.cuda.is_initialized() == (kind == "cuda")
        assert drawn[1] != drawn[0] == torch.rand(2).tolist()
