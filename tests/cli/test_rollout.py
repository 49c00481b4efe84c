"""`trajkit rollout`."""

import os
import sys

import gymnasium
import pytest

import trajkit
from trajkit.cli import main
from trajkit.envs import spec_of
from trajkit.performance import read_log
from trajkit.policies import RandomPolicy

PLAYERS = """
import numpy as np

def balance(observations):
    return (observations @ [0.1, 0.5, 10.0, 2.0] > 0).astype(int)

def too_wide(observations):
    return np.zeros((len(observations), 3))

def for_another_env(observations):
    return observations @ np.ones(17)

def fails_later(observations):
    if abs(observations[:, 1]).max() > 0.5:
        raise KeyError("too fast")
    return np.zeros(len(observations), int)

class Last:
    def __init__(self, anything):
        self.action = anything.action_space.n - 1

    def get_action(self, observation):
        return self.action, {}

class Hesitant:
    def __init__(self, mode=1):
        self.mode = mode

    def get_action(self, observation):
        return 0, {"mode": self.mode}

class NoInfo:
    def get_action(self, observation):
        return 0

number = 3
"""


@pytest.fixture
def rollout(tmp_path, monkeypatch, capsys, performance_log):
    """Runs the command in a directory that has players.py. Gives its status, stdout and stderr."""
    (tmp_path / "players.py").write_text(PLAYERS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(line):
        return main(["rollout", *line.split()]), *capsys.readouterr()

    yield run
    sys.modules.pop("players", None)


def figures(result):
    status, table, errors = result
    assert status == 0, errors
    rows = [line.split() for line in table.splitlines() if line.startswith("Evaluation/")]
    return {key.removeprefix("Evaluation/"): float(value) for key, value in rows}


def test_the_table_the_log_and_the_file_agree_with_evaluate(rollout):
    result = rollout("CartPole-v1 --seed 4 --csv runs/log.csv --save runs/new/batch.traj")
    expected = trajkit.evaluate(RandomPolicy(spec_of("CartPole-v1")), "CartPole-v1", 10, seed=4)
    assert trajkit.load("runs/new/batch.traj") == expected
    assert figures(result)["AverageReturn"] == pytest.approx(expected.lengths.mean())
    assert "0/10" in result[2]

    assert rollout("CartPole-v1 --seed 4 --csv runs/log.csv")[1] == result[1]
    assert rollout("CartPole-v1 --seed 5")[1] != result[1]
    log = read_log("runs/log.csv")
    assert log["Evaluation/AverageReturn"].tolist() == [expected.lengths.mean()] * 2


@pytest.mark.parametrize(("lanes", "workers"), [(1, 2), (4, 3)])
def test_any_number_of_workers_gives_the_same_figures(rollout, lanes, workers):
    line = f"CartPole-v1 --episodes 23 --envs {lanes}"
    alone = figures(rollout(f"{line} --save alone.traj"))
    assert figures(rollout(f"{line} --workers {workers} --save shared.traj")) == alone
    assert alone["NumTrajs"] == 23
    assert trajkit.load("alone.traj") == trajkit.load("shared.traj")


def test_lanes_do_not_change_the_episodes_of_a_deterministic_policy(rollout):
    for lanes in (1, 3, 16):
        figures(rollout(f"CartPole-v1 --policy players:Last --envs {lanes} --save {lanes}.traj"))
    assert trajkit.load("1.traj") == trajkit.load("3.traj") == trajkit.load("16.traj")


@pytest.mark.parametrize(
    ("env_id", "package"),
    [
        ("Pendulum-v1", "gymnasium"),
        ("Blackjack-v1", "gymnasium"),
        ("HalfCheetah-v5", "mujoco"),
        ("ALE/Pong-v5", "ale_py"),
    ],
)
def test_other_kinds_of_env(rollout, env_id, package):
    pytest.importorskip(package)
    found = figures(rollout(f"{env_id} --episodes 3 --envs 2 --max-episode-length 30"))
    assert found["NumTrajs"] == 3
    if env_id == "Blackjack-v1":
        assert found["TerminationRate"] == 1
    else:
        assert (found["AverageLength"], found["TerminationRate"]) == (30, 0)


@pytest.mark.parametrize("policy", ["players:balance", "./players.py:balance --workers 2"])
def test_a_function_as_the_policy(rollout, policy):
    found = figures(rollout(f"CartPole-v1 --policy {policy} --episodes 2 --discount 0.5"))
    assert (found["MinReturn"], found["AverageDiscountedReturn"]) == (500, 2)


@pytest.mark.parametrize(("option", "action"), [("", 1), ("--stochastic", 0)])
def test_a_class_keeps_its_defaults_and_its_mode_is_executed(rollout, option, action):
    figures(rollout(f"CartPole-v1 --policy players:Hesitant --save batch.traj {option}"))
    assert set(trajkit.load("batch.traj").actions) == {action}


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("Nowhere-v0", "Cannot make the env 'Nowhere-v0': Environment `Nowhere` doesn't exist"),
        ("Pendulum-v0", "Please use `Pendulum-v1`"),
        ("absent:Env-v0", "No module named 'absent'"),
        ("Needy-v0 --workers 2", "Cannot make the env 'Needy-v0': TypeError"),
        ("CartPole-v1 --policy balance", "the form module:name"),
        ("CartPole-v1 --policy absent:balance", "No module named 'absent'"),
        ("CartPole-v1 --policy players:absent", "has no attribute 'absent'"),
        ("CartPole-v1 --policy players:number", "not a policy"),
        ("CartPole-v1 --policy players:too_wide", "actions must conform to action_space"),
        ("CartPole-v1 --policy players:too_wide --workers 2", "conform to action_space"),
        ("CartPole-v1 --policy players:for_another_env --envs 4", "players.py, line 11)"),
        ("CartPole-v1 --policy players:NoInfo", "get_action must return a pair"),
        ("CartPole-v1 --episodes 0", "--episodes must be"),
        ("CartPole-v1 --envs 0", "--envs must be"),
        ("CartPole-v1 --workers -1", "--workers must be"),
        ("CartPole-v1 --seed -1", "--seed must be"),
        ("CartPole-v1 --max-episode-length 0", "--max-episode-length must be"),
        ("CartPole-v1 --discount 2", "discount must be"),
        ("CartPole-v1 --save .", "--save must name a file"),
        ("CartPole-v1 --save players.py/batch.traj", "--save must name a file"),
        ("CartPole-v1 --save ./log.csv", "different files"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_no_file(rollout, monkeypatch, recwarn, line, phrase):
    needy = gymnasium.envs.registration.EnvSpec("Needy-v0", lambda required: None)
    monkeypatch.setitem(gymnasium.registry, needy.id, needy)
    status, table, errors = rollout(f"{line} --csv log.csv")
    assert (status, table, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("trajkit rollout: ") and phrase in errors
    assert not os.path.exists("log.csv") and not recwarn.list


def test_a_later_failure_in_a_worker_shows_its_traceback(rollout):
    status, table, errors = rollout("CartPole-v1 --policy players:fails_later --workers 2")
    assert (status, table) == (1, "")
    assert "in fails_later" in errors and "too fast" in errors


def test_envs_are_found_in_the_working_directory_by_check_too(rollout, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert main(["check", "players:CartPole-v1", "--steps", "30"]) == 0
    assert "ok" in capsys.readouterr().out


def test_a_video_leaves_the_figures_as_they_are(rollout):
    imageio = pytest.importorskip("imageio.v2")
    line = "CartPole-v1 --episodes 5 --envs 2 --max-episode-length 12"
    assert figures(rollout(f"{line} --video runs/a.gif")) == figures(rollout(line))
    assert imageio.mimread("runs/a.gif")[0].shape[:2] == (400, 600)
    assert "must end in .gif or .mp4" in rollout(f"{line} --video a.avi")[2]
    assert "a file of its own" in rollout(f"{line} --video a.gif --save a.gif")[2]


def test_a_game(rollout):
    pytest.importorskip("pettingzoo")
    line = "pettingzoo.classic.tictactoe_v3:env --episodes 7 --envs 3"
    found = figures(rollout(f"{line} --save games.traj"))
    assert found["player_1/NumTrajs"] == found["player_2/NumTrajs"] == 7
    assert found["player_1/AverageReturn"] == -found["player_2/AverageReturn"]
    assert figures(rollout(line)) == found
    assert trajkit.load("games.traj")["player_2"].episode_infos["game_id"].tolist() == [*range(7)]


def test_a_class_is_made_for_each_agent_of_a_filmed_game(rollout):
    pytest.importorskip("mpe2")
    imageio = pytest.importorskip("imageio.v2")
    game = "mpe2.simple_speaker_listener_v4:parallel_env --max-episode-length 3 --episodes 2"
    figures(rollout(f"{game} --policy players:Last --save games.traj --video a.gif"))
    actions = {name: set(batch.actions) for name, batch in trajkit.load("games.traj").items()}
    assert actions == {"speaker_0": {2}, "listener_0": {4}}
    assert len(imageio.mimread("a.gif")) > 1


def test_a_function_that_makes_no_env(rollout):
    assert "Cannot make the env 'players:balance': TypeError" in rollout("players:balance")[2]
    assert "'players:NoInfo' makes no env" in rollout("players:NoInfo")[2]
