"""The Hypothesis strategies: valid, varied, and small once shrunk."""

import pytest
from gymnasium.spaces import Discrete
from hypothesis import Phase, find, given, settings

from trajkit import StepType
from trajkit.data._spec import kind_of
from trajkit.testing import strategies

SEARCH = settings(
    max_examples=500, derandomize=True, database=None, phases=[Phase.generate, Phase.shrink]
)


@given(strategies.trajectory_batches())
def test_batches_are_valid(batch):
    assert batch.replace() == batch
    assert batch.check() == []
    assert len(batch.prev_rewards) == batch.n_steps


@given(
    strategies.trajectory_batches(
        strategies.env_specs(Discrete(9), max_episode_length=3),
        max_trajectories=2,
        endings="timeout",
        with_infos=False,
    )
)
def test_options_are_kept_to(batch):
    assert batch.timeouts.sum() == len(batch) <= 2
    assert batch.lengths.max() <= 3
    assert StepType.MID not in [part.step_types[0] for part in batch]
    assert batch.env_spec.observation_space.n == 9
    assert not batch.env_infos


@pytest.mark.parametrize(
    "kind", ["box", "discrete", "multi_discrete", "multi_binary", "dict", "tuple"]
)
def test_every_kind_of_space_comes(kind):
    unshrunk = settings(SEARCH, phases=[Phase.generate])
    assert (
        kind_of(find(strategies.spaces(), lambda s: kind_of(s) == kind, settings=unshrunk)) == kind
    )


def test_a_timeout_bug_shrinks_to_one_plain_step():
    batch = find(strategies.trajectory_batches(), lambda b: b.timeouts.any(), settings=SEARCH)
    assert batch.rewards.tolist() == [0]
    assert kind_of(batch.env_spec.observation_space) == "discrete"
    assert not (batch.env_infos or batch.agent_infos or batch.provenance or batch.history)


def test_a_bug_across_trajectories_shrinks_to_two_steps():
    steps = find(strategies.time_step_batches(), lambda b: b.terminals[:-1].any(), settings=SEARCH)
    assert steps.rewards.tolist() == [0, 0]
