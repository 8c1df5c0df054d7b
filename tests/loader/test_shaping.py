"""Crops, sorting, packing and fixed shapes, and the batches that real models want."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence

from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.support import corpora, hostile, oracle
from tests.support.marks import needs_whole_graphs

ways = pytest.mark.parametrize("streaming", [False, True], ids=["resident", "streaming"])


def load(samples, fields, streaming, *args, **options):
    if streaming:
        return DataLoader(samples, *args, fields=fields, device="cpu", **options)
    return DataLoader(GPUDataset(samples, fields, device="cpu"), *args, **options)


@ways
def test_a_tacotron2_batch(executor, streaming):
    samples = [
        {"text": torch.randint(1, 99, (tokens,)), "mel": torch.randn(80, frames), "gate": torch.eye(frames)[-1]}
        for tokens, frames in [(5, 40), (9, 31), (5, 12), (7, 22)]
    ]
    fields = {
        "text": Field(axis=0),
        "mel": Field(axis=1, pad_to_multiple=3),
        "gate": Field(aligned_with="mel", pad_value=1),
    }
    with hostile.running(executor):
        (batch,) = load(samples, fields, streaming, 4, sort_within_batch="text")
    rows = [samples[n] for n in (1, 3, 0, 2)]
    expected = {
        "text": oracle.pad([row["text"] for row in rows]),
        "mel": oracle.pad([row["mel"] for row in rows], (1,), sizes=[42]),
        "gate": oracle.pad([row["gate"] for row in rows], value=1, sizes=[42]),
        "text_lengths": torch.tensor([9, 7, 5, 5]),
        "mel_lengths": torch.tensor([31, 22, 40, 12]),
    }
    oracle.assert_same(batch, expected)
    assert pack_padded_sequence(batch.text, batch.text_lengths, batch_first=True).batch_sizes[0] == 4


@ways
def test_a_hifi_gan_crop(executor, streaming):
    def clip(frames, extra):
        return {
            "mel": torch.arange(float(frames)) + torch.arange(80.0)[:, None] / 128,
            "audio": torch.randn(256 * frames + extra),
        }

    samples = [clip(200, 100), clip(33, -256), clip(32, 0), clip(20, 255)]
    fields = {"mel": Field(axis=1, pad_value=-11.5), "audio": Field(aligned_with="mel", rate=256)}
    with hostile.running(executor, 1):
        (batch,) = load(samples, fields, streaming, 4, crop={"mel": 32}, seed=1)
    starts = batch.mel[:, 0, 0].long().tolist()
    mels = [each["mel"][:, start : start + 32] for each, start in zip(samples, starts, strict=True)]
    audio = [
        each["audio"][256 * start : 256 * (start + mel.shape[1])]
        for each, start, mel in zip(samples, starts, mels, strict=True)
    ]
    expected = {
        "mel": oracle.pad(mels, (1,), -11.5),
        "audio": oracle.pad(audio),
        "mel_lengths": torch.tensor([32, 32, 32, 20]),
    }
    oracle.assert_same(batch, expected)
    assert (batch.audio.shape, starts[0] > 0) == ((4, 8192), True)


@ways
def test_packed_ctc_targets(executor, streaming):
    samples = [{"x": torch.randn(n, 5), "labels": torch.randint(1, 5, (n // 4,))} for n in (12, 3, 20)]
    fields = {"x": Field(axis=0, batch_first=False), "labels": Field(layout="packed")}
    with hostile.running(executor):
        (batch,) = load(samples, fields, streaming, 3)
    assert (batch.labels_cu_seqlens.tolist(), batch.labels_max_length, batch.batch_size) == ([0, 3, 3, 8], 5, 3)
    targets = (batch.labels, oracle.pad([each["labels"] for each in samples]))
    losses = [torch.nn.functional.ctc_loss(batch.x, each, batch.x_lengths, batch.labels_lengths) for each in targets]
    assert losses[0] == losses[1]


@settings(max_examples=100)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=5),
    window=st.integers(1, 30),
    axis=st.integers(0, 1),
    options=st.sampled_from(
        [{}, {"pad_side": "left"}, {"batch_first": False}, {"layout": "packed"}, {"pad_to_multiple": 7}]
    ),
    skew=st.integers(0, 7),
)
def test_any_crop_is_a_window_of_its_sample(executor, lengths, window, axis, options, skew):
    samples = [torch.arange(3 * n, dtype=torch.int16).view(n, 3).movedim(0, axis) for n in lengths]
    numbered = [{"x": each, "step": torch.arange(each.shape[axis])} for each in samples]
    fields = {"x": Field(axis=axis, **options), "step": Field(aligned_with="x", layout="packed")}
    with hostile.running(executor, skew):
        (batch,) = load(numbered, fields, False, 5, crop={"x": window})
    kept = [min(length, window) for length in lengths]
    starts = [int(steps[0]) if len(steps) else 0 for steps in batch.step.split(kept)]
    windows = [each.narrow(axis, start, n) for each, start, n in zip(samples, starts, kept, strict=True)]
    width = window + -window % options.get("pad_to_multiple", 1)
    padding = {"sizes": [width], "left": "pad_side" in options, "batch_first": "batch_first" not in options}
    oracle.assert_same(
        batch.x, oracle.pack(windows, axis) if "layout" in options else oracle.pad(windows, (axis,), **padding)
    )
    assert batch.x_lengths.tolist() == kept


def test_every_window_is_about_equally_likely_and_changes_each_epoch():
    loader = DataLoader(GPUDataset([list(range(6))] * 4000, {"data": Field(axis=0)}), 4000, crop={"data": 3})
    first, second = (next(iter(loader))[:, 0] for _ in range(2))
    assert first.bincount().tolist() == pytest.approx([1000] * 4, abs=120)
    assert not torch.equal(first, second)


def test_crops_follow_torchs_seed_without_changing_its_order():
    def epochs(**options):
        torch.manual_seed(5)
        loader = DataLoader(corpora.resident(), 4, True, **options)
        return [batch for _ in range(2) for batch in loader]

    oracle.assert_same(epochs(crop={"mel": 2}), epochs(crop={"mel": 2}))
    assert [batch.path for batch in epochs(crop={"mel": 2})] == [batch.path for batch in epochs()]


def test_a_stock_loader_keeps_the_additions_through_the_collate_object():
    ours = DataLoader(
        corpora.resident(), 5, crop={"mel": 9}, sort_within_batch="mel", transform=lambda b: b["mel_lengths"]
    )
    stock = torch.utils.data.DataLoader(ours.dataset, batch_sampler=ours.batch_sampler, collate_fn=ours.collate_fn)
    assert [each.tolist() for each in stock] == [each.tolist() for each in ours] == [[9, 8, 3, 2, 1], [9, 9, 9, 5, 4]]


@pytest.mark.parametrize("options", [{"batch_size": 8}, {"max_tokens": 400}])
@needs_whole_graphs
def test_torch_compile_makes_no_more_graphs_than_num_shapes(options):
    rng = np.random.default_rng(0)
    samples = [
        {
            "mel": torch.ones(2, n),
            "gate": torch.ones(n),
            "text": [1] * rng.integers(1, n),
            "map": torch.ones(n // 9, n % 5),
        }
        for n in rng.integers(5, 90, 300)
    ]
    data = GPUDataset(samples, {"gate": Field(aligned_with="mel"), "map": Field(axis=(0, 1)), "text": Field(mask=True)})
    loader = DataLoader(data, shuffle=True, drop_last=True, bucket_by="mel", num_shapes=4, **options)
    graphs = []

    def step(batch):
        return batch.mel.sum() / 2 - batch.gate.sum(), batch.text.sum() - batch.text_mask.sum(), batch["map"].sum()

    torch.compiler.reset()
    compiled = torch.compile(
        step, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False, fullgraph=True
    )
    for batch in (*loader, *loader):
        assert [each.item() for each in compiled(batch)] == [0, 0, batch.map_lengths.prod(1).sum()]
    assert len(graphs) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": {"gate": 2}}, "follows the crop of 'mel'"),
        ({"crop": {"mel": 0}}, "positive integer"),
        ({"crop": 32}, "must map fields"),
        ({"crop": {"label": 2}}, "not a sequence"),
        ({"sort_within_batch": "mell"}, "Did you mean 'mel'"),
        ({"sort_within_batch": True}, "a field's name"),
        ({"transform": [abs, 5]}, "or a list of them; found 5"),
        ({"seed": -1}, "from 0 up"),
    ],
)
def test_bad_options_fail_when_the_loader_is_built(options, message):
    data = GPUDataset([{"mel": [1], "gate": [1], "label": 1}], {"gate": Field(aligned_with="mel")})
    with pytest.raises(DataError, match=message):
        DataLoader(data, **options)
