"""Files as tools really write them give the same samples as clean ones."""

import json
import math
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuloader import DataError, GPUDataset
from gpuloader._tools.cli import main
from gpuloader.sources import read
from tests.sources.files import columns
from tests.support.audio import encoded, noise, record
from tests.support.tars import tar

CLIP = noise(9000)
LIST = b"LIST\x0c\0\0\0INFOISFT\0\0\0\0"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decoded(name, data, **options):
    """The waveform, which is the same from a file and from a tar, and as long as its header says."""
    Path(name).write_bytes(data)
    loose, tarred = (read(path, audio=True, **options) for path in (name, tar("a.tar", {name: data})))
    assert_array_equal(loose[0]["audio"], tarred[0]["audio"])
    assert loose.lengths_of("audio").tolist() == [loose[0]["audio"].shape[-1]]
    return loose[0]["audio"]


def write_lines(*rows):
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "a.jsonl"


def id3(size, footer=False):
    header = bytes([4, 0, 16 * footer, 0, 0, 0, size])
    return b"ID3" + header + bytes(size) + (b"3DI" + header) * footer


@pytest.mark.parametrize("kind", ["MP3", "FLAC", "WAV"])
@pytest.mark.parametrize("tags", [id3(100) + bytes(64), id3(9, footer=True), (id3(5) + bytes(3)) * 2000], ids=range(3))
def test_what_taggers_leave_before_the_audio(kind, tags):
    name, clean = f"a.{kind.lower()}", encoded(CLIP, kind=kind)
    assert_array_equal(decoded(name, tags + clean), decoded(name, clean))
    with pytest.raises(DataError, match=name):
        decoded(name, tags + clean[:-50])


def test_zeros_over_the_first_frames_are_no_padding():
    with pytest.raises(DataError, match="damaged"):
        decoded("a.mp3", id3(100) + bytes(100) + encoded(CLIP, kind="MP3")[100:])


@pytest.mark.parametrize(("length", "channels", "subtype"), [(9000, 1, "PCM_16"), (65536, 2, "PCM_24")])
def test_flac_that_was_written_to_a_pipe(length, channels, subtype):
    clip = noise(length, channels=channels)
    data = bytearray(encoded(clip, kind="FLAC", subtype=subtype))
    data[21] &= 0xF0
    data[22:42] = bytes(20)
    assert_array_equal(decoded("a.flac", bytes(data), channel="all"), clip.T)
    part = read(write_lines({"path": "a.flac", "start": 5000, "stop": 6000}), segment="samples", channel=0)
    assert_array_equal(part[0]["audio"], clip[5000:6000, 0])
    for damaged in (data[:3000] + data[3100:], data + data):
        with pytest.raises(DataError, match=r"a\.flac"):
            decoded("a.flac", bytes(damaged), channel="all")


def wav(total, size, after=b""):
    clean = encoded(CLIP) + after
    total = len(clean) - 8 if total is None else total
    return clean[:4] + struct.pack("<I", total) + clean[8:40] + struct.pack("<I", size) + clean[44:]


@pytest.mark.parametrize(("total", "size"), [(2**32 - 1, 2**32 - 37), (2**32 - 1, 2**32 - 45), (35, 2**32 - 1)])
def test_wav_of_unknown_size(total, size):
    assert_array_equal(decoded("a.wav", wav(total, size)), CLIP)


@pytest.mark.parametrize("after", [b"", LIST, LIST * 5], ids=range(3))
@pytest.mark.parametrize("size", [2**32 - 1, 0x7FFFFFFF, 18016, 18036, 18044])
def test_wav_whose_total_is_right(size, after):
    assert_array_equal(decoded("a.wav", wav(None, size, after)), CLIP)
    with pytest.raises(DataError, match="truncated"):
        decoded("a.wav", wav(None, size, after)[:17000])


def test_missing_text_is_none_and_a_missing_float_is_nan():
    rows = {"n": 1, "score": 0.5}, {"n": 2, "lang": "en", "words": ["a"]}, {"n": 3, "score": None}, {"n": 4, "score": 2}
    data = GPUDataset(read(write_lines(*rows)), device="cpu").batch(range(4))
    assert (list(data["lang"]), list(data["words"])) == ([None, "en", None, None], [None, ["a"], None, None])
    assert_array_equal(data["score"], [0.5, math.nan, math.nan, 2])
    Path("a.csv").write_text("id,score\na,0.5\nb,\n")
    assert_array_equal(columns(read("a.csv"))["score"], [0.5, math.nan])


@pytest.mark.parametrize("value", [3, True, [1, 2], {"a": "b"}])
def test_other_missing_keys_are_refused_with_a_fix(value):
    with pytest.raises(DataError, match=r"line 2: it lacks the key 'x'.*columns="):
        read(write_lines({"text": "a", "x": value}, {"text": "b"}))
    assert columns(read("a.jsonl", columns=["text"])) == {"text": ["a", "b"]}


def test_keys_that_all_differ_are_refused():
    with pytest.raises(DataError, match="lacks over 256 of the keys"):
        read(write_lines(*({f"k{n}": "a"} for n in range(300))))


@pytest.mark.parametrize(("unit", "offset", "duration"), [(None, 0.25, 0.125), ("samples", 4000, 2000)])
def test_no_duration_means_the_rest(unit, offset, duration):
    record("a.wav", CLIP)
    row = {"path": "a.wav", "offset": offset}
    Path("a.csv").write_text(f"path,offset,duration\na.wav,{offset},\na.wav,{offset},{duration}\na.wav,{offset},\n")
    for path in (write_lines(row | {"duration": None}, row | {"duration": duration}, row), "a.csv"):
        source = read(path, audio=True, segment=unit)
        assert columns(source)["audio"] == [CLIP[4000:stop].tolist() for stop in (None, 6000, None)]
        assert source.lengths_of("audio").tolist() == [5000, 2000, 5000]
        assert_array_equal(GPUDataset(source, device="cpu").batch(range(3))["duration"], [math.nan, duration, math.nan])


def test_a_first_line_that_is_a_folder_is_the_root(tmp_path):
    clips = [record(f"set/clips/{n}.wav", noise(800 + n, n)).tolist() for n in range(2)]
    for top, options in [(tmp_path / "set/clips", {}), ("clips", {}), ("/gone/v1.final", {"root": "set/clips"})]:
        Path("set/train.tsv").write_text(f"{top}\n0.wav\t800\n1.wav\t801\n")
        assert columns(read("set/train.tsv", audio=True, **options))["audio"] == clips
    with pytest.raises(DataError, match=r"(?s)line 2: /gone/v1.final/0.wav.*root="):
        read("set/train.tsv", audio=True)
    Path("set/train.tsv").write_text("clips/0.wav\nclips/1.wav\t801\nclips/1.wav\t801\n")
    with pytest.raises(DataError, match="line 1: expected 2 cells"):
        read("set/train.tsv", audio=True)


@pytest.mark.parametrize("options", [{}, {"index": "a.index"}, {"index": "a.index", "skip_bad": True}])
def test_a_wrong_duration_changes_nothing_that_is_stored(options):
    clips = [record(f"{n}.wav", noise(800 + 16 * n, n)) for n in range(40)]
    rows = [{"path": f"{n}.wav", "duration": len(clip) / 16000} for n, clip in enumerate(clips)]
    rows[1]["duration"], rows[3]["duration"] = 0.011, 9.001  # Neither is among the rows that are compared.
    source = read(write_lines(*rows), audio=True, **options)
    assert source.lengths_of("audio")[1] == (816 if "skip_bad" in options else 176)
    flags = ["--index", "a.index"] * ("index" in options) + ["--skip-bad"] * ("skip_bad" in options)
    assert main(["pack", "a.jsonl", "packed", "--audio", *flags]) == 0
    for data in (GPUDataset(source, device="cpu"), GPUDataset.load("packed", device="cpu")):
        assert [sample["audio"].tolist() for sample in data] == [clip.tolist() for clip in clips]


def test_parquet_gaps_and_cells_with_no_path():
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Path("set").mkdir()
    for n, score in enumerate([pa.nulls(1), pa.array([0.5], pa.float32()), pa.array([None], pa.float32())]):
        pq.write_table(pa.table({"audio": [{"bytes": encoded(CLIP[n:])}], "score": score}), f"set/{n}.parquet")
    data = GPUDataset(read("set", audio=True), device="cpu")
    assert [list(sample) for sample in data] == [["score", "audio"]] * 3
    assert_array_equal(data[2]["audio"], CLIP[2:])
    for source in (data, GPUDataset(read("set", columns=["score"]), device="cpu")):
        assert_array_equal(source.batch(range(3))["score"].numpy(), np.float32([math.nan, 0.5, math.nan]), strict=True)


@pytest.mark.parametrize("permutation", [None, [1, 0, 2], [2, 0, 1]])
def test_an_arrow_tensor_of_booleans(permutation):
    pa = pytest.importorskip("pyarrow")
    values = np.random.default_rng(0).random((4, 24)) < 0.5
    kind = pa.fixed_shape_tensor(pa.bool_(), (2, 3, 4), permutation=permutation)
    table = pa.table({"x": kind.wrap_array(pa.array(values.tolist(), kind.storage_type))}).slice(1)
    expected = values.reshape(4, 2, 3, 4).transpose(0, *np.add(permutation or [0, 1, 2], 1))[1:]
    assert_array_equal(GPUDataset(table, device="cpu").batch(range(3))["x"].numpy(), expected, strict=True)
