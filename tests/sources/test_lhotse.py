"""Cuts, Shar folders and Kaldi folders that Lhotse wrote give Lhotse's own samples. Only this file imports it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader.sources import read
from tests.support.audio import noise, record

lhotse = pytest.importorskip("lhotse")
RATE = 22050


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recording(name, count=RATE, channels=None, rate=RATE):
    record(f"audio/{name}", noise(count, len(name), channels), rate)
    return lhotse.Recording.from_file(f"audio/{name}")


def cut(name, of, start, duration, *said, channel=0):
    supervisions = [
        lhotse.SupervisionSegment(f"{name}-{n}", of.id, n * 0.01, 0.01, channel, text, "en", speaker)
        for n, (text, speaker) in enumerate(said)
    ]
    kind = lhotse.MultiCut if isinstance(channel, list) else lhotse.MonoCut
    return kind(name, start, duration, channel, supervisions, recording=of)


@pytest.fixture
def cuts():
    mono, stereo = recording("mono.flac"), recording("stereo.flac", channels=2)
    sources = [
        lhotse.AudioSource("file", [3], "audio/mono.flac"),
        lhotse.AudioSource("file", [1, 2], "audio/stereo.flac"),
    ]
    spread = lhotse.Recording("spread", sources, RATE, RATE, 1.0)
    return lhotse.CutSet.from_cuts(
        [
            cut("whole", mono, 0, 1.0, ("é one", "ann")),
            cut("a.b/halves", mono, 0.01, 0.05, ("two", "ann"), ("three", "ann")),  # 220.5 and 1102.5 samples.
            cut("right", stereo, 0.33, 0.47, ("four", "ann"), ("five", "bob"), channel=1),
            cut("spread", spread, 0.2, 0.21, channel=2),
            cut("late", mono, 0.5, 0.7, ("six", "bob")),
        ]
    )


def assert_same(source, cuts):
    theirs = [each.load_audio()[0] for each in cuts]
    assert source.sample_rate == RATE
    assert source.lengths_of("audio").tolist() == list(map(len, theirs))
    for sample, each, audio in zip(source, cuts, theirs, strict=True):
        assert sample["id"] == each.id
        assert_array_equal(sample["audio"], audio)


@pytest.mark.parametrize("name", ["cuts.jsonl", "train.jsonl.gz"])
def test_cuts(cuts, name):
    cuts.to_file(name)
    for options in ({}, {"index": "i"}, {"index": "i"}, {"skip_bad": True}):
        assert_same(read(name, **options), cuts)
    assert_array_equal(read(name, channel="all")[2]["audio"], cuts[2].load_audio())
    assert read(name, columns=["id", "text"])[0] == {"id": "whole", "text": "é one"}
    data = GPUDataset(read(name))
    assert list(read(name)[0]) == ["id", "audio", "text", "speaker", "language"]
    assert [sample["text"] for sample in data] == ["é one", "two three", "four five", None, "six"]
    assert [sample["speaker"] for sample in data] == ["ann", "ann", None, None, "bob"]


@pytest.mark.parametrize(("kind", "size"), [("flac", 2), ("original", None)])
def test_shar(cuts, kind, size):
    cuts = cuts.subset(first=3) + cuts.subset(first=1).perturb_volume(0.5)
    os.mkdir("shar")
    cuts.to_shar("shar", {"recording": kind}, shard_size=size)
    theirs = list(lhotse.CutSet.from_shar(in_dir="shar"))
    Path("shar/cuts.000000.jsonl.gz.idx").write_bytes(bytes(8))
    for path, options in (("shar", {}), ("shar/cuts*.gz", {"index": "i"}), ("shar/cuts*.gz", {"index": "i"})):
        assert_same(read(path, **options), theirs)
    assert read("shar")[1]["text"] == "two three"


def test_shar_whose_files_do_not_belong_together(cuts):
    os.mkdir("shar")
    cuts.to_shar("shar", {"recording": "flac"}, shard_size=2)
    os.replace("shar/recording.000002.tar", "shar/recording.000001.tar")
    with pytest.raises(DataError, match=r"000001.jsonl.gz, line 1, cut 'right': .*000001.tar has 'late.flac' in its"):
        read("shar", skip_bad=True)
    os.remove("shar/cuts.000001.jsonl.gz")
    with pytest.raises(DataError, match=r"recording\.000001\.tar: the file of cuts with its number is missing"):
        read("shar")
    os.remove("shar/recording.000001.tar")
    with pytest.raises(DataError, match=r"recording\.000002\.tar: it cannot be opened"):
        read("shar")


def test_a_cut_with_no_recording_or_no_file_is_a_bad_row(cuts):
    cuts = lhotse.CutSet.from_cuts([lhotse.MonoCut("none", 0, 1, 0), *cuts])
    os.mkdir("shar")
    cuts.to_shar("shar", {"recording": "flac"})
    assert_same(read("shar", skip_bad=True), list(lhotse.CutSet.from_shar(in_dir="shar"))[1:])
    cuts.to_file("cuts.jsonl")
    os.remove("audio/stereo.flac")
    with pytest.raises(DataError, match=r"(?s)3 rows are bad.*line 1, cut 'none': it has no recording.*Pass root="):
        read("cuts.jsonl")
    os.renames("audio", "moved/audio")
    assert [each.row for each in read("cuts.jsonl", root="moved", skip_bad=True).skipped] == [0, 3, 4]


def test_channels_of_a_multi_cut():
    both = cut("both", recording("stereo.wav", channels=2), 0.1, 0.2, channel=[0, 1])
    lhotse.CutSet.from_cuts([both]).to_file("cuts.jsonl")
    assert_array_equal(read("cuts.jsonl", channel=1)[0]["audio"], both.load_audio()[1])
    assert_array_equal(read("cuts.jsonl", channel="mean")[0]["audio"], both.load_audio().mean(0))
    assert_array_equal(read("cuts.jsonl", channel="all")[0]["audio"], both.load_audio())
    with pytest.raises(DataError, match="it has 2 channels"):
        read("cuts.jsonl")[0]
    with pytest.raises(DataError, match="cut 'both': it has no channel 2"):
        read("cuts.jsonl", channel=2)


def test_rates_and_libriheavys_text():
    cuts = [cut("a", recording("a.wav", 8000, rate=8000), 0.5, 0.25, (None, "x")), cut("b", recording("b.wav"), 0, 1)]
    cuts[0].supervisions[0].custom = {"texts": ["As printed.", "AS HEARD"]}
    lhotse.CutSet.from_cuts(cuts).to_file("cuts.jsonl")
    with pytest.raises(DataError, match="line 2, cut 'b': its rate is 22050 Hz, but earlier cuts have 8000"):
        read("cuts.jsonl")
    source = read("cuts.jsonl", sample_rate=16000)
    assert source.lengths_of("audio").tolist() == [len(each["audio"]) for each in source] == [4000, 16000]
    assert source[0]["text"] == "As printed."


def with_source(kind, text):
    sources = [lhotse.AudioSource(kind, [0], text)]
    return lambda each: lhotse.utils.fastcopy(each, recording=lhotse.utils.fastcopy(each.recording, sources=sources))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda each: each.pad(2.0), "it is a 'MixedCut'"),
        (lambda each: lhotse.cut.PaddingCut("pad", 1.0, RATE, 0.0, num_samples=RATE), "it is a 'PaddingCut'"),
        (lambda each: each.perturb_volume(2), r"the transforms \['Volume'\]"),
        (with_source("command", "touch ran"), "'command' 'touch ran', but no command is run"),
        (with_source("file", "pipe:touch ran"), "no command is run"),
        (with_source("url", "file:///a.wav"), "no address is fetched"),
    ],
)
def test_what_is_refused_by_name(cuts, change, message):
    for line, listed in enumerate(([change(cuts[0])], [cuts[1], change(cuts[0])]), 1):
        Path("cuts.jsonl").write_text("".join(json.dumps(each.to_dict()) + "\n" for each in listed))
        with pytest.raises(DataError, match=f"cuts.jsonl, line {line}, cut '.*{message}"):
            read("cuts.jsonl", skip_bad=True)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("value", [None, "x", -1, [], {"a": 1}, 1e300])
def test_a_garbled_cut_is_refused_with_its_line(cuts, value):
    good = cuts[0].to_dict()
    changes = [{key: value} for key in ("type", "start", "duration", "channel")]
    changes += [{"recording": good["recording"] | {key: value}} for key in ("sources", "sampling_rate")]
    for bad in [value, *(good | change for change in changes)]:
        Path("cuts.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(bad)}\n")
        with pytest.raises(DataError, match=r"cuts\.jsonl, line 2"):
            read("cuts.jsonl")


def test_cuts_are_streamed_by_their_lengths(cuts):
    cuts.to_file("cuts.jsonl")
    theirs = {each.id: each.load_audio()[0] for each in cuts}
    for batch in DataLoader(read("cuts.jsonl"), max_tokens=RATE, shuffle=True):
        assert batch["audio"].numel() <= RATE
        for name, row, length in zip(batch["id"], batch["audio"], batch["audio_lengths"], strict=True):
            assert_array_equal(row[:length].cpu(), theirs.pop(name))
    assert not theirs


def test_a_kaldi_folder():
    recordings = lhotse.RecordingSet.from_recordings([recording("a.wav"), recording("bb.wav")])
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(f"u{n}", name, 0.2 * n, 0.4, 0, f"say  {n}", "en", f"s{n % 2}")
        for n, name in enumerate(["bb", "a", "bb"])
    )
    lhotse.kaldi.export_to_kaldi(recordings, supervisions, "data")
    source = read("data")
    for sample, each in zip(source, supervisions, strict=True):
        theirs = recordings[each.recording_id].load_audio(offset=each.start, duration=each.duration)
        assert_array_equal(sample.pop("audio"), np.squeeze(theirs))
        assert sample == {"id": each.id, "text": each.text, "speaker": each.speaker, "language": "en"}


def test_shar_cuts_that_were_trimmed_after_their_tar_was_written(cuts):
    os.mkdir("shar")
    cuts.subset(first=2).to_shar("shar", {"recording": "flac"}, shard_size=5)
    first, second = lhotse.CutSet.from_file(path := "shar/cuts.000000.jsonl.gz")
    lhotse.CutSet.from_cuts([first.truncate(offset=0.2, duration=0.3, preserve_id=True), second]).to_file(path)
    assert_same(read("shar"), list(lhotse.CutSet.from_shar(in_dir="shar")))


def test_a_glob_does_not_join_splits(cuts):
    cuts.to_file("cuts_train.jsonl"), cuts.to_file("cuts_dev.jsonl")
    with pytest.raises(DataError, match="splits dev, train"):
        read("cuts_*.jsonl")
