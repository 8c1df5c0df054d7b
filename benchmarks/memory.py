"""Peak memory, as Linux counts it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path


def _status(key: str) -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key))
    return int(line.split()[1]) * 1024


@contextlib.contextmanager
def peak_growth() -> Iterator[Callable[[], int]]:
    """Gives a function that tells how far this process's resident bytes have peaked above where they were."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status("VmRSS")
    yield lambda: _status("VmHWM") - before
