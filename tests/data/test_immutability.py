import copy
import pickle

import gymnasium
import numpy as np
import pytest

from tests.data import naive
from trajkit import Collector, TimeStep, TimeStepBatch, TrajectoryBatch, load, save
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy
from trajkit.testing import (
    assert_batches_equal,
    make_awkward_batch,
    make_single_step_data,
    make_timestep_data,
    make_traj_data,
    make_trajectory_batch,
)


@pytest.fixture
def full_data():
    """Every argument that TrajectoryBatch takes, with nested observations."""
    data = make_traj_data(
        env_spec=make_awkward_batch("dict").env_spec,
        start_steps=2,
        provenance=True,
        frame_stack=2,
        episode_infos={"level": {"id": np.arange(8)}},
        last_agent_infos={"value": np.arange(8.0)},
    )
    return {**data, "terminals": data["step_types"] == 2}


@pytest.fixture(params=["full_data", "timestep_data", "single_step_data"])
def record_and_data(request):
    classes = {"full_data": TrajectoryBatch, "timestep_data": TimeStepBatch}
    data = request.getfixturevalue(request.param)
    return classes.get(request.param, TimeStep)(**data), data


def assert_frozen(value):
    if isinstance(value, np.ndarray):
        assert not value.flags.writeable
    if isinstance(value, dict):
        with pytest.raises(TypeError, match="read-only"):
            value["new"] = 1
    if isinstance(value, dict | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            assert_frozen(child)


def assert_all_frozen(record):
    for value in vars(record).values():
        assert_frozen(value)


def test_fields_cannot_be_set_or_deleted(record_and_data):
    record, data = record_and_data
    for name in [*data, "something_new"]:
        with pytest.raises(AttributeError, match="immutable"):
            setattr(record, name, None)
        with pytest.raises(AttributeError, match="immutable"):
            delattr(record, name)


def test_arguments_are_adopted_and_marked_read_only(record_and_data):
    record, data = record_and_data
    for name, value in data.items():
        assert getattr(record, name) is value, name
    assert not any(array.flags.writeable for array in naive.arrays(data))


def test_copy_leaves_the_callers_arguments_alone(full_data):
    batch = TrajectoryBatch(**full_data, copy=True)
    before = copy.deepcopy(batch)
    for array in naive.arrays(full_data):
        array[...] = 0
    full_data["env_infos"].clear()
    assert_batches_equal(batch, before, provenance=True)
    assert batch.terminals.sum() == 8
    assert_all_frozen(batch)


def test_a_refused_batch_leaves_its_arguments_writable(full_data):
    with pytest.raises(ValueError, match="terminals"):
        TrajectoryBatch(**{**full_data, "terminals": ~full_data["terminals"]})
    assert all(array.flags.writeable for array in naive.arrays(full_data))


DERIVED = {
    "concatenate": lambda batch: TrajectoryBatch.concatenate(batch, batch),
    "split": lambda batch: batch.split()[1],
    "int": lambda batch: batch[1],
    "slice": lambda batch: batch[1:3],
    "chunk": lambda batch: batch.chunk(4),
    "replace": lambda batch: batch.replace(rewards=batch.rewards * 2),
    "paths": lambda batch: batch.from_trajectory_list(batch.env_spec, batch.to_trajectory_list()),
    "steps": TimeStepBatch.from_trajectory_batch,
    "one step": lambda batch: TimeStepBatch.from_trajectory_batch(batch).split()[3],
    "minibatch": lambda batch: next(batch.minibatches(5, 0))[1],
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_derived_batches_are_frozen_and_do_not_see_the_callers_dicts(full_data, derive):
    derived = derive(TrajectoryBatch(**full_data))
    full_data["env_infos"].clear()
    assert "goal" in derived.env_infos
    assert_all_frozen(derived)


def test_computed_columns_are_frozen(full_data):
    batch = TrajectoryBatch(**full_data)
    for source in (batch, batch.to_padded(), batch.to_time_major()):
        for name in ("next_observations", "terminals", "timeouts", "prev_actions", "prev_rewards"):
            assert_frozen(getattr(source, name))
            with pytest.raises(AttributeError, match="immutable"):
                setattr(source, name, None)


@pytest.mark.parametrize(
    "change",
    [
        lambda infos: infos.pop("goal"),
        lambda infos: infos.popitem(),
        lambda infos: infos.clear(),
        lambda infos: infos.update(a=1),
        lambda infos: infos.setdefault("a", 1),
        lambda infos: infos.__delitem__("goal"),
        lambda infos: infos.__ior__({"a": 1}),
    ],
)
def test_no_dict_method_changes_infos(trajectory_batch, change):
    with pytest.raises(TypeError, match=r"batch\.replace"):
        change(trajectory_batch.env_infos)
    assert list(trajectory_batch.env_infos) == ["goal", "foo"]


COPIERS = {
    "pickle 2": lambda value: pickle.loads(pickle.dumps(value, 2)),
    "pickle 5": lambda value: pickle.loads(pickle.dumps(value, 5)),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_copies_are_equal_frozen_and_separate(record_and_data, copier):
    record, data = record_and_data
    twin = copier(record)
    assert type(twin) is type(record)
    assert twin == record
    assert_all_frozen(twin)
    for ours in naive.arrays(vars(twin)):
        assert not any(np.shares_memory(ours, theirs) for theirs in naive.arrays(data))


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
def test_copies_keep_dtypes_and_provenance(any_trajectory_batch, copier):
    twin = copier(any_trajectory_batch)
    assert_batches_equal(twin, any_trajectory_batch, dtypes=True, provenance=True)


def test_a_pickle_holds_neither_cached_columns_nor_the_rest_of_a_split(trajectory_batch):
    size = len(pickle.dumps(trajectory_batch))
    assert trajectory_batch.next_observations.nbytes > size / 2
    assert len(pickle.dumps(trajectory_batch)) == size
    assert len(pickle.dumps(trajectory_batch.split()[-1])) < size / 4


def read_only(array):
    array.setflags(write=False)
    return array


VIEWS = {
    "slice": lambda memory: memory[:3],
    "read-only slice": lambda memory: read_only(memory[:3]),
    "broadcast": lambda memory: np.broadcast_to(memory[:1], 3),
    "buffer": lambda memory: np.frombuffer(memory.data)[:3],
    "tensor": lambda memory: pytest.importorskip("torch").from_numpy(memory)[:3],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_of_writable_memory_is_copied(view):
    memory = np.zeros(9)
    data = make_traj_data([3])
    infos = {"nested": {"cost": np.asarray(view(memory))}}
    batch = TrajectoryBatch(**{**data, "rewards": view(memory), "env_infos": infos})
    steps = TimeStepBatch(**{**make_timestep_data(lengths=[3]), "rewards": view(memory)})
    step = TimeStep(**{**make_single_step_data(), "env_info": infos})
    replaced = TrajectoryBatch(**data).replace(rewards=view(memory))
    memory[:] = 5
    kept = batch.env_infos["nested"]["cost"], step.env_info["nested"]["cost"]
    assert not np.any([batch.rewards, steps.rewards, replaced.rewards, *kept])
    assert batch.observations is data["observations"]


def test_views_of_read_only_memory_and_a_batchs_own_columns_are_not_copied(tmp_path):
    np.save(tmp_path / "rewards", np.ones(9))
    for rewards in np.load(tmp_path / "rewards.npy", "r")[:3], read_only(np.ones(9))[:3]:
        assert TrajectoryBatch(**{**make_traj_data([3]), "rewards": rewards}).rewards is rewards
    batch = make_trajectory_batch()
    own = TrajectoryBatch._trusted(batch.env_spec, **views_of(batch))
    assert own.replace(env_infos={}).observations is own.observations


def views_of(batch):
    """Fields as a sampler gives them, whose memory it could write to."""
    return {**batch._fields(), "observations": batch.observations.copy()[:]}


class Contacts(gymnasium.Env):
    observation_space = gymnasium.spaces.Sequence(gymnasium.spaces.Box(0, 1, (2,)))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return (np.zeros(2, np.float32),), {}

    def step(self, action):
        self.count += 1
        forces = np.array([0.0] * self.count + [np.nan] * (self.count == 2))
        info = {"array": forces, "list": forces.tolist(), "dicts": [{"force": forces}]}
        return (np.zeros(2, np.float32),) * self.count, 1.0, self.count == 3, False, info


def saved(batch, path):
    save(batch, path)
    return load(path)


@pytest.mark.parametrize("passed", ["as sampled", "pickled", "indexed", "saved"])
def test_the_cells_of_ragged_columns_are_read_only_and_checked(passed, tmp_path):
    with Collector(Contacts, RandomPolicy(spec_of(Contacts)), steps=3, n_envs=1) as collector:
        batch = collector.collect()
    if passed == "saved":
        batch = saved(make_trajectory_batch([3], env_infos=batch.env_infos), tmp_path / "batch")
    else:
        batch = {"pickled": COPIERS["pickle 5"](batch), "indexed": batch[[0]]}.get(passed, batch)
        assert not batch.observations[2][0].flags.writeable
    infos = batch.env_infos
    for cell in infos["array"][0], infos["list"][0], infos["dicts"][0][0]["force"]:
        with pytest.raises((ValueError, TypeError), match="read-only"):
            cell[0] = 1
    assert infos["list"][0] == [0]
    assert {(found.field, found.problem, found.step) for found in batch.check()} == {
        (f"env_infos[{key!r}]", "NaN", 1) for key in infos
    }


def test_cells_are_frozen_once_and_their_copies_can_be_changed(monkeypatch):
    cells = np.fromiter([{"hits": [1]}, {"hits": []}, [{}]], object, 3)
    batch = TrajectoryBatch(**make_traj_data([3], env_infos={"ragged": cells}))
    monkeypatch.setattr("trajkit.data._frozen._frozen_cell", None)  # it is too slow to repeat
    TrajectoryBatch.concatenate(batch, batch)[[1, 0]].replace(env_infos={**batch[[0, 0]].env_infos})
    own = copy.deepcopy(batch.env_infos["ragged"][0])
    own["more"] = own.pop("hits")
    assert own == {"more": [1]}


@pytest.mark.parametrize("mark", [np.asarray, read_only])
def test_cells_that_are_views_are_copied(mark):
    memory = np.zeros(6)
    cells = np.fromiter(np.split(memory, [1, 3]), object, 3)
    batch = TrajectoryBatch(**make_traj_data([3], env_infos={"ragged": mark(cells)}))
    memory[:] = 1
    assert not np.concatenate(batch.env_infos["ragged"]).any()
