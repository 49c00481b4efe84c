"""Policies given tensors, against the same policies given arrays."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from tests.policies.test_pickling import repickled
from tests.torch.places import NEEDS_CUDA
from trajkit import EnvSpec
from trajkit.data._shared import columns
from trajkit.policies import (
    EpsilonGreedy,
    FrameStack,
    GaussianNoise,
    NormalizeObservations,
    OrnsteinUhlenbeckNoise,
    PolicyWrapper,
    RandomPolicy,
    _draws,
)
from trajkit.policies._shared import PolicyGroup, batched
from trajkit.testing import check_policy, make_trajectory_batch
from trajkit.torch import TorchPolicy

LANES = 6
SEEN = spaces.Box(-5, 5, (3,), np.float32)
BOX = spaces.Box(-1, 1, (2,), np.float32)
FIVE = spaces.Discrete(5, start=-1)
PARTS = spaces.MultiDiscrete([2, 3], start=[1, 0], dtype=np.int32)


class Net(nn.Module):
    def __init__(self, head, n_inputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.linear = head, nn.Linear(n_inputs, 5)
        self.log_std = nn.Parameter(torch.tensor([-1.0, 0.5]))

    def forward(self, seen, state=None, prev_action=None, prev_reward=None):
        seen = seen["position"] if isinstance(seen, dict) else seen
        hidden, outputs = self.linear(seen.flatten(1)), {}
        if state is not None:
            hidden = hidden + state[0] + prev_action[:, :1] + prev_reward[:, None]
            outputs["state"] = hidden.tanh(), state[1] + 1
        if self.head == "mean":
            outputs["log_std"] = self.log_std
        chosen = hidden if self.head == "logits" else hidden[:, :2]
        return {self.head: chosen, "value": hidden[:, :1], **outputs}


def gaussian(device, n_inputs=3, **options):
    return TorchPolicy(Net("mean", n_inputs), BOX, device=device, **options)


def recurrent(device):
    state = torch.full((5,), 0.5), torch.tensor(3)
    return gaussian(device, initial_state=state, prev_action=True, prev_reward=True)


def normalized(policy):
    policy = NormalizeObservations(policy, SEEN, clip=1)
    policy.update(np.random.default_rng(0).normal(1, 2, (50, 3)))
    return policy


class Summed(PolicyWrapper):
    """Shows the policy the sum of its episode's observations."""

    def get_actions(self, observations, live=None):
        return super().get_actions(self._add(observations), live)

    def get_tensor_actions(self, observations, live=None):
        return super().get_tensor_actions(self._add(observations), live)

    def _add(self, observations):
        self.state = observations + (0 if self.state is None else self.state)
        return self.state


POLICIES = {
    "gaussian": gaussian,
    "deterministic": lambda device: gaussian(device, deterministic=True),
    "categorical": lambda device: TorchPolicy(Net("logits"), FIVE, device=device),
    "parts": lambda device: TorchPolicy(Net("logits"), PARTS, device=device),
    "action": lambda device: TorchPolicy(Net("action"), BOX, device=device),
    "recurrent": recurrent,
    "random": lambda device: RandomPolicy(spaces.Dict(a=BOX, b=FIVE)),
    "normalized": lambda device: normalized(gaussian(device)),
    "noise": lambda device: GaussianNoise(gaussian(device), BOX, np.array([0.1, 2])),
    "correlated": lambda device: OrnsteinUhlenbeckNoise(recurrent(device), BOX),
    "epsilon": lambda device: EpsilonGreedy(POLICIES["parts"](device), PARTS, 0.5),
    "frames": lambda device: normalized(FrameStack(gaussian(device, 9), 3)),
    "custom": lambda device: Summed(PolicyWrapper(gaussian(device))),
}


@pytest.fixture
def same_draws(monkeypatch):
    monkeypatch.setattr(_draws, "_draws_for_itself", lambda like: False)


def seeded(policy):
    player = batched(policy)
    player.seed(1)
    return player


def play(player, place=None, ticks=range(5)):
    """What each tick gave: from tensors if there is a place, or else from arrays."""
    put = (lambda values: values) if place is None else place.put
    calls = player if place is None else player.for_tensors()
    results = []
    for tick in ticks:
        rng = np.random.default_rng(tick)
        player.reset(rng.random(LANES) < 0.4 if tick else np.ones(LANES, bool))
        seen, final = put(tuple(rng.normal(size=(2, LANES, 3)).astype(np.float32)))
        actions, infos = calls.get_actions(seen, rng.random(LANES) < 0.8 if tick % 2 else None)
        calls.observe(columns.clone(actions), put(rng.normal(size=LANES)))
        results.append((actions, infos, calls.final_info(final, np.ones(LANES, bool))))
    return tuple(results)


def assert_close(found, expected):
    found, expected = (dict(columns.leaves(columns.fetch(each))) for each in (found, expected))
    assert found.keys() == expected.keys()
    for path, leaf in expected.items():
        np.testing.assert_allclose(found[path], leaf, 1e-4, 1e-5, err_msg=str(path), strict=True)


@pytest.mark.parametrize("name", POLICIES)
def test_tensors_give_what_arrays_give_with_no_wait(place, same_draws, name):
    player, twin = seeded(POLICIES[name](place.device)), seeded(POLICIES[name]("cpu"))
    with place.no_waits():
        found = play(player, place)
    player.for_tensors().check_actions()
    assert place.holds(found)
    assert_close(found, play(twin))
    assert columns.describe(player.get_state()) == columns.describe(twin.get_state())


@pytest.mark.parametrize("name", ["recurrent", "correlated", "frames", "custom"])
def test_state_carries_over_to_another_policy(place, same_draws, name):
    first, second, twin = (seeded(POLICIES[name](d)) for d in (place.device, place.device, "cpu"))
    play(first, place), play(twin)
    state = first.get_state()
    assert not columns.has_tensors(state)
    second.set_state(state)
    second.seed(2), twin.seed(2)
    assert_close(play(second, place, range(5, 8)), play(twin, None, range(5, 8)))


@pytest.mark.parametrize("name", ["recurrent", "correlated", "frames"])
def test_arrays_may_follow_tensors(place, same_draws, name):
    player, twin = seeded(POLICIES[name](place.device)), seeded(POLICIES[name]("cpu"))
    play(player, place), play(twin)
    found = play(player, None, range(5, 8))
    assert not columns.has_tensors(found)
    assert_close(found, play(twin, None, range(5, 8)))


@pytest.mark.parametrize("own_draws", [False, True])
@pytest.mark.parametrize("name", ["categorical", "correlated"])
def test_a_copy_goes_on_with_the_same_bits(place, monkeypatch, name, own_draws):
    monkeypatch.setattr(_draws, "_draws_for_itself", lambda like: own_draws)
    player = seeded(POLICIES[name](place.device))
    play(player, place)
    copies = [copy.deepcopy(player.policy)]
    if place.device.type != "meta":
        copies.append(pickle.loads(pickle.dumps(player.policy)))
    expected = columns.fetch(play(player, place, range(5, 8)))
    for each in copies:
        assert columns.equal(columns.fetch(play(batched(each), place, range(5, 8))), expected)


def test_a_devices_own_draws_have_the_right_distributions(place, monkeypatch):
    monkeypatch.setattr(_draws, "_draws_for_itself", lambda like: True)
    before = torch.get_rng_state()
    logits = np.tile(np.float32([0, np.log(3), -np.inf, -np.inf, np.log(6)]), (20_000, 1))
    policy = TorchPolicy(nn.Identity(), FIVE, device=place.device, seed=0)
    first, second = (columns.fetch(policy.get_tensor_actions(place.put(logits))[0]) for _ in "ab")
    np.testing.assert_allclose(np.bincount(first + 1) / 20_000, [0.1, 0.3, 0, 0, 0.6], atol=0.015)
    assert not np.isin(first, [1, 2]).any() and (first != second).any()
    assert torch.equal(torch.get_rng_state(), before)
    actions, infos = gaussian(place.device, seed=0).get_tensor_actions(
        place.put(np.zeros((20_000, 3), np.float32))
    )
    noise = columns.fetch((actions - infos["mean"]) / infos["log_std"].exp())
    np.testing.assert_allclose([noise.mean(0), noise.std(0)], [[0, 0], [1, 1]], atol=0.03)


@pytest.mark.parametrize("name", ["gaussian", "categorical", "action", "noise", "frames"])
def test_an_invalid_lane_raises_at_the_check(place, name):
    player = seeded(POLICIES[name](place.device))
    seen = np.zeros((LANES, 3), np.float32)
    spoilt = np.where(np.isin(np.arange(LANES), [1, 4])[:, None], np.float32("nan"), seen)
    with place.no_waits():
        player.for_tensors().get_actions(place.put(spoilt), np.arange(LANES) != 1)
        player.reset()
        player.for_tensors().get_actions(place.put(seen))
    with pytest.raises(ValueError, match=r"must be finite.* but lane 4 breaks that"):
        player.for_tensors().check_actions()
    player.for_tensors().get_actions(place.put(seen))
    player.for_tensors().check_actions()
    player.for_tensors().get_actions(place.put(seen))
    player.for_tensors().get_actions(place.put(spoilt))  # and when it is not the first tick
    with pytest.raises(ValueError, match="lane 1 breaks that"):
        player.for_tensors().check_actions()


def test_random_actions_are_legal(place):
    legal = np.eye(5, dtype=np.int8)[[3, 0, 4, 1]]
    inner = TorchPolicy(Net("logits"), FIVE, device=place.device)
    policy = EpsilonGreedy(inner, FIVE, 1.0, mask_key="legal")
    seen = place.put({"position": np.zeros((4, 3), np.float32), "legal": legal})
    with place.no_waits():
        actions, _ = policy.get_tensor_actions(seen)
    assert actions.tolist() == [2, -1, 3, 0]


def test_observations_move_to_the_policy(place, same_draws):
    host = type(place)("cpu")
    expected = play(seeded(recurrent("cpu")))
    found = play(seeded(recurrent(place.device)), host)
    assert place.holds(found)
    assert_close(found, expected)
    found = play(seeded(normalized(recurrent("cpu"))), place)
    assert host.holds(found)
    assert_close(found, play(seeded(normalized(recurrent("cpu")))))


class ForArrays(PolicyWrapper):
    def get_actions(self, observations, live=None):
        return super().get_actions(observations.astype(np.float32).copy() / 2, live)


class Halved(TorchPolicy):
    def final_info(self, observations, mask):
        return super().final_info(observations.copy() / 2, mask)


class OneLane:
    def get_action(self, observation):
        return observation.copy()[:2], {}

    def observe(self, actions, rewards):
        assert isinstance(actions, np.ndarray) and isinstance(rewards, np.ndarray)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda seen: seen.copy()[:, :2],
        OneLane,
        lambda: GaussianNoise(OneLane(), BOX),
        lambda: ForArrays(recurrent("cpu")),
        lambda: normalized(Halved(Net("mean"), BOX)),
    ],
)
def test_code_written_for_arrays_is_given_arrays(place, make):
    player = seeded(make())
    assert not player.abilities.takes_tensors and not player.abilities.is_stateless
    assert player.device is None
    found = play(player, place)
    assert not columns.has_tensors(found)
    assert columns.equal(found, play(seeded(make())))


def test_get_actions_gives_arrays_for_tensors_too(place):
    policy = normalized(FrameStack(gaussian(place.device, 6), 2))
    assert not columns.has_tensors(policy.get_actions(place.put(np.zeros((2, 3), np.float32))))


def test_only_policies_that_remember_nothing_are_stateless():
    stateless = [
        name for name, make in POLICIES.items() if batched(make("cpu")).abilities.is_stateless
    ]
    assert set(POLICIES) - set(stateless) == {"recurrent", "correlated", "frames", "custom"}


def test_policies_side_by_side(place, same_draws):
    def group(device):
        both = PolicyGroup([batched(recurrent(device)), batched(gaussian(device))], 3)
        both.seed(1)
        return both

    player = group(place.device)
    with place.no_waits():
        found = play(player, place)
    assert_close(found, play(group("cpu")))


def test_the_policys_results_are_copies(place):
    player = seeded(gaussian(place.device))
    _, infos = player.for_tensors().get_actions(place.put(np.zeros((2, 3), np.float32)))
    player.policy.module.log_std.detach().zero_()
    assert infos["log_std"].tolist() == [[-1, 0.5]] * 2


def test_statistics_are_summed_on_the_device(place):
    host = make_trajectory_batch([40, 30], env_spec=EnvSpec(SEEN, BOX))
    ours, theirs = (normalized(RandomPolicy(BOX)) for _ in range(2))
    ours.update(batch := place.batch(host))
    theirs.update(host)
    assert "observations" not in vars(batch)
    np.testing.assert_allclose([ours.mean, ours.std], [theirs.mean, theirs.std], 1e-12)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("history", [{}, {"frame_stack": 4, "start_steps": [7, 0]}])
def test_a_learner_stacks_frames_on_the_device(place, last, history):
    host = make_trajectory_batch([4, 1], env_spec=EnvSpec(SEEN, BOX), **history)
    stacker, batch = FrameStack(RandomPolicy(BOX), 3), place.batch(host)
    with place.no_waits():
        found = stacker.stack(batch, last=last, device=place.device)
    assert place.holds(found)
    assert_close(found, stacker.stack(host, last=last))


def test_check_policy_tries_tensors_too():
    class Forgetful(Summed):
        def get_actions(self, observations, live=None):
            return super().get_actions(observations, live)

        def get_tensor_actions(self, observations, live=None):
            return PolicyWrapper.get_tensor_actions(self, observations, live)

    check_policy(Summed(recurrent("cpu")), EnvSpec(SEEN, BOX))
    with pytest.warns(UserWarning, match="get_tensor_actions differs from get_actions"):
        check_policy(Forgetful(gaussian("cpu")), EnvSpec(SEEN, BOX))


def test_a_policy_on_an_apple_gpu_is_given_arrays():
    def player(device):
        return batched(GaussianNoise(TorchPolicy(nn.Identity(), BOX, device=device), BOX))

    assert (player("mps").abilities.takes_tensors, player("mps").device) == (False, None)
    assert (player("meta").abilities.takes_tensors, player("meta").device) == (
        True,
        torch.device("meta"),
    )


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def test_a_copys_rnn_is_flattened_once(device):
    flattened = []

    class Gru(nn.GRU):
        def flatten_parameters(self):
            flattened.append(self)
            super().flatten_parameters()

        def forward(self, observations):
            return super().forward(observations[None])[0][0]

    twin = copy.deepcopy(TorchPolicy(Gru(3, 2), BOX, device=device))
    for _ in range(2):
        twin.get_actions(np.zeros((LANES, 3), np.float32))
    assert flattened.count(twin.module) == 1


@pytest.mark.parametrize("name", POLICIES)
def test_a_pickle_goes_on_from_the_middle_of_a_tick(name, tmp_path):
    policy, mask = POLICIES[name]("cpu"), np.ones(LANES, bool)
    seen = torch.ones(LANES, 3)
    policy.get_tensor_actions(seen)
    twin = repickled(policy, tmp_path / "policy")
    found, expected = (
        (batched(each).for_tensors().final_info(seen, mask), each.get_tensor_actions(seen))
        for each in (twin, policy)
    )
    assert columns.has_tensors(found[0]) == (name != "random")
    assert columns.equal(columns.fetch(found), columns.fetch(expected))


def test_a_pickle_keeps_the_check_that_was_put_off(tmp_path):
    policy = GaussianNoise(gaussian("cpu"), BOX)
    policy.get_tensor_actions(torch.full((2, 3), torch.nan))
    with pytest.raises(ValueError, match="lane 0 breaks that"):
        repickled(policy, tmp_path / "policy").check_actions()


@pytest.mark.parametrize("name", ["gaussian", "parts"])
def test_a_distribution_can_be_pickled(name, tmp_path):
    policy = POLICIES[name]("cpu")
    actions, infos = policy.get_tensor_actions(torch.ones(LANES, 3))
    distribution = repickled(policy.distribution(infos), tmp_path / "distribution")
    torch.testing.assert_close(distribution.log_prob(actions), infos["log_prob"])
