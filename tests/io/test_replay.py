import dataclasses
import pickle

import numpy as np
import pytest

from tests.io.helpers import assert_identical, containers, join_file, split_file
from tests.replay.builders import GOALS, goal_episodes, near
from trajkit import load, save
from trajkit.data import _columns as columns
from trajkit.io import FormatError
from trajkit.policies import LinearSchedule
from trajkit.replay import Hindsight, PrioritizedReplayBuffer, ReplayBuffer
from trajkit.testing import make_trajectory_batch


def carry_on(buffer, batches):
    """What a learner would see."""
    seen = []
    for batch in batches:
        buffer.update_batch_priorities(np.arange(1.0, 9))
        buffer.add(batch)
        seen.append(dataclasses.asdict(buffer.sample(8)))
    return seen


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ReplayBuffer, {}),
        (PrioritizedReplayBuffer, {"alpha": 0.9, "beta": 0.7}),
        (PrioritizedReplayBuffer, {"beta": LinearSchedule(0.2, 1, 40), "keep_prev": True}),
    ],
)
def test_a_loaded_buffer_goes_on_exactly_where_it_was(kind, options, mmap, path):
    pieces = make_trajectory_batch([7, 9, 14], provenance=True, frame_stack=2).chunk(4).split()
    options = {"n_step": 3, "frame_stack": 2, "env_infos": ["goal"], "seed": 5, **options}
    buffer = kind(pieces[0].env_spec, 11, **options)
    buffer.add(pieces[0])
    buffer.sample(8)
    carry_on(buffer, pieces[1:4])  # past the wrap-around, and into an episode

    save(buffer, path)
    loaded = load(path, mmap)
    path.write_bytes(b"")  # it must not need the file
    assert (type(loaded), loaded.env_spec, len(loaded)) == (kind, buffer.env_spec, 11)
    assert_identical(carry_on(loaded, pieces[4:]), carry_on(buffer, pieces[4:]))


def test_empty_and_awkward_buffers_round_trip(any_trajectory_batch, path):
    batch = any_trajectory_batch
    keys = [key for key in batch.env_infos if not key.startswith("_")]
    buffer = PrioritizedReplayBuffer(batch.env_spec, 50, env_infos=keys)
    for _ in range(2):
        save(buffer, path)
        assert columns.equal(load(path)._contents(), buffer._contents())
        buffer.add(batch)


def test_a_schedule_that_is_code_is_refused(env_spec, path):
    buffer = PrioritizedReplayBuffer(env_spec, 5, beta=lambda steps: 0.5)
    with pytest.raises(ValueError, match=r"Cannot store beta.*Set buffer\.beta"):
        save(buffer, path)
    buffer.beta = 0.5
    save(buffer, path)
    assert load(path).beta == 0.5


def test_a_newer_buffer_says_to_upgrade(env_spec, path):
    save(ReplayBuffer(env_spec, 5), path)
    records = split_file(path.read_bytes())
    next(node for node in containers(records[0][0]) if node == ["version", 1])[1] = 3
    path.write_bytes(join_file(records))
    with pytest.raises(FormatError, match=r"has a newer format.*Upgrade"):
        load(path)


def test_a_subclass_is_saved_as_its_base_unless_it_has_attributes(env_spec, path):
    class Own(PrioritizedReplayBuffer):
        pass

    buffer = Own(env_spec, 5)
    save(buffer, path)
    buffer.visits = 3
    with pytest.raises(ValueError, match=r"Own's own attributes, \['visits'\].*save_checkpoint"):
        save(buffer, path)
    assert type(load(path)) is PrioritizedReplayBuffer


@pytest.mark.parametrize("hindsight", [Hindsight(near), None])
def test_a_buffer_that_had_hindsight_samples_only_once_that_is_set(hindsight, path):
    buffer = ReplayBuffer(GOALS, 9, hindsight=Hindsight(near), seed=0)
    buffer.add(goal_episodes([4, 5]))
    save(buffer, path)
    save(load(path), path)
    loaded = pickle.loads(pickle.dumps(load(path)))
    with pytest.raises(ValueError, match=r"had a Hindsight.*Set buffer\.hindsight"):
        loaded.sample(9)
    loaded.hindsight = buffer.hindsight = hindsight
    assert loaded.sample(9).rewards.tolist() == buffer.sample(9).rewards.tolist()


def test_a_buffer_loads_on_a_device_or_into_a_directory(path, tmp_path):
    pytest.importorskip("torch")
    batch = make_trajectory_batch([7, 9], provenance=True)
    buffer = PrioritizedReplayBuffer(batch.env_spec, 11, n_step=3, seed=0)
    buffer.add(batch)
    save(buffer, path)
    on_device, in_files = load(path, device="cpu"), load(path, directory=tmp_path)
    assert (str(on_device.device), in_files.directory) == ("cpu", str(tmp_path))
    expected = vars(buffer.sample(9))
    for loaded in (on_device, in_files):
        assert columns.equal(columns.fetch(vars(loaded.sample(9))), expected)
    with pytest.raises(ValueError, match=r"^Cannot use device='gpu'"):
        load(path, device="gpu")
    save(batch, path)
    with pytest.raises(ValueError, match=r"are for replay buffers, but .* holds a TrajectoryBatch"):
        load(path, device="cpu")
