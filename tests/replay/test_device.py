"""Buffers on a device: the host's values, as tensors, with no observation fetched."""

import contextlib
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.replay.builders import GOALS, SPEC, as_arrays, counted, goal_episodes, near, on_device
from tests.simulated_device import DEVICE, SimulatedDevice
from trajkit import EnvSpec, TimeStepBatch, load, save
from trajkit.data import _columns as columns
from trajkit.replay import Hindsight, PrioritizedReplayBuffer, ReplayBuffer
from trajkit.testing import make_awkward_batch, make_trajectory_batch
from trajkit.torch import to_torch

NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda:0", marks=NO_CUDA)])
def device(request):
    is_simulated = request.param == "simulated"
    with SimulatedDevice() if is_simulated else contextlib.nullcontext():
        yield DEVICE if is_simulated else torch.device(request.param)


def goal_pieces():
    """Short episodes, so that their final observations need the pool's spare block."""
    batch = goal_episodes([5, 1, 7, 2, 6, 3], frame_stack=3)
    return batch.chunk(3).split()


def full_options():
    infos = {"env_infos": ["foo"], "agent_infos": ["state"], "keep_prev": True}
    return {"n_step": 2, "frame_stack": 3, "hindsight": Hindsight(near), "seed": 3, **infos}


def life_of(buffer, pieces):
    seen = []
    for piece in pieces:
        buffer.add(piece)
        sample, runs = buffer.sample(6), buffer.sample_sequences(3, 4, 1, cross_episodes=True)
        buffer.update_priorities(sample.indices, sample.rewards**2 + 1)
        buffer.update_agent_infos(runs.step_ids, {"state": runs.agent_infos["state"] + 1})
        seen += [vars(sample), vars(runs), buffer.sample_trajectories(2)._fields()]
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("from_device", [False, True])
def test_every_option_gives_the_hosts_values_as_tensors(device, from_device):
    pieces = goal_pieces()
    host = PrioritizedReplayBuffer(pieces[0].env_spec, 13, **full_options())
    there = PrioritizedReplayBuffer(pieces[0].env_spec, 13, device=device, **full_options())
    seen = life_of(there, [on_device(piece, device) for piece in pieces] if from_device else pieces)
    assert columns.equal(columns.fetch(tuple(seen)), life_of(host, pieces))
    assert columns.equal(there._contents(), host._contents())
    for path, leaf in columns.leaves((seen[0], seen[1])):
        is_id = path[1] in ("indices", "step_ids")
        assert isinstance(leaf, np.ndarray) if is_id else leaf.device == there.device == device


def test_awkward_columns_are_what_to_torch_makes_of_the_hosts(any_trajectory_batch, device):
    batch = any_trajectory_batch
    options = {"env_infos": [key for key in batch.env_infos if key[0] != "_"], "seed": 0}
    host = ReplayBuffer(batch.env_spec, 7, **options)
    there = ReplayBuffer(batch.env_spec, 7, device=device, **options)
    for piece in [*batch.split()[:3], batch]:
        host.add(piece)
        there.add(piece)
    expected, sample = to_torch(host.sample(9)), there.sample(9)
    assert columns.equal(vars(as_arrays(sample)), vars(as_arrays(expected)))
    assert dtypes_of(vars(sample)) == dtypes_of(vars(expected))


def dtypes_of(fields):
    return {path: getattr(leaf, "dtype", None) for path, leaf in columns.leaves(fields)}


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8", "f2", "?"])
def test_saving_gives_back_the_dtype_that_came(dtype, device):
    spec = EnvSpec(spaces.Box(0, 1, (3,), dtype), spaces.Discrete(2))
    batch = make_trajectory_batch([6], "timeout", spec, provenance=True)
    batch = batch.replace(observations=np.eye(3, dtype=dtype)[[0, 1, 2, 2, 1, 0]])
    host, there = (ReplayBuffer(spec, 9, n_step=9, seed=0, device=each) for each in (None, device))
    for piece in batch.chunk(2):
        host.add(piece)
        there.add(piece)
    for twin in (there, pickle.loads(pickle.dumps(there)).to()):
        assert dtypes_of(twin._contents()) == dtypes_of(host._contents())
        assert columns.equal(twin._contents(), host._contents())


def test_stacks_of_uint16_tensors_are_checked_against_their_history(device):
    spec = EnvSpec(spaces.Box(0, 60_000, (3,), np.uint16), spaces.Discrete(2))
    batch = make_trajectory_batch([6], "timeout", spec, provenance=True, frame_stack=3)
    options = {"n_step": 3, "frame_stack": 3, "seed": 0}
    host, there = (ReplayBuffer(spec, 9, device=each, **options) for each in (None, device))
    for piece in batch.chunk(2):
        fields = piece._fields()
        for name in ("observations", "last_observations", "history"):
            fields[name] = columns.map_leaves(
                lambda leaf: torch.tensor(leaf).to(device), fields[name]
            )
        host.add(piece)
        there.add(piece._trusted(spec, **fields))
    assert columns.equal(there._contents(), host._contents())


@pytest.mark.parametrize("first", [[0, 3], [3, 0], [3, -0.0], [-3, 1], [1, 3]])
def test_a_fragment_with_another_first_observation_is_a_gap(first, device):
    spec = EnvSpec(spaces.Box(-9, 9, (2,)), spaces.Discrete(2))
    batch = make_trajectory_batch([2], "timeout", spec, 1.0, provenance=True)
    before, after = batch.replace(observations=np.float32([[0, 0], [3, 0]])).chunk(1)
    buffer = ReplayBuffer(spec, 5, n_step=2, discount=1, device=device)
    buffer.add(before)
    buffer.add(after.replace(observations=np.float32([first])))
    assert (buffer.sample(50).rewards.max() == 2) == (str(first) == "[3, 0]")


def test_adding_fetches_only_digests_and_sampling_nothing():
    spec = EnvSpec(spaces.Box(-1, 1, (7,)), spaces.Box(-1, 1, (3,)))
    states = {"state": np.ones((40, 5), np.float32)}
    batch = make_trajectory_batch([10] * 4, "timeout", spec, provenance=True, agent_infos=states)
    pieces = batch.chunk(5)
    with SimulatedDevice() as counts:
        options = {"n_step": 3, "agent_infos": ["state"], "keep_prev": True}
        buffer = PrioritizedReplayBuffer(spec, 30, device=DEVICE, **options)
        for half in (pieces[::2], pieces[1::2]):
            half = on_device(half, DEVICE)
            counts.clear()
            buffer.add(half)
            assert (len(counts.waits), counts.fetched) == (1, [(2, 4)])
            assert "observations" not in vars(half)
        counts.clear()
        buffer.sample(8)
        buffer.sample_trajectories(2)
        runs = buffer.sample_sequences(4, 6)
        buffer.update_agent_infos(runs.step_ids, {"state": runs.agent_infos["state"] * 2})
        assert (counts.waits, counts.fetched) == ([], [])
        assert not any(shape[-1] in (5, 7) and len(shape) > 1 for shape in counts.uploaded)


def test_stacks_lost_endings_and_hindsight_fetch_no_whole_observation():
    pieces = goal_pieces()
    lost = make_trajectory_batch(
        [2],
        "timeout",
        GOALS,
        start_steps=1,
        frame_stack=3,
        provenance=True,
        agent_infos={"state": np.ones((2, 2))},
    ).replace(
        last_observations=columns.zeros(pieces[1].last_observations, 1),
        last_observation_known=np.array([False]),
    )
    with SimulatedDevice() as counts:
        buffer = ReplayBuffer(lost.env_spec, 13, device=DEVICE, **full_options())
        for piece in [lost, *pieces]:
            buffer.add(on_device(piece, DEVICE))
        assert all(len(shape) == 1 or shape == (2, 1) for shape in counts.fetched)
        counts.clear()
        buffer.sample(20)
        assert {shape[1:] for shape in counts.fetched} == {(2,), ()}  # goals, and the info


def test_a_host_buffer_takes_a_device_batch_and_leaves_it_there(device):
    batch = on_device(counted([1, 2, 3]), device)
    for given in (batch, TimeStepBatch.from_trajectory_batch(batch)):
        buffer = ReplayBuffer(SPEC, 5)
        buffer.add(given)
        sample = buffer.sample(20)
        assert np.array_equal(sample.observations + 1, sample.next_observations)
    assert "observations" not in vars(batch)


def test_it_goes_on_after_pickling_saving_and_moving(device, tmp_path):
    pieces = goal_pieces()
    buffer = PrioritizedReplayBuffer(pieces[0].env_spec, 13, device=device, **full_options())
    life_of(buffer, pieces[:4])
    data = pickle.dumps(buffer)
    assert b"torch" not in data
    save(buffer, tmp_path / "buffer")
    loaded = load(tmp_path / "buffer")
    loaded.hindsight = buffer.hindsight
    assert (loaded.device, pickle.loads(data).device) == (None, device)
    twins = [pickle.loads(data), pickle.loads(data).to(), loaded.to(device)]
    twins.append(pickle.loads(data).to(directory=tmp_path))
    expected = columns.fetch(tuple(life_of(buffer, pieces[4:])))
    for twin in twins:
        assert columns.equal(columns.fetch(tuple(life_of(twin, pieces[4:]))), expected)


def test_a_pickle_from_a_missing_device_loads_on_the_cpu():
    buffer = ReplayBuffer(SPEC, 5, device="cpu", seed=0)
    buffer.add(counted([1, 2, 3]))
    twin = object.__new__(ReplayBuffer)
    with pytest.warns(UserWarning, match="was in cuda:99, and is loaded into memory"):
        twin._from_state({**buffer._to_state(), "device": "cuda:99"})
    assert torch.equal(twin.sample(9).observations, buffer.sample(9).observations)


def test_too_large_a_buffer_is_refused_when_it_is_made(device):
    frames = EnvSpec(spaces.Box(0, 255, (1000, 1000, 3), np.uint8), spaces.Discrete(2))
    with pytest.raises(MemoryError, match=r"100,000,000 steps needs? .* GiB"):
        ReplayBuffer(frames, 10**8, device=device)


def test_a_bad_device_is_named(tmp_path):
    for device in ("gpu", "cuda:99", 1.5):
        with pytest.raises(ValueError, match=f"Cannot use device={device!r}"):
            ReplayBuffer(SPEC, 5, device=device)
    with pytest.raises(ValueError, match="device or directory, not both"):
        ReplayBuffer(SPEC, 5, device="cpu", directory=tmp_path)


def test_inference_mode_gradients_and_writes_to_a_sample_do_not_reach_the_store():
    batch = make_awkward_batch("dict")
    batch = batch.replace(agent_infos={"state": np.zeros((batch.n_steps, 2), np.float32)})
    buffer = ReplayBuffer(batch.env_spec, 50, agent_infos=["state"], device="cpu")
    with torch.inference_mode():
        buffer.add(on_device(batch, CPU))
    buffer.add(batch)
    states = torch.ones(len(buffer), 2, requires_grad=True)
    buffer.update_agent_infos(np.arange(len(buffer)), {"state": states})
    before = buffer._contents()["steps"], buffer._contents()["observations"]
    for sample in (buffer.sample(4), buffer.sample_sequences(4, 2)):
        assert not sample.agent_infos["state"].requires_grad
        for _, leaf in columns.leaves(vars(sample)):
            if leaf is not None:
                leaf[...] = 0
    assert columns.equal((buffer._contents()["steps"], buffer._contents()["observations"]), before)
