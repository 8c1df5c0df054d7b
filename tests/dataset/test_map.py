"""`map`, `values_of`, and outputs that rename."""

import pickle
import traceback

import pytest
import torch
from torch.utils.data import Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import LogMel, Normalize, SpeedPerturb
from tests.audio.oracles import ORACLES
from tests.audio.support import dataset, hissing, layouts
from tests.support import oracle

LENGTHS = (3, 0, 7, 1, 4)
SAMPLES = [{"x": torch.arange(2.0 * n).view(2, n) + 1, "label": n, "path": f"{n}.wav"} for n in LENGTHS]
EVERY = range(len(LENGTHS))


def make(x=None, **options):
    return GPUDataset(SAMPLES, {"x": x or Field(pad_value=-1)}, device="cpu", **options)


def column(data, name):
    return [data[index][name] for index in range(len(data))]


def test_values_of():
    data = make()
    assert (data.values_of("label").tolist(), data.values_of("path")[2]) == (list(LENGTHS), "7.wav")
    data.values_of("label").zero_()
    assert data[0]["label"] == 3
    with pytest.raises(DataError, match="is a sequence"):
        data.values_of("x")
    narrow = GPUDataset([(torch.full((2,), 0.5), 0)], {0: Field(storage_dtype=torch.int16)})
    oracle.assert_same(narrow.values_of(0), torch.full((1, 2), 0.5))


def test_outputs_select_order_and_rename(tmp_path):
    outputs = {"labels": "label", "mel": "x", "again": "x", "n": "x_lengths", "real": "x_mask"}
    data = make(outputs=outputs)
    data.save(tmp_path / "file")
    streamed = DataLoader(SAMPLES, 5, fields={"x": Field(axis=1, pad_value=-1)}, outputs=outputs, device="cpu")
    others = GPUDataset.load(tmp_path / "file", device="cpu"), pickle.loads(pickle.dumps(data))
    mel, real = oracle.pad([each["x"] for each in SAMPLES], (1,), -1), torch.arange(7) < torch.tensor(LENGTHS)[:, None]
    expected = {"labels": torch.tensor(LENGTHS), "mel": mel, "again": mel, "n": torch.tensor(LENGTHS), "real": real}
    for batch in (data.batch(EVERY), *streamed, *(each.batch(EVERY) for each in others)):
        oracle.assert_same(batch, expected)
        assert batch.to("meta").n.is_cpu
    (batch,) = DataLoader(data, 5, transform=Normalize("mel"))
    oracle.assert_same([batch.mel, batch.again], [Normalize("x")(make().batch(EVERY)).x, mel])
    (batch,) = DataLoader([(1, 2)], collate_fn=torch.utils.data.default_collate, outputs={"y": 1}, device="cpu")
    assert (batch.keys(), batch.y.tolist()) == (("y",), [2])
    with pytest.raises(DataError, match="from new names to old"):
        make(outputs={0: "x"})


@pytest.mark.parametrize("batch_size", [1, 2, 32])
def test_it_adds_fields_of_every_kind_and_shares_the_rest(batch_size):
    def derive(batch):
        assert not torch.is_grad_enabled()
        return {
            "first": batch.x[:, 0, ::2],
            "first_lengths": (batch.x_lengths + 1) // 2,
            "stats": {"double": batch.label.numpy() * 2},
            "name": [path[0] for path in batch.path],
            "ones": [[1] * n for n in batch.label.tolist()],
        }

    old = make()
    new = old.map(derive, {"first": Field(storage_dtype=torch.float16)}, batch_size=batch_size, drop=["label"])
    for index, n in enumerate(LENGTHS):
        kept = {"x": SAMPLES[index]["x"], "path": f"{n}.wav", "first": SAMPLES[index]["x"][0, ::2]}
        added = {"stats": {"double": torch.tensor(2 * n)}, "name": str(n), "ones": torch.ones(n, dtype=torch.int64)}
        oracle.assert_same(new[index], kept | added)
    assert new._store.arrays["x"].values is old._store.arrays["x"].values
    old.close()
    assert new.batch([0, 1]).x[1].eq(-1).all()


@layouts
@pytest.mark.parametrize("style", ["returned", "in place", "through numpy", "from the third"])
def test_a_replaced_sequence_keeps_its_options(layout, style):
    def negate(batch):
        if style == "returned":
            return {"x": -batch.x}
        if style == "through numpy":
            batch.x.numpy()[...] *= -1
        elif style == "in place" or 7 in batch.label:
            batch.x.neg_()
        return batch

    old = make(Field(axis=1, **layout))
    new = old.map(negate, batch_size=2)
    negated = [style != "from the third" or index in (2, 3) for index in EVERY]
    oracle.assert_same(
        column(new, "x"), [-each["x"] if n else each["x"] for each, n in zip(SAMPLES, negated, strict=True)]
    )
    oracle.assert_same(column(old, "x"), [each["x"] for each in SAMPLES])
    assert (new.fields, new._store.arrays["label"].values is old._store.arrays["label"].values) == (old.fields, True)


def test_an_aligned_field_takes_its_leaders_lengths_and_side():
    data = make(Field(pad_side="left"))
    fields = {"twice": Field(aligned_with="x", rate=2)}
    new = data.map(lambda batch: {"twice": batch.x[:, 0].repeat_interleave(2, 1)}, fields)
    oracle.assert_same(column(new, "twice"), [each["x"][0].repeat_interleave(2) for each in SAMPLES])
    alone = new.map(dict, drop="x")
    assert alone.batch([3, 0]).twice.tolist() == [[0, 0, 0, 0, 1, 1], [1, 1, 2, 2, 3, 3]]


def test_two_ragged_axes_and_new_options_for_an_old_field():
    def square(batch):
        return {"s": batch.x[:, 0, :, None] * batch.x[:, 1, None], "s_lengths": batch.x_lengths[:, None].expand(-1, 2)}

    new = make().map(square, {"s": Field(axis=(0, 1)), "x": Field(pad_value=9)}, batch_size=2)
    new = new.map(lambda batch: {"s": batch.s + 1})
    oracle.assert_same(column(new, "s"), [torch.outer(*each["x"]) + 1 for each in SAMPLES])
    assert new.batch([1, 3]).x[0].eq(9).all()


def test_outputs_and_names_carry_over():
    data = GPUDataset([tuple(each.values()) for each in SAMPLES], names=("x", "y", "path"), outputs={"n": "y", "x": 0})
    new = data.map(lambda batch: {"n": batch.n + 1, "z": batch.n * 2}, drop=["x"])
    assert {name: each.tolist() for name, each in new.batch([0])._asdict().items()} == {"n": [4], "z": [6]}
    assert [str(each) for each in new[0]] == ["tensor(4)", "3.wav", "tensor(6)"]


@pytest.mark.parametrize("recipe", ORACLES)
def test_log_mel_computed_once_equals_the_transform(recipe, tmp_path):
    data = dataset([hissing(length) for length in (5000, 900, 2345)], {"storage_dtype": torch.int16})
    log_mel = LogMel(recipe, sample_rate=16_000, pad_value=-4)
    data.map(log_mel, batch_size=2, drop=["audio"]).save(tmp_path / "mels")
    found, expected = GPUDataset.load(tmp_path / "mels", device="cpu").batch([2, 1]), log_mel(data.batch([2, 1]))
    torch.testing.assert_close(
        dict(found), {"mel": expected.mel, "mel_lengths": expected.mel_lengths}, atol=1e-4, rtol=0
    )
    assert found.to("meta").mel_lengths.is_cpu


@pytest.mark.parametrize("outputs", [None, ["audio"]])
def test_a_list_of_built_ins_may_change_lengths(outputs):
    data = dataset([hissing(length) for length in (5000, 900)], {"mask": True}, outputs=outputs)
    steps = [SpeedPerturb(speeds=[2]), LogMel("kaldi", sample_rate=16_000), Normalize("mel")]
    (expected,) = DataLoader(data, 2, transform=steps)
    oracle.assert_same(dict(sorted(data.map(steps).batch([0, 1]).items())), dict(sorted(expected.items())))


def test_a_filter_and_a_loaded_parent(tmp_path):
    make().save(tmp_path / "file")
    new = GPUDataset.load(tmp_path / "file", device="cpu").map(lambda batch: {"long": batch.x_lengths > 3})
    (tmp_path / "file").unlink()
    chosen = Subset(pickle.loads(pickle.dumps(new)), new.values_of("long").nonzero()[:, 0])
    assert next(iter(DataLoader(chosen, 5))).path == ["7.wav", "4.wav"]
    assert len(GPUDataset([]).map(dict)) == 0


def test_progress_and_an_error_in_the_function(capsys):
    def fail(batch):
        if 7 in batch.label:
            raise torch.cuda.OutOfMemoryError("no room")
        return {}

    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"samples 2 to 3 \(from 7.wav\): no room"):
        make().map(fail, batch_size=2, progress=True)
    assert "Mapping" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda b: b.x, {}, "must return a mapping"),
        (lambda b: {"y": b.label[:1]}, {}, r"samples 0 to 1 \(from 3.wav\): field 'y': fn gave 1 values for 2"),
        (lambda b: {"y": b.label.sum()}, {}, "an entry for each sample"),
        (lambda b: {"y": b.x}, {}, "samples 2 to 3.* fn must give 'y_lengths'"),
        (lambda b: {"y": b.x, "y_lengths": b.x_lengths}, {}, r"Field\(axis=0\)"),
        (lambda b: {"y": b.x[:, 0], "y_lengths": b.x_lengths + 1}, {}, r"not a padded batch .* \[4, 1\]"),
        (lambda b: {"y": b.x[:, 0], "y_lengths": b.x_lengths / 2}, {}, "2 integers"),
        (lambda b: {"x": b.x[..., :1]}, {}, "fn must give 'x_lengths'"),
        (lambda b: {"y": b.x[:, 0].tolist(), "y_lengths": b.x_lengths}, {}, "give them as one tensor"),
        (lambda b: {"x_lengths": b.x_lengths // 2}, {}, "return both"),
        (lambda b: {"y": b.label} if 3 in b.label else {}, {}, "for earlier batches but not this"),
        (lambda b: {"y": b.label} if 7 in b.label else {}, {}, "not for earlier ones"),
        (lambda b: {"label": {"y": b.label}}, {}, "'label' is a field"),
        (lambda b: {"y": b.label * 99}, {"fields": {"y": Field(storage_dtype=torch.int8)}}, r"sample 0 \(3.wav\)"),
        (dict, {"fields": {"z": Field()}}, "unknown field 'z'"),
        (dict, {"drop": ["lable"]}, "Did you mean 'label'"),
        (dict, {"drop": ["x", "label", "path"]}, "no field"),
        (None, {}, "takes a callable"),
    ],
)
def test_misuse(fn, options, message):
    with pytest.raises(DataError, match=message):
        make().map(fn, batch_size=2, **options)


def test_what_could_be_silently_wrong_is_refused():
    class Doubled(GPUDataset):
        def __getitem__(self, index):
            return {"label": 2 * super().__getitem__(index)["label"]}

    with pytest.raises(DataError, match="what Doubled does"):
        Doubled(SAMPLES).map(dict)
    with pytest.raises(DataError, match="names="):
        GPUDataset([(1, 2)]).map(dict)
    with pytest.raises(DataError, match="pad_side='left'"):
        make(Field(pad_side="left")).map(lambda batch: {"y": batch.x[:, 0], "y_lengths": batch.x_lengths})


def test_a_change_that_would_be_lost_or_would_spread_is_refused():
    masked = make(Field(mask=True))
    assert masked.map(lambda batch: {"x_mask": batch.x_mask.long()}).fields == masked.fields
    with pytest.raises(DataError, match="changed 'x_mask', which is not stored"):
        masked.map(lambda batch: {**batch, "x_mask": ~batch.x_mask})
    with pytest.raises(DataError, match="'inputs' and 'labels' are all field 'x'"):
        make(outputs={"inputs": "x", "labels": "x"}).map(lambda batch: {"labels": -batch.labels})


PADDED = [{"ids": [5, 6, 0], "n": 2}, {"ids": [7, 0, 0], "n": 1}]


@pytest.mark.parametrize("field", [Field(), Field(axis=0), Field(axis=0, lengths=False)])
def test_new_lengths_count_beside_unchanged_values(field):
    new = GPUDataset(PADDED, {"ids": field}, device="cpu").map(lambda batch: {"ids": batch.ids, "ids_lengths": batch.n})
    assert [each.tolist() for each in column(new, "ids")] == [[5, 6], [7]]


def test_lengths_that_are_a_field_cut_only_a_declared_sequence():
    data = GPUDataset([{"ids": each["ids"], "ids_lengths": each["n"]} for each in PADDED], device="cpu")
    assert data.map(lambda batch: {**batch, "ids": batch.ids + 1}).values_of("ids").tolist() == [[6, 7, 1], [8, 1, 1]]
    assert data.map(dict, {"ids": Field(axis=0)}, drop="ids_lengths").lengths_of("ids").tolist() == [2, 1]


def test_lengths_beside_text_are_a_field_and_beside_a_list_make_a_sequence():
    def add(batch):
        lists = {"words": [["a"] * n for n in batch.label.tolist()], "two": [[1, 2]] * len(batch.path)}
        return {**batch, **lists, "path_lengths": batch.label, "words_lengths": batch.label, "two_lengths": [2]}

    new = make().map(add, batch_size=1)
    assert new.values_of("path_lengths").tolist() == new.values_of("words_lengths").tolist() == list(LENGTHS)
    assert new.lengths_of("two").tolist() == [2] * 5


def test_a_sequence_replaced_by_a_list_keeps_its_options():
    new = make().map(lambda batch: {**batch, "x": [torch.ones(2, n + 1) for n in batch.label.tolist()]})
    assert new.batch([1, 3]).x[0].tolist() == [[1, -1], [1, -1]]


@pytest.mark.parametrize("outputs", [None, ["x", "x_lengths"]])
def test_a_sequence_may_become_a_number(outputs):
    new = make(Field(), outputs=outputs).map(lambda batch: {**batch, "x": batch.x.sum((1, 2))})
    assert new.values_of("x").tolist() == [each["x"].sum() for each in SAMPLES]


@pytest.mark.parametrize("change", [lambda x: x.transpose(1, 2), lambda x: x.mean(1)])
def test_old_lengths_do_not_cut_another_axis(change):
    data = GPUDataset([{"x": torch.ones(n, 9)} for n in (2, 3)], device="cpu")
    with pytest.raises(DataError, match="Say which axis is padded now"):
        data.map(lambda batch: {**batch, "x": change(batch.x)})
    new = data.map(lambda batch: {**batch, "x": batch.x.transpose(1, 2)}, {"x": Field(axis=1)})
    assert new[0]["x"].shape == (9, 2)


@pytest.mark.parametrize("leader", ["x", "new"])
def test_an_aligned_field_follows_the_lengths_that_its_leader_is_given(leader):
    def derive(batch):
        wide = torch.ones(len(batch.label), 16)
        return {leader: wide[:, :8], f"{leader}_lengths": batch.label + 1, "fine": wide.numpy()[:, ::-1]}

    new = make().map(derive, {"fine": Field(aligned_with=leader, rate=2)})
    assert new.lengths_of("fine").tolist() == [2 * n + 2 for n in LENGTHS]


def test_a_result_that_may_be_padded_on_the_other_side_is_refused():
    def strided(batch):
        return {"y": batch.x[:, 0, ::2], "y_lengths": (batch.x_lengths + 1) // 2}

    left = {"y": Field(pad_side="left")}
    with pytest.raises(DataError, match="may be padded on the left, as 'x' is"):
        make(Field(pad_side="left")).map(strided)
    with pytest.raises(DataError, match="fn padded it on the right"):
        make().map(strided, left)
    assert make().map(strided).map(dict, left).batch([3, 0]).y.tolist() == [[0, 1], [1, 3]]


@pytest.mark.parametrize("error", [FileNotFoundError(2, "No such file", "a.wav"), KeyError("a")])
def test_any_error_names_the_samples_and_keeps_its_arguments(error):
    def fail(batch):
        raise error

    arguments = error.args
    with pytest.raises(type(error)):
        make().map(fail)
    assert error.args == arguments
    assert "map failed on samples 0 to 4" in "".join(traceback.format_exception(error))


def test_a_wrong_name_is_refused_after_one_batch():
    calls = []
    with pytest.raises(DataError, match="Did you mean 'twice'"):
        make().map(lambda batch: calls.append(1) or {"twice": batch.label * 2}, {"twise": Field()}, batch_size=1)
    assert len(calls) == 1


ONE_WIDTH = {
    "one batch": ((3, 6), Field(), 32),
    "each batch has a longest": ((3, 6, 6, 2), Field(), 2),
    "pad_to": ((3, 6, 4), Field(pad_to=8), 1),
    "pad_to_multiple": ((3, 6, 4), Field(pad_to_multiple=8), 1),
}


@pytest.mark.parametrize("case", ONE_WIDTH)
def test_padding_is_not_stored_where_all_batches_are_equally_wide(case):
    lengths, field, batch_size = ONE_WIDTH[case]
    data = GPUDataset([{"x": torch.ones(n, 2)} for n in lengths], {"x": field})
    for padded in (lambda batch: {"y": batch.x * 2}, lambda batch: {"y": batch.x.mT.cpu().numpy()}):
        with pytest.raises(DataError, match="'y_lengths' beside it"):
            data.map(padded, batch_size=batch_size)
    mended = data.map(lambda batch: {"y": batch.x * 2, "y_lengths": batch.x_lengths}, {"y": Field(axis=0)})
    assert mended.lengths_of("y").tolist() == list(lengths)
    assert data.map(lambda batch: {"y": list(batch.x)}, batch_size=batch_size)[0]["y"].shape[0] >= 6


def test_a_trial_batch_tells_a_strided_result_from_a_pooled_one():
    data = GPUDataset([{"x": torch.ones(n, 6)} for n in (2, 6)])
    with pytest.raises(DataError, match="'y_lengths' beside it"):
        data.map(lambda batch: {"y": batch.x[:, ::2]})
    assert data.map(lambda batch: {"y": batch.x.sum(1)}).values_of("y").tolist() == [[2] * 6, [6] * 6]


@pytest.mark.parametrize("field", [Field(pad_to=16), Field(pad_to_multiple=16)], ids=["pad_to", "pad_to_multiple"])
def test_a_trial_batch_is_narrower_whatever_the_field_is_padded_to(field):
    data = GPUDataset([{"x": torch.ones(n), "mask": torch.ones(n)} for n in (3, 5)], {"x": field, "mask": field})
    for cut in (lambda x: x[:, 1:], lambda x: x[:, ::2], lambda x: x.unfold(1, 6, 3)):
        with pytest.raises(DataError, match=r"'y_lengths' beside it.*a list of them"):
            data.map(lambda batch, cut=cut: {"y": cut(batch.x * batch.mask)})
    assert data.map(lambda batch: {"y": list(batch.x[:, 1:])})[0]["y"].shape == (15,)
    only_at_16 = data.map(lambda batch: {"y": batch.x @ batch.x.new_ones(16, 2)})
    assert only_at_16.values_of("y").tolist() == [[3, 3], [5, 5]]
