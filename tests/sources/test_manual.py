import re

from tests.support import processes


def test_the_examples_run_in_order_in_an_empty_folder(tmp_path):
    page = (processes.ROOT / "docs" / "reading-files.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    printed = processes.script(code, cwd=tmp_path, env={"PYTHONPATH": str(processes.ROOT)}).stdout.splitlines()
    assert printed == re.findall(r"print\(.*  # (.*)", code) != []
