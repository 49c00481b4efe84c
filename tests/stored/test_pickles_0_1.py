"""Pickles that version 0.1 wrote open, and go on as they did in that version."""

import pkgutil
import shutil

import pytest

from tests.sampler.conftest import local_ray  # noqa: F401
from tests.stored import V0_1
from tests.stored.uses import assert_results, flatten
from tests.stored.v0_1.pickles import paths
from tests.stored.v0_1.pickles.cases import CASES, FILES
from trajkit import TrajectoryBatch

PICKLES = V0_1 / "pickles"
SAMPLERS = ["LocalSampler", "VecSampler", "MultiprocessingSampler"]
NEWER_THAN_0_1 = ("/provenance/stream_id", "/provenance/lane_step")

# A class has the pickle of its own name, unless it is listed here.
PICKLED_AS = {
    "Sampler": "local_updated",
    "TaskSampler": "own_task_sampler",
    "TorchPolicy": "torch_recurrent",
    "ProbeEnv": "continuous_probe",
    "Worker": "own_worker",
}
NO_PICKLE = {
    "MultiAgentWorker": "In 0.1 it holds lambdas, which pickle refuses. Its samplers have pickles.",
}


def load(name):
    if "torch" in name:
        pytest.importorskip("torch")
    return paths.loads((PICKLES / f"{name}.pickle").read_bytes())


def assert_goes_on(name, value):
    _, use = CASES[name]
    results = dict(flatten(use(value)))
    results = {path: own for path, own in results.items() if not path.endswith(NEWER_THAN_0_1)}
    if name == "processes_team":  # 0.1 gave all of a team the lane of their game
        for path in [path for path in results if path.endswith("/provenance/lane")]:
            results[path][2] = [lane // 1_000_000 for lane in results[path][2]]
    assert_results(results, PICKLES / f"{name}.json")


@pytest.mark.parametrize("name", [name for name in CASES if name != "RaySampler"])
def test_it_goes_on_as_in_version_0_1(name, tmp_path, monkeypatch):
    if name in FILES:
        shutil.copy(PICKLES / FILES[name], tmp_path)
        monkeypatch.chdir(tmp_path)
    assert_goes_on(name, load(name))


@pytest.mark.ray
@pytest.mark.usefixtures("local_ray")
def test_a_ray_sampler_goes_on_as_in_version_0_1():
    assert_goes_on("RaySampler", load("RaySampler"))


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_and_a_batch_pickled_by_version_0_1_open(name):
    """Each had walked down a GridWorldEnv: three steps, into a hole."""
    sampler, batch = load(name)
    assert isinstance(batch, TrajectoryBatch)
    assert batch.next_observations.tolist() == [4, 8, 12]
    with sampler:
        assert sampler.total_env_steps == 3
        assert sampler.obtain_samples(1, 1, None) == batch


def test_every_pickle_is_tested():
    assert {path.stem for path in PICKLES.glob("*.pickle")} == {*CASES, *SAMPLERS}


def test_every_public_class_of_0_1_has_a_pickle_or_a_reason():
    pytest.importorskip("torch")
    lines = (V0_1 / "public_api.txt").read_text(encoding="utf-8").splitlines()
    names = [line.partition("(")[0] for line in lines]
    named = [pkgutil.resolve_name(name) for name in names if name.split(".")[-1][0].isupper()]
    classes = {each.__name__ for each in named if isinstance(each, type)}
    pickled = {path.stem for path in PICKLES.glob("*.pickle")}
    missing = {name for name in classes if PICKLED_AS.get(name, name) not in pickled}
    assert missing == set(NO_PICKLE)
