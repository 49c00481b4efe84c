"""The performance_log fixture."""

import math

import dowel
import numpy as np

from trajkit import log_performance
from trajkit.testing._log import isolated_log


def test_rows_logs_what_is_pending_once(performance_log, make_trajectory_batch):
    assert performance_log.rows() == []
    for iteration in (1, 2):
        log_performance(iteration, make_trajectory_batch(rewards=[[1, 2], [iteration]]), 0.5)
        performance_log.rows()
    assert [row["Evaluation/AverageReturn"] for row in performance_log.rows()] == [2, 2.5]


def test_what_the_code_logged_itself_is_not_repeated(performance_log):
    for key, value in {"count": 3, "name": "a", "loss": math.nan}.items():
        dowel.tabular.record(key, value)
    dowel.logger.log(dowel.tabular)
    dowel.logger.log("hello")
    [row] = performance_log.rows()
    assert (row["count"], type(row["count"]), row["name"]) == (3, int, "a")
    assert math.isnan(row["loss"])
    assert performance_log.messages == ["hello"]


def test_the_logger_is_put_back(performance_log, tmp_path):
    dowel.tabular.record("outer", 1)
    with dowel.tabular.prefix("left/"), isolated_log(tmp_path / "inner.csv") as inner:
        dowel.tabular.record("inner", 2)
        assert inner.rows() == [{"inner": 2}]
        dowel.tabular.push_prefix("never popped/")
    dowel.tabular.record("later", 3)
    assert performance_log.rows() == [{"outer": 1, "later": 3}]


def test_arrays_are_logged_as_in_a_run(performance_log):
    for key, value in {"loss": np.array(0.5), "std": np.arange(2)}.items():
        dowel.tabular.record(key, value)
    assert performance_log.rows() == [{"loss": 0.5, "std_0": 0, "std_1": 1}]
