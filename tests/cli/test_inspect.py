import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gpuloader import GPUDataset, _runtime
from gpuloader._saved.file import SavedFile
from gpuloader._tools.bench import own
from tests.saved.files import everything
from tests.support.marks import needs_newer_dtypes


def suspects(printed):
    found = json.loads(printed)["suspects"]
    return {each["problem"]: [Path(sample["file"]).stem for sample in each["samples"]] for each in found}


def first_batch(printed):
    """From the code that the output ends with."""
    exec(printed.rpartition("oad it with:\n")[2], names := {})
    return next(iter(names["loader"]))


def test_a_clean_folder(run):
    printed = run("inspect", "mels", "--batch-size", 8)
    for expected in ("mels: 8 samples", "float32  [10..17, 4]  1.7 kB", "10 to 17, median 13", "No sample looks"):
        assert expected in printed
    assert f"batches of 8: {1 - 108 / (8 * 17):.1%} shuffled" in printed
    assert first_batch(printed)["data"].shape == (8, 17, 4)


def test_the_histogram_and_the_padding(run):
    Path("ids.jsonl").write_text("".join(json.dumps({"ids": [1] * n}) + "\n" for n in [2, 21] * 64))
    (field,) = json.loads(run("inspect", "ids.jsonl", "--batch-size", 32, "--json"))["fields"]
    assert [each["samples"] for each in field["lengths"]["histogram"]] == [64, *[0] * 8, 64]
    assert field["lengths"]["padding_shuffled"] == pytest.approx(1 - 11.5 / 21)
    assert field["lengths"]["padding_by_length"] == 0


def test_the_padding_is_that_of_the_printed_loader_with_seed_0(run):
    lengths = np.random.default_rng(0).integers(0, 50, 300).tolist()
    Path("ids.jsonl").write_text("".join(json.dumps({"ids": [1] * n}) + "\n" for n in lengths))
    report = json.loads(run("inspect", "ids.jsonl", "--json"))
    exec(report["code"].replace("shuffle=True", "shuffle=True, seed=0"), made := {})
    ids = torch.cat([batch["ids"].flatten() for batch in made["loader"]])
    assert report["fields"][0]["lengths"]["padding_by_length"] == pytest.approx(float((ids == 0).double().mean()))


@pytest.mark.parametrize("workers", [0, 2])
def test_all_suspects_are_reported_together(run, workers):
    np.save("mels/1.npy", np.array([[0, 0, 0, np.inf]], np.float32))
    np.save("mels/2.npy", np.array([[np.nan, 0, 0, 0]], np.float32))
    np.save("mels/empty.npy", np.zeros((0, 4), np.float32))
    np.save("mels/double.npy", np.zeros((9, 4)))
    np.save("mels/half.npy", np.zeros((9, 4), np.float16))
    mendable = {"NaN or Inf": ["1", "2"], "empty": ["empty"], "float64": ["double"], "other dtype": ["half"]}
    assert suspects(run("inspect", "mels", "--json", "--workers", workers)) == mendable
    assert first_batch(run("inspect", "mels"))["data"].dtype == torch.float32

    np.save("mels/turned.npy", np.zeros((4, 9), np.float32))
    np.save("mels/wide.npy", np.zeros((9, 5), np.float32))
    np.save("mels/3d.npy", np.zeros((1, 9, 4), np.float32))
    np.save("mels/text.npy", "hello")
    fatal = {"transposed": ["turned"], "other shape": ["3d", "wide"], "not numbers": ["text"]}
    assert suspects(run("inspect", "mels", "--json", "--workers", workers, status=1)) == mendable | fatal


def test_two_axes_that_really_vary_are_no_suspects(run):
    for n in range(8):
        np.save(f"mels/{n}.npy", np.zeros((10 + n, 30 - n), np.float32))
    assert first_batch(run("inspect", "mels"))["data"].shape == (8, 17, 30)


def test_the_code_repeats_the_options_for_reading(run):
    Path("it's.txt").write_text("0.npy:1.5:a\n1.npy:2:b\n")
    printed = run("inspect", "it's.txt", "--root", "mels", "--delimiter", ":", "--names", "mel,seconds,text")
    assert "No sample looks suspect" in printed
    assert sorted(first_batch(printed)["seconds"].tolist()) == [1.5, 2]


def test_a_saved_dataset_is_read_through_and_checked(run):
    everything().save("all.bin")
    printed = run("inspect", "all.bin")
    assert "float32, stored as float16" in printed
    assert first_batch(printed).batch_size == 3

    GPUDataset([{"x": torch.tensor([0, x]), "path": f"{x}.pt"} for x in (0.0, np.inf)]).save("inf.bin")
    assert suspects(run("inspect", "inf.bin", "--json")) == {"NaN or Inf": ["inf"]}
    Path("inf.bin").write_bytes(Path("inf.bin").read_bytes().replace(np.float32(np.inf).tobytes(), bytes(4)))
    assert "inf.bin: it is damaged: 'x/values' does not match" in run("inspect", "inf.bin", status=1)


@pytest.mark.parametrize(("total", "verdict"), [(3456, "They fit on"), (3454, "They do not fit on")])
def test_whether_it_fits(run, monkeypatch, total, verdict):
    monkeypatch.setattr(_runtime, "accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(_runtime, "total_memory", lambda device: total)
    assert verdict in run("inspect", "mels")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_are_printed_as_text(run):
    np.save("mels/[red]\x1b[2J\udcffʃ.npy", np.full((3, 4), np.nan, np.float32))
    assert r"mels/[red]\x1b[2J\udcffʃ.npy" in run("inspect", "mels")
    Path("mels/\x1b[2J.npy").touch()
    assert r"mels/\x1b[2J.npy: it is empty" in run("inspect", "mels", status=1)


def test_a_plot(run):
    pytest.importorskip("matplotlib")
    Path("ids.jsonl").write_text('{"$\\\\bad$": [1]}\n{"$\\\\bad$": [1, 2]}\n')
    run("inspect", "ids.jsonl", "--plot", "lengths.png")
    assert Path("lengths.png").read_bytes().startswith(b"\x89PNG")


def test_a_preview_has_the_suspects_that_load_and_leaves_out_those_that_do_not(run):
    pytest.importorskip("matplotlib")
    run("pack", "mels", "mels.safetensors")
    for n in range(8, 40):
        np.save(f"mels/{n}.npy", np.full((10 + n, 4), np.nan if n == 9 else n, np.float32))
    np.save("mels/0.npy", np.zeros(3, np.float32))
    run("inspect", "mels", "--preview", "files.html", status=1)
    page = Path("files.html").read_text(encoding="utf-8")
    assert (", NaN or Inf</b>" in page, "/9.npy" in page, "/0.npy" in page) == (True, True, False)
    assert page.count("<img") in (8, 9)
    run("inspect", "mels.safetensors", "--preview", "saved.html")
    assert Path("saved.html").read_text(encoding="utf-8").count("<img") == 8
    assert ".html" in run("inspect", "mels", "--preview", "mels/0.npy", status=2)


def test_only_a_plot_needs_matplotlib(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    run("inspect", "mels")
    assert "pip install matplotlib" in run("inspect", "mels", "--plot", "lengths.png", status=2)


def test_two_kinds_of_files_are_not_a_second_ragged_axis(run):
    for n in range(8):
        np.save(f"mels/spec{n}.npy", np.zeros((10 + n, 1025), np.float32))
    assert suspects(run("inspect", "mels", "--json", status=1)) == {"other shape": [f"spec{n}" for n in range(8)]}


def test_the_code_keeps_float64_scalars(run):
    np.savez("one.npz", start=np.float64(1e9 + 0.5))
    assert first_batch(run("inspect", "one.npz"))["start"].item() == 1e9 + 0.5


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        pytest.param(torch.int16, torch.uint16, torch.int32, marks=needs_newer_dtypes),
        (torch.float16, torch.bfloat16, torch.float32),
    ],
)
def test_the_proposed_dtype_holds_all_samples(run, first, second, common):
    torch.save(torch.ones(2, dtype=first), "a.pt")
    torch.save(torch.ones(3, dtype=second), "b.pt")
    assert first_batch(run("inspect", "*.pt"))["data"].dtype == common


def test_a_suspect_is_named_by_the_file_of_its_own_column(run):
    np.save("pitch.npy", np.array([np.nan], np.float32))
    Path("list.txt").write_text("mel|f0\nmels/0.npy|pitch.npy\n")
    run("pack", "list.txt", "list.safetensors")
    for path in ("list.txt", "list.safetensors"):
        assert suspects(run("inspect", path, "--json")) == {"NaN or Inf": ["pitch"]}


def test_files_that_hold_their_own_lengths(run):
    for n in range(4):
        np.savez(f"{n}.npz", mel=np.zeros((5 + n, 2), np.float32), mel_lengths=n)
    run("pack", "*.npz", "own.safetensors")
    for path in ("*.npz", "own.safetensors"):
        assert sorted(first_batch(run("inspect", path))["mel_lengths"].tolist()) == [0, 1, 2, 3]
    assert "equal batches" in run("bench", "own.safetensors")
    corpus = own.take(SavedFile.open("own.safetensors"), 4, None, {}, 0)
    assert corpus.collate([corpus[0], corpus[1]])["mel_lengths"].tolist() == [0, 1]
    assert GPUDataset(corpus, corpus.fields).batch([0, 1])["mel_lengths"].tolist() == [0, 1]


def test_padded_files_with_their_own_lengths_stay_fixed(run):
    for n in range(4):
        np.savez(f"{n}.npz", mel=np.zeros((5, 2), np.float32), mel_lengths=n)
    run("pack", "*.npz", "own.safetensors")
    assert GPUDataset.load("own.safetensors").fields["mel"].axis is None
