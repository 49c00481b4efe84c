from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from trajkit.cli import main
from trajkit.performance import read_log

HEADER = "TotalEnvSteps,Evaluation/Iteration,Evaluation/AverageReturn\n"


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "lr=1/a/progress.csv": HEADER + "0,0,0\n20,1,2\n",
        "lr=1/b/progress.csv": HEADER + "0,0,2\n10,1,5\n20,2,4\n30,3,9\n",
        "resumed.csv": HEADER + "0,0,1\n10,1,2\n20,2,3\n10,1,4\n",
        "tasks.csv": "t10/SuccessRate,$t_$/SuccessRate,t2/SuccessRate,Average/SuccessRate\n"
        "1,nan,0,0.5\n,nan,1,1\n",
        "vector.csv": "Iteration,AverageReturn_0,AverageReturn_1,Phase\n5,1,2,a\n",
        "ambiguous.csv": "Itr;AverageReturn\n1;1.234\n",
        "empty.csv": HEADER,
        "nan.csv": HEADER + "0,0,nan\n",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def plot(monkeypatch):
    """Runs the command, and gives the figure that it saved."""
    saved, save = [], Figure.savefig

    def watch(figure, *args, **options):
        saved.append(figure)
        save(figure, *args, **options)

    def plot(*arguments):
        assert main(["plot", *arguments]) == 0
        return saved.pop()

    monkeypatch.setattr(Figure, "savefig", watch)
    return plot


def points(line):
    return [tuple(point) for point in line.get_xydata().tolist() if np.isfinite(point[1])]


def test_seeds_give_a_mean_and_a_band(plot):
    (axes,) = plot("lr=1", "lr=1/a").axes
    assert Path("progress.png").read_bytes().startswith(b"\x89PNG")
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("TotalEnvSteps", "AverageReturn")
    solid, dotted = axes.lines
    assert points(solid) == [(0, 1), (10, 3), (20, 3)]
    assert points(dotted)[-1] == (30, 9)
    outline = set(map(tuple, axes.collections[0].get_paths()[0].vertices.tolist()))
    assert outline == {(0, 0), (0, 2), (10, 1), (10, 5), (20, 2), (20, 4), (30, 9)}


def test_labels_axes_and_smoothing(plot):
    figure = plot("x=2=lr=1/a", "y=lr=1/b*", "--x", "Iteration", "--smooth", "2", "-o", "a/b.svg")
    assert [text.get_text() for text in figure.legends[0].texts] == ["x=2 (1 run)", "y (1 run)"]
    assert points(figure.axes[0].lines[1]) == [(0, 2), (1, 3.5), (2, 4.5), (3, 6.5)]
    assert "<svg" in Path("a/b.svg").read_text()


def test_a_panel_for_each_task(plot):
    panels = plot("tasks.csv", "--y", "SuccessRate").axes
    assert [axes.get_title() for axes in panels] == ["Average", "$t_$", "t2", "t10"]
    assert [len(axes.lines) for axes in panels] == [1, 0, 1, 1]
    assert panels[3].lines[0].get_marker() == "o"  # a line through one point would not show


def test_a_panel_for_each_reward_component(plot):
    assert [points(axes.lines[0]) for axes in plot("vector.csv").axes] == [[(5, 1)], [(5, 2)]]


def test_rows_that_were_logged_again_replace_the_first(plot, capsys):
    assert points(plot("resumed.csv").axes[0].lines[0]) == [(0, 1), (10, 4)]
    assert "--x Row" in capsys.readouterr().err
    assert len(points(plot("resumed.csv", "--x", "Row").axes[0].lines[0])) == 4


@pytest.mark.parametrize(
    ("rows", "drawn", "has_note"),
    [
        ("1000,1 2000,nan 3000,999 2000,nan 3000,nan 4000,4", [(1000, 1), (4000, 4)], True),
        ("1000,1 2000, 3000,999 2000, 3000, 4000,4", [(1000, 1), (4000, 4)], True),
        ("1000,1 2000,999 2000,nan 3000,3", [(1000, 1), (3000, 3)], True),
        ("1000,1 2000,999 3000,999 2000,inf", [(1000, 1)], True),
        ("1000,1 1000, 2000, 2000,2", [(1000, 1), (2000, 2)], False),  # two rows a step
    ],
)
def test_a_row_without_a_value_replaces_the_first_too(plot, capsys, rows, drawn, has_note):
    Path("a.csv").write_text("\n".join(["TotalEnvSteps,AverageReturn", *rows.split(), ""]))
    assert points(plot("a.csv").axes[0].lines[0]) == drawn
    assert ("only the later rows" in capsys.readouterr().err) == has_note


def test_x_may_be_the_end_of_a_name(plot, capsys):
    Path("a.csv").write_text("rollout/mean,time/total_timesteps,a/n,b/n,a/m,b/m\n1,64,5,5,1,2\n")
    for x, expected in [("total_timesteps", 64), ("n", 5)]:
        assert points(plot("a.csv", "--y", "mean", "--x", x).axes[0].lines[0]) == [(expected, 1)]
    assert main(["plot", "a.csv", "--y", "mean", "--x", "m"]) == 2
    assert "Different columns end in 'm': a/m, b/m" in capsys.readouterr().err


def test_the_legend_says_what_the_band_is(plot):
    figure = plot("lr=1", "--band", "ci95")
    (legend,) = figure.legends
    assert legend.get_title().get_text() == "mean over seeds; band: 95% interval (Student's t)"
    assert [text.get_text() for text in legend.texts] == ["2 runs"]
    outline = figure.axes[0].collections[0].get_paths()[0].vertices
    assert outline.max(0) == pytest.approx([20, 3 + 2 * 12.7062], abs=1e-3)
    assert "one seed" not in figure.get_supxlabel()
    assert "one seed has no interval" in plot("lr=1/a", "--band", "ci95").get_supxlabel()


def test_the_wide_interval_of_the_last_seeds_does_not_set_the_scale(plot):
    for name, rows in enumerate(["0,0,0\n", "0,0,1\n9,1,0\n", "0,0,2\n9,1,6\n"]):
        Path(f"seed{name}.csv").write_text(HEADER + rows)
    low, high = plot("seed*.csv", "--band", "ci95").axes[0].get_ylim()
    assert -2 < low < 1 - 2.48 and 1 + 2.48 < high < 4  # at 9, the interval is 3 +- 38


def test_tables(plot):
    plot("@a|b=lr=1", "c=lr=1/a", "--table", "out/scores.csv")
    assert Path("out/scores.csv").read_text().splitlines()[0].startswith("label,column,seeds,")
    table = read_log("out/scores.csv")
    assert table["label"].tolist() == ["@a|b", "c"]
    assert (table["seeds"].tolist(), table["score"].tolist()) == ([2, 1], [5.5, 2])
    np.testing.assert_allclose(table["high"], [5.5 + 3.5 * 12.7062, np.nan], 1e-5)

    Path("more.csv").write_text("t10/SuccessRate,t2/SuccessRate\n0.5,0\n")
    arguments = "--y SuccessRate --stat median --band minmax --table scores.md"
    plot("a=tasks.csv", "a=more.csv", *arguments.split())
    assert Path("scores.md").read_text().splitlines()[2:] == [
        "| a | Average/SuccessRate | 1 | median | 1 |  |  | none for one seed | 1 |",
        "| a | t2/SuccessRate | 2 | median | 0.5 | 0 | 1 | least to greatest | 0 to 1 |",
        "| a | t10/SuccessRate | 2 | median | 0.75 | 0.5 | 1 | least to greatest | 0 |",
        "| a | SuccessRate over 2 tasks | 2 | median | 0.75 | 0 | 1 | least to greatest | 0 to 1 |",
    ]


def test_decimal(plot):
    assert points(plot("ambiguous.csv", "--decimal", ",").axes[0].lines[0]) == [(1, 1234)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.csv", "No such file or directory: missing.csv"),
        ("a=", "No such file"),
        ("empty.csv", "has no rows"),
        ("nan.csv", "Nothing to draw"),
        ("ambiguous.csv", "--decimal"),
        ("tasks.csv", "Give --y one of: SuccessRate"),
        ("lr=1 --y averagereturns", "Did you mean --y AverageReturn?"),
        ("lr=1 --x Time", "No column 'Time'"),
        ("lr=1 tasks.csv", "tasks.csv has no column"),
        ("vector.csv --y Phase", "row 1 has 'a'"),
        ("lr=1 --table scores.xlsx", "must name a .csv or .md"),
        ("resumed.csv --table resumed.csv", "would overwrite the log"),
        ("lr=1 --smooth 0", "at least 1"),
        ("lr=1 -o resumed.csv", "must name a picture"),
    ],
)
def test_bad_input_gives_one_line(arguments, message, capsys):
    assert main(["plot", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("progress.png").exists()
