import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from tests.live.helpers import (
    assert_goes_on_alike,
    bits,
    deep_copy,
    draw_actions,
    play,
    repickled,
    sent,
    started,
    why_not_captured,
)
from trajkit._live.kinds import held_action
from trajkit.policies import RandomPolicy

ale_py = pytest.importorskip("ale_py")
gym.register_envs(ale_py)


@pytest.mark.slow
@pytest.mark.parametrize("frameskip", [1, 4])
def test_200_points_with_sticky_actions(frameskip, monkeypatch):
    def make():
        options = {"frameskip": frameskip, "max_num_frames_per_episode": 70 * frameskip}
        return started(ale_py.AtariEnv("breakout", **options), 0)

    env, actions = make(), draw_actions(untouched := make(), 204)
    expected = [play(untouched, [action]) for action in actions]
    assert sum(len(results) == 2 for results in expected) >= 2  # some points follow a reset

    # Loading a game takes a fifth of a second, so the copies take turns with one emulator. It
    # is put back to where loading leaves it: with a new generator, and no action held.
    spare = repickled(env).ale
    from trajkit._live.kinds import restored_emulator

    def load(rom):
        if not loaded:
            ale_py.ALEInterface.loadROM(spare, rom)
            loaded.append(spare.cloneState(include_rng=True))
        ale_py.ALEInterface.reset_game(spare)
        ale_py.ALEInterface.restoreState(spare, loaded[0])

    def reuse():
        vars(spare).clear()
        spare.loadROM = load
        return spare

    loaded = []
    monkeypatch.setattr(restored_emulator, "RestoredEmulator", reuse)
    for point in range(200):
        copied = repickled(env)
        for ahead in range(point, point + 4):
            assert play(copied, [actions[ahead]]) == expected[ahead]
        assert play(env, [actions[point]]) == expected[point]


@pytest.mark.parametrize(
    "name, options",
    [("Pong", {"continuous": True}), ("Freeway", {"mode": 2, "frameskip": (2, 5)})],
)
def test_a_copy_of_a_copy(name, options):
    env = gym.make(
        f"ALE/{name}-v5", repeat_action_probability=0.9, render_mode="rgb_array", **options
    )
    assert why_not_captured(started(env)) is None
    screen = bits(env.render())
    copied = sent(deep_copy(env))
    assert bits(copied.render()) == bits(env.render()) == screen
    assert_goes_on_alike(env, copied)
    assert bits(copied.reset(seed=5)) == bits(env.reset(seed=5))
    assert_goes_on_alike(env, copied, 10)


def test_preprocessed_and_stacked_frames():
    pytest.importorskip("cv2")
    env = gym.make("ALE/Seaquest-v5", frameskip=1, max_num_frames_per_episode=200)
    env = started(wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4))
    assert_goes_on_alike(env, repickled(env), 60)


def test_an_emulator_whose_held_action_cannot_be_found_is_named(monkeypatch):
    monkeypatch.setattr(held_action, "_places", [None])
    env = ale_py.AtariEnv("pong")
    env.step(2)
    assert "AtariEnv: this build of ale-py does not give out the sticky" in why_not_captured(env)


def test_memory_that_does_not_exist_is_not_read():
    assert held_action._read(8, 16) == held_action._read(2**63, 16) == b""
    known = np.arange(5000, dtype=np.int16)
    assert held_action._read(known.ctypes.data, known.nbytes) == known.tobytes()


def test_the_native_vector_env_is_named(make_sampler):
    policy = RandomPolicy(gym.spaces.Discrete(6))
    sampler = make_sampler(policy, lambda: ale_py.AtariVectorEnv("pong", 1))
    assert why_not_captured(sampler).startswith("AtariVectorEnv: ale-py's vector env")


def test_an_env_that_observes_sound_is_named():
    assert "sound_obs" in why_not_captured(ale_py.AtariEnv("pong", sound_obs=True))
