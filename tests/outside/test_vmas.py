"""The manual's recipe for VMAS, against VMAS stepped by hand."""

import re
from pathlib import Path

import numpy as np
import pytest

vmas = pytest.importorskip("vmas")
torch = pytest.importorskip("torch")

from tests.envs.batched import sampler_of  # noqa: E402
from trajkit.data._shared import stored  # noqa: E402

pytestmark = pytest.mark.outside
N_LANES, N_TICKS = 4, 60
OPTIONS = {"max_steps": 25, "clamp_actions": True, "n_agents": 2, "collisions": False}


def recipe():
    page = (Path(__file__).parents[2] / "docs" / "devices.md").read_text(encoding="utf-8")
    (code,) = [
        part for part in re.findall(r"(?s)```python notest\n(.*?)```", page) if "Vmas" in part
    ]
    namespace = {}
    exec(code, namespace)
    return namespace["Vmas"]


def towards_goal(observations):
    return -4 * observations[..., 4:6] - observations[..., 2:4]


def by_hand():
    """`[lanes, ticks, ...]`: observations, next observations, rewards, terminals and timeouts."""
    sim = vmas.make_env("navigation", N_LANES, terminated_truncated=True, **OPTIONS)
    shown, ticks = sim.reset(seed=1), []
    for _ in range(N_TICKS):
        after, rewards, terminated, truncated, _ = sim.step(list(map(towards_goal, shown)))
        agents = [np.stack(part, 1) for part in (shown, after, rewards)]
        ticks.append([*agents, terminated.numpy(), (truncated & ~terminated).numpy()])
        shown = after
        for lane in range(N_LANES):
            if terminated[lane] or truncated[lane]:
                shown = sim.reset_at(lane)
    return [np.stack(column, 1) for column in zip(*ticks)]


@pytest.mark.parametrize("on_device", [False, True])
def test_the_recipe_gives_vmas_own_data(on_device):
    class Seeded(recipe()):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=1, options=options)

    env = Seeded("navigation", N_LANES, **OPTIONS)
    with sampler_of(towards_goal, env, N_TICKS, on_device=on_device) as sampler:
        batch = sampler.obtain_samples(0, 1, None)
    assert torch.is_tensor(stored(batch, "observations")) == on_device
    assert batch.terminals.any() and batch.timeouts.any()
    names = "observations", "next_observations", "rewards", "terminals", "timeouts"
    for name, expected in zip(names, by_hand()):
        np.testing.assert_array_equal(getattr(batch, name).reshape(expected.shape), expected, name)
