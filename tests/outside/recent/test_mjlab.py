"""mjlab's cartpole on the CPU, against the same env stepped and reset by hand."""

import runpy

import numpy as np
import pytest

from tests.envs.everywhere import no_warning, open_sampler, sample
from tests.outside.checks import assert_survives_log_file_and_replay
from trajkit import Collector, TrajectoryBatch
from trajkit.envs import bound_actions, spec_of
from trajkit.policies import RandomPolicy

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]  # Warp compiles its kernels
LIMIT = 5


def configuration(**changes):
    """Lane 0 falls after three steps. Importing the task would import all others, and W&B."""
    mjlab = pytest.importorskip("mjlab")
    import torch
    from mjlab.managers.termination_manager import TerminationTermCfg

    def falls(env):
        return (env.episode_length_buf == 3) & (torch.arange(env.num_envs) == 0)

    task = runpy.run_path(str(mjlab.MJLAB_SRC_PATH / "tasks/cartpole/cartpole_env_cfg.py"))
    cfg = task["cartpole_balance_env_cfg"]()
    cfg.scene.num_envs, cfg.episode_length_s = 2, LIMIT * 0.05
    cfg.terminations["falls"] = TerminationTermCfg(func=falls)
    vars(cfg).update(changes)
    return cfg


def cartpole(**changes):
    cfg = configuration(**changes)
    return pytest.importorskip("mjlab.envs").ManagerBasedRlEnv(cfg, device="cpu")


def push(observations):
    return observations["actor"][:, :1] * 0 + 1


def by_hand(seed, n_ticks):
    """For each lane: observation, reward, terminated, truncated and next observation, by tick."""
    import torch

    env, ticks = cartpole(auto_reset=False), []
    before = env.reset(seed=seed)[0]["critic"].clone()
    for _ in range(n_ticks):
        after, *results, _ = env.step(torch.ones(2, 1))
        ticks.append([each.clone() for each in (before, *results, after["critic"])])
        before, ended = after["critic"].clone(), (results[1] | results[2]).nonzero()[:, 0]
        if len(ended):
            before[ended] = env.reset(env_ids=ended)[0]["critic"][ended]
    return [torch.stack(column, 1).flatten(0, 1).numpy() for column in zip(*ticks)]


@pytest.mark.parametrize("on_device", [False, True])
def test_its_final_observations_are_true(on_device):
    env, seeds = cartpole(), []
    own_seed, env.seed = env.seed, lambda seed: seeds.append(own_seed(seed))
    with no_warning(), Collector(env, push, steps=24, seed=0, on_device=on_device) as collector:
        batch = collector.collect()
    assert env.cfg.auto_reset
    assert batch.lengths.tolist() == [3, 3, 3, 3, 5, 5, 2]
    found = batch.observations["critic"], batch.rewards, batch.terminals, batch.timeouts
    for ours, theirs in zip([*found, batch.next_observations["critic"]], by_hand(seeds[0], 12)):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_whole_episodes_survive_a_log_a_file_and_replay(tmp_path):
    env = cartpole()
    spec = spec_of(env)
    assert spec.max_episode_length == LIMIT
    assert spec.observation_space["actor"].low.shape == (5,)
    with open_sampler(env, policy=RandomPolicy(spec)) as sampler:
        batches = [sampler.obtain_exact_trajectories(4, None) for _ in range(2)]
    assert_survives_log_file_and_replay(TrajectoryBatch.concatenate(*batches), tmp_path)


def test_the_limit_of_a_finite_horizon_is_terminal_but_the_samplers_is_not():
    env = cartpole(is_finite_horizon=True)
    batch = sample(env, 5, policy=push)
    assert (batch.terminals.sum(), batch.timeouts.sum()) == (2, 0)
    batch = sample(env, 4, policy=push, max_episode_length=4)
    assert (batch.terminals.sum(), batch.timeouts.sum()) == (1, 1)


def test_without_a_term_for_it_there_is_no_limit():
    batch = sample(bound_actions(cartpole(terminations={})), LIMIT + 2, policy=push)
    assert batch.env_spec.max_episode_length is None
    assert batch.lengths.tolist() == [LIMIT + 2] * 2


def test_its_wrapper_for_rsl_rl_is_refused():
    env = cartpole()
    with pytest.raises(TypeError, match=r"Give env.unwrapped"):
        sample(pytest.importorskip("mjlab.rl").RslRlVecEnvWrapper(env), policy=push)
