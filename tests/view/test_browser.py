"""The page in a real Chromium. Each test fails on a console error, a dialog or a request."""

import shutil

import numpy as np
import pytest

import trajkit
from tests.view.pages import MARKUP, filmed, loud_batch, make_batch, pixels

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    path, complaints, requests = tmp_path / "page.html", [], []
    tab = browser.new_page(offline=True)
    for event in ("console", "pageerror"):
        tab.on(event, lambda what: complaints.append(str(what)))
    tab.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    tab.on("request", lambda request: requests.append(request.url))

    def show(source, *, in_notebook=False, **options):
        page = trajkit.view(source, path, **options)
        if in_notebook:
            path.write_text(f'<meta charset="utf-8">{page._repr_html_()}', "utf-8")
        tab.goto(path.as_uri())
        return tab

    yield show
    tab.close()
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def sort_by(tab, name):
    """Gives the episodes in their new order."""
    tab.locator("th").get_by_text(name, exact=True).click()
    return list(map(int, texts(tab, "td:first-child")))


def test_the_table_sorts_by_numbers_and_text_with_blanks_last(show):
    endings = ["terminal", "fragment", "timeout", "terminal"]
    rewards, tasks = [[10], [0], [9], [-2]], ["b", "d", "a", "c"]
    tab = show(make_batch(None, endings, rewards=rewards, tasks=tasks, provenance=True))
    assert sort_by(tab, "return") == [3, 2, 0, 1]
    assert sort_by(tab, "return") == [0, 2, 3, 1]
    assert sort_by(tab, "task") == [2, 0, 3, 1]


def test_a_long_table_has_pages_and_a_shown_row_opens(show):
    tab = show(make_batch([1] * 250, rewards=np.arange(250.0)))
    assert texts(tab, "h2") == ["Episode 0"]
    sort_by(tab, "return")
    assert sort_by(tab, "return") == list(range(249, 149, -1))
    for row in 1, 50:  # the second is only in the table
        tab.locator("tbody tr").nth(row).click()
        assert texts(tab, "h2") == ["Episode 248"]
    assert texts(tab, ".chart output")[0] == "248"
    tab.click("#next")
    tab.click("#next")
    assert texts(tab, "td:first-child")[-1] == "0" and tab.is_disabled("#next")


def test_a_collapse_shows_in_the_mean_of_many_episodes(show):
    tab = show(make_batch([1] * 1000, rewards=np.repeat([4.0, 0.0], 500)))
    heights = [point.split()[1] for point in tab.get_attribute(".mean", "d").split("L")]
    assert list(map(float, heights)) == [0] * 50 + [100] * 50


def test_frames_and_curves_follow_the_slider_the_keys_and_play(show):
    tab = show(filmed())

    def state():
        levels = [pixels(each.get_attribute("src")).max() for each in tab.locator("img").all()]
        cursor = tab.locator(".cursor").first.get_attribute("d")
        return tab.text_content("#step"), levels, texts(tab, ".chart output")[0], cursor

    assert state() == ("step 0", [40, 200], "0", "M0.0 0v100")
    tab.fill("#slider", "3")
    assert state() == ("step 3", [43, 197], "30", "M750.0 0v100")
    tab.press("#slider", "ArrowLeft")
    assert state() == ("step 2", [42, 198], "20", "M500.0 0v100")
    tab.locator(".chart svg").first.click(position={"x": 1, "y": 9})
    tab.keyboard.press("ArrowRight")
    assert state() == ("step 1", [41, 199], "10", "M250.0 0v100")
    tab.click("#play")
    tab.get_by_text("final observation").first.wait_for()
    tab.get_by_role("button", name="Play").wait_for()
    assert state()[:2] == ("final observation", [45, 195])
    assert (
        tab.locator("img").first.evaluate("img => img.decode().then(() => img.naturalWidth)") == 8
    )


def test_a_transcript_with_markup_is_only_text(show):
    batch = loud_batch()
    tab = show({MARKUP: batch})
    assert texts(tab, ".context p") == [MARKUP, "(empty)", MARKUP]
    assert texts(tab, ".sampled p") == batch[0].actions.tolist()
    assert MARKUP in texts(tab, "td") and MARKUP in texts(tab, ".texts dd")
    assert tab.locator("img, #loud").count() == 0
    tab.keyboard.press("ArrowRight")
    assert texts(tab, ".current .context p") == ["(empty)"]
    colour = "element => getComputedStyle(element).backgroundColor"
    assert len({tab.locator(kind).first.evaluate(colour) for kind in (".context", ".sampled")}) == 2


def test_bad_values_are_marked_and_one_step_is_a_dot(show):
    observations = np.float32([[0, 0], [0, 0], [np.nan, 0], [0, np.inf], [0, 0], [0, 0]])
    infos = {"value": np.full(6, np.nan)}
    tab = show(make_batch(rewards=[[0] * 5, [1]], observations=observations, agent_infos=infos))
    chart = tab.locator(".chart", has_text="observations")
    assert chart.locator(".mark").get_attribute("d") == "M500.0 0v100M750.0 0v100"
    tab.get_by_role("button", name="observations is NaN at step 2").click()
    assert tab.text_content("#step") == "step 2" and texts(chart, "output") == ["NaN", "0"]
    tab.locator("nav button").last.click()
    assert tab.locator(".dots").first.get_attribute("d") == "M500.0 50.0h0"


def test_a_narrow_dark_window(show):
    tab = show({MARKUP: loud_batch(), "eye": filmed()})
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.emulate_media(color_scheme="dark")
    for button in tab.locator("nav button").all():
        button.click()
        assert tab.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")
    colour = tab.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    assert max(map(int, colour.strip("rgb()").split(","))) < 50


def test_in_a_notebook(show):
    frame = show(filmed(), in_notebook=True).frame_locator("iframe")
    frame.locator("#slider").fill("2")
    assert frame.locator("#step").text_content() == "step 2"
