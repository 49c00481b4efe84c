"""A Collector's batch is what the policy, as it is now, would do."""

import collections
import copy
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import types

import gymnasium
import numpy as np
import pytest
import torch
from pettingzoo.classic import rps_v2
from torch import nn

from tests.simulated_device import DEVICE, SimulatedDevice
from tests.stored.names import private_names
from trajkit import Collector, evaluate, load_checkpoint, save_checkpoint
from trajkit.evaluation import rollout
from trajkit.policies import (
    EpsilonGreedy,
    FrameStack,
    GaussianNoise,
    LinearSchedule,
    NormalizeObservations,
    PerAgentPolicy,
    PolicyWrapper,
)
from trajkit.sampler import CentralSampler, LocalSampler, MultiprocessingSampler
from trajkit.testing import assert_batches_equal
from trajkit.torch import TorchPolicy


class Ones(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1e3, 1e3, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        return np.float32([1]), {}

    def step(self, action):
        return np.float32([1]), 1.0, False, False, {"pid": os.getpid()}


class Net(nn.Module):
    """Its mean is `weight * gain + shift`, and it counts its calls in a buffer."""

    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.ones(1)), 1.0
        self.register_buffer("shift", torch.zeros(1), persistent=False)
        self.register_buffer("calls", torch.zeros(1))
        self.body = nn.Sequential()

    def forward(self, observations):
        self.calls += 1
        mean = self.body(observations * self.weight * self.gain + self.shift)
        address = torch.full((len(mean),), self.weight.data_ptr())
        return {"mean": mean, "log_std": torch.zeros(1), "address": address}


class Counter:
    """Acts its `level`, and reports its lanes' steps and a draw from its own generator."""

    def __init__(self, level=1.0):
        self.level, self.rng = level, np.random.default_rng(0)

    def reset(self, do_resets=None):
        if do_resets is None or do_resets.all():
            self.count = np.zeros(1 if do_resets is None else len(do_resets), int)
        self.count[do_resets] = 0

    def get_actions(self, observations):
        infos = {"count": self.count.copy(), "draw": self.rng.random(len(observations))}
        self.count += 1
        return np.full((len(observations), 1), self.level, np.float32), infos


class LoneCounter:
    def __init__(self, level=1.0):
        self.level, self.rng, self.count = level, np.random.default_rng(0), 0

    def reset(self):
        self.count = 0

    def get_action(self, observation):
        self.count += 1
        return np.float32([self.level]), {"count": self.count - 1, "draw": self.rng.random()}


class CounterWithParameters(Counter):
    def get_param_values(self):
        return {}

    def set_param_values(self, values):
        pass


class CounterWithState(Counter):
    def get_state(self):
        return self.count

    def set_state(self, state):
        self.count = state


class LockedCounter(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


class Outer:
    """A user's own policy around another."""

    def __init__(self, inner):
        self.inner = inner

    def reset(self, do_resets=None):
        self.inner.reset(do_resets)

    def get_actions(self, observations):
        return self.inner.get_actions(observations)


def actions(collector):
    return set(collector.collect().actions.ravel().tolist())


def changes_to(policy):
    """Makes one change at a time to `TorchPolicy(Net())`, and yields the action that follows."""
    net = policy.module
    policy.deterministic = True
    yield 1
    net.shift += 2
    yield 3
    net.shift.data.fill_(4)
    yield 5
    net.gain = 2.0
    yield 6
    net.weight.data.mul_(3)
    yield 10
    net.weight = nn.Parameter(torch.tensor([5.0]))
    yield 14
    net.body.append(nn.Hardtanh(0, 12))
    yield 12
    net.body[0].max_val = 11
    yield 11
    hook = net.body.register_forward_hook(lambda _, inputs, output: output + net.shift)
    yield 15
    net.shift += 1
    yield 16
    hook.remove()
    del net.body[0]
    yield 15


SAMPLERS = [
    pytest.param({}, id="vec"),
    pytest.param({"n_workers": 2, "sampler_class": LocalSampler}, id="local"),
    pytest.param({"sampler_class": lambda *given: LocalSampler(*given)}, id="function"),
]


@pytest.mark.parametrize("options", SAMPLERS)
def test_each_change_to_a_torch_policy_is_in_the_next_batch(options):
    policy = TorchPolicy(Net(), Ones())
    with Collector(Ones, PolicyWrapper(policy), steps=4, n_envs=4, **options) as collector:
        assert len(actions(collector)) == 4
        for expected in changes_to(policy):
            assert actions(collector) == {expected}
    assert policy.module.calls == 0


@pytest.mark.parametrize("how", ["checkpoint", "pickle"])
@pytest.mark.parametrize("is_changed_first", [True, False])
def test_changes_before_saving_and_after_loading_both_arrive(how, is_changed_first, tmp_path):
    def reloaded(collector):
        with collector:
            if how == "pickle":
                return pickle.loads(pickle.dumps(collector))
            save_checkpoint(tmp_path / "run", collector=collector)
        assert private_names((tmp_path / "run").read_bytes()) == set()
        return load_checkpoint(tmp_path / "run")["collector"]

    collector = Collector(Ones, TorchPolicy(Net(), Ones(), deterministic=True), steps=8)
    for level in (2.0, 3.0):
        collector = collector if is_changed_first else reloaded(collector)
        net = collector.policy.module
        net.gain, net.shift[0], net.weight.data[0] = level, level, level
        collector = reloaded(collector) if is_changed_first else collector
        assert actions(collector) == {level * level + level}
    with collector:
        address = collector.policy.module.weight.data_ptr()
        assert set(collector.collect().agent_infos["address"]) == {address}


class LoneNet:
    def __init__(self):
        self.module = Net()

    def get_action(self, observation):
        outputs = self.module(torch.tensor(observation[None]))
        return outputs["mean"][0], {"address": outputs["address"][0]}


@pytest.mark.parametrize("make", [lambda: TorchPolicy(Net(), Ones()), LoneNet])
def test_parameters_are_shared_until_the_sampler_is_given_others(make):
    policy = make()
    with Collector(Ones, policy, steps=8, n_workers=2, sampler_class=LocalSampler) as collector:
        assert set(collector.collect().agent_infos["address"]) == {policy.module.weight.data_ptr()}
        if isinstance(policy, TorchPolicy):
            other = {**policy.get_param_values(), "weight": np.float32([7])}
            assert set(collector.sampler.obtain_samples(0, 1, other).agent_infos["mean"].flat) == {
                7
            }
            assert set(collector.collect().agent_infos["mean"].flat) == {1}
            assert policy.module.weight == 1


def test_what_acting_writes_to_a_buffer_stays_until_the_user_writes_it():
    class Calls(Net):
        def forward(self, observations):
            return {"action": observations * self.calls.add_(1)}

    policy = TorchPolicy(Calls(), Ones())
    with Collector(Ones, policy, steps=2, n_envs=1) as collector:
        assert actions(collector) == {1, 2}
        policy.module.gain = 2.0
        assert actions(collector) == {3, 4}
        policy.module.calls += 10
        assert actions(collector) == {11, 12}


KINDS = [Counter, LoneCounter, CounterWithParameters, CounterWithState, LockedCounter]


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: FrameStack(inner, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_counters_and_generators_go_on_when_another_attribute_changes(kind, wrap):
    inner, draws = kind(), []
    with Collector(Ones, policy := wrap(inner), steps=6, n_envs=2, seed=0) as collector:
        for itr in range(3):
            inner.level = float(itr)
            batch = collector.collect()
            assert set(batch.actions.ravel()) == {itr}
            assert batch.agent_infos["count"].tolist() == [3 * itr, 3 * itr + 1, 3 * itr + 2] * 2
            draws += batch.agent_infos["draw"].tolist()
            rollout(Ones(), policy, max_episode_length=5 + 6 * itr)  # the user's own acts too
    assert len(set(draws)) == 18


def test_a_setting_that_acting_changes_can_be_set_again():
    class Cooling(Counter):
        def get_actions(self, observations):
            self.level /= 2
            return super().get_actions(observations)

    with Collector(Ones, policy := Cooling(8.0), steps=2, n_envs=1) as collector:
        assert [actions(collector), actions(collector)] == [{4, 2}, {1, 0.5}]
        policy.level = 64.0
        assert actions(collector) == {32, 16}


def test_what_outlives_episodes_can_be_set_in_mid_episode():
    class Visiting(LoneCounter):
        def __init__(self):
            super().__init__()
            self.total, self.visits = 0, np.zeros(2)

        def get_action(self, observation):
            self.level, self.total = self.level * 2, self.total + 1
            self.visits += 1
            infos = {"total": self.total, "visits": self.visits[0]}
            action, own = super().get_action(observation)
            return action, infos | own

    with Collector(Ones, policy := Visiting(), steps=2, n_envs=2) as collector:
        collector.collect()
        policy.level, policy.total, policy.visits[0] = 5.0, 20, 30
        batch = collector.collect()
        seen = [batch.actions[:, 0], *map(batch.agent_infos.get, ["total", "visits", "count"])]
        assert np.transpose(seen).tolist() == [[10, 21, 31, 1]] * 2


def test_a_recurrent_torch_policy_may_act_between_batches():
    class Recurrent(nn.Module):
        def forward(self, observations, state):
            return {"action": state, "state": state + 1}

    policy = TorchPolicy(Recurrent(), Ones(), initial_state=torch.zeros(1))
    with Collector(Ones, policy, steps=2, n_envs=2) as collector:
        for itr in range(3):
            assert actions(collector) == {itr}
            rollout(Ones(), policy, max_episode_length=7)


def test_generators_in_a_module_or_a_wrapper_differ_between_workers():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator()

        def forward(self, observations):
            return torch.rand(observations.shape, generator=self.generator)

    policy = GaussianNoise(TorchPolicy(Noisy(), Ones()), Ones(), 0.0)
    with Collector(
        Ones, policy, steps=2, n_envs=2, n_workers=2, sampler_class=LocalSampler
    ) as both:
        assert len(actions(both)) == 2


def test_a_policy_that_replaces_a_nested_one_is_reset_seeded_and_takes_over():
    policy = Outer(CounterWithState())
    options = {"n_envs": 2, "n_workers": 2, "sampler_class": LocalSampler}
    with Collector(Ones, policy, steps=2, **options) as collector:
        collector.collect()
        for policy.inner, count in [(CounterWithState(2.0), 1), (Counter(3.0), 0)]:
            batch = collector.collect()
            assert set(batch.actions.ravel()) == {policy.inner.level}
            assert set(batch.agent_infos["count"]) == {count}
            assert len(set(batch.agent_infos["draw"])) == 2


class Chooser(CounterWithState):
    def get_actions(self, observations):
        chosen, infos = super().get_actions(observations)
        return chosen[:, 0].astype(int), infos


@pytest.mark.parametrize("make", [rps_v2.parallel_env, rps_v2.env])
def test_an_agent_s_policy_can_be_assigned_in_mid_game(make, tmp_path):
    def moves(batches):
        return [int(batch.actions[-1]) for batch in batches.values()]

    first = Chooser(0)
    policy = PerAgentPolicy({"player_0": first, "player_1": first})
    with Collector(make, policy, steps=4, n_envs=1, seed=0) as collector:
        earlier = collector.collect()
        first.level = 1
        middle = collector.collect()
        assert moves(middle) == [1, 1]
        policy.policies["player_1"] = Chooser(2)
        save_checkpoint(tmp_path / "run", collector=collector)
        batches = collector.collect()
        assert moves(batches) == [1, 2]
        with load_checkpoint(tmp_path / "run")["collector"] as loaded:
            for name, batch in loaded.collect().items():
                assert_batches_equal(batch, batches[name], provenance=True)
        for name in batches:
            counts = [
                n for own in (earlier, middle, batches) for n in own[name].agent_infos["count"]
            ]
            assert counts == list(range(len(counts)))
        policy.policies = dict(zip(policy.policies, reversed(policy.policies.values())))
        assert moves(collector.collect()) == [2, 1]
        first.level = 0
        assert moves(collector.collect()) == [2, 0]


class Table:
    __slots__ = ("active", "heads", "history", "values")

    def __init__(self):
        self.heads = {"a": np.ones(1), "b": np.full(1, 2.0)}
        self.active, self.values, self.history = self.heads["a"], {}, []

    def get_actions(self, observations):
        total = self.active + sum(self.values.values()) + sum(self.history)
        return observations * total, {}


@pytest.mark.parametrize("as_method", [False, True])
def test_containers_and_what_they_share_stay_as_the_user_has_them(as_method):
    table = Table()
    policy = (
        functools.partial(lambda own, seen: own.get_actions(seen)[0], table) if as_method else table
    )
    with Collector(Ones, policy, steps=8) as collector:
        table.active = table.heads["b"]
        assert actions(collector) == {2}
        table.heads["b"] += 1
        table.heads["a"] += 10
        assert actions(collector) == {3}
        for key in range(12):
            table.values[key, "state"] = 1.0
            assert actions(collector) == {4 + key}
        del table.values[0, "state"]
        table.history.append(100)
        assert actions(collector) == {114}
        with pickle.loads(pickle.dumps(collector.sampler)) as replacement:
            assert set(replacement.obtain_samples(0, 1, None).actions.flat) == {114}


class Untouchable:
    def __reduce__(self):
        raise AssertionError("The memory was looked at")


class Learner(LoneCounter):
    """Only `train` and `recall` use its memory."""

    def __init__(self):
        super().__init__()
        self.memory, self.table, self.bonus = [], np.zeros(5000, np.float32), abs

    def train(self, item):
        self.memory += [item] * 20
        self.table[0] += 1

    def get_action(self, observation):
        nn.Identity().train()
        return np.float32([self.level + self.table[0] + self.bonus(self)]), {}

    def __abs__(self):
        return 0


def recall(learner):
    return learner.memory[-1]


def look_up(learner):
    return getattr(learner, "MEMORY".lower())[-1]


@pytest.mark.parametrize("reader", [recall, look_up])
@pytest.mark.parametrize(
    "sampler_class", [LocalSampler, pytest.param(MultiprocessingSampler, marks=pytest.mark.slow)]
)
def test_an_agent_s_memory_is_left_alone_until_acting_uses_it(sampler_class, reader, tmp_path):
    agent = Learner()
    with Collector(Ones, agent, steps=2, n_envs=2, sampler_class=sampler_class) as collector:
        assert actions(collector) == {1}
        for itr in range(2):
            agent.train(Untouchable())
            assert actions(collector) == {2 + itr}
        agent.memory[:] = [10] * 40
        save_checkpoint(tmp_path / "run", collector=collector)
        with load_checkpoint(tmp_path / "run")["collector"] as loaded:
            for each in (collector, loaded):
                assert actions(each) == {3}
                each.policy.bonus = reader
                assert actions(each) == {13}
                each.policy.train(20)
                assert actions(each) == {24}


@pytest.mark.slow
def test_bulk_that_only_a_library_s_hook_reads_reaches_a_process():
    class Shifted(gymnasium.RewardWrapper):
        def reward(self, reward):
            return self.table[0]

    class Planner:
        def get_action(self, observation):
            return observation * self.model.step(observation)[1], {}

    policy = Planner()
    policy.model = Shifted(Ones())
    policy.model.table = np.ones(5000, np.float32)
    with Collector(Ones, policy, steps=1, n_envs=1, sampler_class=MultiprocessingSampler) as made:
        policy.model.table += 1
        assert actions(made) == {2}


class Packed(Counter):
    """Pickles its level in another form."""

    def __getstate__(self):
        return {**vars(self), "level": str(self.level)}

    def __setstate__(self, state):
        vars(self).update(state, level=float(state["level"]))


class Elsewhere(Counter):
    """Only its parameters carry its level to a copy."""

    def __getstate__(self):
        return {**vars(self), "level": 0.0}

    def get_param_values(self):
        return {"level": self.level}

    def set_param_values(self, values):
        self.level = values["level"]


@pytest.mark.parametrize("kind", [Packed, Elsewhere])
def test_a_policy_that_pickles_in_its_own_way(kind):
    with Collector(Ones, policy := kind(5.0), steps=1, n_envs=1) as collector:
        for itr in range(3):
            batch = collector.collect()
            assert (batch.actions.item(), batch.agent_infos["count"].item()) == (5 + itr, itr)
            policy.level += 1


def test_a_module_may_be_parametrized_later():
    policy = TorchPolicy(nn.Sequential(layer := nn.Linear(1, 1, bias=False)), Ones())
    nn.init.constant_(layer.weight, -2)
    with Collector(Ones, policy, steps=8) as collector:
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Hardtanh())
        assert actions(collector) == {-1}


def test_a_normalizer_s_statistics_arrive():
    policy = NormalizeObservations(lambda observations: observations, Ones())
    with Collector(Ones, policy, steps=8) as collector:
        policy.update(np.float32([[-3], [-1]]))
        assert actions(collector) == {3}


def test_a_policy_may_gain_its_collector_and_things_that_cannot_be_copied():
    policy = CounterWithParameters()
    policy.collector = Collector(Ones, policy, steps=8)
    with policy.collector as collector:
        policy.helper = Outer(Counter())
        assert actions(collector) == {1}
        with (twin := copy.deepcopy(policy)).collector:
            twin.level = 4.0
            assert actions(twin.collector) == {4}
        policy.log, policy.level = {"lock": threading.Lock()}, 2.0
        assert actions(collector) == {2}


def test_changes_that_came_with_a_refused_update_are_sent_again():
    with Collector(Ones, policy := Counter(), steps=8) as collector:
        policy.level = 2.0
        with pytest.raises(ValueError, match="Nothing-v0"):
            collector.collect("Nothing-v0")
        assert actions(collector) == {2}


@pytest.mark.slow
def test_a_replacement_worker_and_a_checkpoint_of_processes_have_every_change(tmp_path):
    policy = TorchPolicy(Net(), Ones())
    with Collector(Ones, policy, steps=2, n_envs=1, sampler_class=MultiprocessingSampler) as made:
        for expected in changes_to(policy):
            assert actions(made) == {expected}
        pid = int(made.collect().env_infos["pid"][0])
        policy.module.gain = 1.0
        assert actions(made) == {10}
        os.kill(pid, signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="A new one takes over"):
            assert actions(made) == {10}
        policy.deterministic = False
        save_checkpoint(tmp_path / "run", collector=made)
        with load_checkpoint(tmp_path / "run")["collector"] as loaded:
            assert np.array_equal(loaded.collect().actions, made.collect().actions)
        policy.module.lock = threading.Lock()
        with pytest.raises(TypeError, match=r"policy\.module\.lock.*__getstate__"):
            made.collect()
        del policy.module.lock
        assert len(actions(made)) == 2


@pytest.mark.slow
def test_both_groups_of_a_central_sampler_share_parameters_and_get_changes():
    class OneInput(Net):
        def forward(self, observations):
            return super().forward(torch.ones(len(observations), 1))

    policy = TorchPolicy(OneInput(), Ones())
    with Collector("Pendulum-v1", policy, steps=2, n_envs=2, sampler_class=CentralSampler) as made:
        for expected in changes_to(policy):
            assert actions(made) == {expected}
        assert set(made.collect().agent_infos["address"]) == {policy.module.weight.data_ptr()}


SCRIPT = """
import sys, threading
import numpy as np
import trajkit

weights, rng = np.zeros(2000), np.random.default_rng(0)

def draw(count):
    return weights[0] + rng.random((count, 1))

class Policy:
    shift = 0
    def get_actions(self, observations):
        return draw(len(observations)) + self.shift, {}
    def learn(self):
        return lock, collector

policy, options = Policy(), dict(steps=2, n_envs=2, n_workers=2, seed=0)
collector, seen = trajkit.Collector("Pendulum-v1", policy, **options), []
for itr in range(3):
    weights += 1
    Policy.shift += 10
    if itr < 2:
        policy.helper = lambda itr=itr: itr  # so that the class is sent again
    else:
        lock = threading.Lock()
    seen += (collector.collect().actions.ravel() - 11 * (itr + 1)).tolist()
assert min(np.diff(sorted(seen))) > 1e-5 and 0 < min(seen) < max(seen) < 1, seen

del Policy.learn, lock
collector.collect()
weights += 1
trajkit.save_checkpoint(sys.argv[1], collector=collector, weights=None)
loaded = trajkit.load_checkpoint(sys.argv[1])["collector"]
Policy.shift += 10
assert loaded.collect().actions.astype(int).tolist() == [[44], [44]]
assert (Policy.shift, weights[0]) == (40, 4)
"""


@pytest.mark.slow
def test_a_script_s_globals_and_class_attributes_reach_other_processes(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "run"], check=True)


def test_a_large_part_that_is_compared_is_named():
    class Remembering:
        def __init__(self):
            self.memory = [Outer(number) for number in range(5001)]

        def get_actions(self, observations):
            return np.full(len(observations), len(self.memory) % 2), {}

    with Collector("CartPole-v1", policy := Remembering(), steps=1, n_envs=1) as collector:
        policy.memory.append(Outer(0))
        with pytest.warns(UserWarning, match=r"policy\.memory is compared.*__getstate__"):
            assert collector.collect().actions.tolist() == [0]


def test_a_wrapper_s_level_its_policy_and_the_module_can_be_assigned():
    def always(action):
        module = torch.nn.Linear(4, 2)
        module.load_state_dict({"weight": torch.zeros(2, 4), "bias": torch.eye(2)[action] * 99})
        return module

    policy = EpsilonGreedy(TorchPolicy(always(0), "CartPole-v1"), "CartPole-v1", epsilon=1.0)
    with Collector("CartPole-v1", policy, steps=64, seed=0) as collector:
        assert set(collector.collect().actions) == {0, 1}
        policy.epsilon = 0
        with pytest.raises(ValueError, match="epsilon"):
            policy.epsilon = 2
        assert set(collector.collect().actions) == {0}
        policy.policy.module = always(1)
        assert set(collector.collect().actions) == {1}
        policy.policy = TorchPolicy(always(0), "CartPole-v1")
        assert set(collector.collect().actions) == {0}


class Cooling(Counter):
    """Acting halves its level, and counts its calls in each kind of container."""

    def __init__(self):
        super().__init__()
        self.settings, self.schedule = {"rate": 1.0}, types.SimpleNamespace(step=0)
        self.visits, self.seen = np.zeros(1), []

    def get_actions(self, observations):
        chosen, _ = super().get_actions(observations)
        infos = {"level": self.level, "rate": self.settings["rate"], "step": self.schedule.step}
        infos |= {"visits": self.visits[0], "seen": len(self.seen)}
        self.level, self.visits = self.level / 2, self.visits + 1
        self.settings["rate"] /= 2
        self.schedule.step += 1
        self.seen.append(0)
        return chosen, {key: np.full(len(chosen), value) for key, value in infos.items()}


AFTER_TWO_STEPS = {"level": 0.25, "rate": 0.25, "step": 2, "visits": 2, "seen": 2}
RESTARTS = {
    "level": lambda policy: setattr(policy, "level", 1.0),
    "rate": lambda policy: policy.settings.update(rate=1.0),
    "step": lambda policy: setattr(policy, "schedule", types.SimpleNamespace(step=0)),
    "visits": lambda policy: setattr(policy, "visits", np.zeros(1)),
    "seen": lambda policy: setattr(policy, "seen", []),
}


def first_infos(collector):
    return {key: column[0] for key, column in collector.collect().agent_infos.items()}


@pytest.mark.parametrize("name", RESTARTS)
def test_assigning_the_value_that_the_users_copy_has_reaches_the_workers(name):
    with Collector(Ones, policy := Cooling(), steps=2, n_envs=1) as collector:
        at_first = first_infos(collector)
        RESTARTS[name](policy)
        assert first_infos(collector) == {**AFTER_TWO_STEPS, name: at_first[name]}
        assert first_infos(collector)[name] == AFTER_TWO_STEPS[name]
        RESTARTS[name](policy)
        assert first_infos(collector)[name] == at_first[name]


@pytest.mark.parametrize("is_assigned_first", [True, False])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "level")) for name in RESTARTS]
)
def test_such_an_assignment_arrives_across_a_checkpoint(name, is_assigned_first, tmp_path):
    with Collector(Ones, policy := Cooling(), steps=2, n_envs=1) as collector:
        at_first = first_infos(collector)
        if is_assigned_first:
            RESTARTS[name](policy)
        save_checkpoint(tmp_path / "run", collector=collector)
    with load_checkpoint(tmp_path / "run")["collector"] as collector:
        save_checkpoint(tmp_path / "again", collector=collector)
    with load_checkpoint(tmp_path / "again")["collector"] as collector:
        if not is_assigned_first:
            RESTARTS[name](collector.policy)
        assert first_infos(collector) == {**AFTER_TWO_STEPS, name: at_first[name]}


def test_two_collectors_of_one_policy_see_only_the_users_assignments():
    make = functools.partial(Collector, Ones, policy := Cooling(), steps=1, n_envs=1)
    with make() as first, make() as second:
        for _ in range(2):
            levels = [first_infos(each)["level"] for each in (first, second) * 2]
            assert levels == [1, 1, 0.5, 0.5]
            policy.level = 1.0


class Tracing(LoneCounter):
    """Its `reset` starts `count`, `trace` and `last` anew, and only reads or updates the rest."""

    def __init__(self):
        super().__init__()
        self.values, self.total, self.goal = np.zeros(2), 0, None
        self.noise = types.SimpleNamespace(scale=1.0, last=0.0)

    def reset(self):
        self.count, self.trace = 0, np.zeros(self.values.shape)
        self.noise.last = 0.0
        self.first = self.values.max()
        if self.total > 100:
            self.level *= 0.5

    def get_action(self, observation):
        infos = {"value": self.values[0], "total": self.total, "scale": self.noise.scale}
        infos |= {"goal": self.goal or 0, "trace": self.trace[0], "last": self.noise.last}
        action, own = super().get_action(observation)
        self.level, self.total, self.goal = self.level + 1, self.total + 1, 1
        self.noise.scale, self.noise.last = self.noise.scale + 1, self.noise.last + 1
        self.values += 1
        self.trace += 1
        return action, infos | {"count": own["count"]}


def test_what_reset_only_reads_or_updates_can_be_set_in_mid_episode():
    (policy := Tracing()).reset()
    with Collector(Ones, policy, steps=2, n_envs=2) as collector:
        collector.collect()
        rollout(Ones(), policy, max_episode_length=5)
        policy.level, policy.total, policy.goal = 10.0, 20, 30
        policy.values[0], policy.noise.scale = 40, 50.0
        batch = collector.collect()
    assert batch.actions.ravel().tolist() == [10, 10]
    expected = {
        "total": 20,
        "goal": 30,
        "value": 40,
        "scale": 50,
        "count": 1,
        "trace": 1,
        "last": 1,
    }
    assert {key: set(own) for key, own in batch.agent_infos.items()} == {
        key: {value} for key, value in expected.items()
    }


def test_what_acting_sizes_for_its_lanes_stays_when_the_users_copy_acts():
    class Smoothing(Counter):
        last = None

        def get_actions(self, observations):
            self.last = {"sum": observations + (self.last["sum"] if self.last else 0)}
            return self.last["sum"], {}

    with Collector(Ones, policy := Smoothing(), steps=2, n_envs=2) as collector:
        for itr in range(3):
            assert actions(collector) == {itr + 1}
            rollout(Ones(), policy, max_episode_length=5)


Step = collections.namedtuple("Step", "observation reward")


class Tabular(LoneCounter):
    """Acts the sum of all that it has learned, and notes its own visits in the table."""

    def __init__(self):
        super().__init__()
        self.table = self.same_table = collections.defaultdict(lambda: np.zeros(1))
        self.memory, self.weights = collections.deque(maxlen=20), {"layer": [np.zeros(1)]}

    def total(self):
        remembered = sum(step.observation.item() + step.reward for step in self.memory)
        learned = sum(row[0] for key, row in self.same_table.items() if key != "visits")
        return learned + remembered + self.weights["layer"][0][0]

    def get_action(self, observation):
        self.table["visits"] += 1
        return np.float32([self.total()]), {"visits": self.table["visits"][0]}


@pytest.mark.parametrize(
    "sampler_class", [LocalSampler, pytest.param(MultiprocessingSampler, marks=pytest.mark.slow)]
)
def test_tables_memories_and_weights_arrive_however_they_change(sampler_class, tmp_path):
    policy, rng = Tabular(), np.random.default_rng(0)
    changes = [
        lambda: [policy.table[len(policy.table), 0].fill(1) for _ in range(3)],
        lambda: policy.table[0, 0].fill(rng.integers(9)),
        lambda: policy.memory.extend(Step(torch.ones(1), rng.integers(3)) for _ in range(7)),
        lambda: setattr(policy, "memory", copy.deepcopy(policy.memory)),
        lambda: setattr(policy, "weights", {"layer": [policy.weights["layer"][0] + 1]}),
        lambda: policy.weights["layer"][0].fill(rng.integers(9)),
    ]
    with Collector(Ones, policy, steps=2, n_envs=2, sampler_class=sampler_class) as collector:
        for _ in range(30):
            for index in rng.integers(len(changes), size=2):
                changes[index]()
            assert actions(collector) == {policy.total()}
        assert len(policy.table) > 16 and len(policy.memory) == 20
        assert "visits" not in policy.table
        visits = first_infos(collector)["visits"]
        save_checkpoint(tmp_path / "run", collector=collector)
        with pickle.loads(pickle.dumps(collector.sampler)) as replacement:
            assert set(replacement.obtain_samples(0, 1, None).actions.flat) == {policy.total()}
    with load_checkpoint(tmp_path / "run")["collector"] as loaded:
        assert first_infos(loaded)["visits"] == visits + 1
        loaded.policy.table[0, 0] += 1
        assert actions(loaded) == {policy.total() + 1}


def test_a_stock_layer_s_parameter_may_be_replaced_by_an_equal_one():
    policy = TorchPolicy(layer := nn.Linear(1, 1, bias=False), Ones())
    nn.init.ones_(layer.weight)
    with Collector(Ones, policy, steps=8) as collector:
        layer.weight = nn.Parameter(torch.ones(1, 1))
        assert actions(collector) == {1}
        layer.weight.data += 1
        assert actions(collector) == {2}


COUNTING_SCRIPT = """
import numpy as np
import trajkit

calls = 0

class Policy:
    steps, shift = 0, 0
    def get_actions(self, observations):
        global calls
        calls, Policy.steps = calls + 1, Policy.steps + 1
        return np.zeros((1, 1)), {"counts": np.array([[calls, Policy.steps, Policy.shift]])}

policy = Policy()
with trajkit.Collector("Pendulum-v1", policy, steps=2, n_envs=2, n_workers=2) as collector:
    for itr in range(1, 15):
        setattr(policy, f"setting_{itr}", itr)  # which lengthens the journal
        Policy.shift = itr
        if itr == 3:
            policy.helper = lambda: policy
        assert collector.collect().agent_infos["counts"].tolist() == [[itr] * 3] * 2, itr
"""


@pytest.mark.slow
def test_a_script_s_counters_go_on_in_other_processes_when_all_is_sent_again():
    subprocess.run([sys.executable, "-c", COUNTING_SCRIPT], check=True)


def test_buffers_on_a_device_are_compared_in_one_wait():
    class Summing(nn.Module):
        def forward(self, observations):
            return observations * sum(each.sum().float() for each in self.buffers())

    with SimulatedDevice() as device:
        module = Summing()
        for index, dtype in enumerate([torch.bool, torch.float32, torch.bfloat16, torch.int64]):
            module.register_buffer(f"b{index}", torch.ones([3] * index, dtype=dtype).to(DEVICE))
        with Collector(Ones, TorchPolicy(module, Ones()), steps=1, n_envs=1) as collector:
            assert actions(collector) == {40}
            module.b2.data.fill_(2)
            assert actions(collector) == {49}
            device.clear()
            assert actions(collector) == {49}
            assert sum("changed_nodes" in wait for wait in device.waits) == 1
            assert not any("content_of" in wait for wait in device.waits)


def test_the_user_s_own_schedule_follows_the_collector():
    def greedy(observations):
        return np.zeros(len(observations), int)

    policy = EpsilonGreedy(greedy, "CartPole-v1", LinearSchedule(1, 0, 64))
    with Collector("CartPole-v1", policy, steps=32, seed=0) as collector:
        assert collector.collect().actions.any() and policy.epsilon == 0.5
        collector.collect()
        assert policy.epsilon == 0
        assert not evaluate(policy, "CartPole-v1", 3, seed=0, deterministic=False).actions.any()
