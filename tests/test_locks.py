"""The locks fit pyproject.toml. pip would install a package that they leave out, at any version."""

import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
EXTRAS = {
    "dev": ["dev", "bench", "trackers"],
    "outside": ["outside"],
    "recent": ["recent"],
    "lerobot": ["with-lerobot"],
    "text": ["with-text"],
    "oldest": ["oldest"],
}


def applying(lines, python):
    environment = {"python_version": python, "python_full_version": f"{python}.0"}
    requirements = map(Requirement, lines)
    return [each for each in requirements if not each.marker or each.marker.evaluate(environment)]


def expanded(lines, python):
    """With what trajkit's own extras stand for in their place."""
    for requirement in applying(lines, python):
        if requirement.name != "trajkit":
            yield requirement
            continue
        for extra in requirement.extras:
            yield from expanded(PYPROJECT["project"]["optional-dependencies"][extra], python)


def unmet(lines, lock, python):
    pinned = [line for line in lock.splitlines() if line and not line.startswith("#")]
    versions = {pin.name: next(iter(pin.specifier)).version for pin in applying(pinned, python)}
    return {
        str(requirement)
        for requirement in expanded(lines, python)
        if (version := versions.get(canonicalize_name(requirement.name))) is None
        or not requirement.specifier.contains(version, prereleases=True)
    }


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
@pytest.mark.parametrize("name", EXTRAS)
def test_a_lock_meets_each_requirement(name, python):
    lines = [
        *PYPROJECT["build-system"]["requires"],
        *PYPROJECT["dependency-groups"]["install"],
        *PYPROJECT["project"]["dependencies"],
        *(f"trajkit[{extra}]" for extra in EXTRAS[name]),
    ]
    missing = unmet(lines, (ROOT / f"locks/{name}.txt").read_text(encoding="utf-8"), python)
    assert not missing, f"locks/{name}.txt does not meet {sorted(missing)}. Run: make lock UPGRADE="


def test_each_dependency_has_a_minimum_and_is_tested_at_it():
    """torch is not in the lock: the Makefile reads its minimum from pyproject.toml."""
    extras = PYPROJECT["project"]["optional-dependencies"]
    for_users = extras.keys() - {"torch"}.union(*EXTRAS.values())
    lines = [*PYPROJECT["project"]["dependencies"], f"trajkit[{','.join(for_users)}]"]
    minimums = []
    for requirement in expanded(lines, "3.11"):
        assert ">=" in str(requirement.specifier), f"{requirement} has no minimum"
        minimums.append(f"{requirement.name}{requirement.specifier}".replace(">=", "=="))
    assert not unmet(minimums, (ROOT / "locks/oldest.txt").read_text(encoding="utf-8"), "3.11")


def test_a_missing_or_unfit_pin_is_found():
    lock = "# made by\na-b==1.0\nc==1.0\nd==1.0 ; python_full_version < '3.11'\n"
    lines = ["A_b>=1", "c>=2", "d", "e; python_version < '3.11'", "trajkit[hdf5]"]
    assert unmet(lines, lock, "3.11") == {"c>=2", "d", "h5py>=3.11"}
