"""Large samples: stored right, with no spare copy, and named when memory runs out."""

import errno
import os
import pickle
import sys

import numpy as np
import pytest
import torch

from gpuloader import DataError, Field, GPUDataset, MemoryPlanError
from gpuloader._ingest.buffer import Buffer
from gpuloader._ingest.workers import _Slots
from tests.dataset.test_sources import Lazy, workers
from tests.support import oracle, processes

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@workers
@pytest.mark.parametrize("storage_dtype", [None, torch.int32])
def test_any_layout_keeps_its_values(storage_dtype, num_workers):
    rows = torch.arange(3 * 400_001).view(-1, 3)
    samples = [rows[:2], rows, rows.T.contiguous().T, rows[::2], rows[:1].expand(300_000, 3), rows[:100_000], rows[:1]]
    fields = {"data": Field(storage_dtype=storage_dtype)}
    data = GPUDataset(Lazy(samples.__getitem__, len(samples)), fields, device="cpu", num_workers=num_workers)
    for index, sample in enumerate(samples):
        oracle.assert_same(data[index], sample)


@workers
def test_a_source_may_reuse_a_large_buffer(num_workers):
    buffer = torch.zeros(1 << 21)
    data = GPUDataset(Lazy(buffer.fill_, 3), num_workers=num_workers)
    assert [data[index].unique().tolist() for index in range(3)] == [[0], [1], [2]]


def test_the_last_element_is_checked_too():
    buffer = torch.zeros(1 << 21)

    def drifting(index):
        buffer[-1] += 1e6
        return buffer

    with pytest.raises(DataError, match="sample 0: it changed"):
        GPUDataset(Lazy(drifting, 1))
    with pytest.raises(DataError, match=r"sample 1: the value 2000000\.0"):
        GPUDataset([torch.ones(2), buffer], {"data": Field(storage_dtype=torch.float16)})


@on_linux
def test_no_spare_copy_is_made(tmp_path):
    processes.script(
        f"""
        import numpy as np, torch
        from gpuloader import Field, GPUDataset
        from gpuloader.sources import read

        def kilobytes(key):
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key))

        def copies(source, fields=None):
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")
            before = kilobytes("VmRSS")
            GPUDataset(source, fields, device="cpu")
            return (kilobytes("VmHWM") - before) * 1024 / large.nbytes

        large, path = np.ones((1 << 19, 64), np.float32), {str(tmp_path / "a.npz")!r}
        np.savez(path, x=large)
        assert copies([large]) < 1.5
        assert copies([large.T]) < 1.5
        assert copies([large], dict(data=Field(storage_dtype=torch.float16))) < 1
        assert copies(large.copy() for _ in range(1)) < 2.5
        assert copies(read(path)) < 2.5
        """
    )


@workers
@pytest.mark.parametrize(
    ("make", "size"),
    [(lambda: np.empty(1 << 60, np.uint8), "1.00 EiB"), (lambda: torch.empty(1 << 58), f"{1 << 60:,} bytes")],
    ids=["numpy", "torch"],
)
def test_a_source_that_runs_out_of_memory_at_once(make, size, num_workers):
    with pytest.raises(MemoryPlanError, match=rf"after reading 0 of 50 samples.\nsample 0: .*{size}.*\n.*Split"):
        GPUDataset(Lazy(lambda index: make()), num_workers=num_workers)


@workers
def test_no_memory_to_store_the_first_sample(monkeypatch, num_workers):
    def refuse(self, data):
        raise MemoryError

    monkeypatch.setattr(Buffer, "append", refuse)
    with pytest.raises(MemoryPlanError, match=r"reading 0 of 50.*\nsample 0 \(0.wav\): .* 8,388,608 bytes"):
        GPUDataset(Lazy(lambda n: {"path": f"{n}.wav", "x": torch.zeros(1 << 21)}), num_workers=num_workers)


@on_linux
def test_no_memory_to_load_a_file(tmp_path):
    large = np.zeros(1 << 27, np.uint8)
    np.save(tmp_path / "a.npy", large)
    np.savez_compressed(tmp_path / "a.npz", x=large)
    torch.save(torch.from_numpy(large), tmp_path / "a.pt")
    done = processes.script(
        f"""
        import glob, resource
        from gpuloader import GPUDataset, MemoryPlanError
        from gpuloader.sources import read

        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), resource.RLIM_INFINITY))
        for path in glob.glob({str(tmp_path / "*")!r}):
            try:
                GPUDataset(read(path), device="cpu")
            except MemoryPlanError as error:
                print(error)
        """
    )
    for path in tmp_path.iterdir():
        assert f"sample 0: {path}: there is no memory to load this file of {path.stat().st_size:,} bytes" in done.stdout


@workers
def test_answers_of_every_size_cross_from_workers_unchanged(num_workers):
    """More of them than there are slots of shared memory, and some too large for one."""
    sizes = [3_000_000 if n % 7 == 3 else 300_000 + n for n in range(40)]
    source = Lazy(lambda n: torch.arange(sizes[n], dtype=torch.int32) + n, len(sizes))
    data = GPUDataset(source, device="cpu", num_workers=num_workers)
    assert all(torch.equal(data[n], source[n]) for n in range(len(sizes)))


@on_linux
def test_shared_memory_is_reserved_and_loses_its_name_once_every_worker_has_answered():
    """A page that was not reserved is a bus error once others have filled /dev/shm, and a name outlives a kill."""
    slots = _Slots([pickle.dumps("a"), pickle.dumps("b")], num_workers=2)
    path = f"/dev/shm/{slots._memory.name}"
    assert os.stat(path).st_blocks * 512 >= os.stat(path).st_size
    assert (slots.unpickled(0, slots[0, 0]), os.path.exists(path)) == ("a", True)
    assert (slots.unpickled(1, slots[1, 1]), os.path.exists(path)) == ("b", False)
    slots.close()


@on_linux
def test_answers_take_the_pipe_if_shared_memory_cannot_be_reserved(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    slots = _Slots([pickle.dumps("a")], num_workers=2)
    assert slots[0, 0] == pickle.dumps("a")
    slots.close()
    assert not os.path.exists(f"/dev/shm/{slots._memory.name}")


@on_linux
def test_a_sample_far_larger_than_memory_is_refused_before_any_is_used():
    done = processes.script(
        """
        import multiprocessing, resource, torch
        from gpuloader import GPUDataset, MemoryPlanError
        from tests.dataset.test_sources import Lazy

        multiprocessing.set_start_method("fork")

        def peak():
            return max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

        huge = torch.ones(1).expand(2**42)
        used, before = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize(), peak()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), resource.RLIM_INFINITY))  # In case it is not.
        for source, num_workers in (([huge], 0), (Lazy(lambda n: huge), 0), (Lazy(lambda n: huge), 1)):
            try:
                GPUDataset(source, device="cpu", num_workers=num_workers)
            except MemoryPlanError as error:
                print(error)
        assert peak() - before < 200_000
        """
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"sample 0: there is no memory for its arrays, {2**44:,} bytes") == 3
