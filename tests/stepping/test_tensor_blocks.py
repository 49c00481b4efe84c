"""Fragments of a same-step tensor env: the stepping loop's batches, with one wait a call."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

import trajkit  # noqa: E402
from tests.envs.batched import IsaacLike, ManiSkillLike, WalkerVectorEnv, state_of  # noqa: E402
from tests.simulated_device import DEVICE, SimulatedDevice  # noqa: E402
from tests.stepping.by_hand import assert_same_episodes  # noqa: E402
from tests.stepping.test_on_device import assert_same, each_device, using  # noqa: E402
from trajkit import Collector  # noqa: E402
from trajkit._engine import block_loop  # noqa: E402
from trajkit.data._shared import columns  # noqa: E402
from trajkit.policies import (  # noqa: E402
    EpsilonGreedy,
    FrameStack,
    GaussianNoise,
    NormalizeObservations,
    OrnsteinUhlenbeckNoise,
    PolicyWrapper,
)
from trajkit.torch import TorchPolicy  # noqa: E402


class Head(torch.nn.Module):
    """A Gaussian, or with `draws` its own noisy action. It adds up whatever it is given."""

    def __init__(self, draws=False, has_value=True):
        super().__init__()
        self.log_std = torch.nn.Parameter(torch.zeros(1))
        self.draws, self.has_value = draws, has_value

    def forward(self, observations, **memory):
        shown = state_of(observations)
        total = sum(each.reshape(len(shown), -1).sum(1) for each in (shown, *memory.values()))
        mean = total[:, None] % 3
        outputs = {"mean": mean, "log_std": self.log_std}
        if self.draws:
            outputs = {"action": mean + torch.randn_like(mean)}
        if self.has_value:
            outputs["value"] = total
        return {**outputs, "state": memory["state"] + mean} if "state" in memory else outputs


MEMORY = {"initial_state": np.ones(1, np.float32), "prev_action": True, "prev_reward": True}
WRAPPERS = {
    "frames": lambda policy, env: FrameStack(policy, 3),
    "normalizer": lambda policy, env: NormalizeObservations(policy, env),
    "gaussian": lambda policy, env: GaussianNoise(policy, env),
    "correlated": lambda policy, env: OrnsteinUhlenbeckNoise(policy, env),
    "epsilon": lambda policy, env: EpsilonGreedy(policy, env, 0.3),
}


class Successes(WalkerVectorEnv):
    """With logged and masked infos."""

    def infos(self, **given):
        walkers = self.walkers
        extra = {"success": walkers.time == 2, "far": walkers.position, "_far": walkers.lane > 1}
        return {**given, **extra}


class Untidy(WalkerVectorEnv):
    """Its results are in other forms than the usual, and some change their dtype."""

    def step(self, actions):
        shown, rewards, terminated, truncated, infos = super().step(actions)
        finals = np.empty(self.num_envs, object)
        finals[:] = list(columns.snapshot(infos["final_obs"]))
        flags = terminated[:, None].float(), columns.snapshot(truncated)
        return shown.double(), columns.snapshot(rewards), *flags, {**infos, "final_obs": finals}


ENVS = {
    "bare": lambda n, device: WalkerVectorEnv(n, "SameStep", device, has_infos=False),
    "nested": lambda n, device: WalkerVectorEnv(n, "SameStep", device, nested=True),
    "no finals": lambda n, device: WalkerVectorEnv(n, "SameStep", device, has_final=False),
    "successes": lambda n, device: Successes(n, "SameStep", device),
    "untidy": lambda n, device: Untidy(n, "SameStep", device),
    "isaac": IsaacLike,
    "maniskill": ManiSkillLike,
}


def collector_of(env, device, n_ticks, wrappers=(), is_recurrent=False, **head):
    policy = TorchPolicy(Head(**head).to(device), env, **(MEMORY if is_recurrent else {}))
    for name in sorted(wrappers, key="normalizer".__eq__):
        policy = WRAPPERS[name](policy, env)
    return Collector(env, policy, steps=env.num_envs * n_ticks, seed=1, allow_missing_final=True)


@contextlib.contextmanager
def counting_blocks(are_allowed=True):
    made = block_loop.assemble_block
    no_roller = mock.patch.object(block_loop, "tensor_roller", lambda *_: None)
    with (
        contextlib.nullcontext() if are_allowed else no_roller,
        mock.patch.object(block_loop, "assemble_block", side_effect=made) as spy,
    ):
        yield spy


def compare_with_the_stepping_loop(device, env, n_lanes, n_ticks, plan, **policy):
    def run(in_blocks):
        with collector_of(ENVS[env](n_lanes, device), device, n_ticks, **policy) as collector:
            for is_block in in_blocks:
                with counting_blocks(is_block) as blocks:
                    yield collector.collect()
                assert blocks.call_count == is_block

    with using(device):
        batches, expected = list(run(plan)), list(run([False] * len(plan)))
        for batch, other in zip(batches, expected):
            assert_same_episodes(batch, other)
        assert_same(batches, expected)


@pytest.mark.slow
@each_device
@settings(max_examples=15)
@given(
    env=st.sampled_from(list(ENVS)),
    n_lanes=st.integers(1, 7),
    n_ticks=st.integers(1, 7),
    plan=st.sampled_from([[True, True, True], [False, True, False]]),
    wrappers=st.lists(st.sampled_from(list(WRAPPERS)), max_size=2, unique=True),
    is_recurrent=st.booleans(),
    draws=st.booleans(),
    has_value=st.booleans(),
)
def test_blocks_and_the_stepping_loop_give_equal_batches(
    device, env, n_lanes, n_ticks, plan, wrappers, is_recurrent, draws, has_value
):
    policy = {"wrappers": wrappers, "is_recurrent": is_recurrent, "draws": draws}
    compare_with_the_stepping_loop(
        device, env, n_lanes, n_ticks, plan, has_value=has_value, **policy
    )


@pytest.mark.parametrize("env", ENVS)
def test_each_kind_of_env_goes_on_from_blocks_to_ticks(env):
    policy = {"wrappers": ["frames", "correlated"], "is_recurrent": True}
    compare_with_the_stepping_loop("cpu", env, 4, 3, [True, True, False], **policy)


@pytest.mark.parametrize("env", ENVS)
def test_large_blocks_that_keep_only_their_endings_are_the_same(env, monkeypatch):
    monkeypatch.setattr("trajkit._loop.tick_table._HUGE_BYTES", 1)
    compare_with_the_stepping_loop("cpu", env, 5, 7, [True, True, False])


@pytest.mark.parametrize(
    ("env", "policy"),
    [
        ("bare", {"draws": True}),
        ("successes", {"wrappers": ["normalizer", "gaussian"]}),
        ("nested", {"wrappers": ["frames", "correlated", "epsilon"], "is_recurrent": True}),
    ],
)
def test_a_call_waits_once(env, policy):
    with (
        SimulatedDevice() as device,
        collector_of(ENVS[env](7, DEVICE), DEVICE, 3, **policy) as collector,
    ):
        for _ in range(2):
            device.clear()
            collector.collect()
        assert len(device.waits) == 1, device.waits


@pytest.mark.parametrize("device", ["cpu", pytest.param("meta", marks=pytest.mark.slow)])
@pytest.mark.parametrize("what", ["reward", "action", "action that the env refuses"])
def test_a_value_that_is_not_finite_names_its_lane_and_step(device, what):
    class Spoilt(WalkerVectorEnv):
        spoils = False

        def step(self, actions):
            if what.endswith("refuses"):
                assert actions.isfinite().all()
            shown, rewards, *rest = super().step(actions.nan_to_num())
            here = (self.walkers.lane == 4) & (self.walkers.time == 3) & Spoilt.spoils
            if what == "reward":
                return shown, rewards.masked_fill(here, np.inf), *rest
            return shown.masked_fill(here[:, None], np.nan), rewards, *rest

    message = "Rewards must be finite.* 4, step 2" if what == "reward" else "finite.* 4, step 3 of"
    with using(device), collector_of(Spoilt(6, "SameStep", device), device, 2) as collector:
        first = collector.collect()
        Spoilt.spoils = True
        with pytest.raises(ValueError, match=message):
            collector.collect()
        Spoilt.spoils = False
        batch = collector.collect()
        assert not batch.provenance["start_step"].any()
        assert not np.isin(batch.provenance["episode_id"], first.provenance["episode_id"]).any()
        assert not batch.check()


class Wide(WalkerVectorEnv):
    """With rewards that are vectors, and any action space."""

    def __init__(self, action_space, device):
        super().__init__(37, "SameStep", device, has_infos=False)
        self.single_action_space = action_space

    def step(self, actions):
        shown, rewards, *rest = super().step(actions.reshape(37, -1)[:, :1].float())
        return shown, torch.stack([rewards, -rewards], 1), *rest


class Reusing(torch.nn.Linear):
    """It overwrites its input and its earlier outputs, and its ninth call gives one more."""

    def __init__(self, head):
        super().__init__(2, 27)
        self.head, self.log_std, self.n_calls = head, torch.nn.Parameter(torch.randn(13)), 0
        self.register_buffer("outputs", torch.zeros(37, 27))

    def forward(self, observations):
        outputs = self.outputs.copy_(super().forward(observations.sin_()))
        self.n_calls += 1
        named = {"value": outputs[:, 26:], **({"once": outputs[:, 0]} if self.n_calls == 9 else {})}
        if self.head == "logits":
            return {"logits": outputs[:, :13], **named}
        log_std = self.log_std if self.head == "parameter" else outputs[:, 13:26]
        return {"mean": outputs[:, :13], "log_std": log_std, **named}


@pytest.mark.slow
@each_device
@pytest.mark.parametrize("head", ["logits", "parameter", "output"])
def test_each_head_gives_the_stepping_loops_bits(device, head):
    def run(in_blocks):
        torch.manual_seed(0)
        env = Wide(Discrete(13) if head == "logits" else Box(-1e4, 1e4, (13,)), device)
        policy = TorchPolicy(Reusing(head).to(device), env)
        with Collector(env, policy, steps=37 * 4, seed=1) as collector, counting_blocks(in_blocks):
            return [collector.collect() for _ in range(2)]

    with using(device):
        for batch, expected in zip(run(True), run(False)):
            assert_same_episodes(batch, expected)


def test_lost_final_observations_are_refused():
    env = ENVS["no finals"](3, "cpu")
    collector = Collector(env, TorchPolicy(Head(), env), steps=12)
    with collector, pytest.raises(ValueError, match="allow_missing_final=True"):
        collector.collect()


def test_a_checkpoint_goes_on_exactly(tmp_path):
    with collector_of(ENVS["nested"](5, "cpu"), "cpu", 3, ["frames"], True) as collector:
        collector.collect()
        trajkit.save_checkpoint(tmp_path / "run.ckpt", collector=collector)
        with trajkit.load_checkpoint(tmp_path / "run.ckpt")["collector"] as loaded:
            for _ in range(2):
                assert_same_episodes(loaded.collect(), collector.collect())


class Counting(PolicyWrapper):
    def get_tensor_actions(self, observations, live=None):
        self.state = 1 + (observations[:, 0] * 0 if self.state is None else self.state)
        actions, infos = super().get_tensor_actions(observations, live)
        return actions, {**infos, "count": self.state}


def test_a_wrapper_of_the_users_keeps_the_stepping_loop():
    env = ENVS["bare"](4, "cpu")
    with (
        Collector(env, Counting(TorchPolicy(Head(), env)), steps=24) as collector,
        counting_blocks() as blocks,
    ):
        batch = collector.collect()
    assert (batch.agent_infos["count"] == batch.observations[:, 1] + 1).all()
    assert not blocks.called
