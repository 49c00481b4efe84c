"""check_policy, on right policies and on one with each bug that it looks for."""

import threading

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from trajkit import policies
from trajkit.testing import check_policy, make_env_spec, make_trajectory_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests.testing.test_check_policy")

SPEC = make_env_spec(Box(-1, 1, (2,)), Box(-1, 1, (2,)))


class Recurrent:
    """A noisy running sum with every optional method. `bug` names what it does wrong."""

    def __init__(self, bug=None):
        self.bug = bug
        self.weights = np.array([1.0, 2.0])
        self.rng = np.random.default_rng(0)
        self.hidden = self.count = None

    def seed(self, seed):
        if self.bug != "seed does nothing":
            self.rng = np.random.default_rng(None if self.bug == "fresh entropy" else seed)

    def reset(self, do_resets=None):
        do_resets = np.ones(1, bool) if do_resets is None else do_resets
        if self.hidden is None or self.bug == "resets all lanes":
            self.hidden, self.count = np.zeros((len(do_resets), 2)), np.zeros((len(do_resets), 1))
        if self.bug != "keeps hidden":
            self.hidden[do_resets] = 0
        if self.bug != "keeps count":
            self.count[do_resets] = 0

    def get_actions(self, observations):
        if self.bug == "scales in place":
            observations /= 2
        if self.bug == "batch norm":
            observations = observations - observations.mean(0)
        self.hidden += observations * self.weights
        self.count += 1
        actions = (self.hidden / self.count + self.rng.normal(size=self.hidden.shape)).astype("f4")
        wrong = {
            "squeezes": actions.squeeze(),
            "shape": actions[:, :1],
            "nan": actions * np.nan,
            "integers": actions.astype(int),
            "float64": actions.astype(float),
        }
        infos = {"log_std": np.zeros(2)} if self.bug == "info rows" else {"hidden": self.hidden}
        return wrong.get(self.bug, actions), infos

    def final_info(self, observations, mask):
        if self.bug == "final_info advances":
            self.hidden += observations
        return {"value": (self.hidden + observations).sum(None if self.bug == "one value" else 1)}

    def get_state(self):
        return {"hidden": self.hidden, "count": self.count}

    def set_state(self, state):
        self.hidden = state["hidden"]
        if self.bug != "partial state":
            self.count = state["count"]

    def get_param_values(self):
        return list(self.weights) if self.bug == "list" else self.weights

    def set_param_values(self, values):
        if self.bug != "ignores parameters":
            self.weights = values[::-1] if self.bug == "reorders parameters" else values


@pytest.mark.parametrize(
    "policy",
    [
        Recurrent(),
        np.tanh,
        lambda observations: np.random.normal(observations).astype("f4"),
        policies.RandomPolicy(SPEC),
        policies.FixedPolicy(SPEC, np.linspace([0, 0], [1, 1], 30, dtype="f4")),
        policies.EpsilonGreedy(Recurrent(), SPEC, 0.5),
        policies.OrnsteinUhlenbeckNoise(policies.NormalizeObservations(Recurrent(), SPEC), SPEC),
        policies.FrameStack(lambda stacks: stacks.mean(1), 3),
    ],
    ids=lambda policy: type(policy).__name__,
)
def test_right_policies_pass(policy):
    check_policy(policy, SPEC)


def test_any_spaces(any_trajectory_batch):
    check_policy(policies.RandomPolicy(any_trajectory_batch.env_spec), any_trajectory_batch)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("squeezes", r"actions: .* with 1 it has shape \(2,\)"),
        ("shape", r"actions: .*shape \(2,\), but got shape \(1,\)"),
        ("nan", "actions: .*must be finite"),
        ("integers", "actions: .*must have dtype float32"),
        ("info rows", r"infos: infos\['log_std'\] must have a row for each lane"),
        ("scales in place", "inputs: it changes the observations"),
        ("fresh entropy", "seeding: two copies with one seed differ"),
        ("seed does nothing", "seeding: .*every worker would draw the same"),
        ("batch norm", "lanes: other observations in lane 1 changed"),
        ("resets all lanes", "reset: .*changed the lanes that go on"),
        ("keeps hidden", "reset: .*still depend on the episode before"),
        ("keeps count", "reset: .*still depend on the episode before"),
        ("final_info advances", "final info: final_info must not advance"),
        ("one value", r"final info: final_info\['value'\] must have a row"),
        ("partial state", "state: a copy given set_state"),
        ("list", "parameters: get_param_values returns a list"),
        ("ignores parameters", "parameters: get_param_values does not give"),
        ("reorders parameters", r"parameters: set_param_values\(get_param_values\(\)\) changed"),
    ],
)
def test_each_fault_is_found_alone(bug, message):
    with pytest.raises(AssertionError, match=message) as caught:
        check_policy(Recurrent(bug), SPEC)
    assert str(caught.value).count("\n- ") == 1


def test_wider_floats_are_a_warning_and_the_policy_is_left_alone():
    policy = Recurrent("float64")
    with pytest.warns(UserWarning, match="dtype float32, but got float64"):
        check_policy(policy, SPEC)
    assert policy.hidden is None


def test_a_choice_out_of_range():
    with pytest.raises(AssertionError, match="action must be from 0 to 1, but is 2"):
        check_policy(lambda rows: np.full(len(rows), 2), make_env_spec(None, Discrete(2)))


def test_a_policy_of_single_actions_that_never_resets():
    class Forgetful(policies.FixedPolicy):
        def reset(self, do_resets=None):
            pass

    with pytest.raises(AssertionError, match="still depend on the episode before"):
        check_policy(Forgetful(SPEC, np.linspace([0, 0], [1, 1], 30, dtype="f4")), SPEC)


def test_pickling():
    class Locked(Recurrent):
        def __deepcopy__(self, memo):
            return Locked()

        def __reduce__(self):
            return Locked, (), {"lock": threading.Lock()}

    class Lossy(Locked):
        def __reduce__(self):
            return Recurrent, (), {"weights": np.zeros(2)}

    with pytest.raises(AssertionError, match="pickling: raised TypeError"):
        check_policy(Locked(), SPEC)
    with pytest.raises(AssertionError, match="pickling: an unpickled policy differs"):
        check_policy(Lossy(), SPEC)


def test_a_batch_gives_real_observations():
    spec = make_env_spec(Dict({"legal": MultiBinary(2)}), Discrete(2))
    legal = np.eye(2, dtype=np.int8)
    batch = make_trajectory_batch([2], env_spec=spec, observations={"legal": legal})

    def the_legal_one(observations):
        return np.nonzero(observations["legal"])[1]

    check_policy(the_legal_one, batch)
    with pytest.raises(AssertionError, match="a row for each lane"):
        check_policy(the_legal_one, spec)


def test_torch_policies():
    torch = pytest.importorskip("torch")
    from trajkit.torch import TorchPolicy

    state = torch.get_rng_state()
    with torch.random.fork_rng([]):
        layer = torch.nn.Linear(2, 2)
    spec = make_env_spec(Box(-1, 1, (2,)), Discrete(2))
    check_policy(TorchPolicy(layer, spec), spec)
    assert torch.equal(torch.get_rng_state(), state)

    class OwnGenerator:
        def __init__(self):
            self.generator = torch.Generator()

        def get_actions(self, observations):
            return torch.rand(len(observations), 2, generator=self.generator), {}

    class Unseeded(OwnGenerator):
        def seed(self, seed):
            pass

    check_policy(OwnGenerator(), SPEC)
    with pytest.raises(AssertionError, match="every worker would draw the same"):
        check_policy(Unseeded(), SPEC)


def test_bad_arguments():
    with pytest.raises(TypeError, match="A policy must be an instance"):
        check_policy(Recurrent, SPEC)
    with pytest.raises(TypeError, match="Expected an EnvSpec"):
        check_policy(Recurrent(), "CartPole-v1")


def test_a_policy_that_samples_on_cuda():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    state = torch.cuda.get_rng_state()
    check_policy(lambda rows: torch.rand(len(rows), 2, device="cuda"), SPEC)
    assert torch.equal(torch.cuda.get_rng_state(), state)
