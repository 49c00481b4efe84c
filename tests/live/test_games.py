import importlib

import numpy as np
import pytest

from tests.live.helpers import bits, deep_copy, repickled, why_not_captured

pytest.importorskip("pettingzoo")
pytest.importorskip("pygame")


def play_turns(game, turns):
    rng, results = np.random.default_rng(0), []
    for _ in range(turns):
        if not game.agents:
            game.reset()
        observation, _, terminated, truncated, _ = last = game.last()
        results.append((game.agent_selection, bits(last)))
        legal = range(game.action_space(game.agent_selection).n)
        if isinstance(observation, dict):
            legal = np.flatnonzero(observation["action_mask"])
        game.step(None if terminated or truncated else int(rng.choice(legal)))
    return results


@pytest.mark.parametrize("copier", [repickled, deep_copy])
@pytest.mark.parametrize(
    "name",
    [
        "pettingzoo.classic.connect_four.connect_four",
        "pettingzoo.classic.tictactoe.tictactoe",
        "pettingzoo.classic.rps.rps",
        "mpe2.simple_tag.simple_tag",
        "mpe2.simple_reference.simple_reference",
    ],
)
def test_a_game_in_mid_turn(name, copier):
    pytest.importorskip(name.partition(".")[0])
    game = importlib.import_module(name).env(render_mode="rgb_array")
    game.reset(seed=0)
    play_turns(game, 5)
    game.render()
    assert why_not_captured(game) is None
    copied = copier(game)
    assert play_turns(copied, 120) == play_turns(game, 120)
    assert bits(copied.render()) == bits(game.render())


def test_a_parallel_game():
    game = pytest.importorskip("mpe2.simple_spread.simple_spread").parallel_env(max_cycles=4)
    game.reset(seed=0)
    actions = dict.fromkeys(game.agents, 1)
    game.step(actions)
    copied = repickled(game)
    for _ in range(3):
        assert bits(copied.step(actions)) == bits(game.step(actions))
    assert bits(copied.reset()) == bits(game.reset())
