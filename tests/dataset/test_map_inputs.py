"""`map(inputs=...)`: what the function gets, and that nothing else is read."""

import pytest
import torch

from gpuloader import DataError, Field, GPUDataset
from gpuloader.transforms import Normalize
from tests.support import memory, oracle

SAMPLES = [
    {"x": torch.arange(n) + 1.0, "tags": [7] * n, "text": "ab" * n, "meta": {"speaker": n, "age": 2 * n}}
    for n in (3, 1, 4)
]


def make(**options):
    fields = {"x": Field(pad_value=-1, mask=True), "tags": Field(aligned_with="x")}
    return GPUDataset(SAMPLES, fields, device="cpu", **options)


def tokens(batch):
    return {"ids": [list(text.encode()) for text in batch["text"]]}


def seen_by_fn(data, inputs):
    batches = []
    data.map(lambda batch: batches.append(batch) or {}, inputs=inputs)
    return batches[0]


def test_fn_gets_only_its_inputs_as_a_batch_has_them():
    x, lengths = oracle.pad([each["x"] for each in SAMPLES], value=-1), torch.tensor([3, 1, 4])
    texts, tags = [each["text"] for each in SAMPLES], oracle.pad([torch.tensor(each["tags"]) for each in SAMPLES])
    oracle.assert_same(seen_by_fn(make(), ["x"]), {"x": x, "x_lengths": lengths, "x_mask": x > 0})
    oracle.assert_same(seen_by_fn(make(), "text"), {"text": texts})
    oracle.assert_same(seen_by_fn(make(), ["tags", "x_lengths"]), {"tags": tags, "x_lengths": lengths})
    oracle.assert_same(seen_by_fn(make(), ["meta.age"]), {"meta": {"age": 2 * lengths}})
    oracle.assert_same(seen_by_fn(make(), ["meta"]), {"meta": {"speaker": lengths, "age": 2 * lengths}})
    renamed = make(outputs={"y": "x", "who": "meta.speaker"})
    oracle.assert_same(seen_by_fn(renamed, ["x", "text"]), {"y": x, "text": texts})
    oracle.assert_same(seen_by_fn(renamed, ["who"]), {"who": lengths})
    pairs = GPUDataset([(1, 2)], names=("a", "b"), device="cpu")
    assert seen_by_fn(pairs, [1]).keys() == ("b",)


@pytest.mark.parametrize("outputs", [None, ["x", "text", "x_lengths"]])
@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (tokens, ["text"]),
        (Normalize("x"), ["x"]),
        (lambda batch: {"x": batch.x * 2}, ["x"]),
        (lambda batch: {"tags": [[9] * (len(text) // 2) for text in batch.text]}, ["text"]),
    ],
)
def test_the_result_is_that_of_a_map_over_all_fields(fn, inputs, outputs):
    data = make(outputs=outputs)
    found, expected = data.map(fn, inputs=inputs, batch_size=2), data.map(fn, batch_size=2)
    oracle.assert_same(found.batch(range(3)), expected.batch(range(3)))
    oracle.assert_same(list(found), list(expected))
    assert found.fields == expected.fields


def test_new_options_for_a_field_copy_nothing():
    data = make()
    new = data.map(tokens, {"x": Field(pad_side="left")}, inputs=["text"])
    assert new._store.column("x").values is data._store.column("x").values
    oracle.assert_same(new.batch(range(3)).x, oracle.pad([each["x"] for each in SAMPLES], value=-1, left=True))
    new.write([1], {"x": [[5.0]]})
    assert data[1]["x"].tolist() == [1]


@pytest.mark.parametrize(
    ("inputs", "message"), [(["txt"], "unknown field 'txt'. Did you mean 'text'"), ([], "is empty"), (3, "a list")]
)
def test_bad_inputs_are_refused(inputs, message):
    with pytest.raises(DataError, match=message):
        make().map(tokens, inputs=inputs)


@memory.linux_only
def test_no_page_of_another_field_is_read(tmp_path):
    texts = memory.save_speech(path := tmp_path / "speech")
    data = GPUDataset.load(path, device="cpu", shard=True)
    new = data.map(tokens, {"audio": Field(pad_value=-1)}, inputs=["text"])
    assert [bytes(new._store.column("ids").sample(at).tolist()).decode() for at in range(12)] == texts
    assert memory.resident_bytes(path) < memory.AUDIO_BYTES / 4
    assert new._stored.is_shardable
    data.map(tokens)
    assert memory.resident_bytes(path) > memory.AUDIO_BYTES


def test_damage_in_a_field_that_was_not_read_is_still_found(tmp_path):
    memory.save_speech(path := tmp_path / "speech")
    with path.open("r+b") as file:
        file.seek(memory.AUDIO_BYTES // 2)
        file.write(b"oops")
    new = GPUDataset.load(path, device="cpu").map(tokens, inputs=["text"])
    with pytest.raises(DataError, match="'audio/values' does not match its checksum"):
        new.save(tmp_path / "copy")
