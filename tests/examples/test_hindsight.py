import pytest

pytest.importorskip("torch")
pytest.importorskip("gymnasium_robotics")

from examples import td3_hindsight


@pytest.mark.slow
def test_it_learns_from_relabelled_samples(monkeypatch, capsys):
    rewards, to_torch = [], td3_hindsight.to_torch

    def watched(sample, **options):
        rewards.append(sample.rewards.mean())
        return to_torch(sample, **options)

    monkeypatch.setattr(td3_hindsight, "to_torch", watched)
    monkeypatch.setattr(td3_hindsight, "WARM_UP", 480)
    td3_hindsight.main(["--steps", "480", "--episodes", "1"])
    # In 30 steps a lane, the ball has hardly ever reached a real goal.
    assert len(rewards) == td3_hindsight.UPDATES_A_ROUND
    assert min(rewards) > 0.5
    assert "Success rate of 1 new episodes" in capsys.readouterr().out
