"""Values of one's own in a row, and figures that would overwrite others."""

import numpy as np
import pytest
from dowel import tabular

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
