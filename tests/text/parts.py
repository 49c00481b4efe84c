"""A chat, a model and games for the tests of rollouts."""

import asyncio
import random

import numpy as np

from trajkit.text import Completion, rollouts

END, OPEN = 256, 257
JITTER = random.SystemRandom()


async def wait(longest):
    await asyncio.sleep(JITTER.uniform(0, longest))


class ByteChat:
    """A token is a byte. Decoding loses END, so a history that was encoded again would show."""

    def encode(self, observation, previous):
        closing = [END] if previous and previous.finish_reason == "length" else []
        return [*closing, *observation.encode(), OPEN]

    def decode(self, tokens):
        return bytes(token for token in tokens if token < END).decode(errors="replace")


class Digits:
    """Replies with up to five digits, which its seed and prompt decide, and keeps its calls."""

    def __init__(self, longest_wait=0):
        self.longest_wait, self.calls = longest_wait, []

    async def __call__(self, prompt, *, max_tokens, seed):
        await wait(self.longest_wait)
        own = random.Random(seed + sum(prompt))
        tokens = [*own.choices(b"0123456789", k=own.randint(1, 5)), END]
        reason, tokens = "length" if len(tokens) > max_tokens else "stop", tokens[:max_tokens]
        reply = Completion(tokens, [-own.randint(0, 64) / 16 for _ in tokens], reason)
        self.calls.append((prompt, seed, reply))
        return reply


class Dice:
    """Seeds the global generators, and draws from them in each step. A reply from 8 up ends it."""

    def __init__(self, task):
        self.task, self.n_closes, self.n_steps = task, 0, 0

    def reset(self, *, seed):
        random.seed(seed)
        np.random.seed(seed)
        return f"{self.task}: é{random.random():.3f}", {"task_name": str(self.task)}

    def step(self, action):
        self.n_steps += 1
        roll = random.gauss(0, 1) + np.random.normal()
        is_over = action >= "8"
        return f"{roll:.2f}", roll + len(action), is_over, False, {"success": is_over}

    def close(self):
        self.n_closes += 1


def play(make_env=Dice, model=None, tasks="ab", chat=None, function=rollouts, **options):
    options = {"group_size": 3, "seed": 0, "max_turns": 4, "max_tokens": 4, **options}
    return function(make_env, model or Digits(), chat or ByteChat(), list(tasks), **options)


def keeping(kind):
    """A `make_env`, and the list of the envs that it makes."""
    envs = []

    def make_env(task):
        envs.append(kind(task))
        return envs[-1]

    return make_env, envs
