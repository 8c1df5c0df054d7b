"""The C kernel's threads, and doing without it."""

import sys

import pytest
import torch

from gpuloader._kernels import executors, host
from tests.support import corpora, oracle, processes


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel is threaded on Linux only")
def test_it_follows_torchs_thread_count_and_is_serial_when_small_or_forked():
    done = processes.script(
        """
        import os, torch
        from gpuloader import GPUDataset
        from gpuloader._kernels import host

        real = host.extension.gather
        host.extension.gather = lambda *args: print(real(*args), flush=True)
        data = GPUDataset([torch.ones(10), torch.ones(1 << 20)], device="cpu")
        for threads in (1, 3):
            torch.set_num_threads(threads)
            data.batch([1])
        data.batch([0])
        if os.fork() == 0:
            print(data.batch([0, 1]).numpy().sum(dtype="i8"), flush=True)
            os._exit(0)
        os.wait()
        """,
        timeout=60,
    )
    assert done.stdout.split() == ["1", "3", "1", "1", str(10 + (1 << 20))]


def test_torch_operations_serve_where_it_was_not_built(monkeypatch):
    monkeypatch.setattr(host, "BUILT", False)
    monkeypatch.setattr(executors, "_chosen", {})
    assert executors.executor_for(torch.device("cpu")).name == "torch"
    oracle.assert_same(corpora.resident().batch(range(10)), corpora.collated(corpora.utterances()))
