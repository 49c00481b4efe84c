"""Modules that plain copying or pickling gets wrong, in samplers."""

import functools
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from trajkit.envs import spec_of
from trajkit.sampler import LocalSampler, MultiprocessingSampler, WorkerFactory
from trajkit.torch import TorchPolicy

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))


def with_forward(wrap):
    module = net()
    module.forward = wrap(module)
    return module


def compiled_forward():
    return with_forward(lambda module: torch.compile(module.forward, backend="eager"))


def closure():
    return with_forward(lambda module: lambda x: module[2](module[0](x)))


def bound_closure():
    def wrap(module):
        forward = torch.no_grad()(module.forward)
        return types.MethodType(lambda self, x: forward(x), module)

    return with_forward(wrap)


def hooked():
    module = net()
    module.register_forward_hook(
        functools.partial(lambda scale, _, inputs, output: output + scale * module[2].bias, 2)
    )
    return module


def parametrized():
    return nn.Sequential(
        parametrizations.orthogonal(nn.Linear(4, 8)),
        parametrizations.spectral_norm(nn.Linear(8, 8)),
        parametrizations.weight_norm(nn.Linear(8, 2)),
    )


def mixture():
    """All of them, so that one process serves."""
    traced = torch.jit.trace(nn.Linear(2, 4), torch.zeros(1, 2))
    parts = [torch.jit.script(net()), traced, parametrized(), nn.Linear(2, 4), compiled_forward()]
    return nn.Sequential(*parts)


def logits_of(module, batch):
    with torch.no_grad():
        return module.eval()(torch.tensor(batch.observations)).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler_class", "make"),
    [
        *[(LocalSampler, make) for make in (compiled_forward, closure, bound_closure, hooked)],
        (LocalSampler, lambda: torch.jit.script(nn.Linear(4, 2))),
        (LocalSampler, lambda: torch.jit.script(net())),
        (LocalSampler, mixture),
        (MultiprocessingSampler, mixture),
    ],
)
def test_a_copy_acts_with_the_weights_that_it_was_sent(sampler_class, make):
    torch.manual_seed(0)
    module = make()
    policy = TorchPolicy(module, spec_of("CartPole-v1"))
    old = policy.get_param_values()
    factory = WorkerFactory(seed=0, max_episode_length=5, n_workers=1)
    with sampler_class(factory, policy, "CartPole-v1") as sampler:
        with torch.no_grad():
            for parameter in module.parameters():
                parameter += torch.randn_like(parameter) / 10
        before = sampler.obtain_samples(0, 5, None)
        after = sampler.obtain_samples(1, 5, policy.get_param_values())
    np.testing.assert_allclose(after.agent_infos["logits"], logits_of(module, after), atol=1e-5)
    assert not np.allclose(before.agent_infos["logits"], logits_of(module, before), atol=1e-3)
    policy.set_param_values(old)
    np.testing.assert_allclose(before.agent_infos["logits"], logits_of(module, before), atol=1e-5)
