"""Making a batch on a side stream, so that its copy to the GPU overlaps the training step before it."""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gpuloader import _runtime
from gpuloader._batch import tensors_in

_T = TypeVar("_T")
_STEPS_AHEAD = 3
"""How many batches the host may hand over that the GPU has not reached. Each holds its memory until then."""


class Prefetcher:
    """A loader's side streams. They are kept across epochs, because torch's allocator caches memory by stream.

    They wait for no upload: those are complete when they return.
    """

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._reached: collections.deque[Any] = collections.deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, ()

    def start(self, device: torch.device, make: Callable[[], _T]) -> tuple[_T, Any]:
        """What `make` returns, and an event. The consumer's stream must not touch the batch before `hand_over`."""
        if device not in self._streams:
            self._streams.setdefault(device, _runtime.new_stream(device))
        # The batch may be for a later call, on which this one's inference mode must leave no mark.
        with _runtime.using(self._streams[device]), torch.inference_mode(False):
            return make(), _runtime.record_event(device)

    def hand_over(self, batch: Any, made: Any, device: torch.device) -> None:
        _runtime.wait_on_device(made, device)
        # The memory belongs to the side stream, which would otherwise reuse it as soon as it is freed.
        _runtime.keep_for_current_stream(tensors_in(batch), device)
        self._reached.append(_runtime.record_event(device))
        if len(self._reached) > _STEPS_AHEAD:
            _runtime.wait_on_host(self._reached.popleft())
