"""Programs that were right under version 0.1, and that what 0.2 added could have broken."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from tests.envs.everywhere import no_warning, one_warning, open_sampler, sample
from tests.envs.self_resetting import Drifting, Undeclared
from tests.pickles_0_1.parts import Game
from tests.stored.v0_1.files.write import fragments
from trajkit.cli import main
from trajkit.performance import EpisodeTracker
from trajkit.replay import ReplayBuffer
from trajkit.sampler import MultiAgentWorker
from trajkit.testing import assert_batches_equal


class AlwaysPays(Undeclared):
    def step(self, actions):
        observations, rewards, *others = super().step(actions)
        return observations, np.ones_like(rewards), *others


@pytest.mark.parametrize(("lengths", "spread"), [((12, 12), 0), ((2, 3), 0), ((5, 7, 11), 1)])
@pytest.mark.parametrize(("ticks", "steps"), [(300, 1), (1, 40), (None, 100)])
def test_a_next_step_env_that_declares_no_mode_may_pay_for_its_resets(
    lengths, spread, ticks, steps
):
    declared = Undeclared("next step", lengths, spread=spread)
    declared.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    with one_warning("declares no autoreset mode"):
        batch = sample(AlwaysPays("next step", lengths, spread=spread), ticks, steps)
    assert batch == sample(declared, ticks, steps)


@pytest.mark.parametrize("spread", [0, 1, 100])
@pytest.mark.parametrize("lengths", [(12, 12), (2, 3), (5, 7, 11)])
@pytest.mark.filterwarnings("ignore:.*declares no autoreset mode")
def test_a_same_step_env_is_still_refused(lengths, spread):
    with pytest.raises(ValueError, match="resets itself in the same step"):
        sample(AlwaysPays("same step", lengths, spread=spread), 20)


class Reports(gymnasium.Wrapper):
    """Puts `report(observation)` in the info of an episode's last step."""

    def __init__(self, env, report):
        super().__init__(env)
        self.report = report

    def step(self, action):
        *results, info = self.env.step(action)
        if results[2] or results[3]:
            info = {
                "terminal_observation": self.report(info.get("terminal_observation", results[0]))
            }
        return *results, info


@pytest.mark.parametrize("report", [np.ndarray.tolist, np.float32])
def test_an_info_may_repeat_the_final_observation_in_another_type(report):
    with no_warning():
        batch = sample(lambda: Reports(Drifting(spread=1), report))
    assert batch.replace(env_infos={}) == sample(Drifting(spread=1))
    with pytest.raises(ValueError, match="resets itself in the same step"):
        sample(lambda: Reports(Drifting("with an info", spread=1), report))


@pytest.mark.parametrize("value", [True, "You won", {"hidden": 3}, [[1], [2, 3]]], ids=str)
def test_an_info_of_that_name_may_hold_something_else(value):
    with one_warning("is unlike its observations"):
        batch = sample(lambda: Reports(Drifting(spread=1), lambda _: value))
    assert batch.replace(env_infos={}) == sample(Drifting(spread=1))


def test_a_subclass_of_a_buffer_may_keep_its_own_hindsight():
    class Mine(ReplayBuffer):
        pass

    batch = fragments()[0]
    buffer = Mine(batch.env_spec, 9)
    buffer.hindsight = 0.8
    buffer.add(batch)
    assert buffer.hindsight == copy.deepcopy(buffer).hindsight == 0.8
    assert len(buffer.sample(2).rewards) == 2


def test_abbreviated_flags_are_still_taken(tmp_path):
    log, picture = str(tmp_path / "log.csv"), tmp_path / "curve.png"
    assert not main(["rollout", "CartPole-v1", "--episodes", "1", "--c", log])
    assert not main(["plot", log, "--s", "2", "-o", str(picture)])
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_an_agent_in_no_team_has_the_lane_of_its_whole_game():
    class Apart(Game):
        def _each(self, value):
            is_observation = isinstance(value, np.ndarray)
            return {"ann": value, "bob": value + 5 if is_observation else value}

    with open_sampler(Apart, worker_class=MultiAgentWorker, worker_args={"n_envs": 2}) as sampler:
        first, second = (sampler.obtain_exact_trajectories(2, None) for _ in range(2))
    assert [batch.provenance["lane"].tolist() for batch in first.values()] == [[0, 1], [0, 1]]

    # Though they share a lane, Bob's episode does not follow Ann's. Her own does.
    buffer = ReplayBuffer(first["ann"].env_spec, 99, seed=0)
    for batch in (first["ann"], second["bob"], second["ann"]):
        buffer.add(batch)
    runs = buffer.sample_sequences(200, 2, cross_episodes=True)
    pairs = {tuple(run) for run in runs.observations[runs.valids.all(1), :, 0].tolist()}
    assert pairs == {(0, 1), (1, 2), (2, 0), (5, 6), (6, 7)}


def with_provenance_of_0_1(batch):
    keys = "episode_id", "start_step", "lane", "policy_version"
    return batch.replace(provenance={key: batch.provenance[key] for key in keys})


@pytest.mark.parametrize("changed", [0, 1, 2])
def test_a_tracker_joins_fragments_of_which_only_some_name_their_stream(changed):
    batches, tracker = fragments(), EpisodeTracker(1)
    batches[changed] = with_provenance_of_0_1(batches[changed])
    with no_warning():
        assert [tracker.update(batch).returns.tolist() for batch in batches] == [[], [140], [140]]


def test_a_sampler_s_batch_equals_one_with_the_provenance_of_0_1():
    batch = fragments()[1]
    old = with_provenance_of_0_1(batch)
    assert_batches_equal(batch, old, provenance=True)
    assert_batches_equal(old, batch, provenance=True)
    for other, key in [(old, "lane"), (batch, "stream_id")]:
        other = other.replace(provenance={**other.provenance, key: other.provenance[key] + 1})
        with pytest.raises(AssertionError, match=key):
            assert_batches_equal(batch, other, provenance=True)
    with pytest.raises(AssertionError, match="provenance"):
        assert_batches_equal(batch, batch.replace(provenance=None), provenance=True)
