"""MultiAgentWorker with `timesteps_per_call` and `record_state`."""

import collections
import itertools
import tracemalloc

import cloudpickle
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("pettingzoo")

from pettingzoo import ParallelEnv

from tests.sampler.multi_agent.games import (
    NAMES,
    Scripted,
    Tavern,
    dice,
    factory,
    legal,
    ones,
    play,
    play_turns,
    play_with_waiting,
)
from tests.sampler.multi_agent.test_policies import LoneBookkeeper, OpenBookkeeper
from trajkit import StepType, TrajectoryBatch, load_checkpoint, save_checkpoint
from trajkit.performance import EpisodeTracker
from trajkit.policies import FrameStack, PerAgentPolicy
from trajkit.replay import ReplayBuffer
from trajkit.returns import gae
from trajkit.sampler import LocalSampler, MultiprocessingSampler, RaySampler, VecSampler
from trajkit.testing import assert_batches_equal

FIRST, MID, TERMINAL, TIMEOUT = StepType
ALL = {"all": NAMES}
TAVERNS = [[Tavern(lane) for lane in range(3)]]


def by_observation(observations):
    return observations.sum(-1).astype(int) % 3


def rounds(policy, env, n_rounds, update=None, sampler_class=LocalSampler, **arguments):
    with sampler_class(factory(**arguments), policy, env) as sampler:
        return [sampler.obtain_samples(0, 1, update) for _ in range(n_rounds)]


def by_episode(calls):
    """Each episode's fragments, in order, by its id."""
    episodes = collections.defaultdict(list)
    for batches in calls:
        for batch in batches.values():
            batch.replace()  # validates
            for fragment in batch:
                episodes[fragment.provenance["episode_id"][0]].append(fragment)
    return episodes


def assert_joins_to(fragments, episode):
    """The fragments are the naive episode, or the start of it if their last has no ending."""
    start = 0
    for fragment in fragments:
        stop = start + fragment.n_steps
        types = [FIRST, *[MID] * len(episode["actions"])]
        types[len(episode["actions"]) - 1] = episode["ending"]
        seen, states = episode["observations"], fragment.env_infos
        assert fragment.provenance["start_step"] == start
        assert fragment.actions.tolist() == episode["actions"][start:stop]
        assert fragment.rewards.tolist() == episode["rewards"][start:stop]
        assert fragment.step_types.tolist() == types[start:stop]
        assert np.array_equal(fragment.observations, seen[start:stop])
        assert np.array_equal(fragment.next_observations, seen[start + 1 : stop + 1])
        assert fragment.prev_actions.tolist() == [0, *episode["actions"]][start:stop]
        assert fragment.prev_rewards.tolist() == [0, *episode["rewards"]][start:stop]
        assert fragment.episode_infos.get("reward_before_first_step", 0) == episode["early"]
        for key, value in episode["infos"][0].items():
            assert np.array_equal(fragment.episode_infos[key][0], value)
        for step, info in enumerate(episode["infos"][start + 1 : stop + 1]):
            assert all(np.array_equal(states[key][step], info[key]) for key in info)
        assert np.array_equal(states["state"][:, 0], fragment.observations[:, 0])
        assert np.array_equal(states["state"][1:], states["next_state"][:-1])
        start = stop
    return start == len(episode["actions"])


def assert_like_naive_games(calls, naive_games):
    """Every game but each lane's last is a naive one, whole. The last is the start of one."""
    games = collections.defaultdict(lambda: collections.defaultdict(list))
    for fragments in by_episode(calls).values():
        lane, infos = fragments[0].provenance["lane"][0], fragments[0].episode_infos
        games[lane // 1_000_000, infos["game_id"][0]][infos["agent"][0]].append(fragments)
    for (lane, game_id), found in games.items():
        expected = naive_games[lane]
        are_whole = [
            assert_joins_to(fragments, expected[name][index])
            for name, episodes in found.items()
            for index, fragments in enumerate(episodes)
        ]
        if (lane, game_id) < max(key for key in games if key[0] == lane):
            assert all(are_whole) and len(are_whole) == sum(map(len, expected.values()))
    assert len(games) > len(naive_games)

    next_steps = collections.Counter()
    for fragment in (each for batches in calls for each in batches["all"]):
        lane = fragment.provenance["lane"][0]
        assert fragment.provenance["lane_step"] == next_steps[lane]
        next_steps[lane] += fragment.n_steps


@st.composite
def scripts(draw):
    """For Scripted. Ann acts first and stays to the end; the others do anything."""
    length = draw(st.integers(1, 8))

    def letters(choices):
        return draw(st.text(choices, min_size=length - 1, max_size=length - 1))

    others = {
        name: draw(st.sampled_from("aw.")) + letters("aaawwTO.") + draw(st.sampled_from("TO."))
        for name in NAMES[1:]
    }
    return {"ann": "a" + letters("aww") + "T", **others}


@given(st.lists(scripts(), min_size=1, max_size=3), st.integers(1, 11), st.booleans())
def test_parallel_fragments_join_to_the_naive_games(lanes, n_ticks, is_replaced):
    games = [Scripted(**script) for script in lanes]
    arguments = {"n_envs": len(games), "teams": ALL, "record_state": True}
    update = by_observation if is_replaced else None
    calls = rounds(
        by_observation, [games], 17 // n_ticks + 1, update, timesteps_per_call=n_ticks, **arguments
    )
    naive = [play_with_waiting(game, lambda _, seen: by_observation(seen)) for game in games]
    assert_like_naive_games(calls, naive)


@given(st.lists(st.integers(0, 999), min_size=1, max_size=2), st.integers(1, 20), st.booleans())
def test_turn_based_fragments_join_to_the_naive_games(seeds, n_ticks, is_replaced):
    games = [Tavern(seed) for seed in seeds]
    naive = [play_turns(game, lambda _, seen: by_observation(seen)) for game in games]
    n_moves = max(game._n_moves for game in games)
    arguments = {"n_envs": len(games), "teams": ALL, "record_state": True}
    update = by_observation if is_replaced else None
    n_rounds = (2 * n_moves + 8) // n_ticks + 1
    calls = rounds(
        by_observation, [games], n_rounds, update, timesteps_per_call=n_ticks, **arguments
    )
    assert_like_naive_games(calls, naive)


def test_a_step_waits_for_its_outcome_with_all_its_reward():
    game = Scripted(ann="aaaaaaT", bob="aawwwaT")
    calls = rounds(ones, game, 3, timesteps_per_call=2, record_state=True)
    assert [batches["ann"].rewards.tolist() for batches in calls] == [[1, 2], [3, 4], [5, 6]]
    assert "bob" not in calls[1]
    first, last = calls[0]["bob"], calls[2]["bob"]
    assert (first.rewards.tolist(), last.rewards.tolist()) == ([1], [2 + 3 + 4 + 5, 6])
    assert last.env_infos["state"][:, 0].tolist() == [1, 5]
    assert last.env_infos["next_state"][:, 0].tolist() == [5, 6]
    assert [batches["ann"].episode_infos["game_over"][0] for batches in calls] == [0, 0, 1]


def test_a_round_without_steps_is_followed_by_another():
    (batches,) = rounds(ones, Scripted(ann="awwwaT"), 1, timesteps_per_call=1)
    assert batches["ann"].rewards.tolist() == [1 + 2 + 3 + 4]


def test_games_that_never_give_a_step_are_refused(monkeypatch):
    monkeypatch.setattr("trajkit._engine.ticks.MOST_TICKS_WITHOUT_A_STEP", 20)
    with pytest.raises(ValueError, match="no steps in 20 ticks"):
        rounds(ones, Scripted(ann="wT"), 1, timesteps_per_call=4)


@pytest.mark.parametrize("sampler_class", [LocalSampler, VecSampler])
@pytest.mark.parametrize("n_ticks", [None, 25])
def test_a_team_is_time_major_by_game_and_agent(sampler_class, n_ticks):
    game = Scripted(**dict.fromkeys(NAMES, "a" * 25 + "O"))
    layout = factory(2, n_envs=4, teams=ALL, timesteps_per_call=n_ticks)
    with sampler_class(layout, ones, game) as sampler:
        if n_ticks:
            batch = sampler.obtain_samples(0, 8 * 3 * 25, None)["all"]
        else:
            batch = sampler.obtain_exact_trajectories(4, None)["all"]
    grid = batch.to_time_major()
    assert grid.rewards.shape == (25, 24) and grid.valids.all()
    seen = grid.observations.reshape(25, 8, 3, 2)
    assert (np.arange(25) == seen[..., 0].T).all() and (seen[..., 1] == np.arange(3)).all()


def test_workers_with_other_numbers_of_agents_share_no_lane():
    games = [Scripted(a="aT", b="aT", c="aT"), Scripted(a="aT")]
    (batches,) = rounds(ones, games, 1, n_workers=2, n_envs=2, timesteps_per_call=1)
    lanes = [lane for batch in batches.values() for lane in batch.provenance["lane"]]
    assert len(set(lanes)) == len(lanes) == 8


def assert_books_are_kept(calls):
    for fragments in by_episode(calls).values():
        whole = TrajectoryBatch.concatenate(*fragments)
        steps = np.column_stack([np.ones(whole.n_steps), whole.actions, whole.rewards])
        totals = np.vstack([np.zeros(3), steps.cumsum(0)])
        assert np.array_equal(whole.agent_infos["totals"], totals[:-1])
        assert np.array_equal(whole.last_agent_infos["totals"], totals[whole.lengths.cumsum()])


@pytest.mark.parametrize("n_ticks", [1, 4])
@pytest.mark.parametrize(
    ("policy", "update", "teams"),
    [
        (OpenBookkeeper(), None, None),
        (OpenBookkeeper(), OpenBookkeeper(), ALL),
        (LoneBookkeeper(), None, ALL),
    ],
    ids=["kept", "replaced", "hidden"],
)
def test_policy_state_and_final_infos_are_right_at_every_cut(policy, update, teams, n_ticks):
    calls = rounds(policy, TAVERNS, 12, update, n_envs=3, teams=teams, timesteps_per_call=n_ticks)
    assert_books_are_kept(calls)
    for batch in (batch for batches in calls for batch in batches.values()):
        assert np.array_equal(batch.last_agent_infos["seen"], batch.last_observations)


def test_each_merged_worker_may_get_a_policy_of_its_own_in_mid_game():
    with VecSampler(factory(2, n_envs=2, timesteps_per_call=3), OpenBookkeeper(), Tavern(1)) as own:
        pair = [OpenBookkeeper(), OpenBookkeeper()]
        updates = [None, pair, [None, pair[0]], pair[0], None]
        assert_books_are_kept([own.obtain_samples(0, 1, update) for update in updates])


@pytest.mark.parametrize("is_replaced", [False, True])
def test_recurrent_torch_values_at_cuts_are_those_of_the_next_steps(is_replaced):
    torch = pytest.importorskip("torch")
    from trajkit.torch import TorchPolicy

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.GRUCell(4, 5)

        def forward(self, observations, state, prev_action, prev_reward):
            inputs = torch.column_stack([observations, prev_action, prev_reward])
            state = self.cell(inputs / 10, state)
            return {"logits": state[:, :3], "value": state[:, 3], "state": state}

    torch.manual_seed(0)
    options = {"initial_state": torch.ones(5), "prev_action": True, "prev_reward": True}
    policy = TorchPolicy(Recurrent(), Discrete(3), **options)
    update = policy if is_replaced else policy.get_param_values()
    calls = rounds(policy, TAVERNS, 6, update, n_envs=3, teams=ALL, timesteps_per_call=3)
    pairs = [pair for own in by_episode(calls).values() for pair in itertools.pairwise(own)]
    assert len(pairs) > 5
    for before, after in pairs:
        at_cut, next_value = before.last_agent_infos["value"][0], after.agent_infos["value"][0]
        assert at_cut == pytest.approx(next_value, abs=1e-6)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_history_has_the_frames_of_the_agents_own_turns(is_replaced):
    stackers = {name: FrameStack(OpenBookkeeper(), size) for name, size in zip(NAMES, (2, 3, 4))}
    policy = PerAgentPolicy(stackers)
    update = policy if is_replaced else None
    for batches in rounds(policy, TAVERNS, 10, update, n_envs=3, timesteps_per_call=2):
        for name, batch in batches.items():
            stack = stackers[name].stack
            assert np.array_equal(batch.agent_infos["seen"], stack(batch))
            assert np.array_equal(batch.last_agent_infos["seen"], stack(batch, last=True))


class Versioned:
    version = 0

    def get_actions(self, observations):
        return ones(observations), {"version": np.full(len(observations), self.version)}

    def final_info(self, observations, mask):
        return {"seen": observations}

    def set_param_values(self, values):
        self.version = int(values)


def test_a_step_that_waited_keeps_the_version_that_chose_it():
    with LocalSampler(factory(n_envs=3, timesteps_per_call=5), Versioned(), TAVERNS) as sampler:
        calls = [sampler.obtain_samples(0, 1, np.array(version)) for version in range(1, 7)]
    for batch in (batch for batches in calls for batch in batches.values()):
        versions = batch.provenance["policy_version"].repeat(batch.lengths)
        assert np.array_equal(batch.agent_infos["version"], versions)
        assert np.array_equal(batch.last_agent_infos["seen"], batch.last_observations)
    assert any(len(set(batch.agent_infos["version"])) > 1 for batch in calls[1].values())


def test_gae_replay_and_the_tracker_take_fragments_as_whole_games():
    arguments = {"n_envs": 3, "teams": ALL}
    whole = play(by_observation, TAVERNS, 3, **arguments)["all"]
    calls = rounds(by_observation, TAVERNS, 20, timesteps_per_call=3, **arguments)
    tracker, buffer = EpisodeTracker(1.0), ReplayBuffer(whole.env_spec, 1000, n_step=3, seed=0)
    returns, game_returns = set(), set()
    for batches in calls:
        finished, batch = tracker.update(batches)["all"], batches["all"]
        returns.update(finished.returns.tolist())
        game_returns.update(finished.games.returns.tolist())
        buffer.add(batch)
        values, last_values = batch.observations[:, 0], batch.last_observations[:, 0]
        following = batch.next_observations[:, 0] * ~batch.terminals
        errors, _ = gae(batch, values, last_values, 0.5, 0.0)
        np.testing.assert_allclose(errors, batch.rewards + 0.5 * following - values, atol=1e-5)
    never_acted = EpisodeTracker(1.0).update(whole)[len(whole) :]
    assert returns == {*whole.returns, *never_acted.returns}
    game_ids = np.append(whole.episode_infos["game_id"], never_acted.game_ids)
    earned = np.append(whole.returns, never_acted.returns)
    assert game_returns == {earned[game_ids == id_].sum() for id_ in game_ids}

    def windows(sample):
        ends = sample.observations, sample.next_observations, sample.rewards
        return set(map(tuple, np.column_stack(ends).round(4).tolist()))

    reference = ReplayBuffer(whole.env_spec, 1000, n_step=3, seed=0)
    reference.add(whole)
    assert windows(buffer.sample(3000)) >= windows(reference.sample(1000))


def test_dropped_games_leave_a_gap_in_each_agents_lane():
    game = Scripted(ann="aaaaaT", bob="aT....")
    with LocalSampler(factory(timesteps_per_call=2), ones, game) as sampler:
        sampler.obtain_samples(0, 1, None)
        whole = sampler.obtain_exact_trajectories(1, None)
        after = sampler.obtain_samples(0, 1, None)
    assert whole["ann"].lengths.tolist() == [5]
    assert whole["ann"].provenance["lane_step"] > 2 and whole["bob"].provenance["lane_step"] > 1
    assert after["ann"].step_types[0] == FIRST


def assert_same_calls(found, expected):
    for batches, others in zip(found, expected, strict=True):
        assert list(batches) == list(others)
        for name, batch in batches.items():
            assert_batches_equal(batch, others[name], dtypes=True, provenance=True)


REMOTE = [MultiprocessingSampler, pytest.param(RaySampler, marks=pytest.mark.ray)]


@pytest.mark.parametrize("sampler_class", REMOTE)
def test_other_processes_give_the_same_fragments(sampler_class, request):
    if sampler_class is RaySampler:
        request.getfixturevalue("local_ray")
    arguments = {"n_workers": 2, "n_envs": 2, "timesteps_per_call": 3, "record_state": True}
    assert_same_calls(
        rounds(dice, Tavern(0), 5, sampler_class=sampler_class, **arguments),
        rounds(dice, Tavern(0), 5, **arguments),
    )


def test_a_pickled_worker_goes_on_in_mid_game():
    worker = factory(n_envs=3, teams=ALL, timesteps_per_call=2)(0)
    worker.update_agent(FrameStack(OpenBookkeeper(), 2))
    worker.update_env(TAVERNS[0])
    for _ in range(5):
        copy = cloudpickle.loads(cloudpickle.dumps(worker))
        calls = []
        for each in (worker, copy):
            np.random.seed(0)
            calls.append([each.rollout(), each.rollout()])
        assert_same_calls(*calls)


@pytest.mark.parametrize("sampler_class", [VecSampler, MultiprocessingSampler])
def test_a_checkpoint_holds_the_steps_that_wait(sampler_class, tmp_path):
    layout = factory(n_envs=3, teams=ALL, timesteps_per_call=3, record_state=True)
    with sampler_class(layout, OpenBookkeeper(), TAVERNS) as sampler:
        sampler.obtain_samples(0, 1, None)
        save_checkpoint(tmp_path / "run", exact=True, sampler=sampler)
        expected = [sampler.obtain_samples(0, 1, None) for _ in range(4)]
    with load_checkpoint(tmp_path / "run")["sampler"] as sampler:
        assert_same_calls([sampler.obtain_samples(0, 1, None) for _ in range(4)], expected)


def test_the_phases_of_a_rollout():
    worker = factory(timesteps_per_call=2)(0)
    worker.update_agent(ones)
    worker.update_env(Scripted(ann="aaaaT", bob="aaaaT"))
    for rewards in ([1, 2], [3, 4]):
        worker.start_rollout()
        assert [worker.step_rollout(), worker.step_rollout()] == [False, True]
        assert worker.collect_rollout()["bob"].rewards.tolist() == rewards


class Crowd(ParallelEnv):
    """At each tick an agent ends, and the next of many begins. `n_present(tick)` are playing."""

    def __init__(self, n_possible, n_present=lambda tick: 2):
        self.possible_agents = list(range(n_possible))
        self._n_present = n_present
        self._spaces = Box(0, np.inf, (1000,), np.float32), Discrete(3)

    def observation_space(self, agent):
        return self._spaces[0]

    def action_space(self, agent):
        return self._spaces[1]

    def reset(self, seed=None, options=None):
        self._tick, self.agents = -1, []
        return self.step({})[0], {}

    def step(self, actions):
        self._tick += 1
        ended, count = self.agents[:1], self._n_present(self._tick)
        self.agents = [(self._tick + index) % len(self.possible_agents) for index in range(count)]
        shown = [*ended, *self.agents]
        seen = {name: np.full(1000, self._tick, np.float32) for name in shown}
        return seen, dict.fromkeys(shown, self._tick), dict.fromkeys(ended, True), {}, {}


@pytest.mark.parametrize("n_ticks", [None, 100])
def test_absent_agents_take_no_memory(n_ticks):
    def peak(n_possible):
        teams = {"all": range(n_possible)}
        layout = factory(limit=100, teams=teams, timesteps_per_call=n_ticks)
        with LocalSampler(layout, ones, Crowd(n_possible)) as sampler:
            tracemalloc.start()
            try:
                assert sampler.obtain_samples(0, 1, None)["all"].n_steps == 200
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert peak(2000) < 1.2 * peak(4)


@pytest.mark.parametrize("policy", [OpenBookkeeper(), LoneBookkeeper()], ids=["batched", "lone"])
def test_a_large_teams_policy_keeps_its_state_as_it_gains_rows(policy):
    game, teams = Crowd(40, lambda tick: 2 + tick), {"all": range(40)}
    calls = rounds(policy, game, 4, n_envs=2, teams=teams, timesteps_per_call=3)
    assert_books_are_kept(calls)
    assert calls[-1]["all"].n_steps == 2 * (11 + 12 + 13)


def test_the_state_of_simple_spread_is_all_its_observations():
    make = pytest.importorskip("mpe2.simple_spread.simple_spread").parallel_env
    teams = {"all": make().possible_agents}
    (batches,) = rounds(dice, make, 1, teams=teams, timesteps_per_call=30, record_state=True)
    grid = batches["all"].to_time_major()
    for key, seen in (("state", grid.observations), ("next_state", grid.next_observations)):
        assert (grid.env_infos[key] == seen.reshape(30, 1, -1)).all()
    assert grid.timeouts[24].all()


def test_a_game_without_a_state_is_refused_when_the_sampler_is_made():
    class Stateless(Tavern):
        def state(self):
            raise NotImplementedError

    for game in (Crowd(3), Stateless(0)):
        with pytest.raises(ValueError, match=r"record_state needs a game with state\(\)"):
            LocalSampler(factory(record_state=True), legal, game)


def test_a_games_own_state_info_is_not_overwritten():
    class Telling(Scripted):
        def _results(self):
            return *super()._results()[:4], {"ann": {"state": "fine"}}

    with pytest.raises(ValueError, match="the game's own infos have that key"):
        play(ones, Telling(ann="aT"), record_state=True)


def test_unlike_spaces_are_refused_when_the_sampler_is_made():
    class Unlike(Scripted):
        def action_space(self, agent):
            return Discrete(4 if agent == "bob" else 3)

    game = Unlike(ann="aT", bob="aT")
    with pytest.raises(ValueError, match=r"same spaces, but 'ann' has .*'bob' has .*Discrete\(4\)"):
        LocalSampler(factory(teams={"both": ["ann", "bob"]}, timesteps_per_call=1), ones, game)
    with pytest.raises(ValueError, match="games must have the same spaces, but 'bob'"):
        LocalSampler(factory(n_envs=2), ones, [[game, Scripted(ann="aT", bob="aT")]])
    with pytest.raises(ValueError, match="timesteps_per_call"):
        LocalSampler(factory(timesteps_per_call=0), ones, game)


def test_a_game_that_ends_in_a_later_round_of_one_call_is_counted():
    game = Scripted(ann="aaaaT", bob="aT...")
    with LocalSampler(factory(timesteps_per_call=2), ones, game) as sampler:
        finished = EpisodeTracker(1.0).update(sampler.obtain_samples(0, 5, None))
    assert [len(own.games) for own in finished.values()] == [1, 1]
