"""The code in the README and the manual runs, and their links lead somewhere.

A page's ```python blocks run top to bottom, in one namespace and an empty directory. A block
fenced as ```python notest is only compiled.
"""

import re
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# A page is skipped from the point where it needs one of these, if it is not installed.
OPTIONAL = {"ale_py", "hypothesis", "minari", "mujoco", "pettingzoo", "pygame", "ray", "torch"}

FENCE = re.compile(r"^( *)(`{3,})([^`\n]*)\n(.*?)^ *\2 *$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(<?([^)\s>]+)[^)]*\)|^\[[^\]]+\]: +(\S+)|\b(?:src|href)=\"([^\"]+)", re.M)


def run_page(page):
    """Tracebacks show the page's own name and lines."""
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}  # as in a script, so workers get its classes by value
    for fence in FENCE.finditer(text):
        indent, _, label, body = fence.groups()
        language, *options = label.split() or [""]
        if language not in ("python", "py"):
            continue
        assert options in ([], ["notest"]), f"{page.name} has the unknown fence {label!r}"
        padding = "\n" * text.count("\n", 0, fence.start(4))
        code = compile(padding + re.sub(f"(?m)^{indent}", "", body), str(page), "exec")
        if not options:
            exec(code, namespace)


def missing_package(error):
    """The optional package whose absence caused this error, or None."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL:
            return error.name
        error = error.__cause__
    return None


def prose_of(page):
    """The page with blank lines for its code blocks."""
    return FENCE.sub(lambda fence: "\n" * fence[0].count("\n"), page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"(?m)^#+ +(.*?) *$", prose_of(page))
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    repeats = [slugs[:index].count(slug) for index, slug in enumerate(slugs)]
    return {f"{slug}-{count}" if count else slug for slug, count in zip(slugs, repeats)}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    broken = []
    for link in LINK.finditer(prose):
        target = link[link.lastindex]
        if re.match(r"[a-z]+:", target):
            continue
        name, _, anchor = unquote(target).partition("#")
        path = page.parent / name if name else page
        has_anchor = anchor and path.suffix == ".md"
        if not path.exists() or (has_anchor and anchor not in anchors_of(path)):
            line = prose.count("\n", 0, link.start()) + 1
            broken.append(f"{page.name}:{line}: {target}")
    return broken


@each_page
def test_code_runs(page, tmp_path, monkeypatch, performance_log):
    """`performance_log` lends the page a new dowel logger, and puts the old one back."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    try:
        run_page(page)
    except Exception as error:
        if package := missing_package(error):
            pytest.skip(f"The rest of {page.name} needs {package}")
        raise


@each_page
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_failure_names_the_line_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    lines = ["```python", "x = 1", "```", "```python notest", "x = 2", "```", "```sh", "x=3", "```"]
    page.write_text("\n".join([*lines, "- Then:", "  ```python", "  raise KeyError(x)", "  ```"]))
    with pytest.raises(KeyError, match="1") as caught:
        run_page(page)
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page, 12)


def test_only_a_missing_extra_excuses_a_page(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    for name, excuse in [("ray", "ray"), ("trajkit.nothing", None)]:
        with pytest.raises(ModuleNotFoundError) as caught:
            __import__(name)
        assert missing_package(caught.value) == excuse


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# 1. A `title`\n[a](#1-a-title) [b](page.md#1-a-title) [c](https://x.org) `d[0](e)`\n"
        "```python\n# no\nf[0](g)\n```\n[h](#no) ![i](gone.svg)\n"
    )
    assert broken_links(page) == ["page.md:7: #no", "page.md:7: gone.svg"]
