"""Kaldi's data folders are joined by id, cut as extract-segments cuts them, and never run a command."""

import os
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from gpuloader import DataError
from gpuloader.sources import read
from tests.support.audio import encoded, noise, record


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(wav, **tables):
    os.makedirs("data", exist_ok=True)
    for name, text in {"wav.scp": wav, **tables}.items():
        Path("data", name).write_text(text, encoding="utf-8")
    return "data"


def test_tables_are_joined_by_id_and_paths_start_from_the_working_folder():
    clips = [record("w/a b.flac", noise(500)), record("w/7.wav", noise(700, 1))]
    folder("a\tw/a b.flac \r\n\n007 w/7.wav\n", text="007\na 我\u3000们 1.50|\n", utt2spk="007 01\na 02\n")
    source = read("data", index="data/index")
    assert [[sample[key] for key in ("id", "text", "speaker")] for sample in source] == [
        ["a", "我\u3000们 1.50|", "02"],
        ["007", "", "01"],
    ]
    assert source.lengths_of("audio").tolist() == [500, 700]
    os.renames("w", "moved/w")
    for sample, clip in zip(read("data", root="moved"), clips, strict=True):
        assert_array_equal(sample["audio"], clip)


@pytest.mark.parametrize("options", [{}, {"index": "i"}, {"skip_bad": True}])
def test_segments_are_rounded_and_clipped_as_kaldi_does(options):
    mono, stereo = record("m.wav", noise(22050), 22050), noise(22050, 1, 2)
    Path("x.ark").write_bytes(b"o " + (first := encoded(mono[:9], 22050)) + b"s " + encoded(stereo, 22050) + b"next ")
    segments = "half m 0.01 0.05\nend m 0.9 -1\nlate m 0.5 1.49\nright s 0.1 0.2 1\nleft s 0 -1 0\n"
    source = read(folder(f"m m.wav\ns x.ark:{len(first) + 4}\n", segments=segments), **options)
    expected = [mono[221:1103], mono[19845:], mono[11025:], stereo[2205:4410, 1], stereo[:, 0]]
    assert source.lengths_of("audio").tolist() == list(map(len, expected))
    for sample, clip in zip(source, expected, strict=True):
        assert_array_equal(sample["audio"], clip)


@pytest.mark.parametrize(
    "entry", ["touch ran |", "sox a.wav -t wav - speed 0.9|  ", "-", "pipe:touch ran", "x://a.wav"]
)
def test_a_command_is_refused_with_its_line(entry):
    record("a.wav", noise(100))
    with pytest.raises(DataError, match=r"wav\.scp, line 2: .* no command is run"):
        read(folder(f"a a.wav\nb {entry}\nc a.wav\n"), skip_bad=True)
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("segment", "text", "cause"),
    [
        ("z a 0 1.6", "z .", "runs past the end of the recording, at 1 s"),
        ("z a 1.1 -1", "z .", "is empty"),
        ("z other 0 1", "z .", "wav.scp has no line for its recording 'other'"),
        ("z gone 0 1", "z .", "'gone.wav': there is no such file"),
        ("z off 0 1", "z .", "a.wav:5: no whole WAV file starts at this offset"),
        ("z junk 0 1", "z .", "not audio"),
        ("z a 0 1", "", "text has no line for it"),
        ("", "z .", "segments has no line for it"),
    ],
)
def test_bad_utterances_are_an_error_or_are_skipped(segment, text, cause):
    record("a.wav", noise(16000))
    scp = "a a.wav\ngone gone.wav\noff a.wav:5\njunk data/text\n"
    folder(scp, segments=f"x a 0 0.5\ny a 0.5 1\n{segment}", text=f"x .\ny .\n{text}")
    with pytest.raises(DataError, match=f"line 3, utterance 'z': .*{cause}"):
        read("data")
    source = read("data", skip_bad=True, index="i")
    assert [sample["id"] for sample in source] == ["x", "y"]
    assert cause in source.skipped[0].cause


@pytest.mark.parametrize("line", ["y a 0", "y a 1 0.5", "y a 0,5 1", "y a nan 1", "y a 0 1 A", "x a 0 1"])
def test_a_garbled_table_is_refused_with_its_line(line):
    record("a.wav", noise(16000))
    with pytest.raises(DataError, match=r"segments, line 2: (found|the id 'x' is on line 1 too)"):
        read(folder("a a.wav\n", segments=f"x a 0 1\n{line}\n"), skip_bad=True)
