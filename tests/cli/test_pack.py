import json
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from gpuloader import Field, GPUDataset
from gpuloader._ingest import table
from gpuloader._saved import packing
from gpuloader.sources import read
from tests.support import processes


def manifest(*rows):
    Path("list.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "list.jsonl"


@pytest.mark.parametrize("workers", [0, 2])
def test_it_writes_the_file_that_save_would(run, monkeypatch, workers):
    monkeypatch.setattr(table, "MAX_SAMPLES", 2)
    monkeypatch.setattr(table, "MAX_BYTES", 16)
    monkeypatch.setattr(packing, "BLOCK_BYTES", 100)
    rows = [{"mel": f"mels/{n}.npy", "ids": [n] * n, "gain": n if n < 7 else 0.5, "none": []} for n in range(8)]
    GPUDataset(read(manifest(*rows))).save("saved")
    assert json.loads(run("pack", "list.jsonl", "packed", "--workers", workers, "--json"))["samples"] == 8
    assert Path("packed").read_bytes() == Path("saved").read_bytes()
    assert GPUDataset.load("packed").batch(range(8))["gain"].tolist() == [0, 1, 2, 3, 4, 5, 6, 0.5]
    assert sorted(os.listdir()) == ["list.jsonl", "mels", "packed", "saved"]


def test_the_arrays_are_never_in_memory_together(monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 1 << 18)
    monkeypatch.setattr(packing, "BLOCK_BYTES", 1 << 18)
    tracemalloc.start()
    try:
        packing.pack((np.ones(2**17 + n, np.uint8) for n in range(256)), "out", {}, overwrite=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < os.path.getsize("out") / 8


def test_options_for_fields(run):
    path = manifest(*({"mel": f"mels/{n}.npy", "ids": [n], "f0": [0.5] * n, "seconds": 0.1} for n in (1, 2)))
    run(
        "pack",
        path,
        "out",
        "--storage-dtype",
        "float16",
        "--storage-dtype",
        "ids=int8",
        "--dtype",
        "f0=float32",
        "--axis",
        "ids=0",
    )
    fields = GPUDataset.load("out").fields
    assert fields["mel"] == Field(storage_dtype=torch.float16, axis=0)
    assert fields["ids"] == Field(storage_dtype=torch.int8, axis=0)
    assert fields["f0"] == Field(dtype=torch.float32, storage_dtype=torch.float16, axis=0)
    assert fields["seconds"] == Field()


def test_options_that_would_do_nothing_or_harm(run):
    assert "suits none of the arrays" in run("pack", "mels", "out", "--storage-dtype", "int8", status=1)
    assert "Did you mean 'data'" in run("pack", "mels", "out", "--storage-dtype", "dat=float16", status=2)
    np.save("mels/5.npy", np.full((2, 4), 1e6, np.float32))
    assert "5.npy): the value 1000000.0" in run("pack", "mels", "out", "--storage-dtype", "float16", status=1)
    assert os.listdir() == ["mels"]


def test_it_overwrites_only_with_force_and_never_its_input(run):
    Path("out").write_text("mels/0.npy|precious")
    assert "--force" in run("pack", "mels", "out", status=1)
    assert "what would be packed" in run("pack", "out", "out", "--force", status=1)
    assert Path("out").read_text() == "mels/0.npy|precious"
    assert "Packed 8 samples" in run("pack", "mels", "out", "--force")
    assert "packed already" in run("pack", "out", "again", status=1)


def test_a_file_that_appears_meanwhile_is_not_overwritten():
    def source():
        Path("out").write_text("precious")
        yield 1

    with pytest.raises(FileExistsError):
        packing.pack(source(), "out", {}, overwrite=False)
    assert Path("out").read_text() == "precious"


def test_progress(run):
    printed = run("pack", "mels", "out", "--progress")
    assert "Reading" in printed
    assert "Writing" in printed


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_running_out_of_room_while_spooling_or_writing():
    Path("out").write_text("old")
    done = processes.script(
        """
        import resource
        from gpuloader._tools.cli import main

        for room in (1000, 2000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            assert main(["pack", "mels", "out", "--force"]) == 1
        """,
        cwd=Path.cwd(),
        env={"PYTHONPATH": str(processes.ROOT), "PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert done.stderr.splitlines() == ["gpuloader pack: out: File too large."] * 2
    assert (sorted(os.listdir()), Path("out").read_text()) == (["mels", "out"], "old")
