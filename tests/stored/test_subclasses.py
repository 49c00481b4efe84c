"""Users' subclasses pickle as those of a plain class do, and their old pickles open."""

import copy
import dataclasses
import functools
import pickle
import subprocess
import sys

import cloudpickle
import pytest
from gymnasium.utils import EzPickle

from tests.stored import V0_2, subclasses
from tests.stored.archives import assert_described, describe
from tests.stored.names import private_names
from tests.stored.subclasses import AFRESH, GO_ON
from tests.stored.v0_1.pickles import cases
from trajkit import EnvSpec, TrajectoryBatch, load_checkpoint, save_checkpoint
from trajkit.replay import Hindsight
from trajkit.returns import RewardScaler
from trajkit.testing.probes import MemoryProbe

OLD = pickle.loads((V0_2 / "subclasses.pickle").read_bytes())
WAYS = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "protocol 0": lambda value: pickle.loads(pickle.dumps(value, 0)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


def name_of(cls):
    return cls.__name__


def assert_whole(twin, original):
    """`guard` is the only attribute that any of them leaves out, and most make a new one."""
    assert type(twin) is type(original)
    assert twin.label == "mine"
    assert not hasattr(twin, "never_set")
    lacking = {"guard"} if type(twin) is subclasses.OnlyGets else set()
    assert vars(twin).keys() == vars(original).keys() - lacking


@pytest.mark.parametrize("way", [*WAYS, "version 0.2"])
@pytest.mark.parametrize("cls", GO_ON, ids=name_of)
def test_it_goes_on_as_the_original_does(cls, way):
    make, use = GO_ON[cls]
    original, batch = make()
    pair = (WAYS[way](original), batch) if way in WAYS else pickle.loads(OLD[cls.__name__])
    assert_whole(pair[0], original)
    tolerance = 0 if way in WAYS else 1e-6  # 0.2 summed the first batch, on another machine
    assert_described(use(pair), describe(use((original, batch))), tolerance)


@pytest.mark.parametrize("way", [*WAYS, "version 0.2"])
@pytest.mark.parametrize("cls", AFRESH, ids=name_of)
def test_one_that_leaves_out_its_base_s_state_is_left_to_itself(cls, way):
    original = AFRESH[cls]()
    twin = WAYS[way](original) if way in WAYS else pickle.loads(OLD[cls.__name__])
    assert_whole(twin, original)
    if isinstance(twin, subclasses.Locked):
        assert twin._discount == 0.5


@pytest.mark.parametrize("cls", GO_ON, ids=name_of)
def test_its_pickle_names_nothing_private(cls):
    assert private_names(pickle.dumps(GO_ON[cls][0]())) == set()


def test_one_that_drops_an_attribute_of_its_base_keeps_the_others():
    class Forgetful(RewardScaler):
        def __getstate__(self):
            return {**vars(self), "_open": {}}

    original, _ = cases.fed("update", Forgetful, 0.9)
    twin = copy.deepcopy(original)
    assert original._open and not twin._open
    assert (twin.count, twin.std) == (original.count, original.std)


def test_a_class_that_goes_by_value_keeps_its_methods():
    class Local(RewardScaler):
        def __setstate__(self, state):
            vars(self).update(state, label="opened")

    data = cloudpickle.dumps(cases.fed("update", Local, 0.9)[0])
    assert private_names(data) == set()
    script = "import pickle, sys; s = pickle.load(sys.stdin.buffer); print(s.label, s.count)"
    printed = subprocess.check_output([sys.executable, "-c", script], input=data)
    assert printed.split() == [b"opened", b"8"]


class EzFirst(EzPickle, MemoryProbe):
    def __init__(self):
        MemoryProbe.__init__(self)
        EzPickle.__init__(self)


class EzLast(MemoryProbe, EzPickle):
    __init__ = EzFirst.__init__


@pytest.mark.parametrize("cls", [EzFirst, EzLast], ids=name_of)
def test_a_checkpoint_has_the_state_of_an_env_that_pickles_as_its_arguments(cls, tmp_path):
    env = cls()
    env.reset(seed=0)
    env.step(1)
    save_checkpoint(tmp_path / "run", exact=True, env=env)
    assert load_checkpoint(tmp_path / "run")["env"]._state == env._state != 0
    assert pickle.loads(pickle.dumps(env))._state == 0


class Spec(EnvSpec):
    pass


class Batch(TrajectoryBatch):
    @functools.cached_property
    def total(self):
        return self.rewards.sum()


@dataclasses.dataclass(frozen=True)
class Shaped(Hindsight):
    bonus: object = None


@pytest.mark.parametrize("way", WAYS)
def test_subclasses_of_the_records(way):
    spec = Spec(cases.SPEC.observation_space, cases.SPEC.action_space, 9)
    spec.label = "mine"
    batch = Batch._trusted(spec, **cases.fragments()._fields())
    assert batch.total
    twin = WAYS[way](batch)
    assert (type(twin), type(twin.env_spec), twin.env_spec.label) == (Batch, Spec, "mine")
    assert (twin, twin.total) == (batch, batch.total)
    assert not twin.rewards.flags.writeable

    hindsight = WAYS[way](Shaped(lambda *_: 1, lambda: 2, probability=0.5))
    assert (hindsight.compute_reward(), hindsight.probability) == (1, 0.5)
    assert hindsight.bonus() == 2
