"""Checkpoints and pickles that version 0.2 wrote open, and go on as they did in that version."""

import pickle
import pkgutil
import zipfile
from pathlib import Path
from typing import get_origin

import pytest

pytest.importorskip("torch")

from tests.performance.stories import logged
from tests.stored import V0_1, V0_2
from tests.stored.later import LATER
from tests.stored.test_pickles_0_1 import assert_goes_on
from tests.stored.uses import assert_results, flatten
from tests.stored.v0_2.pickles.cases import CASES, CLASSES_OF_0_1
from trajkit import load_checkpoint

FILES = V0_2 / "pickles"
NEEDS = {
    "mujoco.ckpt": "mujoco",
    "atari.ckpt": "ale_py",
    "pygame.ckpt": "pygame",
    "games.ckpt": "pettingzoo",
}


@pytest.mark.parametrize("name", CASES)
def test_it_goes_on_as_in_version_0_2(name, tmp_path, monkeypatch, request):
    if name in NEEDS:
        library = pytest.importorskip(NEEDS[name])
    if name == "mujoco.ckpt":
        written_by = (FILES / "mujoco_version.txt").read_text(encoding="utf-8")
        reason = f"MuJoCo {written_by} wrote it, and another version may refuse its model"
        request.applymarker(pytest.mark.xfail(library.__version__ != written_by, reason=reason))
    if name == "games.ckpt":
        version = tuple(map(int, library.__version__.split(".")[:2]))
        reason = "PettingZoo 1.28 wrote it, and earlier versions pickle tic-tac-toe in another way"
        request.applymarker(pytest.mark.xfail(version < (1, 28), reason=reason, raises=KeyError))
    monkeypatch.chdir(tmp_path)
    path, (_, use) = FILES / name, CASES[name]
    value = load_checkpoint(path) if path.suffix == ".ckpt" else pickle.loads(path.read_bytes())
    assert_results(dict(flatten(use(value))), path.with_suffix(".json"))


@pytest.mark.parametrize("name", CLASSES_OF_0_1)
def test_a_class_of_0_1_that_0_2_pickled_goes_on_as_in_both(name):
    with zipfile.ZipFile(FILES / "classes_of_0_1.zip") as archive:
        assert_goes_on(name, pickle.loads(archive.read(name)))


def test_only_its_tracker_knows_the_episodes_that_were_open_in_a_checkpoint():
    run = load_checkpoint(FILES / "learner.ckpt")
    with run["collector"] as collector:
        batches = [collector.collect() for _ in range(8)]
    n_refused = n_carried = 0
    for batch in batches:
        finished = run["tracker"].update(batch)
        if (finished.episode_ids < 6).any():  # begun in the three ticks of two lanes before it
            with pytest.raises(ValueError, match=r"stored without episode totals.*EpisodeTracker"):
                logged(batch, 0.9)
            n_refused += 1
        else:
            assert logged(batch, 0.9)[1] == pytest.approx(logged(finished, 0.9)[1], nan_ok=True)
            n_carried += bool(batch.episode_totals)
    assert n_refused and n_carried


def test_a_batch_of_fragments_that_0_2_stored_is_logged_only_through_a_tracker():
    tracker, batches = pickle.loads((FILES / "EpisodeTracker.pickle").read_bytes())["games"]
    with pytest.raises(ValueError, match="EpisodeTracker"):
        logged(batches, 0.9)
    _, row = logged(tracker.update(batches), 0.9)
    assert (row["NumGames"], row["ann/NumTrajs"], row["ann/AverageLength"]) == (4, 4, 3)


def test_every_file_is_tested():
    assert {path.name for path in FILES.iterdir() if path.suffix in (".ckpt", ".pickle")} == {
        *CASES
    }


def test_every_public_class_that_was_new_has_a_pickle():
    def classes(path):
        names = [line.partition("(")[0] for line in path.read_text(encoding="utf-8").splitlines()]
        names = [name for name in names if " " not in name and name.split(".")[-1][0].isupper()]
        # In Python 3.10, an alias such as Mapping[K, V] counts as a type.
        values = [each for each in map(pkgutil.resolve_name, names) if not get_origin(each)]
        return {each.__name__ for each in values if isinstance(each, type)}

    new = classes(Path(__file__).parents[1] / "public_api.txt") - classes(V0_1 / "public_api.txt")
    assert "Collector" in new
    assert {name for name in new if f"{name}.pickle" not in CASES} == LATER.keys()
