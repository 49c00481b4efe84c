"""For each stored item: how it is written, and how to go on with it once it is opened.

Most objects are those of the earlier releases' tables. None of these may change or go.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gymnasium
import numpy as np
import torch
import torch.distributed as dist
from gymnasium.spaces import Box, Dict, Discrete

import trajkit
from tests.performance.stories import logged
from tests.stored import V0_3, setups, subclasses, uses
from tests.stored import parts as strolls
from tests.stored.later import LATER, logits
from tests.stored.test_new_pickles import HANDED_OUT
from tests.stored.v0_1.pickles import cases as first
from tests.stored.v0_1.pickles import paths
from tests.stored.v0_2.pickles import cases as second
from tests.stored.v0_2.states import cases as states
from tests.stored.v0_3 import parts
from tests.text.parts import play
from trajkit import Collector, EnvSpec, TrajectoryBatch, text
from trajkit.envs import from_jax
from trajkit.io import Dataset, from_lerobot, from_minari, to_lerobot, to_minari
from trajkit.performance import log_to, read_log
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer
from trajkit.testing import make_awkward_batch, make_trajectory_batch

ARCHIVE = V0_3 / "files.tar.xz"
_FIELDS = (
    "env_spec observations last_observations actions rewards step_types lengths env_infos "
    "agent_infos episode_infos last_agent_infos history provenance last_observation_known "
    "is_whole"
)


class Case(NamedTuple):
    """Each function runs in the item's own directory.

    Attributes:
        write: Makes an object, stores it, and returns it.
        read: Opens what was stored.
        use: Goes on with either, and returns what came of it.
    """

    write: Callable
    read: Callable
    use: Callable


CASES = {}


def plain(value):
    """The value with each batch as a dict of all its fields, and lists for columns of objects."""
    if isinstance(value, TrajectoryBatch):
        totals = dict(value.episode_totals)
        if "rewards" in totals:  # rows share arrays, in a way that means nothing
            cells = zip(totals["rewards"], totals.pop("span"))
            totals["rewards"] = [cell[start:stop] if stop else [] for cell, (start, stop) in cells]
        value = {name: getattr(value, name) for name in _FIELDS.split()} | {"totals": totals}
    if isinstance(value, Mapping) and not hasattr(value, "spaces"):
        return {key: plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple) or (type(value) is np.ndarray and value.dtype == object):
        return list(map(plain, value))
    return value


def stored(name, make, save, read, use=uses.itself):
    def write():
        save(value := make())
        return value

    assert name not in CASES, name
    CASES[name] = Case(write, read, use)


# Files


def fragments(env=strolls.Stroll, policy=strolls.Mindful, **options):
    with Collector(env, policy(), steps=6, n_envs=2, seed=3, **options) as collector:
        return [collector.collect() for _ in range(4)]


def with_totals(env=strolls.Stroll, policy=strolls.Mindful):
    """The batches that end episodes of which they lack the start."""
    found = fragments(env, policy)[1:]
    assert any(own.episode_totals for each in found for own in agents_of(each))
    return found


def agents_of(batch):
    return batch.values() if isinstance(batch, Mapping) else [batch]


def with_log(batch):
    return batch, logged(batch, 0.5)


def file(name, make, use=uses.itself):
    stored(
        f"file/{name}",
        make,
        lambda value: trajkit.save(value, "a.traj"),
        partial(trajkit.load, "a.traj"),
        use,
    )


def append_all(batches):
    dataset = Dataset("a.traj", "a")
    for batch in batches:
        dataset.append(batch)


def dataset(name, make):
    def use(batches):
        return list(map(with_log, batches))

    stored(f"dataset/{name}", make, append_all, lambda: list(Dataset("a.traj").batches()), use)


def filled(kind, **options):
    buffer = kind(setups.SPEC, 16, n_step=2, seed=0, **options)
    for batch in fragments()[:3]:
        buffer.add(batch)
    if kind is PrioritizedReplayBuffer:
        buffer.update_priorities(buffer.sample(3).indices, np.array([1.0, 5.0, 9.0]))
    return buffer


def add_and_sample(buffer):
    return uses.add_and_sample((buffer, fragments()[3]))


def write_log():
    rows = {"Iteration": [0.0, 1.0], "Loss": [np.nan, 0.25], "Note": ["007", '=a, "é"\nb']}
    rows |= {"Sizes": ["64,128", "True"], "Loss/a b": [1e-30, -np.inf]}
    with log_to(".", console=False) as write_row:
        for index in range(2):
            write_row({key: values[index] for key, values in rows.items()})
    return rows


def as_lists(log):
    return {key: np.asarray(values).tolist() for key, values in log.items()}


def demonstrations():
    seen = Dict({"state": Box(-1, 1, (2,)), "images.top": Box(0, 255, (4, 6, 3), np.uint8)})
    return make_trajectory_batch([2, 3], ["terminal", "timeout"], EnvSpec(seen, Box(-1, 1, (2,))))


def steps_of(batch):
    """LeRobot adds infos of its own."""
    names = "observations last_observations actions rewards step_types agent_infos"
    spaces = batch.env_spec.observation_space, batch.env_spec.action_space
    return [getattr(batch, name) for name in names.split()], batch.last_observation_known, spaces


file("totals", lambda: with_totals()[1], with_log)
file("games", lambda: with_totals(strolls.Turns, setups.per_agent)[2], with_log)
file("text", play, with_log)
file("strings", lambda: fragments(strolls.Worded)[1])
file("nested", partial(make_awkward_batch, "dict"))
file("unknown_finals", lambda: second.collect(second.tensor_collector()))
file("replay", partial(filled, ReplayBuffer, frame_stack=2), add_and_sample)
file("prioritized_replay", partial(filled, PrioritizedReplayBuffer), add_and_sample)
file("replay_from_directory", partial(filled, ReplayBuffer, directory="steps"), add_and_sample)
dataset("totals", fragments)
dataset("text", lambda: [play(), play(seed=1)])
CASES["log/progress"] = Case(write_log, partial(read_log, "."), as_lists)
stored(
    "lerobot/demonstrations",
    demonstrations,
    partial(to_lerobot, path="demos", fps=10, task="Stack"),
    partial(from_lerobot, "demos"),
    steps_of,
)
stored(
    "minari/episodes",
    lambda: fragments(whole_episodes=True)[0],
    lambda batch: to_minari(batch, "strolls-v0"),
    partial(from_minari, "strolls-v0"),
    lambda batch: (steps_of(batch), batch.env_infos),
)


# Pickles


def pickled(name, make, use):
    def read():
        return paths.loads(Path("a.pickle").read_bytes())

    def write():
        Path("a.pickle").write_bytes(paths.dumps(value := make()))
        # A sampler's pickle starts new episodes, and a writer would go on following its log.
        differs = use in SAMPLING or name in ("Collector_of_games", "RowWriter")
        return read() if differs else value

    CASES[f"pickle/{name}"] = Case(write, read, use)


def language_model():
    return text.TransformersModel(parts.LanguageModel(2, 1), temperature=0.75)


def jax_policy():
    from trajkit.jax import JaxPolicy

    params = {"gain": np.float32(-0.25), "log_std": np.full(2, -1, np.float32)}
    return JaxPolicy(parts.gaussian, params, setups.SPEC, seed=0)


def jax_results():
    from trajkit.jax import JaxPolicy, to_jax

    ones = np.ones((3, 2), np.float32)
    chooser = JaxPolicy(logits, ones[0], Discrete(2), seed=0)
    gaussian = jax_policy().distribution({"mean": ones, "log_std": -ones})
    return to_jax(fragments()[1]), chooser.distribution({"logits": uses.ROWS}), gaussian


def read_jax_results(results):
    data, *distributions = results
    return data.observations, data.rewards, [(own.mode(), own.entropy()) for own in distributions]


def jax_env():
    return from_jax(parts.reset, parts.step, setups.SPEC, 2)


SAMPLING = uses.sample, uses.sample_fragments, second.sample, second.collect
PICKLES = {
    **first.CASES,
    **{name.removesuffix(".pickle"): c for name, c in second.CASES.items() if "pickle" in name},
    **{name: case for name, case in HANDED_OUT.items() if name not in ("lambdas", "directory")},
    **LATER,
    "Chat": (partial(text.Chat, parts.Tokenizer(), "Be brief."), LATER["Chat"][1]),
    "TransformersModel": (language_model, lambda own: (own.temperature, own.model.bias.tolist())),
    "jax_env": (states.stepped(jax_env, uses.ROWS[:2]), lambda env: env.step(uses.ROWS[1:])[:4]),
    "jax_results": (jax_results, read_jax_results),
    **{f"subclass-{cls.__name__}": case for cls, case in subclasses.GO_ON.items()},
    "replay_in_directory": (partial(filled, ReplayBuffer, directory="steps"), add_and_sample),
}
del PICKLES["RaySampler"]  # its state is that of the others, and only its name is its own
for name, (make, use) in PICKLES.items():
    pickled(name, make, use)


# Checkpoints


def read_checkpoint():
    return trajkit.load_checkpoint("a.ckpt")["value"]


def checkpoint(name, make, use):
    def save(value):
        trajkit.save_checkpoint("a.ckpt", value=value)

    stored(f"checkpoint/{name}", make, save, read_checkpoint, use)


def go_on(collector):
    """The episodes that were open are logged whole, and the global generators go on too."""
    with collector:
        return [with_log(collector.collect()) for _ in range(2)], setups.draw_globals()


def steered(**options):
    collector = states.collector(strolls.Stroll, strolls.Mindful, **options)()
    collector.set_attr("wind", [0.5, -1.0])
    collector.collect()
    collector.call("set_task", 0.25)
    collector.set_attr("wind", [1.0, -0.5])
    return collector


def go_on_in_new_envs(collector):
    """A refused update restarts the workers, which then repeat the commands."""
    results = collector.get_attr("wind"), collector.collect()
    return results, states.restart(collector.sampler)[2]


def changed_policy(**options):
    """One change has reached the workers, and one has not."""
    collector = states.collector(strolls.Stroll, setups.POLICIES["torch_recurrent"], **options)()
    weight = collector.policy.module.scale.weight
    with torch.no_grad():
        weight /= 2
        collector.collect()
        weight += 0.25
    return collector


def distributed():
    """A module that a job of one rank saves. It is opened outside any job."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    module = torch.nn.Linear(2, 1)
    trajkit.save_checkpoint("a.ckpt", value=torch.nn.parallel.DistributedDataParallel(module))
    dist.destroy_process_group()
    return module


def made_by_id():
    """The env's `spec` holds its constructor, which only the worker's process opens."""
    spec = gymnasium.envs.registration.EnvSpec("Stroll-v0", strolls.Stroll)
    with mock.patch.dict(gymnasium.registry, {spec.id: spec}):
        return states.collector(partial(gymnasium.make, spec.id), strolls.Mindful, n_workers=2)()


def run_script():
    shutil.copy(Path(__file__).with_name("script.py"), ".")
    return json.loads(subprocess.check_output([sys.executable, "script.py"]))


for name in ("samplers", "tensors", "learner", "processes", "mujoco", "atari", "pygame"):
    checkpoint(name, *second.CASES[f"{name}.ckpt"])
for name in (
    *("local-updated", "local-request", "local-handmade", "local-counting_fragments"),
    *("local-sync_NextStep_env", "local-team_moves-turns", "local-torch_parametrized_policy"),
    *("vec-tensors_SameStep-on_device", "vec-simulator", "worker-moves-mid_rollout"),
    *("processes-updated", "processes-moves", "central-fragments", "overlap-updated"),
    *("local-torch_scripted_policy", "env-drawn"),
):
    checkpoint(name, *states.CASES[f"{name}.ckpt"][:2])
checkpoint("collector", states.collector(strolls.Gusty, strolls.Mindful), go_on)
checkpoint("views", states.collector(parts.Viewed, strolls.Mindful), go_on)
checkpoint("game", states.collector(strolls.Turns, setups.per_agent), go_on)
checkpoint("jax", lambda: states.collector(jax_env(), jax_policy)(), go_on)
checkpoint("changed_policy", changed_policy, go_on)
checkpoint("processes-changed_policy", partial(changed_policy, n_workers=2), go_on)
checkpoint("steered", steered, go_on_in_new_envs)
checkpoint("processes-steered", partial(steered, n_workers=2), go_on_in_new_envs)
checkpoint("processes-made_by_id", made_by_id, go_on)
CASES["checkpoint/distributed"] = Case(
    distributed, read_checkpoint, lambda module: module(torch.ones(3, 2)).detach()
)
checkpoint("replay_in_directory", *states.CASES["buffer.ckpt"][:2])
SCRIPT = "checkpoint/processes-script"  # the only one with code by value
CASES[SCRIPT] = Case(run_script, run_script, uses.itself)
