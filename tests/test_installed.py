"""trajkit as users get it: from a wheel and from a git URL, with only what it declares.

All run in one new environment outside the checkout, first without torch and then with it. The
wheel is built from the sdist. The git URL gives the last commit, not the working tree.
"""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import trajkit
from tests.test_docs import FENCE

pytestmark = [pytest.mark.installed, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[1]
COMMANDS = "rollout", "plot", "inspect", "view", "convert", "check"
# Nothing may lead back to the checkout. Modules are compiled when they are first imported.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))
} | {"PIP_COMPILE": "false"}

PREAMBLE = """
import functools, trajkit
play = functools.partial(trajkit.evaluate, lambda rows: [0] * len(rows), "CartPole-v1", 1, seed=0)
"""
NEEDS_EXTRA = {
    "torch": "import trajkit.torch",
    "ray": "play(sampler_class=trajkit.sampler.RaySampler)",
    "jax": "trajkit.envs.from_gymnax(None, None, 2)",
    "minari": "trajkit.io.from_minari('some-v0')",
    "hdf5": "trajkit.io.from_arrays('data.hdf5', layout='d4rl')",
    "video": "play(video='a.gif')",
    "pandas": "play().to_dataframe()",
    "testing": "import trajkit.testing.strategies",
}


def run(*command, cwd, status=0):
    """What the command printed."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == status, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", directory, ROOT, cwd=directory)
    return directory / f"trajkit-{trajkit.__version__}-py3-none-any.whl"


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    directory = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", directory, cwd=directory)
    return directory


def pip(venv, *arguments):
    return run(venv / "bin/pip", *arguments, cwd=venv)


def install(venv, wheel, source, extras=""):
    pip(venv, "uninstall", "--yes", "trajkit")
    clone = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips need a host
    url = wheel.as_uri() if source == "wheel" else clone
    pip(venv, "install", f"trajkit{extras} @ {url}")
    where = run(venv / "bin/python", "-c", "import trajkit; print(trajkit.__file__)", cwd=venv)
    assert Path(where.strip()).is_relative_to(venv)


def run_readme(venv, directory, status=0):
    fences = FENCE.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    code = "".join(body for _, _, label, body in fences if label == "python")
    (directory / "example.py").write_text(code, encoding="utf-8")
    return run(venv / "bin/python", "example.py", cwd=directory, status=status)


def assert_commands_run(venv, directory):
    def command(line):
        return run(venv / "bin/trajkit", *line.split(), cwd=directory)

    assert command("--version") == f"trajkit {trajkit.__version__}\n"
    usage = command("--help")
    assert re.findall(r"(?m)^    (\w+) ", usage) == list(COMMANDS)
    assert run(venv / "bin/python", "-m", "trajkit", "--help", cwd=directory) == usage

    played = command("rollout CartPole-v1 --workers 2 --csv log.csv --save played.traj")
    assert re.search(r"NumTrajs +10\n", played)
    assert re.search(r"trajectories\W+10 ", command("inspect played.traj"))
    command("view played.traj")
    assert "10 episodes" in (directory / "played.html").read_text(encoding="utf-8")
    command("plot log.csv -o curve.png")
    assert (directory / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert "fail" not in command("check CartPole-v1 --steps 100")

    rows, ends = np.arange(8.0).reshape(4, 2), np.array([False, True, False, True])
    arrays = {"observations": rows, "actions": rows, "rewards": rows[:, 0], "terminals": ends}
    np.savez(directory / "flat.npz", **arrays, timeouts=np.zeros(4, bool))
    command("convert flat.npz flat.traj --layout d4rl")
    assert trajkit.load(directory / "flat.traj").rewards.tolist() == [0, 2, 4, 6]


def test_the_wheel_has_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT / "src").as_posix() for path in ROOT.glob("src/**/*.py")}
    page = {f"trajkit/_view/page.{kind}" for kind in ("css", "html", "js")}
    assert names == modules | page | {"trajkit/py.typed"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_without_torch(source, venv, wheel, tmp_path):
    install(venv, wheel, source)
    assert_commands_run(venv, tmp_path)
    assert run_readme(venv, tmp_path, status=1).endswith("No module named 'torch'\n")


def test_a_missing_extra_is_named(venv, wheel, tmp_path):
    install(venv, wheel, "wheel")
    (tmp_path / "data.hdf5").write_bytes(b"\x89HDF")
    for extra, code in NEEDS_EXTRA.items():
        output = run(venv / "bin/python", "-c", PREAMBLE + code, cwd=tmp_path, status=1)
        assert f"Install trajkit[{extra}]" in output.splitlines()[-1], output


def test_another_project_gets_the_fixtures(venv, wheel, tmp_path):
    install(venv, wheel, "wheel", "[testing]")
    (tmp_path / "test_project.py").write_text(
        "def test_it(make_trajectory_batch):\n    assert make_trajectory_batch([3]).n_steps == 3\n"
    )
    assert "1 passed" in run(venv / "bin/pytest", cwd=tmp_path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_with_torch(source, venv, wheel, tmp_path):
    run("make", f"VENV={venv}", venv / ".has-torch", cwd=ROOT)  # the CPU build
    install(venv, wheel, source, "[torch]")
    assert_commands_run(venv, tmp_path)
    assert "Train/AverageReturn" in run_readme(venv, tmp_path)
