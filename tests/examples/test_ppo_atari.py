import pytest

from trajkit.performance import read_log

torch = pytest.importorskip("torch")
pytest.importorskip("ale_py")
pytest.importorskip("cv2")

from examples import ppo_atari  # noqa: E402


@pytest.mark.slow
def test_it_trains_and_logs_the_games_own_points(tmp_path):
    """An invader is worth 5 points or more, which the learner sees as 1."""
    sizes = ["--workers", "1", "--envs", "2", "--ticks", "50", "--steps", "200"]
    options = ["--game", "SpaceInvaders", "--max-episode-length", "100", "--device", "cpu"]
    policy = ppo_atari.main([*sizes, *options, "--log-dir", str(tmp_path), "--quiet"])
    log = read_log(tmp_path)
    assert log["TotalEnvSteps"].tolist() == [100, 200]
    score = log["Train/MaxReturn"][-1]
    assert score >= 5 and score % 5 == 0
    assert policy.module.logits.bias.abs().max() > 0
