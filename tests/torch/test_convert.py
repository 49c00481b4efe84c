import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from hypothesis import given
from numpy.testing import assert_array_equal

from tests.policies.test_pickling import repickled
from trajkit import TimeStepBatch
from trajkit.data._columns import leaves
from trajkit.returns import gae
from trajkit.testing import make_env_spec, make_trajectory_batch
from trajkit.testing.strategies import trajectory_batches
from trajkit.torch import to_torch

FIELDS = ("observations", "next_observations", "actions", "rewards", "env_infos", "terminals")


@given(trajectory_batches())
def test_every_layout_keeps_structure_dtypes_and_values_and_shares_nothing(batch):
    steps = TimeStepBatch.from_trajectory_batch(batch)
    for source in (batch, steps, batch.to_padded(), batch.to_time_major()):
        converted = to_torch(source)
        for name in FIELDS:
            arrays, tensors = (dict(leaves(getattr(side, name))) for side in (source, converted))
            assert arrays.keys() == tensors.keys()
            for path, array in arrays.items():
                assert torch.is_tensor(tensors[path]) == (array.dtype.kind not in "UO")
                found = np.asarray(tensors[path].numpy() if array.dtype.kind not in "UO" else array)
                assert_array_equal(found, array, strict=True)
                assert array.dtype.kind in "UO" or not np.shares_memory(found, array)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_dtype_applies_to_floats_alone(dtype):
    padded = to_torch(make_trajectory_batch([2, 3]).to_padded(extra=np.ones(5)), dtype=dtype)
    assert padded.observations.dtype == padded.rewards.dtype == padded.extra.dtype == dtype
    assert (padded.actions.dtype, padded.valids.dtype) == (torch.int64, torch.bool)


def test_arrays_that_torch_cannot_view_are_converted():
    reverse, big_endian, wide = to_torch(
        (np.arange(3)[::-1], np.arange(3, dtype=">f4"), np.array([2**32 - 1], np.uint32))
    )
    assert reverse.tolist() == [2, 1, 0] and big_endian.tolist() == [0, 1, 2]
    assert (wide + 1).tolist() == [2**32]


def test_a_replay_sample_keeps_its_class_and_can_update_priorities():
    from trajkit.replay import PrioritizedReplayBuffer

    batch = make_trajectory_batch([5], env_spec=make_env_spec(action_space=Discrete(3)))
    buffer = PrioritizedReplayBuffer(batch.env_spec, 10, seed=0, env_infos=["foo"])
    buffer.add(batch)
    sample = buffer.sample(4)
    tensors = to_torch(sample, dtype=torch.float32)
    assert type(tensors) is type(sample) and tensors.discounts.dtype == torch.float32
    assert_array_equal(tensors.observations.numpy(), sample.observations)
    assert_array_equal(tensors.env_infos["foo"].numpy(), sample.env_infos["foo"])
    buffer.update_priorities(tensors.indices, tensors.rewards.abs())


def test_estimators_take_a_converted_batch():
    tensors = to_torch(make_trajectory_batch([2], "timeout", rewards=1))
    assert gae(tensors, torch.zeros(2), torch.tensor([10.0]), 0.5, 1)[1].tolist() == [4, 6]


def test_mistakes_are_explained():
    batch = make_trajectory_batch([2])
    with pytest.raises(TypeError, match="floating-point torch dtype"):
        to_torch(batch, dtype=np.float32)
    with pytest.raises(TypeError, match=r"Write dtype=torch\.float32"):
        to_torch(batch, torch.float32)
    with pytest.raises(TypeError, match="but got a list"):
        to_torch([batch])
    with pytest.raises(AttributeError, match="before to_torch"):
        to_torch(batch).to_padded()
    with pytest.raises(AttributeError, match="Cannot set"):
        to_torch(batch).rewards = None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_columns_go_to_cuda():
    batch = make_trajectory_batch([2, 3])
    padded = to_torch(batch.to_padded(), "cuda")
    assert padded.env_infos["goal"].is_cuda
    assert_array_equal(padded.rewards[padded.valids].cpu().numpy(), batch.rewards)


def test_an_extra_column_can_be_read_by_key():
    batch = make_trajectory_batch([2, 1])
    converted = to_torch(batch.to_padded(advantages=np.array([1.0, 2, 3])))
    assert converted["advantages"].tolist() == [[1, 2], [3, 0]]
    assert converted["advantages"] is converted.advantages
    with pytest.raises(KeyError, match="advantagez"):
        converted["advantagez"]
    with pytest.raises(TypeError, match="Cannot index the tensors of a TrajectoryBatch"):
        to_torch(batch)[0]
    with pytest.raises(TypeError, match="not iterable"):
        iter(converted)


def test_the_tensors_of_a_batch_can_be_pickled(tmp_path):
    tensors = to_torch(make_trajectory_batch([2, 3]), dtype=torch.float16)
    tensors.rewards.zero_()
    twin = repickled(tensors, tmp_path / "tensors")
    assert not twin.rewards.any()
    assert twin.observations.dtype == torch.float16
    assert torch.equal(twin.observations, tensors.observations)
