"""Building and running a DALI pipeline, with its own prefetching and no copy out."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from gpuloader import _runtime


def imported(device: torch.device) -> Any:
    """The package, if it can serve this device."""
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")):
        raise NotImplementedError("it is not installed; the package is nvidia-dali-cuda130")
    if not (device.type == "cpu" or _runtime.is_cuda(device)):
        raise NotImplementedError("it runs on the CPU and on CUDA")
    from nvidia import dali

    return dali


def built(graph: Callable[[], Any], batch_size: int, device: torch.device, *, conditionals: bool = False) -> Any:
    """With as many threads as torch has. With `conditionals`, an `if` in `graph` is decided for each sample."""
    options = {"batch_size": batch_size, "num_threads": torch.get_num_threads(), "device_id": device.index}
    pipeline = imported(device).pipeline_def(enable_conditionals=conditionals, **options)(graph)()
    pipeline.build()
    return pipeline


def epoch(pipeline: Any, device: torch.device) -> Iterator[list[torch.Tensor]]:
    """Each batch's outputs, until the pipeline's source ends."""
    # With no stream, DALI would make the host wait for each batch.
    stream = [_runtime.current_stream(device)] if _runtime.is_cuda(device) else []
    try:
        while True:
            yield [from_dlpack(output.as_tensor()) for output in pipeline.run(*stream)]
    except StopIteration:
        pipeline.reset()
