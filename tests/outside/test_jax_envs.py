"""from_brax on a small env with Brax's interface. It needs JAX alone, of any supported version."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

jnp = pytest.importorskip("jax.numpy")

from tests.envs.batched import sampler_of  # noqa: E402
from tests.outside.jax_by_hand import assert_a_pickle_goes_on  # noqa: E402
from trajkit import StepType  # noqa: E402
from trajkit.envs import from_brax  # noqa: E402

pytestmark = pytest.mark.outside


class State(NamedTuple):
    obs: object
    reward: object
    done: object
    metrics: dict


class Count:
    """Observes and pays 1, 2, 3 and so on. It is done at 5 only."""

    action_size = 1

    def __init__(self, action_repeat):
        self._config = SimpleNamespace(action_repeat=action_repeat)

    def reset(self, key):
        return self.at(jnp.zeros(()))

    def step(self, state, action):
        return self.at(state.obs[0] + 1)

    def at(self, count):
        return State(count[None], count, count == 5, {"count": count})


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("repeat", "seen", "rewards"),
    [(1, [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]), (3, [3, 5], [6, 9]), (5, [5], [15])],
)
def test_repeats_sum_rewards_and_stop_at_an_ending(repeat, seen, rewards, on_device):
    env, actions = from_brax(Count(repeat), 2, None), np.array([[0], [1]], np.float32)
    with sampler_of(lambda seen: actions, env, len(seen), on_device=on_device) as sampler:
        batch = sampler.obtain_samples(0, 1, None)
    assert batch.next_observations[:, 0].tolist() == batch.env_infos["count"].tolist() == seen * 2
    assert batch.rewards.tolist() == rewards * 2
    endings = batch.step_types[batch.lengths.cumsum() - 1]
    assert endings.tolist() == [StepType.TERMINAL] * 2


def test_a_pickle_goes_on_with_its_open_episodes():
    assert_a_pickle_goes_on(from_brax(Count(2), 2, 3))
