"""The files, pickles and checkpoints that version 0.3 wrote open, and go on as they did then."""

import re
import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("pettingzoo")

import torch

from tests.stored.archives import assert_described, read_archive
from tests.stored.setups import ROUNDING, seed_globals
from tests.stored.v0_3.cases import ARCHIVE, CASES, SCRIPT, plain

FILES = read_archive(ARCHIVE)
NAMES = [name.removesuffix(".json") for name in FILES if re.fullmatch(r"\w+/[^/]+\.json", name)]
NEEDS = {"minari": "minari", "lerobot": "pyarrow", "(?i)jax": "jax"}
NEEDS |= {"mujoco": "mujoco", "atari": "ale_py", "drawn|pygame": "pygame"}
SLOW = "(?i)process|central|overlap|jax|minari|learner|mujoco|atari|lerobot"
QUICK = "checkpoint/processes-steered", "checkpoint/central-fragments"


def marked(name):
    is_slow = re.search(SLOW, name) and name not in QUICK
    marks = [pytest.mark.slow] * bool(is_slow)
    if name == SCRIPT and FILES["python.txt"] != b"%d.%d" % sys.version_info[:2]:
        marks.append(pytest.mark.xfail(reason="It holds another Python's bytecode"))
    if name == "checkpoint/distributed" and torch.__version__ < "2.13":
        marks.append(pytest.mark.xfail(reason="It names a class that an earlier torch may lack"))
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", list(map(marked, NAMES)))
def test_it_goes_on_as_in_version_0_3(name, tmp_path, monkeypatch, request):
    for pattern, package in NEEDS.items():
        if re.search(pattern, name):
            pytest.importorskip(package)
    if name == "checkpoint/mujoco":
        is_other = sys.modules["mujoco"].__version__ != FILES["mujoco.txt"].decode()
        request.applymarker(
            pytest.mark.xfail(is_other, reason="Another MuJoCo may refuse its model")
        )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    (tmp_path / "steps").mkdir()  # for the buffers
    for file, data in FILES.items():
        if file.startswith(f"{name}/"):
            (path := tmp_path / file.removeprefix(f"{name}/")).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(data)
    seed_globals(1)
    case = CASES[name]
    assert_described(plain(case.use(case.read())), FILES[f"{name}.json"], ROUNDING)


def test_every_case_is_stored():
    assert sorted(NAMES) == sorted(CASES)
