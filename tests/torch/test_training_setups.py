"""Policies under mixed precision, compilation, data parallelism and inference mode."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import nn

from tests.stored.torch_parts import TensorStrolls
from trajkit import Collector, evaluate
from trajkit.evaluation import rollout
from trajkit.policies import FrameStack, GaussianNoise, OrnsteinUhlenbeckNoise, PolicyWrapper
from trajkit.sampler import LocalSampler, MultiprocessingSampler, WorkerFactory
from trajkit.torch import TorchPolicy, to_torch


class Still(gymnasium.Env):
    observation_space = Box(-1, 1, (2,))

    def __init__(self, action_space=None):
        self.action_space = action_space or Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.float32([0.5, -1]), {}

    def step(self, action):
        return np.float32([0.5, -1]), 0.0, False, False, {}


class Head(nn.Module):
    def __init__(self, size, outputs):
        super().__init__()
        self.layer, self.outputs = nn.Linear(2, size), outputs

    def forward(self, observations):
        return self.outputs(self.layer(observations))


def narrow(mean):
    return {"mean": mean, "log_std": torch.full_like(mean, -4)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("space", [Box(-1, 1, (12,)), Discrete(12)])
def test_the_ratio_at_unchanged_weights_is_one_in_half_precision(space, is_autocast, dtype):
    torch.manual_seed(0)
    module = Head(12, narrow if space.shape else lambda logits: 8 * logits)
    policy = TorchPolicy(module if is_autocast else module.to(dtype), space)
    with torch.autocast("cpu", dtype, enabled=is_autocast):
        with Collector(Still(space), policy, steps=64, seed=0) as collector:
            data = to_torch(collector.collect())
        outputs = module(data.observations.to(module.layer.weight.dtype))
        log_probs = policy.distribution(outputs).log_prob(data.actions)
    assert (log_probs - data.agent_infos["log_prob"]).abs().max() < 1e-3
    if not space.shape:
        exact = outputs.double().log_softmax(1).gather(1, data.actions[:, None])[:, 0]
        assert (log_probs - exact).abs().max() < 1e-3


def test_one_autocast_block_around_several_batches_sees_new_weights_and_keeps_gradients():
    module = nn.Linear(2, 1)
    nn.init.zeros_(module.weight)
    policy = TorchPolicy(module, Still())
    direct = LocalSampler(WorkerFactory(seed=0, n_workers=1, max_episode_length=1), policy, Still)
    with torch.autocast("cpu"), direct, Collector(Still, policy, steps=8) as collector:
        for level in (1, 2, 3):
            nn.init.constant_(module.bias, level)
            assert set(collector.collect().actions.flat) == {level}
            assert module(torch.ones(1, 2)).requires_grad
            assert direct.obtain_samples(0, 1, policy.get_param_values()).actions.item() == level


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_module_that_was_compiled_in_place_acts_compiled(when):
    class Telling(nn.Linear):
        def forward(self, observations):
            return super().forward(observations) * 0 + self.level * torch.compiler.is_compiling()

    module = Telling(2, 1)
    module.level = 1
    when == "before" and module.compile(backend="eager")
    with Collector(Still, TorchPolicy(module, Still()), steps=8) as collector:
        when == "after" and module.compile(backend="eager")
        for module.level in (1, 2):
            assert set(collector.collect().actions.flat) == {module.level}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize(
    "wrap", [torch.jit.script, lambda net: torch.compile(net, backend="eager")]
)
def test_changes_reach_a_scripted_or_compiled_module(wrap):
    module = wrap(net := Scaled())
    holder = module if isinstance(module, torch.jit.ScriptModule) else net
    with Collector(Still, TorchPolicy(module, Still()), steps=8) as collector:
        for level in (2.0, 3.0):
            holder.gain, holder.weight.data[0], holder.shift[0] = level, level, level
            assert set(collector.collect().actions.flat) == {level * level + level}


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.ones(1)), 1.0
        self.register_buffer("shift", torch.zeros(1))

    def forward(self, observations):
        return -observations[:, 1:] * self.weight * self.gain + self.shift


@pytest.mark.slow
@pytest.mark.parametrize("sampler_class", [None, MultiprocessingSampler])
def test_a_distributed_module_acts_without_the_other_ranks(sampler_class, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        module = nn.parallel.DistributedDataParallel(net := Scaled())
        monkeypatch.setattr(type(module), "_pre_forward", None)  # where the collectives are
        policy = TorchPolicy(module, Still())
        with Collector(Still, policy, steps=8, sampler_class=sampler_class) as collector:
            for level in (2.0, 3.0):
                net.weight.data[0] = net.shift[0] = level
                assert set(collector.collect().actions.flat) == {2 * level}
            batch = collector.sampler.obtain_samples(0, 1, policy.get_param_values())
        assert set(batch.actions.flat) == {6}
        assert rollout(Still, policy, max_episode_length=1)["actions"].item() == 6
    finally:
        torch.distributed.destroy_process_group()


class Newest(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(1))

    def forward(self, observations, state, prev_action):
        newest = observations.reshape(len(observations), -1, 2)[:, -1]
        return {"action": newest.float().sign() * self.gain, "state": state + 1}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
@pytest.mark.parametrize("wrap", [lambda inner, env: FrameStack(inner, 3), OrnsteinUhlenbeckNoise])
def test_a_collector_goes_in_and_out_of_inference_mode(wrap, mode):
    def run(modes):
        env = TensorStrolls(mode)
        inner = TorchPolicy(Newest(), env, initial_state=torch.zeros(1), prev_action=True)
        with torch.inference_mode(modes[0]):
            collector = Collector(env, wrap(inner, env), steps=env.num_envs, seed=0)
        with collector:
            for is_on in modes:
                inner.module.gain *= 0.875
                with torch.inference_mode(is_on):
                    yield collector.collect().actions.tolist()

    assert list(run([True, False] * 7)) == list(run([False] * 14))


@pytest.mark.parametrize("how", ["evaluate", "collect"])
def test_a_module_may_keep_the_results_of_its_last_forward_pass(how):
    class Keeping(nn.Linear):
        def forward(self, observations):
            self.last = torch.distributions.Normal(super().forward(observations), 1.0)
            return {"mean": self.last.mean, "log_std": torch.zeros(1)}

    policy = TorchPolicy(module := Keeping(2, 1), Still(), deterministic=True)
    expected = pytest.approx(module(torch.tensor([[0.5, -1]]))["mean"].item())
    if how == "evaluate":
        assert evaluate(policy, Still, 1, max_episode_length=1, seed=0).actions.item() == expected
        return
    with Collector(Still, policy, steps=1, n_envs=1) as collector:
        for size in (5, 5, 7):
            module(torch.randn(size, 2))["mean"].sum().backward()
            assert collector.collect().actions.item() == expected


@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_logits_for_multi_binary_actions_give_bernoulli_draws(shape):
    module, env = nn.Linear(2, 3), Still(MultiBinary(shape))
    nn.init.zeros_(module.weight)
    module.bias.data[:] = torch.tensor([-2.0, 0.1, 1.0])
    policy = TorchPolicy(module, env)
    with Collector(env, policy, steps=512, n_envs=32, seed=0) as collector:
        data = to_torch(collector.collect())
    flat = data.actions.flatten(1).float()
    assert (flat.mean(0) - module.bias.sigmoid()).abs().max() < 0.06
    expected = torch.distributions.Bernoulli(logits=module(data.observations))
    ours = policy.distribution(module(data.observations))
    torch.testing.assert_close(ours.log_prob(data.actions), expected.log_prob(flat).sum(1))
    torch.testing.assert_close(data.agent_infos["log_prob"], expected.log_prob(flat).sum(1))
    torch.testing.assert_close(ours.entropy(), expected.entropy().sum(1))
    assert evaluate(policy, env, 1, max_episode_length=1, seed=0).actions.ravel().tolist() == [
        0,
        1,
        1,
    ]


def constant(**outputs):
    return Head(1, lambda rows: {name: rows * 0 + value for name, value in outputs.items()})


def test_evaluation_refuses_to_guess_how_a_mean_is_squashed():
    policy = TorchPolicy(constant(action=0.5, mean=0.9), Still())
    with pytest.raises(ValueError, match=r"no 'mode'.*mean\.tanh\(\)"):
        evaluate(policy, Still, 1, max_episode_length=1, seed=0)
    assert (
        evaluate(policy, Still, 1, max_episode_length=1, seed=0, deterministic=False).actions == 0.5
    )


class Clip(PolicyWrapper):
    def get_actions(self, observations, live=None):
        actions, infos = super().get_actions(observations, live)
        return np.clip(actions, -0.25, 0.25, out=actions), infos


class Halve(PolicyWrapper):
    def get_actions(self, observations, live=None):
        actions, infos = super().get_actions(observations, live)
        return actions / 2, {**infos}


class Jitter(PolicyWrapper):
    def get_actions(self, observations, live=None):
        actions, infos = super().get_actions(observations, live)
        return actions + np.random.normal(), {**infos, "mode": actions}


class HalveByItself:
    def __init__(self, inner):
        self.inner = inner

    def get_actions(self, observations):
        actions, infos = self.inner.get_actions(observations)
        return actions / 2, infos


def noisy(inner):
    return GaussianNoise(inner, Still(), 0.5)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([Clip], 0.25),
        ([Clip, Halve], 0.125),
        ([noisy, Halve, noisy], 0.375),
        ([Halve, Jitter, Halve], 0.1875),
        ([HalveByItself], 0.375),
        ([lambda inner: FrameStack(inner, 1), HalveByItself, noisy], 0.375),
    ],
)
def test_evaluation_passes_the_mode_through_the_user_s_wrappers(layers, expected):
    policy = TorchPolicy(constant(mean=0.75, log_std=0.0), Still())
    for layer in layers:
        policy = layer(policy)
    assert set(evaluate(policy, Still, 2, max_episode_length=3, seed=0).actions.flat) == {expected}
    played = rollout(Still, policy, max_episode_length=3, deterministic=True)
    assert set(played["actions"].flat) == {expected}
    assert set(played["agent_infos"]["mean"].flat) == {0.75}
    assert len(set(rollout(Still, policy, max_episode_length=50)["actions"].flat)) > 1
