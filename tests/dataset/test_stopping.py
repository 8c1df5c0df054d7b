"""Reading workers end when their parent is interrupted or killed, even in the middle of a task."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

READING = """
import os, signal, sys, time, torch, gpuloader, gpuloader.sources
from gpuloader._tools.cli import main

class Stalling:
    '''One worker stalls, and the others are left with answers that are too large for a slot or a pipe.'''

    sample_rate = None

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == 10:
            print("stalled", flush=True)
            time.sleep(600)
        return {"x": torch.zeros(3 << 20)}

signal.signal(signal.SIGINT, signal.default_int_handler)
gpuloader.sources.read = lambda path: Stalling()
if sys.argv[1:]:
    sys.exit(main([*sys.argv[1:], "--workers", "4"]))
gpuloader.GPUDataset(Stalling(), num_workers=4, allow_random=True)
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("command", "send", "number"),
    [
        ([], os.kill, signal.SIGKILL),
        ([], os.killpg, signal.SIGINT),
        ([], os.kill, signal.SIGINT),
        (["pack", "in", "out"], os.killpg, signal.SIGINT),
        (["inspect", "in"], os.kill, signal.SIGTERM),
    ],
    ids=["killed", "terminal", "notebook", "pack", "inspect"],
)
def test_the_workers_end(command, send, number, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(processes.ROOT)}
    with subprocess.Popen(
        [sys.executable, "-c", READING, *command],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as parent:
        try:
            assert parent.stdout.readline() == b"stalled\n"
            family = [parent.pid, *Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()]
            assert len(family) >= 5
            send(parent.pid, number)
            deadline = time.monotonic() + 15  # Waiting out torch's timeout for each worker would take 20 s.
            while any(map(is_alive, family)) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not any(map(is_alive, family))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert not list(tmp_path.iterdir())
