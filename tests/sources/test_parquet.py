"""Parquet gives the rows that were written, a row group at a time, or an error that names the file."""

import json
import pickle
import re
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


def test_plain_columns_are_read_without_making_samples(monkeypatch):
    source, made = read(save({"x": range(20)})), []
    make = type(source)._sample
    monkeypatch.setattr(type(source), "_sample", lambda *arguments: made.append(arguments[1]) or make(*arguments))
    assert GPUDataset(source, allow_random=True).values_of("x").tolist() == list(range(20))
    assert made == [0]


def test_a_row_group_may_be_skipped_whole():
    for n in (0, 1, 5, 6, 7):
        np.save(f"{n}.npy", np.arange(n))
    source = read(save({"x": range(8)}), files={"data": "{x}.npy"}, skip_bad=True)
    assert GPUDataset(source).values_of("x").tolist() == [0, 1, 5, 6, 7]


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
        with pytest.raises(DataError, match=r"a\.parquet: it is (truncated, damaged|empty)"):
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


def test_partitions_are_fields():
    rows = {"x": [[1], [2, 3], [4]], "label": [-1, 10, 7], "name": ["a/b c", "007", None]}
    pq.write_to_dataset(pa.table(rows), "lr=0.1/data", partition_cols=["label", "name"])
    for path in ("lr=0.1/data", "lr=0.1/data/*/*/*.parquet"):
        batch = GPUDataset(read(path), device="cpu").batch([0, 1, 2])
        assert list(batch) == ["x", "label", "name", "x_lengths"]
        assert (batch["label"].tolist(), batch["name"]) == (rows["label"], rows["name"])
    np.save("10.npy", np.ones(2))
    assert read("lr=0.1/data/label=10*", files={"mel": "{label}.npy"}, root=".")[0]["mel"].tolist() == [1, 1]
    save({"x": [[5]]}, "lr=0.1/data/stray.parquet")
    with pytest.raises(DataError, match="only one is in a folder that gives the column 'label'"):
        read("lr=0.1/data")


@pytest.mark.parametrize(
    "names",
    [
        ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"),
        ("en/train-00000-of-00001-9f3c", "fr/train-00000-of-00001-77aa", "en/other-00000-of-00001-0b1d"),
        ("train.360-00000-of-00002", "train.360-00001-of-00002", "train-00000-of-00001"),
        ("train/0000", "train/0001", "validation/0000"),
        ("en/train.100/0000", "en/train.100/0001", "en/test/0000"),
        ("split=train/a", "split=train/b", "split=held/a"),
        ("train_0", "en_train", "dev"),
        ("train/0", "train/1", "test"),
        ("train_0", "train_1", "test/0"),
        ("eval_harness_train_0", "eval_harness_train_1", "eval_harness_test"),
        ("eval/train/0", "eval/train/1", "eval/test/0"),
        ("trainset_0", "trainset_1", "testset"),
        ("TrainData/0", "TrainData/1", "TestData/0"),
        ("train_0", "train_1", "pretrain_test"),
    ],
    ids=range(14),
)
@pytest.mark.parametrize("path", ["da[t]a", "da[[]t]a/**/*.parquet"])
def test_splits_are_not_joined_and_both_globs_work(names, path):
    for n, name in enumerate(names):
        save({"n": [n]}, f"da[t]a/{name}.parquet")
    with pytest.raises(DataError, match="holds the splits") as caught:
        read(path)
    one, every = (
        sorted(int(row["n"]) for row in read(each)) for each in re.findall(r"read\('(.*?)'\)", str(caught.value))
    )
    assert (one, every) == ([0, 1], [0, 1, 2])


def test_a_glob_may_take_the_subsets_of_a_split_that_it_names():
    for n, name in enumerate(["test", "train.100", "train.360"]):
        save({"n": [n]}, f"data/{name}-00000-of-00001.parquet")
    assert [row["n"] for row in read("data/train*")] == [1, 2]
    assert [row["n"] for row in read("data/{test,train.360}-*.parquet")] == [0, 2]
    for path in ("data/*.parquet", "data/t*", "d*a", "data/{*,train*}"):
        with pytest.raises(DataError, match="holds the splits"):
            read(path)


@pytest.mark.parametrize("names", [("train-0", "train-1"), ("latest", "devices"), ("by=train/a", "by=test/a")])
def test_other_names_are_no_splits(names):
    for name in names:
        save({"n": [1]}, f"test/{name}.parquet")
    assert len(read("test")) == 2


def test_the_declared_rate_is_the_default(audio):
    def declaring(rate, path):
        note = {"info": {"features": {"speech": {"_type": "Audio", "sampling_rate": rate}}}}
        table = pa.table({"speech": [{"bytes": audio.encoded(audio.noise(1600)), "path": "a.wav"}]})
        pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(note)}), path)
        return read(path, audio=True)

    assert [len(declaring(rate, f"{rate}.parquet")[0]["audio"]) for rate in (None, 8000, 4000)] == [1600, 800, 400]
    with pytest.raises(DataError, match=r"4000 Hz.*8000 Hz.*sample_rate="):
        read(".", audio=True)
    assert [len(row["audio"]) for row in read(".", sample_rate=2000)] == [200] * 3


def test_start_and_stop(audio):
    clip = audio.noise(100)
    save({"audio": [{"bytes": audio.encoded(clip), "path": "a.wav"}] * 2, "start": [0, 30], "end": [30, 90]})
    with pytest.raises(DataError, match="segment='samples'"):
        read("a.parquet", audio=True)
    assert_array_equal(read("a.parquet", segment="samples")[1]["audio"], clip[30:90])
    assert_array_equal(read("a.parquet", audio=True, segment=False)[1]["audio"], clip)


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
        (None, "row 2: column 'audio': it has neither"),
        ({"bytes": b"junk" * 20}, "row 2: column 'audio': .*not audio"),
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
