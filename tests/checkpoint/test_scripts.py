"""A resumed run has the code of the script that loads it, in every process."""

import json

import pytest

from tests.sampler.conftest import launch  # noqa: F401
from tests.sampler.faults import output_of

pytestmark = pytest.mark.slow

PARTS = """
import copy, json, gymnasium, numpy as np, trajkit
from trajkit.sampler import *
from trajkit.testing import make_sampler
from tests.sampler.parts import fragments

class Base(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1e9, 1e9, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

def zeros(observations):
    return observations * 0

def samplers(policy, env, *kinds):
    return {kind.__name__: make_sampler(policy, env, kind, **fragments(1, 2)) for kind in kinds}
"""

SCHEDULED = """
ITR = 0

class Scheduled(Base):
    def step(self, action):
        return np.zeros(1), ITR, False, False, {}

def make_env():
    return gymnasium.wrappers.TransformObservation(Scheduled(), lambda seen: seen + ITR, None)

if Path("run.ckpt").exists():
    run, first = trajkit.load_checkpoint("run.ckpt"), 2
else:
    run, first = samplers(zeros, make_env, LocalSampler, MultiprocessingSampler), 0
for ITR in range(first, 5):
    batches = [each.obtain_samples(0, 1, None) for each in run.values()]
    print([(batch.rewards[0].item(), batch.last_observations.item()) for batch in batches])
    if ITR == 1:
        trajkit.save_checkpoint("run.ckpt", **run)
"""


def test_a_global_that_the_script_changes_acts_as_in_the_unbroken_run(launch):  # noqa: F811
    unbroken, resumed = (output_of(launch(PARTS + SCHEDULED)).splitlines() for _ in range(2))
    assert unbroken == [str([(float(itr),) * 2] * 2) for itr in range(5)]
    assert resumed == unbroken[2:]


EDITED = """
CONFIG, SETTING = {"bonus": VERSION}, VERSION
rng, n_steps = np.random.default_rng(0), 0

def helper():
    return VERSION

class Edited(Base):
    level, n_resets = VERSION, 0

    def __init__(self):
        self.report = self.version

    def version(self):
        return VERSION

    def reset(self, *, seed=None, options=None):
        Edited.n_resets += 1
        self.age = 0
        return np.full(1, VERSION.0), {}

    def step(self, action):
        global n_steps
        n_steps, self.age = n_steps + 1, self.age + 1
        edits = VERSION, helper(), self.report(), CONFIG["bonus"], SETTING, self.level, self.part()
        state = {"draw": rng.random(), "n_steps": n_steps, "n_resets": self.n_resets}
        state["ahead"] = copy.deepcopy(rng).random(2)[-1]
        return np.zeros(1), 1, self.age == 2, False, {"edits": np.array(edits), **state}

class Policy:
    def get_actions(self, observations):
        return observations * 0 + VERSION, {}

def make_env():
    def part():
        return VERSION

    env = gymnasium.make("Edited-v0", disable_env_checker=True)
    env.unwrapped.part = part
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward * VERSION)

gymnasium.register("Edited-v0", Edited)
if Path("run.ckpt").exists():
    run = trajkit.load_checkpoint("run.ckpt")
else:
    run = samplers(Policy(), make_env, KINDS)
results = {}
for name, sampler in run.items():
    batch = sampler.obtain_samples(0, 1, None)
    parts = batch.observations[0], batch.actions, batch.rewards, batch.env_infos["edits"]
    state = [batch.env_infos[key][-1].item() for key in ("n_steps", "n_resets", "draw", "ahead")]
    results[name] = [sorted({value for part in parts for value in part.flat}), state]
trajkit.save_checkpoint("run.ckpt", **run)
print(json.dumps(results, default=float))
"""


def run_edited(launch, version, kinds):  # noqa: F811
    script = PARTS + EDITED.replace("VERSION", str(version)).replace("KINDS", kinds)
    return json.loads(output_of(launch(script)))


def test_edits_reach_every_process_and_a_worker_keeps_what_it_changed(launch):  # noqa: F811
    foreseen = {}
    for version in 1, 2, 3:
        results = run_edited(launch, version, "MultiprocessingSampler, CentralSampler, VecSampler")
        assert [edits for edits, _ in results.values()] == [[version]] * 3
        for name in "MultiprocessingSampler", "CentralSampler":
            n_steps, n_resets, draw, foreseen[name, version + 1] = results[name][1]
            assert n_steps == 2 * version and n_resets >= version
            assert version == 1 or draw == foreseen[name, version]


REPLACED = """
class Mortal(Base):
    def step(self, action):
        if Path("fuse").exists():
            Path("fuse").unlink()
            os._exit(1)
        return np.zeros(1), VERSION, False, False, {}

import warnings
warnings.filterwarnings("ignore", "Worker 0 exited")
if Path("run.ckpt").exists():
    for sampler in trajkit.load_checkpoint("run.ckpt").values():
        Path("fuse").touch()
        print(set(sampler.obtain_samples(0, 4, None).rewards.tolist()), Path("fuse").exists())
else:
    run = samplers(zeros, Mortal(), MultiprocessingSampler, CentralSampler)
    trajkit.save_checkpoint("run.ckpt", **run)
"""


def test_a_worker_that_replaces_a_resumed_one_has_the_edits_too(launch):  # noqa: F811
    outputs = [output_of(launch(PARTS + REPLACED.replace("VERSION", each))) for each in "12"]
    assert outputs == ["", "{2.0} False\n" * 2]


SHARED = """
import trajkit
weights, SCALE = [1], 1
if Path("run.ckpt").exists():
    run = trajkit.load_checkpoint("run.ckpt")
    run["weights"][0], SCALE = 5, 2
    print(run["act"](), weights, run["other"]())
else:
    only_here = 7
    act = lambda: weights[0] * SCALE
    trajkit.save_checkpoint("run.ckpt", weights=weights, act=act, other=lambda: only_here)
"""


def test_a_lambda_shares_what_was_saved_with_it_and_another_script_gets_a_copy(launch):  # noqa: F811
    assert [output_of(launch(SHARED)) for _ in range(2)] == ["", "10 [1] 7\n"]
    other = """
        import trajkit
        SCALE, first, second = 9, (lambda: 3), (lambda: 4)
        print(trajkit.load_checkpoint("run.ckpt")["act"]())
    """
    assert output_of(launch(other)) == "1\n"


DRAWING = """
import random, gymnasium, numpy as np, torch, trajkit
env, pair = gymnasium.make("Pendulum-v1"), gymnasium.spaces.Dict(a=gymnasium.spaces.Box(0, 1))
env.action_space.seed(0)
rng, legacy, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

class Noise:
    generator = torch.Generator().manual_seed(0)

def act(observations):
    draws = rng.random(), legacy.randn(), plain.random(), torch.rand(1, generator=Noise.generator)
    sampled = env.action_space.sample() + pair.sample()["a"]
    return np.full((1, 1), float(sum(draws)), np.float32) + sampled

if Path("run.ckpt").exists():
    collector = trajkit.load_checkpoint("run.ckpt")["collector"]
else:
    collector = trajkit.Collector("Pendulum-v1", act, steps=3, n_envs=1)
    collector.collect()
    trajkit.save_checkpoint("run.ckpt", collector=collector)
print(collector.collect().actions.tolist(), rng.random())
"""


def test_a_script_s_own_generators_go_on(launch):  # noqa: F811
    assert output_of(launch(DRAWING)) == output_of(launch(DRAWING))


NESTED = """
import sys, trajkit
CELL = '''
def make(scale):
    unsaved = lambda: UNSAVED
    return FUNCTIONS
'''
exec(CELL)  # as a notebook does
try:
    if Path("run.ckpt").exists():
        print(trajkit.load_checkpoint("run.ckpt")["pay"](1))
    else:
        trajkit.save_checkpoint("run.ckpt", pay=make(5)[0])
except ValueError as error:
    print(error)
"""


def test_an_edited_lambda_is_followed_or_refused(launch):  # noqa: F811
    def run(functions, unsaved="0"):
        script = NESTED.replace("FUNCTIONS", functions).replace("UNSAVED", unsaved)
        return output_of(launch(script))

    run("[lambda reward: reward * 2]")
    assert run("[lambda reward: reward * 3]", unsaved="scale") == "3\n"
    assert run("[]") == run("[lambda reward: reward * 2, lambda reward: -reward]") == "2\n"
    for functions in "[lambda reward: reward * scale]", "[lambda reward: 3, lambda reward: 4]":
        assert "on line 4" in run(functions)


IN_WORKERS = """
rng = np.random.default_rng(0)

class Drawing(Base):
    def step(self, action):
        return np.zeros(1), rng.random(), False, False, {}

class Agent:
    own = np.random.default_rng(1)

    def get_actions(self, observations):
        return observations + rng.random() + self.own.random(), {}

if is_resumed := Path("run.ckpt").exists():
    collector = trajkit.load_checkpoint("run.ckpt")["collector"]
else:
    collector = trajkit.Collector(Drawing, Agent(), steps=2, n_envs=2, n_workers=2, seed=0)
    collector.collect()
    trajkit.save_checkpoint("run.ckpt", collector=collector)
    collector.policy.helper = lambda: 0  # so that the class is sent again
batch = collector.collect()
assert len({*batch.rewards, *batch.actions.flat}) == 4
print(batch.rewards, batch.actions.tolist())
"""


def test_a_generator_that_a_worker_s_env_and_policy_share_goes_on(launch):  # noqa: F811
    assert output_of(launch(PARTS + IN_WORKERS)) == output_of(launch(PARTS + IN_WORKERS))


DECAYING = """
import argparse, dataclasses

@dataclasses.dataclass
class Config:
    rate: float = 1.0
    stop: bool = False

eps, SCALE, config, args = START, START, Config(), argparse.Namespace(noise={"std": 1.0})

class Counting(Base):
    total = 0

    def step(self, action):
        Counting.total += 1
        return np.zeros(1), self.total, False, False, {}

class Agent:
    bias = 1.0

    def get_actions(self, observations):
        numbers = eps, SCALE, self.bias, config.rate, args.noise["std"]
        return observations, {"numbers": np.tile(numbers, (len(observations), 1))}

if Path("run.ckpt").exists():
    saved = trajkit.load_checkpoint("run.ckpt")
    collector, first = saved["collector"], saved["itr"]
    assert not config.stop
else:
    collector, first = trajkit.Collector(Counting, Agent(), steps=2, n_envs=2, n_workers=WORKERS), 0
for itr in range(first, first + 2):
    eps, Agent.bias, config.rate = eps / 2, Agent.bias / 2, config.rate / 2
    args.noise["std"] /= 2
    batch = collector.collect()
config.stop = True
trajkit.save_checkpoint("run.ckpt", collector=collector, itr=itr + 1)
print(json.dumps([batch.agent_infos["numbers"][0].tolist(), batch.rewards.max()], default=float))
"""


@pytest.mark.parametrize("n_workers", [1, 2])
def test_numbers_that_the_run_changes_go_on_unless_they_are_edited(launch, n_workers):  # noqa: F811
    script = PARTS + DECAYING.replace("WORKERS", str(n_workers))
    for count, (start, eps) in enumerate([(1, 1 / 4), (1, 1 / 16), (8, 2), (8, 1 / 2)], 1):
        numbers, total = json.loads(output_of(launch(script.replace("START", str(start)))))
        assert numbers == [eps, start, *[4.0**-count] * 3]
        assert total == 4 * count / n_workers


CONTAINERS = """
import argparse, collections, enum

Phase = enum.Enum("Phase", "EASY HARD")
DEFAULT, weights = [0], [1.0]
config = argparse.Namespace(level=0, span=(0, 0), goals=DEFAULT, weights=weights, losses=[])
phase, unlocked, recent = Phase.EASY, set(), collections.deque(maxlen=2)
bonus = collections.defaultdict(lambda: 0)

class Memory:
    def __init__(self):
        self.items, self.position = [], 0

memory = Memory()

class Curriculum(Base):
    def step(self, action):
        seen = [config.level, config.span[1], config.goals[0], config.weights[0], phase.value]
        seen += [len(unlocked), sum(recent), sum(bonus.values())]
        assert memory.position <= len(memory.items)
        return np.zeros(1), 0.0, False, False, {"seen": np.array(seen, float)}

if Path("run.ckpt").exists():
    collector, first = trajkit.load_checkpoint("run.ckpt")["collector"], 2
else:
    collector = trajkit.Collector(Curriculum, lambda x: x, steps=2, n_envs=2, n_workers=WORKERS)
    first = 0
for itr in range(first, 4):
    print(collector.collect().env_infos["seen"].tolist(), DEFAULT)
    config.level += 1
    config.span, config.goals = (0, config.span[1] + 1), [config.goals[0] + 1]
    config.losses += [0.5] * 2000
    weights[0] *= 2
    phase = Phase.HARD
    unlocked.add(f"door{itr}")
    recent.append(itr)
    bonus[f"key{itr}"] += 1
    if WORKERS == 1:
        memory.items.append(object())
        memory.position += 1
    if itr == 1:
        trajkit.save_checkpoint("run.ckpt", collector=collector)
"""


@pytest.mark.parametrize("n_workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_small_containers_go_on_too_but_not_a_position_in_lost_data(launch, n_workers):  # noqa: F811
    script = PARTS + CONTAINERS.replace("WORKERS", str(n_workers))
    unbroken, resumed = (output_of(launch(script)).splitlines() for _ in range(2))
    assert unbroken[3] == f"{[[3.0, 3.0, 3.0, 8.0, 2.0, 3.0, 3.0, 3.0]] * 2} [0]"
    assert resumed == unbroken[2:]
