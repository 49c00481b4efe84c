"""What is stored today names nothing private, and goes on as the object would have."""

import copy
import enum
import functools
import inspect
import pickle
import pkgutil
import re
import typing
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from tests.sampler.conftest import local_ray  # noqa: F401
from tests.stored import uses
from tests.stored.later import LATER
from tests.stored.names import RESTORE_FUNCTIONS, names_in, private_names
from tests.stored.test_pickles_0_1 import PICKLED_AS
from tests.stored.test_pickles_0_2 import NEEDS
from tests.stored.uses import flatten
from tests.stored.v0_1.pickles import cases as first
from tests.stored.v0_2.pickles import cases as second
from tests.stored_0_2 import parts
from trajkit import Collector, load, load_checkpoint, save, save_checkpoint
from trajkit._state import _UNNAMED_CLASSES, KEY, VERSION, Stateful, is_ours, restore
from trajkit.data import _columns as columns
from trajkit.data._continuity import Chains
from trajkit.replay import Hindsight, PrioritizedReplayBuffer, ReplayBuffer
from trajkit.returns import RewardScaler
from trajkit.sampler import LocalSampler, MultiprocessingSampler, VecSampler
from trajkit.spaces import to_akro
from trajkit.testing import make_awkward_batch

# What public functions hand out, and the tables of the two releases lack.


def agents():
    return second.collect(second.used_collector(first.parts.Game, first.per_agent(), 4))


def saved_agents():
    save(agents(), "agents.traj")
    return load("agents.traj")


def read_only(mapping):
    with pytest.raises(TypeError, match="read-only"):
        mapping["key"] = 1
    return mapping


def findings():
    batch = first.fragments()
    found = batch.replace(actions=np.full_like(batch.actions, np.nan)).check()
    assert found
    return found


def shuffle(minibatches):
    torch.manual_seed(0)
    return list(minibatches)


def with_lambdas():
    hindsight = Hindsight(lambda achieved, desired, _: parts.closeness(achieved, desired, {}))
    spec = second.spec_of(parts.Reach)
    buffer = PrioritizedReplayBuffer(spec, 16, seed=0, beta=lambda _: 0.5, hindsight=hindsight)
    return second.fed("add", buffer, parts.Reach, second.RandomPolicy(first.SPEC))


def seeded_space():
    (space := to_akro(first.akro_space())).seed(0)
    return space


def with_derived_columns():
    batch = first.fragments(1)
    for name in dir(batch):
        if name != "returns":  # it has fragments
            getattr(batch, name)
    return batch


def distributions():
    ones = torch.ones(3, 2)
    return [
        first.torch_policy("logits", first.spaces.Discrete(2)).distribution({"logits": ones}),
        first.torch_policy("mean").distribution({"mean": ones, "log_std": ones}),
    ]


HANDED_OUT = {
    "distributions": (distributions, lambda both: [each.entropy() for each in both]),
    "agents": (agents, read_only),
    "saved_agents": (saved_agents, read_only),
    "infos": (lambda: first.fragments().env_infos, read_only),
    "nested_columns": (functools.partial(make_awkward_batch, "dict"), uses.itself),
    "derived_columns": (with_derived_columns, uses.itself),
    "findings": (findings, lambda found: [str(each) for each in found]),
    "minibatches": (lambda: first.dataset()[0].torch_minibatches(3), shuffle),
    "windows": (lambda: LATER["Episodes"][0]().windows(1, 2), lambda each: each[:]),
    "lambdas": (with_lambdas, uses.add_and_sample),
    "seeded_space": (seeded_space, lambda space: space.sample()),
    "directory": (
        lambda: first.fed("add", ReplayBuffer, first.SPEC, 12, seed=0, directory="."),
        uses.add_and_sample,
    ),
}
CASES = {**first.CASES, **second.CASES, **HANDED_OUT, **LATER}
# For each kind of object that has no public name, a case that holds one.
HOLDERS = {
    "read-only dict": "agents",
    "padded batch": "padded",
    "finding": "findings",
    **{kind: "akro_spaces" for kind in _UNNAMED_CLASSES if kind.startswith("akro")},
    "torch minibatches": "minibatches",
    "windows": "windows",
    "categorical": "distributions",
    "gaussian": "distributions",
    "tensor batch": "torch_tensors",
    "bound env": "rescaled_env",
    "bound vector env": "rescaled_vector_env",
    "bound other env": "rescaled_duck_env",
    "future": "processes.ckpt",
}
HELD_ELSEWHERE = {
    "policy changes": "the checkpoints in tests/sampler/test_present_policy.py",
    "subclass's setstate": "test_subclasses.py",
    "deferred constructor": "the test of an env that is made by its id",
    "jax env": "test_new_states.py",
    "jax params": "the checkpoint in tests/outside/test_compiled.py",
    **dict.fromkeys(
        ["jax categorical", "jax gaussian", "jax batch"], "tests/outside/test_to_jax.py"
    ),
    "unity game": "test_new_states.py",
}
WAYS = {"pickle": pickle.dumps, "cloudpickle": cloudpickle.dumps}


def marked(name):
    if name == "RaySampler":
        return pytest.param(name, marks=pytest.mark.ray)
    is_slow = re.search("processes|Multiprocessing|Central|Jax|Chat|Transformers", name)
    return pytest.param(name, marks=[pytest.mark.slow] * bool(is_slow))


@functools.cache
def is_inherited(cls, name):
    """Whether the attribute belongs to a base from another library, such as gymnasium.Env."""
    bases = [base for base in cls.__mro__[:-1] if not is_ours(base)]
    return any(re.search(rf"\b{name}\b", inspect.getsource(base)) for base in bases)


@pytest.fixture
def strays(monkeypatch):
    """The attributes of trajkit's objects that were pickled beside their state, and not in it."""
    found, get_state = set(), Stateful.__getstate__

    def watch(self):
        stored, cls = get_state(self), type(self)
        if is_ours(cls):
            names = stored.keys() - {
                KEY,
                "_trajkit_source",
            }  # which samplers put on any env with tasks
            found.update(f"{cls.__name__}.{name}" for name in names if not is_inherited(cls, name))
        return stored

    monkeypatch.setattr(Stateful, "__getstate__", watch)
    return found


@pytest.mark.parametrize("name", list(map(marked, CASES)))
def test_it_is_stored_as_data_and_goes_on(name, tmp_path, monkeypatch, request, strays):
    if name == "RaySampler":
        request.getfixturevalue("local_ray")
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    (folder := tmp_path / "run").mkdir()
    monkeypatch.chdir(folder)
    make, use = CASES[name]
    value, path = make(), tmp_path / "checkpoint"
    pickles = {} if name.endswith(".ckpt") else {way: dumps(value) for way, dumps in WAYS.items()}
    save_checkpoint(path, exact=True, value=value)
    files = {
        each: each.read_bytes() for each in folder.rglob("*") if each.suffix in (".csv", ".traj")
    }

    def rewound(opened):
        """Using an object may have added to its file."""
        for each, content in files.items():
            each.write_bytes(content)
        return opened

    if name == "RowWriter.pickle":
        value = copy.copy(value)  # the original would follow the log
    unbroken = dict(flatten(use(value)))
    for way, data in {**pickles, "checkpoint": path.read_bytes()}.items():
        assert names_in(data) or name == "own_task_sampler", way  # which is a class of the user's
        assert private_names(data) == set(), way
        assert all(kind.encode() in data for kind in HOLDERS if HOLDERS[kind] == name), way
    assert strays == set(), "Name each in its class's _STORED or _NOT_STORED"

    assert repr(dict(flatten(use(rewound(load_checkpoint(path)["value"]))))) == repr(unbroken)


@pytest.mark.slow
def test_an_env_that_a_process_made_by_its_id(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        "Walk-v0", first.parts.Walk, disable_env_checker=True
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    make = functools.partial(gymnasium.make, spec.id)
    with second.used_sampler(MultiprocessingSampler, env=make) as sampler:
        save_checkpoint(path := tmp_path / "checkpoint", exact=True, sampler=sampler)
    assert b"deferred constructor" in path.read_bytes()
    assert private_names(path.read_bytes()) == set()


def test_each_kind_of_object_has_a_case():
    assert HOLDERS.keys() | HELD_ELSEWHERE.keys() == _UNNAMED_CLASSES.keys()
    assert set(HOLDERS.values()) <= CASES.keys()


def public_classes():
    lines = (Path(__file__).parents[1] / "public_api.txt").read_text(encoding="utf-8").splitlines()
    names = [line.partition("(")[0] for line in lines]
    names = [name for name in names if " " not in name and name.split(".")[-1][0].isupper()]
    # In Python 3.10, an alias such as Mapping[K, V] counts as a type.
    values = [each for each in map(pkgutil.resolve_name, names) if not typing.get_origin(each)]
    return {each.__name__: each for each in values if isinstance(each, type)}


CLASSES = public_classes()
CASE_OF = {**PICKLED_AS, "LocalSampler": "local_updated", "VecSampler": "vec_two_policies"}


@pytest.mark.parametrize("name", CLASSES)
def test_a_public_class_has_a_case_a_public_name_and_a_state(name):
    assert {CASE_OF.get(name, name), f"{name}.pickle"} & CASES.keys()
    assert private_names(pickle.dumps(CLASSES[name])) == set()
    # Python pickles the others by their fields, which are public.
    assert issubclass(CLASSES[name], Stateful | tuple | enum.Enum | Exception)


@pytest.mark.parametrize("name", [name for name in CLASSES if issubclass(CLASSES[name], Stateful)])
def test_a_state_of_a_newer_version_is_refused(name):
    cls = type(name, (CLASSES[name],), {"__del__": lambda self: None})
    cls.__abstractmethods__ = frozenset()
    with pytest.raises(pickle.UnpicklingError, match=f"{name} has a state of version 2.*Upgrade"):
        object.__new__(cls).__setstate__({KEY: (VERSION + 1, {})})


def test_a_pickle_from_a_newer_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trajkit._state.VERSION", VERSION + 1)
        data = pickle.dumps(RewardScaler(0.9))
    with pytest.raises(pickle.UnpicklingError, match=r"reads up to version 1\. Upgrade trajkit"):
        pickle.loads(data)
    with pytest.raises(pickle.UnpicklingError, match=r"cannot open a 'hologram'\. Upgrade trajkit"):
        restore("hologram")


def test_there_are_few_restore_functions():
    assert len(RESTORE_FUNCTIONS) <= 4
    assert all(map(inspect.isfunction, map(pkgutil.resolve_name, RESTORE_FUNCTIONS)))


@pytest.mark.parametrize("name", ["TimeStep", "TimeStepBatch", "Aggregate", "SequenceSample"])
def test_the_hints_of_a_record_resolve_under_its_public_name(name):
    assert typing.get_type_hints(CLASSES[name]).keys() >= CLASSES[name].__annotations__.keys()


# The checks above can fail.

PRIVATE = {
    "trajkit.data._columns:take": columns.take,
    "trajkit.data._continuity:Chains": Chains,
    "trajkit.returns._scaler:RewardScaler._check_shape": RewardScaler._check_shape,
    "the method _check_shape": RewardScaler(0.9)._check_shape,
    "trajkit.data._columns": "trajkit.data._columns",
}


@pytest.mark.parametrize("name", PRIVATE)
def test_a_private_name_is_found_however_deep(name, tmp_path):
    data = pickle.dumps(["padding", Collector, LocalSampler, VecSampler, PRIVATE[name]])
    large = np.frombuffer(bytes(100_000) + data, np.uint8)
    save_checkpoint(tmp_path / "checkpoint", apart=large)
    nested = pickle.dumps({"inner": pickle.dumps(bytearray(data), 5)})
    for outer in (data, nested, (tmp_path / "checkpoint").read_bytes()):
        assert private_names(outer) == {name}


def test_a_name_that_its_package_does_not_export_is_private():
    assert private_names(b"\x80\x02ctrajkit.spaces\nkind_of\n.") == {"trajkit.spaces:kind_of"}
    assert private_names(b"\x80\x02ctrajkit.spaces\nto_akro\n.") == set()


def test_an_attribute_outside_the_state_is_found(strays):
    scaler = RewardScaler(0.9)
    scaler._forgotten = 1
    pickle.dumps(scaler)
    assert strays == {"RewardScaler._forgotten"}
