"""Samplers, workers, envs and buffers that version 0.2 stored go on as they did in that version."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("pettingzoo")

from tests.sampler.conftest import local_ray  # noqa: F401
from tests.stored.archives import assert_described, read_archive
from tests.stored.test_batches_0_2 import CORRECTED, added_to, marked
from tests.stored.v0_2.states.cases import CASES, archive_of

QUICK = ("processes-updated.ckpt", "central-fragments.ckpt", "overlap-updated.ckpt")
# Envs whose data are false. The error comes so many calls after the first complaint of 0.2.
REFUSED = {
    "checks-looping.ckpt": (0, "Each episode of Looping"),
    "checks-looping_lanes.ckpt": (0, "Each episode of Looping"),
    "checks-hasty.ckpt": (6, "Each episode of Hasty"),
    "checks-freezing.ckpt": (0, "Whenever a lane of Freezing"),
    "checks-generous.ckpt": (0, "Generous declares next-step"),
    "checks-generous_undeclared.ckpt": (0, "Generous declares next-step"),
    "checks-mortal.ckpt": (0, "Mortal ends an episode at each lost life"),
}


@pytest.mark.parametrize("name", [marked(*pair, QUICK, 2) for pair in CASES.items()])
def test_it_goes_on_as_in_version_0_2(name, tmp_path, monkeypatch, request):
    case = CASES[name]
    prepare_for(case, tmp_path, monkeypatch, request)
    files = read_archive(archive_of(case.group))
    (path := tmp_path / name).write_bytes(files[name])
    assert_goes_on(name, path, files[f"{name}.json"])


def prepare_for(case, tmp_path, monkeypatch, request):
    """Provide the Ray, the library and the working directory that it needs."""
    if case.group == "ray":
        request.getfixturevalue("local_ray")
    if case.needs:
        pytest.importorskip(case.needs)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "steps").mkdir()  # for the buffers
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


def assert_goes_on(name, path, expected):
    case = CASES[name]
    if name in REFUSED:
        [(call, kind, message)], (delay, start) = case.go_on(path), REFUSED[name]
        [first] = json.loads(expected)["/0/0"][2]
        assert (call, kind, message[: len(start)]) == (first + delay, "error", start)
    elif name == "local-held_generator.pickle":  # in 0.2, its two workers drew the same numbers
        first, second = np.split(case.go_on(path)[0][2].actions, 2)
        assert not np.isin(first, second).any()
    else:
        assert_described(
            case.go_on(path), expected, case.tolerance, added_to(name), CORRECTED.get(name)
        )


@pytest.mark.parametrize("group", ["plain", "ray", "outside"])
def test_every_stored_file_is_tested(group):
    names = {name for name, case in CASES.items() if case.group == group}
    assert set(read_archive(archive_of(group))) == names | {f"{name}.json" for name in names}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["buffer.pickle", "buffer-prioritized.pickle"])
def test_a_buffer_loads_into_files_in_its_directory(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "steps").mkdir()
    buffer, _ = pickle.loads(read_archive(archive_of(CASES[name].group))[name])
    assert Path(buffer.directory).samefile("steps")
    assert f"{tmp_path}/steps/" in Path("/proc/self/maps").read_text()
