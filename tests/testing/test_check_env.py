"""check_env, on a right env and on one with each bug that it looks for."""

import random
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils import EzPickle

from trajkit.testing import check_env

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.testing.test_check_env")


class Walk(gymnasium.Env):
    """A noisy walk that ends at the edge. `bug` names what it does wrong."""

    shared = np.zeros(2, np.float32)

    def __init__(self, bug=None):
        self.bug = bug
        self.observation_space = spaces.Dict({"at": spaces.Box(-9, 9, (2,))})
        self.action_space = spaces.Box(-1, 1, (2,))
        self.at = np.zeros(2, np.float32)
        self.wind = 0.0
        self.info = {}
        if bug == "lock":
            self.lock = threading.Lock()

    @property
    def position(self):
        return Walk.shared if self.bug == "class attribute" else self.at

    def reset(self, *, seed=None, options=None):
        if self.bug != "ignores the seed":
            super().reset(seed=0 if seed is None and self.bug == "reseeds" else seed)
        source = {"global numpy": np.random, "global random": random}.get(self.bug, self.np_random)
        self.position[:] = source.uniform(-1, 1)
        self.steps = 0
        if self.bug != "stale state":
            self.wind = 0.0
        return self.observe() if self.bug == "bare reset" else (self.observe(), {})

    def step(self, action):
        self.steps += 1
        self.wind += 0.01
        if self.bug == "clips in place":
            np.clip(action, -0.5, 0.5, out=action)
        if self.bug == "raises" and self.steps == 3:
            raise KeyError("joint")
        self.position[:] += action + self.wind
        terminated = np.abs(self.position).max() > 2
        self.info["steps"] = self.steps
        if self.bug in ("limit as terminal", "endless"):
            self.position[:] = action
            self.wind = 0.0
            terminated = self.steps == 20 and self.bug != "endless"
        return (
            self.observe(),
            {"nan reward": np.nan, "no reward": None, "array reward": np.ones(1)}.get(self.bug, 1),
            int(terminated) if self.bug == "int flag" else terminated,
            False,
            self.info if self.bug == "reused info" else dict(self.info),
        )

    def observe(self):
        at = self.position
        wrong = {
            "float64": at.astype(float),
            "shape": at[None].copy(),
            "bounds": at * 10,
            "nan": at * (np.nan if self.steps == 2 else 1),
            "reused buffer": at,
        }
        return {"there" if self.bug == "key" else "at": wrong.get(self.bug, at.copy())}


@pytest.mark.parametrize("env", [Walk(), Walk, "CartPole-v1", "Blackjack-v1", "Pendulum-v1"])
def test_right_envs_pass(env):
    state = np.random.get_state()[1].copy(), random.getstate()
    check_env(env, steps=250)
    assert np.array_equal(np.random.get_state()[1], state[0])
    assert random.getstate() == state[1]


def test_the_probes_pass(probe_env):
    check_env(probe_env, steps=50)
    check_env(type(probe_env)(continuous=True), steps=50)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("bare reset", r"reset and step: reset must return \(observation, info dict\)"),
        ("float64", r"observations: .*observation\['at'\] must have dtype float32"),
        ("shape", r"observations: .*shape \(2,\), but got shape \(1, 2\)"),
        ("key", r"observations: .*keys \['at'\], but got \['there'\]"),
        ("bounds", r"observations: .*\['at'\]\[.\] must be from -9.0 to 9.0"),
        ("nan", "observations: at step 1 of episode 0, .* must be finite"),
        ("nan reward", "rewards: .*finite number, but is nan"),
        ("no reward", "rewards: .*finite number, but is None"),
        ("int flag", "endings: .*terminated must be a bool"),
        ("clips in place", "actions: .*changed in place"),
        ("ignores the seed", "seeding: two runs from reset"),
        ("stale state", "seeding: .*state from the episode before"),
        ("global numpy", "seeding: it draws from a global generator"),
        ("global random", "seeding: it draws from a global generator"),
        ("reseeds", "seeding: every reset.. without a seed starts the same episode"),
        ("class attribute", "copying: stepping one env changes another"),
    ],
)
def test_each_fault_is_found_alone(bug, message):
    with pytest.raises(AssertionError, match=message) as caught:
        check_env(Walk(bug), steps=60)
    assert str(caught.value).count("\n- ") == 1


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("reused buffer", "the observation from the reset of episode 0 changed"),
        ("reused info", "the info from step . of episode 0 changed"),
        ("array reward", r"rewards have shape \(1,\)"),
        ("limit as terminal", "terminated after exactly 20 steps"),
        ("endless", "no episode ended in 60 steps"),
        ("lock", "cannot be pickled"),
    ],
)
def test_doubts_are_warnings(bug, message):
    with pytest.warns(UserWarning, match=message):
        check_env(lambda: Walk(bug), steps=60)


def test_an_exception_keeps_its_traceback():
    with pytest.raises(AssertionError, match="raised KeyError") as caught:
        check_env(Walk("raises"))
    assert isinstance(caught.value.__cause__, KeyError)


def test_an_instance_must_survive_pickling():
    class Rebuilt(Walk, EzPickle):
        def __init__(self):
            Walk.__init__(self)
            EzPickle.__init__(self)
            self.scale = 1.0

        def step(self, action):
            return super().step(action * self.scale)

    changed = Rebuilt()
    changed.scale = 0.5
    check_env(changed, steps=20)  # samplers copy it as it is

    class Forgetful(Rebuilt):
        def __getstate__(self):
            return {**vars(self), "scale": 1.0}

        def __setstate__(self, state):
            vars(self).update(state)

    changed = Forgetful()
    changed.scale = 0.5
    with pytest.raises(AssertionError, match="pickling: an unpickled env differs"):
        check_env(changed, steps=20)
    with pytest.raises(AssertionError, match="pickling: it cannot be pickled"):
        check_env(Walk("lock"), steps=20)


def test_old_gym_envs():
    class Old:
        def __init__(self):
            self.env = Walk()
            self.observation_space = self.env.observation_space
            self.action_space = self.env.action_space

        def reset(self):
            return self.env.reset()[0]

        def step(self, action):
            observation, reward, done, _, info = self.env.step(action)
            return observation, reward, done, info

    class Seeded(Old):
        def seed(self, seed):
            self.env.np_random = np.random.default_rng(seed)

    check_env(Seeded, steps=60)
    with pytest.raises(AssertionError, match="seeding"):
        check_env(Old, steps=60)


def test_it_closes_only_the_envs_that_it_made():
    made, closed = [], []

    class Counted(Walk):
        def __init__(self):
            super().__init__()
            made.append(self)

        def close(self):
            closed.append(self)

    check_env(Counted, steps=60)
    assert made and set(made) <= set(closed)
    check_env(own := Counted(), steps=60)
    assert own not in closed


def test_bad_arguments():
    with pytest.raises(TypeError, match="one env with one agent"):
        check_env(gymnasium.vector.SyncVectorEnv([Walk]))
    with pytest.raises(TypeError, match="Expected an env"):
        check_env(3)
    with pytest.raises(ValueError, match="steps must be"):
        check_env(Walk, steps=0)
