"""Natively batched envs, and their traps."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.sampler.parts import Constant, Counting, fragments
from trajkit import TrajectoryBatch
from trajkit.policies import RandomPolicy
from trajkit.sampler import VecSampler

MODES = ["NextStep", "SameStep", "Disabled"]


def counting(mode, lengths=(3, 3), **options):
    return SyncVectorEnv([lambda n=n: Counting(n) for n in lengths], autoreset_mode=mode, **options)


@pytest.mark.parametrize("mode", MODES)
def test_counting_envs_give_the_episodes_of_plain_ones(mode, make_sampler):
    env = counting(mode, (3, 30), copy=False)
    sampler = make_sampler(Constant(), env)
    plain = make_sampler(Constant(), [Counting(3), Counting(30)], n_workers=2)
    for _ in range(2):
        batch = sampler.obtain_exact_trajectories(10, None)
        assert batch.lengths.mean() == 16.5
        assert (
            batch.observations.tolist()
            == plain.obtain_exact_trajectories(5, None).observations.tolist()
        )
        assert batch.last_observations.ravel().tolist() == batch.lengths.tolist()
    sampler.close()
    assert not env.closed


@pytest.mark.parametrize(("mode", "n_steps"), [("NextStep", 12), ("SameStep", 16)])
def test_a_reset_tick_gives_no_row(mode, n_steps, make_sampler):
    sampler = make_sampler(Constant(), counting(mode), VecSampler, n_workers=3, **fragments(5, 8))
    assert sampler.obtain_samples(0, 1, None).n_steps == n_steps


# Gymnasium's wrapper forgets every lane's episode when one is reset, so it has no third mode.
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_statistics_stay_with_the_last_step(mode, make_sampler):
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(counting(mode, (2, 3)))
    batch = make_sampler(Constant(), env).obtain_exact_trajectories(2, None)
    assert batch.env_infos["episode"]["l"][batch.env_infos["_episode"]].tolist() == [2, 3]
    assert batch.env_infos["_episode"].tolist() == batch.terminals.tolist()
    assert not batch.episode_infos


def test_cart_pole_vector_env_obeys_cart_poles_physics(make_sampler):
    def run():
        env = gymnasium.make_vec("CartPole-v1", 5, max_episode_steps=20)
        sampler = make_sampler(RandomPolicy(env), env, **fragments(1, 7))
        return TrajectoryBatch.concatenate(*[sampler.obtain_samples(0, 1, None) for _ in range(12)])

    batch, single = run(), gymnasium.make("CartPole-v1").unwrapped
    assert batch == run()
    assert batch.terminals.any()
    assert batch.timeouts.any()
    assert batch.env_spec.max_episode_length == 20
    for row in range(batch.n_steps):
        single.reset()
        single.state = batch.observations[row].astype(float)
        following, _, terminated, _, _ = single.step(batch.actions[row])
        np.testing.assert_allclose(batch.next_observations[row], following, atol=1e-5)
        assert batch.terminals[row] == terminated


def test_a_limit_that_cannot_be_honoured_is_refused(make_sampler):
    env = gymnasium.make_vec("CartPole-v1", 2)
    with pytest.raises(ValueError, match=r"max_episode_length=5.*own limit is 500"):
        make_sampler(RandomPolicy(env), env, max_episode_length=5)
    sampler = make_sampler(RandomPolicy(env), env, max_episode_length=500)
    assert sampler.obtain_samples(0, 1, None).terminals.sum() == 1


def test_workers_cannot_share_a_vector_env(make_sampler):
    with pytest.raises(ValueError, match="cannot share one VectorEnv"):
        make_sampler(Constant(), counting("NextStep"), n_workers=2)


def test_an_env_that_misstates_its_mode_is_refused(make_sampler):
    class Misstated(gymnasium.vector.VectorWrapper):
        autoreset_mode = "NextStep"

    with pytest.raises(ValueError, match="resets in the same step"):
        make_sampler(Constant(), Misstated(counting("SameStep"))).obtain_samples(0, 1, None)


def test_infos_for_the_whole_env_or_as_a_list(make_sampler):
    class Clocked(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            *result, _ = self.env.step(actions)
            return *result, {"clock": 0.5}

    batch = make_sampler(Constant(), Clocked(counting("NextStep"))).obtain_samples(0, 1, None)
    assert batch.env_infos["clock"].tolist() == [0.5] * 3

    def lake(wrap):
        env = wrap(gymnasium.make_vec("FrozenLake-v1", 2))
        return make_sampler(RandomPolicy(env), env).obtain_samples(0, 50, None)

    assert lake(gymnasium.wrappers.vector.DictInfoToList) == lake(lambda env: env)


def test_atari_gives_the_same_frames_in_both_modes(make_sampler):
    vector_env = pytest.importorskip("ale_py.vector_env")
    options = {"max_num_frames_per_episode": 200, "noop_max": 0, "repeat_action_probability": 0.0}
    # Both exist before either is used: the second overwrites the first's metadata.
    envs = [
        vector_env.AtariVectorEnv("pong", 2, autoreset_mode=mode, **options)
        for mode in ("NextStep", "SameStep")
    ]
    first, second = [
        make_sampler(lambda frames: np.full(len(frames), 2), env).obtain_exact_trajectories(4, None)
        for env in envs
    ]
    assert first.timeouts.sum() == second.timeouts.sum() == 4
    assert first.observations.dtype == np.uint8
    np.testing.assert_array_equal(first.observations, second.observations)
    np.testing.assert_array_equal(first.last_observations, second.last_observations)
    assert (first.last_observations[0] != first.observations[0]).any()
    frames = first.env_infos["episode_frame_number"]
    assert (np.diff(frames[: first.lengths[0]]) > 0).all()
    known = second.env_infos.get("_episode_frame_number", np.ones(second.n_steps, bool))
    assert known[~second.timeouts].all()  # ale-py may give no info for an episode's last step
    assert second.env_infos["episode_frame_number"][known].tolist() == frames[known].tolist()


class Spelling(gymnasium.Env):
    """Observes a word that grows by its action."""

    action_space = gymnasium.spaces.Text(1)

    def __init__(self, length, nested):
        text = gymnasium.spaces.Text(9)
        size = gymnasium.spaces.Discrete(10)
        self.observation_space = gymnasium.spaces.Dict(word=text, size=size) if nested else text
        self.length, self.nested = length, nested

    def reset(self, *, seed=None, options=None):
        self.word = ""
        return self.step("a")[0], {}

    def step(self, action):
        self.word += action
        shown = {"word": self.word, "size": len(self.word)} if self.nested else self.word
        return shown, 1.0, len(self.word) > self.length, False, {}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_text_observations(mode, nested, make_sampler):
    def policy(observations):
        return np.array(["b", "c"])

    makers = [lambda n=n: Spelling(n, nested) for n in (2, 4)]
    env = SyncVectorEnv(makers, autoreset_mode=mode)
    batch = make_sampler(policy, env, max_episode_length=3).obtain_exact_trajectories(4, None)
    words = [
        part["word"] if nested else part for part in (batch.observations, batch.last_observations)
    ]
    assert words[0].tolist() == ["a", "ab"] * 2 + ["a", "ac", "acc"] * 2
    assert words[1].tolist() == ["abb"] * 2 + ["accc"] * 2
