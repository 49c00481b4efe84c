"""GEM's and TextArena's games, as they are and through the manual's recipes."""

import random
import re

import gem
import numpy as np
import pytest

import trajkit
from tests.test_docs import FENCE, ROOT
from tests.text.parts import END, ByteChat, play, wait
from trajkit.text import Completion

pytestmark = pytest.mark.text

# Wordle, Hangman and WordSearch download their words, and Crosswords needs pandas.
MOVES = {
    "GuessTheNumber": lambda own: own.randint(1, 10),
    "Mastermind": lambda own: " ".join(own.sample("123456", 2)),
    "Minesweeper": lambda own: f"reveal {own.randint(0, 4)} {own.randint(0, 4)}",
    "Game2048": lambda own: own.choice(["up", "down", "left", "right"]),
    "FifteenPuzzle": lambda own: own.choice(["up", "down", "left", "right"]),
    "Sokoban": lambda own: own.choice(["up", "down", "left", "right"]),
    "Sudoku": lambda own: " ".join(own.choices("1234", k=3)),
    "TowerofHanoi": lambda own: " ".join(own.sample("ABC", 2)),
}


def player(move, form, longest_wait=0):
    async def model(prompt, *, max_tokens, seed):
        await wait(longest_wait)
        tokens = [*(form % move(random.Random(seed))).encode(), END]
        return Completion(tokens, [-1.0] * len(tokens), "stop")

    return model


def assert_timing_decides_nothing(make_env, name, move, form):
    options = {"tasks": [name] * 2, "max_turns": 12, "max_tokens": 64}
    batch = play(make_env, player(move, form), concurrency=1, **options)
    for concurrency in (4, 64):
        assert (
            play(make_env, player(move, form, 0.003), concurrency=concurrency, **options) == batch
        )
    assert batch.lengths.max() > 1
    return batch


@pytest.mark.parametrize("game", MOVES)
def test_gem_gives_the_episodes_that_it_gives_alone(game, tmp_path):
    name = f"game:{game}-v0-easy"
    batch = assert_timing_decides_nothing(gem.make, name, MOVES[game], r"\boxed{%s}")
    for episode in batch:
        env = gem.make(name)
        first, _ = env.reset(seed=int(episode.episode_infos["reset_seed"][0]))
        observations, rewards, _, _, infos = zip(*map(env.step, episode.actions))
        assert [first, *observations] == [*episode.observations, *episode.last_observations]
        assert list(rewards) == episode.rewards.tolist()
        assert [info["suffix"] for info in infos] == list(episode.env_infos["suffix"])
    trajkit.save(batch, tmp_path / "games.traj")
    assert trajkit.load(tmp_path / "games.traj") == batch
    assert batch.check() == []


def run_recipe(library):
    blocks = [fence[4] for fence in FENCE.finditer((ROOT / "docs/text.md").read_text("utf-8"))]
    (recipe,) = [block for block in blocks if block.startswith(f"import {library}\n")]
    exec(blocks[0] + recipe, namespace := {})
    return namespace


def test_the_recipe_for_gem_shows_the_board():
    batch = run_recipe("gem")["batch"]
    for episode in batch:
        board = episode.episode_infos["suffix"][0]
        assert re.search(r"\d", board)
        assert board in ByteChat().decode(episode.agent_infos["context"][0].tolist())


def test_the_recipe_for_textarena_gives_new_messages_and_the_games_reward():
    arena = run_recipe("textarena")["Arena"]
    assert_timing_decides_nothing(arena, "2048-v0", MOVES["Game2048"], "[%s]")
    assert_timing_decides_nothing(arena, "GuessTheNumber-v0", MOVES["GuessTheNumber"], "[%s]")

    async def bisect(prompt, **options):
        low, high = 1, 20
        for guess, hint in re.findall(r"\[(\d+)\]The target number is (\w+)", chat.decode(prompt)):
            low, high = (int(guess) + 1, high) if hint == "higher" else (low, int(guess) - 1)
        tokens = list(f"[{(low + high) // 2}]".encode())
        return Completion(tokens, np.zeros(len(tokens)), "stop")

    chat = ByteChat()
    batch = play(arena, bisect, ["GuessTheNumber-v0"] * 5, max_turns=5)
    assert batch.returns.tolist() == [1] * 15
    assert batch.lengths.max() > 2
    assert sum("You are Player" in text for text in batch.observations) == len(batch)
