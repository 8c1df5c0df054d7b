"""A bad file is a `DataError` that names it, and never reaches a kernel."""

import json
import math
import random
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest

from gpuloader import DataError, GPUDataset
from tests.saved.files import Parts, assert_alike, everything
from tests.sources.files import saved

ODD = [None, True, -1, 0, 1, 2, 3, -2, 2**31, 2**62, 2**64, 1.5, "", "mel", "path", "int8", "nan", "left", "packed"]
ODD += [[], {}, [-1], [0, -1], [-1, -1], [-1, -1, -1], [2, -1], [0, 1], [[]], {"type": "dict"}, "complex128"]
OPTIONS = ["axis", "rate", "aligned_with", "dtype", "storage_dtype", "device", "pad_value", "layout", "lengths", "home"]


def refused(path, message):
    with pytest.raises(DataError, match=f"{path.name}: .*{message}"):
        GPUDataset.load(path)


def survives(path):
    """Whether it loads. If it does, every sample must lie inside its values, and gather as it slices."""
    try:
        data = GPUDataset.load(path, device="cpu")
        for name, column in data._store.arrays.items():
            sizes = [math.prod(shape) for shape in column.shapes_at(np.arange(len(data))).tolist()]
            assert min(sizes) >= 0, name
            assert sum(sizes) == len(column.values), name
            assert column.values.data_ptr() % column.values.dtype.itemsize == 0, name
            assert [column.sample(index).numel() for index in range(len(data))] == sizes, name
        if max(each.pad_to_multiple or 0 for each in data.fields.values()) < 2**20:  # Else valid, but vast.
            data.batch(range(len(data)))
    except DataError as error:
        message = str(error)
    else:
        return True
    assert path.name in message
    return False


def places(value):
    """Every (container, key) in a JSON value."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_random_damage_to_the_bytes(path):
    contents, rng, outcomes = path.read_bytes(), random.Random(0), set()
    for _ in range(600):
        data = bytearray(contents)
        start = rng.choice([rng.randrange(len(data)), len(data) - rng.randrange(1, 500), rng.randrange(9)])
        piece = rng.choice([rng.randbytes(1), rng.randbytes(8), b"9", b"-", b"\xff" * 8, bytes(8)])
        data[start : start + rng.choices([len(piece), 0, len(data)], [8, 1, 1])[0]] = piece
        path.unlink()
        path.write_bytes(data)
        outcomes.add(survives(path))
    assert outcomes == {True, False}


def test_random_lies_with_true_checksums(path):
    rng, outcomes = random.Random(0), set()
    for _ in range(1500):
        parts = Parts(path)
        for _ in range(rng.randint(1, 2)):
            value = json.loads(json.dumps(rng.choice(ODD)))
            options = [each[key] for each, key in places(parts.description) if key == "options" and each[key] == {}]
            indices = [name for name in parts.header if name.endswith(("offsets", "sizes"))]
            if (how := rng.randrange(5)) == 0:
                parts.put(
                    rng.choice(indices), rng.randrange(4), rng.choice([-1, 0, 1, 2, 5, 2**32, 2**63 - 1, -(2**63)])
                )
            elif how == 1 and options:
                rng.choice(options)[rng.choice(OPTIONS)] = value
            else:
                container, key = rng.choice(list(places(parts.header if how == 2 else parts.description)))
                container[key] = value
        outcomes.add(survives(parts.write(path.with_name("lies"))))
    assert outcomes == {True, False}


def test_every_truncation(path):
    contents = path.read_bytes()
    for size in (*range(12), *range(12, len(contents), 97), len(contents) - 1):
        path.write_bytes(contents[:size])
        refused(path, "truncated")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (saved(np.save, np.zeros(3)), "not a saved dataset"),
        (b"a.npy|some text\n", "not a saved dataset"),
        (b"\2\0\0\0\0\0\0\0{}", "a safetensors file, but not a saved dataset"),
        ((2**24 + 1).to_bytes(8, "little") + b"{", "the limit is 16,777,216"),
        ((10**6 + 5).to_bytes(8, "little") + b'{"a":' + b"[" * 10**6, "nested more than 32"),
    ],
    ids=["npy", "text", "weights", "huge header", "deep header"],
)
def test_foreign_files(path, contents, message):
    path.write_bytes(contents)
    refused(path, message)


def test_what_is_no_file(tmp_path):
    refused(tmp_path, "not a file")
    refused(tmp_path / "missing", "no such file")


def test_a_newer_version_is_named_whatever_else_changed(path):
    parts = Parts(path)
    parts.metadata["gpuloader_version"], parts.header["mel/values"], parts.description = "9", None, None
    refused(parts.write(path), "version '9'.*Upgrade gpuloader")


def test_additions_that_a_reader_may_ignore(path):
    parts = Parts(path)
    parts.metadata["author"] = parts.description["note"] = parts.description["fields"]["mel"]["unit"] = "x"
    assert_alike(GPUDataset.load(parts.write(path), device="cpu"), everything())


@pytest.mark.parametrize(
    ("tensor", "position", "value", "message"),
    [
        ("mel/offsets", 0, 1, "do not rise from 0"),
        ("mel/offsets", 1, 4, "do not rise from 0"),
        ("mel/offsets", 3, 7, r"'mel/values' should be F16 of shape \[14\]"),
        ("mel/offsets", 3, 2**62, "past the end"),
        ("mel/offsets", 1, 2**63 - 1, "do not rise from 0"),
        ("target.grid/sizes", 0, 2, "do not match its offsets"),
        ("target.grid/sizes", 0, 1 - 2**63, "do not match its offsets"),  # Times 2, this wraps round to 2.
        ("path/offsets", 1, -1, "do not rise from 0"),
        ("path/types", 0, 3, "no known type"),
    ],
)
def test_bad_indices(path, tensor, position, value, message):
    parts = Parts(path)
    parts.put(tensor, position, value)
    refused(parts.write(path), message)


def test_values_that_are_not_aligned(path):
    refused(Parts(path).write(path, skew=8), "'spectrum/values' is not aligned")


def test_changes_that_only_a_checksum_shows(path):
    contents = path.read_bytes()
    path.write_bytes(contents.replace(b":-100", b":-101"))
    refused(path, "'gpuloader_dataset' does not match its checksum")
    path.write_bytes(contents.replace(np.array([0, 2, 6, 12]).tobytes(), np.array([0, 3, 6, 12]).tobytes()))
    refused(path, "'audio/offsets' does not match its checksum")


def test_damaged_text_is_reported_when_it_is_read(path):
    parts = Parts(path)
    parts.put("path/values", 5, 0xFF)
    with pytest.raises(DataError, match=r"data\.safetensors: field 'path', sample 1: it is damaged"):
        GPUDataset.load(parts.write(path), device="cpu").batch([0, 1])


def nested(depth):
    return {"type": "list", "keys": ["0"], "children": [nested(depth - 1)]} if depth else None


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (["samples"], 2**40, "claims"),
        (["structure"], nested(33), "nested more than 32"),
        (["structure"], {"type": "dict", "keys": list(range(4096)), "children": [None] * 4096}, "more than 4,096"),
        (["fields", "mel", "shape"], [1] * 33, "the limit is 32"),
        (["fields", "mel", "shape"], [0, 2**40, -1], "larger than the file"),
        (["fields", "mel", "dtype"], "int64", "cannot be stored as"),
        (["fields", "audio", "options", "rate"], 2**30, "rate is over the limit"),
        (["fields", "audio", "options", "reverse"], True, "option 'reverse'.*Upgrade"),
    ],
)
def test_limits(path, where, value, message):
    parts = Parts(path)
    container = parts.description
    for key in where[:-1]:
        container = container[key]
    container[where[-1]] = value
    refused(parts.write(path), message)


def test_damaged_offsets_of_text(path):
    path.write_bytes(path.read_bytes().replace(np.array([0, 5, 10, 15]).tobytes(), np.array([0, 4, 10, 15]).tobytes()))
    refused(path, "'path/offsets' does not match its checksum")


def test_the_order_of_the_fields_in_the_json_means_nothing(path):
    parts = Parts(path)
    parts.description["fields"] = dict(reversed(parts.description["fields"].items()))
    assert_alike(GPUDataset.load(parts.write(path), device="cpu"), everything())


def test_paths_are_saved_with_forward_slashes(tmp_path):
    GPUDataset([{"x": 1, "path": PureWindowsPath("mels/a.npy")}], device="cpu").save(path := tmp_path / "paths")
    assert b"mels/a.npy" in path.read_bytes()
    assert GPUDataset.load(path, device="cpu")[0]["path"] == Path("mels/a.npy")
