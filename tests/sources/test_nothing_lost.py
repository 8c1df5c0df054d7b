"""A file gives all that it holds, and a folder all of its files, or `read` refuses."""

import gzip
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from gpuloader import DataError, GPUDataset
from gpuloader.sources import read
from tests.sources.files import saved, torch_saved
from tests.sources.test_audio import ID3V1, ID3V2, load, patched
from tests.sources.test_folders import links
from tests.support.audio import encoded, noise, record, soundfile

APE = b"APETAGEX" + b"".join(n.to_bytes(4, "little") for n in (2000, 32, 0, 0, 0, 0))
LIST = b"LIST\4\0\0\0INFO"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def globs_in(caught):
    return re.findall(r"'([^']*\*[^']*)'", str(caught.value))


@pytest.mark.parametrize("claimed", [0, 100, 2000, 7900])
@pytest.mark.parametrize("chunk", [b"", LIST])
def test_a_wav_whose_total_size_is_right_is_read_whole(claimed, chunk):
    samples = np.concatenate([np.zeros(2000, np.float32), noise(2000)])
    data = encoded(samples) + chunk
    assert_array_equal(load(patched(patched(data, 4, len(data) - 8), 40, claimed)), samples)


@pytest.mark.parametrize(
    ("kind", "marker", "skip", "size", "order"),
    [
        ("AIFF", b"SSND", 4, 4, "big"),
        ("AU", b".snd", 8, 4, "big"),
        ("CAF", b"data", 4, 8, "big"),
        ("RF64", b"ds64", 16, 8, "little"),
        ("W64", b"data", 16, 8, "little"),
    ],
)
def test_other_formats_with_a_stale_size_or_joined(kind, marker, skip, size, order):
    data = encoded(noise(400), kind=kind)
    with pytest.raises(DataError, match="leaves out the last"):
        load(patched(data, data.index(marker) + skip, 400, size, order))
    with pytest.raises(DataError, match="joined"):
        load(data + ID3V1 + data)


def test_tags_hide_neither_a_cut_nor_a_second_file():
    data = encoded(samples := noise(2000))
    assert_array_equal(load(ID3V2 + data + LIST + b"\r\n"), samples)
    for bad, cause in [(ID3V2 + data[:-500], "truncated"), (data + LIST + data[44:], "leaves out")]:
        with pytest.raises(DataError, match=cause):
            load(bad)


@pytest.mark.parametrize("kind", ["AVR", "MAT4", "MAT5", "MPC2K", "SVX", "VOC", "WVE"])
def test_rare_formats(kind):
    data = encoded(noise(1000), 8000, kind)
    assert len(load(data, f"a.{kind}")) == 1000
    with pytest.raises(DataError, match="truncated"):
        load(data[:-400], f"a.{kind}")


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
def test_a_flac_whose_count_is_stale(subtype):
    data = encoded(noise(9000, channels=2), kind="FLAC", subtype=subtype)
    assert len(load(data, "a.flac", channel=0)) == 9000
    with pytest.raises(DataError, match="checksum"):
        load(patched(data, 22, 4096, order="big"), "a.flac", channel=0)


@pytest.mark.parametrize("tag", [ID3V1, APE, APE + ID3V1, ID3V2], ids=len)
def test_an_mp3_that_was_cut_and_then_tagged(tag):
    data = encoded(noise(40_000), kind="MP3")
    assert len(load(data + tag, "a.mp3")) == 40_000
    for size in [*range(len(data) // 2, len(data) // 2 + 400, 36), len(data) - 900]:
        with pytest.raises(DataError, match="truncated"):
            load(data[:size] + tag, "a.mp3")


def test_an_ogg_that_lost_a_whole_page_gives_no_segment_either():
    pages = encoded(noise(80_000), kind="OGG").split(b"OggS")
    Path("a.ogg").write_bytes(b"OggS".join(pages[:4] + pages[5:]))
    Path("a.csv").write_text("wav,offset,duration\na.ogg,0,0.1\n")
    for path in ("a.ogg", "a.csv"):
        with pytest.raises(DataError, match=r"a\.ogg: .*again"):
            read(path, audio=True)[0]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.npz", saved(np.savez, x=np.ones(2))),
        ("a.pt", torch_saved(torch.ones(2))),
        ("a.pt", torch_saved(torch.ones(2), _use_new_zipfile_serialization=False)),
    ],
    ids=range(3),
)
def test_several_saves_in_one_file(name, data):
    Path(name).write_bytes(data * 2)
    with pytest.raises(DataError, match="several saves"):
        read(name)[0]


def test_a_folder_gives_every_format_that_soundfile_reads():
    kinds = sorted(soundfile.available_formats().keys() - {"RAW", "SD2"})
    for kind in kinds:
        Path(f"a.{kind}").write_bytes(encoded(noise(800), 8000, kind))
    assert [len(sample["audio"]) > 0 for sample in read(".", sample_rate=8000)] == [True] * len(kinds)


@pytest.mark.parametrize("path", ["x", "x/*", "x/**", "x*"])
@pytest.mark.parametrize("suffix", ["webm", "m4a", "MP4"])
def test_other_audio_is_refused_until_it_is_converted_or_left_out(path, suffix):
    record("x/a.wav", noise(9))
    Path(f"x/b.{suffix}").write_bytes(bytes(range(99)))
    with pytest.raises(DataError, match=f"b.{suffix}: .*ffmpeg") as caught:
        read(path, audio=True)
    assert len(read(*globs_in(caught), audio=True)) == 1
    record("x/b.flac", noise(9))
    assert len(read(path, audio=True)) == 2


@pytest.mark.parametrize("suffix", ["safetensors", "pkl", "h5", "npy.gz"])
def test_other_arrays_are_refused_until_they_are_converted_or_left_out(suffix):
    torch.save(torch.ones(2), "a.pt"), torch.save(torch.ones(3), "b.PTH")
    GPUDataset(read(".")).save("packed.safetensors")
    Path(f"c.{suffix}").write_bytes(b"x")
    with pytest.raises(DataError, match=f"c.{suffix}: .*not read") as caught:
        read(".")
    assert len(read(*globs_in(caught))) == 1
    np.save("c.npy", np.ones(4))
    assert [len(sample["data"]) for sample in read(".")] == [2, 3, 4]


def test_a_stray_array_does_not_stand_for_a_corpus():
    record("a.wav", noise(9)), record("b.wav", noise(9)), np.save("stats.npy", np.ones(2))
    with pytest.raises(DataError, match="audio=True") as caught:
        read(".")
    arrays, recordings = globs_in(caught)
    assert (len(read(arrays)), len(read(recordings, audio=True))) == (1, 2)


@links
@pytest.mark.parametrize("path", ["x", "x/*", "x/**", "x/**/*.npy", "**/0/**/a.npy"])
def test_folders_that_all_link_to_each_other(path):
    for n in range(14):
        Path(f"x/{n}").mkdir(parents=True)
        np.save(f"x/{n}/a.npy", np.ones(2))
        for other in set(range(14)) - {n}:
            Path(f"x/{n}/to{other}").symlink_to(f"../{other}")
    with pytest.raises(DataError, match="are the same folder"):
        read(path)
    with pytest.raises(DataError, match="no such file"):
        GPUDataset.load("x/**/*.safetensors")


@links
def test_a_broken_link_to_a_folder():
    np.save("a.npy", np.ones(2))
    Path("more").symlink_to("unmounted")
    with pytest.raises(DataError, match=r"1 file is missing:\n.*more"):
        read(".")


def test_a_gzip_may_expand_only_so_far():
    Path("a.csv.gz").write_bytes(gzip.compress(b"id,text\n") + gzip.compress(b"1,a\n" * 2**18) * 4096)
    with pytest.raises(DataError, match=r"^a\.csv\.gz: .*200 times.*gunzip"):
        read("a.csv.gz")
    with gzip.open(buffer := io.BytesIO(), "wb") as file:
        file.write(b'{"text": "%s"}\n' % (b"a" * 9999) * 100)
    Path("a.jsonl.gz").write_bytes(buffer.getvalue())
    assert len(read("a.jsonl.gz")) == 100
