"""What was released keeps working. A line of `public_api.txt` may gain options, never lose any."""

import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from trajkit import TrajectoryBatch

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def reference():
    pytest.importorskip("torch")
    return runpy.run_path(str(HERE.parent / "docs" / "make_api.py"))


def test_the_public_names_and_signatures_are_the_pinned_ones(reference):
    pinned = (HERE / "public_api.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(reference["surface"]()) == pinned


def test_the_reference_page_is_current(reference):
    is_current = reference["PAGE"].read_text(encoding="utf-8") == reference["page"]()
    assert is_current, "Run: python docs/make_api.py"


def test_importing_loads_nothing_heavy():
    script = """
import sys, trajkit
heavy = {"akro", "dowel", "gym", "gymnasium", "matplotlib", "numba", "ray", "scipy", "torch"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
import trajkit.sampler, trajkit.evaluation, trajkit.io, trajkit.replay, trajkit.returns
assert heavy & set(sys.modules) == {"gymnasium"}, heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["LocalSampler", "VecSampler", "MultiprocessingSampler"])
def test_a_sampler_and_a_batch_pickled_by_version_0_1_open(name):
    """Each had walked down a GridWorldEnv: three steps, into a hole."""
    sampler, batch = pickle.loads((HERE / "pickles_0_1" / f"{name}.pickle").read_bytes())
    assert isinstance(batch, TrajectoryBatch)
    assert batch.next_observations.tolist() == [4, 8, 12]
    with sampler:
        assert sampler.total_env_steps == 3
        assert sampler.obtain_samples(1, 1, None) == batch
