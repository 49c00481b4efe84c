"""Seeded runs, each of which returns all that it sampled. Stored results depend on every line."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
from dowel import tabular

from tests.stored import outside_parts, parts, setups, torch_parts
from tests.stored.setups import ENVS, GAMES, POLICIES, ROUNDING, TENSOR_ENVS, make_sampler
from trajkit import Collector, evaluate, sampler
from trajkit.envs import GridWorldEnv, NamedTask, spec_of
from trajkit.evaluation import MetaEvaluator, obtain_evaluation_samples, rollout
from trajkit.policies import EpsilonGreedy, FixedPolicy, RandomPolicy

CASES = {}
IN_PROCESS = ("local", "vec")
REMOTE = ("processes", "central", "overlap", "ray")
BUILT_IN = ("default", "episodes", "fragments")
CUSTOM = ("handmade", "counting_episodes", "counting_fragments", "impatient", "halving")
PLAYERS = ("games", "moves", "team_games", "team_moves")


class Case(NamedTuple):
    """Its `group` is that of its archive: `plain`, `ray` or `outside`."""

    call: Callable
    group: str
    starts_processes: bool
    tolerance: float

    def run(self):
        """The results, and the caller's global generators after them."""
        setups.seed_globals()
        return self.call(), setups.draw_globals()


def archive_of(group):
    return Path(__file__).with_name(f"{group}.tar.xz")


def case(name, call, *args, group="plain", tolerance=0, **keywords):
    """The first word of the name says where the envs run."""
    assert name not in CASES, name
    where = name.partition("-")[0]
    group = "ray" if where == "ray" else group
    CASES[name] = Case(partial(call, *args, **keywords), group, where in REMOTE, tolerance)


def tolerance_of(policy):
    return ROUNDING if policy in setups.ROUNDED_POLICIES else 0


# Samplers


def sampling(script, kind, worker, *args, note="", **keywords):
    def run(**keywords):
        with make_sampler(kind, worker, *args, **keywords) as made:
            return made.env_spec, list(script(made)), made.total_env_steps

    case("-".join(filter(None, [kind, worker, script.__name__, note])), run, **keywords)


def fragments(made):
    for itr, budget in enumerate([1, 30, 1]):
        yield made.obtain_samples(itr, budget, None)


def calls(made):
    yield from fragments(made)
    yield made.obtain_exact_trajectories(2, None)
    yield made.obtain_samples(3, 9, None)


def requests(made):
    for gain in (1, 2):
        future = made.request(20, {"gain": gain})
        yield future.result()
    yield made.obtain_samples(0, 1, None)
    yield made.request(1, None, partial(parts.Stroll, 1.0)).result()
    yield made.obtain_exact_trajectories(4, {"gain": 0.25})


def updates(made):
    one_gain, two_gains = [None, {"gain": 2}], [{"gain": 0.25}, {"gain": 1}]
    for update in ({"gain": 1}, one_gain, parts.Mindful(3), [parts.Mindful(0), None], two_gains):
        yield made.obtain_samples(0, 1, update)
    yield made.obtain_samples(0, 1, parts.OneByOne())
    for update in (
        partial(parts.Stroll, 1.0),
        parts.Windier(),
        [None, parts.Stroll(-1.0)],
        sampler.SetTaskUpdate(parts.Stroll, 0.25),
        [sampler.SetTaskUpdate(parts.Stroll, 2.0), sampler.NewEnvUpdate(parts.Stroll)],
        [sampler.ExistingEnvUpdate(parts.Stroll(wind)) for wind in (3.0, 4.0)],
        sampler.EnvUpdate(),
    ):
        yield made.obtain_samples(0, 1, None, update)
    yield made.obtain_exact_trajectories(1, parts.Mindful(), parts.Stroll)


def lane_updates(made):
    yield made.obtain_samples(0, 1, None)
    winds = [partial(parts.Stroll, wind) for wind in (1.0, 2.0, 3.0)]
    for update in ([winds, None], [[None, parts.Windier(), None], winds[0]], ENVS["sync_SameStep"]):
        yield made.obtain_samples(0, 1, None, update)
    yield made.obtain_samples(0, 1, None, parts.Stroll)


def game_updates(made):
    yield made.obtain_samples(0, 1, None)
    yield made.obtain_samples(0, 1, {"gain": 0.25})
    yield made.obtain_samples(0, 1, [None, setups.chooser()])
    yield made.obtain_samples(0, 1, None, [parts.Turns, None])


def failure(made, call):
    try:
        call()
    except (ZeroDivisionError, sampler.WorkerError) as error:
        return type(error).__name__, made.total_env_steps
    raise AssertionError("It did not fail")


def errors(made):
    fuse = Path("fuse").absolute()
    yield made.obtain_samples(0, 1, None, [None, partial(parts.Fragile, str(fuse), False)])
    fuse.touch()
    yield failure(made, lambda: made.obtain_samples(0, 40, {"gain": 1}))
    yield made.obtain_samples(0, 1, None)
    yield failure(made, lambda: made.obtain_samples(0, 1, None, [parts.Windier(), parts.Refused()]))
    yield made.obtain_samples(0, 1, None)


def death(made):
    fuse = Path("fuse").absolute()
    yield made.obtain_samples(0, 1, None, [None, partial(parts.Fragile, str(fuse), True)])
    yield made.obtain_samples(0, 1, {"gain": 1}, parts.Windier())
    fuse.touch()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield made.obtain_samples(0, 40, None)
    assert not fuse.exists()
    yield made.obtain_samples(0, 20, None)


def two_policies():
    return [parts.Mindful(0.25), parts.Mindful(2)]


for kind, worker in product(IN_PROCESS + REMOTE, BUILT_IN):
    sampling(calls, kind, worker)
    sampling(updates, kind, worker)
    if worker != "default":
        sampling(requests, kind, worker)
        sampling(errors, kind, worker)
        if kind in REMOTE:
            sampling(death, kind, worker)
        if kind in ("local", "processes"):
            sampling(lane_updates, kind, worker)
        if kind in ("vec", "central", "overlap"):
            sampling(calls, kind, worker, policy=two_policies, note="two_policies")
for kind in (*IN_PROCESS, "overlap"):
    sampling(calls, kind, "ticks")
    sampling(calls, kind, "fragments", limit=3, note="limit")
    sampling(calls, kind, "episodes", limit=3, n_workers=3, note="limit")

for kind, worker in product(("local", "processes"), CUSTOM):
    sampling(requests if worker in ("handmade", "halving") else fragments, kind, worker)
sampling(calls, "local", "counting_episodes")
sampling(requests, "ray", "handmade")

for (name, env), worker in product(ENVS.items(), ("episodes", "fragments")):
    if name != "single":
        is_vector = name.startswith(("sync", "native", "undeclared"))
        sampling(calls, "local", worker, env, note=name)
        sampling(calls, "vec", worker, env, n_workers=1 if is_vector else 2, note=name)
for kind, name in product(REMOTE, ("global", "text", "large", "sync_NextStep", "native_SameStep")):
    sampling(calls, kind, "fragments", ENVS[name], note=name)
for name in ("nested", "old_style", "two_rewards", "sync_Disabled", "sync_large", "undeclared"):
    sampling(calls, "overlap", "fragments", ENVS[name], note=name)
for name in ("sync_NextStep", "sync_SameStep", "native_Disabled"):
    sampling(calls, "local", "fragments", ENVS[name], limit=3, note=f"{name}-limit")
sampling(calls, "local", "episodes", parts.Stroll(1.0), note="instance")
sampling(calls, "local", "fragments", setups.bounded, note="bounded")
sampling(calls, "processes", "fragments", parts.asynchronous, n_workers=1, note="async")

for (name, policy), worker in product(POLICIES.items(), ("episodes", "fragments")):
    options = {"policy": policy, "note": f"{name}_policy", "tolerance": tolerance_of(name)}
    if name != "mindful":
        for kind in IN_PROCESS:
            sampling(calls, kind, worker, **options)
    if worker == "fragments" and name in ("global", "one_by_one", "torch_recurrent", "ornstein"):
        for kind in ("processes", "overlap"):
            sampling(calls, kind, worker, **options)

for (name, env), on_device in product(TENSOR_ENVS.items(), (False, True)):
    options = {"n_workers": 1, "on_device": on_device, "note": name + "-on_device" * on_device}
    sampling(calls, "vec", "fragments", env, POLICIES["torch_recurrent"], **options)
    sampling(calls, "local", "episodes", env, POLICIES["function"], **options)
for name, env in {
    "native": partial(parts.Strolls, "SameStep", False),
    "simulator": partial(torch_parts.Simulator, False),
}.items():
    sampling(calls, "local", "fragments", env, allow_missing_final=True, note=f"{name}-no_finals")

for (name, game), worker, kind in product(GAMES.items(), PLAYERS, IN_PROCESS):
    sampling(calls, kind, worker, game, setups.chooser, note=name)
for (name, game), worker in product(GAMES.items(), ("games", "moves")):
    sampling(calls, "local", worker, game, setups.per_agent, limit=5, note=f"{name}-per_agent")
for kind, worker in product(("local", "processes", "ray"), ("games", "team_moves")):
    sampling(game_updates, kind, worker, parts.Turns, setups.chooser)
sampling(
    *(calls, "vec", "moves", parts.Turns, partial(setups.torch_policy, "logits")),
    note="torch_categorical",
    tolerance=ROUNDING,
)

for (name, env), on_device in product(setups.JAX_ENVS.items(), (False, True)):
    if (name, on_device) != ("brax", False):  # it compiles for long
        sampling(
            *(calls, "vec", "fragments", env, lambda: outside_parts.push, 1),
            on_device=on_device,
            note=name + "-on_device" * on_device,
            group="outside",
            tolerance=2e-3,
        )
UNITY = outside_parts.unity_game, setups.unity_policy
for kind in ("local", "processes"):
    sampling(fragments, kind, "moves", *UNITY, note="unity", group="outside")
sampling(calls, "local", "games", *UNITY, limit=6, note="unity", group="outside")


# Workers without a sampler


def by_hand(worker, *args):
    made = setups.make_worker(worker, *args)
    results = [made.rollout(), made.rollout()]
    made.update_agent({"gain": 2})
    made.start_rollout()
    results += [made.step_rollout(), made.step_rollout()]
    while worker.endswith("games") and not made.step_rollout():  # whole games cannot be cut
        pass
    results += [made.collect_rollout(), made.rollout()]
    made.start_rollout()
    made.step_rollout()  # never collected
    results.append(made.rollout())
    made.update_env(args[0] if args else partial(parts.Stroll, 1.0))
    results.append(made.rollout())
    made.shutdown()
    return results


def by_attributes(worker):
    made = setups.factory(worker)(0)
    made.agent, made.env = parts.Mindful(), parts.Stroll(1.0)
    first = made.rollout()
    made.agent.gain, made.env.wind = 2, -1.0
    return first, made.rollout()


for worker in (*BUILT_IN, "counting_fragments"):
    case(f"worker-{worker}", by_hand, worker)
    case(f"worker-{worker}-attributes", by_attributes, worker)
for name, worker in product(("global", "sync_NextStep", "native_SameStep"), BUILT_IN[1:]):
    case(f"worker-{worker}-{name}", by_hand, worker, ENVS[name])
for (name, game), worker in product(GAMES.items(), PLAYERS):
    case(f"worker-{worker}-{name}", by_hand, worker, game, setups.chooser)


# The Collector


def collect(env, policy=parts.Mindful, update=None, **options):
    """The policy changes after the first batch, and the envs after the third."""
    options = {"steps": 24, "n_envs": 6, "seed": 3, **options}
    with Collector(env, made := policy(), **options) as collector:
        batches = [collector.collect()]
        if hasattr(made, "gain"):
            made.gain = 2
        elif hasattr(made, "module"):
            made.module.scale.shift += 1
        batches += [collector.collect(), next(iter(collector)), collector.collect(update)]
        return batches, type(collector.sampler).__name__, collector.sampler.total_env_steps


def cart_pole():
    return EpsilonGreedy(lambda seen: (seen[:, 2] > 0).astype(int), spec_of("CartPole-v1"), 0.5)


WINDS = [partial(parts.Stroll, wind) for wind in (1.0, 2.0)]
for is_whole, note in ((False, ""), (True, "-whole")):
    add = partial(case, whole_episodes=is_whole)
    for name in ("single", "large", "sync_NextStep", "native_SameStep"):
        add(f"collector-{name}{note}", collect, ENVS[name], update=ENVS[name])
    for name in ("function", "global", "one_by_one", "torch_recurrent", "torch_scripted"):
        add(f"collector-{name}_policy{note}", collect, parts.Stroll, POLICIES[name])
    add(f"collector-list{note}", collect, WINDS, update=WINDS[::-1], max_episode_length=4)
    add(f"collector-simulator{note}", collect, torch_parts.Simulator, setups.torch_policy)
    add(f"collector-id{note}", collect, "CartPole-v1", cart_pole, tolerance=ROUNDING)
    add(f"collector-team{note}", collect, parts.Turns, setups.chooser, **setups.TEAM)
    add(f"collector-per_agent{note}", collect, parts.Race, setups.per_agent, update=parts.Race)
    add(f"processes-collector{note}", collect, WINDS, update=parts.Windier(), n_workers=2)
for where, kind in (("local", "Local"), ("overlap", "Central"), ("ray", "Ray")):
    options = {"n_workers": 2, "sampler_class": getattr(sampler, f"{kind}Sampler")}
    case(f"{where}-collector", collect, parts.Stroll, POLICIES["one_by_one"], WINDS, **options)


# Evaluation


def evaluated(env, policy=parts.Mindful, n_episodes=7, **options):
    """With the most likely actions, and with sampled ones. An env instance is copied first."""
    return [
        evaluate(policy(), copy.deepcopy(env), n_episodes, seed=5, deterministic=flag, **options)
        for flag in ((False,) if options.get("n_workers") else (True, False))
    ]


def named_tasks():
    return [NamedTask(make(), name, one_hot_of=["a", "b"]) for make, name in zip(WINDS, "ab")]


def first_two(observations):
    return parts.homeward(observations[:, :2])


def with_training_env():
    """A sampler and `evaluate` share a vector env."""
    env = parts.Strolls("NextStep")
    with make_sampler("local", "fragments", env, n_workers=1) as made:
        first = made.obtain_samples(0, 1, None)
        return first, evaluate(parts.Mindful(), env, 4, seed=1), made.obtain_samples(1, 1, None)


TASKS = [sampler.SetTaskUpdate(parts.Stroll, wind) for wind in (1.0, 2.0, 3.0)]
for n_envs in (1, 3):
    add = partial(case, n_envs=n_envs)
    for name in ("single", "global", "old_style", "seeded_once", "nested", "large", "two_rewards"):
        add(f"evaluate-{name}-{n_envs}", evaluated, ENVS[name])
    for name, policy in POLICIES.items():
        add(
            *(f"evaluate-{name}_policy-{n_envs}", evaluated, parts.Stroll, policy),
            tolerance=tolerance_of(name),
        )
    for name, game in GAMES.items():
        add(f"evaluate-{name}-{n_envs}", evaluated, game, setups.per_agent, max_episode_length=6)
        add(f"evaluate-{name}-team-{n_envs}", evaluated, game, setups.chooser, **setups.TEAM)
    add(
        f"evaluate-id-{n_envs}",
        evaluated,
        "CartPole-v1",
        cart_pole,
        3,
        max_episode_length=12,
        tolerance=ROUNDING,
    )
    add(f"evaluate-instance-{n_envs}", evaluated, parts.Stroll(1.0), max_episode_length=4)
    add(f"evaluate-existing-{n_envs}", evaluated, sampler.ExistingEnvUpdate(parts.Stroll()))
    add(f"evaluate-tasks-{n_envs}", evaluated, TASKS)
    add(f"evaluate-named_tasks-{n_envs}", evaluated, named_tasks(), lambda: first_two)
    add(f"evaluate-few-{n_envs}", evaluated, TASKS, n_episodes=2)
for name, env in {**ENVS, **TENSOR_ENVS}.items():
    if name.startswith(("sync", "native", "tensors", "simulator")):
        case(f"evaluate-{name}", evaluated, env)
case("evaluate-vector_instance", with_training_env)
case("evaluate-vector_limit", evaluated, ENVS["sync_SameStep"], max_episode_length=3)
case("evaluate-vector_list", evaluated, [ENVS["native_NextStep"], ENVS["native_Disabled"]])
case("evaluate-on_device", evaluated, torch_parts.Simulator, setups.torch_policy, on_device=True)
case("evaluate-no_finals", evaluated, parts.Strolls("SameStep", False), allow_missing_final=True)
case("evaluate-vec", evaluated, parts.Gusty, n_envs=3, sampler_class=sampler.VecSampler)
case(
    "evaluate-make_vec",
    lambda: evaluated(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=12), cart_pole, 3),
    tolerance=ROUNDING,
)
for where, kind, options in (
    ("local", sampler.LocalSampler, {}),
    ("processes", None, {}),
    ("central", sampler.CentralSampler, {"overlap": False}),
    ("overlap", sampler.CentralSampler, {}),
    ("ray", sampler.RaySampler, {}),
):
    add = partial(case, n_workers=2, sampler_class=kind, **options)
    add(f"{where}-evaluate", evaluated, parts.Gusty)
    add(f"{where}-evaluate-tasks", evaluated, TASKS, n_episodes=14, n_envs=4)
    if kind is not sampler.CentralSampler:
        add(f"{where}-evaluate-vector", evaluated, ENVS["native_NextStep"], n_episodes=11)
        add(f"{where}-evaluate-game", evaluated, parts.Turns, setups.per_agent, n_envs=4)
case(
    *("evaluate-gymnax", evaluated, outside_parts.gymnax_env, lambda: outside_parts.push, 3),
    group="outside",
    tolerance=2e-3,
)
case("evaluate-unity", evaluated, *UNITY, 2, max_episode_length=6, group="outside")


def meta_evaluated(evaluator):
    try:
        return evaluator.evaluate(parts.Learner()), evaluator.evaluate(parts.Learner(), 2)
    finally:
        tabular.mark_all()
        tabular.clear()


def meta_evaluator(tasks, worker="default", seed=2):
    worker_class, arguments = setups.WORKERS[worker]
    return MetaEvaluator(
        test_task_sampler=tasks(),
        max_episode_length=5,
        n_exploration_traj=2,
        n_test_tasks=2,
        worker_class=worker_class,
        worker_args=arguments,
        seed=seed,
    )


TASK_SAMPLERS = {
    "set_task": partial(sampler.SetTaskSampler, parts.Stroll),
    "construct": partial(sampler.ConstructEnvsSampler, WINDS),
    "pool": lambda: sampler.EnvPoolSampler([make() for make in WINDS]),
}
for (name, tasks), worker in product(TASK_SAMPLERS.items(), ("default", "episodes")):
    case(
        f"meta-{name}-{worker}", lambda *args: meta_evaluated(meta_evaluator(*args)), tasks, worker
    )
for worker in ("fragments", "counting_episodes"):
    case(
        f"meta-unseeded-{worker}",
        lambda worker: meta_evaluated(meta_evaluator(TASK_SAMPLERS["construct"], worker, None)),
        worker,
    )


def in_place(make_env, make_policy):
    """These use the env and the policy themselves, unseeded."""
    env, policy = make_env(), make_policy()
    env.seed(1) if hasattr(env, "seed") else env.reset(seed=1)
    return (
        rollout(env, policy),
        rollout(env, policy, max_episode_length=2, deterministic=True),
        obtain_evaluation_samples(policy, env, max_episode_length=4, num_trajs=3),
    )


for name in ("single", "old_style", "nested", "limited"):
    case(f"in_place-{name}", in_place, ENVS[name], parts.Mindful)
for name in ("global", "one_by_one", "stack", "torch_recurrent"):
    case(f"in_place-{name}_policy", in_place, parts.Stroll, POLICIES[name])
case("in_place-random", in_place, parts.Stroll, partial(RandomPolicy, setups.SPEC, 0))
case("in_place-grid", in_place, GridWorldEnv, lambda: FixedPolicy(GridWorldEnv(), np.ones(9, int)))
