"""spec_of, and envs from ids."""

import sys

import gymnasium
import pytest

from tests.sampler.parts import Counting, OldGym
from trajkit import EnvSpec
from trajkit.envs import spec_of


def test_every_form_of_an_env_has_one_spec():
    env = gymnasium.make("CartPole-v1")
    expected = EnvSpec(env.observation_space, env.action_space, 500)
    vector = gymnasium.make_vec("CartPole-v1", 3, "sync")
    for form in (env, vector, "CartPole-v1", lambda: gymnasium.make("CartPole-v1")):
        assert spec_of(form) == expected


def test_the_spaces_are_akro_s():
    assert spec_of("Blackjack-v1").observation_space.flat_dim == 32 + 11 + 2
    assert spec_of(OldGym(3)).action_space.flatten(1).tolist() == [0, 1]


def test_only_an_env_made_here_is_closed():
    env = Counting()
    spec_of(env)
    assert not env.is_closed
    spec_of(lambda: env)
    assert env.is_closed


@pytest.mark.parametrize("env_id", ["CartPol-v1", "CartPole-v9", "absent:Env-v0", "a:b:c", ""])
def test_an_id_that_cannot_be_made(env_id):
    with pytest.raises(ValueError, match=f"Cannot make the env '{env_id}': ."):
        spec_of(env_id)


def test_atari_without_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    monkeypatch.delitem(gymnasium.registry, "ALE/Pong-v5", raising=False)
    with pytest.raises(ValueError, match="pip install ale-py"):
        spec_of("ALE/Pong-v5")


def test_what_is_not_an_env():
    with pytest.raises(TypeError, match="has no reset"):
        spec_of(3)
