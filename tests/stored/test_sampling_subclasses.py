"""Workers, factories and samplers that pickle in their own way, now and from version 0.2."""

import pickle
import sys

import cloudpickle
import pytest

from tests.sampler.parts import Constant, Counting, fragments, value
from tests.stored import V0_2
from tests.stored.names import private_names
from tests.stored.sampling_subclasses import made
from trajkit import load_checkpoint, save_checkpoint
from trajkit.sampler import LocalSampler, WorkerFactory

OLD = pickle.loads((V0_2 / "sampling_subclasses.pickle").read_bytes())


@pytest.fixture(params=["today", "version 0.2"])
def opened(request):
    def opened(name):
        if request.param == "today":
            data = cloudpickle.dumps(made()[name])
            assert private_names(data) == set()
            return pickle.loads(data)
        if "script" in name and sys.version_info[:2] != (3, 11):
            pytest.xfail("it holds bytecode of Python 3.11")
        return pickle.loads(OLD[name])

    return opened


@pytest.mark.parametrize("name", ["in a tuple", "in a dict", "a script's worker"])
def test_a_worker_goes_on_in_mid_episode(opened, name):
    worker = opened(name)
    for each in pickle.loads(cloudpickle.dumps(worker)), worker:
        batch = each.rollout()
        assert batch.lengths.tolist() == [1, 1]
        assert batch.provenance["start_step"].tolist() == [2, 0]


def test_a_script_s_factory(opened):
    assert opened("a script's factory").obtain_samples(0, 1, None).lengths.tolist() == [3]


def test_a_policy_that_holds_its_collector(opened):
    agent = opened("agent")
    agent.set_param_values(value(2))
    assert agent.collector.collect().actions.ravel().tolist() == [2, 2]


class Counted(LocalSampler):
    calls = 3

    def __getstate__(self):
        return super().__getstate__(), self.calls

    def __setstate__(self, state):
        base, self.calls = state
        super().__setstate__(base)


def test_a_checkpoint_of_a_sampler_with_its_own_pickling_is_exact(tmp_path):
    factory = WorkerFactory(seed=0, n_workers=1, **fragments(timesteps_per_call=2))
    sampler = Counted(factory, Constant(), Counting)
    sampler.obtain_samples(0, 1, None)
    sampler.calls = 4
    save_checkpoint(tmp_path / "run", sampler=sampler)
    loaded = load_checkpoint(tmp_path / "run")["sampler"]
    assert loaded.calls == 4
    assert loaded.obtain_samples(0, 1, None) == sampler.obtain_samples(0, 1, None)
