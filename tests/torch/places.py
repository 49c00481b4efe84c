"""The `place` fixture, which runs a test on CPU tensors, on the simulated device and on CUDA."""

import contextlib

import pytest
import torch

from tests.simulated_device import DEVICE, SimulatedDevice
from trajkit import TrajectoryBatch
from trajkit.data._shared import columns

LARGE = (
    "observations",
    "last_observations",
    "actions",
    "env_infos",
    "agent_infos",
    "episode_infos",
    "last_agent_infos",
)


class Place:
    def __init__(self, device, counter=None):
        self.device, self._counter = torch.device(device), counter

    def put(self, values):
        return columns.to_device(values, self.device)

    def batch(self, host):
        """`host` as a sampler would make it there."""
        fields = host._fields()
        fields.update({name: self.put(fields[name]) for name in LARGE})
        if host.history:
            moved = {key: self.put(part) for key, part in host.history.items() if key != "reward"}
            fields["history"] = {**host.history, **moved}
        return TrajectoryBatch._trusted(host.env_spec, **fields)

    def holds(self, values):
        found = [leaf for _, leaf in columns.leaves(values)]
        return all(torch.is_tensor(leaf) and leaf.device == self.device for leaf in found)

    @contextlib.contextmanager
    def no_waits(self):
        """Fail if the block waits for the device, as any fetch does."""
        if self._counter is not None:
            self._counter.clear()
            yield
            assert (self._counter.waits, self._counter.fetched) == ([], [])
        elif self.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        else:
            yield


NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=NEEDS_CUDA)])
def place(request):
    if request.param == "simulated":
        with SimulatedDevice() as counter:
            yield Place(DEVICE, counter)
    else:
        yield Place("cuda:0" if request.param == "cuda" else "cpu")
