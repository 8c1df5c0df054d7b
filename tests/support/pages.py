"""Running a page of the manual.

A page shows a result as `print(value)  # what is printed`, on one line, or with an `assert`.
"""

import inspect
import re
from pathlib import Path


def blocks_in(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def code_of(page):
    return blocks_in(Path(page).read_text(encoding="utf-8"))


def shown_in(block):
    """What the comments say is printed, by line number."""
    matches = (re.search(r"\bprint\(.*?\)  # (.*)", line) for line in block.splitlines())
    return {number: match[1] for number, match in enumerate(matches, 1) if match}


def run(page):
    """Run the page's blocks in order, and check that each prints what it shows."""

    def record(*values):
        printed[inspect.currentframe().f_back.f_lineno] = " ".join(map(str, values))

    namespace = {"__name__": "__main__", "print": record}
    for number, block in enumerate(code_of(page), 1):
        printed, shown = {}, shown_in(block)
        exec(compile(block, f"{Path(page).name}, block {number}", "exec"), namespace)
        found = {line: printed.get(line) for line in shown}
        assert found == shown, f"block {number} printed {found}"
