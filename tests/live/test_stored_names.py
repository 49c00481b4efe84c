"""What a pickle of live things says of trajkit: one function, and names that never change."""

import io
import pickle
import random

import gymnasium as gym
import numpy as np
import pytest

from trajkit._live import Pickled, dumps, dumps_exactly, restorer
from trajkit._live.table import STORED_NAMES
from trajkit._processes.parent_setup import ParentSetup


def names_in(data):
    """The classes and functions of trajkit that loading looks up."""
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("trajkit"):
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(data)).load()
    return names


def local_class():
    class Local:
        pass

    return Local()


def modules():
    torch = pytest.importorskip("torch")
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    return torch.jit.script(torch.nn.Linear(2, 2)), normed


def simulator():
    pytest.importorskip("mujoco")
    env = gym.make("InvertedPendulum-v5")
    return env, env.unwrapped.data.qpos


def restored_emulator():
    env = pytest.importorskip("ale_py").AtariEnv("pong")
    return pickle.loads(dumps_exactly(env))


def surface():
    return pytest.importorskip("pygame").Surface((2, 2))


def generators():
    return random.randint, np.random.randint


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make", [local_class, generators, modules, simulator, restored_emulator, surface]
)
def test_a_pickle_names_one_function(make):
    assert names_in(dumps_exactly(make())) == {"trajkit._live.restorer"}


def test_so_does_one_for_plain_pickle():
    assert names_in(dumps(local_class())) == {"trajkit._live.restorer"}


def test_the_names_in_users_files_are_all_known():
    assert set(STORED_NAMES.values()) == {
        "MuJoCo view",
        "attributes",
        "class state",
        "distributed attributes",
        "distributed module",
        "empty object",
        "emulator",
        "from script",
        "function state",
        "global generator",
        "module tensors",
        "parametrized module",
        "pygame font",
        "pygame surface",
        "pygame window",
        "script class",
        "script function",
        "scripted module",
        "shared memory",
        "tensor",
        "view",
    }


def test_a_name_from_a_later_release_is_refused():
    with pytest.raises(pickle.UnpicklingError, match=r"'hologram'.*Upgrade"):
        restorer("hologram")


def test_a_snapshot_is_stored_as_plain_values():
    data = pickle.dumps(Pickled([1, 2], "env"), 5, buffer_callback=(buffers := []).append)
    state = pickle.loads(data, buffers=buffers).state()
    assert state["name"] == "env (list)" and type(state["pickle"]) is bytes
    assert Pickled.from_state(state).open() == [1, 2]


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_an_env_that_a_worker_made_by_its_id_names_no_private_class(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Made-v0", lambda: gym.make("CartPole-v1").unwrapped)
    monkeypatch.setattr(gym, "registry", {"Made-v0": spec})
    ParentSetup().install()
    data = dumps_exactly(gym.make(gym.registry["Made-v0"]))
    assert names_in(data) == {"trajkit._state.restore"}
    assert gym.make(pickle.loads(data).unwrapped.spec).action_space == gym.spaces.Discrete(2)
