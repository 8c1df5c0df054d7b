"""The commands on tars, on several channels, and on corpora with files that do not load."""

import json
from pathlib import Path

import numpy as np
import pytest

from gpuloader import DataError, GPUDataset
from gpuloader.sources import _audio, _opening, read
from tests.support.audio import noise, record
from tests.support.tars import clip, speech, tar

BAD = (0, 5, 6)


@pytest.fixture(params=["manifest", "tars", "parquet"])
def corpus(request):
    """The path of twelve clips, of which those in `BAD` are missing or cut."""
    members = speech(range(12))
    members |= {f"u{n}.flac": members[f"u{n}.flac"][:-30] for n in BAD}
    del members["u5.flac"]
    if request.param == "tars":
        return tar("a.tar", members)
    if request.param == "parquet":
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        cells = [{"bytes": members.get(f"u{n}.flac"), "path": f"u{n}.flac"} for n in range(12)]
        pq.write_table(pa.table({"audio": cells}), "a.parquet", row_group_size=5)
        return "a.parquet"
    for name, data in members.items():
        Path(name).write_bytes(data)
    Path("a.txt").write_text("".join(f"u{n}.flac|text\n" for n in range(12)))
    return "a.txt"


def assert_has_the_good_clips(data):
    assert [sample["audio"].tolist() for sample in data] == [clip(n).tolist() for n in range(12) if n not in BAD]


def as_json(printed):
    return json.JSONDecoder().raw_decode(printed)[0]


@pytest.mark.parametrize(("flags", "status"), [((), 1), (("--skip-bad",), 0)])
def test_inspect_lists_every_bad_file_and_reports_on_the_rest(run, corpus, flags, status):
    report = as_json(run("inspect", corpus, "--audio", "--json", *flags, status=status))
    assert (report["samples"], tuple(each["row"] for each in report["bad"])) == (9, BAD)
    exec(report["code"], made := {})
    assert_has_the_good_clips(made["data"])
    text = run("inspect", corpus, "--audio", *flags, status=status)
    assert all(f"\n  {each['file']}: {each['cause']}" in text for each in report["bad"])


def test_inspect_goes_on_past_half_and_past_other_rates(run):
    for n in range(15):
        record(f"wavs/{n:02}.wav", noise(800, n), 8000 if n else 16000)
    assert "other rate" in run("inspect", "wavs", "--audio", "--skip-bad")
    for path in sorted(Path("wavs").iterdir())[3:]:
        path.write_bytes(path.read_bytes()[:-9])
    text = run("inspect", "wavs", "--audio", "--skip-bad", status=1)
    assert (text.count("It is truncated"), "other rate" in text, "Once those samples" in text) == (12, True, True)


def test_inspect_decodes_a_sound_corpus_once_and_names_undecoded_members(run, monkeypatch):
    decoded, decode = [], _audio._read
    monkeypatch.setattr(_audio, "_read", lambda *arguments: decoded.append(1) or decode(*arguments))
    tar("0.tar.gz", speech(range(3)), "w:gz"), tar("1.tar.gz", speech(range(3, 5)), "w:gz")
    assert "Column 'flac' has recordings. Pass --audio" in run("inspect", "{0..1}.tar.gz")
    report = as_json(run("inspect", "{0..1}.tar.gz", "--audio", "--columns", "audio,text", "--json"))
    assert ([each["name"] for each in report["fields"]], report["bad"], len(decoded)) == (["audio", "text"], [], 5)
    exec(report["code"], made := {})
    assert made["data"][4]["audio"].tolist() == clip(4).tolist()


def test_inspect_and_preview_several_channels(run):
    pytest.importorskip("matplotlib")
    record("two/0.wav", noise(8000, 0, 2), 8000)
    record("two/1.wav", np.c_[noise(4000), np.ones(4000)], 8000)
    assert "use --channel" in run("inspect", "two", "--audio", status=1)
    report = as_json(run("inspect", "two", "--channel", "all", "--json", "--preview", "two.html"))
    assert (report["audio"][0]["hours"], report["fields"][0]["smallest_shape"]) == (1.5 / 3600, [2, 4000])
    assert [(each["problem"], each["samples"][0]["index"]) for each in report["suspects"]] == [("clipped", 1)]
    exec(report["code"], made := {})
    assert made["data"].lengths_of("audio").tolist() == [8000, 4000]
    assert "<img" in Path("two.html").read_text()
    run("pack", "two", "out", "--channel", "all", "--storage-dtype", "audio=int16")
    assert "clipped, 1 sample" in run("inspect", "out")


def test_each_part_checks_its_own_rows(run, corpus, monkeypatch):
    lengths, decode = set(), _audio._read
    monkeypatch.setattr(_audio, "_read", lambda sound, *rest: lengths.add(sound.frames) or decode(sound, *rest))
    for part in range(3):
        lengths.clear()
        packed = as_json(run("pack", corpus, "out", "--audio", "--skip-bad", "--part", f"{part}/3", "--json"))
        own = range(4 * part, 4 * part + 4)
        assert lengths == {len(clip(n)) for n in own if n != 5}
        assert [each["row"] for each in packed["skipped"]] == [n for n in BAD if n in own]
    assert_has_the_good_clips(GPUDataset.load("out-*"))


@pytest.mark.parametrize("flags", [("--storage-dtype", "float32", "--dtype", "float64"), ("--index", "a.index")])
def test_parts_agree_although_the_first_row_is_bad(run, corpus, flags):
    for part in range(2):
        run("pack", corpus, "out", "--audio", "--skip-bad", "--part", f"{part}/2", *flags)
    assert_has_the_good_clips(GPUDataset.load("out-*"))


def test_a_part_that_is_mostly_bad_is_refused(run, corpus):
    assert "at most half" in run("pack", corpus, "out", "--audio", "--skip-bad", "--part", "0/12", status=1)
    assert "3 rows are left out as bad" in run("pack", corpus, "out", "--audio", "--skip-bad")
    assert_has_the_good_clips(GPUDataset.load("out"))
    with pytest.raises(DataError):
        GPUDataset(read(corpus, audio=True))


def test_progress_covers_the_listing(run, monkeypatch):
    monkeypatch.setattr(_opening, "_QUIET_SECONDS", 0)
    tar("a.tar", speech(range(3)))
    assert "Listing" in run("pack", "a.tar", "out", "--audio", "--progress")
    assert "Listing" not in run("inspect", "a.tar", "--audio")
