"""A checkpoint that would lose what the run has learned is refused."""

import importlib
import json
import re
import sys

import pytest

from tests.sampler.conftest import launch  # noqa: F401
from tests.sampler.faults import output_of
from trajkit import Collector, load_checkpoint, save_checkpoint

torch = pytest.importorskip("torch")


def test_an_optimizer_needs_what_it_trains(tmp_path):
    actor, critic = torch.nn.Linear(2, 1), torch.nn.Linear(3, 1)
    alpha = torch.zeros(5, requires_grad=True)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), alpha])
    path = tmp_path / "run.ckpt"
    for others, shape in [
        ({"alpha": alpha}, r"\(1, 3\)"),
        ({"alpha": alpha, "critic": critic.state_dict()}, r"\(1, 3\)"),
        ({"critic": critic}, r"\(5,\)"),
    ]:
        with pytest.raises(ValueError, match=f"An optimizer trains .* {shape}.*state_dict"):
            save_checkpoint(path, actor=actor, optimizers=[optimizer], **others)
    assert not path.exists()

    save_checkpoint(path, optimizer=optimizer.state_dict())
    save_checkpoint(path, optimizer=optimizer, nets=(actor, critic), loss=lambda: alpha)
    saved = load_checkpoint(path)
    assert saved["optimizer"].param_groups[0]["params"][-1] is saved["loss"]()


@pytest.mark.parametrize("is_function", [False, True])
def test_a_state_dict_does_not_stand_for_the_network_of_a_collector(tmp_path, is_function):
    from trajkit.torch import TorchPolicy

    net, critic, path = torch.nn.Linear(4, 2), torch.nn.Linear(4, 1), tmp_path / "run.ckpt"
    policy = TorchPolicy(net, "CartPole-v1")
    copied = policy.get_param_values()
    if is_function:
        policy = lambda seen: net(torch.tensor(seen)).argmax(1)  # noqa: E731
    with Collector("CartPole-v1", policy, steps=1, n_envs=1) as collector:
        for others in [
            {"model": net.state_dict()},
            {"learner": {"model": copied}},
            {"model": net.state_dict(), "optimizer": torch.optim.SGD(net.parameters())},
        ]:
            with pytest.raises(ValueError, match=r"acts with a Linear .* only the state_dict"):
                save_checkpoint(path, collector=collector, **others)
        assert not path.exists()
        save_checkpoint(path, collector=collector, critic=critic.state_dict())
        save_checkpoint(path, collector=collector, target=torch.nn.Linear(4, 2))
        save_checkpoint(path, collector=collector, net=net, best=copied)


READERS = """
import collections, json, numpy as np, torch, trajkit

net, frozen = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2).requires_grad_(False)
table, moves = np.zeros(2), np.arange(2)
counts, settings = collections.defaultdict(int), {"move": 0}

class Learner:
    def __init__(self):
        self.values = [np.zeros(2)]

class Agent:
    weights = np.zeros(2)

    def __call__(self, observations):
        return np.full(len(observations), self.weights.argmax())

agent = Learner()

def forward(observations):
    return net(torch.as_tensor(observations))

policies = {
    "net": lambda seen: forward(seen).argmax(1),
    "table": lambda seen: np.full(len(seen), table.argmax()),
    "counts": lambda seen: np.full(len(seen), counts.get((0, 1), 0)),
    "agent": lambda seen: np.full(len(seen), agent.values[0].argmax()),
    "Agent.weights": Agent(),
    "nothing": lambda seen: frozen(torch.tensor(seen)).argmax(1) * int(moves[settings["move"]]),
}
collectors = {
    name: trajkit.Collector("CartPole-v1", policy, steps=8, n_workers=WORKERS)
    for name, policy in policies.items()
}
table[1] = counts[0, 1] = agent.values[0][1] = Agent.weights[1] = settings["move"] = 1

def refusal(**objects):
    try:
        trajkit.save_checkpoint("run.ckpt", **objects)
    except ValueError as error:
        return str(error).split("`")[1]

optimizer = torch.optim.SGD(net.parameters())
print(json.dumps([
    {name: refusal(collector=each) for name, each in collectors.items()},
    refusal(collector=collectors["net"], optimizer=optimizer),
    refusal(collector=collectors["net"], optimizer=optimizer, model=net),
    refusal(collector=collectors["net"], weights=net.state_dict()),
    refusal(collector=collectors["net"], net=None),
    refusal(collector=collectors["table"], tables=[table]),
]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("n_workers", ["1", "2"])
def test_what_a_policy_reads_from_the_script_must_be_saved_if_learned(launch, n_workers):  # noqa: F811
    script = READERS.replace("WORKERS", n_workers)
    alone, with_optimizer, *allowed = json.loads(output_of(launch(script)))
    assert alone.pop("nothing") is None
    assert list(alone.values()) == ["net", "table", "counts", "agent", "Agent.weights"]
    assert with_optimizer == "net" and allowed == [None] * 4


KINDS = """
import json, numpy as np, torch, trajkit

grid, by_text, figures = [[0.0, 0.0], [0.0, 0.0]], {}, {"Train/Loss": 0.0}
evolved, averaged = (torch.nn.Linear(4, 2).requires_grad_(False) for _ in range(2))
encoder, trained, pretrained = (torch.nn.Linear(4, 2).eval() for _ in range(3))
pretrained(torch.ones(4)).sum().backward()
averaged.register_forward_hook(lambda *arguments: None)

policies = {
    "grid": lambda seen: [np.argmax(grid[0])],
    "by_text": lambda seen: [int(by_text.get(str(seen), 0))],
    "evolved": lambda seen: evolved(torch.tensor(seen)).argmax(1),
    "trained": lambda seen: trained(torch.tensor(seen)).argmax(1),
    "pretrained": lambda seen: pretrained(torch.tensor(seen)).argmax(1),
    "averaged": lambda seen: averaged(torch.tensor(seen)).argmax(1),
    "encoder": lambda seen: encoder(torch.tensor(seen)).argmax(1) * len(figures),
}
made = [trajkit.Collector("CartPole-v1", each, steps=1, n_envs=1) for each in policies.values()]
grid[0][1] = by_text["[0 1]"] = figures["Train/Loss"] = 1.0
for net in evolved, averaged, trained:
    net.bias.data += 1

refused = []
for collector in made:
    collector.collect()
    try:
        trajkit.save_checkpoint("run.ckpt", collector=collector, weights=averaged.state_dict())
    except ValueError as error:
        refused.append(str(error).split("`")[1])
print(json.dumps(refused))
"""


@pytest.mark.slow
def test_tables_of_any_kind_count_as_learned_and_a_fixed_network_does_not(launch):  # noqa: F811
    refused = json.loads(output_of(launch(KINDS)))
    assert refused == ["grid", "by_text", "evolved", "trained", "pretrained"]


REBINDING = """
import numpy as np, trajkit

def named(observations):
    return observations[:, :1] * 0 + weights

weights = np.zeros(1, np.float32)
if Path("run.ckpt").exists():
    saved = trajkit.load_checkpoint("run.ckpt")
    collectors, weights, first = saved["collectors"], saved["weights"], 2
else:
    policies = named, lambda observations: observations[:, :1] * 0 + weights
    collectors, first = [trajkit.Collector("Pendulum-v1", each, steps=8) for each in policies], 0
for itr in range(first, 4):
    print([each.collect().actions.mean().item() for each in collectors])
    weights = weights + 0.25
    if itr == 1:
        trajkit.save_checkpoint("run.ckpt", collectors=collectors, weights=weights)
"""


@pytest.mark.slow
def test_a_resumed_policy_follows_a_global_that_the_script_assigns_anew(launch):  # noqa: F811
    unbroken, resumed = (output_of(launch(REBINDING)).splitlines() for _ in range(2))
    assert unbroken == [str([itr / 4] * 2) for itr in range(4)]
    assert resumed == unbroken[2:]


CONFIGURED = """
import argparse, numpy as np, trajkit

args = argparse.Namespace(eps=1.0)
if Path("run.ckpt").exists():
    saved = trajkit.load_checkpoint("run.ckpt")
else:
    policy = lambda seen: np.full((len(seen), 1), args.eps)
    saved = {"collector": trajkit.Collector("Pendulum-v1", policy, steps=8, n_workers=WORKERS)}
    saved |= SAVED
for itr in range(2):
    print(saved["collector"].collect().actions.mean())
    CHANGED.eps /= 2
trajkit.save_checkpoint("run.ckpt", **saved)
"""


@pytest.mark.slow
@pytest.mark.parametrize("n_workers", ["1", "2"])
@pytest.mark.parametrize(
    ("saved", "changed"),
    [("{}", "args"), ("{'args': args}", "args"), ("{'args': args}", "saved['args']")],
)
def test_a_resumed_lambda_follows_the_config_that_the_run_changes(
    launch,  # noqa: F811
    n_workers,
    saved,
    changed,
):
    script = CONFIGURED.replace("WORKERS", n_workers).replace("SAVED", saved)
    runs = [output_of(launch(script.replace("CHANGED", changed))) for _ in range(3)]
    assert list(map(float, "".join(runs).split())) == [0.5**itr for itr in range(6)]


AGENT = """
import numpy as np, torch

torch.manual_seed(0)
net, encoder = torch.nn.Linear(3, 1), torch.nn.Linear(3, 3)
table, moves = np.zeros(1, np.float32), np.ones(1, np.float32)

def act(seen):
    return net(encoder(torch.tensor(seen))).detach().numpy() * moves

def look_up(seen):
    return seen[:, :1] * 0 + table

def by_value():
    return lambda seen: seen[:, :1] * 0 + table
"""


@pytest.fixture
def agent(tmp_path, monkeypatch, request):
    """A module of the user's, whose name no other test has."""
    name = re.sub(r"\W", "_", request.node.name)
    (tmp_path / f"{name}.py").write_text(AGENT)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


def test_a_network_in_an_imported_module_is_saved_under_its_own_name(agent, tmp_path):
    path, name = tmp_path / "run.ckpt", f"{agent.__name__}.net"
    optimizer = torch.optim.SGD(agent.net.parameters())
    refusal = re.escape(f"after loading set `{name} = saved['{name}']`")
    with Collector("Pendulum-v1", agent.act, steps=4, n_envs=1) as collector:
        with pytest.raises(ValueError, match=refusal):
            save_checkpoint(path, collector=collector, net=agent.net, optimizer=optimizer)
        agent.net.bias.data += 0.5
        with pytest.raises(ValueError, match=refusal):
            save_checkpoint(path, collector=collector)
        save_checkpoint(path, collector=collector, weights=agent.net.state_dict())
        save_checkpoint(path, collector=collector, **{name: None})
        save_checkpoint(path, collector=collector, optimizer=optimizer, **{name: agent.net})
        unbroken = collector.collect()

    importlib.reload(agent)
    saved = load_checkpoint(path)
    agent.net = saved[name]
    with saved["collector"] as collector:
        assert collector.collect() == unbroken


def test_so_is_a_table_unless_it_goes_with_the_code(agent, tmp_path):
    namespace = {"__name__": __name__, "module": agent}
    through_module = eval("lambda seen: seen[:, :1] * 0 + module.table", namespace)
    policies = agent.look_up, through_module, agent.by_value()
    *refused, whole = (Collector("Pendulum-v1", each, steps=1, n_envs=1) for each in policies)
    agent.table += 1
    for collector in refused:
        with collector, pytest.raises(ValueError, match=f"reads `{agent.__name__}.table`"):
            save_checkpoint(tmp_path / "run.ckpt", collector=collector)
    with whole:
        save_checkpoint(tmp_path / "run.ckpt", collector=whole)
    importlib.reload(agent)
    with load_checkpoint(tmp_path / "run.ckpt")["collector"] as collector:
        assert collector.collect().actions.tolist() == [[1]]


BONUS = """
import collections, gymnasium, numpy as np, trajkit

counts, frames, table = collections.Counter(), [], np.zeros(1, int)

class Bonus(gymnasium.Wrapper):
    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        counts[seen] += 1
        frames.append(np.array([seen]))
        return seen, reward + counts[seen] ** -0.5, *rest

def act(seen):
    return table.repeat(len(seen))

def refusal(**objects):
    try:
        trajkit.save_checkpoint("run.ckpt", **objects)
    except ValueError as error:
        return str(error).split("`")[1]

if Path("run.ckpt").exists():
    saved = trajkit.load_checkpoint("run.ckpt")
    collector, counts = saved["collector"], saved["counts"]
else:
    collector = trajkit.Collector(lambda: Bonus(gymnasium.make("FrozenLake-v1")), act, steps=8)
collector.collect()
print(refusal(collector=collector), refusal(collector=collector, counts=counts))
table += 1
print(refusal(collector=collector, counts=counts))
"""


@pytest.mark.slow
def test_an_env_s_table_counts_too_and_a_resumed_run_is_refused_alike(launch):  # noqa: F811
    for _ in range(2):
        assert output_of(launch(BONUS)).split() == ["counts", "None", "table"]
