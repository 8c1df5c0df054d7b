"""`reuse_buffers`."""

import pickle

import pytest
import torch
from torch.utils.data import Subset

from gpuloader import DataError, DataLoader, Field, GPUDataset
from gpuloader.transforms import Normalize, SpecAugment
from tests.support import corpora, oracle

FIELDS = {"mel": Field(axis=1, mask=True), "text": Field(axis=0, layout="packed")}
OUTPUTS = ("mel", "mel_lengths", "mel_mask", "text", "text_cu_seqlens", "speaker", "path", "sample_index")


def every_kind_of_output(device="cpu"):
    samples = [{**each, "text": [7] * (each["speaker"] % 4)} for each in corpora.utterances(50)]
    return GPUDataset(samples, FIELDS, outputs=OUTPUTS, device=device)


def check_addresses_and_values(data, **options):
    addresses = {}
    reusing, fresh = (DataLoader(data, 3, True, seed=0, reuse_buffers=reuse, **options) for reuse in (True, False))
    for _ in range(3):
        for found, expected in zip(reusing, fresh, strict=True):
            oracle.assert_same(found, expected)
            for name, value in found.items():
                if torch.is_tensor(value):
                    assert addresses.setdefault((name, value.shape), value.data_ptr()) == value.data_ptr()
    assert len({shape for name, shape in addresses if name == "mel"}) > 3


@pytest.mark.parametrize("options", [{}, {"transform": [Normalize("mel"), SpecAugment("mel")]}])
def test_each_output_has_one_address_for_each_shape(options):
    check_addresses_and_values(every_kind_of_output(), **options)


def test_joined_subsets_too():
    check_addresses_and_values(Subset(every_kind_of_output(), range(9)) + every_kind_of_output())


def test_many_shapes_take_little_more_memory_than_the_largest():
    loader = DataLoader(GPUDataset([torch.ones(n) for n in range(1, 1000)], device="cpu"), reuse_buffers=True)
    blocks = {batch.untyped_storage().data_ptr(): batch.untyped_storage().nbytes() for batch in loader}
    assert sum(blocks.values()) < 4 * 999 * 4


def test_what_is_done_to_a_batch_does_not_reach_the_next():
    loader = DataLoader(GPUDataset(torch.rand(4, 5), device="cpu"), 2, reuse_buffers=True)
    with torch.inference_mode():
        next(iter(loader))
    for batch in loader:
        assert (batch.shape, batch.requires_grad, batch.is_inference()) == ((2, 5), False, False)
        batch.unsqueeze_(0).requires_grad_()


def test_a_backward_pass_through_an_overwritten_batch_raises():
    weight = torch.ones(5, requires_grad=True)
    loader = DataLoader(GPUDataset(torch.rand(4, 5), device="cpu"), 2, reuse_buffers=True)
    first, second = [(batch * weight).sum() for batch in loader]
    second.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.backward()


def test_loaders_share_no_buffers_even_when_one_is_a_copy():
    loader = DataLoader(corpora.resident(), 10, reuse_buffers=True)
    (batch,) = loader
    others = pickle.loads(pickle.dumps(loader)), DataLoader(loader.dataset, 10, reuse_buffers=True)
    assert batch.mel.data_ptr() not in [next(iter(other)).mel.data_ptr() for other in others]


@pytest.mark.parametrize("options", [{"dataset": corpora.utterances()}, {"collate_fn": list}, {"batch_size": None}])
def test_it_is_refused_where_batches_are_not_gathered_from_a_store(options):
    with pytest.raises(DataError, match="reuse_buffers=True is for batches that are gathered straight"):
        DataLoader(**{"dataset": corpora.resident(), **options}, reuse_buffers=True)


def test_a_loader_rebuilt_from_its_parts_refuses():
    ours = DataLoader(corpora.resident(), 2, reuse_buffers=True)
    with pytest.raises(DataError, match="may read ahead"):
        list(torch.utils.data.DataLoader(ours.dataset, batch_sampler=ours.batch_sampler, collate_fn=ours.collate_fn))


def test_false_is_the_same_as_leaving_it_out():
    assert type(next(iter(DataLoader([{"x": 1}], reuse_buffers=False)))) is dict
