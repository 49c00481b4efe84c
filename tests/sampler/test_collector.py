import functools
import itertools
import pickle
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from pettingzoo.classic import rps_v2, tictactoe_v3

from tests.envs.batched import IsaacLike, drift
from tests.simulated_device import DEVICE, SimulatedDevice
from trajkit import load_checkpoint, save_checkpoint
from trajkit.envs import spec_of
from trajkit.policies import GaussianNoise, PerAgentPolicy, RandomPolicy
from trajkit.sampler import (
    CentralSampler,
    Collector,
    FragmentWorker,
    LocalSampler,
    MultiprocessingSampler,
    VecSampler,
    WorkerFactory,
)
from trajkit.testing import assert_batches_equal
from trajkit.torch import TorchPolicy

CARTPOLE = "CartPole-v1"


class Labelled(gymnasium.Env):
    """Shows its label, and never ends."""

    observation_space = action_space = gymnasium.spaces.Box(-1e3, 1e3, (1,), np.float32)

    def __init__(self, label=0):
        self.observation = np.float32([label])

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 1.0, False, False, {}


class Plain:
    """No parameters and no state."""

    weight = 1.0

    def get_actions(self, observations):
        return np.full((len(observations), 1), self.weight, np.float32), {}


class OneLane:
    weight = 1.0

    def get_action(self, observation):
        return np.float32([self.weight]), {}


class Parameters:
    def get_param_values(self):
        return [self.weight]  # a list, which a sampler would deal out to its workers

    def set_param_values(self, values):
        (self.weight,) = values


class PlainWithParameters(Parameters, Plain):
    pass


class OneLaneWithParameters(Parameters, OneLane):
    pass


class Counting(Plain):
    """Counts each lane's steps, where no sampler can see it."""

    def reset(self, do_resets=None):
        self.count = 0

    def get_actions(self, observations):
        self.count += 1
        return super().get_actions(observations)[0], {"count": [self.count] * len(observations)}


class CountingWithState(Counting):
    def get_state(self):
        return np.full(2, self.count)

    def set_state(self, state):
        self.count = int(state[0])


class CountingWithParameters(Parameters, Counting):
    pass


def as_function(inner):
    return lambda observations: inner.get_actions(observations)[0]


def wrapped(inner):
    return GaussianNoise(inner, Labelled(), 0.0)


def random_policy():
    return RandomPolicy(spec_of(CARTPOLE))


def cartpoles(n_lanes):
    return SyncVectorEnv([lambda: gymnasium.make(CARTPOLE)] * n_lanes)


def test_it_gives_the_batches_of_the_sampler_that_it_stands_for():
    factory = WorkerFactory(
        seed=3,
        max_episode_length=9,
        n_workers=1,
        worker_class=FragmentWorker,
        worker_args={"n_envs": 8, "timesteps_per_call": 12},
    )
    collector = Collector(CARTPOLE, random_policy(), steps=96, seed=3, max_episode_length=9)
    with collector, LocalSampler(factory, random_policy(), CARTPOLE) as sampler:
        for batch in itertools.islice(collector, 3):
            assert_batches_equal(batch, sampler.obtain_samples(0, 96, ()))
        assert type(collector.sampler) is VecSampler
        assert collector.sampler.total_env_steps == 288
    with pytest.raises(RuntimeError, match="closed"):
        collector.collect()


def test_whole_episodes_need_not_divide():
    with Collector(CARTPOLE, random_policy(), steps=101.0, whole_episodes=True) as collector:
        batch = collector.collect()
    assert batch.n_steps >= 101
    assert batch.terminals.sum() == len(batch)


@pytest.mark.parametrize("dress", [lambda inner: inner, wrapped])
@pytest.mark.parametrize("kind", [Plain, OneLane, PlainWithParameters, OneLaneWithParameters])
def test_each_batch_is_from_the_present_weights(kind, dress):
    inner = kind()
    with Collector(Labelled(), dress(inner), steps=6, n_envs=3) as collector:
        for inner.weight in (2.0, 2.0, 3.0, 1.0):
            assert collector.collect().actions.ravel().tolist() == [inner.weight] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dress"), [(Plain, as_function), (PlainWithParameters, lambda inner: inner)]
)
def test_the_present_weights_reach_other_processes(kind, dress):
    inner = kind()
    with Collector(Labelled, dress(inner), steps=8, n_envs=4, n_workers=2) as collector:
        assert type(collector.sampler) is MultiprocessingSampler
        for inner.weight in (2.0, 3.0):
            batch = collector.collect()
            assert batch.actions.ravel().tolist() == [inner.weight] * 8
            assert batch.provenance["lane"].tolist() == [0, 1, 2, 3]


def test_a_policy_that_cannot_be_pickled_is_still_kept_up_to_date():
    inner, lock = Plain(), threading.Lock()
    inner.hook = lambda: lock
    with Collector(Labelled(), inner, steps=8) as collector:
        for inner.weight in (2.0, 3.0):
            assert set(collector.collect().actions.ravel()) == {inner.weight}


@pytest.mark.parametrize(
    ("kind", "weight"),
    [(Counting, 1.0), (Counting, 2.0), (CountingWithState, 2.0), (CountingWithParameters, 2.0)],
)
def test_the_lanes_keep_their_state(kind, weight):
    policy = kind()
    policy.weight = 1.0
    with Collector(Labelled(), policy, steps=4, n_envs=2) as collector:
        collector.collect()
        policy.weight = weight
        assert collector.collect().agent_infos["count"].tolist() == [3, 4, 3, 4]


def test_it_pickles_with_the_policy_that_is_being_trained():
    policy = Plain()
    with Collector(Labelled(), policy, steps=8) as collector:
        collector.collect()
        loaded_policy, loaded = pickle.loads(pickle.dumps((policy, collector)))
        policy.weight = 5.0  # a change that no worker has had yet
        late = pickle.loads(pickle.dumps(collector))
    with loaded, late:
        assert loaded.policy is loaded_policy
        assert set(loaded.collect().provenance["policy_version"]) == {0}  # so it was not sent again
        loaded_policy.weight = 4.0
        assert set(loaded.collect().actions.ravel()) == {4.0}
        assert set(late.collect().actions.ravel()) == {5.0}


def test_a_checkpoint_goes_on_bit_for_bit_with_a_policy_that_has_no_parameters(tmp_path):
    policy = GaussianNoise(Plain(), spec_of("Pendulum-v1"), 0.5)
    with Collector("Pendulum-v1", policy, steps=16, seed=0) as collector:
        collector.collect()
        save_checkpoint(tmp_path / "run", collector=collector)
        with load_checkpoint(tmp_path / "run")["collector"] as loaded:
            for weight in (1.0, 0.5):
                policy.policy.weight = loaded.policy.policy.weight = weight
                assert_batches_equal(loaded.collect(), collector.collect(), provenance=True)


def test_a_list_shares_the_lanes_in_order():
    envs = [Labelled(1), functools.partial(Labelled, 2), Labelled(3)]
    options = {"steps": 6, "n_envs": 6, "n_workers": 2, "sampler_class": LocalSampler}
    with Collector(envs, Plain(), **options) as collector:
        assert collector.collect().observations.ravel().tolist() == [1, 1, 2, 2, 3, 3]
        batch = collector.collect([None, Labelled(7)])
        assert batch.observations.ravel().tolist() == [1, 1, 2, 7, 7, 7]
        assert set(collector.collect(Labelled(9)).observations.ravel()) == {9}


@pytest.mark.parametrize("is_made", [True, False])
def test_a_vector_env_has_its_own_lanes_and_never_gives_more_steps(is_made):
    env = cartpoles(3) if is_made else functools.partial(cartpoles, 3)
    with Collector(env, random_policy(), steps=150, seed=0) as collector:
        assert "n_envs=3" in repr(collector)
        for batch in itertools.islice(collector, 3):
            assert 130 < batch.n_steps <= 150
        with pytest.raises(ValueError, match="has 3 lanes, but an env_update gave it 2"):
            collector.collect(cartpoles(2))


@pytest.mark.parametrize("n_envs", [4, 8])
def test_a_vector_env_s_constructor_is_called_once(n_envs):
    made = []

    def make():
        return made.append(1) or cartpoles(4)

    with Collector(make, random_policy(), steps=8, n_envs=n_envs) as collector:
        assert collector.collect().lengths.tolist() == [2] * 4
        assert made == [1]


def test_a_game_s_constructor_is_called_once_for_each_lane():
    made = []

    def make():
        return made.append(1) or rps_v2.parallel_env()

    with Collector(make, RandomPolicy(gymnasium.spaces.Discrete(3)), steps=6, n_envs=2) as games:
        assert games.collect()["player_0"].lengths.tolist() == [3, 3]
        assert made == [1, 1]


def test_a_constructor_that_fails_is_not_called_again():
    calls = []
    with pytest.raises(ZeroDivisionError):
        Collector(lambda: calls.append(1) or 1 / 0, random_policy(), steps=8)
    assert calls == [1]


def test_a_device_env_keeps_its_columns_there():
    with SimulatedDevice(), Collector(IsaacLike(5, DEVICE), drift, steps=20) as collector:
        batch = collector.collect()
        assert batch.n_steps == 20
        assert batch._stored_fields()["observations"]["policy"].device == torch.device(DEVICE)


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")  # the simulated device does copy
def test_a_policy_on_a_gpu_stays_in_this_process():
    with SimulatedDevice():
        policy = TorchPolicy(torch.nn.Linear(4, 2), spec_of(CARTPOLE), device=DEVICE)
        with Collector(CARTPOLE, policy, steps=16, n_workers=2) as collector:
            assert type(collector.sampler) is CentralSampler
            assert collector.collect().n_steps == 16


@pytest.mark.slow
def test_a_policy_on_a_gpu_goes_to_the_workers_for_a_game_s_constructor():
    class Claiming(RandomPolicy):
        device = "cuda"

        def get_tensor_actions(self, observations):
            raise AssertionError("games give no tensors")

    policy = Claiming(gymnasium.spaces.Discrete(3))
    with Collector(rps_v2.parallel_env, policy, steps=6, n_envs=2, n_workers=2) as collector:
        assert type(collector.sampler) is MultiprocessingSampler
        assert collector.collect()["player_0"].lengths.tolist() == [3, 3]
    with pytest.raises(ValueError, match="CentralSampler cannot play games"):
        Collector(rps_v2.parallel_env, policy, steps=8, sampler_class=CentralSampler)


@pytest.mark.parametrize("is_made", [True, False])
def test_a_game_gives_a_mapping(is_made):
    game = rps_v2.parallel_env(max_cycles=3) if is_made else lambda: rps_v2.env(max_cycles=3)
    policy = RandomPolicy(gymnasium.spaces.Discrete(3))
    with Collector(game, policy, steps=20, n_workers=2, whole_episodes=True) as collector:
        batches = collector.collect()
    assert {name: set(batch.lengths) for name, batch in batches.items()} == {
        "player_0": {3},
        "player_1": {3},
    }


def test_a_game_s_fragments_have_so_many_moves():
    make = functools.partial(rps_v2.parallel_env, max_cycles=7)
    with Collector(make, RandomPolicy(gymnasium.spaces.Discrete(3)), steps=12, n_envs=3) as games:
        for batches in itertools.islice(games, 3):
            assert [batch.n_steps for batch in batches.values()] == [12, 12]


def test_teams_go_to_the_worker():
    game = tictactoe_v3.env()
    policy = PerAgentPolicy({"both": RandomPolicy(game.action_space("player_1"))})
    options = {"whole_episodes": True, "teams": {"both": game.possible_agents}}
    with Collector(tictactoe_v3.env, policy, steps=10, **options) as collector:
        assert list(collector.collect()) == ["both"]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (CARTPOLE, {"steps": 100}, "multiple of n_envs=8. Use steps=96 or steps=104"),
        (CARTPOLE, {"steps": 3}, r"Use steps=8\."),
        (CARTPOLE, {"steps": 8, "n_workers": 3}, "Use n_envs=6 or n_envs=9"),
        ([CARTPOLE] * 3, {"steps": 8}, r"len\(env\)=3. Use n_envs=6 or n_envs=9"),
        (functools.partial(cartpoles, 3), {"steps": 8}, "n_envs=3. Use steps=6 or steps=9"),
        (CARTPOLE, {"steps": 0}, "steps must be an integer"),
        ([], {"steps": 8}, "Expected a list of single envs"),
        (None, {"steps": 8}, "Expected an env"),
        ("Nothing-v0", {"steps": 8}, "Cannot make the env"),
    ],
)
def test_bad_input(env, options, message):
    with pytest.raises(ValueError, match=message):
        Collector(env, random_policy(), **options)


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="A policy must be"):
        Collector(random_policy(), CARTPOLE, steps=8)
