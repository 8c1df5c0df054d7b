"""`columns` gives some of the fields and checks no other. `channel="all"` gives `[C, T]`."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from gpuloader import DataError, DataLoader, GPUDataset
from gpuloader._tools.cli import main
from gpuloader.sources import read
from tests.sources.files import columns, mel
from tests.support.audio import encoded, noise, record, soxr
from tests.support.tars import clip, speech, tar


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n in range(3):
        record(f"wavs/{n}.wav", clip(n))
        np.save(f"{n}.npy", mel(n))
        np.savez(f"{n}.npz", mel=mel(n), pitch=np.arange(n))


def manifest():
    rows = (f"{n},wavs/{n}.wav,{n}.npy,{n}.npz,{100 * n},300,line {n}\n" for n in range(3))
    Path("a.csv").write_text("id,audio,feats,data,start,stop,text\n" + "".join(rows))
    return "a.csv", {"segment": "samples", "files": {"again": "{id}.npy"}}


def tarred():
    tar("a.tar", {path.name: path.read_bytes() for path in [*Path().glob("*.np?"), *Path("wavs").iterdir()]})
    Path("a.csv").write_text(Path(manifest()[0]).read_text().replace("wavs/", ""))
    return "a.csv", {"segment": "samples", "tars": "a.tar"}


def shards():
    members = speech(range(3)) | {f"u{n}.text": b"other" for n in range(3)}
    return tar("a.tar", sorted(members.items())), {"audio": True}


def parquet():
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    cells = [{"bytes": encoded(clip(n)), "path": f"{n}.wav"} for n in range(3)]
    table = {"speech": cells, "mel": [f"{n}.npy" for n in range(3)], "start": [0, 9, 20], "stop": [300] * 3}
    pq.write_table(pa.table(table), "a.parquet")
    return "a.parquet", {"segment": "samples", "files": {"mel": "{mel}"}}


def kaldi():
    Path("set").mkdir()
    Path("set/wav.scp").write_text("".join(f"r{n} wavs/{n}.wav\n" for n in range(3)))
    Path("set/text").write_text("".join(f"r{n} line {n}\n" for n in range(3)))
    return "set", {"audio": True}


def recordings():
    return "wavs", {"audio": True}


def archives():
    return "*.npz", {}


def arrays():
    return "*.npy", {}


@pytest.mark.parametrize("layout", [manifest, tarred, shards, parquet, kaldi, recordings, archives, arrays])
def test_each_field_is_as_it_is_among_all(layout):
    path, options = layout()
    every = columns(read(path, **options))
    for name in every:
        wanted = {name, "audio"} & every.keys()
        expected = [(each, values) for each, values in every.items() if each in wanted]
        for index in (None, "a.index", "a.index"):
            source = pickle.loads(pickle.dumps(read(path, columns=sorted(wanted), index=index, **options)))
            assert list(columns(source).items()) == expected
        assert list(GPUDataset(source, device="cpu")[0]) == [each for each, _ in expected]
    with pytest.raises(DataError, match="columns= has an unknown field 'pathh'"):
        read(path, columns=[*every, "pathh"], **options)[0]
    if "audio" in every:
        with pytest.raises(DataError, match=r"columns= leaves out the recordings\. Add 'audio'"):
            read(path, columns=[next(name for name in every if name != "audio")], **options)


def test_a_manifest_is_not_checked_beyond_them():
    Path("a.csv").write_text("wav,mel,age,text\nwavs/0.wav,gone.npy,31,a\nwavs/1.wav,,N/A,b\n")
    assert columns(read("a.csv", audio=True, columns=["text", "audio"])) == {
        "text": ["a", "b"],
        "audio": [clip(0).tolist(), clip(1).tolist()],
    }
    for name, cause in [("mel", "line 3: column 'mel' names array files"), ("age", "line 3: column 'age'.*columns=")]:
        with pytest.raises(DataError, match=cause):
            read("a.csv", columns=[name])


def test_other_tables_of_a_kaldi_folder_may_disagree():
    path, _ = kaldi()
    Path("set/utt2spk").write_text("r0 anna\n")
    assert columns(read(path, columns=["audio"])) == {"audio": [clip(n).tolist() for n in range(3)]}
    Path("wavs/1.wav").unlink()
    assert columns(read(path, columns=["text"])) == {"text": ["line 0", "line 1", "line 2"]}


def test_a_segment_is_checked_although_it_is_no_field():
    Path("a.csv").write_text("wav,start,stop\nwavs/0.wav,0,N/A\nwavs/1.wav,0,90\n")
    with pytest.raises(DataError, match="line 2: column 'stop' holds numbers"):
        read("a.csv", segment="samples", columns=["audio"])


def test_other_members_and_entries_may_be_missing_or_damaged():
    members = speech(range(3)) | {"u0.json": b"{", "u1.npy": b"no", "u2.npy": b"no"}
    path = tar("a.tar", sorted(members.items()))
    source = read(path, audio=True, columns=["id", "audio"], skip_bad=True)
    assert columns(source) == {"id": ["u0", "u1", "u2"], "audio": [clip(n).tolist() for n in range(3)]}
    with pytest.raises(DataError, match=r"u0\.json"):
        read(path, columns=["text"])
    with pytest.raises(DataError, match="Did you mean 'text'"):
        read(path, columns=["txet"])
    np.savez("0.npz", mel=mel(0), notes=np.array([{}]))
    assert columns(read("*.npz", columns=["mel"])) == {"mel": [mel(n).tolist() for n in range(3)]}


def test_parquet_files_may_differ_beyond_them():
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    cell = [{"bytes": encoded(clip(0))}]
    pq.write_table(pa.table({"audio": cell, "n": [1], "age": pa.array([None], pa.int8())}), "0.parquet")
    pq.write_table(pa.table({"audio": cell, "n": [2], "age": ["old"], "offset": [0.01]}), "1.parquet")
    assert GPUDataset(read("*.parquet", columns=["n"]), device="cpu").batch([0, 1])["n"].tolist() == [1, 2]
    for path, options in [("*.parquet", {}), ("0.parquet", {}), ("*.parquet", {"audio": True, "columns": ["audio"]})]:
        with pytest.raises(DataError, match="columns="):
            read(path, **options)[0]


@pytest.mark.parametrize("given", ["text", [], ["a", "a"], [1], 3])
def test_columns_must_be_names(given):
    with pytest.raises(DataError, match="columns must"):
        read("*.npy", columns=given)


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT"])
@pytest.mark.parametrize("channels", [1, 3])
def test_all_channels_are_each_as_if_alone(channels, subtype):
    frames = record("a.wav", noise(1000, channels=channels), subtype=subtype)
    assert_array_equal(read("a.wav", channel="all")[0]["audio"], frames.T, strict=True)
    source = read("a.wav", channel="all", sample_rate=22050)
    expected = [soxr.resample(each, 16000, 22050) for each in frames.T]
    np.testing.assert_allclose(source[0]["audio"], expected, atol=1e-6)
    assert source.lengths_of("audio").tolist() == [len(expected[0])]


@pytest.mark.parametrize("lengths", [(300, 300, 300), (100, 500, 200, 400, 120)])
@pytest.mark.parametrize("way", ["resident", "packed", "parts", "streamed"])
def test_all_channels_are_batched_by_length(way, lengths):
    clips = {f"two/{n}.wav": record(f"two/{n}.wav", noise(length, n, 2)).T for n, length in enumerate(lengths)}
    data, options = read("two", channel="all"), {}
    if way == "resident":
        data = GPUDataset(data, device="cpu")
    elif way == "streamed":
        options = {"device": "cpu"}
    else:
        for part in [[]] if way == "packed" else [["--part", "0/2"], ["--part", "1/2"]]:
            assert main(["pack", "two", "out", "--channel", "all", "--storage-dtype", "audio=int16", *part]) == 0
        data = GPUDataset.load("out*", device="cpu")
    for batch in DataLoader(data, max_tokens=600, shuffle=True, **options):
        expected = [torch.from_numpy(clips.pop(path)).T for path in batch["path"]]
        assert torch.equal(batch["audio"], torch.nn.utils.rnn.pad_sequence(expected, True).transpose(1, 2))
        assert batch["audio_lengths"].tolist() == [len(each) for each in expected]
        assert batch["audio"][:, 0].numel() <= 600
    assert not clips


def test_channels_are_never_taken_for_the_ragged_axis(capsys):
    for n, channels in enumerate([2, 1, 2]):
        record(f"mixed/{n}.wav", noise(300, n, channels))
    with pytest.raises(DataError, match=r"sample 1 \(mixed/1.wav\): found shape \[1, 300\], but expected \[2, \*\]"):
        GPUDataset(read("mixed", channel="all"))
    assert main(["inspect", "mixed", "--channel", "all", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [(each["problem"], each["samples"]) for each in report["suspects"]] == [
        ("other channels", [{"index": 1, "file": "mixed/1.wav"}])
    ]
    assert report["fields"][0]["ragged_axes"] == [1]


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_stream_of_mixed_channel_counts_is_refused_when_it_is_built(tmp_path, is_indexed):
    for name, channels in {"b": 2, "c": 2, "d": 3}.items():
        record(tmp_path / "x" / f"{name}.wav", noise(50, channels=channels))
    (tmp_path / "x" / "a.wav").write_bytes(b"junk")
    source = read(tmp_path / "x", channel="all", skip_bad=True, index=tmp_path / "i" if is_indexed else None)
    with pytest.raises(DataError, match=r"b\.wav and .*d\.wav have 2 and 3 channels"):
        DataLoader(source, batch_size=1, device="cpu")
    [batch] = DataLoader(torch.utils.data.Subset(source, [0, 1]), batch_size=2, device="cpu")
    assert batch.audio.shape == (2, 2, 50)
