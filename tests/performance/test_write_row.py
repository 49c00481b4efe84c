"""Values of one's own in a row, and figures that would overwrite others."""

import argparse
import contextlib
import datetime
import json
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from dowel import logger, tabular
from gymnasium.spaces import Discrete

from trajkit import log_multitask_performance, log_performance
from trajkit.performance import log_to, read_log

pytestmark = pytest.mark.usefixtures("performance_log")


def columns(directory):
    return {key: np.nan_to_num(own, nan=-1).tolist() for key, own in read_log(directory).items()}


def test_values_by_dict_and_by_keyword(tmp_path):
    torch = pytest.importorskip("torch")
    loss = torch.ones((), requires_grad=True) / 2
    with log_to(tmp_path, console=False) as write_row:
        write_row({"Train/Loss": loss})
        write_row({"Train/Loss": 2, "step": 3}, step=7, row=4)
        write_row(8, row=np.array(5))
    assert columns(tmp_path) == {"Train/Loss": [0.5, 2, -1], "step": [-1, 3, -1], "row": [-1, 4, 5]}


@pytest.mark.parametrize("arguments", [("Loss", 1), ([1],), (1, {"Loss": 1}), ("Loss",)])
def test_anything_else_is_refused_and_loses_nothing(tmp_path, arguments):
    with log_to(tmp_path, console=False) as write_row:
        tabular.record("a", 1)
        with pytest.raises(TypeError, match="step"):
            write_row(*arguments)
        write_row()
    assert columns(tmp_path) == {"a": [1]}


def test_one_iteration_is_not_logged_over_itself(tmp_path, make_trajectory_batch):
    first, second = make_trajectory_batch(rewards=[[1], [2]])
    log_performance(0, second, 1)  # outside a block, dowel's table is the caller's own matter
    with log_to(tmp_path, console=False) as write_row:
        for _ in range(2):
            log_performance(0, first, 1)
            with pytest.raises(ValueError, match=r"Evaluation/Iteration 0 .*prefix.*write_row"):
                log_performance(0, second, 1)
            with tabular.prefix("Other/"):
                log_performance(0, second, 1)
            log_multitask_performance(0, first, 1)
            with pytest.raises(ValueError, match="is logged already"):
                log_multitask_performance(0, second, 1)
            write_row()
    found = columns(tmp_path)
    assert found["Evaluation/AverageReturn"] == found["Average/AverageReturn"] == [1, 1]
    assert found["Other/Evaluation/AverageReturn"] == [2, 2]


@pytest.mark.parametrize("fails", [False, True])
def test_what_was_never_written_is_this_run_s_last_row(tmp_path, fails):
    with contextlib.suppress(KeyboardInterrupt), log_to(tmp_path / "a") as write_row:
        tabular.record("Loss", 1)
        write_row()
        tabular.record("Loss", 1)
        if fails:
            raise KeyboardInterrupt
    with log_to(tmp_path / "b") as write_row:
        tabular.record("Other", 2)
        write_row()
    assert (columns(tmp_path / "a"), columns(tmp_path / "b")) == ({"Loss": [1, 1]}, {"Other": [2]})


def test_an_output_that_fails_on_half_a_row_hides_no_error(tmp_path):
    with pytest.raises(ZeroDivisionError), log_to(tmp_path, outputs=[lambda row: row["Steps"]]):
        tabular.record("Loss", 1)
        raise ZeroDivisionError
    assert columns(tmp_path) == {"Loss": [1]}


@pytest.mark.parametrize("last", [[], [2]])
def test_a_table_that_is_logged_and_not_cleared_stays_in_its_run(tmp_path, last):
    with log_to(tmp_path / "a"):
        tabular.record("Loss", 1)
        logger.log(tabular)
        for loss in last:
            tabular.record("Loss", loss)
    with log_to(tmp_path / "b") as write_row:
        write_row(Other=2)
    assert columns(tmp_path / "a") == {"Loss": [1, *last]}
    assert columns(tmp_path / "b") == {"Other": [2]}


@pytest.mark.parametrize(("written", "logged"), [((), [0, 1, 2, 3]), ((1, 3), [1, 3])])
def test_no_iteration_is_lost_if_write_row_is_forgotten(
    tmp_path, make_trajectory_batch, written, logged
):
    with log_to(tmp_path, console=False) as write_row:
        for itr in range(4):
            log_performance(itr, make_trajectory_batch(rewards=[[itr]]), 1)
            if itr in written:
                write_row()
    found = columns(tmp_path)
    assert found["Evaluation/Iteration"] == found["Evaluation/AverageReturn"] == logged


def test_two_open_logs_get_their_own_rows(tmp_path):
    with log_to(tmp_path / "a") as train, log_to(tmp_path / "b") as test:
        train(Return=1)
        test(Return=2)
    assert (columns(tmp_path / "a"), columns(tmp_path / "b")) == ({"Return": [1]}, {"Return": [2]})


@pytest.mark.filterwarnings("error::UserWarning")
def test_short_arrays_and_dicts_are_columns(tmp_path):
    torch = pytest.importorskip("torch")
    with log_to(tmp_path, tensorboard=True) as write_row:
        write_row(Std=torch.arange(2), Loss={"pi": np.ones(1), "q": (2, 3)}, Returns=[], No=None)
    found = columns(tmp_path)
    assert found.pop("No") == [-1]
    assert found == {"Std_0": [0], "Std_1": [1], "Loss/pi": [1], "Loss/q_0": [2], "Loss/q_1": [3]}


@pytest.mark.parametrize("value", [np.zeros(10_001), object()])
def test_a_value_that_no_output_takes_is_refused(tmp_path, value):
    with log_to(tmp_path, console=False, tensorboard=True) as write_row:
        with pytest.raises(TypeError, match=r"without 'Odd'.*str\(value\)"):
            write_row(Loss=1, Odd=value)
        write_row(Loss=2)
    assert columns(tmp_path) == {"Loss": [1, 2]}


@pytest.mark.filterwarnings("error::UserWarning")
def test_objects_and_long_lists_are_text(tmp_path):
    returns = np.linspace(0, 1, 1001)  # more than numpy prints
    objects = {"Dir": Path("a"), "Args": argparse.Namespace(a=1, b=2), "Day": datetime.date.max}
    objects["Space"] = Discrete(3)  # has a shape, but is no array
    with log_to(tmp_path, tensorboard=True) as write_row:
        write_row(objects, Array=returns, List=list(returns), Recent=deque([1, 2]))
    found = {key: own for key, (own,) in read_log(tmp_path).items()}
    assert json.loads(found.pop("Array")) == json.loads(found.pop("List")) == returns.tolist()
    assert found == {key: str(own) for key, own in objects.items()} | {"Recent_0": 1, "Recent_1": 2}


@pytest.mark.filterwarnings("error::UserWarning")
def test_dowel_s_own_calls_log_arrays_too(tmp_path):
    with log_to(tmp_path):
        tabular.record("Std", np.arange(2))
        logger.log(tabular)
        tabular.clear()
    assert columns(tmp_path) == {"Std_0": [0], "Std_1": [1]}


def test_a_mean_of_nothing_but_masked_values_is_blank(tmp_path):
    with log_to(tmp_path, console=False) as write_row:
        write_row(Step=1, Mean=np.ma.masked_invalid([np.nan]).mean())
    assert columns(tmp_path) == {"Step": [1], "Mean": [-1]}


def test_a_row_after_the_block_is_refused(tmp_path):
    logger.remove_all()
    with log_to(tmp_path) as write_row:
        write_row(Loss=1)
    with pytest.raises(RuntimeError, match="No log is open"):
        write_row(Loss=2)
    assert not tabular.as_dict
