"""Text rollouts against a bare `asyncio.gather`, and ragged columns in files against dense ones."""

import asyncio
import functools
import random
import tempfile
from pathlib import Path

import numpy as np

import trajkit
from benchmarks._timing import arguments, interleave, ratio, report
from trajkit.text import Completion, rollouts

N_TURNS, GROUP_SIZE = 5, 8
MODEL_SECONDS, ENV_SECONDS = 0.05, 0.02  # medians of lognormal waits, with sigma 1


class Chat:
    def encode(self, observation, previous):
        return list(observation.encode())

    def decode(self, tokens):
        return bytes(tokens).decode()


class Model:
    def __init__(self, seconds):
        self.seconds = seconds

    async def __call__(self, prompt, *, max_tokens, seed):
        own = random.Random(seed)
        await asyncio.sleep(self.seconds * own.lognormvariate(0, 1))
        tokens = list((f"{seed} " * 40).encode()[: own.randint(20, max_tokens)])
        return Completion(tokens, [-1.0] * len(tokens), "stop")


class Env:
    def __init__(self, seconds):
        self.seconds = seconds

    async def reset(self, *, seed):
        return "Guess a number. " * 20, {}

    async def step(self, action):
        own = random.Random(action)
        await asyncio.sleep(self.seconds * own.lognormvariate(0, 1))
        return "Try again. " * own.randint(1, 30), own.random(), False, False, {}


def play(n_episodes, model_seconds, env_seconds):
    return rollouts(
        *(Env, Model(model_seconds), Chat(), [env_seconds] * (n_episodes // GROUP_SIZE)),
        group_size=GROUP_SIZE,
        seed=0,
        max_turns=N_TURNS,
        max_tokens=200,
        concurrency=n_episodes,
        progress=False,
    )


async def bare_episode(seeds):
    env, model, chat, prompt, reply = Env(ENV_SECONDS), Model(MODEL_SECONDS), Chat(), [], None
    observation, _ = await env.reset(seed=0)
    for seed in seeds:
        prompt += chat.encode(observation, reply)
        reply = await model(prompt, max_tokens=200, seed=seed)
        prompt += reply.tokens
        observation, *_ = await env.step(chat.decode(reply.tokens))
    return prompt


async def bare(seeds):
    return await asyncio.gather(*map(bare_episode, seeds))


def time_rollouts(n_episodes, repeats):
    # A reply starts with its seed, so both sides have the very same waits.
    seeds = [[int(reply.split()[0]) for reply in own.actions] for own in play(n_episodes, 0, 0)]
    work = {
        "bare": lambda: asyncio.run(bare(seeds)),
        "ours": lambda: play(n_episodes, MODEL_SECONDS, ENV_SECONDS),
    }
    seconds = interleave(work, repeats)
    row = f"{n_episodes} text episodes / a bare asyncio.gather"
    note = f"{np.median(seconds['ours']):.2f} s"
    report(row, ratio(seconds["bare"], seconds["ours"]), at_least=0.9, note=note)


def time_files(n_copies, repeats, folder):
    """The dense batch has as many tokens and characters, in rows of the mean length."""
    ragged = trajkit.TrajectoryBatch.concatenate(*[play(64, 0, 0)] * n_copies)

    def dense(column):
        width = round(np.mean(list(map(len, column))))
        if isinstance(column[0], str):
            return np.full(len(column), "x" * width)
        return np.ones((len(column), width), column[0].dtype)

    infos = {key: dense(ragged.agent_infos[key]) for key in ("context", "tokens", "logprobs")}
    batches = {"ragged": ragged, "dense": ragged.replace(agent_infos=ragged.agent_infos | infos)}
    texts = ("observations", "last_observations", "actions")
    fixed = {name: dense(getattr(ragged, name)) for name in texts}
    pairs = {
        "ragged tokens": [batch.replace(**fixed) for batch in batches.values()],
        "ragged tokens and text": [ragged, batches["dense"].replace(**fixed)],
    }
    for name, pair in pairs.items():
        paths = [folder / "ragged.traj", folder / "dense.traj"]
        for verb, function in ("save", trajkit.save), ("load", lambda _, path: trajkit.load(path)):
            work = {path: functools.partial(function, own, path) for own, path in zip(pair, paths)}
            seconds = list(interleave(work, repeats).values())
            note = f"{ragged.n_steps} turns, {np.median(seconds[0]) * 1e3:.0f} ms"
            report(f"{verb} {name}, time / dense", ratio(*seconds), at_most=3, note=note)


if __name__ == "__main__":
    options = arguments(__doc__).parse_args()
    time_rollouts(64 * options.scale, options.repeats)
    with tempfile.TemporaryDirectory() as folder:
        time_files(32 * options.scale, options.repeats, Path(folder))
