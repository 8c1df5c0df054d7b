"""The manual's code runs and prints what it shows, and its links lead somewhere.

A page shows a result as `print(value)  # what is printed`, on one line, or with an `assert`.
"""

import inspect
import re
from pathlib import Path

import pytest

import gpuloader
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def shown_in(block):
    """What the comments say is printed, by line number."""
    matches = (re.search(r"\bprint\(.*?\)  # (.*)", line) for line in block.splitlines())
    return {number: match[1] for number, match in enumerate(matches, 1) if match}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and page.name != "frameworks.md"], ids=lambda page: page.name
)
def test_the_code_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch):
    """tests/frameworks runs the remaining page, in a process of its own."""

    def record(*values):
        printed[inspect.currentframe().f_back.f_lineno] = " ".join(map(str, values))

    for library in re.findall(r"^(?:import|from) (\w+)", "\n".join(code_of(page)), re.MULTILINE):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":
        for folder in ("recordings", "noises"):
            Path(folder).mkdir()
            pytest.importorskip("soundfile").write(f"{folder}/a.wav", [0.1] * 8000, 8000)
    namespace = {"__name__": "__main__", "print": record}
    for number, block in enumerate(code_of(page), 1):
        printed, shown = {}, shown_in(block)
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
        assert {line: printed.get(line) for line in shown} == shown, f"block {number}"


def test_the_page_that_runs_elsewhere_shows_results_only_with_assert():
    assert not any(map(shown_in, code_of(ROOT / "docs" / "frameworks.md")))


@pages
def test_the_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page_and_the_reference_every_name():
    readme, reference = (path.read_text(encoding="utf-8") for path in (PAGES[0], ROOT / "docs" / "reference.md"))
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [name for name in gpuloader.__all__ if f"gpuloader.{name}" not in reference] == []
