import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils import EzPickle
from gymnasium.vector import AutoresetMode

from tests.live.helpers import (
    COPIERS,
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
from tests.sampler.parts import zeros
from trajkit import save_checkpoint
from trajkit.envs import GridWorldEnv


@pytest.fixture(params=COPIERS)
def copier(request):
    return request.param


def normalized(name):
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(gym.make(name)))
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(env))
    return wrappers.FrameStackObservation(wrappers.TimeAwareObservation(env), 3)


class Counter(gym.Env, EzPickle):
    observation_space = gym.spaces.Box(0, np.inf, ())
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        EzPickle.__init__(self)
        self.count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32(self.count), {}

    def step(self, action):
        self.count += 1
        return np.float32(self.count), 0.0, False, False, {}


class EzGrid(GridWorldEnv, EzPickle):
    def __init__(self):
        EzPickle.__init__(self)
        super().__init__("chain")


def test_an_ez_pickle_subclass_of_one_of_our_envs(copier):
    env = EzGrid()
    env.step(2)
    assert copier(env).step(2) == env.step(2)


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "FrozenLake-v1", "Blackjack-v1"]
)
def test_an_env_that_has_rendered(name, copier):
    pytest.importorskip("pygame")
    env = started(gym.make(name, render_mode="rgb_array"))
    env.render()
    assert why_not_captured(env) is None
    assert_goes_on_alike(env, copied := copier(env))
    assert bits(copied.render()) == bits(env.render())


@pytest.mark.parametrize("name", ["Hopper-v5", "Ant-v5", "Humanoid-v5", "Pusher-v5", "Walker2d-v4"])
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_mujoco(name):
    env, untouched = started(normalized(name)), started(normalized(name))
    assert why_not_captured(env) is None
    copied, actions = repickled(deep_copy(sent(env))), draw_actions(env, 200)
    assert play(copied, actions) == play(env, actions) == play(untouched, actions)


def test_references_into_mujoco_follow_the_copy(copier):
    class Watching(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            model, data = env.unwrapped.model, env.unwrapped.data
            self.data, self.torso, self.options = data, data.body("torso"), model.opt
            self.views = {"angles": data.qpos[:1:-2], "foot": data.body("foot").xpos}
            self.masses, self.floor = model.body_mass, model.geom("floor")

        def step(self, action):
            self.masses[1] *= 1.01
            self.options.gravity[2] *= 0.99
            self.floor.friction[0] *= 1.01
            *result, _ = self.env.step(action)
            return *result, {"time": self.data.time, "torso": self.torso.xpos, **self.views}

    env = started(Watching(gym.make("Hopper-v5")))
    assert why_not_captured(env) is None
    assert_goes_on_alike(env, copier(copier(env)))


def test_a_mujoco_viewer_is_left_behind(copier):
    env = started(gym.make("Hopper-v5"))
    renderer = env.unwrapped.mujoco_renderer
    renderer.viewer = renderer._viewers["rgb_array"] = viewer = threading.Lock()  # needs no OpenGL
    copied = copier(env)
    assert renderer.viewer is viewer
    assert copied.unwrapped.mujoco_renderer.viewer is None
    assert copied.unwrapped.mujoco_renderer.data is copied.unwrapped.data
    assert_goes_on_alike(env, copied)


def test_an_env_inside_an_env():
    gym.register_envs(pytest.importorskip("gymnasium_robotics"))
    env = started(gym.make("PointMaze_UMaze-v3", max_episode_steps=40))
    assert why_not_captured(env) is None
    assert_goes_on_alike(env, repickled(env))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_sync_vector_env_at_each_step(mode, copier):
    def make():
        makers = [lambda n=n: gym.make("InvertedPendulum-v5", max_episode_steps=n) for n in (3, 4)]
        return started(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), 0)

    env, actions = make(), draw_actions(make(), 12)
    assert why_not_captured(env) is None
    for index in range(5):
        play(env, actions[index : index + 1])
        untouched = make()
        play(untouched, actions[: index + 1])
        assert play(copier(env), actions) == play(untouched, actions)


def test_a_native_vector_env_under_vector_wrappers(copier):
    env = wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 3))
    env = started(wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(env)))
    assert why_not_captured(env) is None
    assert_goes_on_alike(env, copier(env))


def test_a_wrapper_that_converts_to_tensors(copier):
    torch = pytest.importorskip("torch")
    pytest.importorskip("array_api_compat")
    env = wrappers.NumpyToTorch(gym.make("Hopper-v5"))
    env.reset(seed=0)
    copied, actions = copier(env), list(map(torch.as_tensor, draw_actions(env, 40)))
    assert copied.action_space == env.action_space
    assert play(copied, actions) == play(env, actions)


def test_a_tensor_env_with_its_own_generator():
    torch = pytest.importorskip("torch")

    class Noisy(Counter):
        def step(self, action):
            self.position += torch.randn(2, generator=self.generator)
            return self.position, 0.0, False, False, {}

    env = Noisy()
    env.position, env.generator = torch.zeros(2), torch.Generator().manual_seed(0)
    assert why_not_captured(started(env)) is None
    assert_goes_on_alike(env, repickled(env))


@pytest.mark.slow
def test_in_a_new_process(tmp_path):
    gym.register_envs(pytest.importorskip("ale_py"))
    drawn = wrappers.AddRenderObservation(gym.make("CartPole-v1", render_mode="rgb_array"))
    envs = [started(env) for env in (normalized("Hopper-v5"), gym.make("ALE/Pong-v5"), drawn)]
    actions = [draw_actions(env, 20) for env in envs]
    save_checkpoint(path := tmp_path / "envs", exact=True, pair=(envs, actions))
    script = (
        "import pathlib, pickle, sys, trajkit; from tests.live.helpers import play;"
        "path = pathlib.Path(sys.argv[1]); pair = trajkit.load_checkpoint(path)['pair'];"
        "path.write_bytes(pickle.dumps(list(map(play, *pair))))"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, cwd=Path(__file__).parents[2])
    assert pickle.loads(path.read_bytes()) == list(map(play, envs, actions))


def test_other_objects_are_left_alone_and_no_simulator_is_imported():
    script = (
        "import sys, numpy; from trajkit._live import deep_copy;"
        "view, *others = deep_copy([numpy.ones(2)[1:], int, sys]);"
        "assert view.tolist() == [1] and view.base is None and others == [int, sys];"
        "assert not {'gymnasium', 'mujoco', 'ale_py', 'pygame', 'cloudpickle'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_env_that_refers_to_its_wrapper(copier):
    env = wrappers.TimeLimit(Counter(), 100)
    env.unwrapped.outer = env
    copied = copier(started(env))
    assert copied.unwrapped.outer is copied
    assert copied.unwrapped.count == 30


def test_own_pickling_is_respected(copier):
    class OwnState(Counter):
        def __getstate__(self):
            return {"saved": self.count}

        def __setstate__(self, state):
            self.count = -state["saved"]

    class OwnReduce(Counter):
        def __reduce__(self):
            return Counter, ()

    env = started(OwnState())
    env.lock = threading.Lock()
    assert why_not_captured(env) is None
    assert copier(env).count == -30
    assert type(copier(OwnReduce())).__name__ == "Counter"


class Client:
    def __del__(self):
        pass


class Forwarding:
    def __init__(self):
        self.inner = []

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize(
    "make, reason",
    [
        (threading.Lock, "does not pickle.*lock.*attribute 'part'"),
        (Client, "a Client stands for something outside"),
        (Forwarding, "cannot be unpickled"),
    ],
)
def test_an_env_that_cannot_be_captured_is_named_and_rebuilt(make, reason, copier):
    env = gym.vector.SyncVectorEnv([lambda: wrappers.TimeLimit(Counter(), 100)] * 2)
    started(env).envs[1].unwrapped.part = make()
    assert re.match(f"Counter: .*{reason}", why_not_captured(env))
    assert repickled(env.envs[1].unwrapped).count == 0
    assert [each.unwrapped.count for each in copier(env).envs] == [30, 0]


def test_an_env_that_does_not_pickle_at_all_is_named(make_sampler):
    def make():
        env = gym.make("CartPole-v1")
        env.unwrapped.lock = threading.Lock()
        return env

    reason = why_not_captured(make_sampler(zeros, make))
    assert reason.startswith("CartPoleEnv (CartPole-v1): its state does not pickle")


def test_async_vector_env_is_named(make_sampler):
    def make():
        env = gym.make_vec("CartPole-v1", 1, "async", {"context": "spawn"})
        return wrappers.vector.NormalizeReward(env)

    assert re.match("AsyncVectorEnv.*other processes", why_not_captured(make_sampler(zeros, make)))


def test_box2d_is_named_and_rebuilt(copier):
    pytest.importorskip("Box2D")
    env = started(gym.make("LunarLander-v3"))
    assert why_not_captured(env).startswith("LunarLander (LunarLander-v3): Box2D")
    assert bits(copier(env).reset(seed=1)) == bits(env.reset(seed=1))
