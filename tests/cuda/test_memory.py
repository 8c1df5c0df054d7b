"""Data that does not fit."""

import contextlib
import mmap
import re

import pytest
import torch

from gpuloader import Field, GPUDataset, MemoryPlanError
from tests.support import corpora, oracle

MB = 1 << 20
pytestmark = pytest.mark.usefixtures("no_garbage")


@contextlib.contextmanager
def only(nbytes, device):
    """Let torch allocate just so much more."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + nbytes) / total, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def test_running_out_leaves_the_dataset_whole_and_the_device_as_it_was(device):
    samples = [{"small": torch.full((MB,), n), "large": torch.full((10 * MB,), float(n))} for n in range(3)]
    data, before = (
        GPUDataset(samples, {"small": Field(home="device"), "large": Field(home="device")}),
        torch.cuda.memory_allocated(device),
    )
    with only(80 * MB, device), pytest.raises(MemoryPlanError) as caught:
        data.batch([0])
    assert isinstance(caught.value, torch.cuda.OutOfMemoryError)
    for expected in ("at field 'large'", "150,994,944 bytes are needed", "are free", "25,165,824", "storage_dtype"):
        assert expected in str(caught.value)
    if hasattr(torch.cuda, "get_per_process_memory_fraction"):
        assert int(re.search(r"([\d,]+) are free", str(caught.value))[1].replace(",", "")) <= 100 * MB
    assert torch.cuda.memory_allocated(device) == before
    oracle.assert_same(data.batch([2]), {name: value[None] for name, value in samples[2].items()})


def test_what_exceeds_the_limit_stays_on_the_host_and_gives_the_same_batches(device):
    samples = corpora.utterances()
    data = GPUDataset(samples, {"mel": Field(pad_value=-11.5)}, memory_limit=0.0)
    with pytest.warns(UserWarning, match="'mel'.*memory_limit leaves only") as caught:
        batches = [data.batch(range(10)) for _ in range(2)]
    assert len(caught) == 1
    assert batches[1].mel.device == device
    oracle.assert_same(batches[1], corpora.collated(samples))


def test_closing_gives_the_memory_back(device):
    before = torch.cuda.memory_allocated(device)
    with GPUDataset([torch.ones(MB)]).upload():
        assert torch.cuda.memory_allocated(device) >= before + 4 * MB
    assert torch.cuda.memory_allocated(device) <= before


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_on_a_busy_card_a_field_with_a_choice_stays_on_the_host(is_foreseen, device, monkeypatch):
    samples = [{"small": torch.full((MB,), n), "large": torch.full((10 * MB,), float(n))} for n in range(3)]
    data = GPUDataset(samples)
    if not is_foreseen:  # As if another process took the memory after the plan was made.
        monkeypatch.setattr("gpuloader._runtime.free_memory", lambda device: 10**12)
    reason = "the device has only .* free" if is_foreseen else "the device ran out of memory"
    with only(80 * MB, device), pytest.warns(UserWarning, match=rf"stay on the host.*'large' \(125.8 MB, {reason}"):
        data.upload()
    assert [place.home for place in data.plan().places] == ["device", "host"]
    oracle.assert_same(data.batch([2]), {name: value[None] for name, value in samples[2].items()})


def test_memory_that_another_process_holds_is_not_free(mock):
    data = GPUDataset([torch.ones(25 * MB)], memory_limit=10**12)
    with mock.setting("device_mb", (torch.cuda.memory_allocated() >> 20) + 105):
        assert [place.home for place in data.plan().places] == ["host"]
    assert [place.home for place in data.plan().places] == ["device"]


def no_pages(*args):
    raise OSError("Cannot allocate memory")


@pytest.mark.parametrize("refused_by", ["CUDA could not pin", "Cannot allocate"])
def test_a_failure_to_pin_says_what_is_needed_and_can_be_tried_again(refused_by, mock, monkeypatch):
    data, nbytes = corpora.homed("pinned"), sum(sample["mel"].nbytes for sample in corpora.utterances())
    with monkeypatch.context() as patch, mock.setting("pinned_mb", 0):
        if "CUDA" not in refused_by:
            patch.setattr(mmap, "mmap", no_pages)
        with pytest.raises(MemoryPlanError, match=rf"at field 'mel' \({refused_by}") as caught:
            data.upload()
    assert f"{nbytes:,} bytes of page-locked host memory are needed" in str(caught.value)
    assert ("home='host'" in str(caught.value), "home='pinned'" in str(caught.value)) == (True, False)
    oracle.assert_same(data.batch(range(10)), corpora.collated(corpora.utterances()))


@pytest.mark.usefixtures("no_garbage", "each_executor")
def test_a_dropped_store_is_not_reused_while_a_stream_that_read_it_is_busy(device):
    data = GPUDataset([torch.ones(n << 20) for n in (1, 2)]).upload()
    values = data._store.column("data").values
    address, count = values.data_ptr(), len(values)
    del values
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        data.batch([0, 1])
        torch.cuda._sleep(200_000_000)  # After the gather, as the mock finishes torch's own kernels at once.
    del data
    assert torch.empty(count, device=device).data_ptr() != address
    stream.synchronize()
