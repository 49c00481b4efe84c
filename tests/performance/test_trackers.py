"""The documented lines for MLflow and W&B, and TensorBoard's own readers, each in a new process.

Run them only where nothing but the loopback interface can be reached.
"""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.trackers

OFFLINE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_DISABLE_GIT": "true",
}

TRAIN = """
from dowel import tabular
from trajkit import log_performance
from trajkit.performance import log_to
from trajkit.testing import make_trajectory_batch

def train(write_row, itrs=range(3)):
    for itr in itrs:
        log_performance(itr, make_trajectory_batch(rewards=[1, itr]), 1)
        tabular.record("TotalEnvSteps", 100 * (itr + 1))
        write_row()
"""

MLFLOW = """
import mlflow

mlflow.set_tracking_uri("file:mlruns")
with mlflow.start_run() as run:
    outputs = [lambda row: mlflow.log_metrics(row, step=row["TotalEnvSteps"])]
    with log_to("run", outputs=outputs) as write_row:
        train(write_row)
history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "Evaluation/AverageReturn")
assert [(point.step, point.value) for point in history] == [(100, 1), (200, 2), (300, 3)], history
"""

WANDB = """
import pathlib, struct, wandb
from wandb.proto.wandb_internal_pb2 import Record

settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
with wandb.init(mode="offline", dir=".", settings=settings) as run:
    with log_to("run", outputs=[run.log]) as write_row:
        train(write_row)

(file,) = pathlib.Path("wandb").glob("offline-run-*/*.wandb")
data, found = file.read_bytes()[7:], []
while data:  # a file this short has one block, of whole records: checksum, length, type, content
    size, kind = struct.unpack_from("<4xHB", data)
    assert kind == 1
    record, data = Record.FromString(data[7 : 7 + size]), data[7 + size :]
    for item in record.history.item:
        if (item.key or "".join(item.nested_key)) == "Evaluation/AverageReturn":
            found.append(float(item.value_json))
assert found == [1, 2, 3], found
"""

TENSORBOARD = """
import pickle
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

for option, steps in [(True, [0, 1, 2]), ("TotalEnvSteps", [100, 200, 300])]:
    directory = str(option)
    with log_to(directory, tensorboard=option) as write_row:
        train(write_row, range(2))
        checkpoint = pickle.dumps(write_row)
        train(write_row, range(2, 6))
    with log_to(directory, tensorboard=option, resume=pickle.loads(checkpoint)) as write_row:
        train(write_row, [2])
    for read in (
        event_accumulator.EventAccumulator(directory).Reload().Scalars,
        plugin_event_accumulator.EventAccumulator(directory).Reload().Tensors,
    ):
        found = [event.step for event in read("Evaluation/AverageReturn")]
        assert found == steps, found

with log_to("signs", tensorboard=True) as write_row:
    write_row({"x>0": 1, "x<0": 2})
assert event_accumulator.EventAccumulator("signs").Reload().Tags()["scalars"] == ["x>0", "x<0"]
"""


@pytest.mark.parametrize(
    ("package", "script"),
    [("mlflow", MLFLOW), ("wandb", WANDB), ("tensorboard", TENSORBOARD)],
    ids=["mlflow", "wandb", "tensorboard"],
)
def test_rows_arrive(package, script, tmp_path):
    if find_spec(package) is None:
        pytest.skip(f"needs {package}")
    result = subprocess.run(
        [sys.executable, "-c", TRAIN + script],
        cwd=tmp_path,
        env={**os.environ, **OFFLINE},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
