from pathlib import Path

import numpy as np
import pytest

from gpuloader._tools.bench import compare
from gpuloader._tools.cli import main


@pytest.fixture(autouse=True)
def _mels(tmp_path, monkeypatch):
    """The current folder holds mels/0.npy to mels/7.npy, `[T, 4]` with T from 10 to 17."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compare, "ROUNDS", 1)
    Path("mels").mkdir()
    for n in range(8):
        np.save(f"mels/{n}.npy", np.full((10 + n, 4), n, np.float32))


@pytest.fixture
def run(capsys):
    """Runs a command, checks its status, and returns all that it printed."""

    def run(*arguments, status=0):
        try:
            found = main([str(each) for each in arguments])
        except SystemExit as stop:
            found = stop.code
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run
