"""Seeded runs give what they gave in version 0.2: bit for bit, unless the case has a tolerance."""

import zlib

import pytest

pytest.importorskip("torch")
pytest.importorskip("pettingzoo")

from tests.sampler.conftest import local_ray  # noqa: F401
from tests.stored.archives import assert_described, read_archive
from tests.stored.v0_2.batches.cases import CASES, archive_of

QUICK = (
    "processes-fragments-updates",
    "processes-episodes-calls",
    "central-episodes-calls",
    "overlap-fragments-updates",
    "processes-evaluate-tasks",
)
_FINAL_TEXT = "/(next|last)_observations/mission"
_AFTER_THE_FIRST = "^(?!/0/0/0)"
# By case, the results that were wrong in 0.2. Other tests have the right ones.
CORRECTED = {
    # It restarted the counters and the generator of a policy that had changed.
    "collector-one_by_one_policy": _AFTER_THE_FIRST,
    "collector-one_by_one_policy-whole": _AFTER_THE_FIRST,
    **{f"{where}-collector": _AFTER_THE_FIRST for where in ("local", "overlap", "ray")},
    # The evaluation disturbed the batch after it.
    "evaluate-vector_instance": "^/0/2",
    # CentralSampler gave the next episode's text as the final one.
    **{f"{where}-fragments-calls-text": _FINAL_TEXT for where in ("central", "overlap")},
    "overlap-text.ckpt": _FINAL_TEXT,
    # It did not make up for a lost worker's steps in the same round.
    **{f"{where}-fragments-death": "^/0/(1/[23]|2)" for where in ("central", "overlap")},
}


def added_to(name):
    """What 0.2 lacked: a noise wrapper's clipped mode, and a handmade worker's streams."""
    if name.startswith("evaluate-gaussian_policy"):
        return ("/agent_infos/mode",)
    return ("/provenance/stream_id", "/provenance/lane_step") if "handmade" in name else ()


def marked(name, case, quick, one_in=1):
    """Slow, unless it is one of `quick`, or starts no process and is one in so many of those."""
    marks = {"ray": [pytest.mark.ray], "outside": [pytest.mark.outside, pytest.mark.timeout(600)]}
    is_slow = (case.starts_processes or zlib.crc32(name.encode()) % one_in) and name not in quick
    return pytest.param(name, marks=marks.get(case.group, [pytest.mark.slow] * bool(is_slow)))


@pytest.mark.parametrize("name", [marked(*pair, QUICK, 3) for pair in CASES.items()])
def test_it_gives_what_version_0_2_gave(name, tmp_path, monkeypatch, request):
    case = CASES[name]
    if case.group == "ray":
        request.getfixturevalue("local_ray")
    monkeypatch.chdir(tmp_path)
    stored = read_archive(archive_of(case.group))[name]
    assert_described(case.run(), stored, case.tolerance, added_to(name), CORRECTED.get(name))


@pytest.mark.parametrize("group", ["plain", "ray", "outside"])
def test_every_stored_result_is_tested(group):
    names = {name for name, case in CASES.items() if case.group == group}
    assert set(read_archive(archive_of(group))) == names
