import pytest

pytest.importorskip("torch")

from examples import dqn, td3


def test_dqn_improves_on_cartpole(capsys):
    # A network that has learned nothing lasts about 10 steps.
    assert dqn.main(["--steps", "2048", "--episodes", "5"]) > 30
    assert "2048 steps: mean return" in capsys.readouterr().out


def test_td3_learns_the_same_from_the_same_seed():
    untrained, first, second = (
        td3.main(["--steps", steps, "--episodes", "1"]) for steps in ("40", "1120", "1120")
    )
    assert first == second != untrained
