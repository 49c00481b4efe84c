"""What docs/recipes.md says of its recipes, and docs/testing.md of its tests, with their code."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.recipes.networks import ActorCritic
from trajkit import Collector, StepType, evaluate
from trajkit.policies import RandomPolicy
from trajkit.testing.probes import DiscountProbe, TimeoutProbe
from trajkit.torch import TorchPolicy

DOCS = Path(__file__).parents[2] / "docs"


def run(page, *headings):
    """The variables that the code under these headings leaves."""
    variables, text = {"__name__": "__main__"}, (DOCS / page).read_text(encoding="utf-8")
    for heading in headings:
        section = text.split(f"# {heading}\n")[1].split("\n## ")[0]
        for code in re.findall(r"```python\n(.*?)```", section, re.S):
            exec(code, variables)
    return variables


def test_new_episodes_start_at_the_distance_that_was_last_set():
    corridor = run("recipes.md", "Setup", "A curriculum")["Corridor"]
    with Collector(corridor, RandomPolicy(corridor), steps=96, seed=0) as collector:
        for distance in range(2, 6):
            collector.call("set_distance", distance)
            batch = collector.collect()
            assert set(batch.observations[batch.step_types == StepType.FIRST]) == {distance}


def test_new_episodes_play_the_levels_that_were_last_set(cartpole):
    env = run("recipes.md", "Setup", "Level replay")["Levels"](cartpole)
    with Collector(env, RandomPolicy(env), steps=40, n_envs=4, seed=0) as collector:
        for chosen in np.arange(32).reshape(8, 4).tolist():
            collector.set_attr("level", chosen)
            batch = collector.collect()
            for new in (each for each in batch if each.provenance["start_step"][0] == 0):
                level = chosen[new.provenance["lane"][0]]
                assert (new.observations[0] == cartpole.reset(seed=level)[0]).all()
    assert batch.provenance["start_step"].any()


def test_evaluation_sees_the_merged_statistics(cartpole):
    recipe = run("recipes.md", "Setup", "Evaluating with running statistics")
    merged, seen = recipe["env"].obs_rms, recipe["episode"].observations[0]
    raw = evaluate(recipe["policy"], cartpole, n_episodes=1, seed=0).observations[0]
    assert np.allclose(seen, (raw - merged.mean) / merged.var**0.5)
    assert merged.count > 400


def test_options_change_only_every_five_steps_though_batches_stop_after_seven(cartpole):
    wrapper = run("recipes.md", "Setup", "Options and latents")["Options"]
    policy = wrapper(TorchPolicy(ActorCritic(n_inputs=4 + 3), cartpole))
    options = {}  # each episode's, step by step
    with Collector(cartpole, policy, steps=28, n_envs=4, seed=0) as collector:
        for _ in range(4):
            for fragment in collector.collect():
                episode_id = fragment.provenance["episode_id"][0]
                options.setdefault(episode_id, []).extend(fragment.agent_infos["option"])
    changes = np.concatenate([np.flatnonzero(np.diff(each)) + 1 for each in options.values()])
    assert len(changes) > 4 and (changes % 5 == 0).all()


def test_the_probes_catch_the_timeout_bug(make_sampler):
    test_critic = run("testing.md", "Catch a timeout bug")["test_critic"]
    test_critic(DiscountProbe(), make_sampler)
    with pytest.raises(AssertionError, match="Most likely, a TIMEOUT is treated as TERMINAL"):
        test_critic(TimeoutProbe(), make_sampler)


def test_the_test_of_the_average_return_passes(make_trajectory_batch, performance_log):
    run("testing.md", "Fixtures")["test_average_return"](make_trajectory_batch, performance_log)
    assert len(performance_log.rows()) == 1
