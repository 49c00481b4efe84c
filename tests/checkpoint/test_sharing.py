"""Memory that is shared: with tensors, within an env, and with a forked child."""

import os

import numpy as np
import pytest

from tests.sampler.parts import Constant, Counting, fragments
from trajkit import Collector, load_checkpoint, save_checkpoint
from trajkit.policies import RandomPolicy
from trajkit.sampler import LocalSampler, MultiprocessingSampler
from trajkit.testing import make_sampler


def test_an_array_and_a_tensor_go_on_sharing_their_memory(tmp_path):
    torch = pytest.importorskip("torch")
    array, weight = np.zeros(4), torch.nn.Parameter(torch.zeros(2))
    parts = {"tensor": torch.from_numpy(array[1:]), "values": weight.detach().numpy()}
    save_checkpoint(tmp_path / "run.ckpt", array=array, weight=weight, **parts)
    saved = load_checkpoint(tmp_path / "run.ckpt")
    saved["tensor"] += 1
    saved["values"] += 2
    assert saved["array"].tolist() == [0, 1, 1, 1] and saved["weight"].tolist() == [2, 2]


def test_a_masked_array_keeps_its_views_and_one_of_objects_is_refused(tmp_path):
    masked = np.ma.array([1.0, 2.0, 3.0], mask=[True, False, False], fill_value=7)
    save_checkpoint(tmp_path / "run.ckpt", whole=masked, part=masked[1:])
    saved = load_checkpoint(tmp_path / "run.ckpt")
    saved["part"][0], saved["part"][1] = 5, np.ma.masked
    assert saved["whole"].filled().tolist() == [7, 5, 7]

    objects = np.array(["a", 1, None], object)
    with pytest.raises(TypeError, match="views of one array of objects"):
        save_checkpoint(tmp_path / "run.ckpt", whole=objects, part=objects[1:])
    save_checkpoint(tmp_path / "run.ckpt", part=objects[1:])
    assert load_checkpoint(tmp_path / "run.ckpt")["part"].tolist() == [1, None]


def test_gradients_go_on_accumulating(tmp_path):
    torch = pytest.importorskip("torch")
    (weight := torch.nn.Parameter(torch.ones(2))).sum().backward()
    save_checkpoint(tmp_path / "run.ckpt", weight=weight)
    (loaded := load_checkpoint(tmp_path / "run.ckpt")["weight"]).sum().backward()
    assert loaded.grad.tolist() == [2, 2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_save_its_parents_workers(tmp_path):
    with make_sampler(Constant(), Counting, MultiprocessingSampler) as sampler:
        if (pid := os.fork()) == 0:
            try:
                save_checkpoint(tmp_path / "run.ckpt", sampler=sampler)
            except RuntimeError as error:
                os._exit(7 if type(error) is RuntimeError and "forked" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


class Viewing(Counting):
    def __init__(self):
        super().__init__(50)
        self.state = np.zeros(3)
        self.position = self.state[:1]

    def step(self, action):
        self.state += 1
        observation, _, *rest = super().step(action)
        return observation, self.position[0], *rest


@pytest.mark.parametrize(
    "kind", [LocalSampler, pytest.param(MultiprocessingSampler, marks=pytest.mark.slow)]
)
def test_an_envs_views_of_its_state_stay_views(kind, tmp_path):
    with make_sampler(Constant(), Viewing(), kind, **fragments(1, 2)) as sampler:
        assert sampler.obtain_samples(0, 1, None).rewards.tolist() == [1, 2]
        save_checkpoint(tmp_path / "run.ckpt", sampler=sampler)
    with load_checkpoint(tmp_path / "run.ckpt")["sampler"] as loaded:
        assert loaded.obtain_samples(0, 1, None).rewards.tolist() == [3, 4]


@pytest.mark.parametrize("as_weights", [False, True])
def test_loading_an_opponent_in_mid_run_leaves_the_generators(tmp_path, as_weights):
    torch = pytest.importorskip("torch")
    net = torch.nn.Linear(2, 2)
    save_checkpoint(tmp_path / "opponent", net=net.state_dict() if as_weights else net, elo=3.0)
    save_checkpoint(tmp_path / "run", net=net, optimizer=torch.optim.SGD(net.parameters()))

    def draw_after_loading(name):
        load_checkpoint(tmp_path / name)
        return np.random.random()

    with Collector("Pendulum-v1", RandomPolicy("Pendulum-v1"), steps=8):
        assert draw_after_loading("opponent") != draw_after_loading("opponent")
        assert draw_after_loading("run") == draw_after_loading("run")
