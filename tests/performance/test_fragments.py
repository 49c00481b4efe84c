"""The logs report the episodes that ended in a batch, each whole."""

import copy
import math
import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import trajkit
from tests.performance import naive
from tests.performance.stories import Count, Stories, logged, mean, told, zeros
from tests.sampler.conftest import local_ray  # noqa: F401
from trajkit import Collector, TrajectoryBatch
from trajkit._loop.ledger import KEPT_REWARDS
from trajkit.envs import spec_of
from trajkit.evaluation import rollout
from trajkit.io import Dataset
from trajkit.performance import EpisodeTracker
from trajkit.sampler import (
    CentralSampler,
    FragmentWorker,
    LocalSampler,
    MultiprocessingSampler,
    RaySampler,
    Worker,
)
from trajkit.testing import make_fragments, make_sampler, make_trajectory_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning:trajkit")
join = TrajectoryBatch.concatenate


def collect(env, count, steps=4, n_envs=1, **options):
    with Collector(env, zeros, steps=steps, n_envs=n_envs, seed=0, **options) as collector:
        return [collector.collect() for _ in range(count)]


def figures(episodes):
    return naive.figures(episodes) | {"AverageScore": mean(each["score"] for each in episodes)}


def assert_logs(source, episodes, discount):
    """Every key of both log functions is that of these episodes."""
    returns, row = logged(source, discount)
    assert returns == pytest.approx([each["return"] for each in episodes])
    if not episodes:
        assert row.pop("Iteration") == row.pop("NumTrajs") == 0
        assert all(map(math.isnan, row.values()))
        return
    _, by_task = logged(source, discount, by_task=True)
    groups = {"Average": episodes}
    for each in episodes:
        groups.setdefault(f"Task #{each['task']}", []).append(each)
    assert {key.split("/")[0] for key in by_task} == {*groups, "TaskAverage"}
    found = [(naive.under(name, by_task), own) for name, own in groups.items()]
    for own_row, own in [*found, (naive.under("", row), episodes)]:
        # A short stretch of stories may not mention success at all.
        assert {"SuccessRate": 0} | own_row == pytest.approx(figures(own))


def test_five_batches_of_a_ten_step_episode():
    batches = collect(Count, 5)
    assert [logged(batch)[0] for batch in batches] == [[], [], [10], [], [10]]
    row = logged(batches[2], 0.5)[1]
    assert (row["AverageLength"], row["AverageDiscountedReturn"]) == (10, 2 - 0.5**9)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    longest=st.sampled_from([1, 3, 9, 25]),
    ticks=st.integers(1, 12),
    n_envs=st.integers(1, 3),
    mode=st.sampled_from([None, "NextStep", "SameStep", "Disabled"]),
    limit=st.sampled_from([None, None, 5]),
    discount=st.sampled_from([0, 0.5, 0.99, 1]),
)
@example(seed=0, longest=3, ticks=1, n_envs=150, mode=None, limit=None, discount=0.9)
def test_every_key_is_that_of_the_whole_episodes(
    seed, longest, ticks, n_envs, mode, limit, discount
):
    envs = [partial(Stories, n_envs * seed + lane, longest) for lane in range(n_envs)]
    if mode is not None:
        envs = gymnasium.vector.SyncVectorEnv(envs, autoreset_mode=mode)
    count = 4 if n_envs > 3 else 30 // ticks + 2
    batches = collect(envs, count, ticks * n_envs, n_envs, max_episode_length=limit)
    rng, tracker, everything = np.random.default_rng(seed), EpisodeTracker(discount), join(*batches)

    def check(source, batch):
        assert_logs(source, told(batch, longest, discount, limit=limit), discount)

    for batch in batches:
        if rng.random() < 0.4:
            check(batch, batch)
            check(tracker.update(batch), batch)  # which has missed the others
    chosen = everything[rng.permutation(len(everything))[: len(everything) // 2 + 1]]
    for batch in (everything, chosen, chosen.chunk(2), chosen.join_fragments()):
        check(batch, batch)
    # With no totals, a tracker adds the fragments up itself.
    tracker = EpisodeTracker(discount)
    check(tracker.update(everything.replace(rewards=everything.rewards.copy())), everything)


@given(st.integers(0, 999), st.sampled_from([1, 2, 5]), st.sampled_from([(), (2,)]))
def test_envs_that_report_only_rewards(seed, ticks, shape):
    class Quiet(Stories):
        def step(self, action):
            return *super().step(action)[:4], {}

    n_envs = 120 if seed % 5 == 0 else 3  # many lanes end together in the first
    envs = [partial(Quiet, seed + lane, 6, shape) for lane in range(n_envs)]
    batch = join(*collect(envs, 8, n_envs * ticks, n_envs))
    episodes, (returns, row) = told(batch, 6, 0.9, shape), logged(batch, 0.9)
    np.testing.assert_allclose(returns, [each["return"] for each in episodes])
    discounted = [value for key, value in row.items() if "Discounted" in key]
    np.testing.assert_allclose(discounted, np.mean([each["discounted"] for each in episodes], 0))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler_class": LocalSampler},
        {"sampler_class": MultiprocessingSampler},
        {"sampler_class": CentralSampler},
        {"sampler_class": CentralSampler, "overlap": False},
        pytest.param({"sampler_class": RaySampler}, marks=pytest.mark.ray),
    ],
)
def test_every_sampler_and_its_checkpoint(options, tmp_path, request):
    if options["sampler_class"] is RaySampler:
        request.getfixturevalue("local_ray")
    envs = [partial(Stories, lane, 12) for lane in range(4)]
    with Collector(envs, zeros, steps=12, n_envs=4, n_workers=2, seed=0, **options) as collector:
        batches = [collector.collect(), collector.collect()]
        trajkit.save_checkpoint(tmp_path / "run", collector=collector)
    with trajkit.load_checkpoint(tmp_path / "run")["collector"] as collector:
        batches += [collector.collect() for _ in range(3)]
        assert collector.total_env_steps == 60
        batches += [collector.collect(envs), collector.collect(), collector.collect()]
    assert (batches[2].provenance["start_step"] > 3).any()
    for batch in batches:
        assert_logs(batch, told(batch, 12, 0.9), 0.9)


@pytest.fixture(scope="module")
def late():
    """A batch with endings of earlier episodes, whole episodes and cuts."""
    batch = collect([partial(Stories, lane, 12) for lane in range(8)], 3, 56, 8)[-1]
    ends = batch.step_types[batch.lengths.cumsum() - 1] >= 2
    assert batch.is_whole.any() and (ends & ~batch.is_whole).any() and not ends.all()
    return batch


def through_paths(batch, change=lambda path: path):
    return batch.from_trajectory_list(batch.env_spec, [*map(change, batch.to_trajectory_list())])


def halves(batch):
    lengths = batch.lengths.tolist()
    bounds = [(k, 0, n // 2) for k, n in enumerate(lengths) if n > 1]
    return join(
        *[batch.cut(*own) for own in bounds + [(k, n // 2, n) for k, n in enumerate(lengths)]]
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: join(*batch.split()),
        lambda batch: batch.chunk(1).chunk(1),
        lambda batch: batch.chunk(2).join_fragments().chunk(3),
        halves,
        through_paths,
        partial(through_paths, change=lambda path: {**copy.deepcopy(path), "returns": 0}),
        lambda batch: batch.replace(copy=True),
        lambda batch: batch.replace(actions=1 - batch.actions, rewards=batch.rewards),
        lambda batch: batch.replace(env_infos={**batch.env_infos, "mine": batch.rewards}),
    ],
)
def test_a_batch_keeps_its_past(late, change):
    assert_logs(change(late), told(late, 12, 0.9), 0.9)


def test_the_paths_of_whole_episodes_are_plain():
    paths = [rollout(Count(3), zeros) for _ in range(2)]
    paths += collect(partial(Count, 3), 1, 3, whole_episodes=True)[0][0].to_trajectory_list()
    assert all("provenance" not in path for path in paths)
    paths[0]["episode_infos"] = {"task_id": 3, "goal": np.ones(2)}  # as garage has it
    batch = TrajectoryBatch.from_trajectory_list(spec_of(Count), paths)
    assert batch.to_time_major().rewards.shape == (3, 3)
    assert logged(batch, by_task=True)[1]["Task #3/NumTrajs"] == 1


def test_files_keep_the_past(late, tmp_path):
    trajkit.save(late, tmp_path / "batch")
    dataset = Dataset(tmp_path / "dataset", "a")
    for part in late[:3], late[3:]:
        dataset.append(part)
    for batch in (*[trajkit.load(tmp_path / "batch", mmap) for mmap in (False, True)], dataset[:]):
        assert_logs(batch, told(late, 12, 0.9), 0.9)
    for index, part in enumerate(late):
        assert_logs(dataset[index], told(part, 12, 0.9), 0.9)


@pytest.mark.parametrize(
    "change", [lambda batch: batch, through_paths, lambda batch: batch[::-1][::-1]]
)
def test_hand_built_trajectories_are_logged_as_they_are_beside_a_samplers(late, change):
    mine = make_trajectory_batch(
        None, ["fragment", "terminal"], late.env_spec, [[1, 2], [4]], start_steps=[0, 3]
    )
    assert logged(change(join(mine, late, mine)))[0] == pytest.approx(
        [3, 4, *logged(late)[0], 3, 4]
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch.replace(rewards=2 * batch.rewards),
        lambda batch: batch.replace(rewards=batch.rewards.clip(-99, 99)),  # the past may differ
        lambda batch: batch.replace(env_infos={}),
        lambda batch: batch.replace(env_infos={**batch.env_infos, "is_success": batch.terminals}),
        lambda batch: batch.replace(episode_infos={"task_name": np.full(len(batch), "a")}),
        lambda batch: batch.replace(rewards=2 * batch.rewards).chunk(2),
        partial(through_paths, change=lambda path: {**path, "rewards": 2 * path["rewards"]}),
        partial(through_paths, change=lambda path: {**path, "env_infos": {}}),
    ],
)
def test_an_unknown_past_is_an_error(late, change):
    changed = change(late)
    for by_task in (False, True):
        with pytest.raises(ValueError, match=r"earlier steps are unknown.*EpisodeTracker"):
            logged(changed, by_task=by_task)
    whole = changed.join_fragments()[late.is_whole]
    assert logged(whole)[0] == pytest.approx(whole.returns.tolist())


def test_a_very_long_episode_loses_only_a_discounted_return_that_it_cannot_know():
    length = KEPT_REWARDS + 2500
    with Collector(partial(Count, length), zeros, steps=2000, n_envs=1) as collector:
        *_, batch = (collector.collect() for _ in range(length // 2000 + 1))
    for discount, expected in ((1, length), (0.99, 100), (0.99999, math.nan)):
        returns, row = logged(batch, discount)
        assert returns == [row["AverageLength"]] == [length]
        assert row["AverageDiscountedReturn"] == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("ticks", [1, 3, 8, 11])
@pytest.mark.parametrize("length", [7, 8, 9, 10, 30])
def test_returns_are_exact_on_both_sides_of_that_length(monkeypatch, ticks, length):
    monkeypatch.setattr("trajkit._loop.ledger.KEPT_REWARDS", 8)
    batches = collect([partial(Count, length), partial(Count, 3)], 70 // ticks, 2 * ticks, 2)
    returns = [each for batch in batches for each in logged(batch)[0]]
    assert set(returns) == {3, length}


def test_a_part_of_a_batch_is_stored_without_the_others_past():
    batch = collect(partial(Count, 150), 2, 3000, 30)[-1]
    assert (
        len(pickle.dumps(batch[0]))
        < len(pickle.dumps(batch[0].replace(episode_totals=None))) + 1600
    )


def test_an_endless_episode_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr("trajkit._loop.ledger.KEPT_REWARDS", 64)
    worker = FragmentWorker(seed=0, max_episode_length=None, worker_number=0, timesteps_per_call=50)
    worker.update_agent(zeros)
    worker.update_env(partial(Count, None))
    sizes = [(worker.rollout(), len(pickle.dumps(worker)))[1] for _ in range(12)]
    assert max(sizes[3:]) - min(sizes[3:]) < 100  # one more round's rewards would take 3,200 bytes


class Doubling(FragmentWorker):
    def collect_rollout(self):
        batch = super().collect_rollout()
        return batch.replace(rewards=2 * batch.rewards)


class Prepared(Worker):
    """Its env is an iterator of the batches to give."""

    def update_agent(self, update):
        pass

    def update_env(self, update):
        self.batches = iter(update.batches)

    def rollout(self):
        return next(self.batches)


def prepared(batches):
    env = Count()
    env.batches = batches
    with make_sampler(zeros, env, n_workers=1, worker_class=Prepared) as sampler:
        return [sampler.obtain_samples(0, 1, None) for _ in batches]


def test_a_worker_that_changes_the_rewards_is_logged_with_its_own():
    arguments = {"n_envs": 2, "timesteps_per_call": 3}
    with make_sampler(
        zeros, Count, n_workers=2, worker_class=Doubling, worker_args=arguments
    ) as own:
        batches = [own.obtain_samples(0, 24, None) for _ in range(4)]
    assert [logged(batch)[0] for batch in batches] == [[], [20] * 4, [], [20] * 4]


def test_a_worker_that_leaves_the_rewards_alone_keeps_their_totals():
    shifted = [
        batch.replace(observations=batch.observations + n)
        for n, batch in enumerate(collect(Count, 5))
    ]
    assert [logged(batch)[0] for batch in prepared(shifted)] == [[], [], [10], [], [10]]


def test_a_users_worker_needs_only_provenance():
    batches = collect([partial(Stories, lane, 12) for lane in range(3)], 9, 9, 3)
    bare = [batch.replace(episode_totals=None) for batch in batches]
    for batch in prepared([join(*bare[:3]), *bare[3:]]):
        assert_logs(batch, told(batch, 12, 0.9), 0.9)


def test_fragments_of_a_users_worker_without_provenance_are_refused():
    _, middle, last = prepared([batch.replace(provenance=None) for batch in collect(Count, 3)])
    assert logged(middle)[0] == []
    with pytest.raises(ValueError, match="Have the worker give provenance="):
        logged(last)


def test_a_users_worker_may_stop_without_marking_it():
    batch = make_trajectory_batch(endings=["fragment", "terminal"], rewards=[[1, 1, 1], [5]])
    assert logged(prepared([batch])[0])[0] == [3, 5]


def test_the_tracker_gives_the_resets_infos(late):
    tracker, ends = EpisodeTracker(1), late.step_types[late.lengths.cumsum() - 1] >= 2
    finished = pickle.loads(pickle.dumps(tracker.update(late)))
    tasks = late.episode_infos["task_id"]
    assert finished.episode_infos["task_id"].tolist() == tasks[ends].tolist()
    assert (
        finished.concatenate(finished, finished[:1])[-1].episode_infos["task_id"] == tasks[ends][0]
    )
    has_start = late.provenance["start_step"] == 0
    assert tracker.unfinished.episode_infos["task_id"].tolist() == tasks[~ends & has_start].tolist()


def test_the_builders_fragments_are_those_of_a_collector():
    real = collect([partial(Stories, lane, 7) for lane in range(2)], 12, 6, 2)
    whole = join(*real).join_fragments()
    whole = whole[whole.is_whole]
    built = make_fragments(whole[np.argsort(whole.provenance["episode_id"])], n_envs=2, ticks=3)
    for ours, theirs in zip(built, real[:8]):
        assert ours.observations.tolist() == theirs.observations.tolist()
        assert ours.prev_rewards.tolist() == theirs.prev_rewards.tolist()
        for key in ("start_step", "lane", "lane_step"):
            assert ours.provenance[key].tolist() == theirs.provenance[key].tolist()
        assert_logs(ours, told(theirs, 7, 0.9), 0.9)


def test_the_fixtures_fragments_log_its_episodes(fragment_batches, trajectory_batch):
    returns = [each for batch in fragment_batches for each in logged(batch)[0]]
    assert sorted(returns) == pytest.approx(sorted(trajectory_batch.returns))
    with pytest.raises(ValueError, match="must be whole"):
        make_fragments(fragment_batches[0])
