"""Seeds for constructors, rewards that are not scores, lives, and envs of other interfaces."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tests.envs.everywhere import (
    IN_PROCESSES,
    no_warning,
    one_warning,
    open_sampler,
    refusal_of,
    sample,
)
from tests.envs.self_resetting import Drifting
from tests.sampler.parts import Constant, Counting
from trajkit import evaluate
from trajkit.envs import spec_of
from trajkit.sampler import NewEnvUpdate, SetTaskUpdate
from trajkit.testing import check_env


def paying_its_seed(seed):
    return Counting(reward=float(seed % 2**20))


class Tasked(Counting):
    def __init__(self, *, seed):
        super().__init__(reward=float(seed % 2**20))

    def set_task(self, task):
        self.length = task


@pytest.mark.parametrize(
    "env",
    [
        paying_its_seed,
        lambda seed, /: paying_its_seed(seed),
        NewEnvUpdate(paying_its_seed),
        SetTaskUpdate(Tasked, 5),
    ],
)
def test_a_constructor_that_requires_a_seed_gets_one_for_each_lane(env):
    def seeds(seed):
        return sample(env, 1, policy=Constant(), n_envs=2, n_workers=2, seed=seed).rewards.tolist()

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2)}) == 8


@pytest.mark.parametrize("kind", ["VecSampler", *IN_PROCESSES])
def test_each_sampler_gives_constructors_seeds(kind):
    batch = sample(paying_its_seed, 1, policy=Constant(), n_workers=2, kind=kind)
    assert len(set(batch.rewards.tolist())) == 2


def test_constructors_with_seeds_work_outside_samplers():
    assert spec_of(paying_its_seed) == spec_of(Counting)
    check_env(lambda seed: Drifting(), steps=30)
    assert evaluate(Constant(), paying_its_seed, 2, seed=0).lengths.tolist() == [3, 3]


def test_other_constructors_are_called_with_nothing():
    @functools.wraps(paying_its_seed)
    def decorated():
        return paying_its_seed(7)

    for env in (
        lambda seed=7: paying_its_seed(seed),
        lambda **options: paying_its_seed(options.get("seed", 7)),
        lambda *seed: paying_its_seed(*seed or [7]),
        lambda **seed: paying_its_seed(len(seed) + 7),
        functools.partial(paying_its_seed, seed=7),
        decorated,
    ):
        assert sample(env, 1, policy=Constant()).rewards.tolist() == [7]


def clipped(env):
    return wrappers.ClipReward(env, -1, 1)


def recorded(env):
    return wrappers.RecordEpisodeStatistics(env)


def sync(make):
    return SyncVectorEnv([make] * 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: clipped(Drifting()),
        lambda: wrappers.NormalizeReward(Drifting()),
        lambda: recorded(clipped(Drifting())),
        lambda: sync(lambda: clipped(Drifting())),
        lambda: AsyncVectorEnv([lambda: clipped(Drifting())]),
        lambda: wrappers.vector.NormalizeReward(sync(Drifting)),
        lambda: wrappers.vector.RecordEpisodeStatistics(sync(lambda: clipped(Drifting()))),
    ],
)
def test_changed_rewards_with_no_score_warn_once(make):
    with one_warning("returns are not scores"):
        sample(make, 40, n_envs=3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: clipped(recorded(Drifting())),
        lambda: wrappers.vector.NormalizeReward(sync(lambda: recorded(Drifting()))),
        lambda: wrappers.vector.ClipReward(
            wrappers.vector.RecordEpisodeStatistics(sync(Drifting)), -1, 1
        ),
    ],
)
def test_changed_rewards_with_a_score_do_not(make):
    with no_warning():
        assert "episode" in sample(make, 40, n_envs=3).env_infos


@pytest.mark.parametrize("kind", IN_PROCESSES)
def test_a_warning_in_a_process_reaches_the_user(kind, capfd):
    sample(lambda: clipped(Drifting()), 40, kind=kind)
    assert capfd.readouterr().err.count("returns are not scores") == 1


@pytest.mark.parametrize("limit", [None, 5])
def test_an_async_vector_env_whose_wrappers_cannot_be_pickled(limit):
    def make():
        env = gymnasium.make("CartPole-v1", max_episode_steps=7)
        return wrappers.TransformObservation(env, lambda state: state * 2, env.observation_space)

    batch = sample(lambda: AsyncVectorEnv([make] * 2), 20, max_episode_length=limit)
    assert batch == sample(lambda: sync(make), 20, max_episode_length=limit)
    assert batch.env_spec.max_episode_length == batch.lengths.max() == (limit or 7)


def atari(game, **options):
    vector_env = pytest.importorskip("ale_py.vector_env")
    return vector_env.AtariVectorEnv(game, 2, num_threads=1, **options)


def fire(frames):
    return np.ones(len(frames), np.int64)


@pytest.fixture(autouse=True)
def _own_metadata(monkeypatch):
    """ale-py writes into the dict that other vector envs inherit."""
    monkeypatch.setattr(gymnasium.vector.VectorEnv, "metadata", {})


def test_atari_warns_of_clipping_unless_it_is_seen_not_to_clip():
    with one_warning("clips rewards"):
        assert sample(atari("space_invaders"), 160, policy=fire).rewards.max() == 1
    with no_warning():
        env = atari("space_invaders", reward_clipping=False)
        assert sample(env, 160, policy=fire).rewards.max() > 1
    with one_warning("clips rewards and reports no score"):
        sample(gymnasium.make_vec("ALE/Pong-v5", 1), 1)


def test_where_rewards_cannot_tell_the_clipping_warning_says_so_and_how_to_avoid_it():
    with one_warning("does not say whether this one does.*make_vec"):
        assert sample(atari("pong", reward_clipping=False), 80, policy=fire).rewards.min() == -1
    with no_warning():
        env = gymnasium.make_vec("ALE/Pong-v5", 1, reward_clipping=False)
        assert sample(env, 80, policy=fire).rewards.min() == -1


def breakout(mode, n_lanes=1, **options):
    make = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
    settings = {"noop_max": 0, "reward_clipping": False, "num_threads": 1}
    return make("breakout", n_lanes, autoreset_mode=mode, **settings, **options)


def test_no_step_after_a_lost_life_is_dropped():
    with pytest.raises(ValueError, match=r"step after a lost life.*autoreset_mode='SameStep'"):
        sample(breakout("NextStep", life_loss_info=True), 100, policy=fire)
    with no_warning():
        batch = sample(breakout("SameStep", life_loss_info=True), 100, policy=fire)
    assert batch.lengths.tolist() == [24, 25, 24, 24, 3]
    assert batch.episode_infos["lives"].tolist() == [5, 4, 3, 2, 1]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_waves_of_whole_episodes_do_not_skip_later_lives(mode):
    with open_sampler(breakout(mode, life_loss_info=True), policy=fire) as sampler:
        assert sampler.obtain_exact_trajectories(1, None).lengths.tolist() == [24]
        with pytest.raises(ValueError, match=r"each lost life.*'SameStep' and sample fragments"):
            sampler.obtain_exact_trajectories(1, None)


def test_lanes_that_wait_for_a_wave_to_end_do_not_skip_lives_either():
    with pytest.raises(ValueError, match="each lost life"):
        evaluate(fire, breakout("SameStep", 2, life_loss_info=True), 3, seed=0)
    batch = evaluate(fire, breakout("SameStep", life_loss_info=True), 3, seed=0)
    assert batch.episode_infos["lives"].tolist() == [5, 4, 3]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_episodic_life_is_said_to_restart_the_game(mode):
    with one_warning("new game at each lost life.*life_loss_info=True, autoreset_mode='SameStep'"):
        batch = sample(breakout(mode, episodic_life=True), 80, policy=fire)
    assert batch.episode_infos["lives"].tolist() == [5] * 4


@pytest.mark.parametrize(
    ("continuous", "action", "dtype"), [(False, 1, np.uint8), (True, [0, 0, 1], np.float64)]
)
def test_atari_takes_actions_of_any_dtype(continuous, action, dtype):
    env = breakout("NextStep", continuous=continuous)
    given, own = (
        sample(env, 8, policy=lambda _, kind=kind: np.array([action], kind))
        for kind in (dtype, env.single_action_space.dtype)
    )
    assert given.actions.dtype == dtype
    np.testing.assert_array_equal(given.observations, own.observations)


def test_whole_games_are_sampled_in_silence():
    with no_warning(), open_sampler(atari("breakout"), policy=fire) as sampler:
        for _ in range(2):
            assert sampler.obtain_exact_trajectories(1, None).env_infos["lives"][-1] == 0


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_atari_is_cut_at_a_limit(mode):
    env = atari("breakout", autoreset_mode=mode, noop_max=0)
    batch = sample(env, 100, policy=fire, max_episode_length=9)
    assert batch.lengths[:11].tolist() == [9] * 11
    assert batch.timeouts.sum() == 22
    whole = sample(env, 10, policy=fire).split()[0]
    for episode in batch.split()[:11]:
        np.testing.assert_array_equal(episode.observations, whole.observations[:9])
        np.testing.assert_array_equal(episode.last_observations[0], whole.observations[9])


def test_ataris_async_form_is_refused():
    assert "Leave batch_size out" in refusal_of(atari("pong", batch_size=1))
