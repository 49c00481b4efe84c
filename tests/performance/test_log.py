import math
import subprocess
import sys

import numpy as np
import pytest
from dowel import tabular

from tests.data.naive import stack_infos
from tests.performance import naive
from trajkit import log_multitask_performance, log_performance
from trajkit.testing import make_trajectory_batch

REWARDS = [
    *(0.34026529, 0.58263177, 0.84307509, 0.97651095, 0.81723901, 0.22631398, 0.03421301),
    *(0.97515046, 0.64311832, 0.65068933, 0.17657714, 0.04783857, 0.73904013, 0.41364329),
    *(0.52235551, 0.24203526, 0.43328910),
]


def known_batch(tasks=None):
    return make_trajectory_batch(
        [10, 5, 1, 1],
        ["terminal", "terminal", "fragment", "fragment"],
        rewards=REWARDS,
        tasks=tasks,
        env_infos={"success": np.isin(np.arange(17), [6, 7, 14, 16])},
    )


def task_counts(row):
    counts = {key[: -len("/NumTrajs")]: row[key] for key in row if key.endswith("/NumTrajs")}
    assert counts.pop("Average") == counts.pop("TaskAverage") == sum(counts.values())
    return counts


def test_known_answers(performance_log):
    returns = log_performance(7, known_batch(), 0.8, prefix="test")
    assert returns == pytest.approx([sum(REWARDS[:10]), sum(REWARDS[10:15]), *REWARDS[15:]])
    assert performance_log.rows() == [
        pytest.approx(
            {
                "test/Iteration": 7,
                "test/NumTrajs": 4,
                "test/AverageDiscountedReturn": 1.1131040640673113,
                "test/AverageReturn": 2.1659965525,
                "test/StdReturn": 2.354067152038576,
                "test/MaxReturn": 6.08920721,
                "test/MinReturn": 0.24203526,
                "test/TerminationRate": 0.5,
                "test/AverageLength": 4.25,
                "test/SuccessRate": 0.75,
            },
            rel=1e-12,
        )
    ]


def test_known_answers_by_task(performance_log):
    names = {1: "env1", 3: "env2", 4: "env3", 5: "env4"}
    returns = log_multitask_performance(7, known_batch([1, 3, 1, 4]), 0.8, names)
    (row,) = performance_log.rows()
    assert returns == log_performance(7, known_batch(), 0.8)
    assert task_counts(row) == {"env1": 2, "env2": 1, "env3": 1, "env4": 0}
    rates = [row[f"{name}/SuccessRate"] for name in names.values()]
    np.testing.assert_array_equal(rates, [0.5, 1, 1, np.nan])
    assert math.isnan(row["env4/AverageReturn"])
    assert row["env4/Iteration"] == 7
    assert row["Average/SuccessRate"] == 0.75
    assert row["TaskAverage/SuccessRate"] == pytest.approx(2.5 / 3)


@pytest.mark.parametrize("discount", [0, 0.9, 1])
@pytest.mark.parametrize("longest", [1, 12, 9000])  # the last spans several blocks of steps
def test_agrees_with_a_naive_loop(performance_log, discount, longest):
    rng = np.random.default_rng(longest)
    lengths, tasks = rng.integers(1, longest + 1, 20), rng.integers(0, 4, 20)
    batch = make_trajectory_batch(
        lengths,
        rng.choice(["terminal", "timeout", "fragment"], 20),
        rewards=rng.normal(size=lengths.sum()).astype(np.float32),
        tasks=tasks,
        env_infos={"success": rng.random(lengths.sum()) < 0.6 / longest},
    )
    episodes = naive.episodes(batch, discount)
    returns = log_performance(0, batch, discount)
    log_multitask_performance(0, batch, discount)
    (row,) = performance_log.rows()
    assert returns == pytest.approx([episode["return"] for episode in episodes], rel=1e-9)
    for prefix in ("Evaluation", "Average"):
        assert naive.under(prefix, row) == pytest.approx(naive.figures(episodes), rel=1e-9)
    for task in set(tasks):
        own = [episode for episode, its in zip(episodes, tasks) if its == task]
        assert naive.under(f"Task #{task}", row) == pytest.approx(naive.figures(own), rel=1e-9)


def test_takes_any_batch(performance_log, any_trajectory_batch):
    log_performance(0, any_trajectory_batch, 0.5)
    episodes = naive.episodes(any_trajectory_batch, 0.5)
    if any_trajectory_batch.provenance is not None:  # an episode's tail, and a whole one in pieces
        tail, whole = naive.episodes(any_trajectory_batch.join_fragments()[:2], 0.5)
        episodes = [tail | {"length": 5 + 2, "discounted": 0.5**5 * tail["discounted"]}, whole]
    expected = naive.figures(episodes)
    del expected["SuccessRate"]
    assert naive.under("Evaluation", performance_log.rows()[0]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rewards", "total"),
    [
        (np.array([2**24, 1, 1], np.float32), 2**24 + 2),
        (np.array([100, 100, 100], np.int8), 300),
        (np.array([60000, 60000, 1], np.float16), 120001),
    ],
)
def test_sums_in_float64(performance_log, rewards, total):
    assert log_performance(0, make_trajectory_batch(rewards=rewards), 1) == [total]


def test_vector_rewards_are_logged_by_component(performance_log):
    rewards = np.array([[1.0, 10], [2, 20], [5, -30]])
    batch = make_trajectory_batch([2, 1], rewards=rewards, tasks=["a", "b"])
    assert log_performance(0, batch, 0.5) == [[3, 30], [5, -30]]
    log_multitask_performance(0, batch, 0.5)
    (row,) = performance_log.rows()
    assert [row[f"Evaluation/AverageReturn_{k}"] for k in (0, 1)] == [4, 0]
    assert [row[f"Evaluation/StdReturn_{k}"] for k in (0, 1)] == [1, 30]
    assert [row[f"a/AverageDiscountedReturn_{k}"] for k in (0, 1)] == [2, 20]
    assert "Evaluation/AverageReturn" not in row


@pytest.mark.parametrize(
    "infos",
    [
        {"success": np.array([0, 1.0, 0, 0])},
        {"success": np.array([np.nan, 1.0, np.nan, 0])},
        {"success": np.array([[0], [1], [0], [0]])},
        {"success": np.array([None, True, False, None])},
        {"success": np.ones(4, bool), "_success": np.array([False, True, False, False])},
        stack_infos([{}, {"success": True}, {}, {}]),
    ],
)
def test_forms_of_success(performance_log, infos):
    log_performance(0, make_trajectory_batch([2, 2], env_infos=infos), 1)
    assert performance_log.rows()[0]["Evaluation/SuccessRate"] == 0.5


@pytest.mark.parametrize("success", [np.array(["no"] * 2), np.ones((2, 3)), {"a": np.ones(2)}])
def test_a_success_that_is_no_flag_is_left_out(performance_log, success):
    with pytest.warns(UserWarning, match="'success' is left out"):
        log_performance(0, make_trajectory_batch([2], env_infos={"success": success}), 1)
    assert "Evaluation/SuccessRate" not in performance_log.rows()[0]


@pytest.mark.parametrize(
    ("steps", "resets", "expected"),
    [
        ([{}] * 4, [{}] * 2, {"__unnamed_task__": 2, "zero": 0}),
        ([{"task_id": 0, "task_name": "a"}] * 4, [{}] * 2, {"a": 2, "zero": 0}),
        ([{"task_id": 0.0}] * 2 + [{"task_id": 9.0}] * 2, [{}] * 2, {"zero": 1, "Task #9": 1}),
        # The zeros under a mask are not task 0.
        ([{}, {"task_id": 3}, {}, {}], [{}] * 2, {"Task #3": 1, "__unnamed_task__": 1, "zero": 0}),
        ([{}] * 4, [{"task_name": b"a"}, {"task_id": 0}], {"a": 1, "zero": 1}),
        ([{}, {}, {}, {"task_name": "b"}], [{"task_name": "a"}] * 2, {"a": 1, "b": 1, "zero": 0}),
        ([{"task_name": "zero"}] * 2 + [{"task_id": 0}] * 2, [{}] * 2, {"zero": 2}),
    ],
)
def test_where_the_task_is_found(performance_log, steps, resets, expected):
    batch = make_trajectory_batch(
        [2, 2], env_infos=stack_infos(steps), episode_infos=stack_infos(resets)
    )
    log_multitask_performance(0, batch, 1, {0: "zero"})
    assert task_counts(performance_log.rows()[0]) == expected


def test_agents_and_prefixes(performance_log):
    batches = {
        "hider": make_trajectory_batch(rewards=[[1, 2]], tasks="maze"),
        "seeker": make_trajectory_batch(rewards=[[4], [6]], tasks="maze"),
    }
    with tabular.prefix("Run/"):
        assert log_performance(0, batches, 1) == {"hider": [3], "seeker": [4, 6]}
        log_multitask_performance(0, batches, 1)
        tabular.record("Loss", 2)
    log_performance(0, batches["hider"], 1, prefix="")
    (row,) = performance_log.rows()
    assert row["Run/Evaluation/hider/AverageReturn"] == row["AverageReturn"] == 3
    assert row["Run/Evaluation/seeker/AverageReturn"] == row["Run/seeker/maze/AverageReturn"] == 5
    assert row["Run/Loss"] == 2


def test_bad_arguments_log_nothing(performance_log):
    batch = make_trajectory_batch(tasks=0)
    for discount in (1.5, -0.1, math.nan, "0.9", None):
        with pytest.raises(ValueError, match="discount must be a number from 0 to 1"):
            log_performance(0, batch, discount)
    with pytest.raises(TypeError, match="from_trajectory_list"):
        log_performance(0, batch.to_trajectory_list(), 1)
    with pytest.raises(TypeError, match="under the key 'b'"):
        log_performance(0, {"a": batch, "b": None}, 1)
    with pytest.raises(TypeError, match="enumerate"):
        log_multitask_performance(0, batch, 1, ["a"])
    with pytest.raises(ValueError, match="named 'Average'"):
        log_multitask_performance(0, batch, 1, {0: "Average"})
    assert performance_log.rows() == []


def test_importing_loads_nothing_heavy():
    code = "import sys, trajkit.performance; print({'dowel', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
