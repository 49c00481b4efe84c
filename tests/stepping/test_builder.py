"""BatchBuilder gives what a Collector gives, and refuses blocks that would give false data."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

import trajkit  # noqa: E402
from tests.envs.batched import STATE, WalkerVectorEnv, drift  # noqa: E402
from tests.simulated_device import DEVICE, SimulatedDevice  # noqa: E402
from tests.stepping.by_hand import HandLoop, assert_same_episodes  # noqa: E402
from trajkit import BatchBuilder, Collector, EnvSpec, TrajectoryBatch  # noqa: E402
from trajkit.data._shared import columns, stored  # noqa: E402
from trajkit.envs import spec_of  # noqa: E402
from trajkit.replay import ReplayBuffer  # noqa: E402
from trajkit.returns import gae  # noqa: E402

NAMES = ("observations", "actions", "rewards", "terminated", "truncated", "next_observations")


def walkers(n_lanes=3, mode="SameStep", **options):
    return WalkerVectorEnv(n_lanes, mode, has_infos=False, **options)


SPEC = spec_of(walkers())


def counting(start, n_ticks, n_lanes=2, length=10):
    """Lanes that observe 0, 1, 2, ..., are paid 1 a step, and terminate after `length` steps."""
    steps = np.tile((np.arange(start, start + n_ticks) % length)[:, None], n_lanes)
    shown = np.stack([steps, steps * 0], 2).astype(np.float32)
    ones = np.ones(steps.shape, np.float32)
    values = shown, ones[..., None], ones, steps == length - 1, steps < 0, np.add(shown, [1, 0])
    return dict(zip(NAMES, values))


@settings(max_examples=15)
@given(
    n_lanes=st.integers(1, 7),
    n_ticks=st.integers(1, 9),
    mode=st.sampled_from(["SameStep", "NextStep"]),
    nested=st.booleans(),
    has_final=st.booleans(),
    as_tensors=st.booleans(),
)
def test_it_gives_a_collectors_batches(n_lanes, n_ticks, mode, nested, has_final, as_tensors):
    is_next_step = mode == "NextStep"
    n_ticks, is_missing = n_ticks + is_next_step, not (has_final or is_next_step)
    env, twin = (walkers(n_lanes, mode, nested=nested, has_final=has_final) for _ in range(2))
    autoreset, loop = "next_step" if is_next_step else None, HandLoop(twin)
    builder = BatchBuilder(spec_of(env), autoreset=autoreset, allow_missing_final=is_missing)
    with Collector(
        env, drift, steps=n_lanes * n_ticks, allow_missing_final=is_missing
    ) as collector:
        for _ in range(4):
            block = loop.block(n_ticks)
            batch = builder.add(
                *columns.map_leaves(torch.from_numpy, block) if as_tensors else block
            )
            for _, leaf in columns.leaves(block):
                leaf[...] = 1
            assert_same_episodes(batch, collector.collect())
            builder = pickle.loads(pickle.dumps(builder))


@pytest.mark.slow
def test_logs_returns_replay_and_files_take_its_batches(tmp_path, performance_log):
    builder, buffer = BatchBuilder(SPEC), ReplayBuffer(SPEC, 100, n_step=3, discount=1)
    batches = [builder.add(**counting(start, 4)) for start in range(0, 20, 4)]
    logged = [list(trajkit.log_performance(itr, batch, 1)) for itr, batch in enumerate(batches)]
    assert logged == [[], [], [10, 10], [], [10, 10]]
    advantages, _ = gae(batches[0], np.zeros(8), np.full(2, 6), 1, 1)
    assert advantages.tolist() == [10, 9, 8, 7] * 2
    for batch in batches:
        buffer.add(batch)
    sample = buffer.sample(200)
    assert (sample.rewards == np.minimum(3, 10 - sample.observations[:, 0])).all()
    trajkit.save(TrajectoryBatch.concatenate(*batches), tmp_path / "steps.npz")
    assert trajkit.load(tmp_path / "steps.npz").join_fragments().returns.tolist() == [10] * 4


def test_a_checkpoint_keeps_the_open_episodes(tmp_path):
    builder = BatchBuilder(SPEC)
    assert pickle.loads(pickle.dumps(builder)).add(**counting(0, 3)).n_steps == 6
    builder.add(**counting(0, 7))
    trajkit.save_checkpoint(tmp_path / "run.ckpt", builder=builder)
    assert b"_loop" not in pickle.dumps(builder)
    copies = trajkit.load_checkpoint(tmp_path / "run.ckpt")["builder"], copy.deepcopy(builder)
    expected = builder.add(**counting(7, 7))
    for own in copies:
        batch = own.add(**counting(7, 7))
        assert_same_episodes(batch, expected)
        assert columns.equal(batch.provenance, expected.provenance)


def test_two_builders_lanes_never_follow_each_other():
    first, second = BatchBuilder(SPEC), BatchBuilder(SPEC)
    second.add(**counting(0, 4))
    joined = TrajectoryBatch.concatenate(first.add(**counting(0, 4)), second.add(**counting(4, 4)))
    assert joined.to_time_major().valids.shape == (4, 4)


def test_infos_follow_their_steps_and_success_its_episode(performance_log):
    builder, steps = BatchBuilder(SPEC), np.arange(12).reshape(6, 2)
    infos = {"env_infos": {"success": steps == 3}, "agent_infos": {"rnn": {"h": steps}}}
    batch = builder.add(**counting(0, 6), **infos)
    assert batch.agent_infos["rnn"]["h"].tolist() == steps.T.ravel().tolist()
    batch = builder.add(**counting(6, 6), env_infos={"success": steps < 0})
    assert batch.episode_totals["success"].tolist() == [False, False, True, False]


def test_tensors_stay_on_their_device():
    expected = BatchBuilder(SPEC).add(**counting(0, 12))
    with SimulatedDevice() as device:
        block = columns.to_device(counting(0, 12), DEVICE)
        block["observations"].requires_grad_()
        batch = BatchBuilder(SPEC).add(**block)
        assert {stored(batch, name).device for name in ("observations", "actions")} == {DEVICE}
        assert max(map(len, device.fetched)) == 2
        assert_same_episodes(batch, expected)


def test_the_forms_that_other_libraries_store_are_taken():
    block, builder = counting(0, 12), BatchBuilder(SPEC)
    expected = BatchBuilder(SPEC).add(**block)
    block["observations"] = list(torch.from_numpy(block["observations"]))
    block["next_observations"] = block["next_observations"] + 1e-9  # float64, before a cast
    block["next_observations"][..., 1] = 0
    block["rewards"] = block["rewards"][..., None]
    block["terminated"] = block["terminated"][..., None].astype(np.uint8)
    block["truncated"] = block["truncated"].astype(float).tolist()
    assert_same_episodes(builder.add(**block), expected)


@pytest.mark.parametrize("n_ticks", [2, 3, 4])
def test_a_tuple_holds_either_the_ticks_or_the_parts_of_a_tuple_space(n_ticks):
    envs = gymnasium.make_vec("Blackjack-v1", 3, vectorization_mode="sync")
    shown, ticks = envs.reset(seed=0)[0], []
    for _ in range(n_ticks):
        following, *results, _ = envs.step(actions := np.ones(3, int))
        ticks.append((shown, actions, *results, shown := following))
    batch, expected = (
        BatchBuilder(spec_of(envs), autoreset="next_step").add(*own)
        for own in (zip(*ticks), columns.map_leaves(lambda *rows: np.stack(rows), *ticks))
    )
    assert_same_episodes(batch, expected)


def test_ticks_may_come_as_zip_gives_them():
    env = walkers(nested=True)
    block = HandLoop(env).block(6)
    ticks = [columns.take(columns.map_leaves(torch.from_numpy, block), tick) for tick in range(6)]
    batch, expected = (BatchBuilder(spec_of(env)).add(*own) for own in (zip(*ticks), block))
    assert_same_episodes(batch, expected)


@pytest.mark.parametrize("n_ticks", [1, 12])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_raw_autoreset_is_refused_with_the_ways_on(mode, n_ticks):
    def add(**options):
        loop, builder = (
            HandLoop(walkers(7, mode), knows_finals=False),
            BatchBuilder(SPEC, **options),
        )
        return [builder.add(*loop.block(n_ticks)) for _ in range(12 // n_ticks)]

    with pytest.raises(
        ValueError, match=r"autoreset='next_step'.*allow_missing_final.*check=False"
    ):
        add()
    assert sum(batch.n_steps for batch in add(check=False)) == 7 * 12
    if mode == "SameStep":
        with pytest.raises(ValueError, match="a reward or an ending in lane 0"):
            add(autoreset="next_step")


def test_gymnasiums_own_vector_env_gives_true_episodes():
    envs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    shown, ticks = envs.reset(seed=0)[0], []
    for _ in range(40):
        following, *results, _ = envs.step(actions := np.ones(3, int))
        ticks.append((shown, actions, *results, shown := following))
    batch = BatchBuilder(spec_of(envs), autoreset="next_step").add(*map(np.stack, zip(*ticks)))
    assert (batch.rewards == 1).all()
    assert (np.abs(batch[batch.is_whole].last_observations[:, 2]) > 0.2).all()
    assert (np.abs(batch.observations[batch.step_types == 0]) <= 0.05).all()


def test_an_env_that_has_shown_that_it_may_end_on_a_start_is_believed():
    builder, first, second = BatchBuilder(SPEC), counting(0, 15), counting(15, 10)
    first["next_observations"][9, 0] = second["next_observations"][4] = 0
    builder.add(**first)
    assert builder.add(**second).n_steps == 20


def test_one_ending_on_a_start_is_chance_after_a_true_final_observation():
    builder, ticks = BatchBuilder(SPEC), [counting(tick, 1, 1, length=2) for tick in range(5)]
    ticks[3]["next_observations"][:] = 0
    batch = TrajectoryBatch.concatenate(*[builder.add(**tick) for tick in ticks])
    assert batch.last_observations[:, 0].tolist() == [1, 2, 1, 0, 1]


@pytest.mark.parametrize("n_ticks", [1, 12])
def test_unpaid_first_steps_are_not_dropped_as_resets(n_ticks):
    builder = BatchBuilder(SPEC, autoreset="next_step")
    with pytest.raises(ValueError, match=r"starts from the final observation.*lane 0"):
        for start in range(0, 12, n_ticks):
            block = counting(start, n_ticks)
            block["rewards"] = block["terminated"] = block["terminated"] & [True, False]
            block["observations"][:, 1] = block["next_observations"][:, 1] = 0
            builder.add(**block)


def changed(name, change):
    block = counting(4, 8)
    return {**block, name: change(block.get(name))}


def with_nan(rewards):
    return np.where(np.arange(16).reshape(8, 2) == 7, np.nan, rewards)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (counting(5, 8), "lane 0, step 0 of the block is not the next observation"),
        (changed("terminated", lambda flags: np.roll(flags, 1, 0)), "lane 0, step 6.*check=False"),
        (changed("next_observations", lambda shown: shown % 10), "Each ending's next"),
        (changed("rewards", with_nan), "finite, but got nan in lane 1, step 3"),
        (changed("rewards", lambda rewards: rewards[0]), r"rewards must have shape \[T, lanes\]"),
        (changed("rewards", lambda rewards: rewards[:0]), "rewards must have shape"),
        (changed("rewards", lambda rewards: rewards.astype(str)), "must hold numbers"),
        (changed("rewards", lambda rewards: np.stack([rewards] * 2, 2)), "last block's rewards"),
        (changed("truncated", lambda flags: flags + 0.5), "only bools, or 0 and 1, but got 0.5"),
        (changed("truncated", lambda flags: None), "truncated must hold numbers"),
        (changed("truncated", lambda flags: flags.T), r"truncated must have shape \[T, lanes\]"),
        (changed("actions", lambda actions: actions.repeat(2, 2)), "conform to action_space"),
        (changed("next_observations", lambda shown: shown[-1:]), r"starting with \[8, 2\]"),
        (changed("env_infos", lambda _: {"time": np.zeros(8)}), r"env_infos\['time'\] must"),
        (changed("env_infos", lambda _: [{}] * 8), "env_infos must be a dict"),
        (counting(4, 8, n_lanes=3), "has 2 lanes, but got 3"),
    ],
)
def test_a_refused_block_changes_nothing(block, message):
    builder, twin = BatchBuilder(SPEC), BatchBuilder(SPEC)
    for own in builder, twin:
        own.add(**counting(0, 4))
    with pytest.raises((ValueError, TypeError), match=message):
        builder.add(**block)
    assert_same_episodes(builder.add(**counting(4, 8)), twin.add(**counting(4, 8)))


def test_a_tick_of_nothing_but_resets_is_refused():
    builder = BatchBuilder(SPEC, autoreset="next_step")
    builder.add(**counting(0, 10))
    with pytest.raises(ValueError, match="two or more ticks"):
        builder.add(**counting(10, 1))


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="autoreset must be None or 'next_step'"):
        BatchBuilder(SPEC, autoreset="same_step")
    with pytest.raises(ValueError, match="spec_of"):
        BatchBuilder(walkers())


def test_nan_and_text_observations_are_compared():
    spaces = gymnasium.spaces.Tuple([STATE, gymnasium.spaces.Text(3)])
    block, builder = counting(0, 12), BatchBuilder(EnvSpec(spaces, SPEC.action_space))
    for name in ("observations", "next_observations"):
        text = block[name][..., 0].astype(str).astype(object)
        block[name] = np.full_like(block[name], np.nan), text
    assert builder.add(**block).last_observations[1].tolist() == ["10.0", "2.0"] * 2
    with pytest.raises(ValueError, match="is not the next observation"):
        builder.add(**block)
