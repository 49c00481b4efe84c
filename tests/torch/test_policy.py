import copy
import math
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.distributions import Categorical, Independent, Normal, kl_divergence

import trajkit
from trajkit.policies import PolicyWrapper
from trajkit.torch import TorchPolicy, to_torch

BOX = Box(-1, 1, (2,))


def echo(space, **options):
    """A policy whose module's outputs are the observations."""
    return TorchPolicy(nn.Identity(), space, seed=0, **options)


def rows(values, count):
    return np.tile(np.array(values, np.float32), (count, 1))


def test_categorical_actions_have_the_right_frequencies_and_log_probs():
    probs = np.array([0.2, 0, 0.7, 0.1])
    logits = rows([math.log(2), -math.inf, math.log(7), 0], 20_000)
    actions, infos = echo(Discrete(4, start=-1)).get_actions(logits)
    assert_allclose(np.bincount(actions + 1) / len(actions), probs, atol=0.01)
    assert_allclose(np.exp(infos["log_prob"]), probs[actions + 1], 1e-5)
    assert 0 not in actions and set(infos["mode"]) == {1}


def test_multi_discrete_parts_are_independent():
    policy = echo(MultiDiscrete([2, 3], start=[1, 0]))
    logits = np.random.default_rng(0).normal(size=(200, 5)).astype(np.float32)
    actions, infos = policy.get_actions(logits)
    assert set(actions[:, 0]) == {1, 2} and set(actions[:, 1]) == {0, 1, 2}
    logits, actions = to_torch((logits, actions))
    first, second = Categorical(logits=logits[:, :2]), Categorical(logits=logits[:, 2:])
    expected = first.log_prob(actions[:, 0] - 1) + second.log_prob(actions[:, 1])
    ours = policy.distribution(logits)
    assert_allclose(infos["log_prob"], expected, 1e-5)
    assert_allclose(ours.log_prob(actions), expected, 1e-5)
    assert_allclose(ours.entropy(), first.entropy() + second.entropy(), 1e-5)


@pytest.mark.parametrize("shape", [(), (2,), (2, 3)])
def test_gaussians_agree_with_torch(shape):
    policy = echo(Box(-1, 1, shape))
    mean, log_std = np.random.default_rng(1).normal(size=(2, 5000, *shape)).astype(np.float32)
    actions, infos = policy.get_actions({"mean": mean, "log_std": log_std})
    noise = (actions - mean) / np.exp(log_std)
    assert actions.dtype == np.float32 and abs(noise.mean()) < 0.04 and abs(noise.std() - 1) < 0.04

    mean, log_std, actions = to_torch((mean, log_std, actions))
    theirs, other = (
        Independent(Normal(m, s.exp()), len(shape)) for m, s in [(mean, log_std), (log_std, mean)]
    )
    ours = policy.distribution(to_torch(infos))
    assert_allclose(infos["log_prob"], theirs.log_prob(actions), atol=1e-3)
    assert_allclose(ours.log_prob(actions), theirs.log_prob(actions), atol=1e-4)
    assert_allclose(ours.entropy(), theirs.entropy(), atol=1e-4)
    found = ours.kl(policy.distribution({"mean": log_std, "log_std": mean}))
    assert_allclose(found, kl_divergence(theirs, other), 1e-4, 1e-4)


def test_masked_logits_give_finite_losses_and_gradients():
    policy, raw = echo(Discrete(3)), torch.tensor([[0.3, 1, 2], [1, 2, 3]], requires_grad=True)
    mask = torch.tensor([[0, -math.inf, 0], [-math.inf] * 3])  # the second row is padding
    ours, other = policy.distribution(raw + mask), policy.distribution(2 * raw + mask)
    (ours.log_prob(torch.tensor([2, 0])) + ours.entropy() + ours.kl(other)).sum().backward()
    assert raw.grad.isfinite().all() and raw.grad[0, 1] == 0 and raw.grad[0, 0] != 0
    legal = torch.tensor([0.3, 2])
    first, second = Categorical(logits=legal), Categorical(logits=2 * legal)
    assert_allclose(ours.entropy()[0].item(), first.entropy(), 1e-5)
    assert_allclose(ours.kl(other)[0].item(), kl_divergence(first, second), 1e-5)


def test_deterministic_takes_the_mode_and_can_be_switched():
    policy = echo(Discrete(2), deterministic=True)
    assert policy.get_actions(rows([0, 0.1], 50))[0].all()
    policy.deterministic = False
    assert not policy.get_actions(rows([0, 0.1], 50))[0].all()
    outputs = {"mean": rows([3, 4], 1), "log_std": rows([0, 0], 1)}
    assert echo(BOX, deterministic=True).get_actions(outputs)[0].tolist() == [[3, 4]]


def test_the_seed_decides_the_actions_and_global_generators_are_unused():
    before, policy = torch.get_rng_state(), echo(Discrete(9))

    def draw(seed):
        policy.seed(seed)
        return policy.get_actions(np.zeros((20, 9)))[0].tolist()

    assert draw(1) == draw(1) != draw(2)
    assert torch.equal(before, torch.get_rng_state())


class Options(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
        self.log_std = nn.Parameter(torch.zeros(2))

    def forward(self, observations):
        out = self.net(observations["arm"]["pos"])
        extra = {"option": observations["img"][:, 0]}
        return {"mean": out[:, :2], "log_std": self.log_std, "value": out[:, 2:], "latent": extra}


OBSERVATIONS = {"arm": {"pos": np.arange(12.0).reshape(4, 3)}, "img": np.ones((4, 2), np.uint8)}


def test_nested_observations_extra_outputs_and_bootstrap_values():
    policy = TorchPolicy(Options(), BOX)
    _, infos = policy.get_actions(OBSERVATIONS)
    assert infos.keys() == {"mean", "log_std", "value", "latent", "log_prob"}
    assert infos["value"].shape == (4,) and infos["log_std"].shape == (4, 2)
    assert infos["latent"]["option"].dtype == np.uint8
    final = policy.final_info(OBSERVATIONS, np.ones(4, bool))
    assert_array_equal(final["value"], infos["value"])
    assert final["log_std"].shape == (4, 2)
    action, info = policy.get_action({"arm": {"pos": np.arange(3.0)}, "img": np.ones(2, np.uint8)})
    assert action.shape == (2,) and info["value"] == pytest.approx(infos["value"][0], abs=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("prepare", [lambda module: module, torch.jit.script])
def test_acting_turns_dropout_off_and_leaves_the_mode(prepare):
    module, ones = prepare(nn.Sequential(nn.Dropout())), np.ones((50, 2), np.float32)
    assert_array_equal(TorchPolicy(module, BOX).get_actions(ones)[0], ones)
    assert all(layer.training for layer in module.modules())
    assert 0 in TorchPolicy(module, BOX, eval_mode=False).get_actions(ones)[0]


class NoisyLinear(nn.Linear):
    def forward(self, observations):
        return 0 * super().forward(observations) + self.training


class Perturbed(nn.Linear):
    def reset_noise(self):
        pass

    def forward(self, observations):
        return 0 * super().forward(observations) + self.training


@pytest.mark.parametrize("layer", [NoisyLinear, Perturbed])
def test_a_noisy_net_explores_in_training_mode_but_not_in_an_evaluation(layer):
    module = nn.Sequential(layer(3, 1), nn.Dropout())
    policy = TorchPolicy(module, "Pendulum-v1", deterministic=True)
    with trajkit.Collector("Pendulum-v1", policy, steps=32) as collector:
        assert (collector.collect().actions == 1).all()
        assert not trajkit.evaluate(policy, "Pendulum-v1", 1, seed=0).actions.any()
        assert (collector.collect().actions == 1).all()
        module.eval()
        assert not collector.collect().actions.any()


def test_parameters_include_buffers_and_are_a_snapshot():
    source, target = TorchPolicy(Options(), BOX), TorchPolicy(Options(), BOX)
    source.module(to_torch(OBSERVATIONS, dtype=torch.float32))  # moves the running mean
    values, expected = source.get_param_values(), source.get_actions(OBSERVATIONS)[1]
    nn.init.ones_(source.module.log_std)
    target.set_param_values(values)
    for policy in (target, copy.deepcopy(target), pickle.loads(pickle.dumps(target))):
        infos = policy.get_actions(OBSERVATIONS)[1]
        assert_array_equal(infos["mean"], expected["mean"])
        assert not infos["log_std"].any() and not expected["log_std"].any()


def test_bad_parameters_change_nothing():
    policy = TorchPolicy(nn.Linear(2, 2), BOX)
    before = policy.get_param_values()
    with pytest.raises(ValueError, match=r"bias must have shape \[2\]"):
        policy.set_param_values({"weight": np.ones((2, 2)), "bias": np.ones(3)})
    with pytest.raises(ValueError, match=r"missing \['bias'\], unexpected \['b'\]"):
        policy.set_param_values({"weight": np.ones((2, 2)), "b": np.ones(2)})
    with pytest.raises(TypeError, match="Expected a dict"):
        policy.set_param_values(np.ones(6))
    assert_array_equal(policy.get_param_values()["weight"], before["weight"])


def test_the_policy_follows_its_module_to_another_dtype():
    policy = TorchPolicy(nn.Linear(2, 2), Discrete(2))
    policy.module.double()
    assert policy.get_actions(rows([1, 2], 1))[1]["logits"].dtype == np.float64


def test_an_action_output_serves_any_space():
    policy = echo(Dict(move=BOX, fire=Discrete(2)))
    action = {"move": rows([0.5, 1], 1), "fire": np.array([1])}
    actions, infos = policy.get_actions({"action": action})
    assert actions["move"].tolist() == [[0.5, 1]] and actions["fire"] == 1 and not infos


def test_an_idle_lane_may_have_no_legal_action():
    policy, logits = PolicyWrapper(echo(Discrete(2))), np.array([[0, 1], [-np.inf, -np.inf]])
    assert len(policy.get_actions(logits, np.array([True, False]))[0]) == 2
    with pytest.raises(ValueError, match="not all -inf, but lane 1"):
        policy.get_actions(logits)


@pytest.mark.parametrize(
    ("space", "outputs", "message"),
    [
        (Discrete(2), rows([0, np.nan], 1), "logits must be finite"),
        (Discrete(3), rows([0, 1], 1), r"logits must have shape \[\.\.\., 3\]"),
        (Discrete(2), np.zeros((1, 1, 2)), "one distribution for each"),
        (BOX, rows([0, np.nan], 1), "action must be finite"),
        (BOX, {"logits": rows([0, 1], 1)}, "logits need a Discrete"),
        (BOX, {"mean": rows([0, 1], 1)}, "'mean' and 'log_std'"),
        (BOX, {"mean": rows([0], 1), "log_std": rows([0], 1)}, "mean must be rows"),
        (BOX, {"mean": rows([0, 1], 2), "log_std": rows([0], 2)}, "log_std must be one number"),
        (BOX, {"mean": rows([0, np.nan], 1), "log_std": rows([0, 0], 1)}, "must be finite"),
        (BOX, {"mean": rows([0, 0], 1), "log_std": rows([0, -np.inf], 1)}, "log_std must be fin"),
        (Discrete(2), {"mean": rows([0], 1), "log_std": rows([0], 1)}, "need a Box"),
        (Discrete(2), {"logits": rows([0, 1], 1), "state": rows([0], 1)}, "initial_state="),
    ],
)
def test_bad_outputs_are_explained(space, outputs, message):
    with pytest.raises(ValueError, match=message):
        echo(space).get_actions(outputs)


def test_other_mistakes_are_explained():
    with pytest.raises(TypeError, match="returned a tuple"):
        echo(BOX).get_actions((rows([0], 1), rows([0], 1)))
    with pytest.raises(TypeError, match="instance of torch"):
        TorchPolicy(nn.Identity, BOX)
    with pytest.raises(ValueError, match=r"actions must have shape \[4\]"):
        echo(Discrete(2)).distribution(torch.zeros(4, 2)).log_prob(torch.zeros(4, 1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_policy_on_cuda_acts_as_on_the_cpu():
    on_cpu, on_gpu = (TorchPolicy(Options(), BOX, device=d, seed=0) for d in ("cpu", "cuda"))
    on_cpu.set_param_values(on_gpu.get_param_values())
    assert on_gpu.device.type == "cuda"
    expected = on_cpu.get_actions(OBSERVATIONS)[0]
    assert_allclose(on_gpu.get_actions(OBSERVATIONS)[0], expected, atol=1e-3)
    on_gpu.module.cpu()
    assert on_gpu.device.type == "cpu" and on_gpu.get_actions(OBSERVATIONS)[0].shape == (4, 2)

    policy = TorchPolicy(nn.Linear(2, 5), MultiDiscrete([2, 3], start=[1, 1]), device="cuda")
    actions, infos = to_torch(policy.get_actions(rows([1, 2], 8)), "cuda")
    torch.testing.assert_close(policy.distribution(infos).log_prob(actions), infos["log_prob"])


def test_a_mean_beside_an_own_action_needs_a_mode(recwarn):
    outputs = {"action": rows([0.9, 1], 1), "mean": rows([2, 7], 1)}
    policy = echo(BOX, deterministic=True)
    assert policy.get_actions({**outputs, "mode": rows([0.5, 1], 1)})[0].tolist() == [[0.5, 1]]
    assert echo(BOX).get_actions(outputs)[0] == pytest.approx(outputs["action"])
    assert not recwarn
    with pytest.raises(ValueError, match="no 'mode'"):
        policy.get_actions(outputs)


def test_a_bare_module_that_needs_tensors_is_pointed_to_torch_policy():
    with pytest.raises(TypeError, match=r"Linear is a bare nn\.Module.*TorchPolicy"):
        PolicyWrapper(nn.Linear(2, 2)).get_actions(rows([1, 2], 1))
    assert PolicyWrapper(nn.Identity()).get_actions(rows([1, 2], 1))[0].tolist() == [[1, 2]]
    with pytest.raises(AttributeError, match="float"):  # a function's error is left alone
        PolicyWrapper(lambda observations: observations.float()).get_actions(rows([1, 2], 1))
