"""`reuse_buffers` on the GPU, and CUDA graphs."""

import pytest
import torch

from gpuloader import DataLoader, Field, GPUDataset
from gpuloader.transforms import Normalize, SpecAugment
from tests.loader.test_reuse import check_addresses_and_values, every_kind_of_output
from tests.support import corpora
from tests.test_examples import run


@pytest.mark.usefixtures("each_executor")
def test_each_output_has_one_address_for_each_shape(device):
    check_addresses_and_values(every_kind_of_output(device))


@pytest.mark.parametrize("home", ["device", "pinned", "host"])
def test_a_graph_for_each_shape_replays_on_later_batches(home, device):
    data, graphs, found = corpora.homed(home, 60), {}, []
    options = {"batch_size": 4, "shuffle": True, "num_shapes": 3, "seed": 2}
    for batch in DataLoader(data, reuse_buffers=True, **options):
        if batch.mel.shape not in graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                graphs[batch.mel.shape] = graph, batch.mel.amax((1, 2))
        graph, result = graphs[batch.mel.shape]
        graph.replay()
        found += result.tolist()
    order = [int(speaker) for batch in DataLoader(data, **options) for speaker in batch.speaker]
    assert found == [corpora.utterances(60)[index]["mel"].max().item() for index in order]
    assert len(graphs) <= 6


def test_the_example_captures_one_graph_for_each_shape(capsys):
    assert run("cuda_graphs.py", capsys).endswith("with 3 graphs\n")


def test_a_transform_is_refused_during_a_capture(device):
    batch, total = corpora.homed("device").batch(range(4)), torch.zeros(1, device=device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        total += 1
        with pytest.raises(RuntimeError, match="every replay would use this batch's lengths"):
            Normalize("mel")(batch)


def test_with_lengths_on_the_gpu_only_masks_are_refused(device):
    data = GPUDataset(corpora.utterances(), {"mel": Field(axis=1, lengths_device="same")})
    batch = data.batch(range(4))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        Normalize("mel")(batch)
        with pytest.raises(RuntimeError, match="every replay"):
            SpecAugment("mel")(batch)


def test_given_statistics_are_captured_with_no_warm_up_and_no_copy_from_the_host(mock):
    """Older releases of torch cannot pin in a capture, or lend the pinned memory out again before a replay reads it."""
    mels = [torch.randn(80, length) for length in (5, 9, 7)]
    batch = GPUDataset([{"mel": mel} for mel in mels], {"mel": Field(axis=1, lengths_device="same")}).batch(range(3))
    mean, std, graph = torch.linspace(-3, 3, 80), torch.linspace(0.5, 2, 80), torch.cuda.CUDAGraph()
    normalize = Normalize("mel", mean=mean, std=std)
    with mock.counting() as calls, torch.cuda.graph(graph):
        result = normalize(batch).mel
    assert (calls["captured copies pinned to device"], calls["captured copies pageable to device"]) == (0, 0)
    for lengths in ([5, 9, 7], [9, 2, 4]):
        expected = torch.randn(3, 80, 9)
        batch.mel.copy_(expected)
        batch.mel_lengths.copy_(torch.tensor(lengths))
        graph.replay()
        for row, length in zip(expected, lengths, strict=True):
            row[:, :length] = (row[:, :length] - mean[:, None]) / std[:, None]
        torch.testing.assert_close(result.cpu(), expected)
