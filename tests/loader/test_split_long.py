"""`split_long`: every step comes once, from wherever the samples lie. tests/kernels holds the executors to pieces."""

import itertools
import json
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader._storage import pages
from gpuloader.transforms import LogMel
from tests.saved.files import Parts

LENGTHS = [0, 1, 15, 16, 17, 32, 100, 7, 41, 250, 3]
FIRSTS = np.cumsum([0, *LENGTHS]).tolist()
SAMPLES = [
    {
        "x": torch.arange(first, first + n),  # Every step has its own number.
        "twin": -torch.arange(first, first + n),
        "fine": torch.arange(3 * first, 3 * (first + n)),
        "other": torch.arange(number + 1),
        "number": number,
        "text": f"sample {number}",
    }
    for number, (first, n) in enumerate(zip(FIRSTS, LENGTHS, strict=False))
]
FIELDS = {"fine": Field(aligned_with="x", rate=3)}


def split(data, length=16, **options):
    return DataLoader(data, 3, bucket_by="x", row_length=length, split_long=True, seed=0, **options)


def steps_of(batches):
    """Check each piece against its sample, and return the numbers of all the steps."""
    steps = []
    for batch in batches:
        real = batch.x_segments > 0
        pieces, lengths = batch.x[real].split(batch.x_lengths.tolist()), batch.x_lengths.tolist()
        assert batch.x_positions[real].tolist() == [at for length in lengths for at in range(length)]
        assert batch.twin[real].equal(-batch.x[real])
        assert batch.fine.view(*real.shape, 3)[real].equal(3 * batch.x[real][:, None] + torch.arange(3))
        for piece, number, text, others in zip(pieces, batch.number, batch.text, batch.other_lengths, strict=True):
            assert (text, others) == (f"sample {number}", number + 1)
            assert all(FIRSTS[number] <= step < FIRSTS[number + 1] for step in piece)
            assert (piece.diff() == 1).all()
            steps += piece.tolist()
    return sorted(steps)


@pytest.mark.parametrize("shard", [False, True])
def test_every_step_comes_once_while_ranks_and_rows_change_in_mid_epoch(tmp_path, shard):
    GPUDataset(SAMPLES, FIELDS).save(tmp_path / "data")
    batches, state = [], None
    for ranks, length, steps in ((2, 16, 2), (3, 7, 2), (2, 40, None)):
        for rank in range(ranks):
            data = GPUDataset.load(tmp_path / "data", device="cpu", shard=shard)
            loader = split(data, length, sampler=DistributedSampler(data, ranks, rank))
            if state:
                loader.load_state_dict(state)
            batches += itertools.islice(loader, steps)
        state = loader.state_dict()
    assert steps_of(batches) == list(range(FIRSTS[-1]))


def test_a_state_tells_whether_samples_were_split():
    data = GPUDataset(SAMPLES, FIELDS, device="cpu")
    loaders = split(data, 300), DataLoader(data, 3, bucket_by="x", row_length=300, seed=0)
    for saving, loading in itertools.permutations(loaders):
        with pytest.raises(DataError, match="split_long is"):
            loading.load_state_dict(json.loads(json.dumps(saving.state_dict())))


def test_documents_leave_next_to_no_padding():
    lengths = np.random.default_rng(0).lognormal(5, 1.2, 3000).astype(int) + 1
    data = GPUDataset([{"x": torch.ones(n, dtype=torch.int8)} for n in lengths], device="cpu")
    rows = torch.cat([batch.x for batch in split(data, 256, shuffle=True)])
    assert 0.995 * rows.numel() < rows.sum() == lengths.sum()


@pytest.mark.parametrize(
    ("fields", "twin", "fix"),
    [
        ({"twin": Field(layout="packed")}, "twin", {"twin": Field(layout="packed", aligned_with="x")}),
        ({}, "clean", {"clean": Field(aligned_with="x", rate=3)}),
    ],
)
def test_a_twin_that_would_repeat_whole_is_refused(fields, twin, fix):
    samples = [sample | {twin: sample["twin" if fields else "fine"]} for sample in SAMPLES]
    with pytest.raises(DataError, match=rf"{twin!r}: Field\(aligned_with='x'"):
        split(GPUDataset(samples, FIELDS | fields))
    found = torch.cat([batch[twin].flatten() for batch in split(GPUDataset(samples, FIELDS | fix, device="cpu"))])
    assert found.sum() == sum(sample[twin].sum() for sample in samples)


def test_a_collate_fn_cannot_be_assigned_later():
    loader = split(GPUDataset(SAMPLES, FIELDS))
    loader.collate_fn = list
    with pytest.raises(DataError, match="cannot take another collate_fn"):
        iter(loader)


def test_a_transforms_limit_counts_pieces():
    data = GPUDataset([{"x": torch.rand(n)} for n in (500_000, 900)], device="cpu")  # Whisper takes 480,000 steps.
    (batch,) = split(data, 200_000, transform=LogMel("whisper", sample_rate=16000, field="x"))
    assert sorted(batch.x_lengths) == [900, 100_000, 200_000, 200_000]
    assert batch.mel.shape == (4, 80, 3000)


def sparse(path, count, marks):
    """Save one sample of `count` int16 tokens, which are 0 but for `marks`. The file has a hole for the rest."""
    GPUDataset([{"x": torch.ones(1, dtype=torch.int16)}], {"x": Field(axis=0)}).save(path)
    parts = Parts(path)
    (offsets,), (values,) = ([name for name in parts.header if name.endswith(end)] for end in ("offsets", "values"))
    parts.put(offsets, 1, count)
    begin = parts.header[values]["data_offsets"][0]
    parts.header[values] |= {"shape": [count], "data_offsets": [begin, begin + 2 * count]}
    start = parts.write(path).stat().st_size - 2
    with path.open("r+b") as file:
        file.truncate(start + 2 * count)
        for place, token in {0: 0, **marks}.items():
            file.seek(start + 2 * place)
            file.write(token.to_bytes(2, "little"))
    return GPUDataset.load(path, device="cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_a_billion_tokens_in_one_mapped_sample(tmp_path, monkeypatch):
    count, length, asked = 10**9, 8192, []
    monkeypatch.setattr(pages, "ask_for", lambda spans: asked.append(sum(int(sizes.sum()) for _, sizes in spans)))
    data = sparse(tmp_path / "tokens", count, {count - 1: 7})
    loader = split(data, length, sampler=DistributedSampler(data, 2, 1))
    assert len(loader) == -(-count // (2 * 3 * length))
    assert [batch.x.shape for batch in itertools.islice(loader, 4)] == [(3, length)] * 4
    assert set(asked) == {3 * length * 2}

    state = (loader := split(data, length)).state_dict()
    loader.load_state_dict(state | {"position": len(loader) - 1})
    (batch,) = loader
    assert batch.x_lengths[-1] == count % length
    assert batch.x.sum() == batch.x[-1, count % length - 1] == 7
