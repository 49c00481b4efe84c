"""What was released keeps working. A line of `public_api.txt` may gain options, never lose any."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stored import V0_1

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def reference():
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    return runpy.run_path(str(HERE.parent / "docs" / "make_api.py"))


def test_the_public_names_and_signatures_are_the_pinned_ones(reference):
    pinned = (HERE / "public_api.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(reference["surface"]()) == pinned, "If meant: python docs/make_api.py --pin"


def test_the_reference_page_is_current(reference):
    is_current = reference["PAGE"].read_text(encoding="utf-8") == reference["page"]()
    assert is_current, "Run: python docs/make_api.py"


def test_importing_loads_nothing_heavy():
    script = """
import sys, trajkit
heavy = {"akro", "dowel", "gym", "gymnasium", "matplotlib", "numba", "ray", "scipy", "torch"}
heavy |= {"bs4", "jinja2", "joblib", "PIL", "portalocker"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
import trajkit.sampler, trajkit.evaluation, trajkit.io, trajkit.replay, trajkit.returns
assert heavy & set(sys.modules) == {"gymnasium"}, heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_logging_loads_no_torch_and_leaves_it_importable(tmp_path):
    pytest.importorskip("torch")
    script = """
import sys, trajkit.performance
with trajkit.performance.log_to("run") as write_row:
    write_row(Loss=1.0)
assert "torch" not in sys.modules
import torch
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_every_call_that_version_0_1_took_is_still_taken():
    """Its parameters keep their order and defaults, and new ones have defaults."""

    def read(path):
        lines = path.read_text(encoding="utf-8").splitlines()
        parts = [line.partition("(") for line in lines]
        return {name: rest.removesuffix(")").split(", ") if rest else [] for name, _, rest in parts}

    current = read(HERE / "public_api.txt")
    for name, old in read(V0_1 / "public_api.txt").items():
        old, new = [each for each in old if each], [each for each in current[name] if each]
        assert [each for each in new if each in old] == old, name
        by_position = old[: old.index("*")] if "*" in old else [p for p in old if p[:2] != "**"]
        assert new[: len(by_position)] == by_position, name
        assert all("=" in each or each[0] == "*" for each in new if each not in old), name


def test_every_argument_of_version_0_1_s_commands_is_still_taken(reference):
    """Each keeps its default and its choices, and a new one is not required."""
    old = set((V0_1 / "commands.txt").read_text(encoding="utf-8").splitlines())
    current, old_commands = set(reference["commands"]()), {line.split()[1] for line in old}
    assert old_commands == {"rollout", "plot", "inspect", "check"}
    assert old - current == set()
    newly_required = {line.split()[1] for line in current - old if line.endswith("required")}
    assert not newly_required & old_commands
