import csv

import pytest

from trajkit import evaluate

torch = pytest.importorskip("torch")

from examples import ppo, recurrent_ppo  # noqa: E402


def run(example, directory, *options):
    """The trained policy, and the log's RecentReturn column."""
    policy = example.main(["--log-dir", str(directory), "--quiet", *options])
    with open(directory / "progress.csv", newline="") as file:
        return policy, [float(row["RecentReturn"]) for row in csv.DictReader(file)]


def test_ppo_improves_on_cartpole(tmp_path):
    _, scores = run(ppo, tmp_path, "--steps", "12000")
    assert len(scores) == 6 and scores[-1] > 2 * scores[0]


def test_ppo_resumes_to_the_same_log_and_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(ppo, "EPOCHS", 1)
    monkeypatch.setattr(ppo, "SAVE_EVERY", 1)
    whole, _ = run(ppo, tmp_path / "whole", "--steps", "6000")
    run(ppo, tmp_path / "broken", "--steps", "4000")  # its last row is later than its checkpoint
    resumed, scores = run(ppo, tmp_path / "broken", "--steps", "6000", "--resume")
    logs = [(tmp_path / name / "progress.csv").read_bytes() for name in ("whole", "broken")]
    assert logs[0] == logs[1] and len(scores) == 3
    assert all(map(torch.equal, whole.module.parameters(), resumed.module.parameters()))


def test_recurrent_ppo_solves_the_memory_task(tmp_path):
    policy, scores = run(recurrent_ppo, tmp_path, "--steps", "60000")
    assert scores[0] < 0.4 and scores[-1] >= 0.95
    assert evaluate(policy, recurrent_ppo.RecallEnv, 50, seed=0).rewards.sum() >= 48


def test_the_feed_forward_variant_has_no_state(tmp_path):
    policy, scores = run(recurrent_ppo, tmp_path, "--steps", "4000", "--no-memory")
    assert max(scores) < 0.4
    assert "state" not in policy.get_action(0)[1]
