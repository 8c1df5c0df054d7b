"""`map` and `write` on a GPU."""

import pytest
import torch
from hypothesis import given, settings

from gpuloader import DataError, DataLoader, Field, GPUDataset
from tests.support.histories import histories, play

HOMES = ["device", "pinned", "host"]
MB = 1 << 20


@settings(max_examples=60)
@given(history=histories)
def test_any_history_in_any_home(history, tmp_path_factory, device):
    play(history, tmp_path_factory.mktemp("history"), device, HOMES)


def zeros(home, **options):
    return GPUDataset([{"x": torch.zeros(4), "text": "old"}] * 6, {"x": Field(home=home, **options)}).upload()


def queued(value, device):
    """Made by a copy, which the mock holds back as it does a gather."""
    return torch.full((1, 4), value).pin_memory().to(device, non_blocking=True)


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("source", ["cuda", "cpu"])
def test_it_is_ordered_against_gathers_on_other_streams(home, source, device, each_executor):
    data, (reader, writer, later) = zeros(home), (torch.cuda.Stream(priority=-1) for _ in range(3))
    with torch.cuda.stream(reader):
        before = data.batch([1])
    with torch.cuda.stream(writer):
        data.write([1], {"x": queued(5.0, source)})
    batches = []
    for stream in (later, reader):
        with torch.cuda.stream(stream):
            batches.append(data.batch([1]))
    for stream in (later, writer, reader):
        stream.synchronize()
    assert [each.x[0, 0].item() for each in (before, *batches)] == [0, 5, 5]


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("storage", [None, torch.int16])
def test_the_host_never_waits_in_a_write(home, storage, device, monkeypatch):
    data, values = zeros(home, storage_dtype=storage), queued(0.5, device)
    data.batch([0])
    with monkeypatch.context() as patch:
        for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream):
            patch.setattr(owner, "synchronize", lambda *_: pytest.fail("it waited"))
        torch.cuda.set_sync_debug_mode("error")
        try:
            for index in (2, 3):
                data.write([index], {"x": values, "text": ["new"]})
        finally:
            torch.cuda.set_sync_debug_mode("default")
    batch = data.batch([1, 2, 3])
    assert (batch.x[:, 0].tolist(), batch.text) == ([0, 0.5, 0.5], ["old", "new", "new"])


@pytest.mark.parametrize("home", HOMES)
def test_a_prefetched_batch_sees_it(home, device):
    samples = [{"x": torch.zeros(4), "y": 0}] * 6
    batches = iter(DataLoader(GPUDataset(samples, {"x": Field(home=home), "y": Field(home="host")}), 1))
    next(batches)
    batches._loader.dataset.write([1], {"x": queued(5.0, device)})
    assert [batch.x[0, 0].item() for batch in batches] == [5, 0, 0, 0, 0]


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("use", [lambda data: data[0], lambda data: [data.batch([0]).x.cpu() for _ in range(2)]])
def test_a_value_that_only_the_gpu_can_refuse(home, use, device):
    def write_and_use():
        data.write([0, 4], {"x": torch.tensor([[1.0] * 4, [1e6] * 4], device=device), "text": ["new"] * 2})
        use(data)

    data = zeros(home, storage_dtype=torch.float16)
    with pytest.raises(DataError, match="changed nothing: field 'x', sample 4"):
        write_and_use()
    assert (data.values_of("x").sum(), data.values_of("text")) == (0, ["old"] * 6)


def test_heavy_clipping_on_the_gpu_is_refused(device):
    def written(value):
        data.write([0], {"x": queued(value, device).double()})
        return data[0]["x"].tolist()

    data = zeros("device", storage_dtype=torch.int16)
    with pytest.raises(DataError, match="changed nothing: field 'x', sample 0"):
        written(1.5)
    assert data[0]["x"].tolist() == [0] * 4
    assert written(1.001) == [32767 / 32768] * 4
    with pytest.raises(DataError, match="field 'x', sample 0"):
        data.write([0], {"x": torch.full((1, 4), 1.5)})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", ["before map", "parent", "child"])
def test_shared_bytes_count_once_and_outlive_either(first, device, no_garbage):
    base = torch.cuda.memory_allocated()
    parent = GPUDataset([{"x": torch.ones(MB)}] * 2, memory_limit=9 * MB)
    if first == "before map":
        parent.upload()
    child = parent.map(lambda batch: {"y": batch.x[:, :8] + 1})
    for data in (child, parent) if first == "child" else (parent, child):
        data.upload()
    assert 8 * MB < torch.cuda.memory_allocated() - base < 9 * MB
    assert "shared" in f"{parent.plan()}{child.plan()}"
    parent.close()
    assert child.batch([1]).x.sum() == MB
    assert "memory_limit leaves only" in str(GPUDataset([torch.ones(MB)], memory_limit=9 * MB).plan())


@pytest.mark.filterwarnings("error")
def test_a_write_that_copies_a_shared_field_past_the_limit_says_so(device, no_garbage):
    parent = GPUDataset([{"x": torch.ones(MB)}], memory_limit=9 * MB).upload()
    first, second = parent.map(dict).upload(), parent.map(dict).upload()
    first.write([0], {"x": torch.zeros(1, MB)})
    assert "shared" not in str(first.plan())
    with pytest.warns(UserWarning, match="'x' copied it.*memory_limit allows"):
        second.write([0], {"x": torch.zeros(1, MB)})
    assert [int(each.batch([0]).x.sum()) for each in (parent, first, second)] == [MB, 0, 0]


def test_a_dropped_field_never_takes_room_on_the_device(device, no_garbage):
    base, data = torch.cuda.memory_allocated(), GPUDataset([{"x": torch.ones(MB)}] * 8)
    torch.cuda.reset_peak_memory_stats()
    sums = data.map(lambda batch: {"sum": batch.x.sum(1)}, batch_size=1, drop=["x"])
    assert torch.cuda.max_memory_allocated() - base < 24 * MB
    assert sums.batch([7]).sum.tolist() == [MB]


@pytest.mark.parametrize("limit", [0, 0.5])
def test_a_mapped_dataset_goes_to_the_device_that_is_current_at_its_upload(limit, device, second):
    child = zeros("auto").map(dict)
    child._store.memory_limit = limit
    with torch.cuda.device(second), pytest.warns(UserWarning, match="host") if not limit else torch.no_grad():
        assert child.batch([0]).x.device == second
