import tracemalloc

import numpy as np
import pytest

from trajkit.performance import aggregate

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def seeds(*scores):
    return [{"Iteration": [0], "Score": [score]} for score in scores]


def figures(runs, y="Score", **options):
    result = aggregate(runs, y, **options)
    return [result.center[0], result.low[0], result.high[0]]


@pytest.mark.parametrize(
    ("statistic", "band", "expected"),
    [
        ("mean", "std", [18, 18 - 31.3089, 18 + 31.3089]),
        # The sample deviation is 33.4707, and tables give t = 2.3646 for 7 degrees of freedom.
        ("mean", "ci95", [18, 18 - 27.982, 18 + 27.982]),
        ("median", "minmax", [6, 1, 100]),
        ("iqm", "minmax", [6.5, 1, 100]),  # of 3, 5, 7 and 11
    ],
)
def test_literal_values(statistic, band, expected):
    runs = seeds(15, 1, 100, 2, 3, 5, 7, 11)
    assert figures(runs, statistic=statistic, band=band) == pytest.approx(expected, abs=2e-3)


def test_the_bootstrap_of_a_median_has_its_exact_quantiles():
    """A resampled median of 7 is the least score 1.0% of the time, and the next 9.8%."""
    runs = seeds(10, 20, 30, 40, 50, 60, 70)
    assert figures(runs, statistic="median", band="ci95") == [40, 20, 60]


def test_the_bootstrap_is_seeded_and_agrees_with_a_plain_loop():
    scores = np.random.default_rng(1).normal(size=12)
    found = figures(seeds(*scores), statistic="iqm", band="ci95")
    assert found == figures(seeds(*scores), statistic="iqm", band="ci95")
    rng = np.random.default_rng(2)
    means = [sum(sorted(rng.choice(scores, 12))[3:9]) / 6 for _ in range(4000)]
    assert found[1:] == pytest.approx(np.percentile(means, [2.5, 97.5]), abs=0.06)


@pytest.mark.parametrize("statistic", ["mean", "median", "iqm"])
def test_tasks_are_strata(statistic):
    """No seed differs from another, so there is no doubt, however far apart the tasks are."""
    apart = {"easy": seeds(10, 10, 10, 10), "hard": seeds(0, 0, 0, 0)}
    together = [{"easy/Score": [10], "hard/Score": [0], "Average/Score": [99]}] * 4
    for runs in (apart, together):
        assert figures(runs, statistic=statistic, band="ci95") == [5, 5, 5]


def test_the_mean_s_interval_over_tasks():
    # Each task's mean has the variance 1, so Welch gives 2 degrees of freedom: t = 4.3027.
    apart = {"a": seeds(0, 2), "b": seeds(10, 12)}
    assert figures(apart, band="ci95") == pytest.approx([6, 6 - 3.0424, 6 + 3.0424], abs=1e-3)
    # Here there are two runs, with the means 5 and 7: t = 12.7062.
    together = [{"a/Score": [0], "b/Score": [10]}, {"a/Score": [2], "b/Score": [12]}]
    assert figures(together, band="ci95") == pytest.approx([6, -6.7062, 18.7062], abs=1e-3)


@pytest.mark.parametrize("statistic", ["mean", "iqm"])
def test_seeds_are_interpolated_and_one_has_no_interval(tmp_path, statistic):
    (tmp_path / "progress.csv").write_text("time/steps,Evaluation/Score\n0,0\n20,2\n")
    longer = {"time/steps": [0, 10, 20, 30], "Evaluation/Score": [2, 5, 4, 9]}
    result = aggregate([tmp_path, longer], "Score", x="steps", statistic=statistic, band="ci95")
    assert result.x.tolist() == [0, 10, 20, 30]
    assert result.center.tolist() == [1, 3, 3, 9]
    assert result.n_seeds.tolist() == [2, 2, 2, 1]
    assert np.isnan([result.low, result.high]).tolist() == [[False, False, False, True]] * 2


def test_a_long_curve_has_the_intervals_of_its_points():
    scores = np.random.default_rng(0).normal(size=(6, 500))
    options = {"statistic": "iqm", "band": "ci95"}
    result = aggregate([{"Score": own} for own in scores], "Score", **options)
    for point in (0, 499):
        alone = figures(seeds(*scores[:, point]), **options)
        assert [result.center[point], result.low[point], result.high[point]] == pytest.approx(alone)


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (seeds(1), {"statistic": "max"}, "one of mean, median, iqm"),
        (seeds(1), {"band": "ci"}, "one of std, ci95, minmax"),
        ([], {}, "runs is empty"),
        ("runs/a", {}, "a log for each seed"),
        ({"Score": np.ones(2)}, {}, "a log for each seed"),
        ([1.5], {}, "path or a dict"),
        (seeds(np.nan), {}, "has no values"),
        (seeds("high"), {}, "not a column of numbers"),
        ([*seeds(1), {"Loss": [1]}], {}, "run 1 has no column"),
        ([{"Iteration": [0, 1], "Score": [1]}], {}, "differ in shape"),
        ([{"Score_0": [1], "Score_1": [2]}], {}, "each reward component"),
        ([{"Evaluation/Score": [1], "Train/Score": [2]}], {}, "Several columns"),
    ],
)
def test_bad_input(runs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        aggregate(runs, "Score", **options)


def test_memory_grows_as_the_tasks_do():
    rng = np.random.default_rng(0)

    def peak(n_tasks):
        xs = np.sort(rng.random((n_tasks, 5, 400)))
        runs = {
            str(task): [{"Iteration": x, "Score": 2 * x + seed} for seed, x in enumerate(own)]
            for task, own in enumerate(xs)
        }
        tracemalloc.start()
        try:
            result = aggregate(runs, "Score")
            size = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        x, center = result.x[result.n_seeds == 5], result.center[result.n_seeds == 5]
        assert (x[0], x[-1]) == (xs[..., 0].max(), xs[..., -1].min()) and len(x) > 400
        np.testing.assert_allclose(center, 2 * x + 2)
        return size

    aggregate(seeds(1), "Score")  # which imports scipy
    assert peak(16) < 6 * peak(4)


@pytest.mark.parametrize(
    ("log", "center", "n_seeds"),
    [
        ({"step": [0, 5, 0, 5], "seed": [1, 1, 2, 2]}, [2, 3], [2, 2]),
        ({"Iteration": [0, 0, 5, 5], "Run ID": list("abab")}, [1.5, 3.5], [2, 2]),
        ({"Iteration": [0, 5, 0, 5], "Seed": [1, np.nan, 2, np.nan]}, [2, 3], [2, 2]),
        ({"step": [9, 9, 9, 9], "seed": [1, 2, 3, 4]}, [2.5], [4]),
        ({"step": [0, 1, 2, 3], "seed": [7, 7, 4, 9]}, [1, 2, 3, 4], [1] * 4),
        ({"step": [0, 0, 0, 5]}, [2, 4], [1, 1]),  # a row for each episode
        ({"steps": [9, 9, 9, 9]}, [1, 2, 3, 4], [1] * 4),  # no counter
    ],
)
def test_one_log_may_hold_several_seeds_or_episodes(log, center, n_seeds):
    result = aggregate(
        [{**log, "Score": [1, 2, 3, 4]}], "Score", x="step" if "step" in log else None
    )
    assert (result.center.tolist(), result.n_seeds.tolist()) == (center, n_seeds)


@pytest.mark.parametrize("steps", [[0, 5, 0, 5], [1, 5, 0, 4]])
def test_one_task_s_rows_do_not_replace_another_s(steps):
    log = {"step": steps, "task": list("aabb"), "Score": [1, 2, 3, 4]}
    with pytest.raises(ValueError, match="several values of 'task', such as 'a' and 'b'"):
        aggregate([log], "Score", x="step")


def test_half_a_last_row_does_not_change_the_axis():
    log = {"Iteration": [0, 1, 2], "TotalEnvSteps": [10, 20, np.nan], "Score": [1, 2, 3]}
    assert aggregate([log], "Score").x.tolist() == [10, 20]
