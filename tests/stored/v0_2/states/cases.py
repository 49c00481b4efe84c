"""For each checkpoint and pickle: what makes its object, and how to go on once it is opened."""

import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete

from tests.pickles_0_1.parts import GlobalNoise
from tests.stored import live_parts, outside_parts, parts, setups, suspects, torch_parts, uses
from tests.stored.setups import ENVS, GAMES, POLICIES, ROUNDING, TENSOR_ENVS, make_sampler
from tests.stored.v0_2.batches import cases as runs
from trajkit import Collector, load_checkpoint, sampler, save_checkpoint
from trajkit.envs import bound_actions
from trajkit.policies import LinearSchedule, RandomPolicy
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer

CASES = {}
BOTH, CHECKPOINT = (".ckpt", ".pickle"), (".ckpt",)


class Case(NamedTuple):
    """A checkpoint that `is_exact` goes on as the run that saved it did."""

    make: Callable
    use: Callable
    group: str
    starts_processes: bool
    tolerance: float
    is_exact: bool
    needs: str | None

    def go_on(self, path):
        setups.seed_globals(1)
        if path.suffix == ".ckpt":
            return self.use(load_checkpoint(path)["value"])
        return self.use(pickle.loads(path.read_bytes()))


def archive_of(group):
    return Path(__file__).with_name(f"{group}.tar.xz")


def case(name, use, make, suffixes=BOTH, group="plain", tolerance=0, is_exact=True, needs=None):
    """The first word of the name says where the envs run."""
    where = name.partition("-")[0]
    group = "ray" if where == "ray" else group
    for suffix in suffixes:
        assert name + suffix not in CASES, name
        facts = group, where in runs.REMOTE, tolerance, is_exact, needs
        CASES[name + suffix] = Case(make, use, *facts)


def reloaded(make):
    """Makes an object that has been loaded from a checkpoint, and not used since."""

    def make_and_load():
        save_checkpoint("first.ckpt", exact=True, value=(value := make()))
        getattr(value, "close", lambda: None)()
        return load_checkpoint("first.ckpt")["value"]

    return make_and_load


# Samplers


def used(*args, then=None, **keywords):
    """Makes a sampler that has sampled twice, and so has open episodes if it gives fragments."""

    def make():
        made = make_sampler(*args, **keywords)
        made.obtain_samples(0, 1, None)
        made.obtain_samples(1, 14, None)
        if then:
            then(made)
        return made

    return make


def sample(made, update=None):
    with made:
        results = [made.env_spec, made.total_env_steps]
        if made.pending is not None:
            error = made.pending.exception()
            results.append(type(error).__name__ if error else made.pending.result())
        results += [made.obtain_samples(0, 1, None), made.obtain_samples(1, 20, update)]
        return results, made.obtain_exact_trajectories(1, None), made.total_env_steps


def sample_and_update(made):
    return sample(made, {"gain": 3})


def sample_rollouts(made):
    with made:
        return [made.obtain_samples(itr, 9, None) for itr in range(2)], made.total_env_steps


def restart(made):
    """A refused update restarts the workers, from the updates that the sampler has kept."""
    with made:
        first = made.obtain_samples(0, 1, None)
        failure = runs.failure(made, lambda: made.obtain_samples(0, 1, None, parts.Refused()))
        return first, failure, made.obtain_samples(0, 30, None)


def update(made):
    made.obtain_samples(0, 1, [parts.Mindful(2), None], sampler.SetTaskUpdate(parts.Stroll, 1.0))
    made.obtain_samples(0, 1, [None, {"gain": 0.25}], [None, parts.Stroll(-1.0)])
    made.obtain_samples(0, 1, None, [sampler.ExistingEnvUpdate(parts.Stroll(2.0)), None])
    made.obtain_samples(0, 1, None, parts.Windier())


def request(made):
    made.request(20, {"gain": 2})


def take_request(made):
    made.request(20, None).result()


def fail_request(made):
    fuse = Path("fuse")
    made.obtain_samples(0, 1, None, [None, partial(parts.Fragile, fuse.name, False)])
    fuse.touch()
    assert made.request(40, None).exception()


def refuse_update(made):
    runs.failure(made, lambda: made.obtain_samples(0, 1, None, [None, parts.Refused()]))


def script_env():
    """A class that a script defines. It has no methods, which would be stored as bytecode."""
    made = type("Breezy", (parts.Stroll,), {"__module__": "__main__"})
    sys.modules["__main__"].Breezy = made
    return made


def without_script(use):
    def use_and_forget(value):
        with contextlib.suppress(AttributeError):
            del sys.modules["__main__"].Breezy
        return use(value)

    return use_and_forget


for kind in setups.SAMPLERS:
    for worker in ("episodes", "fragments"):
        case(f"{kind}-{worker}", sample_and_update, used(kind, worker, parts.Gusty))
    case(f"{kind}-updated", restart, used(kind, "fragments", then=update))
    case(f"{kind}-request", sample, used(kind, "fragments", then=request), CHECKPOINT)
    case(f"{kind}-reloaded", sample, reloaded(used(kind, "fragments")))
    case(f"{kind}-unused", sample, partial(make_sampler, kind, "default"), CHECKPOINT)
    uncaptured = used(kind, "fragments", [parts.Locked, parts.Stroll])
    case(f"{kind}-inexact", sample, uncaptured, CHECKPOINT, is_exact=False)
for kind in ("local", "processes", "overlap"):
    half_captured = used(kind, "fragments", live_parts.tallied)
    case(f"{kind}-inexact_in_wrapper", sample, half_captured, CHECKPOINT, is_exact=False)
    case(f"{kind}-failed", sample, used(kind, "fragments", then=fail_request), CHECKPOINT)
    case(f"{kind}-refused", sample, used(kind, "fragments", then=refuse_update), CHECKPOINT)
    case(f"{kind}-large", sample, used(kind, "fragments", parts.Filmed), CHECKPOINT)
for kind in ("local", "processes"):
    for worker in runs.CUSTOM:
        if kind == "local" or worker in ("handmade", "counting_fragments"):
            case(f"{kind}-{worker}", sample_rollouts, used(kind, worker))
    case(f"{kind}-rebuilt", sample, used(kind, "fragments", live_parts.Rebuilt(1.0)))
    case(f"{kind}-held_generator", sample, used(kind, "fragments", policy=GlobalNoise))
    case(
        f"{kind}-script",
        without_script(sample),
        lambda kind=kind: used(kind, "fragments", script_env())(),
    )
for kind in ("vec", "central", "overlap"):
    case(f"{kind}-two_policies", sample, used(kind, "fragments", policy=runs.two_policies))
case("local-delivered", sample, used("local", "fragments", then=take_request), CHECKPOINT)
case("local-limit", sample, used("local", "ticks", limit=3))
case("overlap-vector_env", sample, used("overlap", "fragments", ENVS["sync_NextStep"]), CHECKPOINT)
case("overlap-text", sample, used("overlap", "fragments", parts.Worded), CHECKPOINT)

for name, env in ENVS.items():
    if name not in ("single", "global", "large"):
        case(f"local-{name}_env", sample, used("local", "fragments", env), CHECKPOINT)
for name in ("sync_NextStep", "native_SameStep", "native_Disabled"):
    make = used("vec", "episodes", ENVS[name], n_workers=1)
    case(f"vec-episodes-{name}", sample, make)
case(
    "local-vector_instance",
    sample,
    lambda: used("local", "fragments", parts.Strolls("NextStep"), n_workers=1)(),
)
for (name, env), on_device in product(TENSOR_ENVS.items(), (False, True)):
    make = used("vec", "fragments", env, POLICIES["torch_recurrent"], 1, on_device=on_device)
    case(f"vec-{name}" + "-on_device" * on_device, sample, make)
case(
    "local-no_finals",
    sample,
    used("local", "fragments", partial(torch_parts.Simulator, False), allow_missing_final=True),
)

for name, policy in POLICIES.items():
    if name != "mindful":
        make = used("local", "fragments", policy=policy, n_workers=1)
        # In 0.2, a sampler in this process could not pickle these modules.
        suffixes = CHECKPOINT if name in ("torch_scripted", "torch_parametrized") else BOTH
        case(f"local-{name}_policy", sample, make, suffixes, tolerance=runs.tolerance_of(name))
for name in ("torch_scripted", "torch_parametrized"):
    make = used("processes", "fragments", policy=POLICIES[name], n_workers=1)
    case(f"processes-{name}_policy", sample, make)
case(
    "overlap-torch_recurrent_policy",
    sample,
    used("overlap", "fragments", policy=POLICIES["torch_recurrent"]),
)

for (name, game), worker in product(GAMES.items(), runs.PLAYERS):
    policy = setups.chooser if "team" in worker else setups.per_agent
    case(f"local-{worker}-{name}", sample, used("local", worker, game, policy, 1))
case("vec-moves", sample, used("vec", "moves", parts.Turns, setups.chooser))
case("processes-moves", sample, used("processes", "team_moves", parts.Turns, setups.chooser))


# Checks that are under way


def after_ticks(env, n_ticks, policy=parts.Mindful):
    def make():
        made = make_sampler("local", "ticks", env, policy, 1)
        for itr in range(n_ticks):
            made.obtain_samples(itr, 1, None)
        return made

    return make


def complaints(made):
    """In which later call each warning or error comes, and how it begins."""
    results = []
    with made, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning, module="trajkit|tests")
        for itr in range(31):
            try:
                if itr < 30:
                    made.obtain_samples(itr, 1, None)
                else:
                    made.obtain_exact_trajectories(4, None)
            except ValueError as error:
                return [*results, (itr, "error", str(error)[:40])]
            results += [(itr, "warning", str(each.message)[:40]) for each in caught]
            caught.clear()
    assert results
    return results


for name, (env, n_ticks) in {
    "looping": (suspects.Looping, 7),
    "looping_lanes": (suspects.looping_lanes, 7),
    "relapsing": (suspects.Relapsing, 7),
    "hasty": (suspects.Hasty, 5),
    "freezing": (suspects.Freezing, 7),
    "generous": (partial(suspects.Generous, "NextStep"), 9),
    "generous_undeclared": (suspects.Generous, 9),
    "mortal": (partial(suspects.Mortal, "NextStep"), 9),
    "scaled_lanes": (suspects.scaled_lanes, 1),
}.items():
    case(f"checks-{name}", complaints, after_ticks(env, n_ticks), CHECKPOINT)
for name in ENVS:
    if name.startswith(("single", "sync_N", "sync_S", "sync_D", "native", "undeclared")):
        case(f"checks-first_tick-{name}", sample, after_ticks(ENVS[name], 1), CHECKPOINT)


# Workers without a sampler


def worker_after(n_ticks, *args):
    """Makes a worker that has done a rollout, and so many ticks of the next."""

    def make():
        made = setups.make_worker(*args)
        made.rollout()
        if n_ticks:
            made.start_rollout()
        for _ in range(n_ticks):
            made.step_rollout()
        return made

    return make


def equip(env, policy):
    def equip_and_roll(worker):
        worker.update_agent(policy())
        worker.update_env(env)
        return uses.roll(worker)

    return equip_and_roll


def replace_policy(make, policy):
    (made := make()).update_agent(policy())
    return made


def fresh_worker(worker):
    return setups.factory(worker)(1)


for name, (worker, env, policy) in {
    "default": ("default", parts.Gusty, parts.OneByOne),
    "episodes": ("episodes", parts.Nested, parts.Mindful),
    "fragments": ("fragments", parts.Stroll, parts.OneByOne),
    "large": ("fragments", parts.Filmed, parts.Mindful),
    "subclass": ("counting_fragments", parts.OldStyle, parts.Mindful),
    "undeclared": ("fragments", parts.Strolls, parts.Mindful),
    "vector_episodes": ("episodes", ENVS["sync_SameStep"], parts.Mindful),
    "simulator": ("fragments", torch_parts.Simulator, POLICIES["torch_recurrent"]),
    "games": ("games", parts.Turns, setups.per_agent),
    "moves": ("moves", parts.Race, setups.per_agent),
    "team_moves": ("team_moves", parts.Turns, setups.chooser),
}.items():
    if name in ("default", "fragments", "subclass", "games", "team_moves"):
        case(f"worker-{name}-fresh", equip(env, policy), partial(fresh_worker, worker))
        make = partial(replace_policy, worker_after(0, worker, env, policy), policy)
        case(f"worker-{name}-new_policy", uses.roll, make)
    case(f"worker-{name}-equipped", uses.roll, partial(setups.make_worker, worker, env, policy))
    case(f"worker-{name}-between", uses.roll, worker_after(0, worker, env, policy))
    case(f"worker-{name}-mid_rollout", uses.finish_rollout, worker_after(2, worker, env, policy))
case("worker-handmade", uses.roll, worker_after(0, "handmade"))


# Collectors and evaluators


def collector(env, policy, **options):
    def make():
        made = Collector(env, policy(), steps=12, n_envs=2, seed=3, **options)
        made.collect()
        return made

    return make


def collect(made):
    with made:
        return made.collect(), made.collect()


def train(pair):
    """The optimizer must still hold the policy's parameters."""
    made, optimizer = pair
    made.policy.module(torch.ones(1, 2))["action"].sum().backward()
    optimizer.step()
    return collect(made)


def with_optimizer(policy):
    made = collector(parts.Stroll, policy)()
    return made, torch.optim.SGD(made.policy.module.parameters(), 0.25)


def used_evaluator(tasks, worker):
    runs.meta_evaluated(made := runs.meta_evaluator(tasks, worker))
    return made


case("collector-function", collect, collector(parts.Stroll, POLICIES["function"]))
case("collector-copied_policy", collect, collector(runs.WINDS, parts.OneByOne))
case(
    "collector-whole", collect, collector(ENVS["sync_NextStep"], parts.Mindful, whole_episodes=True)
)
case("collector-reloaded", collect, reloaded(collector(parts.Turns, setups.per_agent)))
case("processes-collector", collect, collector(parts.Stroll, parts.Mindful, n_workers=2))
for name in ("torch_scripted", "torch_parametrized"):
    case(f"collector-{name}", train, partial(with_optimizer, POLICIES[name]), CHECKPOINT)
for (name, tasks), worker in zip(runs.TASK_SAMPLERS.items(), ("default", "episodes", "fragments")):
    case(f"meta-{name}", runs.meta_evaluated, partial(used_evaluator, tasks, worker))
case(
    "meta-unused", runs.meta_evaluated, partial(runs.meta_evaluator, runs.TASK_SAMPLERS["set_task"])
)


# Envs


def stepped(make_env, action):
    def make():
        env = make_env()
        env.reset(seed=0)
        env.step(action)
        return env

    return make


def drawing_tools(env):
    return env.window.get_size(), env.font.size, env.clock.get_time(), uses.step_once(env)


def play_breakout(env):
    return env.render().sum((0, 1)), [env.step(action)[0] for action in (3, 0, 2)]


def breakout_sampler(kind):
    """Its env is an instance, whose emulator a checkpoint has restored."""
    env = reloaded(stepped(live_parts.breakout, 1))()
    return used(kind, "ticks", env, partial(RandomPolicy, Discrete(4)), 1, 20)()


BIG_MOVE = np.array([0.5, -9], np.float32)
for name, (env, action) in {
    "single": (parts.Stroll, BIG_MOVE),
    "vector": (ENVS["native_NextStep"], 9 * uses.ROWS),
}.items():
    for rescale in (False, True):
        make = stepped(lambda e=env, r=rescale: bound_actions(e(), rescale=r), action)
        case(f"env-{name}-" + ("rescaled" if rescale else "clipped"), uses.step_with(action), make)
case("local-bounded", sample, used("local", "fragments", setups.bounded))
case("local-bounded_old_style", sample, used("local", "ticks", setups.bounded(parts.OldStyle)))
case("local-named_tasks", sample, used("local", "ticks", runs.named_tasks(), POLICIES["random"]))
case("env-drawn", drawing_tools, stepped(live_parts.Drawn, BIG_MOVE), CHECKPOINT, needs="pygame")
RESTORED = reloaded(stepped(live_parts.breakout, 1))
case("env-restored_emulator", play_breakout, RESTORED, CHECKPOINT, needs="ale_py")
for kind in ("local", "processes"):
    make = partial(breakout_sampler, kind)
    case(f"{kind}-restored_emulator", sample_rollouts, make, needs="ale_py")


def push(env):
    return [env.step(PUSHES)[:4] for _ in range(6)]


OUTSIDE = {"group": "outside", "tolerance": 2e-3}
PUSHES = np.full((2, 1), 0.25, np.float32)
for name, env in setups.JAX_ENVS.items():
    case(f"env-{name}", push, stepped(env, PUSHES), (".pickle",), **OUTSIDE)
    for on_device in (True, False) if name == "gymnax" else (True,):
        make = used("vec", "fragments", env, lambda: outside_parts.push, 1, on_device=on_device)
        suffixes = BOTH if name == "gymnax" else CHECKPOINT
        case(f"vec-{name}" + "-on_device" * on_device, sample_rollouts, make, suffixes, **OUTSIDE)
REFUSED_LATER = after_ticks(live_parts.gymnax_wrapper, 1, lambda: outside_parts.push)
case("checks-gymnax_wrapper", complaints, REFUSED_LATER, CHECKPOINT, **OUTSIDE)
for kind in ("local", "processes"):
    case(f"{kind}-unity", sample_rollouts, used(kind, "moves", *runs.UNITY), group="outside")
case("worker-unity", uses.finish_rollout, worker_after(2, "moves", *runs.UNITY), group="outside")


# Results, of classes that have no public name


def distributions():
    outputs = {"mean": torch.ones(1, 2), "log_std": torch.zeros(2)}, {"logits": torch.eye(3)}
    return [setups.torch_policy(next(iter(own))).distribution(own) for own in outputs]


case(
    "distributions",
    lambda made: [each.entropy().numpy() for each in made],
    distributions,
    (".pickle",),
    tolerance=ROUNDING,
)


# Replay buffers in a directory

# A buffer is loaded into the absolute path that it had. On Linux this one moves with the test.
DIRECTORY = "/proc/self/cwd/steps"


def buffer_in_directory(kind, **options):
    with Collector(parts.Stroll, parts.Mindful(), steps=12, n_envs=2, seed=3) as made:
        buffer = kind(setups.SPEC, 16, n_step=2, seed=0, directory=DIRECTORY, **options)
        buffer.add(made.collect())
        buffer.add(made.collect())
        return buffer, made.collect()


case(
    "buffer",
    uses.add_and_sample,
    partial(buffer_in_directory, ReplayBuffer, frame_stack=2, discount=0.5),
)
case(
    "buffer-prioritized",
    uses.add_and_sample,
    partial(buffer_in_directory, PrioritizedReplayBuffer, beta=LinearSchedule(0.5, 1, 64)),
    tolerance=ROUNDING,
)
