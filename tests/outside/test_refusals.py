"""Envs and wrappers of other libraries whose data would be wrong, or that cannot be stepped."""

import functools
import os

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.envs.everywhere import refusal_of, sample
from trajkit.testing import check_env

pytestmark = pytest.mark.outside
os.environ.setdefault("MUJOCO_GL", "disable")

SELF_RESET = "resets itself in the same step"


def still(observations):
    return np.zeros((len(observations), 1), np.float32)


@pytest.mark.parametrize("form", ["vector", "single", "sync"])
def test_gymnaxs_wrappers(form):
    wrappers = pytest.importorskip("gymnax.wrappers.gym")
    env, params = pytest.importorskip("gymnax").make("Pendulum-v1")
    params = params.replace(max_steps_in_episode=6)
    single = functools.partial(wrappers.GymnaxToGymWrapper, env, params)
    make = {
        "vector": lambda: wrappers.GymnaxToVectorGymWrapper(env, 2, params),
        "single": single,
        "sync": lambda: SyncVectorEnv([single]),
    }[form]
    with pytest.raises(ValueError, match=f"{SELF_RESET}.*from_gymnax"):
        sample(make, policy=still)
    if form == "single":
        assert sample(make, policy=still, max_episode_length=5).timeouts.sum() == 1
        with pytest.raises(AssertionError, match="from_gymnax"):
            check_env(make, steps=10)
        assert "from_gymnax" in refusal_of(env)


@pytest.mark.timeout(600)  # it compiles the physics twice
def test_braxs_wrappers():
    wrappers = pytest.importorskip("brax.envs.wrappers.gym")
    create = functools.partial(
        pytest.importorskip("brax.envs").create, "inverted_pendulum", 3, backend="spring"
    )
    batch = sample(lambda: wrappers.GymWrapper(create(auto_reset=False)), policy=still)
    assert batch.timeouts.tolist() == [False, False, True]
    assert (batch.last_observations[0] != batch.observations[0]).any()
    for make in (
        lambda: wrappers.GymWrapper(create()),
        lambda: wrappers.VectorGymWrapper(create(batch_size=2)),
    ):
        with pytest.raises(ValueError, match=f"{SELF_RESET}.*from_brax"):
            sample(make, policy=still)
    assert "from_brax" in refusal_of(create())


def test_a_raw_dm_env():
    message = refusal_of(pytest.importorskip("dm_control.suite").load("cartpole", "swingup"))
    assert "is a dm_env" in message
    assert "shimmy.DmControlCompatibilityV0" in message


@pytest.mark.parametrize("wrapper", [None, "gymnasium_vec"])
def test_vmas(wrapper):
    env = pytest.importorskip("vmas").make_env(
        "balance", 2, wrapper=wrapper, terminated_truncated=True
    )
    assert "is a VMAS env" in refusal_of(env)
