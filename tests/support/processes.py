"""Running code in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
REAL_DATA = Path(os.environ.get("GPULOADER_TEST_DATA", ROOT.parent / "shared" / "data"))
"""Public corpora, which are not part of the repository. The tests that use them are skipped without them."""


def run(*arguments, env=None, timeout=600, cwd=ROOT):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def succeed(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, f"{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done


def script(code, **options):
    return succeed("-c", textwrap.dedent(code), **options)
