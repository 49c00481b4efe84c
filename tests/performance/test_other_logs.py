"""Logs that other libraries wrote."""

from pathlib import Path

import numpy as np
import pytest
from dowel import tabular

from trajkit.cli import main
from trajkit.performance import aggregate, log_to, read_log

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LINES = '{"step": 0, "sizes": "64,128"}\n{"step": 5, "loss": {"pi": 0.5}, "sizes": null}\n'


def public(name):
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.exists():
        pytest.skip("needs ../shared/data")
    return path


def final(tmp_path, *arguments):
    table, picture = tmp_path / "table.csv", tmp_path / "plot.svg"
    assert main(["plot", *map(str, arguments), f"--table={table}", f"-o{picture}"]) == 0
    return [read_log(table)[key][0] for key in ("seeds", "score", "last x")]


def test_td_mpc2_has_three_seeds_in_one_file(tmp_path):
    path = public("log_tdmpc2/walker-run.csv")
    result = aggregate([path], "reward", x="step")
    assert (result.n_seeds[-1], round(result.center[-1], 1)) == (3, 570.1)
    assert final(tmp_path, path, "--y=reward") == pytest.approx([3, 570.07, 3_900_000], abs=0.01)


def test_dreamer_has_a_line_for_each_episode():
    path = public("log_dreamer_jsonl")
    log = read_log(path / "metrics.jsonl")
    assert list(log) == ["step", "dataset_size", "train_return", "train_length", "train_episodes"]
    assert log["step"].tolist() == [0, 0, 0, 0, 5000]
    assert aggregate([path], "train_return").center == pytest.approx([41.138], abs=1e-3)


def test_the_monitor_files_of_sb3_are_one_run(tmp_path):
    path = public("log_sb3_monitor")
    log = read_log(path)
    assert list(log) == ["r", "l", "t"] and len(log["r"]) == 38 + 40
    assert log["r"][:3].tolist() == [10, 14, 20] and (np.diff(log["t"]) >= 0).all()
    assert final(tmp_path, path) == [1, log["r"][-1], log["l"].sum()]


def test_monitors_are_joined_by_the_clock(tmp_path):
    for seed in "ab":
        (tmp_path / seed).mkdir()
        for name, start, rows in [(0, 100, "1,1,1\n3,3,9\n"), (1, 105, "2,2,1\n"), (2, 101, "")]:
            settings = f'#{{"t_start": {start}, "env_id": "A", "gym_version": "0.1"}}'
            (tmp_path / seed / f"{name}.monitor.csv").write_text(f"{settings}\nr,l,t\n{rows}")
    log = read_log(tmp_path / "a")
    assert (log["r"].tolist(), log["t"].tolist()) == ([1, 2, 3], [1, 6, 9])
    assert final(tmp_path, tmp_path) == [2, 3, 6]


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.rstrip(),
        "\ufeff" + LINES.replace("\n", "\r\n \r\n"),
        "// run 3\n" + LINES,
        "[\n" + LINES.replace("\n", ",\n", 1) + "]",
    ],
)
def test_json_keys_are_columns(tmp_path, text):
    (tmp_path / "log.txt").write_bytes(text.encode())
    np.testing.assert_equal(
        {key: own.tolist() for key, own in read_log(tmp_path / "log.txt").items()},
        {"step": [0, 5], "sizes": ["64,128", ""], "loss/pi": [np.nan, 0.5]},
    )


def test_only_the_last_json_line_may_be_unfinished(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text(LINES + '{"step": 1')
    with pytest.warns(UserWarning, match="left out line 3"):
        assert read_log(path)["step"].tolist() == [0, 5]
    path.write_text(LINES + '{"step": 1' + LINES)
    with pytest.raises(ValueError, match="line 3 is not a JSON object"):
        read_log(path)


def test_tensorboard_events_are_named(tmp_path, performance_log, capsys):
    run = tmp_path / "run"
    with log_to(run, console=False, tensorboard=True) as write_row:
        tabular.record("Loss", 1)
        write_row()
    (run / "progress.csv").unlink()
    (events,) = run.iterdir()
    (tmp_path / "renamed").write_bytes(events.read_bytes())
    for path in (events, run, tmp_path / "renamed"):
        with pytest.raises(ValueError, match="TensorBoard events"):
            read_log(path)
        assert main(["plot", str(path)]) == 2
        assert "TensorBoard events" in capsys.readouterr().err
