"""The manual's code runs and prints what it shows, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import gpuloader
from tests.support.pages import code_of, run
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch):
    code = "\n".join(code_of(page))
    for library in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":
        for folder in ("recordings", "noises"):
            Path(folder).mkdir()
            pytest.importorskip("soundfile").write(f"{folder}/a.wav", [0.1] * 8000, 8000)
    if "Trainer" in code:  # Those change their process for good.
        from tests.frameworks.support import job

        job("-c", f"from tests.support.pages import run; run({str(page)!r})", cwd=tmp_path)
    else:
        run(page)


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
