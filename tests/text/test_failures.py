import asyncio
import contextlib
import os
import signal
import threading

import numpy as np
import pytest

from tests.text.parts import ByteChat, Dice, Digits, keeping, play
from trajkit.text import Completion, rollouts_async


def second_step_of_b(result):
    """An env whose task "b" gives `result()` in turn 1."""

    class Env(Dice):
        def step(self, action):
            super().step(action)
            return result() if (self.task, self.n_steps) == ("b", 2) else ("", 0, False, False, {})

    return Env


async def cancelled_tool():
    raise asyncio.CancelledError


async def hang():
    await asyncio.Event().wait()


async def hang_and_score():
    with contextlib.suppress(BaseException):
        await hang()
    return "", 0.0, True, False, {}


@pytest.mark.parametrize(
    ("result", "kind", "cause"),
    [
        (lambda: {}["tool"], RuntimeError, "KeyError: 'tool'"),
        (cancelled_tool, RuntimeError, "CancelledError"),
        (lambda: ("", np.nan, True, False, {}), ValueError, "finite number, but got nan"),
        (lambda: ("", -np.inf, True, False, {}), ValueError, "finite number, but got -inf"),
        (lambda: ("", None, True, False, {}), ValueError, "finite number, but got None"),
        (lambda: ("", "1", True, False, {}), ValueError, "finite number, but got '1'"),
        (lambda: ("", np.ones(2), True, False, {}), ValueError, "finite number, but got array"),
        (lambda: ("", 0, True, {}), ValueError, "terminated, truncated"),
        (lambda: (None, 0, False, False, {}), ValueError, "must be a str"),
        (lambda: ("", 0, False, False, None), ValueError, "must be a dict"),
    ],
)
def test_a_failed_step_names_its_episode_turn_and_cause(result, kind, cause):
    make_env, envs = keeping(second_step_of_b(result))
    with pytest.raises(kind, match=f"episode 1 .*turn 1, the env's step.*{cause}") as caught:
        play(make_env, group_size=1)
    assert caught.value.__cause__ is not None
    assert [env.n_closes for env in envs] == [1, 1]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda: Completion([1, 2], [-1.0], "stop"), "2 tokens, but 1 logprobs"),
        (lambda: Completion([1], [2.5], "stop"), "at most 0"),
        (lambda: Completion([1], [-np.inf], "stop"), "finite"),
        (lambda: Completion([[1]], [[-1]], "stop"), "flat list"),
        (lambda: Completion([1], [-1], "abort"), "finish_reason"),
        (lambda: Completion([1] * 5, [-1] * 5, "stop"), "max_tokens is 4"),
        (lambda: "text", "Expected a trajkit.text.Completion"),
    ],
)
def test_a_bad_reply_names_its_episode_and_turn(reply, cause):
    async def model(prompt, **options):
        return reply()

    with pytest.raises(ValueError, match=f"episode 0 .*turn 0, the model.*{cause}"):
        play(model=model)


def test_a_chat_must_give_ids():
    class Words(ByteChat):
        def encode(self, observation, previous):
            return {"input_ids": [1]}

    with pytest.raises(ValueError, match=r"the chat's encode.*token ids"):
        play(chat=Words())


def test_skipping_keeps_the_order_counts_the_failures_and_says_why(caplog):
    class Fragile(Dice):
        def step(self, action):
            if action < "1":
                raise OSError("the tool crashed")
            return super().step(action)

    whole = play(group_size=6)
    kept = np.array([min(episode.actions) >= "1" for episode in whole])
    batch = play(Fragile, Digits(0.001), group_size=6, on_error="skip")
    assert 0 < len(batch) < 12
    assert batch.replace(episode_infos={}) == whole[kept].replace(episode_infos={})
    n_failed = (~kept).reshape(2, 6).sum(1)
    assert batch.episode_infos["n_failed"].tolist() == n_failed.repeat(6)[kept].tolist()
    assert caplog.text.count("OSError: the tool crashed") == n_failed.sum()


def test_a_group_that_fails_wholly_raises():
    with pytest.raises(RuntimeError, match=r"Every episode of task 1 .*KeyError: 'tool'"):
        play(second_step_of_b(lambda: {}["tool"]), on_error="skip")


def test_faults_of_the_program_are_not_skipped():
    class Numbered(Dice):
        def reset(self, *, seed):
            return f"{'Rules. ' * 50}Puzzle {envs.index(self)}", {}

    make_env, envs = keeping(Numbered)
    with pytest.raises(ValueError, match=r"first observations differ.*Puzzle 0.*Puzzle 1"):
        play(make_env, on_error="skip")
    shared = Dice("a")
    with pytest.raises(ValueError, match="env that is in use"):
        play(lambda task: shared, on_error="skip")


def test_an_info_of_reset_is_not_overwritten():
    class Grouped(Dice):
        def reset(self, *, seed):
            return "", {"group": "algebra"}

    with pytest.raises(ValueError, match="'group'"):
        play(Grouped)


@pytest.mark.parametrize("result", [hang, hang_and_score])
def test_a_timeout_is_a_failure_even_if_the_env_scores_it(result):
    make_env, envs = keeping(second_step_of_b(result))
    with pytest.raises(RuntimeError, match=r"episode 0 .*turn 1.*timeout=0.3"):
        play(make_env, tasks="b", group_size=1, timeout=0.3)
    assert envs[0].n_closes == 1


def test_a_failed_close_is_reported_but_hides_no_earlier_cause():
    class Stuck(second_step_of_b(lambda: {}["tool"])):
        def close(self):
            raise OSError("busy")

    for task, cause in ("a", "close failed. OSError: busy"), ("b", "KeyError"):
        with pytest.raises(RuntimeError, match=cause):
            play(Stuck, tasks=task)


class SlowToClose(Dice):
    async def close(self):
        await asyncio.sleep(0.01)
        super().close()


class Hanging:
    """Calls `then` once four calls wait."""

    def __init__(self, then):
        self.then, self.n_waiting = then, 0

    async def __call__(self, prompt, **options):
        self.n_waiting += 1
        try:
            if self.n_waiting == 4:
                self.then()
            await hang()
        finally:
            self.n_waiting -= 1


def test_cancelling_leaves_no_task_and_closes_each_env():
    make_env, envs = keeping(SlowToClose)

    async def main():
        model = Hanging(lambda: call.cancel())
        call = asyncio.create_task(play(make_env, model, function=rollouts_async, concurrency=4))
        with pytest.raises(asyncio.CancelledError):
            await call
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
    assert [env.n_closes for env in envs] == [1] * 4


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_ctrl_c_leaves_nothing_running(in_a_loop):
    make_env, envs = keeping(SlowToClose)
    press = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    model, threads = Hanging(press.start), set(threading.enumerate())

    async def cell():
        play(make_env, model, concurrency=4)

    with pytest.raises(KeyboardInterrupt), contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(cell()) if in_a_loop else play(make_env, model, concurrency=4)
    press.join()
    assert [env.n_closes for env in envs] == [1] * 4
    assert model.n_waiting == 0
    assert set(threading.enumerate()) <= threads


def test_ctrl_c_ends_a_plain_step_at_once_and_no_other_begins():
    begun, finished = [], []

    class Pressing(SlowToClose):
        def step(self, action):
            begun.append(self)
            signal.raise_signal(signal.SIGINT)
            finished.append(self)

    make_env, envs = keeping(Pressing)
    with pytest.raises(KeyboardInterrupt):
        play(make_env, on_error="skip")
    assert (len(begun), finished) == (1, [])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert [env.n_closes for env in envs] == [1] * 6
