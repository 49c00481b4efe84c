import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from trajkit import TrajectoryBatch
from trajkit.testing import make_env_spec, make_traj_data


def test_valid_batches_have_no_findings(any_trajectory_batch):
    assert any_trajectory_batch.check() == []


def test_findings_name_the_trajectory_and_the_step(traj_data):
    traj_data["observations"][[12, 15], 0, 0, 0] = np.nan
    traj_data["observations"][0, 3, 2, 1] = 1.5
    traj_data["last_observations"][2] = -np.inf
    traj_data["actions"][141] = [0, 5]
    traj_data["agent_infos"]["hidden"][10, 2] = np.nan
    assert list(map(str, TrajectoryBatch(**traj_data).check())) == [
        "observations is out of bounds at trajectory 0, step 0",
        "agent_infos['hidden'] is NaN at trajectory 1, step 0",
        "observations is NaN at trajectory 1, step 2 and 1 later steps",
        "last_observations is infinite at trajectory 2, step 7",
        "actions is out of bounds at trajectory 7, step 4",
    ]


def test_reset_infos_are_checked():
    data = make_traj_data([2, 3], episode_infos={"goal": np.array([0, np.nan])})
    assert TrajectoryBatch(**data).check() == [("episode_infos['goal']", "NaN", 1, 0, 1)]


def test_bounds_hold_in_nested_and_flat_columns():
    spec = make_env_spec(Dict(a=Box(0, 1, (2,)), b=Box(5, 6, (1,))), Discrete(3, start=-1))
    data = make_traj_data([3], env_spec=spec)
    data["observations"]["b"][1] = 0.5
    data["actions"][:] = [-1, 1, 2]
    batch = TrajectoryBatch(**data)
    assert [(found.field, found.step) for found in batch.check()] == [
        ("observations['b']", 1),
        ("actions", 2),
    ]
    flat = batch.replace(
        observations=spec.observation_space.flatten_n(batch.observations),
        last_observations=spec.observation_space.flatten_n(batch.last_observations),
    )
    assert [(found.field, found.step) for found in flat.check()] == [
        ("observations", 1),
        ("actions", 2),
    ]


def test_a_bad_value_is_found_in_a_column_of_many_blocks():
    data = make_traj_data([3, 3], env_spec=make_env_spec(Box(0, 9, (1024, 1024), np.uint8)))
    data["observations"][5, -1, -1] = 10
    assert TrajectoryBatch(**data).check() == [("observations", "out of bounds", 1, 2, 1)]
