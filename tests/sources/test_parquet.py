"""Parquet gives the rows that were written, a row group at a time, or an error that names the file."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import Subset

from gpuloader import DataError, GPUDataset
from gpuloader._tools.bench import compare
from gpuloader._tools.cli import main
from gpuloader.sources import read
from tests.support import oracle

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def audio():
    return pytest.importorskip("tests.support.audio", exc_type=ImportError)


@pytest.fixture
def groups_read(monkeypatch):
    numbers, original = [], pq.ParquetFile.read_row_group

    def spy(file, number, *arguments, **options):
        numbers.append(number)
        return original(file, number, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", spy)
    return numbers


def save(columns, path="a.parquet", rows=2, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=rows, **options)
    return path


def assert_holds(data, samples):
    assert len(data) == len(samples)
    for index, sample in enumerate(samples):
        oracle.assert_same(data[index], sample)


@pytest.mark.parametrize("seed", range(6))
def test_any_split_into_files_and_row_groups_gives_the_rows(seed):
    random = np.random.default_rng(seed)
    tokens = [random.integers(99, size=random.integers(5), dtype=np.int32) for _ in range(30)]
    grids = random.random((30, 2, 3), np.float32)
    table = pa.table(
        {
            "tokens": tokens,
            "grid": pa.array(grids.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2)),
            "about": [{"n": n, "text": str(n)} for n in range(30)],
        }
    )
    cuts = [0, *sorted(random.integers(31, size=3)), 30]
    for n in range(4):
        save(table[cuts[n] : cuts[n + 1]], f"data/{n}.parquet", int(random.integers(1, 9)))
    samples = [
        {
            "tokens": torch.tensor(tokens[n]),
            "grid": torch.tensor(grids[n]),
            "about": {"n": torch.tensor(n), "text": str(n)},
        }
        for n in range(30)
    ]
    source = read("data/*.parquet" if seed % 2 else "data")
    assert source.sample_rate is None
    assert source[-1]["about"]["text"] == "29"
    assert_holds(GPUDataset(source, device="cpu"), samples)
    for rows in (range(7, 23), random.permutation(30).tolist()):
        subset = Subset(pickle.loads(pickle.dumps(source)), rows)
        assert_holds(GPUDataset(subset, device="cpu", num_workers=seed // 5), [samples[n] for n in rows])


def test_a_run_of_rows_reads_only_its_row_groups_once(groups_read):
    source = read(save({"x": range(20)}))
    assert GPUDataset(Subset(source, range(5, 10)), allow_random=True).batch(range(5))["x"].tolist() == [5, 6, 7, 8, 9]
    assert groups_read == [2, 3, 4]


def test_no_rows_are_pickled_and_the_folder_may_change(monkeypatch):
    source = read(save({"x": [np.arange(100_000)]}))
    source[0]
    assert len(pickled := pickle.dumps(source)) < 10_000
    monkeypatch.chdir("..")
    assert [len(sample["x"]) for sample in pickle.loads(pickled)] == [100_000]


def test_arrays_go_before_parquet_in_a_folder_unless_there_are_templates():
    save({"id": ["007"], "mel": ["007.npy"]}, "data/index.parquet")
    np.save("data/007.npy", np.ones(2))
    assert list(read("data")[0]) == ["data", "path"]
    sample = read("data", files={"mel": "{mel}", "again": "{id}.npy"})[0]
    assert list(sample) == ["path", "id", "mel", "again"]
    assert Path(sample["path"]).samefile("data/007.npy")
    assert sample["mel"].tolist() == sample["again"].tolist() == [1, 1]


def test_layouts_and_the_order_of_columns_may_differ():
    save({"x": [[1]], "text": [None]}, "0.parquet")
    save({"text": pa.array(["a"], pa.large_string()), "x": pa.array([[2, 3]], pa.large_list(pa.int64()))}, "1.parquet")
    batch = GPUDataset(read(".")).batch([0, 1])
    assert (batch["x"].tolist(), batch["text"]) == ([[1, 0], [2, 3]], [None, "a"])


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"x": [1.5]}, "column 'x' is double, but in .*0.parquet it is int64"),
        ({"x": [1], "y": [1]}, "it has the column 'y'"),
        ({"y": [1]}, "it has no column 'x'"),
        (pa.table([[1], [1]], ["x", "x"]), "two columns"),
    ],
)
def test_unlike_schemas(columns, problem):
    save({"x": [1]}, "0.parquet")
    save(columns, "1.parquet")
    with pytest.raises(DataError, match=f"1.parquet: {problem}"):
        read(".")


@pytest.mark.parametrize(
    ("good", "bad", "column"),
    [(1, None, "x"), ([1], None, "x"), ([[1]], [[None]], "x"), ({"y": 1}, {"y": None}, "x.y"), ({"y": 1}, None, "x.y")],
)
def test_a_null_among_numbers(good, bad, column):
    save({"x": [good] * 3}, "0.parquet")
    save({"x": [good] * 3 + [bad]}, "1.parquet")
    with pytest.raises(DataError, match=f"1.parquet, row 3: column '{column}' has a null"):
        GPUDataset(read("."), allow_random=True)
    assert len(GPUDataset(Subset(read("."), range(6)))) == 6


def test_damaged_files():
    data = Path(save({"x": np.arange(1000)}, rows=500, write_page_checksum=True)).read_bytes()
    for damaged in (b"", data[:-9], data[9:], data[:900] + bytes(50) + data[950:]):
        Path("a.parquet").write_bytes(damaged)
        with pytest.raises(DataError, match=r"a\.parquet: it is truncated, damaged"):
            GPUDataset(read("a.parquet"))
    Path("a.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DataError, match="git lfs pull"):
        read("a.parquet")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"names": ["a"]}, "names= does not apply to Parquet"),
        ({"audio": True}, "none of the columns.*files="),
        ({"files": {"mel": "{ID}.npy"}}, "unknown column 'ID'"),
        ({"files": {"id": "{id}.npy"}}, "a column has that name"),
        ({"files": {"mel": "{id}.txt"}}, "does not end in"),
        ({"files": {"mel": "{id}.npy"}}, "2 files are missing:\n  row 0: .*\n  row 1"),
    ],
)
def test_options_that_do_not_fit(options, problem):
    with pytest.raises(DataError, match=f"a.parquet.*{problem}"):
        read(save({"id": ["a", "b"]}), **options)[0]


def test_no_rows():
    with pytest.raises(DataError, match="no rows"):
        read(save({"x": []}))


def test_without_pyarrow(monkeypatch):
    path = save({"x": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        read(path)


def test_a_column_that_is_only_in_the_names_of_folders():
    for speaker in (1, 2):
        save({"x": [1]}, f"speaker={speaker}/a.parquet")
    with pytest.warns(UserWarning, match="speaker=1"):
        read(".")


@pytest.mark.parametrize("num_workers", [0, 2])
def test_audio_from_bytes_and_from_paths(audio, num_workers):
    clips = [audio.noise(100 + n, n) for n in range(5)]
    cells = [{"bytes": audio.encoded(clip), "path": None if n else "gone.wav"} for n, clip in enumerate(clips)]
    audio.record("clips/3.wav", clips[3])
    cells[3] = {"bytes": None, "path": "3.wav"}
    source = read(save({"n": range(5), "speech": cells}), audio=True, root="clips")
    assert source.sample_rate == 16000
    samples = [
        {"path": cells[n]["path"], "n": torch.tensor(n), "audio": torch.tensor(clip)} for n, clip in enumerate(clips)
    ]
    assert_holds(GPUDataset(source, device="cpu", num_workers=num_workers), samples)
    with pytest.warns(UserWarning, match="'speech'.*audio=True"):
        assert read("a.parquet")[0]["speech"] == cells[0]


def test_rates_channels_and_segments(audio, groups_read):
    clip = audio.noise(16000, channels=2)
    save({"audio": [{"bytes": audio.encoded(clip), "path": "a.wav"}], "offset": [0.5], "duration": [0.25]})
    source = read("a.parquet", sample_rate=8000, channel=1)
    assert not groups_read
    assert_array_equal(source[0]["audio"], audio.soxr.resample(clip[8000:12000, 1], 16000, 8000))


def test_audio_from_a_template(audio):
    clip = audio.record("data/wavs/7.wav", audio.noise(50))
    source = read(save({"id": [7]}, "data/a.parquet"), files={"audio": "wavs/{id}.wav"})
    assert source.sample_rate == 16000
    assert_array_equal(GPUDataset(source, device="cpu")[0]["audio"], clip)


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        (None, "row 2, column 'audio': it has neither"),
        ({"bytes": b"junk" * 20}, "row 2, column 'audio': .*not audio"),
        ({"path": "sox a.wav -t wav - |"}, "1 file is missing:\n  row 2"),
    ],
)
def test_bad_audio_cells(audio, cell, problem):
    good = {"bytes": audio.encoded(audio.noise(50)), "path": "a.wav"}
    with pytest.raises(DataError, match=f"a.parquet.*{problem}"):
        GPUDataset(read(save({"audio": [good, good, cell]}), audio=True))


def test_what_hugging_face_writes(audio):
    datasets = pytest.importorskip("datasets")
    cell = {"bytes": audio.encoded(clip := audio.noise(50)), "path": "a.wav"}
    data = datasets.Dataset.from_dict({"image": [{"bytes": b"x", "path": "a.png"}], "audio": [cell]})
    data = data.cast_column("audio", datasets.Audio(decode=False)).cast_column("image", datasets.Image(decode=False))
    assert GPUDataset(data)[0]["audio"] == cell
    data.to_parquet("a.parquet")
    sample = read("a.parquet", audio=True)[0]
    assert_array_equal(sample["audio"], clip)
    assert sample["image"]["bytes"] == b"x"


def test_the_commands(audio, capsys, monkeypatch):
    clips = [np.zeros(9, np.float32) if n == 3 else audio.noise(100 + n, n) for n in range(8)]
    save({"audio": [{"bytes": audio.encoded(clip), "path": "a.wav"} for clip in clips]})
    assert main(["inspect", "a.parquet", "--audio", "--json"]) == 0
    (silent,) = json.loads(capsys.readouterr().out)["suspects"]
    assert silent["samples"] == [{"index": 3, "file": "a.parquet, row 3"}]
    assert main(["pack", "a.parquet", "a.safetensors", "--audio"]) == 0
    samples = [{"path": "a.wav", "audio": torch.tensor(clip)} for clip in clips]
    assert_holds(GPUDataset.load("a.safetensors", device="cpu"), samples)
    monkeypatch.setattr(compare, "ROUNDS", 1)
    assert main(["bench", "a.parquet", "--audio", "--batch-size", "4"]) == 0
