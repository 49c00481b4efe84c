"""A value of the wrong shape is an error, even where numpy could reshape or broadcast it."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

from tests.envs.everywhere import IN_PROCESSES, sample
from trajkit.sampler import WorkerError

SHAPE = (2, 2, 3)
WRONG = [(3, 2, 2), (1, 2, 3), (3,)]


def observe(shape, nested):
    frame = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    return {"frame": frame} if nested else frame


def space_of(nested):
    return Dict(frame=Box(0, 99, SHAPE)) if nested else Box(0, 99, SHAPE)


class Frames(gymnasium.Env):
    """Ends on step 3. What `wrong` names has `shape` on step `when`, where a reset is step 0."""

    action_space = Discrete(2)

    def __init__(self, shape=SHAPE, when=3, nested=False, wrong="observation"):
        self.observation_space = space_of(nested)
        self.shape, self.when, self.nested, self.wrong = shape, when, nested, wrong

    def reset(self, *, seed=None, options=None):
        self.time = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.time += 1
        wrong = self.wrong if self.time == self.when else None
        observation = observe(self.shape if wrong == "observation" else SHAPE, self.nested)
        reward = np.ones(self.shape) if wrong == "reward" else 1.0
        return observation, reward, self.time == 3, False, {}


class VectorFrames(VectorEnv):
    """Two lanes that end on step 3, in which the results named in `changes` are replaced."""

    num_envs, single_action_space = 2, Discrete(2)

    def __init__(self, mode="NextStep", nested=False, **changes):
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.single_observation_space = space_of(nested)
        self.nested, self.changes = nested, changes

    def reset(self, *, seed=None, options=None):
        self.time = 0
        right = observe((2, *SHAPE), self.nested)
        return self.changes.get("partial_reset", right) if options else right, {}

    def step(self, actions):
        self.time += 1
        results = {
            "observations": observe((2, *SHAPE), self.nested),
            "rewards": np.ones(2),
            "terminated": np.full(2, self.time == 3),
            "truncated": np.zeros(2, bool),
            "infos": {},
        }
        if self.time == 3:
            results = {name: self.changes.get(name, right) for name, right in results.items()}
        return tuple(results.values())


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("when", [0, 1, 3])
@pytest.mark.parametrize("shape", WRONG)
def test_one_lanes_observation(shape, when, nested):
    envs = [Frames(shape, when, nested), Frames(nested=nested)]
    for lanes in (envs, envs[::-1], envs[:1]):
        with pytest.raises(ValueError, match="must conform to observation_space"):
            sample([lanes], 3, n_envs=len(lanes))


@pytest.mark.parametrize("kind", IN_PROCESSES)
def test_in_processes(kind):
    with pytest.raises(WorkerError, match="must conform to observation_space"):
        sample([[Frames(WRONG[0]), Frames()]], 3, n_envs=2, kind=kind)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", WRONG)
@pytest.mark.parametrize("where", ["NextStep", "Disabled", "reset", "dense", "objects", "one"])
def test_a_vector_envs_observations_at_an_ending(where, shape, nested):
    wrong, finals = observe((2, *shape), nested), np.empty(2, object)
    finals[0], finals[1] = (
        observe(shape, nested),
        observe(SHAPE if where == "one" else shape, nested),
    )
    if where in ("NextStep", "Disabled"):
        env = VectorFrames(where, nested, observations=wrong)
    elif where == "reset":
        env = VectorFrames("Disabled", nested, partial_reset=wrong)
    else:
        final_obs = wrong if where == "dense" else finals
        env = VectorFrames("SameStep", nested, infos={"final_obs": final_obs})
    with pytest.raises(ValueError, match="must conform to observation_space"):
        sample(env, 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("observations", observe((1, *SHAPE), False)),
        ("observations", observe((3, *SHAPE), False)),
        ("rewards", 1.0),
        ("rewards", np.ones(3)),
        ("rewards", np.ones((2, 1))),
        ("terminated", np.ones(3, bool)[:1]),
        ("terminated", np.ones((2, 2), bool)),
        ("truncated", np.ones((1, 2), bool)),
    ],
)
def test_a_vector_envs_results_have_a_row_for_each_lane(name, value):
    with pytest.raises(ValueError, match=f"env's {name} must"):
        sample(VectorFrames(**{name: value}), 3)


@pytest.mark.parametrize(
    "changes",
    [{"terminated": np.ones((2, 1), bool)}, {"truncated": np.zeros((2, 1))}, {"truncated": False}],
)
def test_flags_that_can_mean_only_one_thing_are_taken(changes):
    assert sample(VectorFrames(**changes), 3) == sample(VectorFrames(), 3)


@pytest.mark.parametrize("shape", [(1,), (2,), (2, 2)])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_plain_envs_rewards(shape, n_envs):
    with pytest.raises(ValueError, match=r"(?i)rewards"):
        sample([[Frames(shape, wrong="reward"), Frames()][:n_envs]], 3, n_envs=n_envs)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", WRONG)
@pytest.mark.parametrize("make", [Frames, VectorFrames])
def test_actions(make, shape, nested):
    env, shapes = make(), iter([SHAPE, SHAPE, shape])
    env.action_space = env.single_action_space = space_of(nested)
    if make is Frames:
        del env.single_action_space

    def policy(observations):
        return observe((len(observations), *next(shapes)), nested)

    with pytest.raises(ValueError, match="must conform to action_space"):
        sample(env, 3, policy=policy)
