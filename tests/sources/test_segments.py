"""A row that stands for a part of a recording gives that part, and never the whole in silence."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from gpuloader import DataError, GPUDataset
from gpuloader._tools.cli import main
from gpuloader.sources import read
from tests.support.audio import noise, record, soxr

CLIP = noise(8000)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record("a.wav", CLIP, 8000)


def csv(header, *rows):
    Path("a.csv").write_text(f"wav,{header}\n" + "".join(f"a.wav,{row}\n" for row in rows))
    return "a.csv"


def lines(*rows):
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "a.jsonl"


@pytest.mark.parametrize(
    ("header", "row", "unit", "part"),
    [
        ("start,stop", "2000,6000", "samples", slice(2000, 6000)),
        ("duration,Begin,END", "0.5,2000.0,6000.0", "samples", slice(2000, 6000)),
        ("start,duration", "2000,10", "samples", slice(2000, 2010)),
        ("offset,end", "0.25,0.75", "seconds", slice(2000, 6000)),
        ("offset,start,end", "0.25,0.25,1.04", "seconds", slice(2000, None)),
        ("start,duration", "0.25,0.5", "seconds", slice(2000, 6000)),
        ("start,end,duration", "0.25,,0.5", "seconds", slice(2000, 6000)),
        ("start,end", "0.25,-1", "seconds", slice(2000, None)),
        ("start_time,end_time", "0.25,0.75", "seconds", slice(2000, 6000)),
        ("onset,offset", "0.25,0.75", "seconds", slice(2000, 6000)),
        ("onset_s,offset_s", "0.25,0.75", "seconds", slice(2000, 6000)),
        ("start,end_time", "0.25,0.75", "seconds", slice(2000, 6000)),
        ("begin_time,end", "0.25,0.75", "seconds", slice(2000, 6000)),
        ("offset,endTime", "0.25,0.75", "seconds", slice(2000, 6000)),
        ("Start Time,End Time", "0.25,0.75", "seconds", slice(2000, 6000)),
        ("segment_start,segment_end", "0.25,0.75", "seconds", slice(2000, 6000)),
    ],
)
def test_a_pair_of_columns_needs_its_unit(header, row, unit, part):
    path = csv(header, row, row)
    with pytest.raises(DataError, match=f"^a.csv: .*segment='{unit}'.*segment=False"):
        read(path, audio=True)
    assert_array_equal(read(path, segment=unit)[1]["audio"], CLIP[part])
    assert_array_equal(read(path, audio=True, segment=False)[1]["audio"], CLIP)
    assert "audio" not in read(path)[0]


@pytest.mark.parametrize(
    ("header", "row"), [("start_time,end_time", "70.5,71.5"), ("start", "3"), ("end,duration", "3,1")]
)
def test_columns_that_only_describe_a_clip(header, row):
    assert_array_equal(read(csv(header, row), audio=True)[0]["audio"], CLIP)


def test_samples_count_at_the_rate_of_the_file():
    found = read(csv("start,stop", "100,900"), segment="samples", sample_rate=16000)[0]["audio"]
    assert_array_equal(found, soxr.resample(CLIP[100:900], 8000, 16000))


def test_neighbours_in_seconds_share_no_sample_and_lose_none():
    source = read(csv("start,end", "0,0.10006", "0.10006,0.20012", "0.20012,1"), segment="seconds")
    assert [value for row in source for value in row["audio"]] == CLIP.tolist()


@pytest.mark.parametrize(
    ("header", "row", "unit", "cause"),
    [
        ("start,stop", "0,8001", "samples", "line 2: .*to 8001 samples runs past the end"),
        ("start,stop", "0,4000", "seconds", "line 2: .*past the end.*segment="),
        ("start,stop", "0.25,0.5", "samples", "line 2: 'start' is 0.25.*whole number"),
        ("start,duration", "0,1.0", "samples", "line 2: 'duration' is 1.0"),
        ("start,stop", "0.5,0.5", "seconds", "line 2: its segment stops at 0.5"),
        ("start,stop", "0:01,0:02", "seconds", "line 2: 'start' is '0:01'"),
        ("offset,start,stop", "0,1,2", "samples", "line 2: .*disagree"),
        ("text", "hello", "samples", "needs a column start"),
        ("start,stop", "0,1", True, "segment must be"),
    ],
)
def test_bad_segments(header, row, unit, cause):
    with pytest.raises(DataError, match=cause):
        read(csv(header, row), segment=unit)[0]


def test_a_folder_has_no_segments():
    with pytest.raises(DataError, match="segment= does not apply"):
        read(".", segment="seconds")


def test_speechbrains_cells():
    cells = [{"start": 10, "stop": 30}, {"start": 7000}, {"stop": 5}, {"start": 7990, "stop": 7990}]
    path = lines(*({"wav": {"file": "a.wav"} | cell} for cell in cells), {"wav": "a.wav"})
    assert GPUDataset(read(path, audio=True)).lengths_of("audio").tolist() == [20, 1000, 5, 10, 8000]
    with pytest.raises(DataError, match="always in samples"):
        read(path, segment="seconds")


def test_each_of_speechbrains_cells_has_its_own_part():
    row = {"mix": {"file": "a.wav", "start": 10, "stop": 30}, "clean": {"file": "a.wav", "start": 50, "stop": 70}}
    sample = read(lines(row), files={"clean": "{clean}"})[0]
    assert_array_equal([sample["audio"], sample["clean"]], [CLIP[10:30], CLIP[50:70]])
    assert sample["mix"] == row["mix"]


def test_the_flag(capsys):
    path = csv("start,stop", "0,10", "10,40")
    assert main(["pack", path, "out", "--audio"]) == 1
    assert "use --segment" in capsys.readouterr().err
    for flags, lengths in [(["--segment", "samples"], [10, 30]), (["--audio", "--segment", "false"], [8000, 8000])]:
        assert main(["pack", path, "out", "--force", *flags]) == 0
        assert GPUDataset.load("out").lengths_of("audio").tolist() == lengths
        capsys.readouterr()
        assert main(["inspect", path, "--json", *flags]) == 0
        exec(json.loads(capsys.readouterr().out)["code"], made := {})
        assert made["data"].lengths_of("audio").tolist() == lengths


@pytest.mark.parametrize("unit", [None, "seconds", "samples"])
@pytest.mark.parametrize(
    "header",
    ["start_ms,end_ms", "start_frame,end", "start,length", "offset,duration_ms", "onset_ms,offset", "from,to"],
)
def test_a_pair_that_is_not_understood_is_refused(header, unit):
    first, last = header.split(",")
    with pytest.raises(DataError, match=f"'{first}' and '{last}'.*Name them start and stop.*segment=False"):
        read(csv(header, "0,10", "10,20"), audio=True, segment=unit)
    assert_array_equal(read("a.csv", audio=True, segment=False)[1]["audio"], CLIP)
    assert_array_equal(read(csv("start,stop", "0,10", "10,20"), segment="samples")[1]["audio"], CLIP[10:20])


def test_a_unit_in_a_name_is_not_overruled():
    with pytest.raises(DataError, match="do so in samples"):
        read(csv("start_sec,end_sec", "0,1"), segment="samples")


def test_other_columns_leave_the_segment_alone():
    path = csv("offset,duration,start_time,end_time", *["0.25,0.5,70,71"] * 2)
    assert_array_equal(read(path, audio=True)[1]["audio"], CLIP[2000:6000])
    assert_array_equal(read(csv("from,to", "en,fr", "en,de"), audio=True)[1]["audio"], CLIP)
