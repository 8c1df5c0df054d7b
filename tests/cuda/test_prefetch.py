"""The side stream, and what is streamed or ready-made on its way to the GPU."""

import gc
import pickle

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from gpuloader import DataLoader, Field, GPUDataset
from tests.cuda.test_streams import SAMPLES, loader_for
from tests.loader.test_resume import check_every_stop
from tests.support import corpora, oracle

GPU = torch.device("cuda", 0)
SMALL = {
    "host": lambda: {"dataset": corpora.homed("host")},
    "streaming": lambda: {"dataset": SAMPLES[:10], "fields": corpora.FIELDS, "num_workers": 1},
}


@pytest.mark.parametrize("way", ["pinned", "host", "workers"])
def test_one_side_stream_runs_one_batch_ahead_in_every_epoch(way, mock):
    loader = loader_for(way)
    next(iter(loader))
    launches = mock.take_launches()
    assert len(launches) == 2
    assert loader.state_dict()["position"] == 1
    list(loader)
    (stream,) = {launch.stream for launch in launches + mock.take_launches()}
    assert stream != torch.cuda.current_stream().cuda_stream


def test_a_loader_with_a_side_stream_pickles():
    loader = loader_for("host")
    batches = list(loader)
    oracle.assert_same(list(pickle.loads(pickle.dumps(loader))), batches)


def test_data_on_the_device_needs_no_side_stream(mock):
    next(iter(loader_for("device")))
    assert [launch.stream for launch in mock.take_launches()] == [torch.cuda.current_stream().cuda_stream]


def test_staging_is_bounded(mock):
    loader = DataLoader(GPUDataset([torch.ones(1 << 18)] * 40, {"data": Field(home="host")}))
    before = mock.pinned_bytes()
    with mock.setting("lag", 1000):
        assert len(list(loader)) == 40
    assert mock.pinned_bytes() - before <= 4 << 20


def test_running_ahead_keeps_torchs_order_when_epochs_are_not_run_out():
    def orders(loader):
        return [[next(batches).tolist() for _ in range(len(loader))] for batches in map(iter, [loader] * 3)]

    data = GPUDataset(range(12), {"data": Field(home="host")})
    ours = DataLoader(data, 4, True, generator=torch.Generator().manual_seed(0))
    assert orders(ours) == orders(
        torch.utils.data.DataLoader(range(12), 4, True, generator=torch.Generator().manual_seed(0))
    )


def test_an_error_made_ahead_is_raised_in_its_turn():
    batches = iter(DataLoader(corpora.homed("host"), batch_sampler=iter([[0], [99], [2]])))
    assert next(batches).speaker.tolist() == [0]
    with pytest.raises(IndexError):
        next(batches)
    assert [batch.speaker.tolist() for batch in batches] == [[2]]


def test_close_waits_for_work_in_flight():
    data = corpora.homed("device").upload()
    torch.cuda._sleep(20_000_000)
    data.batch([0])
    in_flight = torch.cuda.current_stream().record_event()
    data.close()
    assert in_flight.query()


@pytest.mark.usefixtures("no_garbage")
def test_abandoned_iterators_leave_no_device_or_pinned_memory(mock):
    loader = loader_for("host")
    next(iter(loader))
    gc.disable()
    try:
        torch.cuda.synchronize()
        before = torch.cuda.memory_allocated(), mock.pinned_bytes()
        for _ in range(50):
            next(iter(loader))
            torch.cuda.synchronize()
        assert (torch.cuda.memory_allocated(), mock.pinned_bytes()) == before
    finally:
        gc.enable()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_fourteen_ready_made_outputs_five_on_the_gpu_and_nine_held(num_workers):
    def collate(samples):
        return tuple(torch.tensor(samples) + 100 * position for position in range(14))

    held = {position: Field(device="cpu") for position in range(5, 14)}
    loader = DataLoader(range(6), 2, num_workers=num_workers, collate_fn=collate, fields=held)
    for start, batch in zip((0, 2, 4), loader, strict=True):
        oracle.assert_same(batch, collate([start, start + 1]))
        assert [value.device.type for value in batch.to(GPU)] == ["cuda"] * 5 + ["cpu"] * 9
        assert not any(value.is_pinned() for value in batch[5:])


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_streamed_source_that_mixes_devices_keeps_them(batch_size):
    class Mixed(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return {"x": torch.ones(2, device=GPU) * index, "y": torch.tensor([index])}

    batches = [batch.to(GPU) for batch in DataLoader(Mixed(), batch_size, fields={})]
    assert {(batch.x.device.type, batch.y.device.type) for batch in batches} == {("cuda", "cpu")}
    assert sum(batch.x.sum().item() for batch in batches) == 30


def test_ready_made_objects_move_in_their_own_ways():
    class Graph:
        device = None

        def to(self, device):
            self.device = device
            return self

    def collate(samples):
        return {
            "graph": Graph(),
            "graphs": [Graph()],
            "packed": pack_sequence([torch.ones(2)]),
            "boxes": [{"xy": torch.ones(2)}],
        }

    (batch,) = DataLoader([0], collate_fn=collate, device=GPU)
    assert (
        batch.graph.device == batch.graphs[0].device == batch.packed.data.device == batch.boxes[0]["xy"].device == GPU
    )
    assert batch.packed.batch_sizes.is_cpu


def test_pin_memory_is_honoured_for_batches_streamed_to_the_cpu():
    batch = next(iter(DataLoader(SAMPLES, 2, pin_memory=True, device="cpu", fields=corpora.FIELDS)))
    assert batch.mel.is_pinned()


@pytest.mark.parametrize("way", ["host", "streaming"])
def test_a_state_counts_what_was_delivered_not_what_was_prefetched(way):
    check_every_stop(
        lambda: DataLoader(**SMALL[way](), batch_size=4, shuffle=True, seed=0, crop={"mel": 5}),
        later_epochs_repeat=True,
    )


def test_a_late_set_epoch_and_lightnings_record_of_indices_are_not_thrown_by_prefetching():
    overrides = pytest.importorskip("lightning.pytorch.overrides.distributed")
    data = corpora.homed("host")
    recorder = overrides._IndexBatchSamplerWrapper(DataLoader(data, 3, True, seed=0).batch_sampler)
    loader = DataLoader(data, batch_sampler=recorder, seed=0, sort_within_batch="mel")
    batches = iter(loader)
    assert len(batches) == 4
    loader.set_epoch(3)
    assert [next(batches).speaker.tolist() for _ in range(2)] == recorder.seen_batch_indices
    assert loader.state_dict()["epoch"] == 3


def test_without_workers_the_dataset_runs_only_on_demand_and_may_reuse_its_buffers():
    class Reusing(torch.utils.data.IterableDataset):
        def __iter__(self):
            sample = {"x": torch.zeros(1).pin_memory(), "y": torch.zeros(1)}
            for number in range(4):
                yield {name: value.fill_(number) for name, value in sample.items()}

    loader = DataLoader(Reusing(), batch_size=None, fields={"y": Field(device="cpu")})
    pairs = [(batch.x, batch.y.item()) for batch in loader]
    assert [(x.item(), y) for x, y in pairs] == [(n, n) for n in range(4)]


def test_a_field_that_names_no_index_goes_to_the_current_gpu_not_the_side_streams(second):
    (batch,) = DataLoader([{"a": 1, "b": 2}], device=second, fields={"b": Field(device="cuda")})
    assert (batch.a.device.index, batch.b.device.index) == (1, 0)


def test_an_expanded_tensor_can_be_pinned_and_sent():
    (batch,) = DataLoader([0], collate_fn=lambda _: torch.arange(3).expand(2, 3), device=GPU)
    assert (batch.tolist(), batch.device) == ([[0, 1, 2]] * 2, GPU)


def test_a_sparse_tensor_is_neither_pinned_nor_given_to_the_side_stream():
    (batch,) = DataLoader([0], collate_fn=lambda _: torch.eye(2).to_sparse(), device=GPU)
    assert (batch.device, batch.cpu().to_dense().tolist()) == (GPU, [[1, 0], [0, 1]])


def test_a_resident_datasets_held_fields_stay_held_through_a_collate_fn():
    loader = DataLoader(corpora.homed("auto"), 2, collate_fn=lambda samples: {"speaker": samples[0]["speaker"]}, seed=0)
    assert next(iter(loader)).to(GPU).speaker.is_cpu


def test_a_field_that_is_on_the_gpu_in_only_some_samples_has_chosen_no_device():
    samples = corpora.utterances(2)
    (batch,) = DataLoader([samples[0], GPUDataset(samples)[1]], 2, fields={"mel": Field(axis=1)})
    assert batch.mel.device == batch.speaker.device == GPU


def test_an_object_with_a_pin_memory_of_its_own_pins_itself():
    class Graph:
        def pin_memory(self):
            return "pinned"

    (batch,) = DataLoader([0], collate_fn=lambda _: {"graph": Graph()}, device=GPU)
    assert batch.graph == "pinned"
