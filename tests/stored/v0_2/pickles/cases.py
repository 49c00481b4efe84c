"""For each file: what makes its objects, and how to go on with them once they are opened."""

import copy
import dataclasses
import random
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
from dowel import tabular

from tests.pickles_0_1.parts import Counting, Game, Walk
from tests.stored import uses
from tests.stored.v0_1.pickles import cases as old
from tests.stored_0_2 import parts
from trajkit import Collector, sampler
from trajkit.envs import spec_of
from trajkit.performance import EpisodeTracker, aggregate, log_to
from trajkit.policies import RandomPolicy
from trajkit.replay import Hindsight, PrioritizedReplayBuffer, ReplayBuffer
from trajkit.returns import RewardScaler
from trajkit.torch import to_torch

CASES = {}

# 0.1's cases, as 0.2 pickles them. Those that are left out hold a sampler or a path.
CLASSES_OF_0_1 = [
    name
    for name, (_, use) in old.CASES.items()
    if use not in (uses.sample, uses.sample_fragments) and name not in old.FILES
]


def case(file, use, make, *args, **keywords):
    CASES[file] = partial(make, *args, **keywords), use


def fields(value):
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


# Samplers and Collectors


def used_sampler(kind, worker="FragmentWorker", env=Walk, policy=old.nested, **options):
    made = kind(old.FACTORIES[worker](n_workers=2), policy(), env, **options)
    made.obtain_samples(0, 5, None)
    return made


def with_request(made):
    made.request(5, None)
    return made


def sample(made):
    with made:
        pending = None if made.pending is None else made.pending.result()
        return pending, made.total_env_steps, made.obtain_samples(1, 5, None)


def used_collector(env, policy, steps=6, n_envs=2, **options):
    made = Collector(env, policy, steps=steps, n_envs=n_envs, seed=1, **options)
    made.collect()
    return made


def collect(collector):
    with collector:
        return collector.collect()


def each(use):
    return lambda objects: {name: use(value) for name, value in objects.items()}


def in_this_process():
    return {
        "episodes": used_sampler(sampler.LocalSampler, "DefaultWorker", policy=Counting),
        "fragments": used_sampler(sampler.VecSampler),
        "same_step": used_sampler(sampler.LocalSampler, env=partial(old.vector_env, "SameStep")),
    }


def in_processes():
    return {
        "multiprocessing": with_request(used_sampler(sampler.MultiprocessingSampler)),
        "central": with_request(used_sampler(sampler.CentralSampler, "VecWorker")),
    }


def games():
    from pettingzoo.classic import tictactoe_v3

    team = {"teams": {"both": ["ann", "bob"]}, "record_state": True}
    return {
        "team": used_collector(parts.GameWithState, RandomPolicy(old.CHOICES), 4, **team),
        "whole": used_collector(Game, old.per_agent(), 4, whole_episodes=True),
        "turns": used_collector(tictactoe_v3.env, parts.first_legal, 4, 1),
    }


def tensor_collector():
    policy = old.torch_policy("logits", gymnasium.spaces.Discrete(2))
    return used_collector(parts.LosesFinals, policy, 10, allow_missing_final=True)


def with_finals(batch):
    return batch, batch.last_observation_known


def simulator(env, steps):
    return {"collector": used_collector(env, RandomPolicy(spec_of(env)), steps, 1)}


def breakout():
    """It has sticky actions."""
    make = partial(
        gymnasium.make, "ale_py:ALE/Breakout-v5", obs_type="ram", render_mode="rgb_array"
    )
    env = make()
    env.reset(seed=0)
    for action in (1, 2, 2, 3):
        env.step(action)
    return {"env": env, **simulator(make, 10)}


def play_breakout(objects):
    screen, batch = objects["env"].render(), collect(objects["collector"])
    return screen.sum((0, 1)), objects["env"].step(2)[0], batch.observations.sum(1), batch.env_infos


def drawn_cartpole():
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=0)
    env.render()
    env.unwrapped.surf = None  # it is drawn anew each time
    return {"env": env}


def draw_cartpole(objects):
    return objects["env"].step(1)[0], objects["env"].render().shape


case("samplers.ckpt", each(sample), in_this_process)
case("processes.ckpt", each(sample), in_processes)
case("games.ckpt", each(collect), games)
case(
    "tensors.ckpt", each(lambda made: with_finals(collect(made))), lambda: {"a": tensor_collector()}
)
case("mujoco.ckpt", each(collect), simulator, parts.pendulum, 6)
case("atari.ckpt", play_breakout, breakout)
case("pygame.ckpt", draw_cartpole, drawn_cartpole)

case("Collector.pickle", collect, lambda: used_collector(Walk, old.RECURRENT()))
case("Collector_of_games.pickle", each(collect), games)
case("CentralSampler.pickle", sample, used_sampler, sampler.CentralSampler)
case("MultiprocessingSampler.pickle", sample, used_sampler, sampler.MultiprocessingSampler)
case("LocalSampler.pickle", sample, used_sampler, sampler.LocalSampler)
case("VecSampler.pickle", sample, used_sampler, sampler.VecSampler)


# A learner


def learn(run):
    batch = run["collector"].collect()
    run["scaler"].update(batch)
    run["buffer"].add(batch)
    drawn = run["buffer"].sample(4)
    values = run["collector"].policy.module.linear(drawn.observations).sum(1)
    errors = values - drawn.rewards + torch.randn(4) + np.random.normal() + random.random()
    run["buffer"].update_priorities(drawn.indices, errors.abs())
    run["optimizer"].zero_grad()
    errors.square().mean().backward()
    run["optimizer"].step()
    finished = fields(run["tracker"].update(batch))
    finished.pop("episode_infos", None)  # 0.2 lacks it
    return batch, finished, run["scaler"].std, errors.detach()


def learner():
    policy = old.RECURRENT()
    random.seed(0)
    np.random.seed(0)
    run = {
        "collector": Collector(Walk, policy, steps=6, n_envs=2, seed=1),
        "optimizer": torch.optim.Adam(policy.module.parameters(), 0.1),
        "buffer": PrioritizedReplayBuffer(old.SPEC, 10, n_step=2, seed=0, device="cpu"),
        "scaler": RewardScaler(0.9),
        "tracker": EpisodeTracker(0.9),
    }
    learn(run)
    return {**run, "log": copy.copy(row_writer())}  # a copy no longer follows the log


def go_on_learning(run):
    with run["collector"]:
        return learn(run), learn(run), resume_log(run["log"])


def write_rows(*values, resume=None):
    with log_to("run", console=False, resume=resume) as write_row:
        for value in values:
            tabular.record("a", value)
            write_row()
    return write_row


def row_writer():
    return write_rows(1, 2)


def resume_log(writer):
    """The log has a row from after the writer was saved."""
    Path("run").mkdir(exist_ok=True)
    Path("run/progress.csv").write_bytes(b"a\n1\n2\n99\n")
    write_rows(3, resume=writer)
    return Path("run/progress.csv").read_text(encoding="utf-8")


case("learner.ckpt", go_on_learning, learner)
case("RowWriter.pickle", resume_log, row_writer)


# Data


def fed(method, consumer, env, policy, **options):
    """An object that has taken one batch, with the batch that continues its open episodes."""
    with Collector(env, policy, steps=10, n_envs=2, seed=1, **options) as collector:
        getattr(consumer, method)(collector.collect())
        return consumer, collector.collect()


def goal_buffer():
    hindsight = Hindsight(parts.closeness, strategy="episode", compute_terminated=parts.has_arrived)
    buffer = ReplayBuffer(spec_of(parts.Reach), 16, n_step=2, seed=0, hindsight=hindsight)
    return fed("add", buffer, parts.Reach, RandomPolicy(old.SPEC))


def add_and_sample(pair):
    buffer, batch = pair
    buffer.add(batch)
    return buffer.sample(6), fields(buffer.sample_sequences(2, 5, cross_episodes=True))


def sequences():
    return goal_buffer()[0].sample_sequences(2, 5, cross_episodes=True)


def trackers():
    return {
        "scores": fed("update", EpisodeTracker(0.9), parts.Reach, RandomPolicy(old.SPEC)),
        "games": fed("update", EpisodeTracker(0.9), Game, old.per_agent()),
    }


def statistics():
    return {"scores": uses.track(trackers()["scores"]), **uses.track(trackers()["games"])}


def figures(ended):
    if isinstance(ended, dict):
        return each(figures)(ended)
    return ended, ended.scores, ended.stream_ids, ended.game_ids


def player():
    worker = old.PLAYERS(n_envs=2, timesteps_per_call=2)(0)
    worker.update_agent(old.per_agent())
    worker.update_env(Game)
    worker.rollout()
    return worker


def tensor_data():
    batch = collect(tensor_collector())
    return batch, to_torch(batch)


LOGS = [{"Iteration": [0, 1], "Score": [0, score]} for score in (1, 3)]
case("Hindsight.pickle", add_and_sample, goal_buffer)
case("SequenceSample.pickle", fields, sequences)
case("EpisodeTracker.pickle", each(lambda pair: figures(uses.track(pair))), trackers)
case("EpisodeStatistics.pickle", figures, statistics)
case("Aggregate.pickle", lambda curve: curve._asdict(), aggregate, LOGS, "Score")
case("MultiAgentWorker.pickle", uses.roll, player)
case("tensor_batch.pickle", lambda pair: (with_finals(pair[0]), pair[1].actions), tensor_data)
