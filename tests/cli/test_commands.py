"""`bench PATH`, and what all the commands have in common."""

import inspect
import json
import pickle
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from gpuloader import Field, GPUDataset
from gpuloader._tools.bench import own
from gpuloader._tools.cli import options
from gpuloader.sources import read
from tests.saved.files import everything
from tests.sources.test_real_data import DATA
from tests.support import oracle
from tests.support.marks import needs_newer_dtypes

COMMANDS = {"bench": [], "inspect": [], "pack": ["out"]}


def test_bench_on_a_folder_a_manifest_and_a_saved_dataset(run):
    np.save("mels/0.npy", np.full((3, 4), np.nan, np.float32))
    Path("list.txt").write_text("mels/0.npy|3|a\nmels/1.npy|4|b\n")
    everything().save("saved")
    for path, count in {"mels": 8, "list.txt": 2, "saved": 3}.items():
        assert json.loads(run("bench", path, "--batch-size", 2, "--json"))["samples"] == count


def test_bench_says_when_it_takes_only_some_samples(run, monkeypatch):
    monkeypatch.setattr(own, "MOST_BYTES", 500)
    assert "2, evenly spaced (see --samples), of 8 samples" in run("bench", "mels")
    corpus = own.take(read("mels"), 8, 4, {}, 0)
    assert [Path(sample["path"]).stem for sample in corpus.samples] == ["0", "2", "4", "6"]
    oracle.assert_same(pickle.loads(pickle.dumps(corpus)).samples, corpus.samples)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint16, pytest.param(torch.float8_e5m2, marks=needs_newer_dtypes), torch.complex128]
)
def test_unusual_dtypes(run, dtype):
    GPUDataset([{"a": torch.ones(n).to(dtype), "b": torch.ones(2, n).to(dtype)} for n in (1, 2)]).save("saved")
    assert "equal batches" in run("bench", "saved")
    assert "No sample looks suspect" in run("inspect", "saved")


def test_flat_values_serve_any_one_ragged_axis_and_say_why_not_two(run):
    GPUDataset([{"a": torch.rand(2, n, 3), "b": torch.rand(3, 1, n), "c": torch.rand(2)} for n in (1, 4, 2)]).save(
        "one"
    )
    GPUDataset([{"c": torch.rand(2)}] * 3).save("none")
    for path in ("one", "none", "mels"):
        peers = json.loads(run("bench", path, "--batch-size", 2, "--json"))["peers"]
        assert "plain torch on flat values" in [peer["name"] for peer in peers]
    GPUDataset([{"a": torch.rand(n, n)} for n in (1, 2)], {"a": Field(axis=(0, 1))}).save("two")
    assert "Skipped plain torch on flat values: it is set up for samples with one ragged axis." in run("bench", "two")


@pytest.mark.parametrize("folders", [["W" * 60], ["$\\bad$", *["a_long_name" * 4] * 12]], ids=["wide", "long"])
def test_a_long_path_stays_on_the_plot_as_text(run, monkeypatch, folders):
    figure_module, figures = pytest.importorskip("matplotlib.figure"), []
    monkeypatch.setattr(figure_module.Figure, "savefig", lambda figure, path: figures.append(figure))
    Path(*folders).mkdir(parents=True)
    run("bench", Path("mels").rename(Path(*folders, "mels")), "--plot", "bench.png")
    (figure,) = figures
    figure.draw_without_rendering()
    (title,) = figure.subfigs[0].texts
    assert all(figure.bbox.contains(*corner) for corner in title.get_window_extent().corners())
    text = title.get_text().replace("\n", "")
    assert text.startswith(folders[0])
    assert "mels:" in text


def test_every_option_of_read_has_a_flag():
    assert {"path", *options.READING} == set(inspect.signature(read).parameters)


def test_an_empty_saved_dataset(run):
    GPUDataset([]).save("saved")
    assert "0 samples" in run("inspect", "saved")
    assert "no samples to time" in run("bench", "saved", status=1)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_runs(run, command):
    pytest.importorskip("matplotlib")
    run(*shlex.split(run(command, "--help").partition("example:")[2].splitlines()[-1])[1:])


@pytest.mark.parametrize("command", COMMANDS)
def test_bad_input_is_a_few_plain_lines(run, command):
    Path("list.txt").write_text("0.npy|a\n")
    Path("cut.safetensors").write_bytes(b"\xff\0\0\0\0\0\0\0{")
    Path("mels/3.npy").write_bytes(Path("mels/3.npy").read_bytes()[:-1])
    cases = {"nowhere": "no such file", "list.txt": "use --root", "cut.safetensors": "truncated"}
    cases |= {"mels/3.npy" if command == "inspect" else "mels": "3.npy"}
    for path, expected in cases.items():
        printed = run(command, path, *COMMANDS[command], status=1)
        assert printed.startswith(f"gpuloader {command}: {path}")
        assert expected in printed
        assert len(printed.splitlines()) <= 4


@pytest.mark.parametrize(
    "line",
    [
        "bench mels --workload tts",
        "bench --root mels",
        "inspect mels --plot lengths.doc",
        "inspect saved --names a,b",
        "pack mels",
        "pack mels out --storage-dtype float15",
        "pack mels out --axis 0,1,2",
        "pack mels out --workers -1",
    ],
)
def test_bad_usage(run, line):
    GPUDataset([1]).save("saved")
    assert "usage: gpuloader" in run(*line.split(), status=2)


@pytest.mark.skipif(not DATA.is_dir(), reason="set GPULOADER_TEST_DATA to the folder of real data")
@pytest.mark.parametrize("name", ["vctk_mels", "saved_on_cuda"])
def test_real_data(run, name):
    run("pack", DATA / name, "packed")
    for path in (DATA / name, "packed"):
        assert "No sample looks suspect" in run("inspect", path)
        assert "equal batches" in run("bench", path)
    source, loaded = read(DATA / name), GPUDataset.load("packed", device="cpu")
    for index in range(len(source)):
        assert torch.equal(loaded[index]["data"], torch.as_tensor(source[index]["data"]))
