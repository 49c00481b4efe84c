"""One corrupted field in each test. Downstream projects match on these phrases."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple

from trajkit import EnvSpec, StepType, TimeStep, TimeStepBatch, TrajectoryBatch
from trajkit.testing import make_env_spec, make_traj_data

FIRST, MID, TERMINAL, TIMEOUT = StepType


def misshapen(field, space):
    return f"{field} must conform to {space}", f"{field} should have the same dimensionality"


def narrow(value):
    return value[..., :1]


def short(value):
    return value[:-1]


def with_entry(value):
    return lambda infos: {**infos, "bar": value}


def with_row(index, value):
    def corrupt(column):
        column[index] = value
        return column

    return corrupt


def assert_refused(cls, data, field, corrupt, phrases):
    data[field] = corrupt(data[field])
    with pytest.raises(ValueError) as error:
        cls(**data)
    for phrase in (field, *phrases):
        assert phrase in str(error.value)


def cases(*rows):
    return pytest.mark.parametrize(
        ("field", "corrupt", "phrases"),
        [(field, corrupt, phrases) for field, corrupt, *phrases in rows],
        ids=[f"{row[0]}-{index}" for index, row in enumerate(rows)],
    )


def info_cases(field):
    return [
        (field, with_entry([]), f"entry in {field} must be a numpy array", "'bar'", "list"),
        (field, with_entry({"deep": 1.5}), f"entry in {field} must be a numpy array", "'deep'"),
        (field, with_entry(np.zeros(3)), f"entry in {field} must have a batch dimension", "(3,)"),
        (field, with_entry(np.array(1)), f"entry in {field} must have a batch dimension"),
        (field, lambda infos: [infos], "must be a dict"),
    ]


SHARED = [
    ("env_spec", lambda spec: None, "EnvSpec"),
    ("observations", narrow, *misshapen("observations", "observation_space"), "(4, 3, 1)"),
    ("observations", short, "batch dimension of observations", "142", "141"),
    ("observations", lambda value: value.astype(str), "expected numbers"),
    ("observations", lambda value: {"a": value}, *misshapen("observations", "observation_space")),
    ("observations", lambda value: None, "batch dimension of observations"),
    ("actions", lambda value: value[:, 0], *misshapen("actions", "action_space")),
    ("actions", short, "batch dimension of actions"),
    ("actions", lambda value: [*value[1:], [1]], *misshapen("actions", "action_space")),
    ("rewards", lambda value: value.reshape(2, -1), "Rewards tensor"),
    ("rewards", lambda value: value.reshape(-1, 1, 1), "Rewards tensor"),
    ("rewards", short, "Rewards tensor", "batch dimension of rewards"),
    ("rewards", lambda value: [], "batch dimension of rewards"),
    ("rewards", lambda value: None, "batch dimension of rewards"),
    ("rewards", lambda value: value.astype(str), "Rewards tensor"),
    ("rewards", with_row(17, np.nan), "Rewards tensor", "rewards[17] is nan"),
    ("rewards", with_row(141, -np.inf), "Rewards tensor", "rewards[141] is -inf"),
    *info_cases("env_infos"),
    *info_cases("agent_infos"),
]


@cases(
    *SHARED,
    ("lengths", lambda value: value.reshape(4, 2), "Lengths tensor must be a tensor of shape"),
    ("lengths", lambda value: value[:0], "Lengths tensor must be a tensor of shape"),
    ("lengths", lambda value: None, "Lengths tensor must be a tensor of shape"),
    ("lengths", lambda value: value * 1.0, "Lengths tensor must have an integer dtype"),
    ("lengths", lambda value: value > 0, "Lengths tensor must have an integer dtype"),
    ("lengths", with_row(2, 0), "at least 1", "trajectory 2"),
    ("lengths", with_row(2, -7), "at least 1"),
    ("last_observations", narrow, *misshapen("last_observations", "observation_space")),
    ("last_observations", short, "batch dimension of last_observations"),
    (
        "last_observations",
        lambda value: value.reshape(8, -1),
        *misshapen("last_observations", "observation_space"),
    ),
    ("step_types", lambda value: value.reshape(2, -1), "step_types tensor must have shape"),
    ("step_types", short, "step_types tensor must have shape"),
    ("step_types", lambda value: value * 1.0, "step_types tensor must be dtype"),
    ("step_types", lambda value: value > 1, "step_types tensor must be dtype"),
    ("step_types", with_row(9, 4), "step_types tensor must be dtype"),
    ("step_types", lambda value: value.astype(int) + 256, "step_types tensor must be dtype"),
    ("step_types", with_row(12, TERMINAL), "only on its last", "trajectory 1", "step 2"),
    ("step_types", with_row(10, TIMEOUT), "only on its last", "trajectory 1", "step 0"),
    ("step_types", with_row(9, FIRST), "only on its first", "trajectory 0", "step 9"),
    ("step_types", lambda value: None, "terminals="),
)
def test_trajectory_batch_refuses(traj_data, field, corrupt, phrases):
    assert_refused(TrajectoryBatch, traj_data, field, corrupt, phrases)


@cases(
    *info_cases("episode_infos"),
    *info_cases("last_agent_infos"),
    ("provenance", lambda value: {**value, "lane": value["lane"] * 1.0}, "'lane'", "integers"),
    ("provenance", lambda value: {"lane": value["lane"]}, "episode_id"),
    ("provenance", lambda value: {**value, "lane": value["lane"][1:]}, "batch dimension"),
    ("history", with_entry(np.zeros(8)), "may have the keys"),
    ("history", lambda value: {"action": narrow(value["action"])}, "same dimensionality"),
    ("history", lambda value: {"reward": np.zeros((8, 2))}, "same dimensionality"),
    ("history", lambda value: {"reward": np.zeros(7)}, "batch dimension"),
    ("history", lambda value: {"observations": np.zeros(8)}, "[N, frames, ...]"),
    ("history", lambda value: {"observations": np.zeros((8, 2, 5))}, "same dimensionality"),
    ("terminals", short, "batch dimension of terminals"),
    ("terminals", lambda value: value.astype(np.float32), "dtype bool"),
    ("terminals", lambda value: ~value, "exactly where"),
)
def test_trajectory_batch_refuses_optional_fields(field, corrupt, phrases):
    data = make_traj_data(provenance=True, frame_stack=3, episode_infos={}, last_agent_infos={})
    data["terminals"] = data["step_types"] == TERMINAL
    assert_refused(TrajectoryBatch, data, field, corrupt, phrases)


@cases(
    *SHARED,
    ("next_observations", narrow, *misshapen("next_observations", "observation_space")),
    ("next_observations", short, "batch dimension of next_observations"),
    ("step_types", lambda value: [], "batch dimension of step_types"),
    ("step_types", lambda value: value * 1.0, "step_types must be a StepType"),
    ("step_types", lambda value: np.full(142, None), "step_types must be a StepType"),
)
def test_time_step_batch_refuses(timestep_data, field, corrupt, phrases):
    assert_refused(TimeStepBatch, timestep_data, field, corrupt, phrases)


@cases(
    ("observation", narrow, *misshapen("observation", "observation_space")),
    ("next_observation", narrow, *misshapen("next_observation", "observation_space")),
    ("action", narrow, *misshapen("action", "action_space")),
    ("reward", lambda value: [], "reward must be type"),
    ("reward", lambda value: "1", "reward must be type"),
    ("reward", lambda value: np.nan, "finite"),
    ("agent_info", lambda value: [], "agent_info must be type"),
    ("env_info", lambda value: None, "env_info must be type"),
    ("step_type", lambda value: [], "step_type must be dtype"),
    ("step_type", lambda value: True, "step_type must be dtype"),
    ("step_type", lambda value: 4, "step_type must be dtype"),
)
def test_time_step_refuses(single_step_data, field, corrupt, phrases):
    assert_refused(TimeStep, single_step_data, field, corrupt, phrases)


def test_a_spec_changed_before_construction_is_the_one_checked(traj_data):
    traj_data["env_spec"].action_space = Box(1, np.inf, (4, 3, 2))
    with pytest.raises(ValueError, match="actions should have the same dimensionality"):
        TrajectoryBatch(**traj_data)


def test_an_empty_time_step_batch_is_refused(timestep_data):
    empty = {
        name: {} if name.endswith("infos") else value[:0]
        for name, value in timestep_data.items()
        if name != "env_spec"
    }
    with pytest.raises(ValueError, match="batch dimension of rewards"):
        TimeStepBatch(timestep_data["env_spec"], **empty)


@pytest.mark.parametrize("cls", [TrajectoryBatch, TimeStepBatch])
def test_concatenate_needs_batches(cls, trajectory_batch):
    with pytest.raises(ValueError, match="at least one"):
        cls.concatenate()
    with pytest.raises(TypeError, match=r"concatenate\(\*batches\)"):
        cls.concatenate([trajectory_batch])


def test_lists_need_an_entry(env_spec):
    with pytest.raises(ValueError, match="at least one dict"):
        TimeStepBatch.from_time_step_list(env_spec, [])
    with pytest.raises(ValueError, match="at least one"):
        TrajectoryBatch.from_trajectory_list(env_spec, [])


@pytest.mark.parametrize(
    ("corrupt", "phrase"),
    [
        (lambda value: {"arm": value["arm"]}, "expected the keys"),
        (lambda value: {**value, "extra": value["img"]}, "expected the keys"),
        (lambda value: {**value, "arm": value["arm"][:1]}, "expected a tuple of 2"),
        (lambda value: {**value, "img": narrow(value["img"])}, r"in observations\['img'\]"),
        (lambda value: {**value, "img": value["img"][1:]}, r"dimension of observations\['img'\]"),
    ],
)
def test_errors_in_nested_columns_name_the_place(corrupt, phrase):
    space = Dict(arm=Tuple([Box(-1, 1, (3,)), Discrete(4)]), img=Box(0, 255, (2, 2), np.uint8))
    data = make_traj_data(env_spec=make_env_spec(space))
    with pytest.raises(ValueError, match=phrase):
        TrajectoryBatch(**{**data, "observations": corrupt(data["observations"])})


def nested(depth, leaf, wrap=lambda child: {"a": child}):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def test_columns_nest_32_deep_and_no_deeper(traj_data):
    column = traj_data["rewards"]
    batch = TrajectoryBatch(**{**traj_data, "env_infos": nested(32, column)})
    assert TrajectoryBatch.concatenate(*batch.split()) == batch
    with pytest.raises(ValueError, match="at most 32 deep"):
        batch.replace(env_infos=nested(33, column))

    def spec(depth):
        return EnvSpec(nested(depth, Discrete(3), lambda child: Dict(a=child)), Discrete(2))

    assert TrajectoryBatch(**make_traj_data([2], env_spec=spec(32))).n_steps == 2
    with pytest.raises(ValueError, match="at most 32 deep"):
        TrajectoryBatch(**make_traj_data([2], env_spec=spec(33)))


def test_an_info_that_holds_itself_is_refused(traj_data, single_step_data):
    traj_data["env_infos"]["self"] = traj_data["env_infos"]
    with pytest.raises(ValueError, match="at most 32 deep"):
        TrajectoryBatch(**traj_data)
    single_step_data["env_info"]["self"] = single_step_data["env_info"]
    with pytest.raises(ValueError, match="env_info must be nested at most 32 deep"):
        TimeStep(**single_step_data)


@pytest.mark.parametrize(
    "space",
    [
        Box(-1, 1, (2, 3)),
        Box(-1, 1, ()),
        Discrete(4, start=2),
        MultiDiscrete([2, 3]),
        Dict(a=Discrete(2), b=Tuple([Box(0, 1, (2,)), Discrete(3)])),
    ],
    ids=repr,
)
def test_the_flat_form_is_accepted(space):
    spec = make_env_spec(space, space)
    data = make_traj_data([3, 2], env_spec=spec)
    for name in ("observations", "last_observations", "actions"):
        data[name] = spec.observation_space.flatten_n(data[name])
    batch = TrajectoryBatch(**data)
    assert batch.next_observations.shape == (5, gymnasium.spaces.flatdim(space))
    assert batch.check() == []


def test_values_outside_a_box_are_accepted(traj_data):
    traj_data["observations"] += 100
    assert TrajectoryBatch(**traj_data).observations.min() > 90


def test_first_and_an_ending_are_never_required(traj_data):
    traj_data["step_types"][:] = MID
    assert not TrajectoryBatch(**traj_data).terminals.any()


def test_vector_rewards(make_trajectory_batch):
    rewards = np.arange(10.0).reshape(5, 2)
    batch = make_trajectory_batch([3, 2], rewards=rewards)
    assert batch.prev_rewards.tolist() == [[0, 0], [0, 1], [2, 3], [0, 0], [6, 7]]
    assert batch.to_padded().rewards.shape == (2, 3, 2)
    rewards[3, 1] = np.inf
    with pytest.raises(ValueError, match=r"rewards\[3\]"):
        batch.replace(rewards=rewards)


def test_lists_of_samples_become_columns():
    spec = EnvSpec(Dict(at=Discrete(9), say=Text(8)), Tuple([Discrete(2), Discrete(5)]))
    seen = [{"at": 1, "say": "hi"}, {"at": 2, "say": "hi"}, {"at": 3, "say": "goodbye"}]
    batch = TrajectoryBatch(
        spec, seen[:2], seen[2:], [(0, 3), (1, 4)], [0.5, 1], {}, {}, [FIRST, TIMEOUT], [2]
    )
    assert batch.next_observations["say"].tolist() == ["hi", "goodbye"]
    assert batch.actions[1].tolist() == [3, 4]


def test_derived_batches_skip_validation(traj_data):
    batch = TrajectoryBatch(**traj_data)
    batch.env_spec.action_space = Discrete(3)  # the actions no longer fit
    assert TrajectoryBatch.concatenate(*batch.chunk(3)[::-1].split()).n_steps == batch.n_steps
    with pytest.raises(ValueError, match="actions must conform"):
        batch.replace()
