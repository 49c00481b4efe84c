"""Tensors on their way to a worker."""

import pickle

import pytest

from tests.live.parts import Reporting
from tests.sampler.parts import Counting
from trajkit import load_checkpoint
from trajkit._live import Pickled, dumps_apart
from trajkit.sampler import MultiprocessingSampler

torch = pytest.importorskip("torch")
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_CUDA)]


@pytest.fixture
def sent(make_sampler, tmp_path):
    sampler, path = make_sampler(Reporting(), Counting, MultiprocessingSampler), tmp_path / "got"

    def send(value):
        sampler.obtain_samples(0, 1, (path, value))
        return load_checkpoint(path)["value"]

    return send


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_arrive_as_they_were_but_on_the_cpu(device, sent):
    def grid():
        return torch.arange(12.0, device=device).reshape(3, 4)

    tensors = [
        grid(),
        grid().T,
        grid()[1, 2],
        grid()[:0],
        grid() > 3,
        grid().bfloat16()[1:],
        grid().to_sparse(),
        (grid() * 1j).conj(),
        grid().requires_grad_(),
        torch.nn.Parameter(grid()),
        torch.nn.Parameter(grid(), requires_grad=False),
    ]
    for copy, tensor in zip(sent(tensors), tensors, strict=True):
        assert (type(copy), copy.requires_grad) == (type(tensor), tensor.requires_grad)
        torch.testing.assert_close(copy, tensor.cpu(), rtol=0, atol=0)
    assert sent(grid().T).stride() == (1, 4)
    assert sent(torch.device(device)) == torch.device("cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_share_memory_still_do(device, dtype):
    flat = torch.zeros(20_000, device=device, dtype=dtype)
    weight = torch.nn.Parameter(flat[2:8].view(2, 3).T)
    data, buffers = dumps_apart((weight, flat))
    assert len(buffers) == 1
    weight, copy = pickle.loads(data, buffers=buffers)
    copy[:10] = torch.arange(10)
    assert weight.is_cpu and weight.tolist() == [[2, 5], [3, 6], [4, 7]]
    assert not flat.any()


def test_a_lone_view_leaves_the_rest_of_its_storage_behind():
    population = torch.zeros(1000, 100)
    assert len(Pickled(population[3], "policy").data) < 1000
