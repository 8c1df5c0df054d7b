"""Tar shards give the samples that WebDataset gives, and a tar that is cut, garbled or changed is refused by name."""

import gzip
import io
import json
import os
import pickle
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuloader import DataError, GPUDataset
from gpuloader._tools.cli import main
from gpuloader.sources import read
from tests.sources.files import saved
from tests.sources.test_costs import peak_of
from tests.support.audio import encoded, noise, soundfile
from tests.support.tars import clip, speech, tar


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ids(source):
    return [sample["id"] for sample in source]


@pytest.mark.parametrize("compress", [False, True])
def test_what_webdataset_writes_gives_its_own_samples(compress):
    wds = pytest.importorskip("webdataset")
    keys = ["a", "d/e.f/g", "./h", "é" * 120, "A", "z", "a"]
    with wds.ShardWriter("s-%03d.tar", maxcount=3, compress=compress, verbose=0) as writer:
        for n, key in enumerate(keys):
            values = {"json": {"words": [str(n)], "score": n / 2, "meta": {"n": n}}, "txt": f"é {n}\n", "cls": n}
            files = {"flac": encoded(clip(n), kind="FLAC"), "mel.npy": np.ones((n + 1, 2)), "raw": b"\0\xff"}
            writer.write({"__key__": key, **values, **files})
    theirs = list(wds.WebDataset("s-{000..002}.tar", shardshuffle=False).decode())
    ours = read("s-{000..002}.tar", audio=True)
    assert len(ours) == len(theirs) == len(keys)
    for n in [*range(len(keys)), 4, 0]:
        sample, expected = ours[n], theirs[n]
        assert_array_equal(sample.pop("audio"), soundfile.read(io.BytesIO(expected["flac"]), dtype="float32")[0])
        assert_array_equal(sample.pop("mel.npy"), expected["mel.npy"])
        assert sample == {"id": expected["__key__"], **expected["json"]} | {
            k: expected[k] for k in ("txt", "cls", "raw")
        }
    assert ours.lengths_of("audio").tolist() == [len(clip(n)) for n in range(len(keys))]
    assert ours.lengths_of("mel.npy").tolist() == list(range(1, len(keys) + 1))
    assert ours._in_order == compress


@pytest.mark.parametrize(
    ("path", "numbers"),
    [
        ("x/s-0.tar", [0]),
        ("x", [0, 1, 2]),
        ("x/*.tar", [0, 1, 2]),
        (["x/s-2.tar", Path("x/s-0.tar")], [2, 0]),
        ("x/s-{1..2}.tar", [1, 2]),
        ("x/s-{2,0}.tar", [2, 0]),
        ("x/s-_OP_0..1_CL_.tar", [0, 1]),
        ("x/s-[1..2].tar", [1, 2]),
        ("x/s-2.tar::x/s-{0..1}.tar", [2, 0, 1]),
    ],
    ids=str,
)
def test_ways_to_name_shards(path, numbers):
    for n in range(3):
        tar(f"x/s-{n}.tar", speech([n]))
    np.save("x/stats.npy", np.ones(2))
    assert ids(read(path, audio=True)) == [f"u{n}" for n in numbers]


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("s-{0..3}.tar", {}, "3 files are missing:\n  s-1.tar"),
        ("s-{0..99999999999999}.tar", {}, "limit"),
        ("s-{0,1.tar", {}, "not in pairs"),
        (["s-0.tar", "./s-0.tar"], {}, "twice"),
        (["s-0.tar", "t-*.tar"], {}, "stands for no file"),
        (["s-0.tar", "a.csv"], {}, "only tars"),
        ([], {}, "path must be"),
        ("pipe:touch ran; cat s-0.tar", {}, "no command is run"),
        ("s-0.tar", {"root": "."}, "root= does not apply"),
        ("s-0.tar", {"skip_bad": "yes"}, "skip_bad must"),
        ("s-0.tar", {"index": True}, "index must"),
    ],
)
def test_paths_and_options_that_do_not_fit(path, options, cause):
    tar("s-0.tar", speech([0]))
    Path("a.csv").write_text("id\n1\n")
    with pytest.raises(DataError, match=cause):
        read(path, **options)
    assert not Path("ran").exists()


def test_a_leftover_archive_does_not_stand_for_a_folder_of_recordings():
    tar("x/download.tar.gz", speech([0]), "w:gz")
    Path("x/a.wav").write_bytes(encoded(clip(1)))
    assert [sample["path"] for sample in read("x", audio=True)] == [os.path.join("x", "a.wav")]


def test_members_that_are_no_part_of_a_sample_and_names_that_are_no_paths():
    members = [("__meta__/a.txt", b"x"), ("../../a.txt", b"one"), ("../../._a.cls", b"\0"), ("../../a.CLS", b"1")]
    tar("in/a.tar", [*members, ("LICENSE", b"x"), ("/b.txt.gz", gzip.compress(b"two")), ("/b.cls", b"2")])
    assert list(read("in/a.tar")) == [{"id": "../../a", "txt": "one", "cls": 1}, {"id": "/b", "txt": "two", "cls": 2}]
    assert [str(path) for path in Path().rglob("*") if path.is_file()] == [os.path.join("in", "a.tar")]


def test_json_keys_that_clash_or_that_some_samples_lack():
    rows = [{"id": "a", "txt": "x", "score": 1}, {"id": "b", "txt": "y", "lang": "en"}, {"id": "c", "score": 0.5}]
    for n, row in enumerate(rows):
        tar(f"{n}.tar", {f"{row['id']}.json": json.dumps(row).encode(), f"{row['id']}.txt": b"t"})
    first = {"id": "a", "json_txt": "x", "score": 1.0, "txt": "t", "lang": None}
    assert repr(read(".")[0]) == repr(first)
    assert np.isnan(read(".")[1]["score"])
    assert list(read(tar("x/a.tar", {"k.json": b'{"id": 7}'}))) == [{"id": "k", "json_id": 7}]


def test_recordings_of_any_format_or_several_or_undecoded(capsys):
    path = tar("a.tar", speech([0], "WAV") | speech([1]))
    assert [len(sample["audio"]) for sample in read(path, sample_rate=8000)] == [200, 219]
    path = tar("b.tar", {"a.noisy.wav": encoded(clip(0)), "a.clean.wav": encoded(clip(1))})
    assert GPUDataset(read(path, audio=True)).lengths_of("clean.wav").tolist() == [437]
    assert read(path)[0]["clean.wav"] == encoded(clip(1))
    assert main(["pack", path, "out"]) == 1
    assert "--audio" in capsys.readouterr().err
    with pytest.raises(DataError, match="no recording"):
        read(tar("c.tar", {"a.txt": b"x"}), audio=True)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_datasets_and_packing(mode, num_workers):
    tar("x/0.tar", speech(range(5)), mode), tar("x/1.tar", {}, mode), tar("x/2.tar", speech(range(5, 9)), mode)
    source = pickle.loads(pickle.dumps(read("x", audio=True)))
    source[3]
    assert main(["pack", "x", "out", "--audio", "--workers", str(num_workers)]) == 0
    for data in (GPUDataset(source, device="cpu", num_workers=num_workers), GPUDataset.load("out", device="cpu")):
        assert (len(data), data.sample_rate) == (9, 16000)
        for n in range(9):
            assert_array_equal(data[n]["audio"], clip(n))
            assert (data[n]["text"], data[n]["speaker"]) == (f"line {n}", n % 3)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_cut_is_refused_wherever_it_falls(mode):
    data = Path(tar("a.tar", speech(range(3)), mode)).read_bytes()
    end = len(data) if mode == "w:gz" else len(data.rstrip(b"\0")) + 512
    for size in {*range(0, end, 128), *range(1, end, 301), end - 1}:
        Path("a.tar").write_bytes(data[:size])
        with pytest.raises(DataError, match=r"^a\.tar: .*(cut|empty)"):
            read("a.tar", audio=True, skip_bad=True)


def test_a_garbled_header_or_a_joined_tar_hides_no_members():
    data = Path(tar("a.tar", speech(range(3)))).read_bytes()
    with tarfile.open("a.tar") as file:
        start = file.getmember("u1.flac").offset
    for bad in (data[:start] + b"?" + data[start + 1 :], data[:start] + bytes(512) + data[start + 512 :]):
        Path("a.tar").write_bytes(bad)
        with pytest.raises(DataError, match=r"a\.tar: it is cut or garbled after its member 'u0\.json'"):
            read("a.tar")
    Path("a.tar").write_bytes(data * 2)
    with pytest.raises(DataError, match="several tars were joined"):
        read("a.tar")


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (header("a.txt", 2**40) + bytes(2048), r"'a\.txt' claims 1,099,511,627,776 bytes"),
        (header("a.txt", -1024) + bytes(2048), "garbled"),
        (header("x", 2**32, tarfile.XHDTYPE) + bytes(2048), "a header claims"),
        (header("a.txt", 0, tarfile.GNUTYPE_SPARSE) + bytes(2048), r"'a\.txt' is sparse"),
        (gzip.compress(header("a.txt", 2**30)) + gzip.compress(bytes(2**20)) * 1025, r"'a\.txt'.*200 times"),
        (gzip.compress(header("a.txt", 0)) + gzip.compress(bytes(2**20)) * 64, "garbled"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(7),
)
def test_false_claims_are_refused_before_anything_is_allocated(data, cause):
    Path("a.tar").write_bytes(data)

    def refused():
        with pytest.raises(DataError, match=rf"^a\.tar: .*{cause}"):
            read("a.tar")

    assert peak_of(refused)[1] < 10**6


@pytest.mark.parametrize("name", ["a.txt.gz", "a.npy.gz"])
def test_a_gzipped_member_may_expand_only_so_far(name):
    with pytest.raises(DataError, match=rf"a\.tar.*'{name}' expands to more than 200 times"):
        read(tar("a.tar", {name: gzip.compress(bytes(2**20)) * 40}))[0]
    assert read(tar("b.tar", {"a.npy.gz": gzip.compress(saved(np.save, np.ones(2)))}))[0]["npy"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"u1.flac": None}, r"a\.tar, sample 'u1': it has no member for 'audio'"),
        ({"u1.json": None}, r"a\.tar, sample 'u1': it has no member for 'json'"),
        ({"u2.txt": b"x"}, r"a\.tar, sample 'u2': it has a member for 'txt'"),
        ({"u1.json": b'{"text": '}, r"a\.tar, member 'u1\.json': it is not valid as \.json"),
        ({"u1.json": b"\xff"}, r"a\.tar, member 'u1\.json': it is not valid"),
        ({"u1.flac": encoded(noise(9000), kind="FLAC")[:-99]}, r"a\.tar, member 'u1\.flac': .*again"),
    ],
    ids=range(6),
)
def test_a_bad_sample_is_named_or_skipped(change, cause):
    path = tar("a.tar", {name: data for name, data in (speech(range(3)) | change).items() if data})
    with pytest.raises(DataError, match=cause):
        list(read(path, audio=True))
    source, bad = read(path, audio=True, skip_bad=True), int(next(iter(change))[1])
    assert [each.row for each in source.skipped] == [bad]
    kept = [n for n in range(3) if n != bad]
    assert [{**sample, "audio": sample["audio"].tolist()} for sample in source] == [
        {"id": f"u{n}", "audio": clip(n).tolist(), "text": f"line {n}", "speaker": n} for n in kept
    ]


def test_keys_that_cannot_be_told_apart():
    with pytest.raises(DataError, match=r"a\.tar: the sample 'a' has a second member 'a\.TXT'"):
        read(tar("a.tar", {"a.txt": b"1", "a.TXT": b"2"}))
    with pytest.raises(DataError, match="no dot in their keys"):
        read(tar("a.tar", {f"a{n}.{n}.txt": b"1" for n in range(300)}))
    with pytest.raises(DataError, match="over 1,024 JSON keys"):
        read(tar("a.tar", {f"a{n}.json": json.dumps({f"{n}-{k}": 1 for k in range(99)}).encode() for n in range(11)}))
    with pytest.raises(DataError, match="next to each other"):
        read(tar("a.tar", {"a.cls": b"1", "b.cls": b"1", "a.txt": b"", "b.txt": b""}))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_shard_that_changes_after_it_was_listed(mode):
    source = read(tar("a.tar", speech([0, 1]), mode), audio=True)
    source[0]
    tar("a.tar", speech([5, 1]), mode)
    os.utime("a.tar", (1, 1))
    with pytest.raises(DataError, match=r"a\.tar, member 'u1\.flac': the file has changed"):
        source[1]


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
@pytest.mark.parametrize(("mode", "most"), [("w", 0), ("w:gz", 8)])
def test_open_files_are_bounded(mode, most):
    for n in range(20):
        tar(f"{n}.tar", speech([0]), mode)
    before = len(os.listdir("/proc/self/fd"))
    source = read(".", audio=True)
    assert len(list(source)) == len(source.lengths_of("audio")) == 20
    assert len(os.listdir("/proc/self/fd")) - before <= most


def manifest(*rows):
    Path("m.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "m.json"


def test_nemos_tarred_sets():
    long, other = noise(16000), noise(16000, 1)
    tar("audio_0.tar", {"_d_a.wav": encoded(long), "_d_b-sub1.wav": encoded(clip(1))})
    tar("audio_1.tar", {"_d_c.flac": encoded(clip(2), kind="FLAC"), "_d_a.wav": encoded(other)})
    rows = [
        ("_d_a.wav", 1, 0, 0.5, other[:8000]),
        ("_d_a.wav", 0, 0, 0.25, long[:4000]),
        ("_d_a-sub1.wav", 0, 0.5, 0.25, long[8000:12000]),
        ("_d_b-sub1.wav", 0, 0, 437 / 16000, clip(1)),
        ("_d_c.wav", 1, 0, 474 / 16000, clip(2)),
    ]
    path = manifest(
        *(dict(zip(("audio_filepath", "shard_id", "offset", "duration"), row, strict=False)) for row in rows)
    )
    source = read(path, tars="audio__OP_0..1_CL_.tar", audio=True)
    assert [sample["audio"].tolist() for sample in source] == [row[-1].tolist() for row in rows]
    assert source.lengths_of("audio").tolist() == [len(row[-1]) for row in rows]


@pytest.mark.parametrize(("mode", "order"), [("w", [2, 0]), ("w:gz", [0, 2])])
def test_common_voice_as_downloaded(mode, order):
    tar("en.tgz", {f"cv/en/clips/c.{n}.mp3": encoded(noise(9000 + n), kind="MP3") for n in range(3)}, mode)
    Path("train.tsv").write_text("path\tsentence\nc.2.mp3\ttwo\nc.0.mp3\tzero\n")
    found = [(each["sentence"], len(each["audio"])) for each in read("train.tsv", tars="en.tgz", audio=True)]
    assert found == [(["zero", "one", "two"][n], 9000 + n) for n in order]


def test_members_that_are_missing_or_ambiguous():
    tar("a.tar", {"./en/a.wav": encoded(clip(0)), "fr/a.wav": encoded(clip(1)), "fr/b.wav": encoded(clip(2))})
    path = manifest({"wav": "a.wav"}, {"wav": "./b.wav"})
    with pytest.raises(DataError, match=r"line 1: 'a\.wav' could be './en/a\.wav' in a\.tar or 'fr/a\.wav'.*root="):
        read(path, tars="a.tar", audio=True)
    assert read(path, tars="a.tar", audio=True, root="fr").lengths_of("audio").tolist() == [437, 474]
    with pytest.raises(DataError, match=r"line 2: en/b\.wav: none of the tars has this member.*\n.*skip_bad=True"):
        read(path, tars="a.tar", audio=True, root="en")
    assert read(path, tars="a.tar", audio=True, root="en", skip_bad=True).lengths_of("audio").tolist() == [400]
    with pytest.raises(DataError, match="audio=True"):
        read(path, tars="a.tar")
    with pytest.raises(DataError, match="none of the tars has this member"):
        read(manifest({"wav": "b-sub1.wav"}), tars="a.tar", audio=True)
    with pytest.raises(DataError, match="tars= stands for no"):
        read(path, tars=path, audio=True)


def test_peoples_speech_lists_several_clips_on_each_line():
    names = [f"talk{n // 2}/talk.v1_{n:05}.flac" for n in range(4)]
    clips = [noise(1616 + 16 * n, n) for n in range(4)]
    tar("part-0.tar", {f"./{name}": encoded(each, kind="FLAC") for name, each in zip(names, clips, strict=True)})
    lists = [{"duration_ms": [101 + n, 102 + n], "label": ["a", "b"], "name": names[n : n + 2]} for n in (0, 2)]
    rows = [{"identifier": f"talk{n}", "training_data": each} for n, each in enumerate(lists)]
    for count in (1, 2):
        Path("clean.json").write_text("".join(f"{json.dumps(row)}\n" for row in rows[:count]))
        source = read("clean.json", tars="part-*.tar", audio=True)
        assert source.lengths_of("audio").tolist() == [len(each) for each in clips[: 2 * count]]
    for n, sample in enumerate(source):
        assert_array_equal(sample["audio"], clips[n])
        assert (sample["identifier"], sample["label"], sample["name"]) == (f"talk{n // 2}", "ab"[n % 2], names[n])
    lists[1]["label"].pop()
    Path("clean.json").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    with pytest.raises(DataError, match=r"line 2: 'training_data' must have the lists .* equally long"):
        read("clean.json", tars="part-*.tar", audio=True)


def test_a_download_that_stopped_in_a_file_of_full_size_is_refused():
    whole = Path(tar("a.tar", speech(range(30)))).read_bytes()
    Path("b.tar").write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(DataError, match=r"b\.tar: it has [\d,]+ zero bytes after its member 'u\d+\.\w+'"):
        read("b.tar", skip_bad=True)
    Path("b.tar").write_bytes(whole.ljust(1 << 20, b"\0"))  # As `tar -b 2048` pads it.
    assert len(read("b.tar")) == 30


def test_no_shard_of_a_folder_comes_twice_or_is_passed_over():
    tar("x/a.tar", speech([0])), tar("x/a.tar.xz", speech([0]), "w:xz")
    assert ids(read("x")) == ["u0"]
    tar("x/b.tar.xz", speech([1]), "w:xz")
    for path in ("x", "x/b.tar.xz"):
        with pytest.raises(DataError, match=r"b\.tar\.xz: only plain and gzipped"):
            read(path)
    tar("x/a.tar.gz", speech([0]), "w:gz")
    with pytest.raises(DataError, match=r"a\.tar and .*a\.tar\.gz look like one shard"):
        read("x")


def test_splits_are_joined_only_on_request():
    tar("x/train-0.tar", speech([0])), tar("x/train-1.tar", speech([1])), tar("x/test-0.tar", speech([2]))
    for path in ("x", "x/*.tar"):
        with pytest.raises(DataError, match=r"splits test, train.*read\('x.{1,2}train\*\.tar'\)"):
            read(path)
    assert ids(read("x/train*.tar")) == ["u0", "u1"]
    assert ids(read("x/{train*.tar,test*.tar}")) == ids(read(["x/train*.tar", "x/test-0.tar"])) == ["u0", "u1", "u2"]


@pytest.mark.parametrize("path", ["pipe:cat a-*.tar", "https://example.invalid/a.tar?download=true"])
def test_a_command_or_an_address_is_not_taken_for_a_glob(path):
    with pytest.raises(DataError, match="no command is run and no address is fetched"):
        read(path)
