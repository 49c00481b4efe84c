"""With CI set, a test that cannot run fails, unless it needs a GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SKIPPED = """
import pytest

def test_gpu():
    pytest.skip("needs CUDA")

def test_package():
    pytest.importorskip("no_such_package")

@pytest.mark.skipif(True, reason="needs fork")
def test_marked():
    pass
"""


@pytest.mark.parametrize(
    ("ci", "status", "summary"),
    [("", 0, "4 skipped"), ("true", 1, "1 failed, 1 skipped, 2 errors")],
)
def test_skips(ci, status, summary, tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(SKIPPED)
    (tmp_path / "test_all.py").write_text("import pytest\npytest.importorskip('no_such_package')")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env={**os.environ, "CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status and f"\n{summary} in " in result.stdout, result.stdout


@pytest.mark.parametrize(("ci", "status"), [("", 0), ("true", 1)])
def test_suites_that_cannot_be_isolated(ci, status, tmp_path):
    """In a clone with no tool beside it for isolating them, and with a make that always passes."""
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / ".ci", clone / ".ci")
    for command in ("make", "chromium"):
        (tmp_path / command).symlink_to(shutil.which("true"))
    environment = {**os.environ, "CI": ci, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(clone / ".ci/run", env=environment, capture_output=True, text=True)
    assert result.returncode == status and result.stdout.count("which is missing") == 3
    assert result.stdout.count("FAILED: isolated_tests") == 3 * status


def test_chromium_is_installed_if_it_is_missing_and_its_tests_run(tmp_path):
    """With a make and an apt-get that only say how they were called."""
    shutil.copytree(ROOT / ".ci", tmp_path / "clone/.ci")
    for name, target in {"make": "echo", "apt-get": "echo", "bash": None, "dirname": None}.items():
        (tmp_path / name).symlink_to(shutil.which(target or name))
    result = subprocess.run(
        tmp_path / "clone/.ci/run", env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert "\ninstall -y -qq chromium\n== make test-browser\ntest-browser\n" in result.stdout
