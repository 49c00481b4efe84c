"""EnvPool and ale-py's vector env, against their own actions played again."""

import re

import gymnasium
import numpy as np
import pytest

from tests.envs.everywhere import no_warning, open_sampler, refusal_of, sample
from tests.outside.checks import assert_episode_is, assert_survives_log_file_and_replay
from tests.performance.stories import logged
from trajkit import Collector, TrajectoryBatch
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy

pytestmark = [pytest.mark.outside, pytest.mark.filterwarnings("ignore:.*precision lowered")]

FROZEN = "FunctionalJaxVectorEnv.*others freeze"


def assert_lanes_play_again(batch, env, observations):
    """In a next-step env that has just given `observations`."""
    lanes = [[] for _ in range(env.num_envs)]
    for episode, lane in zip(batch.split(), batch.provenance["lane"]):
        lanes[lane].append(episode)
    actions = np.zeros((batch.n_steps + len(batch), env.num_envs), np.int64)
    for lane, episodes in enumerate(lanes):
        own = np.concatenate([[*episode.actions, 0] for episode in episodes])  # 0 for each reset
        actions[: len(own), lane] = own
    ticks = [(observations.copy(),)]
    ticks += [tuple(part.copy() for part in env.step(each)[:4]) for each in actions]
    for lane, episodes in enumerate(lanes):
        own = [tuple(part[lane] for part in tick) for tick in ticks]
        for episode in episodes:
            assert_episode_is(episode, own[0][0], own[1 : 1 + episode.n_steps])
            own = own[1 + episode.n_steps :]


@pytest.mark.parametrize("task", ["CartPole-v1", "SpaceInvaders-v5"])
def test_envpool(task, tmp_path):
    envpool = pytest.importorskip("envpool")
    options = {"max_episode_steps": 20}
    if task != "CartPole-v1":
        options = {"max_episode_steps": 90, "reward_clip": True}
    seeds = []

    def make(seed):
        seeds.append(seed)
        return envpool.make_gymnasium(task, num_envs=2, num_threads=1, seed=seed, **options)

    policy = RandomPolicy(spec_of(make))
    with no_warning(), open_sampler(make, policy=policy) as sampler:
        batch = sampler.obtain_exact_trajectories(6, None)
    env = make(seeds[-1])
    assert_lanes_play_again(batch, env, env.reset()[0])
    log = assert_survives_log_file_and_replay(batch, tmp_path)
    if task != "CartPole-v1":
        assert log["AverageScore"][0] >= 5 * log["AverageReturn"][0] > 0


def test_ale_pys_vector_env(tmp_path):
    class KeepsSeed(pytest.importorskip("ale_py.vector_env").AtariVectorEnv):
        def reset(self, *, seed=None, options=None):
            self.first_seed = seed
            return super().reset(seed=seed, options=options)

    def make():
        options = {"max_num_frames_per_episode": 400, "repeat_action_probability": 0.25}
        return KeepsSeed("space_invaders", 2, num_threads=1, reward_clipping=False, **options)

    used, env = make(), make()
    with no_warning(), open_sampler(used, policy=RandomPolicy(used)) as sampler:
        batch = sampler.obtain_exact_trajectories(4, None)
    assert_lanes_play_again(batch, env, env.reset(seed=used.first_seed)[0])
    assert assert_survives_log_file_and_replay(batch, tmp_path)["AverageReturn"][0] > 0


def test_envpools_single_lives_are_refused_in_whole_episodes_only():
    env = pytest.importorskip("envpool").make_gymnasium(
        "Breakout-v5", num_envs=2, episodic_life=True
    )
    with no_warning():
        batch = sample(env, 300, policy=RandomPolicy(env))
    assert set(batch.episode_infos["lives"].tolist()) == {1, 2, 3, 4, 5}
    with pytest.raises(ValueError, match=r"each lost life.*FragmentWorker"):
        sample(env, steps=300, policy=RandomPolicy(env))


def test_envpools_single_lives_add_up_to_their_games_scores():
    env = pytest.importorskip("envpool").make_gymnasium(
        "SpaceInvaders-v5", num_envs=1, episodic_life=True, reward_clip=True, seed=0
    )
    with Collector(env, RandomPolicy(env), steps=100, seed=0) as collector:
        batches = [collector.collect() for _ in range(20)]
    scores = [logged(batch)[1]["AverageScore"] for batch in batches]
    infos = TrajectoryBatch.concatenate(*batches).env_infos
    games = np.split(infos["reward"], np.flatnonzero(infos["terminated"]) + 1)[:-1]
    assert len(games) > 1 and sum(batch.terminals.sum() for batch in batches) > 2 * len(games)
    assert [score for score in scores if not np.isnan(score)] == [game.sum() for game in games]


def test_envpools_other_forms_are_refused():
    envpool = pytest.importorskip("envpool")
    with pytest.raises(TypeError, match=r"EnvPool's async form.*Leave batch_size out"):
        sample(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))
    with pytest.raises(TypeError, match=r"EnvPool's dm form.*make_gymnasium"):
        sample(lambda: envpool.make_dm("CartPole-v1", num_envs=2))


def test_envpools_largest_limit_is_none(monkeypatch):
    env = pytest.importorskip("envpool").make_gymnasium("CliffWalking-v0", num_envs=1)
    assert env.config["max_episode_steps"] == 2**31 - 1
    assert spec_of(env).max_episode_length is None
    monkeypatch.setattr("trajkit._loop.limits.ENDLESS", 50)
    with pytest.raises(ValueError, match="An episode has not ended"):
        sample(env)


def test_envpools_games_of_several_players_are_refused():
    env = pytest.importorskip("envpool").make_gymnasium("TicTacToe-v1", num_envs=2)
    assert "is an EnvPool game of several players" in refusal_of(env)


def functional_cart_poles(freezes=None):
    """Gymnasium's own, or with lanes that do or do not freeze while another resets."""
    pytest.importorskip("flax")
    env = gymnasium.make_vec("phys2d/CartPole-v1", 4, max_episode_steps=20)
    own_step, resetting = env.step, np.zeros(4, bool)

    def step(actions):
        others = env.state if freezes else env.func_env.transition(env.state, actions, None)
        _, rewards, terminated, truncated, infos = own_step(actions)
        if resetting.any():
            env.state = env.state.at[~resetting].set(others[~resetting])
        resetting[:] = terminated | truncated
        return env.state, rewards, terminated, truncated, infos

    if freezes is not None:
        env.step = step
    return env


def assert_obeys_physics(batch, env):
    assert batch.terminals.any()
    expected = env.func_env.transition(batch.observations, batch.actions, None)
    np.testing.assert_allclose(batch.next_observations, expected, atol=1e-5)


def test_a_functional_vector_env_is_refused_only_if_lanes_freeze():
    env = functional_cart_poles(freezes=True)
    with pytest.raises(ValueError, match=FROZEN):
        sample(env, 60, policy=RandomPolicy(env))
    env = functional_cart_poles(freezes=False)
    with no_warning():
        assert_obeys_physics(sample(env, 60, policy=RandomPolicy(env)), env)


def test_gymnasiums_functional_vector_env_is_either_right_or_refused():
    env = functional_cart_poles()
    try:
        with no_warning():
            batch = sample(env, 60, policy=RandomPolicy(env))
    except ValueError as error:
        assert re.search(FROZEN, str(error))
    else:
        assert_obeys_physics(batch, env)


def test_functional_lanes_that_all_reset_together_are_sampled():
    pytest.importorskip("flax")
    env = gymnasium.make_vec("phys2d/Pendulum-v0", 4, max_episode_steps=20)
    with no_warning():
        assert sample(env, 60, policy=RandomPolicy(env)).timeouts.sum() == 8
