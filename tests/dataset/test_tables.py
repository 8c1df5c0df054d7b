"""Hugging Face datasets, Arrow tables and DataFrames give what their rows give."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from gpuloader import DataError, Field, GPUDataset
from gpuloader._ingest import cells
from tests.support.columns import assert_as_rows, outcome

pa, pd, datasets = map(pytest.importorskip, ["pyarrow", "pandas", "datasets"])
from gpuloader._ingest import arrow, arrow_batches  # noqa: E402

NUMBERS = ["bool", "int8", "uint8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]
FIELDS = [Field(dtype="float32"), Field(storage_dtype="int8"), Field(pad_to=2), Field(axis=0), Field(device="cpu")]


def column(rng, flaws, depth=0):
    """An Arrow type, and a function that makes a value of it as a table's row would have it."""
    shape = rng.choice(["number", "list", "list", "nested", "text", "words", "records", "struct"][: 8 - bool(depth)])
    if shape == "struct":
        parts = {name: column(rng, flaws, depth + 1) for name in "xy"}
        return pa.struct({name: kind for name, (kind, _) in parts.items()}), lambda: {
            name: make() for name, (_, make) in parts.items()
        }
    if shape == "text":
        return rng.choice([pa.string(), pa.large_string()]), lambda: rng.choice(["é", "", "a\0", None][: 2 + 2 * flaws])
    if shape == "words":
        return pa.list_(pa.string()), lambda: ["word"] * rng.randrange(3)
    if shape == "records":
        return pa.list_(pa.struct({"n": pa.int8()})), lambda: [{"n": 1}] * rng.randrange(3)
    dtype = np.dtype(rng.choice(NUMBERS))
    kind, sizes = pa.from_numpy_dtype(dtype), []
    for _ in range(["number", "list", "nested"].index(shape)):
        size = rng.randint(1, 3)
        options = [(pa.list_(kind, size), [size]), (pa.list_(kind), [size]), (pa.list_(kind), [0])]
        kind, choices = rng.choice([*options, *[(pa.list_(kind), [0, 1, 4]), (pa.large_list(kind), [1, 2])] * 2])
        sizes.insert(0, choices)

    def make():
        value = np.random.default_rng(rng.randrange(999)).uniform(0, 130, list(map(rng.choice, sizes))).astype(dtype)
        return value if value.shape[:1] != (0,) else value.reshape(0)

    return kind, make


def number(value):
    return np.float16(value) if value.dtype == np.float16 else value.item()  # Older pyarrow takes no float for it.


def listed(value, rng, flaws):
    """In Python's terms. With `flaws`, now and then a null."""
    if flaws and rng.random() < 0.01:
        return None
    if isinstance(value, dict):
        return {key: listed(each, rng, flaws) for key, each in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return [listed(each, rng, flaws) for each in value] if value.ndim else number(value)
    return value


def random_table(rng, flaws=False):
    """A table in sliced chunks, and its samples unless it has flaws."""
    columns = {name: column(rng, flaws) for name in "abc"[: rng.randint(1, 3)]}
    schema = pa.schema({name: kind for name, (kind, _) in columns.items()} | {"path": pa.string()})
    tables, samples = [], []
    for part in range(rng.choice([1, 3, 20])):
        rows = [
            {name: make() for name, (_, make) in columns.items()} | {"path": f"{part}-{row}.wav"}
            for row in range(rng.randint(3, 6))
        ]
        skipped = rng.randrange(2)
        plain = [{name: listed(value, rng, flaws) for name, value in row.items()} for row in rows]
        tables.append(pa.Table.from_pylist(plain, schema).slice(skipped, len(rows) - 2))
        samples += rows[skipped : skipped + len(rows) - 2]
    return pa.concat_tables(tables), samples


def wrapped(rng, source, rows):
    for _ in range(rng.randrange(3)):
        if rng.random() < 0.4:
            source, rows = ConcatDataset([source, source]), ConcatDataset([rows, rows])
        else:
            some = rng.choice([range(len(rows) // 2, len(rows)), rng.choices(range(-len(rows), len(rows)), k=30)])
            source, rows = Subset(source, some), Subset(rows, some)
    return source, rows


def options(rng):
    return {"fields": {"a": rng.choice(FIELDS)} if rng.random() < 0.2 else None, "allow_random": rng.random() < 0.8}


@pytest.fixture
def rng(seed, monkeypatch):
    """Also makes tables and passes small enough for a few rows to span several."""
    rng = random.Random(seed)
    monkeypatch.setattr("gpuloader._ingest.table.MAX_SAMPLES", rng.choice([2, 7, 4096]))
    monkeypatch.setattr("gpuloader._ingest.table.MAX_BYTES", rng.choice([50, 4 << 20]))
    monkeypatch.setattr(cells, "PASSES", 3)
    monkeypatch.setattr(arrow_batches, "_PASS_BYTES", (rng.choice([1, 1 << 20]), 1 << 20))
    return rng


@pytest.mark.parametrize("seed", range(150))
def test_a_hugging_face_dataset_is_its_rows(rng):
    source = datasets.Dataset(random_table(rng, flaws=rng.random() < 0.3)[0])
    if rng.random() < 0.4:
        source = source.shuffle(seed=rng.randrange(99))
    if rng.random() < 0.3:
        source = source.select(rng.choice([range(len(source) // 2, len(source)), [0, len(source) - 1, 0]]))
    columns = rng.choice([None, None, ["path", "a"], ["a"]])
    source = source.with_format(rng.choice([None, "numpy", "torch"]), columns, output_all_columns=rng.random() < 0.5)
    assert_as_rows(wrapped(rng, source, source)[0], **options(rng))


@pytest.mark.parametrize("seed", range(150))
def test_a_table_is_its_rows_in_arrows_dtypes(rng):
    table, samples = random_table(rng)
    source = table.to_pandas(types_mapper=pd.ArrowDtype) if rng.random() < 0.3 else table
    source, rows = wrapped(rng, source, samples)
    assert_as_rows(source, rows=rows, **options(rng))


@pytest.mark.parametrize("seed", range(100))
def test_a_table_with_nulls_is_its_rows(rng):
    table, _ = random_table(rng, flaws=True)
    source, rows = wrapped(rng, table, arrow.TableRows(table))
    assert_as_rows(source, rows=rows, **options(rng))


@pytest.fixture
def rows_read(monkeypatch):
    """The columns of each row that is asked of a Hugging Face dataset."""
    read, real = [], datasets.Dataset._getitem
    monkeypatch.setattr(
        datasets.Dataset, "_getitem", lambda self, key: read.append(self.column_names) or real(self, key)
    )
    return read


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_the_usual_features_need_no_rows(form, rows_read, tmp_path):
    features = {
        "ids": datasets.List(datasets.Value("int32")),
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "mel": datasets.Array2D((None, 2), "float64"),
        "grid": datasets.Array3D((1, 2, 2), "uint8"),
        "text": datasets.Value("string"),
    }
    rows = [
        dict(zip(features, ([n] * (n % 5), n % 2, [[n, 0.1]] * (1 + n % 3), [[[1, 2], [3, n]]], f"{n}"), strict=True))
        for n in range(200)
    ]
    datasets.Dataset.from_list(rows, datasets.Features(features)).save_to_disk(tmp_path, num_shards=3)
    source = datasets.load_from_disk(tmp_path).shuffle(seed=0).with_format(form)
    assert len(assert_as_rows(source)["samples"]) == 200
    rows_read.clear()
    GPUDataset(source, allow_random=True, num_workers=2)
    assert 0 < len(rows_read) <= 1 + len(features)


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_only_the_column_that_decodes_is_read_by_rows(form, rows_read):
    images = [pytest.importorskip("PIL.Image").new("RGB", (2 + n % 2, 2), (n, 1, 2)) for n in range(9)]
    source = datasets.Dataset.from_dict({"image": images, "n": range(9)}).shuffle(seed=0).with_format(form)
    expected = assert_as_rows(source)
    assert len(expected["samples"]) == 9
    rows_read.clear()
    GPUDataset(source, allow_random=True)
    assert rows_read == [["image", "n"], ["n"], *[["image"]] * 9]
    rows_read.clear()
    assert outcome(source, num_workers=2) == expected
    assert ["image"] not in rows_read  # The workers decoded them.


def test_a_file_that_cannot_be_decoded_is_blamed_on_its_sample():
    good = pytest.importorskip("PIL.Image").new("L", (1, 1))
    cells = [datasets.Image().encode_example(good), {"bytes": b"no image", "path": None}]
    source = datasets.Dataset.from_dict({"image": cells}).cast_column("image", datasets.Image())
    with pytest.raises(OSError, match="cannot identify") as caught:
        GPUDataset(source, allow_random=True)
    assert "reading sample 1 " in str(getattr(caught.value, "__notes__", caught.value.__cause__))


def test_transforms_format_options_and_subclasses_are_honoured():
    class Negated(datasets.Dataset):
        def __getitem__(self, index):
            return {"n": -super().__getitem__(index)["n"]}

    source = datasets.Dataset.from_dict({"n": [1, 2]})
    doubled = source.with_transform(lambda batch: {"n": [2 * n for n in batch["n"]]})
    assert GPUDataset(doubled).batch([0, 1])["n"].tolist() == [2, 4]
    assert GPUDataset(Negated(source.data)).batch([0, 1])["n"].tolist() == [-1, -2]
    assert GPUDataset(source.with_format("torch", dtype=torch.int8))[0]["n"].dtype == torch.int8


@pytest.mark.parametrize(
    "values",
    [
        [[[1], [2]], [[1], [2, 3]]],
        [[[1, 2], [3]], [[1], [2, 3]]],
        pa.array([1, 2**63], pa.uint64()),
        [[1.0, float("nan")], [1e300]],
        [[1, None], [None]],
        [None, None],
        [[], []],
        [[[], []], [[]]],
    ],
)
@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_odd_values_in_a_hugging_face_dataset(values, form):
    assert_as_rows(datasets.Dataset(pa.table({"x": values})).with_format(form), allow_random=True)


@pytest.mark.parametrize(
    "values", [[1, 2, None], [[1], [], [2, None]], [[1.5], [2.5], None], [[[1]], [[2]], [None]], [True, False, None]]
)
@pytest.mark.parametrize("allow_random", [False, True])
def test_a_null_among_numbers_names_its_column_and_row(values, allow_random):
    table = pa.table({"id": ["a", "b", "c"], "x": values})
    for source in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        with pytest.raises(DataError, match=r"field 'x', sample 2 \(c\): found a null among numbers"):
            GPUDataset(source, allow_random=allow_random)


def test_dictionaries_tensors_and_other_types_of_arrow():
    grids = np.arange(18, dtype="int16").reshape(3, 2, 3)
    table = pa.table(
        {
            "code": pa.array([7, 9, 7], pa.int8()).dictionary_encode(),
            "word": pa.array(["a", None, "a"]).dictionary_encode(),
            "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(grids),
            "none": [[], [], []],
            "raw": [b"a", b"b", b""],
            "day": pa.array([1, 2, 3], pa.date32()),
        }
    )
    rows = [
        row | {"code": np.int8(row["code"]), "grid": grid} for row, grid in zip(table.to_pylist(), grids, strict=True)
    ]
    for order in (range(1, 3), [2, 0, 1]):
        assert "samples" in assert_as_rows(Subset(table, order), rows=Subset(rows, order))


def test_views_of_strings():
    pytest.importorskip("pyarrow", "18")
    views = pa.table({"text": pa.array(["a", "b"], pa.string_view())})
    assert GPUDataset(Subset(views, [1, 0])).batch([0, 1])["text"] == ["b", "a"]


def test_a_slice_of_nested_fixed_size_lists_is_reordered_correctly():
    grids = np.arange(24).reshape(4, 2, 3)
    table = pa.table({"x": pa.array(grids.tolist(), pa.list_(pa.list_(pa.int64(), 3), 2))}).slice(1)
    assert GPUDataset(Subset(table, [2, 0])).batch([0, 1])["x"].tolist() == grids[[3, 1]].tolist()


@pytest.mark.parametrize("order", [range(200), range(199, -1, -1)])
def test_dictionaries_that_cannot_be_joined(order):
    words, codes = [f"w{n}" for n in range(200)], pa.array(range(100), pa.int8())
    table = pa.table(
        {"x": pa.chunked_array([pa.DictionaryArray.from_arrays(codes, words[at : at + 100]) for at in (0, 100)])}
    )
    assert GPUDataset(Subset(table, order)).batch(range(200))["x"] == [words[at] for at in order]


def test_uneven_lists_and_repeated_names_are_refused():
    with pytest.raises(DataError, match=r"field 'x', sample 1: .*inner lists differ in length"):
        GPUDataset(pa.table({"x": [[[1], [2]], [[1], [2, 3]]]}), allow_random=True)
    for source in (pa.table([[1], [2]], ["x", "x"]), pd.DataFrame([[1, 2]], columns=["x", "x"])):
        with pytest.raises(DataError, match="two columns are both named 'x'"):
            GPUDataset(source)


def test_tables_with_nothing_in_them():
    assert len(GPUDataset(pa.table({"x": pa.array([], pa.int8())}))) == len(GPUDataset(pd.DataFrame())) == 0


@pytest.mark.parametrize("order", [range(3), [2, 0, 1, 0]])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_frame_is_its_rows_by_position(order, num_workers):
    columns = {
        "small": np.array([1, 2, 3], ">i2"),
        "score": np.array([0.5, np.nan, 2], "float32"),
        "tokens": [[1], [], [2, 3]],
        "wave": [np.ones(n, "float16") for n in (3, 1, 2)],
        "text": ["a", None, "c"],
        "when": [pd.Timestamp(2020, 1, day) for day in (1, 2, 3)],
        "nullable": np.array([4, 5, 6], "uint8"),
        "class": np.array([9, 8, 9]),
        "sparse": np.array([0.0, 1.0, 0.0]),
        "kind": ["x", "y", None],
        7: np.array([True, False, True]),
    }
    rows = [{name: values[at] for name, values in columns.items()} for at in range(3)]
    kinds = {"nullable": "UInt8", "class": "category", "kind": "category", "sparse": "Sparse[float64]"}
    frame = pd.DataFrame(columns, index=[5, 5, 0]).astype(kinds)
    assert "samples" in assert_as_rows(Subset(frame, order), rows=Subset(rows, order), num_workers=num_workers)
    assert_as_rows(ConcatDataset([frame, rows]), rows=rows * 2, num_workers=num_workers)


def test_a_frame_of_containers_of_missing_numbers_and_of_its_own_kind():
    class Lines(pd.DataFrame):
        def __getitem__(self, index):
            return self.to_numpy()[index]

    rows = [{"inner": {"x": np.ones(n)}} for n in (1, 2)]
    assert "samples" in assert_as_rows(pd.DataFrame(rows), rows=rows)
    assert GPUDataset(Lines([[1, 2], [3, 4]])).batch([1]).tolist() == [[3, 4]]
    for dtype in ("Int64", "category", "Float32"):
        with pytest.raises(DataError, match="field 'x', sample 1: found a null among numbers"):
            GPUDataset(pd.DataFrame({"x": pd.Series([1, None], dtype="Int64").astype(dtype)}), allow_random=True)


def test_arrows_other_tables_give_rows_and_not_columns():
    table = pa.table({"a": [1, 2], "b": [3, 4]})
    for source in (table.to_batches()[0], datasets.Dataset(table).data):
        assert GPUDataset(source).values_of("b").tolist() == [3, 4]


@pytest.mark.parametrize("row", [0, 1])
def test_a_null_struct_of_numbers_is_a_null_among_numbers(row):
    with pytest.raises(DataError, match=f"field 'x.n', sample {row}: found a null among numbers"):
        GPUDataset(pa.table({"x": [{"n": 1}] * row + [None, {"n": 2}]}))


def test_a_missing_list_in_a_frame_is_no_number():
    assert GPUDataset(pd.DataFrame({"words": [["a"], np.nan]})).values_of("words") == [["a"], None]
    with pytest.raises(DataError, match="sample 1: found None"):
        GPUDataset(pd.DataFrame({"tokens": [[1], np.nan]}))
