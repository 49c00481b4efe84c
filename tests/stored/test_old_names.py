"""The names in old pickles stay importable, and mean nothing else today."""

import inspect
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import trajkit
from tests.stored import V0_1, V0_2
from trajkit import _state
from trajkit._stored.names import MODULES, MOVED
from trajkit.performance import log_to, read_log


def unpickled(name):
    return pickle.loads("c{}\n{}\n.".format(*name.split(":")).encode())


@pytest.mark.parametrize("release", [V0_1, V0_2], ids=lambda path: path.name)
def test_public_names_are_found_in_the_files_that_defined_them(release):
    """Each line has `file:name`, as that release pickled it, and the package that exported it."""
    lines = (release / "definitions.txt").read_text(encoding="utf-8").splitlines()
    assert len(lines) > 90
    lost = []
    for name, package in map(str.split, lines):
        try:
            assert unpickled(name) is pkgutil.resolve_name(f"{package}:{name.partition(':')[2]}")
        except (ImportError, AttributeError, AssertionError):
            lost.append(name)
    assert lost == [], "Keep each in its file, or list the file in _stored/names.py"


def test_no_module_has_the_name_of_one_that_is_gone():
    root = Path(trajkit.__file__).parent
    paths = [path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py")]
    today = {".".join(path.parts).removesuffix(".__init__") for path in paths}
    assert "trajkit._state" in today
    assert today & MODULES == set()


def cases(table):
    """JAX is only among the outside libraries."""
    return [
        pytest.param(key, name, id=key, marks=[pytest.mark.outside] * ("jax." in name))
        for key, name in table.items()
    ]


@pytest.mark.parametrize(("old", "new"), cases(MOVED))
def test_what_has_moved_is_where_the_table_says(old, new):
    assert unpickled(old) is pkgutil.resolve_name(new)


@pytest.mark.parametrize(("kind", "name"), cases(_state._UNNAMED_CLASSES))
def test_an_unnamed_class_pickles_under_its_own_kind(kind, name):
    assert inspect.isclass(cls := pkgutil.resolve_name(name))
    assert not issubclass(cls, _state.Stateful) or vars(cls)["_KIND"] == kind


def test_the_upgrades_load_only_for_an_old_pickle():
    script = """
import pickle, sys
from trajkit.testing import make_trajectory_batch
from trajkit.returns import RewardScaler
pickle.loads(pickle.dumps((make_trajectory_batch(), RewardScaler(0.9))))
assert "trajkit._stored.upgrade" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_function_that_wrote_rows_in_version_0_1_still_does(tmp_path):
    from dowel import tabular

    write_row = pickle.loads(pickle.dumps(unpickled("trajkit.performance._log_to:_write_row")))
    with log_to(tmp_path, console=False):
        tabular.record("a", 1)
        write_row(step=3)
    assert read_log(tmp_path)["a"].tolist() == [1]
    with pytest.raises(TypeError, match="resume must be"), log_to(tmp_path, resume=write_row):
        pass
