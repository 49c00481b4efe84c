"""Samplers, workers, envs and buffers that version 0.2 stored go on as they did in that version."""

import pytest

pytest.importorskip("torch")
pytest.importorskip("pettingzoo")

from tests.sampler.conftest import local_ray  # noqa: F401
from tests.stored.archives import assert_described, read_archive
from tests.stored.test_batches_0_2 import added_to, marked
from tests.stored.v0_2.states.cases import CASES, archive_of

QUICK = ("processes-updated.ckpt", "central-fragments.ckpt", "overlap-updated.ckpt")


@pytest.mark.parametrize("name", [marked(*pair, QUICK) for pair in CASES.items()])
def test_it_goes_on_as_in_version_0_2(name, tmp_path, monkeypatch, request):
    case = CASES[name]
    if case.group == "ray":
        request.getfixturevalue("local_ray")
    if case.needs:
        pytest.importorskip(case.needs)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    files = read_archive(archive_of(case.group))
    (path := tmp_path / name).write_bytes(files[name])
    assert_described(case.go_on(path), files[f"{name}.json"], case.tolerance, added_to(name))


@pytest.mark.parametrize("group", ["plain", "ray", "outside"])
def test_every_stored_file_is_tested(group):
    names = {name for name, case in CASES.items() if case.group == group}
    assert set(read_archive(archive_of(group))) == names | {f"{name}.json" for name in names}
