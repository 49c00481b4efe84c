"""Flax policies in compiled rollouts of gymnax and Brax, against the functions stepped by hand."""
# ruff: noqa: E402

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

jax = pytest.importorskip("jax")
gymnax = pytest.importorskip("gymnax")
nn = pytest.importorskip("flax.linen")

from tests.outside import jax_parts as parts
from tests.outside.jax_by_hand import assert_lanes_match
from trajkit import Collector, TrajectoryBatch
from trajkit._loop.blocks import block_of
from trajkit.envs import from_gymnax
from trajkit.jax import JaxPolicy
from trajkit.sampler import WorkerError

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]  # they compile for a long time


class Lstm(nn.Module):
    @nn.compact
    def __call__(self, seen, state):
        state, features = nn.LSTMCell(4)(state, seen)
        return {"logits": nn.Dense(2)(features), "state": state}


def test_a_flax_lstm_in_gymnax_is_the_functions_stepped_by_hand():
    env, params = gymnax.make("CartPole-v1")
    params, blank = params.replace(max_steps_in_episode=14), (np.zeros(4, np.float32),) * 2
    weights = jax.jit(Lstm().init)(jax.random.key(0), blank[0], blank)
    lanes = parts.seeded(from_gymnax(env, params, 4))
    policy = JaxPolicy(Lstm().apply, weights, lanes, initial_state=blank)
    with Collector(lanes, policy, steps=80, seed=0) as collector:
        batches = [collector.collect() for _ in range(3)]
    assert all(block_of(batch) is not None for batch in batches)
    batch = TrajectoryBatch.concatenate(*batches)
    reset_env, step_env, apply = map(jax.jit, [env.reset_env, env.step_env, Lstm().apply])

    def step(key, state, action):
        seen, state, reward, _, info = step_env(key, state, action, params)
        return state, seen, reward, abs(float(state.theta)) > params.theta_threshold_radians, info

    assert_lanes_match(batch, lambda key: reset_env(key, params)[::-1], step, 14)
    assert batch.terminals.any() and batch.timeouts.any()
    for episode in batch.join_fragments():
        state = blank
        for seen, logits in zip(episode.observations, episode.agent_infos["logits"]):
            outputs = apply(weights, seen, state)
            np.testing.assert_allclose(logits, outputs["logits"], atol=1e-5)
            state = outputs["state"]


def test_gymnax_params_can_be_set_for_each_lane_and_compile_once():
    def pushes():
        batch = collector.collect()
        return (batch.next_observations - batch.observations)[:, 1]

    env = from_gymnax(*gymnax.make("CartPole-v1"), 2)
    policy = JaxPolicy(lambda params, seen: np.ones(len(seen), int), None, env)
    with Collector(env, policy, steps=2, seed=0) as collector:
        usual = pushes()
        collector.set_attr("force_mag", [20, -10])
        np.testing.assert_allclose(pushes(), usual * [2, -1], rtol=0.05)
        with parts.compilations() as later:
            params = collector.get_attr("params")[0]
            collector.set_attr("params", params.replace(force_mag=5.0))
            np.testing.assert_allclose(pushes(), usual / 2, rtol=0.05)
        assert not later and collector.get_attr("force_mag") == [5, 5]
        with pytest.raises(WorkerError, match="env_update"):
            collector.set_attr("max_steps_in_episode", 3)


def test_brax_is_the_functions_stepped_by_hand():
    envs = pytest.importorskip("brax.envs")
    batch = parts.assert_brax_compiles(
        envs.get_environment("inverted_pendulum", backend="spring"), 9
    )
    assert batch.timeouts.any() and batch.terminals.any()


def test_the_gymnax_example_learns_compiles_its_update_once_and_imports_no_torch(tmp_path):
    pytest.importorskip("optax")
    script = """
import sys
import trajkit
from examples import ppo_jax

make_update, updates = ppo_jax.make_update, []
ppo_jax.make_update = lambda policy: updates.append(make_update(policy)) or updates[0]
policy = ppo_jax.main(["--quiet", "--log-dir", sys.argv[1]])
assert updates[0]._cache_size() == 1
trajkit.evaluate(policy, "CartPole-v1", 1, seed=0, max_episode_length=5)
assert "torch" not in sys.modules
"""
    command, root = [sys.executable, "-c", script, str(tmp_path)], Path(__file__).parents[2]
    printed = subprocess.run(
        command, cwd=root, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert float(printed.split("episodes: ")[1].split(",")[0]) >= 475


def test_the_manuals_gymnax_code_runs():
    page = (Path(__file__).parents[2] / "docs" / "jax.md").read_text(encoding="utf-8")
    blocks = [block.partition("```")[0] for block in page.split("```python notest")[1:]]
    assert len(blocks) == 2
    exec("".join(blocks), {"__name__": "manual"})
