"""What a page holds of one episode."""

import base64

import numpy as np
import pytest

import trajkit
from tests.text.parts import ByteChat, play
from tests.view.pages import Read, filmed, make_batch, pixels
from trajkit._view.episode import describe

FINAL = {"value": np.array([16.0])}


def detail_of(episode, room=1_000_000, decode=None):
    return describe(episode, room, 0.5, decode)


def lines_of(detail, name):
    """For each label, `[values]`, or if thinned `[values, lows, highs]`."""
    lines = {}
    for chart in (each for each in detail.charts if each.name == name):
        data = np.frombuffer(base64.b64decode(chart.data), "<f8" if chart.is_double else "<f4")
        parts = data.reshape(-1, len(chart.labels), len(detail.steps)).swapaxes(0, 1)
        lines |= dict(zip(chart.labels, parts.tolist()))
    return lines


def test_every_small_column_is_drawn_exactly():
    infos = {"count": np.array([2**24 + 1, 0]), "wide": np.arange(18).reshape(2, 9)}
    episode = make_batch(rewards=[[0.1, 2]], env_infos={**infos, "large": np.zeros((2, 65))})
    detail = detail_of(episode)
    assert lines_of(detail, "rewards") == {"": [[0.1, 2]]}
    assert lines_of(detail, "actions") == {"": [episode.actions.tolist()]}
    assert lines_of(detail, "observations")["[1]"] == [episode.observations[:, 1].tolist()]
    assert lines_of(detail, "env_infos['count']") == {"": [[2**24 + 1, 0]]}
    assert lines_of(detail, "env_infos['wide']") == {f"[{k}]": [[k, 9 + k]] for k in range(9)}
    assert [len(chart.labels) for chart in detail.charts[-2:]] == [5, 4]
    assert detail.notes == ["Too large or too many to draw: env_infos['large'] [65]."]


def test_an_absent_info_is_a_gap_and_not_a_zero():
    given = np.array([True, False])
    infos = {"lives": np.array([3, 0]), "_lives": given, "say": np.array(["", ""]), "_say": given}
    detail = detail_of(make_batch([2], env_infos=infos))
    np.testing.assert_equal(lines_of(detail, "env_infos['lives']"), {"": [[3, np.nan]]})
    assert detail.charts[-1].has_gaps and detail.texts == {"env_infos['say']": ["", "(absent)"]}


@pytest.mark.parametrize(
    ("ending", "final", "expected"),
    [
        ("terminal", FINAL, {"real return": [[2, 2]]}),
        ("timeout", FINAL, {"return, bootstrapped": [[6, 10]]}),
        ("timeout", {}, {"return, bootstrapped": [[4, 6]]}),
        ("fragment", FINAL, {"return, bootstrapped": [[6, 10]]}),
    ],
)
def test_the_value_is_drawn_against_the_return(ending, final, expected):
    infos = {"agent_infos": {"value": np.array([7.0, 8.0])}, "last_agent_infos": final}
    detail = detail_of(make_batch(None, ending, rewards=[[1, 2]], provenance=True, **infos))
    alone = {} if ending == "terminal" else {"rewards alone": [[2, 2]]}
    assert lines_of(detail, "value against return") == {"value": [[7, 8]], **expected, **alone}
    assert ("the final one was not recorded" in detail.notes[0]) == (not final)


def test_findings_are_at_their_steps_of_the_episode():
    observations = np.array([[0, 0], [np.nan, 0], [np.nan, 0]], np.float32)
    fields = {"observations": observations, "last_observations": np.float32([[0, 5]])}
    assert detail_of(make_batch([3], start_steps=10, provenance=True, **fields)).findings == [
        ("observations", 1, "observations is NaN at step 11 and 1 later steps"),
        ("observations", 3, "last_observations is out of bounds at step 13"),
    ]


def test_thinning_keeps_the_ends_the_spikes_and_the_findings():
    rewards, info = np.zeros(5000), np.zeros(5000)
    rewards[1234], info[4321] = -99, np.nan
    detail = detail_of(make_batch([5000], rewards=rewards, env_infos={"x": info}), 50_000)
    assert {0, 4321, 4999} < set(detail.steps) and 1234 not in detail.steps
    _, lows, _ = lines_of(detail, "rewards")[""]
    assert lows[np.searchsorted(detail.steps, 1234) - 1] == -99
    assert f"Thinned to {len(detail.steps)} of 5,000 steps" in detail.notes[0]


@pytest.mark.parametrize("is_known", [True, False])
def test_cameras_end_with_the_final_observation_if_it_is_known(is_known):
    episode = filmed(3)
    if not is_known:
        zeros = {name: 0 * each for name, each in episode.last_observations.items()}
        episode = episode.replace(last_observations=zeros, last_observation_known=[False])
    top, wrist = ([pixels(url).max() for url in each.images] for each in detail_of(episode).cameras)
    assert top == [40, 41, 42, 43][: 3 + is_known] and wrist == [200, 199, 198, 197][: 3 + is_known]


def test_a_transcript_has_the_texts_or_the_decoded_tokens():
    episode = max(play(), key=lambda each: each.n_steps)
    cut = (episode.agent_infos["finish_reason"] == "length").tolist()
    detail = detail_of(episode)
    turns = [(turn.context, turn.reply, turn.was_cut) for turn in detail.turns]
    assert turns == list(zip(episode.observations, episode.actions, cut)) and any(cut)
    assert detail.last_words == episode.last_observations[0]
    first = detail_of(episode, decode=str).turns[0]
    assert first.context == str(ByteChat().encode(episode.observations[0], None))
    assert first.reply == str(episode.agent_infos["tokens"][0].tolist())


def test_a_long_text_keeps_its_ends_and_says_what_is_left_out():
    infos = {"say": np.array(["start" + "x" * 100_000 + "end", "short"], object)}
    (long, short), *_ = detail_of(make_batch([2], env_infos=infos), 20_000).texts.values()
    assert long.startswith("start") and long.endswith("end") and len(long) < 20_000
    assert "characters left out" in long and short == "short"


def test_the_template_is_filled_in(tmp_path):
    read = Read(trajkit.view(filmed(), tmp_path / "page.html"))
    assert read.table["return"] == [100]
    assert [len(frames) for frames in read.frames(0).values()] == [6, 6]
