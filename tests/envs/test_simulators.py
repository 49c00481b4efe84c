"""Stand-ins for Isaac Lab and ManiSkill, against plain envs that play the same task."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from tests.envs.batched import (  # noqa: E402
    LIMIT,
    IsaacLike,
    ManiSkillLike,
    ManiSkillTask,
    Walker,
    WalkerVectorEnv,
    drift,
    sampler_of,
)
from tests.simulated_device import SimulatedDevice  # noqa: E402
from trajkit import TrajectoryBatch  # noqa: E402
from trajkit.data._shared import columns  # noqa: E402
from trajkit.envs import spec_of  # noqa: E402
from trajkit.sampler import CentralSampler  # noqa: E402

N_LANES = 3  # so few that in some steps no lane ends, and stale infos show
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
FIELDS = ("observations", "last_observations", "actions", "rewards", "step_types", "lengths")


def sampled(env, policy=drift, ticks=8, **options):
    with sampler_of(policy, env, ticks, **options) as sampler:
        return TrajectoryBatch.concatenate(*[sampler.obtain_samples(0, 1, None) for _ in range(3)])


def plain(nested):
    return sampled([[Walker(lane, nested) for lane in range(N_LANES)]], n_envs=N_LANES)


@pytest.mark.filterwarnings("ignore:.*on a GPU")
@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("env_class", [IsaacLike, ManiSkillLike])
def test_they_give_the_data_of_plain_envs(env_class, on_device, device):
    expected = plain(nested=env_class is IsaacLike)
    assert expected.terminals.any() and expected.timeouts.any()
    with SimulatedDevice() if device == "meta" else contextlib.nullcontext():
        env = env_class(N_LANES, device)
        wrapped = gymnasium.wrappers.OrderEnforcing(env) if env_class is IsaacLike else env
        batch = sampled(wrapped, on_device=on_device)
        env.walkers.overwrite()
        for name in FIELDS:
            assert columns.equal(getattr(batch, name), getattr(expected, name)), name
        assert batch.last_observation_known.all()
        assert batch.env_spec == expected.env_spec == spec_of(wrapped)
    assert not env.walkers.got_arrays


@pytest.mark.parametrize("on_device", [False, True])
def test_maniskills_infos_are_those_of_the_step(on_device):
    batch = sampled(ManiSkillLike(N_LANES), on_device=on_device)
    assert columns.equal(dict(batch.env_infos), {"elapsed_steps": plain(False).env_infos["time"]})
    assert batch.episode_infos.keys() == {"elapsed_steps", "reconfigure"}
    assert not batch.episode_infos["elapsed_steps"].any()


@pytest.mark.parametrize("on_device", [False, True])
def test_isaac_labs_scalars_are_repeated_for_each_lane(on_device):
    with sampler_of(drift, IsaacLike(N_LANES), 8, on_device=on_device) as sampler:
        batch = sampler.obtain_samples(0, 1, None)
    assert batch.env_infos.keys() == {"log"}
    n_ended = (batch.terminals | batch.timeouts).reshape(N_LANES, 8).sum(0)
    assert n_ended[0] and not n_ended.all()
    latest = [n_ended[: tick + 1][n_ended[: tick + 1] > 0][-1] for tick in range(8)]
    assert batch.env_infos["log"]["Episode_Termination/all"].tolist() == latest * N_LANES
    assert set(batch.env_infos["log"]["Curriculum/level"]) == {0.5}


def test_whole_episodes_start_from_a_reset_whose_infos_are_stale():
    with sampler_of(drift, IsaacLike(N_LANES), on_device=True) as sampler:
        sampler.obtain_exact_trajectories(3, None)
        batch = sampler.obtain_exact_trajectories(3, None)
    assert batch.last_observations["policy"][:, 1].tolist() == batch.lengths.tolist()
    assert "final_obs" not in batch.episode_infos


def test_float64_actions_reach_a_simulator_as_float32():
    batch = sampled(IsaacLike(N_LANES), lambda seen: drift(seen).astype(np.float64))
    assert batch.actions.dtype == np.float64
    assert columns.equal(batch.observations, plain(True).observations)


def test_lost_final_observations_are_refused_with_the_remedy():
    remedy = r"IsaacLike.*cfg.compute_final_obs = True.*allow_missing_final=True"
    env = IsaacLike(N_LANES, compute_final_obs=False)
    assert spec_of(env).max_episode_length == LIMIT
    with pytest.raises(ValueError, match=remedy):
        sampler_of(drift, env)
    del env.cfg.compute_final_obs  # a version that has no such option, and declares no mode
    env.metadata = {}
    with pytest.raises(ValueError, match=remedy):
        sampled(env)
    with pytest.raises(ValueError, match=r"no 'final_obs'.*allow_missing_final=True"):
        sampled(WalkerVectorEnv(N_LANES, "SameStep", has_final=False))


class Valuing:
    def get_actions(self, observations):
        return drift(observations), {}

    def final_info(self, observations, mask):
        return {"value": observations["policy"][:, 1] + 10}


@pytest.mark.parametrize(
    "options",
    [{}, {"on_device": True}, {"kind": CentralSampler}],
    ids=["host", "device", "central"],
)
def test_missing_final_observations_are_zeros_and_marked(options):
    make = functools.partial(IsaacLike, N_LANES, compute_final_obs=False)
    batch, expected = sampled(make, Valuing(), allow_missing_final=True, **options), plain(True)
    was_cut = expected.step_types[expected.lengths.cumsum() - 1] < 2
    assert was_cut.any() and not was_cut.all()
    assert batch.last_observation_known.tolist() == was_cut.tolist()
    last = expected.last_observations["policy"]
    assert batch.last_observations["policy"].tolist() == (last * was_cut[:, None]).tolist()
    assert batch.last_agent_infos["value"].tolist() == ((last[:, 1] + 10) * was_cut).tolist()
    assert columns.equal(batch.observations, expected.observations)


def test_maniskill_without_autoreset_is_refused():
    with pytest.raises(ValueError, match="auto_reset=True"):
        sampler_of(drift, ManiSkillLike(N_LANES, auto_reset=False), allow_missing_final=True)
    with pytest.raises(TypeError, match="ManiSkillVectorEnv"):
        sampler_of(drift, ManiSkillTask(N_LANES))


def test_a_single_env_may_have_the_attributes_of_a_batched_one():
    env = Walker()
    env.num_envs, env.single_action_space = 1, env.action_space
    assert sampled(env) == sampled(Walker())


@pytest.mark.parametrize("on_device", [False, True])
def test_the_time_limit_of_a_finite_horizon_is_terminal(on_device):
    env, expected = IsaacLike(N_LANES), plain(True)
    env.cfg.is_finite_horizon = True
    batch = sampled(gymnasium.wrappers.OrderEnforcing(env), on_device=on_device)
    assert expected.timeouts.any() and not batch.timeouts.any()
    assert batch.terminals.tolist() == (expected.terminals | expected.timeouts).tolist()
