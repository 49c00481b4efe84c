"""Sampling with `on_device`: the same data as on the host, with no copy through it."""

import contextlib
import cProfile
import functools
import gc
import math
import pickle
import warnings
import weakref

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from tests.envs.batched import MODES, Walker, WalkerVectorEnv, drift, sampler_of, state_of  # noqa: E402
from tests.simulated_device import DEVICE, SimulatedDevice  # noqa: E402
from trajkit import Collector, TrajectoryBatch, log_performance  # noqa: E402
from trajkit.data._shared import columns, stored  # noqa: E402
from trajkit.envs import bound_actions, spec_of  # noqa: E402
from trajkit.performance import EpisodeTracker  # noqa: E402
from trajkit.policies import FrameStack  # noqa: E402
from trajkit.replay import ReplayBuffer  # noqa: E402
from trajkit.returns import gae  # noqa: E402
from trajkit.sampler import CentralSampler, LocalSampler, VecSampler  # noqa: E402
from trajkit.torch import TorchPolicy, to_torch  # noqa: E402

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)]
each_device = pytest.mark.parametrize("device", DEVICES)
each_mode = pytest.mark.parametrize("mode", MODES)


def using(device):
    return SimulatedDevice() if device == "meta" else contextlib.nullcontext()


class Drift(torch.nn.Module):
    """Exact in float32, on any device and for any number of rows."""

    def __init__(self, is_recurrent=False):
        super().__init__()
        self.scale, self.is_recurrent = torch.nn.Parameter(torch.ones(())), is_recurrent

    def forward(self, observations, state=None, prev_reward=None):
        shown = state_of(observations)
        shown = shown.sum(1) if shown.ndim == 3 else shown  # stacked frames
        outputs = {"action": drift(shown) * self.scale, "value": shown.sum(1)}
        if self.is_recurrent:
            outputs["state"] = state + shown[:, 1:] + prev_reward[:, None] % 2
            outputs["action"] = outputs["action"] + outputs["state"] % 2
        return outputs


def policy_for(env, kind, device="cpu"):
    if kind == "numpy":
        return drift
    memory = {"initial_state": np.zeros(1, np.float32), "prev_reward": True}
    is_recurrent = kind == "recurrent"
    policy = TorchPolicy(Drift(is_recurrent).to(device), env, **(memory if is_recurrent else {}))
    return FrameStack(policy, 3) if kind == "frames" else policy


def batches_of(policy, env, ticks, sizes=(1, 1, 1), **options):
    with sampler_of(policy, env, ticks, **options) as sampler:
        return [sampler.obtain_samples(0, size, None) for size in sizes]


def devices_of(batch, *names):
    leaves = columns.leaves({name: stored(batch, name) for name in names})
    return {leaf.device.type if torch.is_tensor(leaf) else None for _, leaf in leaves}


def assert_same(batches, expected):
    """`==` leaves dtypes out."""
    assert batches == expected
    for batch, other in zip(batches, expected):
        for name in ("observations", "last_observations", "actions", "rewards", "env_infos"):
            dtypes = [columns.map_leaves(np.result_type, getattr(b, name)) for b in (batch, other)]
            assert dtypes[0] == dtypes[1]
        assert columns.equal(batch.provenance, other.provenance)
        assert columns.equal(batch.history, other.history)


@pytest.mark.slow
@each_device
@each_mode
@settings(max_examples=settings().max_examples // 3)
@given(
    n_lanes=st.integers(1, 7),
    ticks=st.none() | st.integers(1, 9),
    sizes=st.lists(st.integers(1, 20), min_size=1, max_size=2),
    kind=st.sampled_from(["numpy", "torch", "recurrent", "frames"]),
    nested=st.booleans(),
    has_final=st.booleans(),
    limit=st.none() | st.integers(1, 4),
)
def test_a_tensor_env_and_its_numpy_twin_give_equal_batches(
    device, mode, n_lanes, ticks, sizes, kind, nested, has_final, limit
):
    options = {"allow_missing_final": not has_final, "limit": limit if mode == "Disabled" else None}
    twin = WalkerVectorEnv(n_lanes, mode, None, nested, has_final)
    expected = batches_of(policy_for(twin, kind), twin, ticks, sizes, **options)
    with using(device):
        env = WalkerVectorEnv(n_lanes, mode, device, nested, has_final)
        policy = policy_for(env, kind, device)
        batches = batches_of(policy, env, ticks, sizes, on_device=True, **options)
        for batch in batches:
            assert devices_of(batch, "observations", "last_observations") == {device}
            assert devices_of(batch, "rewards", "lengths", "step_types") == {None}
        assert not env.walkers.got_arrays
        assert_same(batches, expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("kind", ["torch", "recurrent", "frames"])
@pytest.mark.parametrize("env_device", [None, "cpu"])
@each_mode
def test_observations_uploaded_for_a_policy_stay_there(device, kind, env_device, mode):
    twin = WalkerVectorEnv(4, mode)
    expected = batches_of(policy_for(twin, kind), twin, 4)
    with using(device):
        env = WalkerVectorEnv(4, mode, env_device)
        batches = batches_of(policy_for(env, kind, device), env, 4, on_device=True)
        names = "observations", "last_observations", "actions", "agent_infos", "last_agent_infos"
        assert devices_of(batches[1], *names) == {device}
        assert_same(batches, expected)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_cpu_policy_acts_in_an_env_on_a_device(device):
    twin = WalkerVectorEnv(4, "SameStep")
    expected = batches_of(policy_for(twin, "recurrent"), twin, 4)
    with using(device):
        env = WalkerVectorEnv(4, "SameStep", device)
        assert_same(batches_of(policy_for(env, "recurrent"), env, 4, on_device=True), expected)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("sampler_class", [LocalSampler, VecSampler])
def test_separate_envs_follow_a_policy_from_device_to_device(device, sampler_class):
    def run(places):
        env = gymnasium.make("Pendulum-v1", max_episode_steps=4)
        module = torch.nn.Sequential(torch.nn.AdaptiveMaxPool1d(1), torch.nn.PReLU())
        options = {"n_envs": 3, "on_device": True, "kind": sampler_class}
        with sampler_of(TorchPolicy(module, env), env, 3, **options) as sampler:
            policies = (TorchPolicy(module.to(place), env) for place in places)
            return [sampler.obtain_samples(0, 10, policy) for policy in policies]

    expected = run(["cpu"] * 4)
    with using(device):
        batches = run([device, "cpu", device, device])
        found = [devices_of(batch, "observations", "actions") for batch in batches]
        assert found == [{device}, {None}, {device}, {device}]
        assert_same(batches, expected)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_central_sampler_keeps_what_it_uploads(device):
    def run(place, kind):
        make = functools.partial(Walker, 2)
        policy = policy_for(make(), "torch", place)
        with sampler_of(policy, make, 6, n_envs=3, kind=kind, on_device=True) as sampler:
            for name in ("torch", "recurrent"):
                yield sampler.obtain_samples(0, 1, policy_for(make(), name, place))
                yield sampler.obtain_exact_trajectories(4, None)

    expected = list(run("cpu", VecSampler))
    with using(device) as counts:
        batches = list(run(device, CentralSampler))
        assert counts is None or not has_observations(counts.fetched)
        for batch in batches:
            assert devices_of(batch, "observations", "last_observations", "actions") == {device}
        assert batches == expected


@each_device
@pytest.mark.parametrize("ticks", [1, 4, None])
def test_overwriting_the_envs_buffers_or_the_learners_tensors_changes_no_batch(device, ticks):
    twin = WalkerVectorEnv(3, "SameStep")
    expected = batches_of(policy_for(twin, "torch"), twin, ticks)
    with using(device):
        env, batches = WalkerVectorEnv(3, "SameStep", device), []
        with sampler_of(policy_for(env, "torch", device), env, ticks, on_device=True) as sampler:
            for _ in range(3):
                batches.append(sampler.obtain_samples(0, 1, None))
                data = to_torch(batches[-1], device)
                for name in ("observations", "last_observations", "actions", "rewards"):
                    getattr(data, name).fill_(-9)
                data.agent_infos["value"].fill_(-9)
        env.walkers.overwrite()
        assert_same(batches, expected)


@pytest.mark.parametrize(("keywords", "device"), [({}, "cpu"), ({"on_device": False}, None)])
def test_a_collector_keeps_the_on_device_of_a_partial(keywords, device):
    kind, env = functools.partial(VecSampler, **keywords), WalkerVectorEnv(2, "SameStep", "cpu")
    with Collector(env, drift, steps=4, sampler_class=kind) as collector:
        assert devices_of(collector.collect(), "observations") == {device}


@each_device
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_one_flag_may_be_on_the_host(device, mode):
    class HostTimeouts(WalkerVectorEnv):
        def step(self, actions):
            *results, truncated, infos = super().step(actions)
            return *results, truncated.cpu(), infos

    expected = batches_of(drift, WalkerVectorEnv(7, mode), 6)
    with using(device):
        assert_same(batches_of(drift, HostTimeouts(7, mode, device), 6, on_device=True), expected)


def test_a_policy_may_overwrite_its_observations():
    class Overwriting:
        def get_actions(self, observations):
            return drift(observations), {}

        def get_tensor_actions(self, observations, live):
            actions = drift(observations)
            observations.fill_(-9)
            return actions, {}

    for ticks in (4, None):
        expected = batches_of(drift, WalkerVectorEnv(3, "SameStep"), ticks)
        env = WalkerVectorEnv(3, "SameStep", "cpu")
        assert_same(batches_of(Overwriting(), env, ticks, on_device=True), expected)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_last_values_take_a_few_forward_passes_of_the_usual_size(device):
    sizes = []

    class Counted(Drift):
        def forward(self, observations):
            sizes.append(len(observations))
            return super().forward(observations)

    twin, env = (WalkerVectorEnv(70, "SameStep", place) for place in (None, device))
    batches = batches_of(TorchPolicy(Counted(), env), env, 20, [1], on_device=True)
    assert sizes == [70] * (20 + math.ceil(len(batches[0]) / 70))
    assert_same(batches, batches_of(policy_for(twin, "torch"), twin, 20, [1]))


def counted(env_device, mode, kind, n_lanes, ticks):
    """The simulated device's counts for a sampler's second call."""
    with SimulatedDevice() as device:
        env = WalkerVectorEnv(n_lanes, mode, env_device)
        with sampler_of(policy_for(env, kind, DEVICE), env, ticks, on_device=True) as sampler:
            sampler.obtain_samples(0, 1, None)
            device.clear()
            sampler.obtain_samples(0, 1, None)
    return device


@pytest.mark.slow
@each_mode
@pytest.mark.parametrize("kind", ["torch", "recurrent", "frames"])
@pytest.mark.parametrize("env_device", [DEVICE, None])
def test_a_tick_waits_once_unless_it_is_in_a_block(env_device, mode, kind):
    short, long = (counted(env_device, mode, kind, 14, ticks).waits for ticks in (3, 9))
    if env_device is not None and mode == "SameStep":
        assert len(short) == len(long) == 1, long
        return
    assert len(long) - len(short) == 9 - 3, long
    assert len(short) <= 3 + 2, short  # the rewards, and the policy's check of its actions


@needs_cuda
@each_mode
@pytest.mark.parametrize("kind", ["torch", "recurrent", "frames"])
@pytest.mark.parametrize("env_device", ["cuda", None])
def test_a_tick_or_a_block_waits_once_on_cuda(env_device, mode, kind):
    env = WalkerVectorEnv(14, mode, env_device)
    with sampler_of(policy_for(env, kind, "cuda"), env, 20, on_device=True) as sampler:
        sampler.obtain_samples(0, 1, None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                sampler.obtain_samples(0, 1, None)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    least, most = (1, 1) if env_device and mode == "SameStep" else (20, 20 + 2)
    assert least <= sum("called a synchronizing" in str(each.message) for each in caught) <= most


@each_mode
def test_the_work_for_the_device_does_not_grow_with_the_lanes(mode):
    few, many = (counted(DEVICE, mode, "torch", n_lanes, 6) for n_lanes in (14, 1400))
    assert few.n_operations == many.n_operations
    assert len(few.uploaded) == len(many.uploaded)


@each_mode
def test_no_python_work_grows_with_the_lanes(mode):
    def n_calls(n_lanes):
        env = WalkerVectorEnv(n_lanes, mode, "cpu")
        with sampler_of(policy_for(env, "torch"), env, 6, on_device=True) as sampler:
            sampler.obtain_samples(0, 1, None)
            with cProfile.Profile() as profile:
                sampler.obtain_samples(0, 1, None)
        return sum(entry.callcount for entry in profile.getstats())

    assert n_calls(2800) <= n_calls(14) + 50


@each_mode
def test_a_training_step_fetches_no_observation(mode, performance_log):
    with SimulatedDevice() as device:
        env, tracker = WalkerVectorEnv(7, mode, DEVICE), EpisodeTracker(0.9)
        buffer = ReplayBuffer(spec_of(env), 200, device=DEVICE)
        with sampler_of(policy_for(env, "torch", DEVICE), env, 6, on_device=True) as sampler:
            for itr in range(3):
                batch = sampler.obtain_samples(itr, 50, None)  # two rounds, which are joined
                data = to_torch(batch, DEVICE)
                values = data.agent_infos["value"], data.last_agent_infos["value"]
                advantages, _ = gae(batch, *values, 0.9, 0.9)
                assert log_performance(itr, tracker.update(batch), 0.9)
                buffer.add(batch)
                assert f"{len(batch)}" in repr(batch)
                assert advantages.device == data.observations.device == DEVICE
        assert not has_observations(device.fetched + device.uploaded)
        assert batch.observations.shape == (batch.n_steps, 2)
        assert has_observations(device.fetched)


def has_observations(shapes):
    """Only they have 2 as their last axis."""
    return any(len(shape) > 1 and shape[-1] == 2 for shape in shapes)


@each_device
@pytest.mark.parametrize("ticks", [4, None])
def test_a_non_finite_reward_names_its_lane_and_step(device, ticks):
    class Poisoned(gymnasium.vector.VectorRewardWrapper):
        def rewards(self, rewards):
            walkers = self.env.walkers
            return torch.where((walkers.lane == 4) & (walkers.time == 3), torch.nan, rewards)

    with using(device), pytest.raises(ValueError, match=r"finite.*nan.*lane 4, step 2 "):
        env = Poisoned(WalkerVectorEnv(5, "SameStep", device))
        batches_of(policy_for(env, "torch", device), env, ticks, [100], on_device=True)


@each_device
def test_a_nan_policy_is_blamed_and_fails_no_later_call(device):
    with using(device):
        env = WalkerVectorEnv(3, "SameStep", device)
        policy = policy_for(env, "torch", device)
        with sampler_of(policy, env, 4, on_device=True) as sampler:
            with pytest.raises(ValueError, match="action must be finite, but lane 0"):
                sampler.obtain_samples(0, 1, {"scale": np.float32("nan")})
            assert sampler.obtain_samples(0, 1, {"scale": np.float32(1)}).n_steps == 12


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_a_nan_policy_is_blamed_long_before_its_episodes_end(overlap):
    def make():
        env = gymnasium.make("Pendulum-v1", max_episode_steps=1000, disable_env_checker=True)
        return gymnasium.wrappers.TransformObservation(env, np.nan_to_num, env.observation_space)

    class Broken(torch.nn.Linear):
        def forward(self, observations):
            return {"action": super().forward(observations) * torch.nan}

    with using("meta") as device:
        policy = TorchPolicy(Broken(3, 1).to("meta"), make())
        options = {"n_envs": 2, "kind": CentralSampler, "overlap": overlap}
        with sampler_of(policy, make, 4, **options) as sampler:
            with pytest.raises(ValueError, match="action must be finite"):
                sampler.obtain_exact_trajectories(2, None)
            assert len(device.fetched) < 1000


def test_whole_episodes_after_fragments_take_no_more_work():
    def n_operations(after_fragments):
        with using("meta") as device:
            make = functools.partial(gymnasium.make, "Pendulum-v1")
            policy = TorchPolicy(torch.nn.Linear(3, 1).to("meta"), make())
            with sampler_of(policy, make, 2, limit=30, on_device=True) as sampler:
                sampler.obtain_exact_trajectories(1, None)
                if after_fragments:
                    sampler.obtain_samples(0, 1, None)
                device.clear()
                sampler.obtain_exact_trajectories(1, None)
                return device.n_operations

    assert n_operations(True) == n_operations(False)  # the table of observations grew in each tick


@pytest.mark.parametrize("ticks", [4, None])
def test_observations_that_change_their_dtype_or_shape(ticks):
    class Changing(gymnasium.vector.VectorWrapper):
        def __init__(self, change):
            super().__init__(WalkerVectorEnv(2, "Disabled", "cpu"))
            self.change = change

        def step(self, actions):
            observations, *rest = self.env.step(actions)
            return self.change(observations), *rest

    def zero(observations):
        return np.zeros((2, 1), np.float32)

    env = Changing(lambda shown: shown.double() + 1e-12)
    (batch,) = batches_of(zero, env, ticks, [8], on_device=True)
    assert batch.observations.dtype == np.float64
    assert 1 + 1e-12 in batch.observations[:, 1]
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        batches_of(zero, Changing(lambda shown: shown[:, :1]), ticks, [8], on_device=True)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_without_on_device_there_is_one_warning_and_numpy_actions(device):
    expected = batches_of(drift, WalkerVectorEnv(3, "SameStep"), None)
    with using(device), pytest.warns(UserWarning, match="WalkerVectorEnv.*on_device=True") as told:
        env = WalkerVectorEnv(3, "SameStep", device)
        batches = batches_of(drift, env, None)
    assert len(told) == 1
    assert env.walkers.got_arrays
    assert devices_of(batches[0], "observations", "actions", "env_infos") == {None}
    assert_same(batches, expected)


def test_a_pickle_holds_host_data_and_a_dropped_batch_frees_its_tensors():
    env = WalkerVectorEnv(3, "SameStep", "cpu")
    with sampler_of(policy_for(env, "frames"), env, 4, on_device=True) as sampler:
        batch = sampler.obtain_samples(0, 1, None)
        loaded = pickle.loads(pickle.dumps(batch))
        assert devices_of(loaded, "observations", "agent_infos", "history") == {None}
        assert loaded == TrajectoryBatch.concatenate(batch)
        names = "observations", "actions", "last_observations"
        storages = [weakref.ref(stored(batch, name).untyped_storage()) for name in names]
        assert all(storage() is not None for storage in storages)
        del batch
        gc.collect()
        assert all(storage() is None for storage in storages)


@each_device
@pytest.mark.parametrize("rescale", [False, True])
def test_bounded_actions_stay_on_the_device(device, rescale):
    def bounded(place):
        env = WalkerVectorEnv(3, "SameStep", place)
        env.single_action_space = gymnasium.spaces.Box(-2, 2, (1,))
        return bound_actions(env, rescale=rescale)

    expected = batches_of(drift, bounded(None), 4)
    with using(device):
        env = bounded(device)
        assert_same(batches_of(drift, env, 4, on_device=True), expected)
    assert not env.env.walkers.got_arrays
    assert expected[0].actions.max() > 2
