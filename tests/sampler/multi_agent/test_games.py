"""What MultiAgentWorker records. test_policies.py has what its policies are told."""

import copy
import functools
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box

pytest.importorskip("pettingzoo")

from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

import trajkit
from tests.data.naive import row
from tests.sampler.multi_agent.games import (
    NAMES,
    Scripted,
    Tavern,
    classic,
    dice,
    factory,
    legal,
    ones,
    play,
    play_parallel,
    play_turns,
)
from trajkit import StepType
from trajkit.performance import EpisodeTracker
from trajkit.policies import PerAgentPolicy, RandomPolicy
from trajkit.replay import ReplayBuffer
from trajkit.sampler import (
    LocalSampler,
    MultiprocessingSampler,
    VecSampler,
    WorkerFactory,
)
from trajkit.testing import assert_batches_equal

FIRST, MID, TERMINAL, TIMEOUT = StepType


def assert_naive(batches, naive, make_game):
    """Replay each game's recorded actions in a naive loop, and expect all the rest to agree."""
    game_ids = {int(id_) for batch in batches.values() for id_ in batch.episode_infos["game_id"]}
    for game_id in game_ids:
        found = {
            name: own
            for name, batch in batches.items()
            if (own := [each for each in batch if each.episode_infos["game_id"] == game_id])
        }
        moves = {name: iter(np.concatenate([e.actions for e in found[name]])) for name in found}
        lane = next(iter(found.values()))[0].provenance["lane"][0]
        expected = naive(make_game(lane), lambda name, _, moves=moves: next(moves[name]))
        assert {name: len(own) for name, own in found.items()} == {
            name: len(own) for name, own in expected.items()
        }
        for name in found:
            for trajectory, episode in zip(found[name], expected[name]):
                assert_episode(trajectory, episode)


def assert_episode(trajectory, episode):
    length = len(episode["actions"])
    going_on = [FIRST, *[MID] * length]
    assert trajectory.rewards.tolist() == episode["rewards"]
    assert trajectory.step_types.tolist() == [*going_on[: length - 1], episode["ending"]]
    assert trajectory.episode_infos.get("reward_before_first_step", 0) == episode["early"]
    for key, value in episode["infos"][0].items():
        np.testing.assert_equal(trajectory.episode_infos[key][0], value)
    for step in range(length):
        for column, expected in [
            (trajectory.observations, episode["observations"][step]),
            (trajectory.next_observations, episode["observations"][step + 1]),
            (trajectory.env_infos, episode["infos"][step + 1]),
        ]:
            np.testing.assert_equal(row(column, step), expected)
    trajectory.replace()  # validates


@pytest.mark.parametrize("n_envs", [1, 3])
def test_tic_tac_toe(n_envs):
    make = classic("tictactoe").env
    batches = play(legal, make, 12, n_envs=n_envs)
    assert_naive(batches, play_turns, lambda lane: make())
    first, second = batches["player_1"], batches["player_2"]
    assert len(first) == len(second) == 12
    # Both have won, and the loser is told though it did not move last.
    assert set(first.rewards[first.terminals]) >= {-1, 1}
    assert (first.rewards[first.terminals] == -second.rewards[second.terminals]).all()
    assert first.observations["action_mask"].dtype == np.int8


def test_an_illegal_move_ends_tic_tac_toe_for_both():
    batches = play(lambda seen: ones(seen["action_mask"]), classic("tictactoe").env())
    assert batches["player_1"].rewards.tolist() == [0]
    assert batches["player_2"].rewards.tolist() == [-1]
    assert all(batch.step_types.tolist() == [TERMINAL] for batch in batches.values())


@pytest.mark.parametrize(("kind", "naive"), [("env", play_turns), ("parallel_env", play_parallel)])
def test_rock_paper_scissors(kind, naive):
    make = functools.partial(getattr(classic("rps"), kind), max_cycles=5)
    batches = play(dice, make(), 4, n_envs=2)
    assert_naive(batches, naive, lambda lane: make())
    first, second = batches["player_0"], batches["player_1"]
    assert first.lengths.tolist() == [5] * 4
    assert (first.rewards == (first.actions - second.actions + 1) % 3 - 1).all()


class SameStart(BaseParallelWrapper):
    def reset(self, seed=None, options=None):
        return self.env.reset(seed=1)


def test_pursuit():
    pytest.importorskip("pygame")
    pursuit = pytest.importorskip("pettingzoo.sisl.pursuit.pursuit")

    def make(lane=None):
        return SameStart(pursuit.parallel_env(max_cycles=6, n_pursuers=3, n_evaders=20))

    batches = play(dice, make, 2, n_envs=2)
    assert_naive(batches, play_parallel, make)
    assert [batch.lengths.tolist() for batch in batches.values()] == [[6, 6]] * 3


def test_agents_that_join_leave_and_come_back_in_any_order():
    batches = play(dice, [[Tavern(lane) for lane in range(16)]], 24, n_envs=16)
    assert_naive(batches, play_turns, Tavern)
    for batch in batches.values():
        assert len(batch) > len(set(batch.episode_infos["game_id"]))
        assert batch.terminals.any() and batch.timeouts.any()
        assert batch.episode_infos["reward_before_first_step"].any()


@pytest.mark.parametrize("limit", [1, 2, 5, 9])
def test_a_limit_ends_every_agent_of_a_turn_based_game(limit):
    class Limited(BaseWrapper):
        def step(self, action):
            game = self.unwrapped
            if game._n_moves < limit:
                super().step(action)
            else:
                game._was_dead_step(action)
            if game._n_moves >= limit:
                game.truncations = dict.fromkeys(game.agents, True)

    batches = play(dice, [[Tavern(lane) for lane in range(8)]], 8, n_envs=8, limit=limit)
    assert_naive(batches, play_turns, lambda lane: Limited(Tavern(lane)))
    assert sum(batch.n_steps for batch in batches.values()) == 8 * limit


@pytest.mark.parametrize(
    ("script", "ticks", "lasts", "rewards", "step_types"),
    [
        ("aaaaaT", [0, 1, 2, 3, 4], [5], [1, 2, 3, 4, 5], [FIRST, MID, MID, MID, TERMINAL]),
        ("..aaO.", [2, 3], [4], [3, 4], [FIRST, TIMEOUT]),
        ("awwawT", [0, 3], [5], [1 + 2 + 3, 4 + 5], [FIRST, TERMINAL]),
        ("aTaaO.", [0, 2, 3], [1, 4], [1, 3, 4], [TERMINAL, FIRST, TIMEOUT]),
        ("aaw...", [0, 1], [0], [1, 2], [FIRST, TIMEOUT]),
    ],
    ids=["stays", "joins and leaves", "waits", "comes back", "vanishes"],
)
def test_parallel_scripts(script, ticks, lasts, rewards, step_types):
    batch = play(ones, Scripted(host="wwwwwT", guest=script))["guest"]
    assert batch.observations[:, 0].tolist() == ticks
    assert batch.last_observations[:, 0].tolist() == lasts
    assert batch.last_observation_known.all() == (script != "aaw...")
    assert batch.rewards.tolist() == rewards
    assert batch.step_types.tolist() == step_types


class Blinding(Scripted):
    """It shows nothing to ann as she ends."""

    def step(self, actions):
        observations, *rest = super().step(actions)
        if "ann" not in self.agents:
            observations.pop("ann", None)
        return observations, *rest


class BlindingTurns(BaseWrapper):
    def observe(self, agent):
        has_ended = self.terminations[agent] or self.truncations[agent]
        return None if has_ended and agent == "ann" else super().observe(agent)


class Valuing:
    def get_actions(self, observations):
        return ones(observations), {}

    def final_info(self, observations, mask):
        return {"value": observations[:, 0] + 1}


@pytest.mark.parametrize("ticks", [None, 3])
@pytest.mark.parametrize(("script", "limit"), [("aaT.", None), ("aaO.", None), ("aaww", 3)])
def test_an_ending_without_an_observation_is_marked_unknown(script, limit, ticks):
    workers = factory(limit=limit, teams={"both": ["ann", "bob"]}, timesteps_per_call=ticks)
    with LocalSampler(workers, Valuing(), Blinding(ann=script, bob="aaaO")) as sampler:
        batch = sampler.obtain_samples(0, 1, None)["both"]
    assert batch.last_observation_known.tolist() == [False, True]
    assert batch.last_observations.tolist() == [[0, 0], [3, 1]]
    assert batch.last_agent_infos["value"].tolist() == [0, 4]
    batch.replace().check()


def test_the_same_in_turns():
    batches = play(ones, BlindingTurns(Tavern(0)))
    assert not batches["ann"].last_observation_known.any()
    assert batches["bob"].last_observation_known.all()


def test_agents_that_never_act_are_left_out():
    batches = play(ones, Scripted(ann="aaT", bob="wwT", cat="..."))
    assert list(batches) == ["ann"]
    with pytest.raises(TypeError, match="read-only"):
        batches["bob"] = batches["ann"]


def test_a_game_in_which_nobody_acts_is_refused():
    sampler = LocalSampler(factory(), ones, Scripted(ann="wT"))
    with sampler, pytest.raises(ValueError, match="no steps"):
        sampler.obtain_samples(0, 1, None)


def test_a_limit_counts_parallel_ticks_and_terminal_wins():
    batches = play(ones, Scripted(ann="aaaaT", bob="aaT..", cat="awwwT", dan="..aaT"), limit=2)
    assert {name: batch.step_types.tolist() for name, batch in batches.items()} == {
        "ann": [FIRST, TIMEOUT],
        "bob": [FIRST, TERMINAL],
        "cat": [TIMEOUT],
    }
    assert batches["cat"].rewards.tolist() == [1 + 2]
    assert batches["ann"].env_spec.max_episode_length == 2


def test_entries_that_are_no_agents_are_passed_over():
    class WithCommon(Scripted):
        def _results(self):
            return [{**part, "common": 0} for part in super()._results()]

    assert list(play(ones, WithCommon(ann="aT"))) == ["ann"]


def test_a_team_has_one_batch_with_its_agents_trajectories():
    def by_observation(observations):
        return observations.sum(1).astype(int) % 3

    games = [[Tavern(0), Tavern(1)]]
    apart = play(by_observation, games, 4, n_envs=2)
    teams = play(by_observation, games, 4, n_envs=2, teams={"pair": ["cat", "ann"]})
    assert list(teams) == ["pair", "bob"]
    assert_batches_equal(teams["bob"], apart["bob"])
    for name in ("ann", "cat"):
        own = teams["pair"][teams["pair"].episode_infos["agent"] == name]
        assert_batches_equal(own.replace(episode_infos={}), apart[name].replace(episode_infos={}))


def test_each_agent_has_its_own_spaces():
    class Unlike(Scripted):
        def action_space(self, agent):
            return Box(-1, 1, (2,)) if agent == "bob" else super().action_space(agent)

    game = Unlike(ann="aaT", bob="waT")
    policy = PerAgentPolicy({name: RandomPolicy(game.action_space(name)) for name in NAMES[:2]})
    with LocalSampler(factory(n_envs=2), policy, game) as sampler:
        batches = sampler.obtain_exact_trajectories(2, None)
        assert sampler.env_spec == {name: batch.env_spec for name, batch in batches.items()}
    assert (batches["ann"].actions.shape, batches["ann"].actions.dtype) == ((4,), np.int64)
    assert (batches["bob"].actions.shape, batches["bob"].actions.dtype) == ((2, 2), np.float32)
    with pytest.raises(ValueError, match="team 'both' must all have the same spaces"):
        play(ones, game, teams={"both": ["ann", "bob"]})


def test_masks_from_infos_reach_the_policy():
    batches = play(legal, Tavern(0, strict=True), 6, n_envs=3, mask_from_info=True)
    for batch in batches.values():
        for seen in (batch.observations, batch.last_observations):
            forbidden = seen["observation"][:, :1] % 3
            assert (seen["action_mask"] == (np.arange(3) != forbidden)).all()
        assert not batch.check()


def test_an_ending_needs_no_mask_but_a_turn_does():
    class Masked(Scripted):
        def _results(self):
            *results, _ = super()._results()
            return *results, {name: {"action_mask": [0, 1, 0]} for name in self.agents}

    batch = play(legal, Masked(ann="aaT"), mask_from_info=True)["ann"]
    assert batch.next_observations["action_mask"].tolist() == [[0, 1, 0], [1, 1, 1]]
    with pytest.raises(ValueError, match=r"that of 'ann' has \['tick'\]"):
        play(legal, Scripted(ann="aT"), mask_from_info=True)


def test_processes_give_the_same_batches():
    policy = PerAgentPolicy({"pair": RandomPolicy(Tavern(0).action_space("ann")), "cat": dice})
    layout = factory(2, n_envs=2, teams={"pair": ["ann", "bob"]})
    with (
        LocalSampler(layout, policy, Tavern(0)) as local,
        MultiprocessingSampler(layout, policy, Tavern(0)) as remote,
    ):
        for update in (None, Tavern(1), None):
            expected = local.obtain_samples(0, 100, None, update)
            found = remote.obtain_samples(0, 100, None, update)
            assert list(found) == list(expected)
            for name in found:
                assert_batches_equal(found[name], expected[name], dtypes=True, provenance=True)
        assert remote.env_spec == local.env_spec


@pytest.mark.parametrize("sampler_class", [LocalSampler, VecSampler])
def test_counts_and_ids(sampler_class):
    episode_ids, game_ids, total = [], [], 0
    with sampler_class(factory(2, n_envs=2), dice, Tavern(2)) as sampler:
        for update in (None, None, Tavern(2)):
            batches = sampler.obtain_samples(0, 100, None, update)
            assert_naive(batches, play_turns, lambda lane: Tavern(2))
            n_steps = sum(batch.n_steps for batch in batches.values())
            assert n_steps >= 100
            total += n_steps
            episode_ids += [i for b in batches.values() for i in b.provenance["episode_id"]]
            game_ids += {i for batch in batches.values() for i in batch.episode_infos["game_id"]}
        assert sampler.total_env_steps == total
    assert len(set(episode_ids)) == len(episode_ids)
    assert len(set(game_ids)) == len(game_ids)


def test_lanes_have_their_own_seeds():
    class Lottery(Scripted):
        def reset(self, seed=None, options=None):
            observations, _ = super().reset()
            spins = [self.action_space("ann").sample() for _ in range(20)]
            return observations, {"ann": {"seed": seed, "spins": spins}}

    first, again = (
        play(ones, Lottery(ann="aT"), 2, n_workers=2, n_envs=2)["ann"] for _ in range(2)
    )
    assert first == again
    assert len(set(first.episode_infos["seed"])) == 4
    assert len(np.unique(first.episode_infos["spins"], axis=0)) == 4


def test_an_env_update_may_bring_other_agents():
    with LocalSampler(factory(), ones, Scripted(ann="aT")) as sampler:
        assert list(sampler.obtain_samples(0, 1, None)) == ["ann"]
        assert list(sampler.obtain_samples(0, 1, None, Scripted(x="aT", y="aT"))) == ["x", "y"]
        assert list(pickle.loads(pickle.dumps(sampler)).obtain_samples(0, 1, None)) == ["x", "y"]


def test_a_worker_by_itself():
    worker, game = factory(n_envs=2)(0), Scripted(ann="aaT")
    worker.update_agent(ones)
    worker.update_env(game)
    assert worker.agent is ones and type(worker.env) is Scripted
    worker.start_rollout()
    worker.step_rollout()
    with pytest.raises(RuntimeError, match="whole games only"):
        worker.collect_rollout()
    assert worker.rollout()["ann"].lengths.tolist() == [2, 2]


def test_logs_are_per_agent(performance_log):
    batches = play(ones, Scripted(ann="aaaT", bob="aO.."), 2)
    assert trajkit.log_performance(0, batches, 1.0) == {"ann": [6, 6], "bob": [1, 1]}
    (row,) = performance_log.rows()
    assert (row["Evaluation/ann/AverageLength"], row["Evaluation/bob/AverageLength"]) == (3, 1)
    assert row["Evaluation/bob/TerminationRate"] == 0
    assert EpisodeTracker(1.0).update(batches)["ann"].returns.tolist() == [6, 6]


def test_batches_go_to_replay_and_to_disk(tmp_path):
    batch = play(dice, Tavern(0), 3, n_envs=2, teams={"all": NAMES})["all"]
    trajkit.save(batch, tmp_path / "all.traj")
    assert trajkit.load(tmp_path / "all.traj") == batch == copy.deepcopy(batch)
    buffer = ReplayBuffer(batch.env_spec, 1000, n_step=3, seed=0)
    buffer.add(batch)
    sample = buffer.sample(200)
    assert len(buffer) == batch.n_steps
    assert (sample.observations[:, 1] == sample.next_observations[:, 1]).all()  # the same agent


class Pays(Scripted):
    def __init__(self, reward):
        super().__init__(ann="aT")
        self._reward = reward

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {"ann": self._reward}, *rest


def with_a_stranger():
    game = Scripted(ann="aT", bob="aT")
    game.possible_agents = type("Known", (list,), {"index": lambda self, name: 0})(["ann"])
    return game


@pytest.mark.parametrize(
    ("env", "arguments", "error", "message"),
    [
        ("CartPole-v1", {}, TypeError, "Expected a PettingZoo env"),
        (Tavern(0), {"teams": {"a": ["ann"], "b": ["ann"]}}, ValueError, "each in at most one"),
        (Tavern(0), {"teams": {"a": ["dan"]}}, ValueError, "lists of the agents"),
        (Tavern(0), {"teams": {"a": []}}, ValueError, "lists of the agents"),
        (Tavern(0), {"teams": {"bob": ["ann"]}}, ValueError, "names of their own"),
        (Tavern(0), {"teams": [["ann", "bob"]]}, TypeError, "teams must be a dict"),
        ([[Scripted(a="aT"), Scripted(b="aT")]], {"n_envs": 2}, ValueError, "same possible_agents"),
        (with_a_stranger, {}, ValueError, "'bob' is not in the env's possible_agents"),
        (Pays(np.nan), {}, ValueError, "Rewards must be finite"),
        (Pays(np.ones(2)), {}, ValueError, "reward must be one number, but 'ann'"),
    ],
)
def test_bad_games_and_teams(env, arguments, error, message):
    with pytest.raises(error, match=message):
        play(ones, env, **arguments)


def test_other_workers_point_to_this_one():
    with pytest.raises(TypeError, match="worker_class=MultiAgentWorker"):
        LocalSampler(WorkerFactory(seed=0, n_workers=1), ones, Tavern(0))
