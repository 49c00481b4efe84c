import asyncio
import pickle
import random

import numpy as np
import pytest

from tests.text.parts import ByteChat, Dice, Digits, keeping, play, wait
from trajkit import StepType
from trajkit.text import Completion, rollouts, rollouts_async


def test_each_trajectory_is_what_a_plain_loop_plays():
    model, chat = Digits(0.001), ByteChat()
    batch = play(model=model, tasks="abc")
    assert batch.episode_infos["group"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    calls = [(prompt, reply) for prompt, _, reply in model.calls]
    assert len({seed for _, seed, _ in model.calls}) == len(calls) == batch.n_steps
    for index, episode in enumerate(batch):
        env, prompt, reply, infos = Dice("abc"[index // 3]), [], None, episode.agent_infos
        observation, _ = env.reset(seed=int(episode.episode_infos["reset_seed"][0]))
        for turn in range(episode.n_steps):
            assert episode.observations[turn] == observation
            assert infos["context"][turn].tolist() == chat.encode(observation, reply)
            prompt = prompt + chat.encode(observation, reply)
            reply = Completion(
                *[infos[key][turn] for key in ("tokens", "logprobs", "finish_reason")]
            )
            calls.remove((prompt, reply))
            prompt = prompt + reply.tokens
            assert episode.actions[turn] == chat.decode(reply.tokens)
            observation, reward, is_over, _, _ = env.step(episode.actions[turn])
            assert episode.rewards[turn] == reward
        assert episode.last_observations[0] == observation
        assert episode.step_types[-1] == (StepType.TERMINAL if is_over else StepType.TIMEOUT)
        assert is_over or episode.n_steps == 4
    assert batch.terminals.any() and batch.timeouts.any()
    assert set(batch.agent_infos["finish_reason"]) == {"stop", "length"}


def test_token_columns_are_objects_even_where_all_lengths_agree():
    for key in ("context", "tokens", "logprobs"):
        column = play(max_turns=1, max_tokens=1).agent_infos[key]
        assert (column.dtype, column.shape) == (object, (6,))
        assert not any(cell.flags.writeable for cell in column)


def test_seeds_differ_by_group_and_call_but_not_by_what_else_is_played():
    batch = play(tasks="aaa")
    assert len(set(batch.episode_infos["reset_seed"])) == 3
    assert batch[:6] == play(tasks="aa")
    for seed in (1, None):
        seeds = play(tasks="aaa", seed=seed).episode_infos["reset_seed"]
        assert set(seeds).isdisjoint(batch.episode_infos["reset_seed"])


class AsyncDice(Dice):
    """Draws before and after its waits, and in tasks that it starts."""

    async def reset(self, *, seed):
        await wait(0.001)
        return super().reset(seed=seed)

    async def draw(self):
        await wait(0.001)
        return random.random()

    async def step(self, action):
        drawn = [random.random(), await self.draw(), await asyncio.create_task(self.draw())]
        drawn.append(await asyncio.wait_for(self.draw(), 60))
        *results, info = super().step(action)
        return *results, {**info, "drawn": drawn}

    async def close(self):
        await wait(0.001)
        super().close()


class Unseeded(Dice):
    def __init__(self, task):
        super().__init__(random.random())

    def reset(self, *, seed):
        return f"{self.task} {np.random.rand()}", {}


async def make_later(task):
    await wait(0.001)
    return Unseeded(task)


@pytest.mark.parametrize("make_env", [Dice, AsyncDice, Unseeded, make_later])
def test_waits_and_concurrency_change_nothing_and_the_callers_generators_stay(make_env):
    before = pickle.dumps((random.getstate(), np.random.get_state()))
    first = play(make_env, concurrency=1)
    for concurrency in (2, 64):
        assert play(make_env, Digits(0.002), concurrency=concurrency) == first
    assert pickle.dumps((random.getstate(), np.random.get_state())) == before


def test_an_episode_waits_for_no_other_and_concurrency_is_kept():
    make_env, envs = keeping(Dice)
    digits, n_open = Digits(), []

    async def model(prompt, **options):
        n_open.append(sum(not env.n_closes for env in envs))
        while prompt[0] == ord("a") and sum(env.n_closes for env in envs) < 5:
            await asyncio.sleep(0)
        return await digits(prompt, **options)

    options = {"tasks": "abcdef", "group_size": 1}
    assert play(make_env, model, concurrency=2, timeout=60, **options) == play(**options)
    assert max(n_open) == 2
    assert [env.n_closes for env in envs] == [1] * 6


def test_it_runs_inside_an_event_loop_and_leaves_that_as_it_was():
    made = []

    def factory(loop, coroutine, **options):
        made.append(coroutine)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def cell():
        asyncio.get_running_loop().set_task_factory(factory)
        batches = play(AsyncDice), await play(AsyncDice, function=rollouts_async)
        assert asyncio.get_running_loop().get_task_factory() is factory
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert len(made) > batches[1].n_steps
        return batches

    assert asyncio.run(cell()) == (play(AsyncDice),) * 2


def test_endings_infos_and_a_missing_last_observation():
    class Once(Dice):
        def step(self, action):
            self.info = Once.shared
            self.info["seen"][0] += 1
            return None, np.float32(1), self.task != "b", self.task != "a", self.info

    Once.shared = {"seen": [0]}
    batch = play(Once, tasks="abc", group_size=1, concurrency=1)
    assert batch.terminals.tolist() == (~batch.timeouts).tolist() == [True, False, True]
    assert batch.env_infos["seen"].tolist() == [[1], [2], [3]]
    assert not batch.last_observation_known.any()


@pytest.mark.parametrize("progress", [None, True])
def test_the_progress_bar_stays_out_of_a_pipe_unless_asked_for(progress, capsys):
    play(progress=progress)
    assert ("0/6" in capsys.readouterr().err) == bool(progress)


@pytest.mark.parametrize(
    "option",
    [
        *(
            {name: 0}
            for name in ("group_size", "max_turns", "max_tokens", "concurrency", "timeout")
        ),
        {"seed": -1},
        {"on_error": "ignore"},
        {"tasks": []},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must"):
        play(**option)


def test_one_string_is_not_a_list_of_tasks():
    options = {"group_size": 1, "seed": 0, "max_turns": 1, "max_tokens": 1}
    with pytest.raises(ValueError, match="tasks must be a list"):
        rollouts(Dice, Digits(), ByteChat(), "What is 2 + 2?", **options)
