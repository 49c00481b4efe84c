"""Single envs of other libraries, against their own actions played again."""

import copy
import os

import gymnasium
import pytest

from tests.envs.everywhere import open_sampler
from tests.outside.checks import assert_episode_is, assert_survives_log_file_and_replay
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy
from trajkit.sampler import VecWorker

pytestmark = pytest.mark.outside
os.environ.setdefault("MUJOCO_GL", "disable")  # nothing is drawn, and there may be no display


class ShowsSeed(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {**info, "seed": -1 if seed is None else seed}


@pytest.mark.parametrize(
    ("package", "env_id", "kind"),
    [
        ("minigrid", "MiniGrid-LavaGapS5-v0", "LocalSampler"),
        ("minigrid", "MiniGrid-Fetch-5x5-N2-v0", "CentralSampler"),
        ("gymnasium_robotics", "PointMaze_UMaze-v3", "VecSampler"),
        ("gymnasium_robotics", "FetchReach-v4", "MultiprocessingSampler"),
        ("mo_gymnasium", "deep-sea-treasure-v0", "CentralSampler"),
        ("mo_gymnasium", "mo-mountaincar-v0", "LocalSampler"),
        ("shimmy", "dm_control/cartpole-swingup-v0", "VecSampler"),
    ],
)
def test_from_sampling_to_replay(package, env_id, kind, tmp_path):
    pytest.importorskip(package)
    pytest.importorskip("dm_control" if package == "shimmy" else package)

    def make():
        env = gymnasium.make(f"{package}:{env_id}", max_episode_steps=30, disable_env_checker=True)
        return ShowsSeed(env)

    policy, workers = RandomPolicy(spec_of(make)), {"worker_class": VecWorker}
    with open_sampler(
        make, policy=policy, kind=kind, worker_args={"n_envs": 2}, **workers
    ) as sampler:
        batch = sampler.obtain_exact_trajectories(6, None)
    assert batch.provenance["lane"].tolist() == [0, 0, 0, 1, 1, 1]

    for episode, seed in zip(batch.split(), batch.episode_infos["seed"].tolist()):
        if seed >= 0:  # a lane's first
            env = make()
        first = copy.deepcopy(env.reset(seed=seed if seed >= 0 else None)[0])
        steps = [copy.deepcopy(env.step(action.copy())[:4]) for action in episode.actions]
        assert_episode_is(episode, first, steps)

    log = assert_survives_log_file_and_replay(batch, tmp_path)
    assert ("SuccessRate" in log) == (package == "gymnasium_robotics")
