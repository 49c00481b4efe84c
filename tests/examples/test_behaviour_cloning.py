import pytest

from trajkit import load, save

pytest.importorskip("torch")

from examples import behaviour_cloning


@pytest.mark.slow
def test_the_clone_is_as_good_as_the_file(tmp_path):
    path = tmp_path / "expert.traj"
    options = ["--data", str(path), "--episodes", "5", "--epochs", "20"]
    assert behaviour_cloning.main(options) >= 475

    expert = load(path)
    assert expert.lengths.tolist() == [500] * 5
    save(expert.replace(actions=1 - expert.actions), path)
    assert behaviour_cloning.main(options) < 20
