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
import multiprocessing, os, signal, sys, time, torch, gpuloader
from gpuloader._tools.cli import main, options

class Stalling:
    '''One worker stalls, and the others are left with answers that are too large for a slot or a pipe.'''

    sample_rate, skipped, _audio, _sequences = None, (), (), []

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == 10:
            print("stalled", flush=True)
            time.sleep(600)
        return {"x": torch.zeros(3 << 20)}

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options.open_path = lambda *arguments, **keywords: Stalling()
    if sys.argv[2:]:
        sys.exit(main([*sys.argv[2:], "--workers", "4"]))
    gpuloader.GPUDataset(Stalling(), num_workers=4, allow_random=True)
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def family_of(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(each for child in children for each in family_of(child))]


@pytest.mark.parametrize(
    ("command", "send", "number"),
    [
        (["fork"], os.kill, signal.SIGKILL),
        (["forkserver"], os.kill, signal.SIGKILL),
        (["fork"], os.killpg, signal.SIGINT),
        (["fork"], os.kill, signal.SIGINT),
        (["fork", "pack", "in", "out"], os.killpg, signal.SIGINT),
        (["fork", "inspect", "in"], os.kill, signal.SIGTERM),
    ],
    ids=["killed", "fork server", "terminal", "notebook", "pack", "inspect"],
)
def test_the_workers_end(command, send, number, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(processes.ROOT)}
    (script := tmp_path / "reading.py").write_text(READING)
    with subprocess.Popen(
        [sys.executable, "-B", script, *command],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as parent:
        try:
            assert parent.stdout.readline() == b"stalled\n"
            family = family_of(parent.pid)
            assert len(family) >= 5
            send(parent.pid, number)
            deadline = time.monotonic() + 15  # Waiting out torch's timeout for each worker would take 20 s.
            while any(map(is_alive, family)) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not any(map(is_alive, family))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert list(tmp_path.iterdir()) == [script]
