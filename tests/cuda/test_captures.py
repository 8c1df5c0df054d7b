"""What may happen to a dataset while a CUDA graph is being captured. None of it may break the capture."""

import contextlib
import gc
import weakref

import pytest
import torch

from gpuloader import Field, GPUDataset
from tests.cuda.test_mock import on_another_thread
from tests.cuda.test_streams import EXPECTED, loader_for
from tests.cuda.test_writing import HOMES, queued, zeros


@contextlib.contextmanager
def capturing(stream=None):
    """Unlike `torch.cuda.graph`, it does not wait for the device first. It checks that the graph is whole."""
    graph, total = torch.cuda.CUDAGraph(), torch.empty(1, device="cuda")
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin()
        try:
            total += 1
            yield graph
            total += 1
        finally:
            graph.capture_end()
    total.zero_()
    graph.replay()
    assert total.item() == 2


def on_another_stream(action):
    with torch.cuda.stream(torch.cuda.Stream()):
        action()


PLACES = {"inside": lambda action: action(), "another stream": on_another_stream, "another thread": on_another_thread}


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("is_reader", [False, True])
@pytest.mark.parametrize("end", ["dropped", "closed"])
@pytest.mark.parametrize("home", HOMES)
def test_a_dataset_may_end_while_its_gather_is_queued(home, end, is_reader, place):
    held, reader = [GPUDataset([torch.ones(4)] * 2, {"data": Field(home=home)})], torch.cuda.Stream()
    with torch.cuda.stream(reader):
        batch = held[0].batch([0, 1])
    values = weakref.ref(held[0]._store.column("data").values)
    with capturing(reader if is_reader else None):
        PLACES[place](held.clear if end == "dropped" else held[0].close)
        assert values() is None
    reader.synchronize()
    assert batch.sum().item() == 8


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("way", [*HOMES, "streaming", "ready-made"])
def test_a_loader_may_be_dropped_in_mid_epoch(way, place):
    held = [iter(loader_for(way))]
    batch, loader = next(held[0]), weakref.ref(held[0]._loader)
    with capturing():
        PLACES[place](lambda: (held.clear(), gc.collect()))
        assert loader() is None
    assert torch.equal(batch.mel.cpu(), EXPECTED[0])


@pytest.mark.usefixtures("no_garbage")
@pytest.mark.parametrize("later", ["pinning", "closing", "freeing"])
def test_what_a_capture_kept_locked_is_unlocked_later(later, mock):
    held, data = [zeros("pinned" if later == "freeing" else "device")], zeros("pinned")
    with mock.counting() as during, capturing():
        del data
    with mock.counting() as after:
        {"pinning": lambda: held.append(zeros("pinned")), "closing": held[0].close, "freeing": held.clear}[later]()
    assert (during["cudaHostUnregister"], after["cudaHostUnregister"]) == (0, 1 + (later == "freeing"))


@pytest.mark.parametrize("storage", [None, torch.int16], ids=["ordered on the GPU", "pending on the host"])
def test_a_sample_read_in_a_capture_has_the_writes_before_it_and_before_each_replay(storage, device):
    data = zeros("device", storage_dtype=storage)
    data.write([1], {"x": queued(0.5, device)})
    with capturing(torch.cuda.Stream(priority=-2)) as graph:  # A stream that has read nothing yet.
        sample = data[1]["x"]
    assert sample.tolist() == [0.5] * 4
    data.write([1], {"x": queued(0.25, device)})
    graph.replay()
    assert sample.tolist() == [0.25] * 4


def test_in_a_capture_the_host_waits_for_the_latest_write(mock):
    """The mock finishes a write to the device at once, so this one is to the host, behind other work."""
    data, other = zeros("device"), zeros("host")
    torch.cuda._sleep(1)
    other.write([1], {"x": torch.ones(1, 4)})
    with capturing(torch.cuda.Stream(priority=-2)), mock.counting() as calls:
        data[1]
    assert (calls["cudaEventSynchronize"], calls["cudaStreamWaitEvent"]) == (1, 0)


@pytest.mark.parametrize("home", HOMES)
def test_a_batch_or_a_write_is_refused_while_a_write_is_pending(home, device):
    data, values = zeros(home, storage_dtype=torch.int16), queued(0.5, device)
    data.batch([0])
    data.write([1], {"x": values})
    with capturing():
        with pytest.raises(RuntimeError, match="a batch was taken"):
            data.batch([1])
        with pytest.raises(RuntimeError, match="Write outside the capture"):
            data.write([1], {"text": ["new"]})
    assert data[1]["x"].tolist() == [0.5] * 4


def test_a_write_is_refused_while_a_stream_that_read_the_data_is_captured():
    data, reader = zeros("device"), torch.cuda.Stream()
    with torch.cuda.stream(reader):
        data.batch([1])
    with capturing(reader), pytest.raises(RuntimeError, match=r"stream that has read data.*Write outside"):
        on_another_thread(lambda: data.write([1], {"x": torch.ones(1, 4)}))
    assert data[1]["x"].tolist() == [0] * 4


@pytest.mark.parametrize("home", ["pinned", "host"])
def test_a_sample_on_the_host_is_refused(home):
    data = zeros(home)
    with capturing(), pytest.raises(RuntimeError, match=r"field 'x' had to be copied.*Read the sample before"):
        data[1]


@pytest.mark.parametrize("use", [GPUDataset.upload, lambda data: data.batch([0])])
def test_an_upload_is_refused(use):
    data = GPUDataset([torch.ones(4)])
    with capturing(), pytest.raises(RuntimeError, match=r"had to be uploaded.*before the capture"):
        use(data)
    assert data.batch([0]).sum().item() == 4
