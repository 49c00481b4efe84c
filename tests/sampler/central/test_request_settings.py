"""A request's thread has the settings that torch keeps for its caller's."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import torch

from trajkit.sampler import CentralSampler, WorkerFactory

CUDA = threading.local()


class Reporter:
    def get_actions(self, observations):
        settings = {
            "dtype": str((torch.ones(1, 1) @ torch.ones(1, 1)).dtype),
            "has_gradients": torch.is_grad_enabled(),
            "default_device": torch.ones(1).device.type,
            "cuda": str(vars(CUDA)),
        }
        count = len(observations)
        return np.zeros(count, int), {key: np.full(count, own) for key, own in settings.items()}


@contextlib.contextmanager
def on_cuda(name, value):
    setattr(CUDA, name, value)
    yield
    delattr(CUDA, name)


def test_a_request_acts_as_a_call_would(monkeypatch):
    def assert_alike():
        expected = sampler.obtain_samples(0, 1, None).agent_infos
        found = sampler.request(1, None).result().agent_infos
        for key in expected:
            assert found[key][0] == expected[key][0]
        return found

    factory = WorkerFactory(seed=0, max_episode_length=2, n_workers=1)
    with CentralSampler(factory, Reporter(), "CartPole-v1") as sampler:
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            assert assert_alike()["dtype"][0] == "torch.bfloat16"
        assert assert_alike()["dtype"][0] == "torch.float32"
        with torch.device("meta"):
            assert assert_alike()["default_device"][0] == "meta"

        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: CUDA.stream)
        monkeypatch.setattr(torch.cuda, "device", lambda device: on_cuda("device", device))
        monkeypatch.setattr(torch.cuda, "stream", lambda stream: on_cuda("stream", stream))
        with torch.cuda.device(1), torch.cuda.stream(SimpleNamespace(device=1)):
            assert "stream" in assert_alike()["cuda"][0]
