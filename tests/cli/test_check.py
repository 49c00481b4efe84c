"""`trajkit check`."""

import gymnasium
import pytest

from tests.testing.test_check_env import Walk
from trajkit.cli import main


@pytest.fixture
def check(capsys, monkeypatch):
    def run(bug, *options):
        spec = gymnasium.envs.registration.EnvSpec(
            "Walk-v0", Walk, kwargs={"bug": bug}, disable_env_checker=True
        )
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return main(["check", spec.id, "--steps", "60", *options]), capsys.readouterr().out

    return run


def test_a_right_env(check):
    status, output = check(None, "--strict")
    assert status == 0
    assert "ok       seeding\n" in output
    assert output.endswith("Walk-v0: 10 ok\n")


def test_a_fault(check):
    status, output = check("ignores the seed", "--seed", "5")
    assert status == 1
    assert "failed   seeding: two runs from reset(seed=5)" in output


def test_a_warning_fails_only_when_strict(check):
    status, output = check("limit as terminal")
    assert status == 0
    assert "warning  endings: all 3 episodes terminated" in output
    assert check("limit as terminal", "--strict")[0] == 1


@pytest.mark.parametrize(
    ("arguments", "message"), [(["Nowhere-v0"], "Nowhere"), (["CartPole-v1", "--steps=0"], "steps")]
)
def test_bad_input_gives_one_line(capsys, arguments, message):
    assert main(["check", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
