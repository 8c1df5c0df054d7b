"""Manifests that name recordings or fill templates, laid out as the usual corpora ship."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuloader import DataError, GPUDataset
from gpuloader.sources import read
from tests.sources.files import columns, mel
from tests.support.audio import noise, record, soundfile, soxr

CLIPS = [noise(16000, 0), noise(12345, 1)]


@pytest.fixture(autouse=True)
def _wavs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record("wavs/007.wav", CLIPS[0])
    record("wavs/12.wav", CLIPS[1])


def manifest(text, name="list.txt"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def lines(*rows):
    return manifest("".join(json.dumps(row) + "\n" for row in rows), "list.json")


def others(source, clips=CLIPS):
    """The columns, once the audio has been checked."""
    found = columns(source)
    assert found.pop("audio") == [clip.tolist() for clip in clips]
    return found


def test_lj_speech():
    path = manifest('007|"In 1455, he|"In fourteen, he\n12|said."|said."\n', "metadata.csv")
    source = read(path, names=("id", "raw", "text"), files={"audio": "wavs/{id}.wav"})
    assert source.sample_rate == 16000
    assert others(source) == {
        "id": ["007", "12"],
        "raw": ['"In 1455, he', 'said."'],
        "text": ['"In fourteen, he', 'said."'],
    }


def test_a_vits_filelist_keeps_its_paths_as_text():
    path = manifest("wavs/007.wav|3|One.\nwavs\\12.WAV|4|Two.\n")
    text = columns(read(path))
    assert text["column1"] == ["wavs/007.wav", "wavs\\12.WAV"]
    assert others(read(path, audio=True)) == text
    found = others(read(path, names=("audio", "speaker", "text"), audio=True))
    assert list(found) == ["path", "speaker", "text"]


def test_a_first_line_that_names_any_kind_of_recording_is_data():
    Path("list.txt").write_text("a.aiff|yes\nb.aiff|no\n")
    assert read("list.txt")[0] == {"column1": "a.aiff", "column2": "yes"}


def test_common_voice():
    record("clips/a.mp3", CLIPS[0], 48000)
    record("clips/b.mp3", CLIPS[1], 32000)
    header = "client_id\tpath\tsentence\tup_votes\tdown_votes\tage\tgender\taccents\tvariant\tlocale\tsegment\n"
    path = manifest(f'{header}9f\ta.mp3\t"No\t2\t0\t\t\t\t\ten\t\n3c\tb.mp3\tYes\t3\t1\tteens\t\t\t\ten\t\n', "dev.tsv")
    clips = [soxr.resample(*soundfile.read(f"clips/{name}.mp3", dtype="float32"), 16000) for name in "ab"]
    for options in ({"root": "clips"}, {"files": {"audio": "clips/{path}"}}):
        source = read(path, sample_rate=16000, **options)
        assert [(each["path"], each["sentence"]) for each in source] == [("a.mp3", '"No'), ("b.mp3", "Yes")]
        np.testing.assert_allclose(source[1]["audio"], clips[1], atol=1e-6)
        assert GPUDataset(source).lengths_of("audio").tolist() == [*map(len, clips)]


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_nemo_segments(kind):
    rows = [
        ("wavs/12.wav", None, 0.77, CLIPS[1]),
        ("wavs/007.wav", None, 0.5, CLIPS[0][:8000]),
        ("wavs/007.wav", 0.25, 0.5, CLIPS[0][4000:12000]),
        ("wavs/12.wav", 0.5, 0.28, CLIPS[1][8000:]),
        ("wavs/007.wav", 0, 0.99, CLIPS[0][:15840]),
    ]
    if kind == "json":
        path = lines(
            *({"audio_filepath": a, "duration": c} | ({} if b is None else {"offset": b}) for a, b, c, _ in rows)
        )
    else:
        text = "".join(f"{a},{'' if b is None else b},{c}\n" for a, b, c, _ in rows)
        path = manifest(f"audio_filepath,offset,duration\n{text}", "list.csv")
    source = read(path, audio=True)
    assert others(source, [row[3] for row in rows])["offset"] == [0, 0, 0.25, 0.5, 0]
    assert GPUDataset(source).batch([0, 2])["offset"].tolist() == [0, 0.25]


def test_the_columns_of_a_segment_may_be_in_capitals():
    source = read(manifest("WAV,OFFSET,Duration\nwavs/007.wav,0.25,0.5\n", "list.csv"), audio=True)
    assert_array_equal(source[0]["audio"], CLIPS[0][4000:12000])


def test_an_offset_alone_runs_to_the_end_and_a_duration_alone_cuts_nothing():
    assert_array_equal(read(lines({"wav": "wavs/007.wav", "offset": 0.5}), audio=True)[0]["audio"], CLIPS[0][8000:])
    assert_array_equal(read(lines({"wav": "wavs/007.wav", "duration": 0.5}), audio=True)[0]["audio"], CLIPS[0])


@pytest.mark.parametrize(
    ("offset", "duration", "cause"),
    [
        (0.6, 0.5, r"007\.wav: the segment from 0\.6 s to 1\.1 s runs past the end"),
        (1.0, 0.01, "past the end"),
        (-1, 0.5, "'offset' is -1"),
        ("0:01", 0.5, "'offset' is '0:01'"),
        (0, float("nan"), "'duration' is nan"),
        (0, 0, "'duration' is 0"),
    ],
)
def test_bad_segments(offset, duration, cause):
    with pytest.raises(DataError, match=f"list.json, line 1: .*{cause}"):
        read(lines({"wav": "wavs/007.wav", "offset": offset, "duration": duration}), audio=True)[0]


ROWS = [{"id": "a.wav", "wav": "wavs/007.wav", "length": 1.0}, {"id": "b.wav", "wav": "wavs/12.wav", "length": 0.8}]
BY_ID = {row["id"]: {"wav": row["wav"], "length": row["length"]} for row in ROWS}
SAVED = {
    "speechbrain.csv": "id,wav,length\na.wav,wavs/007.wav,1.0\nb.wav,wavs/12.wav,0.8\n",
    "speechbrain.json": json.dumps(BY_ID, indent=2),
    "compact.json": json.dumps(BY_ID),
    "list.json": json.dumps(ROWS),
    "indented.JSON": json.dumps(ROWS, indent=2),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_speechbrain_and_other_json_gzipped_or_not(name, encoding):
    Path(name).write_bytes(data := SAVED[name].encode(encoding))
    Path(f"{name}.gz").write_bytes(gzip.compress(data))
    for path in (name, f"{name}.gz"):
        assert others(read(path, audio=True)) == {key: [row[key] for row in ROWS] for key in ROWS[0]}


@pytest.mark.parametrize("count", [1, 2])
def test_a_mapping_on_one_line_is_rows(count):
    rows = dict(list(BY_ID.items())[:count])
    assert list(read(manifest(json.dumps(rows), "a.json"))) == ROWS[:count]
    assert list(read(manifest(json.dumps(rows), "a.jsonl"))) == [rows]


@pytest.mark.parametrize(
    "row", [{"a": {"x": 1}, "b": {"y": 2}}, {"n": 1, "meta": {"x": 1}}, {"wav": "a.wav", "words": [{"x": 1}, {"x": 2}]}]
)
def test_one_row_stays_one(row):
    assert list(read(manifest(json.dumps(row), "a.json"))) == [row]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", ": the manifest has no rows"),
        ("3", ": it holds only 3"),
        ('[{"a": 1}, 2]', ", row 2: expected an object"),
        ('[{"a": 1}, {"b": 2}]', ", row 2: it lacks the key 'a'"),
        ('[\n{"a": 1},\n{"a": }]', ", line 3: invalid JSON"),
        ('{"a": \n{"a": 1}', ", line 1: invalid JSON"),
        ('{\n"x": {"a": 1}, "x": {"a": 2}}', ", line 1: .*'x' is given twice"),
        ('{\n"x": {"id": "y"}}', ", row 1: .*has the id 'y'"),
        ("[" * 10**5, ", line 1: it is nested"),
        ('{"x": {"a": 1}, "y": {"a": 1, "b": 2}}', ", row 1: it lacks the key 'b'"),
        ('{"version": 1, "data": [{"a": 1}, {"a": 2}]}', ", row 1: expected an object.*name it .jsonl"),
        ('{"text": {"0": "a", "1": "b"}, "n": {"0": 1, "1": 2}}', ": 'text' maps row numbers.*orient='records'"),
    ],
    ids=range(12),
)
def test_bad_json(text, cause):
    with pytest.raises(DataError, match=f"^a.json{cause}"):
        read(manifest(text, "a.json"))


def test_fastspeech2_templates_take_cells_as_written():
    for n, (speaker, name) in enumerate([("19", "1.50"), ("26", "2.0")]):
        np.save(f"{speaker}-mel-{name}.npy", mel(n))
        np.save(f"{speaker}-pitch-{name}.npy", mel(n)[:, 0])
    path = manifest("1.50|19|{HH AY1}|Hi.\n2.0|26|{OW1}|Oh.\n")
    files = {name: f"{{speaker}}-{name}-{{id}}.npy" for name in ("mel", "pitch")}
    source = read(path, names=("id", "speaker", "phones", "text"), files=files)
    assert (source.sample_rate, list(source[0])) == (None, ["id", "speaker", "phones", "text", "mel", "pitch"])
    assert_array_equal(source[1]["mel"], mel(1))
    assert_array_equal(source[0]["pitch"], mel(0)[:, 0])


def test_a_second_column_of_recordings_is_loaded_by_a_template():
    path = lines({"clean": "12.wav", "noisy": "wavs/007.wav"})
    found = others(read(path, files={"clean": "wavs/{clean}"}), CLIPS[:1])
    assert found == {"path": ["wavs/12.wav"], "clean": [CLIPS[1].tolist()], "noisy": ["wavs/007.wav"]}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"audio": "wavs/{di}.wav"}, "unknown column 'di'.*The choices are: 'id'"),
        ({"audio": "wavs/{id:03d}.wav"}, "unknown column 'id:03d'"),
        ({"audio": "{id.__class__}.wav"}, "Only a plain"),
        ({"audio": "wavs/{gain}.wav"}, "line 1: .*found 0.5"),
        ({"audio": "wavs/{id}"}, "line 1: .*'wavs/12', which does not end in"),
        ({"gain": "wavs/{id}.wav"}, "a column has that name"),
        ({"audio": "{id}.wav", "mel": "{id}.npy"}, "2 files are missing:\n  line 1: 12.wav\n  line 1: 12.npy"),
        ({}, "none of the columns .* names audio files.*files="),
    ],
)
def test_bad_templates(files, cause):
    with pytest.raises(DataError, match=f"^list.json.*{cause}"):
        read(lines({"id": 12, "gain": 0.5}), files=files, audio=True)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("touch ran; cat wavs/12.wav |", "does not end in"),
        ("touch ran | cat wavs/12.wav", "1 file is missing"),
        ("file:///wavs/12.wav", "1 file is missing"),
        ("{data_root}/12.wav", "write out or remove {data_root}"),
    ],
)
def test_a_cell_is_only_a_path(cell, cause):
    with pytest.raises(DataError, match=cause):
        read(lines({"wav": "wavs/12.wav"}, {"wav": cell}), audio=True)
    assert not Path("ran").exists()
