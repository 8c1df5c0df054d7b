"""What a source knows without decoding: its lengths and its bad rows, and the index that keeps them."""

import errno
import gc
import json
import math
import os
import pickle
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from gpuloader import DataError, GPUDataset
from gpuloader.sources import _audio, _opening, _read, read
from gpuloader.sources._values import compact, joined
from tests.sources.files import saved
from tests.support import processes
from tests.support.audio import encoded, noise, record
from tests.support.tars import clip, speech, tar


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def calls(monkeypatch):
    """The names of the costly steps that were taken."""
    found = []

    def spy(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **options: found.append(name) or original(*given))

    spy(_read, "_listed"), spy(_audio.Decoder, "length"), spy(_audio.Decoder, "decode")
    return found


def manifest(rows):
    Path("m.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "m.jsonl"


def contents(source):
    return [{key: np.asarray(value).tolist() for key, value in sample.items()} for sample in source]


def decoded_lengths(source):
    return np.array([len(sample["audio"]) for sample in source])


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 48000])
def test_lengths_from_headers_are_exact(rate, calls):
    kinds = [("wav", 44100), ("flac", 16000), ("mp3", 32000), ("ogg", 22050), ("wav", 8000)]
    for n in range(20):
        record(f"x/{n}.{kinds[n % 5][0]}", noise(3001 + 37 * n), kinds[n % 5][1])
    source = read("x", sample_rate=rate)
    lengths = source.lengths_of("audio")
    assert "decode" not in calls
    assert lengths.tolist() == source._longest("audio").tolist() == decoded_lengths(source).tolist()


@pytest.mark.parametrize("rate", [None, 22050])
@pytest.mark.parametrize(
    ("written", "headers", "error"),
    [
        (lambda seconds: seconds, 16, 0),
        (lambda seconds: round(seconds, 2), 16, 0.005),
        (lambda seconds: int(seconds * 1000) / 1000, 16, 0.001),
        (lambda seconds: round(seconds, 1), 30, 0),
        (lambda seconds: seconds * 1000, 31, 0),
        (lambda seconds: f"{seconds} s", 30, 0),
    ],
    ids=["exact", "rounded", "truncated", "coarse", "milliseconds", "text"],
)
def test_durations_spare_the_headers_and_bound_the_lengths(written, headers, error, rate, calls):
    clips = [record(f"{n}.wav", noise(2001 + 137 * n)) for n in range(30)]
    path = manifest({"wav": f"{n}.wav", "duration": written(len(each) / 16000)} for n, each in enumerate(clips))
    source = read(path, audio=True, sample_rate=rate)
    lengths, real = source.lengths_of("audio").numpy(), decoded_lengths(source)
    assert headers <= calls.count("length") <= headers + 4  # Those that look rounder than the rest are compared too.
    assert abs(lengths - real).max() <= error * source.sample_rate + bool(error)
    assert (source._longest("audio") >= real).all()
    assert (source._longest("audio") <= real + 3 * error * source.sample_rate + 2).all()


@pytest.mark.parametrize("rate", [None, 44100])
@pytest.mark.parametrize(
    ("row", "unit"),
    [
        (lambda n: {"offset": n / 77, "duration": 0.1 + n / 131}, None),
        (lambda n: {"start": n / 77, "end": 0.1 + n / 53 if n else -1}, "seconds"),
        (lambda n: {"start": n, "stop": 100 + 7 * n}, "samples"),
        (lambda n: {"duration": 0.96} | ({"offset": 0.01} if n else {}), None),
    ],
    ids=range(4),
)
def test_lengths_of_segments(row, unit, rate):
    record("a.wav", noise(8000), 8000)
    source = read(manifest({"wav": "a.wav"} | row(n) for n in range(40)), audio=True, segment=unit, sample_rate=rate)
    real = decoded_lengths(source)
    assert (source._longest("audio") >= real).all()
    assert abs(source.lengths_of("audio").numpy() - real)[1:].max() <= (7 if rate else 0)


def test_lengths_of_arrays_and_lists():
    for n in (3, 5):
        np.save(f"{n}.npy", np.ones((4, n))), np.savez(f"{n}.npz", f0=np.ones(2 * n))
    source = read(manifest({"mel": f"{n}.npy", "more": f"{n}.npz", "ids": [1] * n, "text": "a"} for n in (3, 5)))
    assert [source.lengths_of(field).tolist() for field in ("mel", "ids", "more.f0")] == [[3, 5], [3, 5], [6, 10]]
    with pytest.raises(DataError, match="'text' has no lengths"):
        source.lengths_of("text")
    with pytest.raises(DataError, match="Did you mean 'mel'"):
        source.lengths_of("mels")


def corpus(kind):
    """Six recordings, of which rows 0 and 3 are bad."""
    data = [encoded(clip(n), kind="FLAC") for n in range(6)]
    data[0], data[3] = b"junk" * 20, data[3][:-50]
    Path("x").mkdir()
    if kind == "parquet":
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        cells = [{"bytes": each if n else None, "path": f"{n}.flac"} for n, each in enumerate(data)]
        pq.write_table(pa.table({"audio": cells, "n": range(6)}), "x/a.parquet", row_group_size=2)
    elif kind == "tar":
        tar("x/a.tar", {f"{n}.flac": each for n, each in enumerate(data)})
    else:
        for n in range(kind == "manifest", 6):
            Path(f"x/{n}.flac").write_bytes(data[n])
    return manifest({"wav": f"x/{n}.flac"} for n in range(6)) if kind == "manifest" else "x"


@pytest.mark.parametrize("kind", ["folder", "manifest", "tar", "parquet"])
def test_bad_rows_are_left_out_once_and_for_all(kind, calls, capsys):
    path, clips = corpus(kind), [clip(n).tolist() for n in (1, 2, 4, 5)]
    with pytest.raises(DataError):
        list(read(path, audio=True))
    for options in ({}, {"index": "x/a.index"}, {"index": "x/a.index"}):
        calls.clear()
        source = read(path, audio=True, skip_bad=True, **options)
        assert source.lengths_of("audio").tolist() == [*map(len, clips)]
        costly = set(calls)
        assert capsys.readouterr().err.count("skipped 2 of 6 rows") == 1
        assert [each.row for each in source.skipped] == [0, 3]
        assert ("row 3" if kind == "parquet" else "3.flac") in source.skipped[1].file
        assert "again" in source.skipped[1].cause
        assert [sample["audio"].tolist() for sample in pickle.loads(pickle.dumps(source))] == clips
        data = GPUDataset(source, device="cpu")
        assert [data[n]["audio"].tolist() for n in range(len(data))] == clips
        assert kind != "parquet" or data.batch(range(4))["n"].tolist() == [1, 2, 4, 5]
    assert costly == ({"_listed"} if kind == "parquet" else set())


def test_bad_arrays_are_skipped_too():
    np.save("a.npy", np.ones(2)), Path("b.npy").write_bytes(b"junk"), np.save("c.npy", np.ones(3))
    source = read(".", skip_bad=True)
    assert ([len(each["data"]) for each in source], source.lengths_of("data").tolist()) == ([2, 3], [2, 3])


def test_skip_bad_hides_no_wrong_option_and_no_ruined_corpus():
    record("x/a.wav", noise(9)), record("x/b.wav", noise(9)), record("x/c.wav", noise(9, channels=2), 8000)
    with pytest.raises(DataError, match="channel="):
        read("x", audio=True, skip_bad=True)
    with pytest.raises(DataError, match="sample_rate="):
        read("x", channel=0, skip_bad=True)
    path = manifest({"wav": name} for name in ("a.wav", "x/a.wav", "b.wav"))
    with pytest.raises(DataError, match=r"of 3, 2 rows are bad:\n.*line 1: a\.wav(?s:.*)at most half"):
        read(path, audio=True, skip_bad=True)
    with pytest.raises(DataError, match="would leave nothing"):
        read(path, audio=True, skip_bad=True, root="elsewhere")


def test_an_index_is_a_saved_dataset_and_gives_the_same_samples(calls):
    tar("a.tar", {"a.wav": encoded(noise(8000)), "m.npy": saved(np.save, np.ones(2))})
    row = {"wav": "a.wav", "mel": "m.npy", "offset": 0.1, "duration": 0.2, "ids": [1, 2], "meta": {"a": None}}
    path = manifest([row | {"ok": True, "text": "é\ud800"}, row | {"ok": False, "text": ""}])
    expected = contents(plain := read(path, tars="a.tar", audio=True))
    for listed in (1, 0):
        calls.clear()
        source = read(path, tars="a.tar", audio=True, index="i")
        assert (calls.count("_listed"), contents(source), source._digest()) == (listed, expected, plain._digest())
    stored = GPUDataset.load("i", device="cpu")[1]
    assert (stored["wav"], stored["ids"].tolist(), stored["audio:length"]) == ("a.wav", [1, 2], 3200)


@pytest.mark.parametrize(
    "change",
    [
        lambda: tar("x/1.tar", speech([7, 8])) and os.utime("x/1.tar", (1, 1)),
        lambda: tar("x/2.tar", speech([9])) and None,
        lambda: os.remove("x/0.tar"),
        lambda: {"sample_rate": 8000},
        lambda: os.truncate("x/i.index", 900),
        lambda: os.truncate("x/i.index", 0),
        lambda: Path("x/i.index").write_bytes(Path("x/i.index").read_bytes().replace(b"line 0", b"line 9")) and None,
    ],
    ids=["rewritten", "added", "removed", "option", "cut", "empty", "damaged"],
)
def test_an_index_is_made_again(change, calls):
    tar("x/0.tar", speech([0])), tar("x/1.tar", speech([1, 2]))
    read("x", audio=True, index="x/i.index")
    options = {"audio": True} | (change() or {})
    expected = read("x", **options)
    for listed in (1, 0):
        calls.clear()
        source = read("x", index="x/i.index", **options)
        assert calls.count("_listed") == listed
        assert contents(source) == contents(expected)
        assert source.lengths_of("audio").tolist() == expected.lengths_of("audio").tolist()
        read("x", index="x/another.index")


def test_an_index_follows_the_files_that_a_manifest_names():
    record("a.wav", noise(9)), record("b.wav", noise(8))
    path = manifest({"wav": f"{name}.wav"} for name in "abc")
    for name, lengths in [("b", [9, 20]), ("c", [9, 20, 20]), ("a", [20, 20, 20])]:
        record(f"{name}.wav", noise(20))
        assert read(path, audio=True, skip_bad=True, index="i").lengths_of("audio").tolist() == lengths


def test_no_other_file_is_replaced():
    path = tar("a.tar", speech([0]))
    GPUDataset([{"x": 1}]).save("data")
    for index, cause in [(path, "not an index"), ("data", "not an index"), ("no/i", "folder does not exist")]:
        with pytest.raises(DataError, match=cause):
            read(path, index=index)
    assert (len(read(path)), len(GPUDataset.load("data"))) == (1, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_many_processes_list_once_and_a_kill_leaves_the_old_index(tmp_path):
    tar("a.tar", speech(range(40)))
    processes.script(
        f"""
        import multiprocessing, os, signal
        from pathlib import Path
        from gpuloader._saved import atomic
        from gpuloader.sources import _read, read

        os.chdir({str(tmp_path)!r})
        listed = _read._listed
        _read._listed = lambda *given: Path(f"listed-{{os.getpid()}}").touch() or listed(*given)

        def codes(count, **options):
            def rank():
                assert len(read("a.tar", audio=True, index="i", **options)) == 40
            ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(count)]
            [each.start() for each in ranks], [each.join() for each in ranks]
            return [each.exitcode for each in ranks]

        assert codes(4) == [0] * 4 and len(list(Path().glob("listed-*"))) == 1
        old, sync = Path("i").read_bytes(), atomic.sync
        atomic.sync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        assert codes(1, sample_rate=8000) == [-9] and Path("i").read_bytes() == old
        atomic.sync = sync
        assert codes(2, sample_rate=8000) == [0] * 2 and Path("i").read_bytes() != old
        """
    )


def test_a_spawned_worker_maps_the_index(monkeypatch):
    source = read(tar("a.tar", speech(range(200))), audio=True, index="i")
    whole = pickle.dumps(source)
    with monkeypatch.context() as patch:
        patch.setattr("multiprocessing.context.get_spawning_popen", object)
        small = pickle.dumps(source)
    assert len(small) < 2000 < len(whole)
    assert contents(pickle.loads(small)) == contents(source)
    read("a.tar", index="i")
    with pytest.raises(DataError, match="index has changed"):
        pickle.loads(small)
    assert len(pickle.loads(whole)) == 200


def test_a_long_listing_shows_a_bar_on_a_terminal_only(monkeypatch, capsys):
    paths = [tar(f"{n}.tar", speech([n])) for n in range(3)]
    monkeypatch.setattr(_opening, "_QUIET_SECONDS", 0)
    assert (len(read(paths, audio=True, index="i")), capsys.readouterr().err) == (3, "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert len(read(paths, audio=True, index="j")) == 3
    assert re.search(r"(?s)Listing.*1/3.*Measuring.*1/3", capsys.readouterr().err)


def test_rows_are_not_python_objects():
    members = {}
    for n in range(800):
        members |= {f"{n:04}.flac": b"", f"{n:04}.json": b'{"text": "", "duration": 1.5, "speaker": 7}'}
    read(path := tar("a.tar", members))
    tracemalloc.start()
    try:
        source = read(path, sample_rate=16000)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 100 * len(source)
    finally:
        tracemalloc.stop()


COLUMNS = [
    [0, -1, 2**15, -(2**31) - 1],
    [1, 2**63, -(2**63)],
    [0.1, math.inf, -0.0],
    [0.5, 2**53 + 1],
    [True, False],
    [True, 1, None],
    ["", "é\ud800", "1", None],
    [[], [1, 2**40], [3]],
    [[0.5], [], [1.5, 2.0]],
    [[1, 0.5], [True], [None, 0.5]],
    [[], []],
    [[[1], []], {"a": {"b": [1]}}],
]


@pytest.mark.parametrize("cells", COLUMNS, ids=ascii)
def test_values_come_back_as_they_were_however_they_are_split(cells):
    for cut in range(len(cells)):
        assert repr(list(joined([compact(part) for part in (cells[:cut], cells[cut:]) if part]))) == repr(cells)


def test_a_file_that_only_mentions_an_index_is_not_replaced():
    Path("notes").write_text("gpuloader_index: train.index")
    GPUDataset([{"gpuloader_index": 1}]).save("data")
    for index in ("notes", "data", tar("b.tar", {"gpuloader_index.txt": b"a"})):
        before = Path(index).read_bytes()
        with pytest.raises(DataError, match="not an index"):
            read(tar("a.tar", speech([0])), index=index)
        assert Path(index).read_bytes() == before


def test_an_index_notices_a_kaldi_recording_that_was_missing():
    record("data/a.wav", noise(9)), record("data/b.wav", noise(9)), record("data/x.wav", noise(7))
    Path("data/wav.scp").write_text("a data/a.wav\nb data/b.wav\nc c.wav\nd d.ark:0\n")
    for count, name in enumerate(("other", "c.wav", "d.ark"), 2):
        Path(name).write_bytes(Path("data/x.wav").read_bytes())
        assert len(read("data", skip_bad=True, index="i")) == count


def test_a_spawned_worker_refuses_an_index_with_other_bad_rows(monkeypatch):
    record("a.wav", noise(9)), record("b.wav", noise(8))
    source = read(path := manifest({"wav": f"{name}.wav"} for name in "abc"), audio=True, skip_bad=True, index="i")
    with monkeypatch.context() as patch:
        patch.setattr("multiprocessing.context.get_spawning_popen", object)
        small = pickle.dumps(source)
    record("c.wav", noise(7)), read(path, audio=True, skip_bad=True, index="i")
    with pytest.raises(DataError, match="index has changed"):
        pickle.loads(small)


@pytest.mark.parametrize("code", [errno.EACCES, errno.EMFILE, errno.EIO])
def test_a_file_that_the_system_refuses_for_now_is_not_skipped(code, monkeypatch):
    def refusing(path, *given):
        if path.endswith("b.wav"):
            raise OSError(code, os.strerror(code))
        return open(path, *given)

    record("x/a.wav", noise(9)), record("x/b.wav", noise(9)), record("x/c.wav", noise(9))
    monkeypatch.setattr(_opening, "open", refusing, raising=False)
    with pytest.raises(DataError, match=rf"b\.wav: .*{os.strerror(code)}"):
        read("x", audio=True, skip_bad=True, index="i")
    assert not os.path.exists("i")


@pytest.mark.parametrize("decimals", [1, 2, 3])
def test_a_few_rounded_durations_among_exact_ones_still_bound_the_lengths(decimals, calls):
    record("a.wav", noise(1607))
    rows = [{"wav": "a.wav", "duration": 1607 / 16000} for _ in range(200)]
    rows[5]["duration"] = rows[6]["duration"] = round(1607 / 16000, decimals)
    record("b.wav", noise(1767))
    rows[7] = {"wav": "b.wav", "duration": round(1767 / 16000, 2)}
    assert (read(manifest(rows), audio=True)._longest("audio") >= [1607] * 7 + [1767] + [1607] * 192).all()
    assert calls.count("length") < 30


def test_checked_lossy_files_are_remembered_within_a_bound(monkeypatch):
    monkeypatch.setattr(_audio, "_found_sound", set()), monkeypatch.setattr(_audio, "_MOST_REMEMBERED", 2)
    tar("a.tar", dict.fromkeys((f"{n}.ogg" for n in range(5)), encoded(noise(4000), kind="OGG")))
    path = manifest({"wav": f"{n}.ogg", "offset": 0, "duration": 0.1} for n in range(5))
    assert decoded_lengths(read(path, tars="a.tar", audio=True)).tolist() == [1600] * 5
    assert 0 < len(_audio._found_sound) <= 2
