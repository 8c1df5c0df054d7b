"""A crash fails the benchmark. Only a limit of a peer or of the machine is a note."""

import json
import os
import signal
from types import SimpleNamespace

import pytest
import torch

from gpuloader._tools.bench import compare, contenders
from gpuloader._tools.cli import main
from tests.support import processes

BENCH = ["bench", "--workload", "tokens", "--samples", "6", "--batch-size", "2", "--device", "cpu", "--json"]


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr(compare, "ROUNDS", 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the workers inherit their fault")
@pytest.mark.parametrize(
    ("fault", "after_rounds_begin"), [(signal.SIGSEGV, False), (signal.SIGBUS, False), (signal.SIGSEGV, True)]
)
def test_a_crashed_worker_fails_the_benchmark(fault, after_rounds_begin):
    """In a process of its own, since torch reports a dead worker from a signal handler, at any later time."""
    done = processes.script(
        f"""
        import multiprocessing, os, resource, torch
        from gpuloader._tools.bench import compare, contenders, measures, workloads
        from gpuloader._tools.cli import main

        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
        multiprocessing.set_start_method("fork")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        armed = multiprocessing.RawValue("b", {not after_rounds_begin})
        plain_copy, rate = contenders.plain_copy, measures.rate

        def sample(corpus, index):
            if armed.value and torch.utils.data.get_worker_info():
                os.kill(os.getpid(), {int(fault)})
            return corpus.samples[index]

        def arm(*arguments):
            armed.value = True
            return plain_copy(*arguments)

        def with_workers_best(batches, device):
            return len(multiprocessing.active_children()) + 0 * rate(batches, device)

        workloads.InMemory.__getitem__, contenders.plain_copy, measures.rate = sample, arm, with_workers_best
        print(main({BENCH}))
        """
    )
    assert done.stdout.splitlines()[-1] == "1"
    assert "workers' crashed" in done.stderr


def test_too_little_shared_memory_is_a_note(monkeypatch, capsys):
    monkeypatch.setattr(compare.shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    assert main(BENCH) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["torch_workers_tried"]) == ["0"]
    assert any("of shared memory, and /dev/shm has 100 B" in note for note in report["notes"])


def test_workers_need_room_for_the_largest_batches_that_can_be_under_way(monkeypatch):
    monkeypatch.setattr(compare.shutil, "disk_usage", lambda path: SimpleNamespace(free=34))
    assert [bool(compare.shared_memory_shortage(workers, range(11))) for workers in (0, 1, 2)] == [False, False, True]


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (RuntimeError("index out of range"), 1, "the loader 'pad_sequence' crashed: index out of range"),
        (RuntimeError("\"fill\" not implemented for 'UInt16'"), 0, "Skipped pad_sequence"),
        (torch.cuda.OutOfMemoryError("CUDA out of memory"), 0, "Skipped pad_sequence: CUDA out of memory"),
    ],
)
def test_a_peer_is_skipped_only_for_a_limit(error, status, words, monkeypatch, capsys):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(contenders, "pad_sequence", fail)
    assert main(BENCH) == status
    assert words in "".join(capsys.readouterr())
