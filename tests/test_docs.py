"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

import gpuloader
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and page.name != "frameworks.md"], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    """tests/frameworks runs the remaining page, in a process of its own."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(code_of(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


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
