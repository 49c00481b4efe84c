"""evaluate with several lanes, vector and device envs, and games."""

import functools
import time

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from pettingzoo.classic import rps_v2, tictactoe_v3

from tests.envs.batched import LIMIT, IsaacLike, WalkerVectorEnv, drift
from tests.evaluation.test_evaluate import assert_identical, play
from tests.sampler.parts import Constant, Counting, Remembering
from tests.simulated_device import DEVICE, SimulatedDevice
from trajkit import evaluate
from trajkit.envs import spec_of
from trajkit.policies import EpsilonGreedy, LinearSchedule, PerAgentPolicy, RandomPolicy
from trajkit.sampler import CentralSampler, LocalSampler, VecSampler
from trajkit.testing import assert_batches_equal
from trajkit.torch import TorchPolicy, to_torch

CARTPOLE = "CartPole-v1"


def leaning(observations):
    return (observations[:, 2] > 0).astype(int)


class Dice(Counting):
    """Draws its lengths from its own generator, and its rewards from its space."""

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.length = int(self.np_random.integers(1, 9))
        return observation, {"long": True} if self.length > 4 else {}

    def step(self, action):
        self.reward = float(self.action_space.sample()[0])
        return super().step(action)


@pytest.mark.parametrize(
    ("n_envs", "n_workers", "sampler_class"),
    [
        (2, 1, None),
        (5, 1, None),
        (64, 1, None),
        (5, 2, LocalSampler),
        (7, 3, LocalSampler),
        (1, 3, functools.partial(VecSampler, on_device=True)),
    ],
)
@pytest.mark.parametrize("envs", [Dice, [Dice, Counting(2), Dice()]], ids=["one", "three"])
def test_a_plain_policy_gives_one_batch_in_any_layout(envs, n_envs, n_workers, sampler_class):
    layout = {"n_envs": n_envs, "n_workers": n_workers, "sampler_class": sampler_class}
    expected = evaluate(Remembering(), envs, 13, seed=1)
    assert len(set(expected.lengths)) > 3
    assert_identical(evaluate(Remembering(), envs, 13, seed=1, **layout), expected)


@pytest.mark.slow
@pytest.mark.parametrize("sampler_class", [None, CentralSampler])
def test_lanes_in_other_processes(sampler_class):
    batch = evaluate(
        leaning, CARTPOLE, 11, seed=1, n_envs=5, n_workers=2, sampler_class=sampler_class
    )
    assert_identical(batch, evaluate(leaning, CARTPOLE, 11, seed=1))


def test_a_lane_that_finishes_goes_on_at_once():
    sizes = []

    def policy(observations):
        sizes.append(len(observations))
        return np.zeros((len(observations), 1), np.float32)

    lengths = evaluate(policy, Dice, 24, seed=0, n_envs=3).lengths.reshape(8, 3)
    assert sizes == [3] * lengths.sum(0).max()
    assert len(sizes) < lengths.max(1).sum()  # the ticks if the lanes waited for one another


def test_a_policy_that_draws_is_reproducible_with_or_without_a_bar(capsys):
    assert_identical(play(n_envs=4, progress=True), play(n_envs=4))
    assert "/11" in capsys.readouterr().err
    assert len(np.unique(play(n_envs=4).actions)) == play(n_envs=4).n_steps


def test_fewer_lanes_than_workers_are_one_each():
    assert_identical(play(n_envs=2, n_workers=3, sampler_class=LocalSampler), play())


def test_a_task_s_lanes_are_closed_before_the_next_task_s_are_made():
    made, n_open = [], []

    def make():
        made.append(Counting())
        n_open.append(sum(not env.is_closed for env in made))
        return made[-1]

    evaluate(Constant(), [make] * 3, 12, seed=0, n_envs=2)
    assert n_open == [1, 2] * 3 and all(env.is_closed for env in made)


@pytest.mark.parametrize("sampler_class", [VecSampler, CentralSampler])
def test_schedules_stay_where_they_are(sampler_class):
    policy = EpsilonGreedy(leaning, spec_of(CARTPOLE), LinearSchedule(1.0, 0.0, 10))
    policy.set_total_steps(10)
    batch = evaluate(policy, CARTPOLE, 2, seed=0, deterministic=False, sampler_class=sampler_class)
    assert (batch.actions == leaning(batch.observations)).all()


def walker_lengths(n_episodes, n_lanes):
    """Episode k is the (k // n_lanes)th of lane k % n_lanes."""
    return [min(LIMIT, 1 + (k % n_lanes + 2 * (k // n_lanes)) % 7) for k in range(n_episodes)]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(("n_episodes", "progress"), [(2, False), (43, False), (43, True)])
def test_a_vector_env_s_lanes_have_equal_shares(mode, n_episodes, progress):
    made = []

    def make():
        made.append(WalkerVectorEnv(4, mode))
        return made[-1]

    batch = evaluate(drift, make, n_episodes, seed=0, progress=progress)
    assert batch.lengths.tolist() == walker_lengths(n_episodes, 4)
    assert batch.provenance["episode_id"].tolist() == list(range(n_episodes))
    assert len(made) == 1


def test_a_vector_env_s_first_episodes_are_those_of_single_envs():
    vector = SyncVectorEnv([lambda: gymnasium.make(CARTPOLE)] * 4)
    expected = evaluate(leaning, CARTPOLE, 4, seed=5)
    assert_batches_equal(evaluate(leaning, vector, 9, seed=5)[:4], expected)
    assert not vector.closed


def test_a_device_env_is_evaluated_there():
    class Actor(torch.nn.Linear):
        def forward(self, observations):
            return super().forward(observations["policy"])

    with SimulatedDevice() as device:
        env = IsaacLike(4, DEVICE)
        policy = TorchPolicy(Actor(2, 1), spec_of(env), device=DEVICE)
        batch = evaluate(policy, env, 10, seed=0, on_device=True)
        assert batch.lengths.tolist() == walker_lengths(10, 4)
        assert not env.walkers.got_arrays
        device.clear()
        assert to_torch(batch, DEVICE).observations["policy"].shape == (batch.n_steps, 2)
        assert batch._stored_fields()["observations"]["policy"].device == torch.device(DEVICE)


def test_lost_final_observations_are_refused_unless_allowed():
    make = functools.partial(IsaacLike, 4, compute_final_obs=False)
    with pytest.raises(ValueError, match="allow_missing_final=True"):
        evaluate(drift, make, 6, seed=0)
    batch = evaluate(drift, make, 6, seed=0, allow_missing_final=True)
    assert batch.lengths.tolist() == walker_lengths(6, 4)
    assert not batch.last_observation_known.any()


class Shuffled(rps_v2.raw_env):
    """Rock, paper, scissors, for as many rounds as the seed says."""

    def reset(self, seed=None, options=None):
        super().reset(seed, options)
        self.max_cycles = 1 + seed % 5


class Hesitant:
    def __init__(self, mode):
        self.mode = mode

    def get_action(self, observation):
        return 0, {"mode": self.mode}


@pytest.mark.parametrize(("n_envs", "n_workers"), [(3, 1), (1, 2), (5, 2)])
def test_games_are_the_same_in_any_layout(n_envs, n_workers):
    policy = PerAgentPolicy({"player_0": Hesitant(1), "player_1": Hesitant(2)})
    expected = evaluate(policy, Shuffled(), 9, seed=0)
    layout = {"n_envs": n_envs, "n_workers": n_workers, "sampler_class": LocalSampler}
    batches = evaluate(policy, Shuffled, 9, seed=0, **layout)
    assert list(batches) == ["player_0", "player_1"]
    for (name, batch), mode, reward in zip(batches.items(), (1, 2), (-1, 1)):
        assert_batches_equal(batch, expected[name], dtypes=True)
        assert batch.episode_infos["game_id"].tolist() == list(range(9))
        assert (set(batch.actions), set(batch.rewards)) == ({mode}, {reward})
        assert len(set(batch.lengths)) > 2
    ids = np.concatenate([batch.provenance["episode_id"] for batch in batches.values()])
    assert len(set(ids)) == 18


def test_a_team_that_draws_plays_the_same_games_in_any_number_of_workers():
    def policy(observations):
        mask = observations["action_mask"]
        return (mask + np.random.random(mask.shape)).argmax(1)

    run = functools.partial(evaluate, policy, tictactoe_v3.env, 5, seed=0)
    assert list(run()) == ["player_1", "player_2"]
    teams = {"both": ["player_1", "player_2"]}
    batch = run(teams=teams)["both"]
    assert batch.episode_infos["game_id"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert batch.rewards.sum() == 0
    assert_identical(run(teams=teams, n_workers=2)["both"], batch)


def test_what_cannot_be_played_says_so_in_public_words():
    policy = RandomPolicy(gymnasium.spaces.Discrete(3))
    with pytest.raises(ValueError, match="CentralSampler cannot play games"):
        evaluate(policy, Shuffled(), 2, seed=0, sampler_class=CentralSampler)
    with pytest.raises(ValueError, match="all games, or all envs with one agent"):
        evaluate(policy, [Shuffled(), "MountainCar-v0"], 2, seed=0, max_episode_length=4)
    policy.stream = (each for each in ())
    for sampler_class in (None, VecSampler, CentralSampler):
        with pytest.raises(TypeError, match=r"Cannot copy the policy \(RandomPolicy\)"):
            evaluate(policy, CARTPOLE, 2, seed=0, sampler_class=sampler_class)


@pytest.mark.parametrize(
    "sampler_class",
    [
        lambda *arguments: VecSampler(*arguments),
        lambda *arguments: CentralSampler(*arguments, overlap=False),
        functools.partial(VecSampler.from_worker_factory, on_device=True),
    ],
)
def test_a_function_around_a_merging_sampler_is_refused_with_the_remedy(sampler_class):
    with pytest.raises(TypeError, match="give the class itself") as caught:
        evaluate(leaning, CARTPOLE, 2, seed=0, sampler_class=sampler_class)
    assert "EpisodeWorker" not in str(caught.value) and caught.value.__suppress_context__


class SlowToArrive(Constant):
    """As a policy whose module takes long to import."""

    def __setstate__(self, state):
        time.sleep(2)
        vars(self).update(state)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Worker")
def test_the_timeout_does_not_count_a_worker_s_start():
    assert len(evaluate(SlowToArrive(), Counting, 2, seed=0, n_workers=2, timeout=1)) == 2
