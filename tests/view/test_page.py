"""The table, the choice of episodes and the file, for batches and trajkit's own files."""

import html
import tracemalloc

import numpy as np
import pytest

import trajkit
from tests.view.pages import MARKUP, Read, loud_batch, make_batch
from trajkit import TrajectoryBatch
from trajkit._view import page, sources
from trajkit.cli import main
from trajkit.io import Dataset, save
from trajkit.policies import RandomPolicy
from trajkit.testing import AWKWARD_CASES, make_awkward_batch, make_fragments

RETURNS = [5, 11, 0, 7, 3, 9, 1, 12, 6, 2, 10, 4, 8]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def view(source, **options):
    return Read(trajkit.view(source, "page.html", **options))


def ranked():
    return make_batch(rewards=[[each] for each in RETURNS])


def labelled():
    return make_batch(
        endings=["terminal", "timeout", "terminal"],
        rewards=[[1, 2], [-4], [0.25, 0.25, 0]],
        tasks=["push", "", "push"],
        env_infos={"success": np.array([0, 1, 0, 0, 0, 0], bool)},
        episode_infos={"group": np.array([7, 7, 8])},
        provenance={"policy_version": [2, 3, 5]},
    )


def dataset_of(batches):
    dataset = Dataset("run.traj", "a")
    for batch in batches:
        dataset.append(batch)
    return dataset


def saved(content):
    save(content, "run.traj")
    return "run.traj"


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "as_source",
    [lambda batch: batch, list, saved, dataset_of, lambda batch: dataset_of(batch).episodes()],
)
def test_the_table_has_each_episodes_figures(as_source, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(sources, "_MOST_BYTES_CHECKED", 0)
    read = view(as_source(labelled()))
    assert read.table == {
        "episode": [0, 1, 2],
        "shown": ["best", "worst", "median"],
        "return": [3, -4, 0.5],
        "length": [2, 1, 3],
        "ending": ["terminal", "timeout", "terminal"],
        "success": ["yes", "no", "no"],
        "task": ["push", "", "push"],
        "group": [7, 7, 8],
        "policy version": [2, 3, 5],
    }
    assert ("only the episodes shown in full were checked" in read.header) == is_large


def test_the_worst_median_and_best_are_shown_and_the_rest_is_counted():
    read = view(ranked())
    assert {RETURNS[number]: why for number, why in read.shown().items()} == (
        dict.fromkeys([0, 1, 2], "worst")
        | dict.fromkeys([5, 6, 7], "median")
        | dict.fromkeys([10, 11, 12], "best")
    )
    assert read.episodes.keys() == read.shown().keys()
    assert "Only in the table, in grey: 4." in read.header


@pytest.mark.parametrize(("rare", "label", "others"), [(0, "worst", "best"), (2, "best", "worst")])
def test_a_tie_with_the_best_is_not_called_worst(rare, label, others):
    shown = view(make_batch(rewards=[[rare]] + [[1]] * 11)).shown()
    assert shown.pop(0) == label and set(shown.values()) == {"median", others}


def test_a_saved_transcript():
    batch = loud_batch()
    replies = view(saved(batch)).episodes[1].select(".sampled p")
    assert [each.string for each in replies] == batch[1].actions.tolist()


def test_an_episode_with_a_bad_value_is_shown_too():
    observations = np.zeros((13, 2), np.float32)
    observations[4, 1] = np.nan
    read = view(ranked().replace(observations=observations))
    assert read.shown()[4] == "bad value"
    assert read.table["bad values"] == [None] * 4 + [1] + [None] * 8


def test_episodes_are_chosen_by_number():
    assert view(ranked(), episodes=np.array([3, -1])).shown() == {3: "chosen", 12: "chosen"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"episodes": [13]}, ValueError, "no episode 13. The last is 12"),
        ({"episodes": 3}, TypeError, "must be a list of numbers"),
        ({"episodes": [True, False]}, TypeError, "must be numbers"),
        ({"episodes": range(10**15)}, ValueError, "at most 200"),
        ({"discount": 2}, ValueError, "discount"),
        ({"source": []}, ValueError, "no episodes"),
        ({"source": {"rewards": np.zeros(3)}}, TypeError, "but got a ndarray"),
    ],
)
def test_bad_arguments_write_nothing(options, error, message, folder):
    with pytest.raises(error, match=message):
        view(**{"source": ranked(), **options})
    assert not list(folder.iterdir())


def test_a_collector_is_refused_since_it_has_no_end():
    collector = trajkit.Collector("CartPole-v1", RandomPolicy("CartPole-v1"), steps=8, seed=0)
    with collector, pytest.raises(TypeError, match=r"collector\.collect"):
        view(collector)


@pytest.mark.parametrize(
    "as_source", [list, dataset_of, lambda batches: TrajectoryBatch.concatenate(*batches)]
)
def test_fragments_are_joined_into_whole_episodes(as_source):
    whole = make_batch(rewards=[[1] * 7, [10] * 2, [100] * 6, [1000]])
    batches = list(make_fragments(whole, ticks=3))
    joined = TrajectoryBatch.concatenate(*batches).join_fragments()
    read = view(as_source(batches))
    assert read.table["return"] == joined.returns.tolist()
    assert sorted(read.table["return"]) == [7, 20, 600, 1000]
    stops = [int(read.episodes[row].input["max"]) + 1 for row in range(4)]
    assert stops == read.table["length"] == joined.lengths.tolist()


def test_a_fragment_is_never_taken_for_its_episode():
    _, second, *_ = make_fragments(make_batch(rewards=[[1] * 5, [10] * 9]), ticks=3)
    table = view(second).table
    assert table["return"] == [5, None] and table["length"] == [5, None]
    assert table["lacks"] == ["start", "both ends"] and table["reward here"] == [None, 30]


def test_agents_are_ranked_apart():
    read = view({"cat": make_batch(rewards=[[1], [2]]), 7: make_batch(rewards=[[-10], [-20]])})
    assert read.table["agent"] == ["cat", "cat", "7", "7"]
    assert read.table["shown"] == ["worst", "best", "best", "worst"]
    assert read.episodes[3].h2.string == "Episode 1 of 7"


def test_vector_returns_have_a_column_each():
    table = view(make_batch([2], rewards=np.array([[1.0, 10], [2, 20]]))).table
    assert [table[name] for name in ("return", "return[0]", "return[1]")] == [[33], [3], [30]]


@pytest.mark.parametrize("case", AWKWARD_CASES)
def test_awkward_batches(case):
    batch = make_awkward_batch(case)
    assert len(view(batch).episodes) == len(batch.join_fragments())


@pytest.mark.parametrize("field", ["env_infos", "episode_infos"])
@pytest.mark.parametrize(
    "column",
    [np.ones((2, 3)), np.array(["a", ""]), np.array([None, {}]), {"a": np.full(2, np.nan)}],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_infos_that_only_share_a_name_with_a_figure_stop_nothing(field, column, capsys):
    keys = "success", "task_id", "task_name", "group", "game_id", "score", "episode"
    batch = make_batch(rewards=[[1], [2]], **{field: dict.fromkeys(keys, column)})
    assert view(batch).table["return"] == [1, 2]
    assert main(["inspect", saved(batch)]) < 2 and "mean 1.5" in capsys.readouterr().out


def test_markup_is_only_text():
    read = view({MARKUP: loud_batch()})
    assert read.table["task"] == [MARKUP] * 2
    assert not read.soup("img") and not read.soup.find(id="loud")
    assert len(read.soup("script")) == len(read.episodes) + 2
    assert read.episodes[0].select_one(".context p").string == MARKUP


def test_a_notebook_gets_the_page_in_a_sandbox(folder):
    result = trajkit.view(loud_batch(), "page.html")
    tag, _, content = result._repr_html_().partition(' srcdoc="')
    assert 'sandbox="allow-scripts"' in tag
    assert html.unescape(content.partition('"')[0]) == (folder / result.path).read_text("utf-8")


def test_only_an_earlier_page_is_replaced(folder):
    before = (folder / saved(ranked())).read_bytes()
    (folder / "link.html").symlink_to("run.traj")
    for path in ("run.traj", "link.html"):
        with pytest.raises(FileExistsError, match="Give another name"):
            trajkit.view("run.traj", path)
    (folder / "run.traj").rename("run.html")  # which is also the command's default output
    assert main(["view", "run.html"]) == 2
    assert (folder / "run.html").read_bytes() == before
    view(ranked())
    assert len(view(labelled()).episodes) == 3


def test_the_command(capsys):
    assert main(["view", saved(ranked()), "--worst", "2", "--best", "1", "--episodes", "3:5"]) == 0
    assert capsys.readouterr().out == "Wrote run.html\n"
    assert Read("run.html").shown() == {2: "worst", 6: "worst", 7: "best", 3: "chosen", 4: "chosen"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--worst", "-1"], "--worst"),
        (["--episodes", f"0:{10**15}"], "at most 200"),
        (["--cameras", "top"], "--cameras does not apply"),
        (["--layout", "lerobot"], "--layout does not apply"),
    ],
)
def test_the_command_refuses_in_one_line(options, message, capsys):
    assert main(["view", saved(ranked()), *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_thinned_table_keeps_the_shown_episodes(monkeypatch):
    monkeypatch.setattr(page, "_TABLE_BYTES", 3000)
    read = view(make_batch([1] * 500, rewards=np.arange(500.0)), episodes=[123])
    assert read.shown() == {123: "chosen"} and read.table["return"] == read.table["episode"]
    assert f"thinned to {len(read.table['episode'])} rows" in read.header


@pytest.mark.slow
def test_100_000_episodes_give_a_small_page_and_are_not_loaded_whole(folder):
    batch = make_batch([2] * 2000, env_infos={"large": np.zeros((4000, 200))})
    dataset = dataset_of([batch] * 50)
    view(batch)  # for the imports
    tracemalloc.start()
    try:
        trajkit.view(dataset, "page.html")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (folder / "run.traj").stat().st_size / 3
    assert (folder / "page.html").stat().st_size < 20e6
    assert Read("page.html").table["episode"] == list(range(100_000))


@pytest.mark.slow
def test_long_episodes_of_noise_and_long_texts_stay_under_20_mb(folder):
    rng = np.random.default_rng(0)
    infos = {
        "camera": rng.integers(0, 256, (9000, 64, 64, 3), np.uint8),
        "text": np.array([MARKUP * 100] * 9000, object),
        **{f"state {index}": rng.normal(size=(9000, 64)) for index in range(3)},
    }
    read = view(make_batch([1000] * 9, env_infos=infos))
    assert len(read.episodes) == 9 and (folder / "page.html").stat().st_size < 20e6
