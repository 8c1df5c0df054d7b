"""A whole stand-in GPU: the `sim` device behind `torch.cuda`, and gather.cu on the host behind real CuPy.

Importing this changes the process for good. gpuloader is told just one thing: that its CUDA devices are named `sim`.
"""

import ctypes
import dataclasses
import struct
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

from gpuloader import _runtime
from tests.standins import driver, native
from tests.standins.device import machine
from tests.standins.timeline import Block, Stream

timeline = machine.timeline
launches = []
registered = {}
"""The bytes of each page-locked range, by address."""
host = SimpleNamespace(can_pin=True, same_address=True)

with tempfile.TemporaryDirectory() as _folder:
    _kernel = native.load_cuda_kernel(Path(_folder))


@dataclasses.dataclass
class Launch:
    device: int
    stream: Stream
    jobs: int
    spilled: bool
    reads_host: bool


def _words(address, count):
    return struct.unpack(f"{count}q", ctypes.string_at(address, 8 * count))


def _pointers(message):
    """For each job, its output and its sources. The layout is written out here again, from job.h."""
    for job in range(_words(message, 1)[0]):
        at = message + 8 + 160 * job
        dst, src, count = _words(at + 56, 3)
        (base,) = struct.unpack("i", ctypes.string_at(at + 124, 4))
        yield dst, set(_words(message + 8 * base, count) if base else [src]) - {0}


def _on_launch(loaded_on, grid, block, stream_handle, argument):
    stream = timeline.streams[stream_handle]
    assert loaded_on == machine.index == stream.device.index, "kernel, context and stream are of different devices"
    assert (grid[1:], block) == ((1, 1), (256, 1, 1))
    (spilled,) = _words(argument, 1)
    jobs = list(_pointers(spilled or argument + 16))
    writes = [timeline.block_at(dst) for dst, _ in jobs]
    reads = [timeline.block_at(address) for address in {spilled}.union(*(sources for _, sources in jobs)) - {0}]
    assert all(reads), "the kernel was given memory that is neither on the device nor page-locked"
    assert all(each.owner is None or each.owner.device == stream.device for each in [*reads, *writes])
    timeline.operation(stream, reads, writes)
    launches.append(Launch(loaded_on, stream, len(jobs), bool(spilled), any(each.owner is None for each in reads)))
    _kernel(argument, grid[0], block[0])


def _register(address, nbytes, flags):
    if not host.can_pin:
        return 2
    assert (address % 4096, flags) == (0, 3)
    registered[address], timeline.blocks[address] = nbytes, Block(address, nbytes, None)
    return 0


def _unregister(address):
    del registered[address]
    timeline.free(address)
    return 0


def _set_sync_debug_mode(mode):
    timeline.forbid_syncs = mode == "error"


cupy = driver.import_cupy(lambda: machine.index, _on_launch)
cupy.cuda.runtime.pointerGetAttributes = lambda address: SimpleNamespace(devicePointer=address * host.same_address)

_runtime.CUDA = "sim"
vars(torch.cuda).update(
    Stream=lambda device=None: Stream(timeline, machine.device(device)),
    stream=lambda stream: machine.on(stream=stream),
    device=machine.on,
    current_stream=machine.stream,
    synchronize=lambda device=None: timeline.finish(machine.device(device)),
    set_sync_debug_mode=_set_sync_debug_mode,
    get_device_name=lambda device: "stand-in",
    get_device_properties=lambda device: SimpleNamespace(total_memory=machine.capacity),
    mem_get_info=lambda device: (machine.capacity - machine.allocated(device), machine.capacity),
    memory_allocated=machine.allocated,
    memory_reserved=machine.allocated,
    max_memory_allocated=machine.allocated,  # The stand-in keeps no peak.
    reset_peak_memory_stats=lambda device: None,
    cudart=lambda: SimpleNamespace(
        cudaHostRegister=_register, cudaHostUnregister=_unregister, cudaGetErrorString=lambda status: "out of memory"
    ),
)
