"""A batch with columns on a device, against the same batch on the host."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from gymnasium import spaces

import trajkit
from trajkit import TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import columns, concatenate_infos, stored, tidy_infos
from trajkit.returns import RewardScaler, gae
from trajkit.testing import assert_batches_equal, make_env_spec, make_trajectory_batch
from trajkit.torch import to_torch

BOX = spaces.Box(-1, 1, (3,), np.float32)
NESTED = spaces.Dict(eye=spaces.Box(0, 255, (2, 2), np.uint8), arm=spaces.Tuple([BOX, BOX]))
PER_STEP = ("observations", "next_observations", "actions", "prev_actions", "agent_infos")


@pytest.fixture(params=[BOX, NESTED], ids=["box", "nested"])
def host(request):
    batch = make_trajectory_batch(
        [3, 1, 5, 2],
        ["terminal", "timeout", "fragment", "timeout"],
        make_env_spec(request.param),
        tasks=["a", "b", "a", "c"],
        start_steps=[4, 0, 0, 2],
        lanes=[0, 0, 0, 1],
        frame_stack=3,
        episode_infos={"seed": np.arange(4)},
    )
    return batch.replace(last_agent_infos={"hidden": batch.agent_infos["hidden"][:4]})


def assert_same(found, expected):
    found = columns.fetch(found)
    assert columns.equal(found, expected)
    dtypes = [{path: leaf.dtype for path, leaf in columns.leaves(x)} for x in (found, expected)]
    assert dtypes[0] == dtypes[1]


def test_a_field_is_fetched_once_as_read_only_arrays(place, host):
    batch = place.batch(host)
    assert "observations" in dir(batch)
    first = batch.observations
    with place.no_waits():
        assert batch.observations is first
    assert not any(leaf.flags.writeable for _, leaf in columns.leaves(first))
    with pytest.raises(TypeError, match="read-only"):
        batch.env_infos["new"] = 1
    with pytest.raises(AttributeError, match="'TrajectoryBatch' object has no attribute 'obs'"):
        batch.obs  # noqa: B018
    assert_batches_equal(batch, host, dtypes=True, provenance=True)
    assert_same(batch.next_observations, host.next_observations)
    assert_same(batch.prev_actions, host.prev_actions)
    assert batch.check() == host.check()


def test_sizes_and_estimators_fetch_nothing(place, host):
    batch, values, last = place.batch(host), np.arange(11.0), np.arange(4.0)
    with place.no_waits():
        assert (len(batch), batch.n_steps, repr(batch)) == (4, 11, repr(host))
        assert_same(batch.prev_rewards, host.prev_rewards)
        assert_same(gae(batch, values, last, 0.9, 0.8), gae(host, values, last, 0.9, 0.8))


LAYOUTS = {
    "flat": lambda batch: batch,
    "padded": lambda batch: batch.to_padded(),
    "time_major": lambda batch: batch.to_time_major(),
    "int": lambda batch: batch[-2],
    "indices": lambda batch: batch[[3, 0, 0]],
    "mask": lambda batch: batch[batch.lengths > 1],
    "split": lambda batch: batch.split()[2],
    "chunk": lambda batch: batch.chunk(2),
    "joined": lambda batch: TrajectoryBatch.concatenate(batch[2:], batch),
    "masked": lambda batch: TrajectoryBatch.concatenate(batch, batch[1].replace(agent_infos={})),
    "replace": lambda batch: batch.replace(rewards=-batch.rewards),
    "copy": lambda batch: batch.replace(copy=True),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_new_batch_stays_on_the_device(place, host, name):
    batch = place.batch(host)
    with place.no_waits():
        made = LAYOUTS[name](batch)
        found = {key: getattr(to_torch(made, place.device), key) for key in PER_STEP}
    assert place.holds(found)
    expected = LAYOUTS[name](host)
    assert_same(found, {key: getattr(expected, key) for key in PER_STEP})
    assert_same(made.observations, expected.observations)
    if isinstance(made, TrajectoryBatch):
        assert_batches_equal(made, expected, dtypes=True, provenance=True)


def test_steps_and_minibatches_stay_on_the_device(place, host):
    def all_steps(batch):
        steps = TimeStepBatch.from_trajectory_batch(batch)
        drawn = [part for _, part in batch.minibatches(4, 0)]
        return [*drawn, TimeStepBatch.concatenate(steps, *drawn), steps.split()[3]]

    batch = place.batch(host)
    with place.no_waits():
        parts = all_steps(batch)
        assert place.holds(tuple(to_torch(p, place.device).next_observations for p in parts))
    for part, expected in zip(parts, all_steps(host), strict=True):
        assert_batches_equal(part, expected, dtypes=True)


def test_extra_columns_may_be_tensors(place, host):
    batch, extra = place.batch(host), place.put(np.arange(11.0))
    with place.no_waits():
        padded = batch.to_time_major(advantages=extra)
        extra.zero_()
        found = to_torch(padded, place.device)["advantages"]
    expected = host.to_time_major(advantages=np.arange(11.0))["advantages"]
    assert_same(found, expected)
    assert_same(pickle.loads(pickle.dumps(padded))["advantages"], expected)
    with pytest.raises(ValueError, match="batch dimension of 11"):
        batch.to_padded(advantages=extra[1:])


def test_replace_still_validates(place, host):
    with pytest.raises(ValueError, match="batch dimension of observations"):
        place.batch(host).replace(lengths=[3, 1, 5, 3])


@pytest.mark.parametrize("order", [1, -1])
def test_host_and_device_batches_join(place, host, order):
    joined = TrajectoryBatch.concatenate(*[place.batch(host), host[1:]][::order])
    assert_batches_equal(joined, TrajectoryBatch.concatenate(*[host, host[1:]][::order]))


def test_writing_to_tensors_changes_no_batch(place, host):
    batch = place.batch(host)
    for source in (batch, batch.to_padded(), batch[0], next(batch.minibatches(20, 0))[1]):
        converted = to_torch(source, place.device)
        for name in set(dir(converted)) - {"env_spec"}:
            for _, leaf in columns.leaves(getattr(converted, name)):
                if torch.is_tensor(leaf):
                    leaf.fill_(1)
    assert_batches_equal(batch, host)


def test_to_torch_gives_cpu_tensors_by_default_and_casts_floats(place, host):
    hidden = to_torch(place.batch(host), dtype=torch.float16).agent_infos["hidden"]
    assert (hidden.device.type, hidden.dtype) == ("cpu", torch.float16)


def test_pickles_and_files_hold_host_data(place, host, tmp_path):
    data = pickle.dumps(place.batch(host))
    assert b"torch" not in data
    trajkit.save(place.batch(host), tmp_path / "batch.traj")
    for twin in pickle.loads(data), trajkit.load(tmp_path / "batch.traj"):
        assert_batches_equal(twin, host, dtypes=True, provenance=True)
    assert copy.deepcopy(place.batch(host)) == host


def test_dropping_a_batch_frees_its_tensors_at_once(place, host):
    gc.disable()
    try:
        batch = place.batch(host)
        tensor = weakref.ref(stored(batch, "actions"))
        views = [to_torch(each, place.device) for each in (batch, batch.to_padded(), batch[1])]
        assert all(view.prev_actions is not None for view in views)
        assert batch.actions is not None and next(batch.minibatches(2, 0)) and batch.split()
        del batch, views
        assert tensor() is None
    finally:
        gc.enable()


def test_the_scaler_follows_fragments_without_their_observations(place):
    pieces = make_trajectory_batch([9], provenance=True).chunk(3).split()
    ours, theirs = RewardScaler(0.9), RewardScaler(0.9)
    for piece in pieces:
        ours.update(batch := place.batch(piece))
        assert "observations" not in vars(batch)
    theirs.update(make_trajectory_batch([9], provenance=True))
    np.testing.assert_allclose(ours.std, theirs.std)


def test_infos_join_as_on_the_host(place):
    mask = np.array([True, False])
    parts = [
        {"a": np.float32([1, 2]), "_a": mask, "b": np.int64([2**60 + 1, 0]), "c": np.ones((2, 2))},
        {"a": np.float64([3, 4]), "b": np.float32([1, 2]), "c": np.ones((2, 3))},
        {"d": {"e": np.int8([1, 2])}, "b": np.int64([5, 6])},
    ]
    joined = concatenate_infos([place.put(part) for part in parts], [2, 2, 2])
    assert place.holds((joined["a"], joined["d"]["e"]))
    assert_same(tidy_infos(joined), tidy_infos(concatenate_infos(parts, [2, 2, 2])))


@pytest.mark.parametrize(
    "rows", [np.array([2, -1]), np.array([[0, 1], [3, 3]]), np.arange(4) > 1, [1, 0], slice(1, 3)]
)
def test_take_and_put_match_numpy(place, rows):
    array = np.arange(8, dtype=np.float32).reshape(4, 2)
    tensor, values = place.put(array), np.full(2, 2**40 + 1)
    with place.no_waits():
        taken, written = columns.take(tensor, rows), columns.put(tensor.clone(), rows, values)
    assert_same(taken, array[rows])
    expected = array.astype(np.float64)
    expected[rows] = values
    assert_same(written, expected)
    assert_same(columns.put(array.copy(), rows, place.put(values)), expected)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_tensors_can_be_indexed(place, dtype):
    array = np.array([1, np.iinfo(dtype).max, 2], dtype)
    tensor = torch.from_numpy(array.copy()).to(place.device)
    taken = columns.take(tensor, np.array([1, 0]))
    assert_same(columns.put(tensor, np.array([0, 2]), taken), array[[1, 1, 0]])


def test_a_tensor_chooses_trajectories_as_an_array_does(place, host):
    for index in (np.array([3, 0]), np.array([False, True, True, False]), np.array(2)):
        assert host[place.put(index)] == host[index]
    assert host[1][place.put(np.array([True]))] == host[1]
