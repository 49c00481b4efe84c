import pytest

from trajkit import load_checkpoint

torch = pytest.importorskip("torch")

from examples import dqn, sac  # noqa: E402


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_dqn_improves_on_cartpole(capsys):
    # A network that has learned nothing lasts about 10 steps.
    assert dqn.main(["--steps", "2048", "--episodes", "5"]) > 30
    assert "2048 steps: mean return" in capsys.readouterr().out


def test_dqn_resumes_to_the_same_weights(monkeypatch):
    def final_weights():
        q_network, *_, buffer = load_checkpoint("runs/dqn-0/checkpoint")["run"]
        assert buffer.total_steps == 384
        return list(q_network.parameters())

    def stop_after_saving(*arguments, **objects):
        save(*arguments, **objects)
        raise KeyboardInterrupt

    for name, value in [("WARM_UP", 128), ("EVALUATE_EVERY", 192), ("UPDATES_A_ROUND", 2)]:
        monkeypatch.setattr(dqn, name, value)
    options, save = ["--steps", "384", "--episodes", "1"], dqn.trajkit.save_checkpoint
    dqn.main(options)
    expected = final_weights()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dqn.trajkit, "save_checkpoint", stop_after_saving)
        dqn.main(options)
    monkeypatch.delattr(dqn, "start")  # so that it cannot pass by starting again
    dqn.main([*options, "--resume"])
    assert all(map(torch.equal, final_weights(), expected))


@pytest.mark.slow
def test_sac_learns_the_same_from_the_same_seed(monkeypatch):
    monkeypatch.setattr(sac, "WARM_UP", 20)
    untrained, first, second = (
        sac.main(["--steps", steps, "--episodes", "1"]) for steps in ("10", "30", "30")
    )
    assert first == second != untrained


@pytest.mark.slow
def test_sac_swings_the_pendulum_up(capsys):
    # A network that has learned nothing gets about -1,400.
    assert sac.main(["--steps", "4000", "--episodes", "10"]) > -500
    assert "4000 steps: mean return" in capsys.readouterr().out
